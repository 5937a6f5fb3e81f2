"""One arm's target, behind a limiter for its position and rotation, or for its joints."""

import math
from typing import NamedTuple

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.config.arms import Arm
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.execution.trajectory.limiter import (
    Bounds,
    JointLimiter,
    Limiter,
    RotationLimiter,
)
from chronos_policy_ros.geometry.vectors import Vector


class LimitedPart(NamedTuple):
    columns: slice
    """Of the target."""
    limiter: Limiter
    unit: str
    """`m` or `rad`, as in the keys of `limits`."""


class TargetLimiter:
    """The target begins at rest at `start`, and only its limiters move it."""

    def __init__(self, robot: Robot, arm: Arm, start: Floats) -> None:
        limits, names, state = arm.limits, robot.get_joint_names(arm), start.tolist()
        angular = (
            limits.get_angular_limit("speed_rad_per_s", names),
            limits.get_angular_limit("acceleration_rad_per_s2", names),
            limits.get_angular_limit("distance_rad", names),
        )
        if arm.action == "joints":
            assert limits.joint_range_rad
            low, high = np.array([limits.joint_range_rad[name] for name in names]).T
            joints = JointLimiter(Bounds(*angular, low, high), state)
            self.parts = [LimitedPart(slice(0, len(start)), joints, "rad")]
        else:
            assert limits.workspace_m
            box = limits.workspace_m
            linear = (limits.speed_m_per_s, limits.acceleration_m_per_s2, limits.distance_m)
            low, high = np.array([box.x, box.y, box.z]).T
            self.parts = [
                LimitedPart(slice(0, 3), Limiter(Bounds(*linear, low, high), state[:3]), "m"),
                LimitedPart(slice(3, 7), RotationLimiter(Bounds(*angular), state[3:]), "rad"),
            ]
        self.limiters = [part.limiter for part in self.parts]
        self.primary = self.limiters[0]
        """The limiter of the position, or of the joints."""
        self._update_target()

    @property
    def bounds_violation(self) -> float:
        """How far the target is outside the workspace or the joint ranges, in distance limits."""
        bounds, position = self.primary.bounds, self.primary.position
        excess = np.clip(position, bounds.low, bounds.high) - position
        return self.primary.compute_ratio(excess.tolist(), bounds.distance)

    @property
    def stopping_time_s(self) -> float:
        return max(limiter.stopping_time_s for limiter in self.limiters)

    @property
    def stopping_target(self) -> Floats:
        """Where the target would stop if it braked now."""
        return np.concatenate([limiter.stopping_position for limiter in self.limiters])

    def interpolate(self, start: Floats, end: Floats, fraction: float) -> Floats:
        """Return the state at `fraction` of the geodesic from `start` to `end`."""
        first, last, state = start.tolist(), end.tolist(), []
        for columns, limiter, _ in self.parts:
            step = limiter.subtract(last[columns], first[columns])
            state += limiter.add(first[columns], step, fraction)
        return np.array(state)

    def track(
        self, reference: Floats, measured: Floats, step_s: float, max_stopping_s: float = math.inf
    ) -> None:
        goal, reading = reference.tolist(), measured.tolist()
        for columns, limiter, _ in self.parts:
            limiter.track(goal[columns], reading[columns], step_s, max_stopping_s)
        self._update_target()

    def move_toward(self, goal: Floats, step_s: float) -> None:
        for columns, limiter, _ in self.parts:
            limiter.move_toward(goal[columns].tolist(), step_s)
        self._update_target()

    def brake(self, step_s: float) -> None:
        for limiter in self.limiters:
            limiter.brake(step_s)
        self._update_target()

    def _update_target(self) -> None:
        state: Vector = []
        for limiter in self.limiters:
            state += limiter.position
        self.target: Floats = np.array(state, np.float64)
