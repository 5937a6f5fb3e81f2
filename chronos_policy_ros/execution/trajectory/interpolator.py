"""Interpolation of one actuator's part of a chunk."""

from typing import NamedTuple

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.execution.trajectory.path import interpolate_rows

_MIN_NORM = 1e-30


class DeviationLimit(NamedTuple):
    """How far a spline may be from linear interpolation, so that it does not overshoot a step."""

    max_norms: Floats
    """[D]: for each column, the largest Euclidean norm of the deviation of its group."""
    groups: Floats
    """[D, D]: 1 where two columns are of one position, quaternion or joint, and otherwise 0."""


class ChunkInterpolator:
    """A cubic Hermite spline through evenly spaced actions, which holds its end values."""

    def __init__(
        self, times_s: Floats, actions: Floats, now_s: float, limit: DeviationLimit | None
    ) -> None:
        """Of the `actions` [N, D] whose `times_s` [N] have passed, only the last stays, as a knot.

        Without a `limit`, the interpolation is linear.
        """
        first = max(int(times_s.searchsorted(now_s, side="right")) - 1, 0)
        self._times_s, self._actions = times_s[first:], actions[first:]
        self._indices = np.arange(len(self._times_s), dtype=np.float64)
        self.start_s, self.end_s = float(times_s[0]), float(times_s[-1])
        self._limit = limit if len(self._actions) > 2 else None
        if self._limit:
            # With slopes from central differences, the deviation from a chord depends only on the
            # second differences at its two ends. The first and last knots have their neighbor's.
            chords = self._actions[1:] - self._actions[:-1]
            bends = (chords[:-1] - chords[1:]) / 2
            self._bends = np.concatenate([bends[:1], bends, bends[-1:]])

    def sample(self, times_s: Floats) -> Floats:
        """Return the values [M, D] at `times_s` [M]."""
        positions = np.interp(times_s, self._times_s, self._indices)
        values = interpolate_rows(self._actions, positions)
        if self._limit:
            max_norms, groups = self._limit
            u = positions % 1
            deviations = (u - u * u)[:, None] * interpolate_rows(self._bends, positions)
            norms = np.sqrt(np.square(deviations) @ groups)
            values += deviations * (max_norms / np.maximum(norms, max_norms + _MIN_NORM))
        return values
