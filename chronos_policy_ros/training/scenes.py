"""Fit each camera's reference images and similarity thresholds to the episodes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from chronos_policy_ros.array_types import Array, Floats, Ints
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.data.decoding.cache import use_cache
from chronos_policy_ros.data.decoding.decoded_bag import decode_bag
from chronos_policy_ros.data.episodes.episode import Episode, split_episodes
from chronos_policy_ros.data.rosbag.reader import find_bags
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.runtime.bundle.bundle import SCENES, Bundle
from chronos_policy_ros.runtime.scene_check.reference import (
    SceneReference,
    SimilarityScores,
    write_scenes,
)
from chronos_policy_ros.runtime.scene_check.similarity import (
    ReferenceDescriptors,
    compute_detail,
    compute_layout,
    make_thumbnail,
)
from chronos_policy_ros.sensors.camera.image_format import parse_image_format
from chronos_policy_ros.training.data.image_augmentation import augment_images

_MAX_REFERENCES = 64
_REFERENCE_SIDE = 64
_MAX_EPISODES = 120
_IMAGES_PER_EPISODE = 10
_START_WEIGHT = 4
"""The weight of an episode's first image, which is high because runs start there."""
_MIN_DETAIL_RATIO = 0.25
"""An image with less than this fraction of the median detail counts as covered."""
_TRIALS_PER_EPISODE, _MAX_TRIALS = 24, 400
# This fraction of the trials may be outliers, such as a hand in front of the camera.
_OUTLIER_QUANTILE = 0.01
# A threshold is this fraction of the trials' low quantile, and at most _MAX_THRESHOLDS.
_THRESHOLD_SCALES = SimilarityScores(
    detail=0.55, half_detail=0.55, layout=0.8, parts=0.93, colours=0.88, overall=0.95
)
_MAX_THRESHOLDS = SimilarityScores(
    detail=0.03, half_detail=0.02, layout=0.6, parts=0.68, colours=0.72, overall=0.67
)
_SWAP_MARGIN = 0.1


class SampledImages(NamedTuple):
    """Evenly spaced images from each of a camera's episodes, starting with the first image."""

    episodes: Sequence[Sequence[Array]]
    is_depth: bool = False


def add_scenes(model: Path, robot: Robot, bags: Sequence[Path]) -> None:
    """Add to the bundle at `model` the scenes of the `bags` that it was trained on."""
    bundle = Bundle.open(model)
    bundle.check_matches(robot)
    streams = {name: robot.streams[name] for name in bundle.manifest.streams}
    with use_cache():
        episodes = [
            episode for bag in find_bags(bags) for episode in split_episodes(decode_bag(robot, bag))
        ]
        scenes = fit_episode_scenes(robot.model_copy(update={"streams": streams}), episodes)
    if scenes:
        write_scenes(scenes, model / SCENES)


def fit_episode_scenes(robot: Robot, episodes: Sequence[Episode]) -> dict[str, SceneReference]:
    cameras = [name for name, stream in robot.observed_streams.items() if stream.is_camera]
    return fit_scenes({camera: _sample_images(camera, episodes) for camera in cameras})


def _sample_images(camera: str, episodes: Sequence[Episode]) -> SampledImages:
    indices = _sample_indices(len(episodes), _MAX_EPISODES)
    tracks = [episodes[index].load_raw_track(camera) for index in indices]
    tracks = [track for track in tracks if len(track.capture_ns)]
    if not tracks:
        raise ChronosError(f"{camera}: no episode has its images. Name the training bags.")
    episode_images = []
    for track in tracks:
        rows = track.first_row + _sample_indices(len(track.capture_ns), _IMAGES_PER_EPISODE)
        images = (track.series.read_values(row, row + 1)[0] for row in rows.tolist())
        episode_images.append([_downscale_image(image) for image in images])
    image_format = parse_image_format(tracks[0].series.frame)
    return SampledImages(episode_images, image_format is not None and image_format.kind == "depth")


