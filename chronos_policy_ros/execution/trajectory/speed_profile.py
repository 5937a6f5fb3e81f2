"""The highest speed at which the limiters can track each segment of a path.

Every limit group is divided by its acceleration limit, and a segment's length is the largest norm
among the groups. Lengths are then in s^2 and speeds in s, and the acceleration limit is 1 for all.
"""

import math
from typing import NamedTuple

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.execution.trajectory.path import CommandedPath, interpolate_rows
from chronos_policy_ros.execution.trajectory.path_layout import TOLERANCES, PathLayout

DECELERATION = 0.9
"""Planned braking uses this fraction of the acceleration limit. The rest is for curvature."""
# A curve may use this fraction of the velocity step that a limiter absorbs.
_CURVE_FRACTION = 0.5
_SCALE_RATIO = 2.5
_MIN_LENGTH = 1e-12
_ZERO = np.zeros(1)


class SpeedProfile(NamedTuple):
    """One entry for each segment. They are lists, because every tick reads single entries."""

    lengths: list[float]
    max_speeds: list[float]
    """From the speed limits."""
    exit_speeds: list[float]
    """At the segment's end, such that the target can brake for all that follows."""
    speed_groups: list[int]
    """The index of the limit group that sets `max_speeds`."""
    longest_groups: list[int]
    """The index of the limit group that sets `lengths`."""


class SpeedProfiler:
    def __init__(self, layout: PathLayout, max_rate: float) -> None:
        """`max_rate` is the largest ratio of path time to real time."""
        self._max_rate = max_rate
        groups = layout.groups
        sizes = [group.columns.stop - group.columns.start for group in groups]
        accelerations = np.array([group.acceleration for group in groups])
        tolerances = np.array([TOLERANCES[group.unit] for group in groups]) / accelerations
        self._columns = np.concatenate(
            [np.arange(len(layout.weights))[one.columns] for one in groups]
        )
        self._weights = layout.weights[self._columns] * np.repeat(tolerances, sizes)
        self._membership = np.repeat(np.eye(len(groups)), sizes, axis=0)
        self._speed_limits = [group.speed for group in groups] / accelerations
        # A limiter absorbs a velocity step of this size within its tolerance.
        velocity_steps = np.sqrt(2 * tolerances)
        self._min_squared_step = float(velocity_steps.min()) ** 2
        self._absorbed_steps = _CURVE_FRACTION * velocity_steps
        shortest, longest = tolerances.min() / 4, 2 * self._speed_limits.max() ** 2
        count = max(math.ceil(math.log(longest / shortest, _SCALE_RATIO)), 1)
        self._scales = shortest * _SCALE_RATIO ** np.arange(count)[:, None]
        self._signed_scales = np.array([-self._scales, self._scales])

    def compute(self, path: CommandedPath, start_s: float) -> SpeedProfile:
        """Return the profile, which is valid from the path time `start_s` on."""
        points = path.values.take(self._columns, axis=1) * self._weights
        group_lengths = self._compute_norms(points[1:] - points[:-1]) + _MIN_LENGTH
        lengths = group_lengths.max(axis=1)
        group_speeds = self._speed_limits * lengths[:, None] / group_lengths
        max_speeds = group_speeds.min(axis=1)
        arc_lengths = np.concatenate([_ZERO, np.add.accumulate(lengths)])

        # The speed on entering each segment, and 0 at the path's end.
        scheduled_speeds = self._max_rate * lengths / (path.times_s[1:] - path.times_s[:-1])
        entry_speeds = np.concatenate([np.minimum(max_speeds, scheduled_speeds), _ZERO])
        squared_speeds = entry_speeds**2 + self._min_squared_step
        ahead = slice(int(path.times_s.searchsorted(start_s)), None)
        curve_speeds = self._compute_curve_speeds(points, arc_lengths, ahead)
        squared_speeds[ahead] = np.minimum(squared_speeds[ahead], curve_speeds**2)
        braking = 2 * DECELERATION * arc_lengths
        squared_speeds = np.minimum.accumulate((squared_speeds + braking)[::-1])[::-1] - braking
        return SpeedProfile(
            lengths.tolist(),
            max_speeds.tolist(),
            np.sqrt(np.maximum(squared_speeds[1:], 0)).tolist(),
            group_speeds.argmin(axis=1).tolist(),
            group_lengths.argmax(axis=1).tolist(),
        )

    def _compute_norms(self, vectors: Floats) -> Floats:
        norms: Floats = np.sqrt(np.square(vectors) @ self._membership)
        return norms

    def _compute_curve_speeds(self, points: Floats, arc_lengths: Floats, rows: slice) -> Floats:
        """Return the highest speed through the curve or corner at the waypoints `rows`.

        Over an arc length h, the direction changes by `turn`. At speed v the velocity changes by
        v * turn, which may be at most the absorbed velocity step plus the time h / v.
        """
        scales = self._scales
        neighbors = arc_lengths[rows] + self._signed_scales
        positions = np.interp(neighbors, arc_lengths, np.arange(len(points)))
        before, after = interpolate_rows(points, positions)
        is_on_path = (neighbors[0] >= 0) & (neighbors[1] <= arc_lengths[-1])
        gains = (is_on_path / scales)[..., None]
        turns = gains * self._compute_norms(before + after - 2 * points[rows]) + _MIN_LENGTH
        absorbed = self._absorbed_steps
        speeds = (absorbed + np.sqrt(absorbed**2 + 4 * turns * scales[..., None])) / (2 * turns)
        slowest: Floats = speeds.min(axis=0).min(axis=1)
        return slowest
