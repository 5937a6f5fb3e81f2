"""Training examples and their collation into batches.

An encoder's frozen part costs more than the rest of a step. Using each example in several steps,
with new noise, pays that cost once (data echoing, Choi et al. 2019).
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from chronos_policy_ros.array_types import Array
from chronos_policy_ros.model.transformer import Observation
from chronos_policy_ros.runtime.bundle.manifest import ACTIONS, Manifest
from chronos_policy_ros.runtime.bundle.processing import (
    build_network_inputs,
    to_model_actions,
    to_relative_seconds,
)
from chronos_policy_ros.timing.units import to_ns
from chronos_policy_ros.training.config import TrainingConfig
from chronos_policy_ros.training.data.color_keypoints import (
    compute_keypoint_labels,
    estimate_background,
)
from chronos_policy_ros.training.data.dataset import RequestBatch, TrainingDataset
from chronos_policy_ros.training.data.image_augmentation import Augmentations, sample_augmentations


class Examples(NamedTuple):
    """Requests and their normalized actions."""

    observed: dict[str, Observation]
    action_times_s: Tensor
    actions: Tensor
    keypoint_labels: dict[str, Tensor]
    """By camera, if its encoder is trained on keypoint labels."""

    def replace_observed(self, observed: dict[str, Observation]) -> "Examples":
        """Like `_replace`, which torch 2.9 cannot compile."""
        return Examples(observed, self.action_times_s, self.actions, self.keypoint_labels)


class SubBatch(NamedTuple):
    """The examples that are new in a step, before augmentation."""

    examples: Examples
    augmentations: dict[str, Augmentations]
    """By camera, unless cached features replace its pixels."""

    def augment_examples(self) -> Examples:
        observed = dict(self.examples.observed)
        for camera, augmentations in self.augmentations.items():
            pixels = augmentations.apply(observed[camera].values)
            observed[camera] = observed[camera].replace_values(pixels)
        return self.examples.replace_observed(observed)


def sample_training_batch(
    dataset: TrainingDataset,
    manifest: Manifest,
    settings: TrainingConfig,
    rng: np.random.Generator,
    size: int,
) -> RequestBatch:
    """Sample `size` requests. Half of them have no start delay, as in the paper."""
    delay_ns = rng.integers(to_ns(settings.max_start_delay_s) + 1, size=size)
    delay_ns = np.where(rng.random(size) < 0.5, delay_ns, 0)
    return dataset.sample_batch(rng, size, manifest, settings.conditions, delay_ns)


def to_examples(
    dataset: TrainingDataset,
    manifest: Manifest,
    batch: RequestBatch,
    features: Mapping[str, Array] | None = None,
    rows: slice = slice(None),
) -> Examples:
    """Convert the `rows` of `batch` to tensors, with cached `features` in place of pixels."""
    actions = to_model_actions(manifest, batch.actions, batch.windows)
    actions = manifest.scales[ACTIONS].normalize(actions)[rows]
    times_s = to_relative_seconds(
        manifest.action_offsets_ns[None], np.zeros(len(actions), np.int64)
    )
    observed = {}
    inputs = build_network_inputs(manifest, batch.windows, batch.first_action_ns)
    for name, observation in inputs.items():
        values = observation.values[rows]
        if name in manifest.network.cameras:
            if features:
                values = features[name][values].astype(np.float32)
            else:
                values = dataset.load_images(name, values)
        parts = values, observation.times_s[rows], observation.valid[rows]
        observed[name] = Observation(*map(torch.from_numpy, parts))
    return Examples(observed, torch.from_numpy(times_s), torch.from_numpy(actions), {})


class SubBatchDataset(torch.utils.data.Dataset[SubBatch]):
    """The examples that are new in each step. A process gets only its `rows` of them."""

    def __init__(
        self,
        dataset: TrainingDataset,
        manifest: Manifest,
        settings: TrainingConfig,
        rows: slice = slice(None),
        features: Mapping[str, Array] | None = None,
    ) -> None:
        self._dataset = dataset
        self._manifest = manifest
        self._settings = settings
        self._rows = rows
        self._features = features
        self._hue_bin_count = manifest.encoder.hues if manifest.encoder and not features else 0
        cameras = manifest.cameras if self._hue_bin_count else {}
        self._backgrounds = {stream: estimate_background(dataset, stream) for stream in cameras}

    def __getitem__(self, index: int) -> SubBatch:
        settings = self._settings
        rng = np.random.default_rng([settings.seed, index])
        batch = sample_training_batch(
            self._dataset, self._manifest, settings, rng, settings.sub_batch_size
        )
        self._apply_history_dropout(batch, rng)
        examples = to_examples(self._dataset, self._manifest, batch, self._features, self._rows)
        augmentations = {}
        if not self._features:
            for stream, camera in self._manifest.cameras.items():
                observation = examples.observed[camera]
                if self._hue_bin_count:
                    examples.keypoint_labels[camera] = self._compute_keypoint_labels(
                        stream, observation
                    )
                # One generator per example, so that the result is independent of the process count.
                rngs = rng.spawn(settings.sub_batch_size)[self._rows]
                config = self._manifest.streams[stream].config
                augmentations[camera] = sample_augmentations(
                    observation.values.numpy(), rngs, config, settings.augment
                )
        return SubBatch(examples, augmentations)

    def _compute_keypoint_labels(self, stream: str, observation: Observation) -> Tensor:
        """Return the keypoint labels of each image, which are zero for a masked image."""
        labels = np.zeros((*observation.valid.shape, self._hue_bin_count, 3), np.float32)
        images, valid = observation.values.numpy(), observation.valid.numpy()
        background = self._backgrounds[stream]
        labels[valid] = [
            compute_keypoint_labels(image, background, self._hue_bin_count)
            for image in images[valid]
        ]
        return torch.from_numpy(labels)

    def _apply_history_dropout(self, batch: RequestBatch, rng: np.random.Generator) -> None:
        """Mask old samples at random. Otherwise a model copies its motion and ignores images."""
        settings = self._settings
        uniform = rng.random(settings.sub_batch_size)
        for name, window in batch.windows.items():
            modality = self._manifest.streams[name].config.modality
            dropout = {"image": settings.hide_old_frames, "state": settings.hide_old_states}
            window.valid[uniform < dropout.get(modality, 0), :-1] = False


_GAP_STEPS = 24
"""Steps between two uses of a sub-batch. A longer gap keeps more in memory."""


def get_sub_batch_indices(step: int, echo_factor: int) -> list[int]:
    """Return a step's sub-batch indices, the new one first. Early steps have shorter gaps."""
    return [
        step - min(echo * _GAP_STEPS, echo * step // echo_factor) for echo in range(echo_factor)
    ]


def iter_batches(
    sub_batches: SubBatchDataset,
    steps: range,
    echo_factor: int,
    prepare: Callable[[SubBatch], Examples],
    worker_count: int,
) -> Iterator[Examples]:
    """Yield each step's batch, independent of the first step. Each sub-batch is prepared once.

    Workers feed a GPU, so with a nonzero `worker_count` the sub-batches are in pinned memory.
    """
    loader = torch.utils.data.DataLoader(
        sub_batches,
        batch_size=None,
        sampler=steps,
        num_workers=worker_count,
        pin_memory=worker_count > 0,
        # Other start methods pickle the memory-mapped tables and features into every worker.
        multiprocessing_context="fork" if worker_count else None,
    )
    cache: dict[int, Examples] = {}
    for step, new_sub_batch in zip(steps, loader, strict=True):
        cache[step] = prepare(new_sub_batch)
        indices = get_sub_batch_indices(step, echo_factor)
        for index in indices:
            if index not in cache:
                cache[index] = prepare(sub_batches[index])
        yield pytree.tree_map(lambda *parts: torch.cat(parts), *(cache[index] for index in indices))
        cache = {index: sub_batch for index, sub_batch in cache.items() if index >= indices[-1]}
