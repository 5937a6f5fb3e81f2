"""Buffers of recent samples, and the sample selection that training and deployment share."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from chronos_policy_ros.array_types import Array, Bools, Ints
from chronos_policy_ros.timing.time_scaling import MIN_SPEED, to_real_duration_ns
from chronos_policy_ros.timing.units import SECOND

# Extra history for a window that ends before the newest sample, or holds the latest samples.
_EXTRA_SPAN_NS = 2 * SECOND


class Sample(NamedTuple):
    capture_ns: int
    arrival_ns: int
    value: Array


class SampleWindow(NamedTuple):
    """One stream's selected samples, oldest first, after any leading batch axes."""

    capture_ns: Ints
    valid: Bools
    values: Array


class SamplingRule(NamedTuple):
    """The rule that selects a stream's samples for its window."""

    count: int  # type: ignore[assignment]
    spacing_ns: int
    latest: bool = False
    """Select the latest `count` samples, regardless of their spacing."""
    ends_at_frame: bool = False
    """End at the sample nearest the newest camera image, instead of at the newest sample."""
    joined_to: str | None = None
    """Select the samples nearest the slots of this other stream, which must not be joined."""

    @property
    def span_ns(self) -> int:
        """The duration of history that a run at the minimum speed needs."""
        span_ns = to_real_duration_ns((self.count - 1) * self.spacing_ns, MIN_SPEED)
        if self.latest or self.ends_at_frame or not self.spacing_ns:
            span_ns += _EXTRA_SPAN_NS
        return span_ns


def get_newest_capture_ns(windows: Mapping[str, SampleWindow], streams: Iterable[str]) -> Ints:
    """Return the latest capture time in the windows of `streams`, for each batch entry."""
    newest_ns: Ints = np.array([windows[name].capture_ns[..., -1] for name in streams])
    capture_ns: Ints = newest_ns.max(axis=0)
    return capture_ns


def select_samples(
    capture_ns: Ints, newest: Ints, count: int, spacing_ns: int
) -> tuple[Ints, Bools]:
    """Select the samples nearest each multiple of `spacing_ns` before each index in `newest`.

    `capture_ns` [N] is sorted. A spacing of 0 selects the latest samples. Return indices and a
    validity mask, both [..., count], oldest first. Only the last slot of a repeated sample is
    valid.
    """
    newest = newest[..., None]
    offsets = np.arange(count - 1, -1, -1)
    if spacing_ns:
        indices = find_nearest_sample(capture_ns, capture_ns[newest] - spacing_ns * offsets, newest)
    else:
        indices = np.maximum(newest - offsets, 0)
    valid = np.ones(indices.shape, dtype=bool)
    valid[..., :-1] = capture_ns[indices[..., :-1]] != capture_ns[indices[..., 1:]]
    return indices, valid


def find_nearest_sample(capture_ns: Ints, query_ns: Ints, newest: Ints) -> Ints:
    """Return the index nearest each `query_ns`, at most `newest`. A tie selects the later one."""
    after = np.minimum(np.searchsorted(capture_ns, query_ns), newest)
    before = np.maximum(after - 1, 0)
    is_before_nearer = np.abs(query_ns - capture_ns[before]) < np.abs(capture_ns[after] - query_ns)
    return np.where(is_before_nearer, before, after)


class History:
    """Samples sorted by capture time, regardless of their arrival order."""

    def __init__(self, span_ns: int) -> None:
        self._span_ns = span_ns
        self._capture_ns: list[int] = []
        self._values: list[Array] = []

    def __len__(self) -> int:
        return len(self._capture_ns)

    @property
    def newest_ns(self) -> int:
        return self._capture_ns[-1]

    def add(self, capture_ns: int, value: Array) -> None:
        index = bisect_left(self._capture_ns, capture_ns)
        if index < len(self) and self._capture_ns[index] == capture_ns:
            return
        self._capture_ns.insert(index, capture_ns)
        self._values.insert(index, value)
        # Keep one sample beyond the span: it may be the nearest to the oldest slot.
        expired_count = bisect_left(self._capture_ns, self.newest_ns - self._span_ns) - 1
        if expired_count > 0:
            del self._capture_ns[:expired_count], self._values[:expired_count]

    def clear(self) -> None:
        self._capture_ns.clear()
        self._values.clear()

    def select_window(self, count: int, spacing_ns: int, end_ns: int | None = None) -> SampleWindow:
        """Return the window that ends at the newest sample, or at the one nearest `end_ns`."""
        capture_ns = np.array(self._capture_ns, dtype=np.int64)
        newest = np.array(len(self) - 1)
        if end_ns is not None:
            newest = find_nearest_sample(capture_ns, np.array(end_ns), newest)
        indices, valid = select_samples(capture_ns, newest, count, spacing_ns)
        return SampleWindow(
            capture_ns[indices], valid, np.array([self._values[i] for i in indices])
        )

    def select_aligned_window(self, window: SampleWindow) -> SampleWindow:
        """Return the samples nearest the slots of another stream's window."""
        capture_ns = np.array(self._capture_ns, dtype=np.int64)
        rows = find_nearest_sample(capture_ns, window.capture_ns, np.array(len(self) - 1))
        return SampleWindow(
            capture_ns[rows], window.valid, np.array([self._values[i] for i in rows])
        )

    def to_arrays(self) -> tuple[Ints, Array]:
        return np.array(self._capture_ns, dtype=np.int64), np.array(self._values)


class Histories(Mapping[str, History]):
    """The histories of several streams by name, with their sampling rules."""

    def __init__(self, sampling: Mapping[str, SamplingRule], cameras: Sequence[str]) -> None:
        self._sampling = sampling
        self._cameras = cameras
        self._histories = {name: History(rule.span_ns) for name, rule in sampling.items()}

    def __getitem__(self, name: str) -> History:
        return self._histories[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._histories)

    def __len__(self) -> int:
        return len(self._histories)

    @property
    def missing(self) -> list[str]:
        """The streams that have no sample yet."""
        return [name for name, history in self._histories.items() if not history]

    def clear(self) -> None:
        for history in self._histories.values():
            history.clear()

    def select_windows(self, speed: float = 1) -> dict[str, SampleWindow]:
        """Return each stream's window, spaced for `speed`. Every stream must have a sample."""
        image_ns = max(self._histories[name].newest_ns for name in self._cameras)
        windows = {}
        for name, rule in self._sampling.items():
            if rule.joined_to is None:
                spacing_ns = 0 if rule.latest else to_real_duration_ns(rule.spacing_ns, speed)
                end_ns = image_ns if rule.ends_at_frame else None
                windows[name] = self._histories[name].select_window(rule.count, spacing_ns, end_ns)
        for name, rule in self._sampling.items():
            if rule.joined_to is not None:
                windows[name] = self._histories[name].select_aligned_window(windows[rule.joined_to])
        return windows
