"""One episode's slice of a series, and the gaps in it."""

from typing import NamedTuple

import numpy as np

from chronos_policy_ros.array_types import Array, Bools, Floats, Ints
from chronos_policy_ros.data.decoding.decoded_bag import Series
from chronos_policy_ros.timing.lag_estimation import Signal
from chronos_policy_ros.timing.units import MS

MIN_GAP_NS = 100 * MS
_GAP_PERIODS = 5
NO_INTERVALS: Ints = np.zeros((0, 2), dtype=np.int64)
"""Intervals are [N, 2] start and end times in ns, in time order."""


class Track(NamedTuple):
    series: Series
    first_row: int
    """The row of the series at which the episode begins."""
    capture_ns: Ints
    arrival_ns: Ints
    processed_values: Floats | None = None
    """Processed values that replace the rows of the series."""
    spike_count: int = 0
    """The number of samples that were dropped as spikes."""
    wrapped: tuple[int, ...] = ()
    """The joints whose readings wrapped around, and were made continuous."""
    lost_intervals: Ints = NO_INTERVALS
    """For commands: the gaps during which the arm kept moving."""

    def read_values(self) -> Array:
        if self.processed_values is not None:
            return self.processed_values.copy()
        return self.series.read_values(self.first_row, self.first_row + len(self.capture_ns))

    def to_signal(self) -> Signal:
        return Signal(self.capture_ns, self.read_values())

    def with_signal(self, signal: Signal) -> "Track":
        times_ns, values = signal
        return self._replace(capture_ns=times_ns, arrival_ns=times_ns, processed_values=values)

    def drop_spikes(self, spikes: Bools) -> "Track":
        return self._replace(
            capture_ns=self.capture_ns[~spikes],
            arrival_ns=self.arrival_ns[~spikes],
            processed_values=self.read_values()[~spikes],
            spike_count=int(spikes.sum()),
        )


def compute_median_period_ns(times_ns: Ints) -> int:
    return int(np.median(np.diff(times_ns))) if len(times_ns) > 1 else 0


def get_gap_threshold_ns(period_ns: int) -> int:
    """Return the sample interval above which a stream with `period_ns` has a gap."""
    return max(_GAP_PERIODS * period_ns, MIN_GAP_NS)


def find_gaps(times_ns: Ints) -> Ints:
    """Return the [N, 2] intervals without a sample of over five median periods and `MIN_GAP_NS`."""
    rows = np.flatnonzero(
        np.diff(times_ns) > get_gap_threshold_ns(compute_median_period_ns(times_ns))
    )
    return np.stack([times_ns[rows], times_ns[rows + 1]], axis=1)


def is_clear_of(times_ns: Ints, intervals: Ints, before_ns: int, after_ns: int) -> Bools:
    """Return whether each window [time - before_ns, time + after_ns] avoids all `intervals`."""
    started_count = np.searchsorted(intervals[:, 0], times_ns + after_ns)
    clear: Bools = started_count <= np.searchsorted(
        intervals[:, 1], times_ns - before_ns, side="right"
    )
    return clear