def _sample_indices(count: int, max_count: int) -> Ints:
    return np.linspace(0, count - 1, min(count, max_count)).round().astype(np.int64)


def _downscale_image(image: Array) -> Array:
    height, width = image.shape[:2]
    size = min(width, _REFERENCE_SIDE), min(height, _REFERENCE_SIDE)
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def fit_scenes(cameras: Mapping[str, SampledImages]) -> dict[str, SceneReference]:
    """Select reference images, and set the similarity thresholds by random trials.

    A trial augments an image as training does, and compares it with the other episodes' references.
    """
    cameras = {name: _drop_blank_images(samples) for name, samples in cameras.items()}
    chosen = {name: _select_references(samples) for name, samples in cameras.items()}
    references = {name: ReferenceDescriptors(images) for name, (images, _) in chosen.items()}
    scenes = {}
    for name, samples in cameras.items():
        images, episode_indices = chosen[name]
        rng = np.random.default_rng(0)
        similarities = []
        swap_margins: dict[str, list[float]] = {other: [] for other in cameras if other != name}
        for trial in range(min(_TRIALS_PER_EPISODE * len(samples.episodes), _MAX_TRIALS)):
            episode = trial % len(samples.episodes)
            weights = _get_image_weights(len(samples.episodes[episode]))
            image = samples.episodes[episode][rng.choice(len(weights), p=weights / weights.sum())]
            (augmented,) = augment_images(image[None], rng, is_depth=samples.is_depth)
            thumbnail = make_thumbnail(augmented)
            mask = episode_indices != episode
            scores = references[name].compute_similarity(thumbnail, mask if mask.any() else None)
            similarities.append(scores)
            for other, margins in swap_margins.items():
                other_layout = float(references[other].correlate_layouts(thumbnail).max())
                margins.append(other_layout - scores.layout)
        low_scores = np.quantile(similarities, _OUTLIER_QUANTILE, axis=0)
        thresholds = np.minimum(low_scores * _THRESHOLD_SCALES, _MAX_THRESHOLDS)
        max_margins = {
            other: float(max(0, *margins)) + _SWAP_MARGIN for other, margins in swap_margins.items()
        }
        scenes[name] = SceneReference(images, SimilarityScores(*thresholds.tolist()), max_margins)
    return scenes


def _drop_blank_images(samples: SampledImages) -> SampledImages:
    """Drop images without detail. Otherwise one of them would let every covered camera pass."""
    details = [
        [compute_detail(make_thumbnail(image)) for image in images] for images in samples.episodes
    ]
    min_detail = _MIN_DETAIL_RATIO * np.median(np.concatenate(details))
    episode_images = [
        [image for image, value in zip(images, episode_details, strict=True) if value >= min_detail]
        for images, episode_details in zip(samples.episodes, details, strict=True)
    ]
    return samples._replace(episodes=[images for images in episode_images if images])


def _get_image_weights(image_count: int) -> Floats:
    return np.array([_START_WEIGHT] + [1] * (image_count - 1), np.float32)


def _select_references(samples: SampledImages) -> tuple[Array, Ints]:
    """Greedily select images that cover the rest. Return them and their episode indices."""
    images: Array = np.concatenate(samples.episodes)
    episode_indices = np.repeat(np.arange(len(samples.episodes)), list(map(len, samples.episodes)))
    weights = np.concatenate([_get_image_weights(len(episode)) for episode in samples.episodes])
    layouts = np.array([compute_layout(make_thumbnail(image)) for image in images])
    similarities = layouts @ layouts.T
    nearest = np.zeros(len(images), np.float32)
    chosen: list[int] = []
    for _ in range(min(_MAX_REFERENCES, len(images))):
        gains = np.maximum(similarities, nearest) @ weights
        gains[chosen] = -1
        chosen.append(int(gains.argmax()))
        nearest = np.maximum(nearest, similarities[chosen[-1]])
    return images[chosen], episode_indices[chosen]
