"""Checks that each camera's view matches its view in training."""

import socket
from collections.abc import Mapping

import numpy as np

from chronos_policy_ros.array_types import Array, Floats
from chronos_policy_ros.runtime.scene_check.reference import SceneReference, SimilarityScores
from chronos_policy_ros.runtime.scene_check.similarity import ReferenceDescriptors, make_thumbnail
from chronos_policy_ros.runtime.scene_check.visualization import (
    ImagePair,
    draw_comparison,
    save_comparison,
)
from chronos_policy_ros.timing.units import MS

_PERIOD_NS = 200 * MS
# A thumbnail is checked again only if its mean absolute change exceeds this many grey levels.
_MIN_CHANGE = 1.0
# Above this layout score, a blank half means only that an object has left it.
_CONFIDENT_LAYOUT = 0.75


class SceneChecker:
    def __init__(self, scenes: Mapping[str, SceneReference]) -> None:
        self._scenes = scenes
        self._references = {
            name: ReferenceDescriptors(scene.references) for name, scene in scenes.items()
        }
        self._thumbnails: dict[str, Floats] = {}
        self._checked_ns = 0
        self._errors: list[str] = []
        self.comparison_image: Array | None = None
        """Each rejected camera's frame beside its most similar reference frame."""

    def find_errors(self, values: Mapping[str, Array], now_ns: int) -> list[str]:
        """Return one error per rejected camera. `values` holds each stream's newest sample.

        Frames are compared at 5 Hz at most, and only after a change.
        """
        frames = {name: values[name] for name in self._scenes if name in values}
        is_due = abs(now_ns - self._checked_ns) >= _PERIOD_NS
        if is_due or frames.keys() != self._thumbnails.keys():
            self._checked_ns = now_ns
            thumbnails = {name: make_thumbnail(frame) for name, frame in frames.items()}
            if any(self._has_changed(name, image) for name, image in thumbnails.items()):
                self._thumbnails = thumbnails
                self._update_errors(frames)
        return self._errors

    def diagnose_camera(self, camera: str, image: Floats) -> str:
        """Return the error and remedy for a camera's thumbnail, or an empty string."""
        scene = self._scenes[camera]
        scores, thresholds = self._references[camera].compute_similarity(image), scene.thresholds
        if scores.layout >= _CONFIDENT_LAYOUT:
            thresholds = thresholds._replace(half_detail=0)
        if scores.detail < thresholds.detail:
            return "its image is almost blank. Uncover it, and check the lighting and its exposure."
        for other, margin in scene.swap_margins.items():
            if self._references[other].correlate_layouts(image).max() - scores.layout <= margin:
                continue
            other_scores = self._references[other].compute_similarity(image)
            if not _format_low_scores(other_scores, self._scenes[other].thresholds):
                return (
                    f"it shows what '{other}' showed in training. If the two are swapped, "
                    "exchange their topics or devices."
                )
        if scores.half_detail < thresholds.half_detail:
            return "half of its view is blank. Uncover it, and check where it points."
        if low_scores := _format_low_scores(scores, thresholds):
            return (
                f"it shows something unlike the training data ({low_scores}). Clear its view, and "
                "restore the camera, the lighting and the scene. If the change is intended, "
                "train on it, or set `policy.check_scene: false`."
            )
        return ""

    def _has_changed(self, camera: str, image: Floats) -> bool:
        if camera not in self._thumbnails:
            return True
        return bool(np.abs(image - self._thumbnails[camera]).mean() > _MIN_CHANGE)

    def _update_errors(self, frames: Mapping[str, Array]) -> None:
        errors, pairs = [], []
        for name, image in self._thumbnails.items():
            if error := self.diagnose_camera(name, image):
                nearest = self._references[name].correlate_layouts(image).argmax()
                errors.append(f"{name}: {error}")
                reference = self._scenes[name].references[nearest]
                pairs.append(ImagePair(name, frames[name], reference))
        self._errors, self.comparison_image = [], None
        if pairs:
            self.comparison_image = draw_comparison(pairs)
            location = _save_and_describe(self.comparison_image)
            self._errors = [f"{error} {location}" for error in errors]


def _format_low_scores(scores: SimilarityScores, thresholds: SimilarityScores) -> str:
    """List the scores that are below their thresholds, or return an empty string."""
    rows = zip(SimilarityScores._fields, scores, thresholds, strict=True)
    return "; ".join(
        f"{name} {score:.2f}, below {limit:.2f}" for name, score, limit in rows if score < limit
    )


def _save_and_describe(image: Array) -> str:
    """Save `image`, and return a sentence that gives its path or the error."""
    try:
        path = save_comparison(image)
    except OSError as error:
        return f"The comparison image could not be saved in {error.filename}: {error.strerror}."
    return f"The current and the training image are on {socket.gethostname()} in {path}"
