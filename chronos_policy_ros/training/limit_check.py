"""Compare the robot file's limits with the demonstrated motion, and raise those too low."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from chronos_policy_ros.array_types import Floats, Ints
from chronos_policy_ros.config.arms import Arm, Limits
from chronos_policy_ros.config.file import load_robot, update_robot_file
from chronos_policy_ros.config.physical_bounds import find_implausible_value
from chronos_policy_ros.console import stderr_console
from chronos_policy_ros.timing.lag_estimation import Signal
from chronos_policy_ros.timing.units import to_ns
from chronos_policy_ros.training.data.dataset import TrainingDataset

_SAMPLE_COUNT = 16384
_STEP_S = 0.1
"""The finite-difference step. It is long enough that single commands do not count as speed."""
_PEAK_QUANTILE = 0.99
_PEAK_TOLERANCE = 1.1
"""A peak exceeds a limit from this ratio on, so an operator who worked at the limit does not."""
_POSITION_TOLERANCE = 0.005
"""The same for a position range, in metres or radians."""
_HEADROOM = 1.25
"""The ratio of a raised limit to the peak."""
_STILL_RAD = 0.01
"""A joint that moves less than this in two steps stands still."""
_MAX_SAG_FRACTION = 0.5
"""`--write` raises `following_rad` to at most this fraction of `distance_rad`."""


class _Peak(NamedTuple):
    key: str
    joint: str
    """Its name, or "" for a pose."""
    value: float


class ExceededLimit(NamedTuple):
    arm: str
    key: str
    """Under `limits`, followed by a dot and the joint or axis if it has one."""
    message: str
    required_value: float | None = None
    """What `--write` sets. None for ranges and distance limits, which protect the environment."""


def find_exceeded_limits(dataset: TrainingDataset) -> Iterator[ExceededLimit]:
    """Yield each limit that would keep a policy from moving as the demonstrations do."""
    robot = dataset.robot
    if robot.from_dataset:
        return
    start_ns = dataset.sample_request_times(np.random.default_rng(0), _SAMPLE_COUNT)
    times_ns = start_ns[:, None] + to_ns(_STEP_S) * np.arange(3)
    # The last action is held after an episode's end, which would count as an abrupt stop.
    times_ns = times_ns[dataset.is_request_time(times_ns).all(axis=1)]
    if not len(times_ns):
        return
    parts = robot.action_space.split(dataset.interpolate_actions(times_ns))
    for (name, arm), (_, actions) in zip(robot.arms.items(), parts, strict=True):
        limits = arm.limits
        if arm.action == "joints":
            assert limits.joint_range_rad
            joints = robot.get_joint_names(arm)
            ranges = {f"joint_range_rad.{joint}": limits.joint_range_rad[joint] for joint in joints}
            targets = actions[..., : len(joints)]
            peaks: list[_Peak] = []
            for index, joint in enumerate(joints):
                peaks += _measure_dynamics(
                    arm, "rad", np.diff(targets[..., [index]], axis=1), joint
                )
            peaks += _measure_sag(dataset, arm, times_ns, targets)
        else:
            assert limits.workspace_m
            ranges = {f"workspace_m.{axis}": span for axis, span in limits.workspace_m}
            peaks = [
                *_measure_dynamics(arm, "m", np.diff(actions[..., :3], axis=1)),
                *_measure_dynamics(arm, "rad", _diff_rotations(actions)),
            ]
        yield from _check_ranges(name, ranges, actions[:, 0, : len(ranges)])
        for peak in peaks:
            yield from _check_peak(name, limits, peak)


def write_limits(robot_file: Path, exceeded_limits: Sequence[ExceededLimit]) -> None:
    """Raise the limits that have a `required_value` in `robot_file`, and print each change."""
    for name, path, message, value in exceeded_limits:
        if value is None:
            stderr_console.print(message)
            continue
        # Loaded anew for each key, because arms may share their limits through a YAML alias.
        robot = load_robot(robot_file)
        arm = robot.arms[name]
        key, _, joint = path.partition(".")
        current = _get_limit(arm.limits, key, joint)
        if value <= current:
            continue
        by_joint = {one: _get_limit(arm.limits, key, one) for one in robot.get_joint_names(arm)}
        setting = by_joint | {joint: value} if joint else value
        update_robot_file(robot_file, ("arms", name, "limits"), {key: setting})
        stderr_console.print(
            f"{robot_file}: raised arms.{name}.limits.{path} from {current:g} to {value:g}."
        )


def _diff_rotations(poses: Floats) -> Floats:
    """Return the rotation vectors [N, T - 1, 3] between consecutive poses [N, T, 7]."""
    before = Rotation.from_quat(poses[:, :-1, 3:7].reshape(-1, 4))
    after = Rotation.from_quat(poses[:, 1:, 3:7].reshape(-1, 4))
    vectors: Floats = (after * before.inv()).as_rotvec()
    return vectors.reshape(len(poses), -1, 3)


def _check_ranges(
    name: str, ranges: Mapping[str, tuple[float, float]], positions: Floats
) -> Iterator[ExceededLimit]:
    for (key, (low, high)), values in zip(ranges.items(), positions.T, strict=True):
        excess = np.maximum(low - values, values - high)
        if np.quantile(excess, _PEAK_QUANTILE) > _POSITION_TOLERANCE:
            message = (
                f"{name}: the episodes span {values.min():.2f} to {values.max():.2f}, but `{key}` "
                f"is [{low:g}, {high:g}]. A run stays inside it, so widen it if that is safe."
            )
            yield ExceededLimit(name, key, message)


def _measure_dynamics(
    arm: Arm, unit: str, displacements: Floats, joint: str = ""
) -> Iterator[_Peak]:
    """Yield the peaks in `unit` ("m" or "rad") of consecutive `displacements` [N, 2, axes]."""
    velocities = displacements / _STEP_S
    speed = _compute_peak(velocities.mean(axis=1))
    acceleration = _compute_peak(np.diff(velocities, axis=1)[:, 0] / _STEP_S)
    yield _Peak(f"speed_{unit}_per_s", joint, speed)
    yield _Peak(f"acceleration_{unit}_per_s2", joint, acceleration)
    yield _Peak(f"distance_{unit}", joint, speed * arm.controller.actuation_lag_s)


def _measure_sag(
    dataset: TrainingDataset, arm: Arm, times_ns: Ints, targets: Floats
) -> Iterator[_Peak]:
    """Yield how far each joint stands from `targets` [N, 3, joints] while they and it are still."""
    if arm.labels != "commands" or arm.state not in dataset.robot.observed_streams:
        return
    signal = Signal(dataset.get_times(arm.state)[0], dataset.get_values(arm.state))
    states = signal.interpolate(times_ns.ravel()).reshape(targets.shape)
    motion_rad = np.maximum(np.ptp(states, axis=1), np.ptp(targets, axis=1))
    errors = (targets - states)[:, -1]
    for index, joint in enumerate(dataset.robot.get_joint_names(arm)):
        if (is_still := motion_rad[:, index] < _STILL_RAD).any():
            yield _Peak("following_rad", joint, _compute_peak(errors[is_still, index, None]))


def _compute_peak(vectors: Floats) -> float:
    return float(np.quantile(np.linalg.norm(vectors, axis=1), _PEAK_QUANTILE))


def _get_limit(limits: Limits, key: str, joint: str) -> float:
    if not joint:
        return float(getattr(limits, key))
    return float(np.max(limits.get_angular_limit(key, [joint])))


def _check_peak(name: str, limits: Limits, peak: _Peak) -> Iterator[ExceededLimit]:
    key, joint, value = peak
    limit = _get_limit(limits, key, joint)
    # A run is held at any excess over `following_rad`. The other limits only cost time.
    is_following = key == "following_rad"
    if value <= (1 if is_following else _PEAK_TOLERANCE) * limit:
        return
    path = f"{key}.{joint}" if joint else key
    effect = "held as `not_following`" if is_following else "slower than demonstrated"
    message = (
        f"{name}: the episodes reach {value:.3g}, but `{path}` is {limit:g}, so a run will be "
        f"{effect}. "
    )
    required = float(f"{_HEADROOM * value:.2g}")
    if key.startswith("distance") or (
        is_following and required > _MAX_SAG_FRACTION * _get_limit(limits, "distance_rad", joint)
    ):
        remedy = f"Set it to {required:g} only if a blocked arm may press that much harder."
        yield ExceededLimit(name, path, message + remedy)
    elif find_implausible_value(Limits.model_validate({key: required}), None, None):
        remedy = "That is implausible for an arm, so check the episodes' units and stamps."
        yield ExceededLimit(name, path, message + remedy)
    else:
        remedy = f"If that is safe, set it to {required:g}, as `train --write` does."
        yield ExceededLimit(name, path, message + remedy, required)
