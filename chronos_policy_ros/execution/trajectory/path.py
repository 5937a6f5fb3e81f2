"""The commanded path of all arms and grippers, as a function of its scheduled time."""

from typing import NamedTuple

import numpy as np

from chronos_policy_ros.array_types import Floats

SEGMENT_S = 0.01
"""The usual time between two waypoints."""
# Waypoints that stay after they have been passed, for the curvature at the next ones.
_HISTORY_LENGTH = 40
_MIN_SEGMENT_S = 1e-6


def interpolate_rows(rows: Floats, positions: Floats) -> Floats:
    """Return `rows` [N, D] interpolated linearly at the fractional indices `positions` [...]."""
    indices = positions.astype(int)
    start, end = rows.take(indices, axis=0), rows.take(indices + 1, axis=0, mode="clip")
    interpolated: Floats = start + (positions - indices)[..., None] * (end - start)
    return interpolated


class CommandedPath(NamedTuple):
    """Quadratic segments between waypoints. It holds its last value after its end.

    Times are in seconds since the command source began. A row has the columns of a `PathLayout`.
    """

    times_s: Floats
    values: Floats
    midpoint_offsets: Floats
    """For the segment that begins at each waypoint: its midpoint minus its chord's."""

    @classmethod
    def from_value(cls, value: Floats) -> "CommandedPath":
        return cls(np.zeros(1), value[None], np.zeros((1, len(value))))

    @property
    def end_s(self) -> float:
        return float(self.times_s[-1])

    def sample(self, times_s: Floats) -> Floats:
        """Return the values [N, width] at `times_s` [N]."""
        positions = np.interp(times_s, self.times_s, np.arange(len(self.times_s)))
        indices = positions.astype(int)
        fractions = (positions - indices)[:, None]
        bends = 4 * fractions * (1 - fractions) * self.midpoint_offsets.take(indices, axis=0)
        values: Floats = interpolate_rows(self.values, positions) + bends
        return values

    def get_value(self, time_s: float) -> Floats:
        """Return the row at one time, for a fraction of the cost of `sample`."""
        index = max(int(self.times_s.searchsorted(time_s, "right")) - 1, 0)
        if index == len(self.times_s) - 1:
            value: Floats = self.values[index]
            return value
        start_s, end_s = self.times_s[index : index + 2].tolist()
        u = (time_s - start_s) / (end_s - start_s)
        start, end = self.values[index], self.values[index + 1]
        interpolated: Floats = start + u * (
            end - start + 4 * (1 - u) * self.midpoint_offsets[index]
        )
        return interpolated

    def shift(self, duration_s: float) -> "CommandedPath":
        return CommandedPath(self.times_s + duration_s, self.values, self.midpoint_offsets)

    def discard_before(self, time_s: float) -> "CommandedPath":
        first = max(int(self.times_s.searchsorted(time_s)) - _HISTORY_LENGTH, 0)
        return CommandedPath(*(rows[first:] for rows in self))

    def join(
        self, times_s: Floats, values: Floats, midpoint_offsets: Floats | None = None
    ) -> "CommandedPath":
        """Return the path with waypoints [N, width] at `times_s` [N] in place of any later ones."""
        count = int(self.times_s.searchsorted(times_s[0] - _MIN_SEGMENT_S))
        if midpoint_offsets is None:
            midpoint_offsets = np.zeros(values.shape)
        offsets = np.concatenate([self.midpoint_offsets[:count], midpoint_offsets])
        if 0 < count < len(self.times_s):
            start_s, end_s = self.times_s[count - 1 : count + 1].tolist()
            offsets[count - 1] *= ((times_s[0] - start_s) / (end_s - start_s)) ** 2
        return CommandedPath(
            np.concatenate([self.times_s[:count], times_s]),
            np.concatenate([self.values[:count], values]),
            offsets,
        )
