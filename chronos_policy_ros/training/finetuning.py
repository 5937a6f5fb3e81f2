"""The manifest of a fine-tuned model: its parent's, widened to cover the new episodes."""

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.console import stderr_console
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.runtime.bundle.manifest import ACTIONS, Manifest, Normalization
from chronos_policy_ros.runtime.bundle.processing import encode_state, to_model_actions
from chronos_policy_ros.runtime.policy import TrainedStream
from chronos_policy_ros.timing.units import SECOND
from chronos_policy_ros.training.config import TrainingConfig
from chronos_policy_ros.training.data.dataset import RequestBatch, TrainingDataset
from chronos_policy_ros.training.data.loader import sample_training_batch

_REQUEST_COUNT = 8192
_RANGE_QUANTILES = (0.002, 0.998)  # Values beyond these are outliers.
# The network clips its actions at 1, whereas inputs only leave the training distribution.
_ACTION_THRESHOLD, _INPUT_THRESHOLD = 1.05, 2.0


def build_finetuning_manifest(
    parent: Manifest, dataset: TrainingDataset, settings: TrainingConfig
) -> Manifest:
    """Return the new manifest. Weights depend on the normalization, so it changes minimally."""
    rng = np.random.default_rng(settings.seed)
    batch = sample_training_batch(dataset, parent, settings, rng, _REQUEST_COUNT)
    scales = {}
    for name, scale in parent.scales.items():
        if name == ACTIONS:
            values = to_model_actions(parent, batch.actions, batch.windows)
        else:
            values = encode_state(parent, batch.windows, name)
        threshold = _ACTION_THRESHOLD if name == ACTIONS else _INPUT_THRESHOLD
        scales[name] = widen_scale(scale, values, threshold)
        if scales[name] != scale:
            stderr_console.print(
                f"The episodes exceed the model's range of {name}, so it is widened."
            )
    streams = {
        name: _extend_trained_stream(name, trained, dataset, batch)
        for name, trained in parent.streams.items()
    }
    return parent.model_copy(update={"scales": scales, "streams": streams})


def widen_scale(scale: Normalization, values: Floats, threshold: float) -> Normalization:
    """Extend each end of the range to `values` that exceed `threshold` in normalized units."""
    offset, half_range = np.array(scale.offset), np.array(scale.scale)
    low, high = np.quantile(values.reshape(-1, len(offset)), _RANGE_QUANTILES, axis=0)
    below = np.where(low < offset - threshold * half_range, offset - half_range - low, 0)
    above = np.where(high > offset + threshold * half_range, high - offset - half_range, 0)
    return Normalization(
        offset=(offset + (above - below) / 2).tolist(),
        scale=(half_range + (above + below) / 2).tolist(),
    )


def _extend_trained_stream(
    name: str, trained: TrainedStream, dataset: TrainingDataset, batch: RequestBatch
) -> TrainedStream:
    """Return the stream's trained range, covering both the earlier episodes and `dataset`."""
    for frame_id in sorted(dataset.frame_ids[name]):
        if error := trained.config.get_frame_error(trained.frame, frame_id):
            raise ChronosError(f"{name}: in some episodes, {error}")
    age_s = (batch.request_ns - batch.windows[name].capture_ns[:, -1]).max() / SECOND
    changes: dict[str, object] = {"max_age_s": max(trained.max_age_s, float(age_s))}
    if trained.low:
        values = trained.config.get_bounded_values(dataset.get_values(name))
        changes["low"] = tuple(np.minimum(trained.low, values.min(axis=0)).tolist())
        changes["high"] = tuple(np.maximum(trained.high, values.max(axis=0)).tolist())
    if name in dataset.resting:
        changes["resting"] = tuple(np.median(dataset.resting[name], axis=0).tolist())
    return trained.model_copy(update=changes)
