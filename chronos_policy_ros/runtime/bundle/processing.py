"""Preprocessing of a bundle's inputs, and postprocessing of its actions.

A whole chunk is shifted by one multiple of 2 pi, so it stays continuous where it passes pi.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from chronos_policy_ros.array_types import Array, Bools, Floats, Ints
from chronos_policy_ros.config.model import NetworkShape
from chronos_policy_ros.geometry.angles import round_to_revolutions
from chronos_policy_ros.runtime.bundle.manifest import Manifest
from chronos_policy_ros.runtime.policy import Prefix
from chronos_policy_ros.timing.history import SampleWindow
from chronos_policy_ros.timing.units import SECOND


def shift_to_model_revolution(
    manifest: Manifest, actions: Floats, windows: Mapping[str, SampleWindow]
) -> Floats:
    """Shift chunks by whole revolutions, to start nearest the model's wrapped joint angles."""
    shifted = actions.copy()
    for columns, _, wrapped in _iter_continuous_joints(manifest, windows):
        shifted[..., columns] -= round_to_revolutions(actions[..., :1, columns] - wrapped)
    return shifted


def shift_to_driver_revolution(
    manifest: Manifest, actions: Floats, windows: Mapping[str, SampleWindow]
) -> Floats:
    """Shift the model's chunks to the revolution of the newest joint reading."""
    shifted = actions.copy()
    for columns, raw, wrapped in _iter_continuous_joints(manifest, windows):
        shifted[..., columns] += raw - wrapped
    return shifted


def _iter_continuous_joints(
    manifest: Manifest, windows: Mapping[str, SampleWindow]
) -> Iterator[tuple[list[int], Floats, Floats]]:
    """Yield each arm's continuous action columns, and their newest raw and wrapped angles."""
    start = 0
    for arm in (trained.actions for trained in manifest.arms.values()):
        if arm.joints and arm.state in manifest.streams:
            config = manifest.streams[arm.state].config
            if joints := config.wrapping_columns:
                newest = windows[arm.state].values[..., -1:, :]
                columns = [start + joint for joint in joints]
                yield columns, newest[..., joints], config.get_bounded_values(newest)[..., joints]
        start += arm.width


class NetworkInput(NamedTuple):
    values: Array
    times_s: Floats
    """Relative to the first action time."""
    valid: Bools


def to_relative_seconds(times_ns: Ints, origin_ns: Ints) -> Floats:
    seconds: Floats = ((times_ns - origin_ns[..., None]) / SECOND).astype(np.float32)
    return seconds


def get_anchor_poses(manifest: Manifest, windows: Mapping[str, SampleWindow]) -> dict[str, Floats]:
    """Return the newest observed pose of each arm with relative actions, by stream name."""
    arms = (arm.actions for arm in manifest.arms.values())
    return {arm.state: windows[arm.state].values[..., -1, :] for arm in arms if arm.relative}


def encode_state(manifest: Manifest, windows: Mapping[str, SampleWindow], name: str) -> Floats:
    """Return the state input `name`, [..., slots, width], before normalization."""
    anchor_poses = get_anchor_poses(manifest, windows)
    parts = []
    for stream in manifest.inputs[name]:
        config = manifest.streams[stream].config
        parts.append(config.encode_values(windows[stream].values, anchor_poses.get(stream)))
    return np.concatenate(parts, axis=-1)


def build_network_inputs(
    manifest: Manifest, windows: Mapping[str, SampleWindow], first_action_ns: Ints
) -> dict[str, NetworkInput]:
    """Normalize state values and make all times relative. Camera values are left unchanged."""
    inputs = {}
    for name in manifest.network.inputs:
        window = windows[manifest.inputs[name][0]]
        values = window.values
        if name in manifest.network.proprio_dims:
            values = manifest.scales[name].normalize(encode_state(manifest, windows, name))
        inputs[name] = NetworkInput(
            values, to_relative_seconds(window.capture_ns, first_action_ns), window.valid
        )
    return inputs


def flatten_inputs(
    shape: NetworkShape,
    inputs: Mapping[str, NetworkInput],
    action_times_s: Floats,
    noise: Floats,
    prefix: Prefix | None,
) -> list[Any]:
    """Return a batch of one: the inputs of `build_flat_context`, then noise, prefix and weights."""
    arrays: list[Any] = [action_times_s[None]]
    for name in shape.inputs:
        arrays += [inputs[name].times_s[None], inputs[name].valid[None]]
    for name in shape.proprio_dims:
        arrays.append(inputs[name].values[None])
    for name in shape.cameras:
        for encoded_frame in inputs[name].values:
            arrays.extend(encoded_frame)
    if prefix is None:
        prefix = np.zeros_like(noise), np.zeros((len(noise), 1), np.float32)
    actions, weights = prefix
    return [*arrays, noise[None], actions[None], weights[None]]


def to_model_actions(
    manifest: Manifest, actions: Floats, windows: Mapping[str, SampleWindow]
) -> Floats:
    """Encode robot actions, [..., horizon, width], for one request or a batch."""
    wrapped = shift_to_model_revolution(manifest, actions, windows)
    encoded = manifest.action_space.encode(wrapped, get_anchor_poses(manifest, windows))
    return encoded - _compute_origins(manifest, windows)


def to_robot_actions(
    manifest: Manifest, encoded: Floats, windows: Mapping[str, SampleWindow]
) -> Floats:
    """Decode one chunk, [horizon, model width], relative to the request's `windows`."""
    absolute = encoded + _compute_origins(manifest, windows)
    actions = manifest.action_space.decode(absolute, get_anchor_poses(manifest, windows))
    return shift_to_driver_revolution(manifest, actions, windows)


def _compute_origins(manifest: Manifest, windows: Mapping[str, SampleWindow]) -> Floats:
    """Return the origin of the model's positions and joints: the arm's newest sample, or zero."""
    batch_shape = next(iter(windows.values())).valid.shape[:-1]
    origins = np.zeros((*batch_shape, 1, manifest.action_space.model_width))
    if not manifest.actions_from_state:
        return origins
    start = 0
    for arm in manifest.action_space.arms:
        if arm.state in manifest.streams and not arm.relative:
            config = manifest.streams[arm.state].config
            newest = config.get_bounded_values(windows[arm.state].values[..., -1:, :])
            for column in range(start, start + max(9 * arm.pose_count, 1), 9):
                origins[..., column : column + newest.shape[-1]] = newest
        start += arm.model_width
    return origins
