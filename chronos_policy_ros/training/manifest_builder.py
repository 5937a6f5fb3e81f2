"""Build a new model's manifest: network shape, normalization and trained ranges."""

import math

import numpy as np
from pydantic import ValidationError

from chronos_policy_ros.array_types import Bools, Floats
from chronos_policy_ros.config.base import format_validation_error
from chronos_policy_ros.config.model import EncoderShape, NetworkShape
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.config.streams import Stream
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.model.vision.base import ImageEncoder
from chronos_policy_ros.runtime.bundle.manifest import ACTIONS, Manifest, Normalization
from chronos_policy_ros.runtime.bundle.processing import encode_state, to_model_actions
from chronos_policy_ros.runtime.policy import TrainedArm, TrainedStream
from chronos_policy_ros.timing.units import SECOND
from chronos_policy_ros.training.config import TrainingConfig
from chronos_policy_ros.training.data.dataset import TrainingDataset
from chronos_policy_ros.training.data.loader import sample_training_batch

_MIN_HALF_RANGE = 0.005
"""Keeps the noise of a joint that never moved from filling the whole input range."""
_MIN_ROTATION_HALF_RANGE = 0.3
"""The same for the entries of a rotation matrix."""
_REQUEST_COUNT = 8192


def build_trained_arms(robot: Robot) -> dict[str, TrainedArm]:
    return {
        name: TrainedArm(actions=robot.get_arm_actions(arm), measured_labels=arm.measured_labels)
        for name, arm in robot.arms.items()
    }


def build_manifest(
    dataset: TrainingDataset, settings: TrainingConfig, shape: EncoderShape, encoder: ImageEncoder
) -> Manifest:
    robot = dataset.robot
    configs = {name: _get_trained_config(dataset, name) for name in robot.observed_streams}
    manifest = Manifest.model_construct(
        network=_build_network_shape(robot, settings, encoder),
        encoder=encoder.complete_shape(shape),
        inputs={name: (name,) for name in robot.observed_streams},
        streams={
            name: TrainedStream(config=stream, max_age_s=0) for name, stream in configs.items()
        },
        arms=build_trained_arms(robot),
        actions_from_state=settings.actions_from_state,
        **settings.model_dump(
            include={"action_period_s", "max_start_delay_s", "history", "schedule"}
        ),
    )
    rng = np.random.default_rng(settings.seed)
    batch = sample_training_batch(dataset, manifest, settings, rng, _REQUEST_COUNT)
    actions = to_model_actions(manifest, batch.actions, batch.windows)
    scales = {ACTIONS: _fit_scale(actions, manifest.action_space.rotation_columns)}
    streams = {}
    for name, stream in configs.items():
        age_ns = batch.request_ns - batch.windows[name].capture_ns[:, -1]
        fields = {
            "config": stream,
            "frame": _get_frame_id(dataset, name),
            "max_age_s": age_ns.max() / SECOND,
        }
        if not stream.is_camera:
            states = encode_state(manifest, batch.windows, name)
            scales[name] = _fit_scale(states, stream.rotation_columns)
            values = stream.get_bounded_values(dataset.get_values(name))
            fields |= {"low": values.min(axis=0).tolist(), "high": values.max(axis=0).tolist()}
        if name in dataset.resting:
            fields["resting"] = np.median(dataset.resting[name], axis=0).tolist()
        streams[name] = TrainedStream.model_validate(fields)
    return Manifest(**{**dict(manifest), "scales": scales, "streams": streams})


def _build_network_shape(
    robot: Robot, settings: TrainingConfig, encoder: ImageEncoder
) -> NetworkShape:
    streams = robot.observed_streams
    cameras = tuple(name for name, stream in streams.items() if stream.is_camera)
    values = settings.model_dump(include=set(NetworkShape.model_fields)) | {
        "action_dim": robot.action_space.model_width,
        "proprio_dims": {
            name: stream.model_width for name, stream in streams.items() if name not in cameras
        },
        "cameras": cameras,
        "observation_horizons": {
            name: get_history_length(robot, name, settings) for name in streams
        },
        "actions_per_token": math.gcd(settings.actions_per_token, settings.horizon),
        "samples_per_token": {
            name: math.gcd(settings.forces_per_token, stream.count)
            for name, stream in streams.items()
            if stream.modality == "force"
        },
        "states_see_actions": settings.draws == 1,
        "trends": settings.trends
        and any(get_history_length(robot, name, settings) > 1 for name in cameras),
        "feature_dim": encoder.feature_dim,
        "patch_grid": encoder.patch_grid,
    }
    if "rotary_pairs" not in settings.model_fields_set:
        values["rotary_pairs"] = min(settings.rotary_pairs, settings.dim // settings.heads // 2)
    try:
        return NetworkShape.model_validate(values)
    except ValidationError as error:
        raise ChronosError(f"--set: {format_validation_error(error, values)}") from error


def get_history_length(robot: Robot, name: str, settings: TrainingConfig) -> int:
    """Return how many of the stream's samples the model sees."""
    stream = robot.streams[name]
    if stream.modality == "force":
        return stream.count
    if settings.history == "latest":
        return 2  # As in Diffusion Policy.
    # Relative to itself, the newest pose carries no information.
    is_anchor = any(arm.relative and arm.state == name for arm in robot.arms.values())
    if settings.newest_only and "count" not in stream.model_fields_set and not is_anchor:
        return 1
    return stream.count


def _get_trained_config(dataset: TrainingDataset, name: str) -> Stream:
    stream = dataset.robot.streams[name]
    values = None if stream.is_camera else dataset.get_values(name)
    return stream.as_trained(_get_frame_id(dataset, name), values, dataset.wrapped[name])


def _get_frame_id(dataset: TrainingDataset, name: str) -> str:
    frame_ids = sorted(dataset.frame_ids[name])
    if error := dataset.robot.streams[name].get_mixed_frames_error(frame_ids):
        raise ChronosError(f"{name}: {error}")
    return frame_ids[0]


def _fit_scale(values: Floats, rotations: Bools) -> Normalization:
    rows = values.reshape(-1, values.shape[-1])
    low, high = rows.min(axis=0), rows.max(axis=0)
    offset = (low + high) / 2
    scale = np.maximum(
        (high - low) / 2, np.where(rotations, _MIN_ROTATION_HALF_RANGE, _MIN_HALF_RANGE)
    )
    return Normalization(offset=tuple(offset.tolist()), scale=tuple(scale.tolist()))
