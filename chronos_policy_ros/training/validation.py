"""The error on held-out episodes, and two baselines that a useful model must beat."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from accelerate.utils import send_to_device

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.model.policy import PolicyNetwork
from chronos_policy_ros.model.transformer import Observation
from chronos_policy_ros.runtime.bundle.manifest import (
    ACTIONS,
    CLEAR_ERROR_RATIO,
    Manifest,
    is_validation_failure,
)
from chronos_policy_ros.runtime.bundle.processing import shift_to_model_revolution, to_robot_actions
from chronos_policy_ros.timing.history import SampleWindow
from chronos_policy_ros.timing.units import MS
from chronos_policy_ros.training.config import TRAINING_CONDITIONS
from chronos_policy_ros.training.data.dataset import RequestBatch, TrainingDataset
from chronos_policy_ros.training.data.loader import Examples, to_examples

_LATENCIES_MS = (0, 100, 200, 400)
_BATCH_SIZE = 16
_MAX_REQUESTS = 512
_MAX_LARGE_MODEL_REQUESTS = 64


class ValidationMetrics(NamedTuple):
    """Mean distances between whole predicted chunks and the demonstrated actions."""

    error: float
    still_error: float
    """The error of a target that stays where it was at the request."""
    blind_error: float
    """The model's error when it is given another episode's images."""
    unit: str
    error_by_latency_ms: dict[int, float]

    @property
    def table(self) -> tuple[tuple[str, str], list[tuple[str, float]]]:
        """The header and rows of a table for display."""
        delayed_errors = {ms: error for ms, error in self.error_by_latency_ms.items() if ms}
        return ("Held-out episodes", f"Error, {self.unit}"), [
            ("The model", self.error),
            *((f"The model, {ms} ms late", error) for ms, error in delayed_errors.items()),
            ("The model, given another episode's images", self.blind_error),
            ("Holding still", self.still_error),
        ]

    @property
    def failed(self) -> bool:
        return is_validation_failure(self.error, self.still_error, self.blind_error)

    @property
    def summary(self) -> str:
        if self.failed:
            return (
                "The model does little better than holding still. Do not run it: a start will be "
                "refused. Record more episodes, and check them with `chronos inspect`."
            )
        if self.error >= CLEAR_ERROR_RATIO * self.still_error:
            return (
                "The model uses its camera, but is not much closer to the episodes than holding "
                "still. That is expected if they do the same task in several ways, and otherwise "
                "means too few episodes. Make its first run a slow one."
            )
        if self.error >= CLEAR_ERROR_RATIO * self.blind_error:
            return (
                "The model ignores its camera: it does as well on another episode's images, so it "
                "will repeat one motion wherever objects are. Vary the scene between episodes, and "
                "check that the camera shows what matters."
            )
        return "The model beats holding still, and uses its camera."


@torch.no_grad()
def compute_validation_metrics(
    policy: PolicyNetwork, held_out: TrainingDataset, training: TrainingDataset, manifest: Manifest
) -> ValidationMetrics:
    """Compute all errors on the same requests with the same noise. Latency is a start delay."""
    is_large = manifest.encoder is not None and manifest.encoder.is_shared
    max_count = _MAX_LARGE_MODEL_REQUESTS if is_large else _MAX_REQUESTS
    # Requests less than one action period apart would be redundant.
    count = min(max_count, max(int(held_out.duration_s / manifest.action_period_s), _BATCH_SIZE))
    by_latency: dict[int, list[float]] = {latency_ms: [] for latency_ms in _LATENCIES_MS}
    constant_errors, shuffled_errors = [], []
    for seed in range(count // _BATCH_SIZE):
        batches = {ms: _sample_batch(held_out, manifest, seed, ms) for ms in _LATENCIES_MS}
        examples = {ms: to_examples(held_out, manifest, batch) for ms, batch in batches.items()}
        # A start delay changes only the times, so the images are encoded once.
        encoded = _encode_images(policy, examples[0])
        for latency_ms, errors in by_latency.items():
            delayed = _replace_images(manifest, examples[latency_ms], encoded)
            errors.append(_compute_error(policy, manifest, batches[latency_ms], delayed, seed))
        batch = batches[0]
        constant_actions = held_out.interpolate_actions(batch.request_ns[:, None])
        constant_errors.append(_compute_distance(manifest, batch, constant_actions))
        other_batch = _sample_batch(training, manifest, seed + count, 0)
        other_observed = to_examples(training, manifest, other_batch).observed
        shuffled = _replace_images(manifest, examples[0], other_observed)
        shuffled_errors.append(_compute_error(policy, manifest, batch, shuffled, seed))
    means = {latency_ms: _compute_mean(errors) for latency_ms, errors in by_latency.items()}
    unit = "mm" if _has_poses(manifest) else "joint units"
    return ValidationMetrics(
        means[0], _compute_mean(constant_errors), _compute_mean(shuffled_errors), unit, means
    )


def _encode_images(policy: PolicyNetwork, examples: Examples) -> dict[str, Observation]:
    observed = send_to_device(examples.observed, next(policy.parameters()).device)
    return policy.run_trainable(policy.run_frozen(observed))


def _replace_images(
    manifest: Manifest, examples: Examples, source: Mapping[str, Observation]
) -> Examples:
    """Return `examples` with the pixels or features of `source`, at their own times."""
    observed = dict(examples.observed)
    for camera in manifest.network.cameras:
        observed[camera] = observed[camera].replace_values(source[camera].values)
    return examples.replace_observed(observed)


def _compute_mean(errors: list[float]) -> float:
    return float(f"{np.mean(errors):.4g}")


def _sample_batch(
    dataset: TrainingDataset, manifest: Manifest, seed: int, latency_ms: int
) -> RequestBatch:
    conditions = [TRAINING_CONDITIONS["recorded"]]
    delay_ns = np.full(_BATCH_SIZE, latency_ms * MS)
    return dataset.sample_batch(
        np.random.default_rng(seed), _BATCH_SIZE, manifest, conditions, delay_ns
    )


def _compute_error(
    policy: PolicyNetwork, manifest: Manifest, batch: RequestBatch, examples: Examples, seed: int
) -> float:
    chunks = predict_chunks(policy, manifest, batch, examples, seed)
    return _compute_distance(manifest, batch, chunks)


def predict_chunks(
    policy: PolicyNetwork,
    manifest: Manifest,
    batch: RequestBatch,
    examples: Examples,
    seed: int = 0,
) -> Floats:
    """Return the model's predictions [requests, horizon, width], in the robot's units."""
    noise = torch.randn(examples.actions.shape, generator=torch.Generator().manual_seed(seed))
    inputs = examples.observed, examples.action_times_s, noise
    normalized = policy.predict(*send_to_device(inputs, next(policy.parameters()).device))
    chunks = []
    for row, encoded in enumerate(manifest.scales[ACTIONS].denormalize(normalized.cpu().numpy())):
        windows = {
            name: SampleWindow(*(part[row] for part in w)) for name, w in batch.windows.items()
        }
        chunks.append(to_robot_actions(manifest, encoded, windows))
    return np.array(chunks)


def _has_poses(manifest: Manifest) -> bool:
    return any(arm.pose_count for arm in manifest.action_space.arms)


def _compute_distance(manifest: Manifest, batch: RequestBatch, chunks: Floats) -> float:
    """Return the mean position error in millimetres, or the joint error if no arm has a pose."""
    predicted = shift_to_model_revolution(manifest, chunks, batch.windows)
    expected = shift_to_model_revolution(manifest, batch.actions, batch.windows)
    distances: list[np.floating] = []
    for arm, difference in manifest.action_space.split(predicted - expected):
        if arm.pose_count:
            distances.append(1000 * np.linalg.norm(difference[..., :3], axis=-1).mean())
        elif not _has_poses(manifest):
            distances.append(np.abs(difference[..., : arm.joints]).mean())
    return float(np.mean(distances))
