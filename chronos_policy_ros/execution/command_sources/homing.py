"""Each arm's home, and the straight path to it."""

import math
from collections.abc import Mapping

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.config.arms import Limits
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.execution.arm_run import ArmRun, Setpoint
from chronos_policy_ros.execution.command_sources.base import PathSource
from chronos_policy_ros.execution.safety.tracking_monitor import (
    make_distance_limit,
    make_not_following,
)
from chronos_policy_ros.execution.termination import Termination, TerminationReason
from chronos_policy_ros.execution.trajectory.limiter import EPSILON
from chronos_policy_ros.execution.trajectory.path import SEGMENT_S
from chronos_policy_ros.execution.trajectory.path_clock import TimeLoss
from chronos_policy_ros.execution.trajectory.target_limiter import TargetLimiter
from chronos_policy_ros.geometry.distance import JointSpace
from chronos_policy_ros.sensors.decoding import QUATERNION_TOLERANCE

# Homing uses this fraction of the limits, and is never faster than the default limits allow.
_LIMIT_FRACTION = 0.5
_MAX_SPEEDS = {
    "m": Limits.model_fields["speed_m_per_s"].default,
    "rad": Limits.model_fields["speed_rad_per_s"].default,
}
_TIMEOUT_S = 10.0
_MAX_SEGMENTS = 500
# The arm settles at its target, and then the gripper moves.
_SETTLE_S = 0.3
_GRIPPER_S = 0.3


def resolve_homes(robot: Robot, requested: Floats | None, trained: Floats) -> dict[str, Setpoint]:
    """Return by arm the `requested` home, or else the robot file's, or else the `trained` one.

    `requested` and `trained` have the format of `Home.srv`. An arm without a home is omitted.
    """
    if requested is not None:
        homes = _split_homes(robot, requested)
    else:
        homes = _split_homes(robot, trained) if len(trained) else {}
        for name, arm in robot.arms.items():
            if arm.home:
                target = np.array(arm.home.get_target(robot.get_joint_names(arm)))
                homes[name] = Setpoint(target, arm.home.width_m)
    if not homes:
        raise ChronosError(
            "No home is known. Give the arm a `home` in the robot file, or name episodes that "
            "begin there: `chronos home EPISODES`."
        )
    return {name: _validate_home(robot, name, home) for name, home in homes.items()}


def _split_homes(robot: Robot, values: Floats) -> dict[str, Setpoint]:
    sizes = {name: len(robot.get_joint_names(arm)) or 7 for name, arm in robot.arms.items()}
    expected_count = sum(sizes.values()) + sum(1 for arm in robot.arms.values() if arm.gripper)
    if len(values) != expected_count or not np.isfinite(values).all():
        raise ChronosError(
            f"A home needs {expected_count} finite numbers, and this is {values.tolist()!s:.200}. "
            "Give each arm's pose or joints, then its gripper's width."
        )
    remaining, homes = iter(values.tolist()), {}
    for name, arm in robot.arms.items():
        target = np.fromiter(remaining, np.float64, sizes[name])
        homes[name] = Setpoint(target, next(remaining) if arm.gripper else None)
    return homes


def _validate_home(robot: Robot, name: str, home: Setpoint) -> Setpoint:
    arm, target = robot.arms[name], home.action
    if arm.action != "joints":
        norm = math.hypot(*target[3:].tolist())
        if abs(norm - 1) > QUATERNION_TOLERANCE:
            raise ChronosError(f"{name}: its home's quaternion has length {norm:.3g}. Make it 1.")
        target = np.concatenate([target[:3], target[3:] / norm])
    else:
        # An arm that rests on its end stops reads slightly outside the joint ranges.
        bounds = TargetLimiter(robot, arm, target).primary.bounds
        clamped = np.clip(target, bounds.low, bounds.high)
        tolerance = make_distance_limit(arm, JointSpace(robot.get_joint_names(arm)), "following")
        if not tolerance.is_exceeded(target, clamped):
            target = clamped
    if TargetLimiter(robot, arm, target).bounds_violation > EPSILON:
        position = np.round(target if arm.action == "joints" else target[:3], 3).tolist()
        raise ChronosError(f"{name}: its home at {position} is outside its `limits`. Move it.")
    return Setpoint(target, home.width)


class HomingSource(PathSource):
    """Moves the targets from rest to their homes in a straight line, and then sets the grippers."""

    def __init__(
        self,
        runs: Mapping[str, ArmRun],
        now_ns: int,
        time_loss: TimeLoss,
        homes: Mapping[str, Setpoint],
    ) -> None:
        super().__init__(runs, now_ns, time_loss)
        self._runs, self._homes = runs, homes
        self._duration_s = max(_compute_duration_s(runs[name], homes[name]) for name in homes)
        self._arrival_s: float | None = None
        count = min(math.ceil(self._duration_s / SEGMENT_S), _MAX_SEGMENTS)
        phases = np.arange(1, count + 1) / count
        values = np.repeat(self._clock.path.values, count, axis=0)
        for arm in self._layout.arms:
            arm.run.is_homing = True
            if arm.name in homes:
                start, end = arm.run.target_limiter.target, homes[arm.name].action
                values[:, arm.motion] = [
                    arm.run.target_limiter.interpolate(start, end, fraction)
                    for fraction in (1 - np.cos(math.pi * phases)) / 2
                ]
        self._clock.set_path(self._clock.path.join(phases * self._duration_s, values))

    def advance(self, now_ns: int) -> dict[str, Setpoint]:
        setpoints = super().advance(now_ns)
        if self._find_moving_arm() is not None:
            self._arrival_s = None
        elif self._arrival_s is None:
            self._arrival_s = self._now_s
        elif self._now_s - self._arrival_s >= _SETTLE_S:
            for name, home in self._homes.items():
                setpoints[name] = setpoints[name]._replace(width=home.width)
        return setpoints

    def get_termination(self, now_ns: int) -> Termination | None:
        if self._arrival_s is not None:
            has_gripper = any(home.width is not None for home in self._homes.values())
            if self._now_s - self._arrival_s >= _SETTLE_S + (_GRIPPER_S if has_gripper else 0):
                return Termination(TerminationReason.FINISHED, "The arm is home.")
        elif self._now_s > 2 * self._duration_s + _TIMEOUT_S:
            name = str(self._find_moving_arm())
            error = self._runs[name].monitor.measure_error(self._homes[name].action)
            return make_not_following(name, f"it has not reached its home, and is off by {error}.")
        return None

    def _find_moving_arm(self) -> str | None:
        """Return the name of an arm that has not arrived."""
        for name, home in self._homes.items():
            run = self._runs[name]
            target = run.target_limiter.target
            is_near = not run.monitor.tolerance.is_exceeded(target, home.action)
            if self.remaining_s > 0 or not is_near or run.monitor.is_lagging(target):
                return name
        return None


def _compute_duration_s(run: ArmRun, home: Setpoint) -> float:
    """Return how long a half-cosine profile takes to reach `home` at homing's limits."""
    durations_s = [SEGMENT_S]
    for columns, limiter, unit in run.target_limiter.parts:
        travel = limiter.subtract(home.action[columns].tolist(), limiter.position)
        for speed in (_LIMIT_FRACTION * limiter.bounds.speed, _MAX_SPEEDS[unit]):
            durations_s.append(math.pi / 2 * limiter.compute_ratio(travel, speed))
        acceleration = _LIMIT_FRACTION * limiter.bounds.acceleration
        durations_s.append(math.pi * math.sqrt(limiter.compute_ratio(travel, 2 * acceleration)))
    return max(durations_s)
