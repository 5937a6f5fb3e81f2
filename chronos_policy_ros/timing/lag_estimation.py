"""Estimation of the time shift that best aligns two signals, with its uncertainty."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from chronos_policy_ros.array_types import Floats, Ints
from chronos_policy_ros.timing.units import MS, SECOND

_CANDIDATE_LAGS_MS = np.arange(-20, 501, 10)
_MIN_BLOCKS = 3
_MAX_BLOCKS = 40
# The maximum ratio of the lowest cost to the median cost.
_MAX_COST_RATIO = 0.7
_MIN_MOTION = 0.003


class Signal(NamedTuple):
    times_ns: Ints
    values: Floats

    def interpolate(self, times_ns: Ints) -> Floats:
        """Interpolate linearly at `times_ns`, holding the end values outside the signal."""
        query_ns = times_ns - self.times_ns[0]
        sample_ns = self.times_ns - self.times_ns[0]
        return np.stack([np.interp(query_ns, sample_ns, y) for y in self.values.T], axis=-1)

    def sample_held(self, times_ns: Ints) -> Floats:
        """Return the latest row at or before each of `times_ns`, or else the first row."""
        latest = np.searchsorted(self.times_ns, times_ns, side="right") - 1
        rows: Floats = self.values[np.maximum(latest, 0)]
        return rows

    def slice_time(self, start_ns: int, end_ns: int) -> "Signal":
        first, last = np.searchsorted(self.times_ns, (start_ns, end_ns))
        return Signal(self.times_ns[first:last], self.values[first:last])


class LagEstimate(NamedTuple):
    lag_ms: float
    uncertainty_ms: float
    """Two jackknife standard errors, over blocks of the recording."""


def estimate_tracking_lag(pairs: Sequence[tuple[Signal, Signal]]) -> LagEstimate | None:
    """Estimate how far states lag commands in (command, state) `pairs`. None without motion."""
    costs = []
    for command, state in pairs:
        # Interpolation holds a command beyond its ends, which may be wrong before its start.
        start_ns = command.times_ns[0] + _CANDIDATE_LAGS_MS[-1] * MS // 2
        state = state.slice_time(start_ns, command.times_ns[-1])
        if len(state.times_ns) < 10 or state.values.std(axis=0).max() < _MIN_MOTION:
            continue
        starts = find_block_starts(state.times_ns)
        rows = []
        for lag_ms in _CANDIDATE_LAGS_MS:
            error = command.interpolate(state.times_ns - lag_ms * MS) - state.values
            rows.append(np.add.reduceat(np.square(error - error.mean(axis=0)).sum(axis=1), starts))
        costs.append(np.array(rows).T)
    return find_best_shift(_CANDIDATE_LAGS_MS, np.concatenate(costs)) if costs else None


def find_block_starts(times_ns: Ints) -> Ints:
    """Split `times_ns` into blocks of equal duration, and return the first index of each."""
    block_ns = max(SECOND // 2, (times_ns[-1] - times_ns[0]) // _MAX_BLOCKS)
    return np.flatnonzero(np.diff((times_ns - times_ns[0]) // block_ns, prepend=-1))


def find_best_shift(shifts_ms: Ints, costs: Floats) -> LagEstimate | None:
    """Return the shift that minimizes `costs` [blocks, shifts], or None if no minimum is clear."""
    total = costs.sum(axis=0)
    block_count = len(costs)
    at_edge = total.argmin() in (0, len(total) - 1)
    is_distinct = total.min() < _MAX_COST_RATIO * np.median(total)
    if block_count < _MIN_BLOCKS or at_edge or not is_distinct:
        return None
    jackknife_ms = [_refine_minimum(shifts_ms, total - row) for row in costs]
    uncertainty_ms = 2 * np.sqrt((block_count - 1) * np.var(jackknife_ms))
    return LagEstimate(round(_refine_minimum(shifts_ms, total), 1), round(float(uncertainty_ms), 1))


def _refine_minimum(shifts_ms: Ints, cost: Floats) -> float:
    """Return the shift at the vertex of a parabola through the minimum cost and its neighbours."""
    index = min(max(int(cost.argmin()), 1), len(cost) - 2)
    before, lowest, after = cost[index - 1 : index + 2].tolist()
    offset = (before - after) / (2 * max(before - 2 * lowest + after, 1e-300))
    return float(shifts_ms[index] + min(max(offset, -1), 1) * (shifts_ms[1] - shifts_ms[0]))
