"""The one clock on which all arms and grippers follow the commanded path."""

import math
from bisect import bisect_right
from collections import defaultdict
from typing import NamedTuple

from chronos_policy_ros.execution.trajectory.limiter import CORRECTION_FRACTION, EPSILON
from chronos_policy_ros.execution.trajectory.path import CommandedPath
from chronos_policy_ros.execution.trajectory.path_layout import TOLERANCES, ArmColumns, PathLayout
from chronos_policy_ros.execution.trajectory.speed_profile import (
    DECELERATION,
    SpeedProfile,
    SpeedProfiler,
)
from chronos_policy_ros.execution.trajectory.target_limiter import LimitedPart
from chronos_policy_ros.geometry.vectors import Vector, scale_vector


class _Step(NamedTuple):
    """The motion of a position, a rotation or an arm's joints on one segment."""

    arm: ArmColumns
    part: LimitedPart
    direction: Vector
    norm: float


_LimitKey = tuple[str, str, str, str]
"""An arm, a key of `limits` with "{}" for its unit, that unit, and a joint or ""."""


class TimeLoss:
    """The time that one run has lost, in seconds."""

    def __init__(self) -> None:
        self.by_limit: dict[str, float] = defaultdict(float)
        """By the limit's key, as `ARM.limits.KEY` or `ARM.limits.KEY.JOINT`."""
        self.starved_s = 0.0

    @property
    def costliest_limit(self) -> str:
        return max(self.by_limit, key=self.by_limit.__getitem__, default="")


class PathClock:
    """Slows down whenever any limit binds, so that a limit changes the timing and not the path.

    Measurements enter only through `ArmRun.compute_margin`, which can slow the clock or stop it.
    """

    def __init__(self, layout: PathLayout, max_rate: float) -> None:
        """`max_rate` is the largest ratio of path time to real time, for catching up."""
        self.path = CommandedPath.from_value(layout.initial_value)
        self.time_s = 0.0
        """The path time that the targets follow now."""
        self.value = layout.initial_value
        """The path's row at `time_s`."""
        self.braking_speed = math.inf
        """The highest speed at `time_s` that the path ahead allows, in the profile's unit."""
        self.binding_limit = ""
        """The key of the limit that last slowed the clock."""
        self._layout = layout
        self._profiler = SpeedProfiler(layout, max_rate)
        self._profile = SpeedProfile([], [], [], [], [])
        self._times_s = [0.0]
        self._speed = 0.0
        self._steps: dict[int, list[_Step]] = {}

    def skip(self, duration_s: float) -> None:
        """Reschedule the path and the position on it `duration_s` later, which reduces the lag."""
        self.path = self.path.shift(duration_s)
        self._times_s = self.path.times_s.tolist()
        self.time_s += duration_s

    def set_path(self, path: CommandedPath) -> None:
        """Follow `path`, which must agree with the present one at `time_s`."""
        self.path = path.discard_before(self.time_s)
        self._profile = self._profiler.compute(self.path, self.time_s)
        self._steps = {}
        self._times_s = self.path.times_s.tolist()

    def advance(self, now_s: float, elapsed_s: float, step_s: float, max_rate: float) -> float:
        """Advance by one tick, never beyond `now_s`. Return the time that limits have cost.

        `step_s` is the tick's duration, which after a late tick is less than `elapsed_s`.
        """
        min_speed = self._speed - DECELERATION * elapsed_s
        remaining_s, lost_s = step_s, 0.0
        while remaining_s > EPSILON and self.time_s < now_s - EPSILON:
            index = bisect_right(self._times_s, self.time_s + EPSILON) - 1
            if index == len(self._times_s) - 1:
                self.time_s, self._speed = now_s, 0.0
                break
            start_s, end_s = self._times_s[index : index + 2]
            scheduled_speed = self._profile.lengths[index] / (end_s - start_s)
            fraction_left = (end_s - self.time_s) / (end_s - start_s)
            speed, key = self._compute_speed(index, fraction_left, min_speed, step_s)
            rate = min(speed / scheduled_speed, max_rate)
            self._speed = rate * scheduled_speed
            available_s = min(end_s, now_s) - self.time_s
            used_s = remaining_s if rate * remaining_s <= available_s else available_s / rate
            self.time_s += rate * used_s
            remaining_s -= used_s
            if rate < 1 - EPSILON:
                lost_s += (1 - rate) * used_s
                arm, template, unit, joint = key
                self.binding_limit = f"{arm}.limits.{template.format(unit)}{joint and '.'}{joint}"
        self.value = self.path.get_value(self.time_s)
        return lost_s

    def _compute_speed(
        self, index: int, fraction_left: float, min_speed: float, step_s: float
    ) -> tuple[float, _LimitKey]:
        """Return the highest speed on a segment in the profile's unit, and the binding limit.

        The limiters' state reduces it no further than to `min_speed`, so that every arm can brake.
        """
        profile, groups = self._profile, self._layout.groups
        length = profile.lengths[index]
        group = groups[profile.longest_groups[index]]
        speed = self.braking_speed = math.sqrt(
            profile.exit_speeds[index] ** 2 + 2 * DECELERATION * length * fraction_left
        )
        key = group.arm, "acceleration_{}_per_s2", group.unit, group.joint

        for arm, part, direction, norm in self._get_steps(index):
            tolerance = TOLERANCES[part.unit]
            tracking_speed = part.limiter.compute_tracking_speed(direction, tolerance)
            candidate = max(tracking_speed * length / norm, min_speed, 0)
            if candidate < speed:
                joint = group.joint if group.arm == arm.name else ""
                speed, key = candidate, (arm.name, "acceleration_{}_per_s2", part.unit, joint)
            margin, name, joint = arm.run.compute_margin(part, direction)
            margin *= length / norm
            candidate = min(math.sqrt(2 * CORRECTION_FRACTION * margin), margin / step_s)
            if max(candidate, min_speed) < speed:
                speed = max(candidate, min_speed)
                key = arm.name, name + "_{}", part.unit, joint

        max_speed = profile.max_speeds[index]
        # A limiter at its speed limit cannot reduce its error, which also bounds the speed.
        if speed > 0.95 * max_speed:
            group = groups[profile.speed_groups[index]]
            speed = min(speed, max_speed)
            key = group.arm, "speed_{}_per_s", group.unit, group.joint
        return speed, key

    def _get_steps(self, index: int) -> list[_Step]:
        """Return the parts that move on a segment. Several ticks share one segment."""
        if index not in self._steps:
            start, end = self.path.values[index : index + 2].tolist()
            self._steps = {index: []}
            for arm in self._layout.arms:
                for part in arm.run.target_limiter.parts:
                    columns, limiter, _ = part
                    step = limiter.subtract(end[arm.target][columns], start[arm.target][columns])
                    if (norm := limiter.compute_norm(step)) >= EPSILON:
                        direction = scale_vector(step, 1 / norm)
                        self._steps[index].append(_Step(arm, part, direction, norm))
        return self._steps[index]
