"""Preprocessing of the policy server's samples: sign convention, injected timing and tare."""

import heapq
from collections import deque
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from chronos_policy_ros.array_types import Array, Floats
from chronos_policy_ros.config.streams import Stream
from chronos_policy_ros.runtime.policy import PolicySpec
from chronos_policy_ros.sensors.wrench import TARE_NS, compute_resting_value
from chronos_policy_ros.timing.conditions import TimingInjector
from chronos_policy_ros.timing.history import History, SampleWindow
from chronos_policy_ros.timing.latency_estimator import LATENCY_WINDOW
from chronos_policy_ros.timing.units import SECOND


class StreamSample(NamedTuple):
    stream: str
    capture_ns: int
    value: Array
    arrival_ns: int


class ObservationBuffer:
    """Applies each stream's sign convention, and drops or delays samples as `injector` draws.

    `delivery_delays_ns` and `get_current_values` are not affected by injected timing.
    """

    def __init__(
        self, spec: PolicySpec, streams: dict[str, Stream], injector: TimingInjector | None
    ) -> None:
        self._streams = streams
        self._injector = injector
        self._negated_streams = {
            name
            for name, stream in streams.items()
            if stream.needs_negation(spec.streams[name].config)
        }
        self._force_histories = {
            name: History(TARE_NS + SECOND)
            for name, stream in streams.items()
            if stream.modality == "force"
        }
        self._tared_streams = [name for name, stream in streams.items() if stream.tared]
        self._tare: dict[str, Floats] = {}
        self.delivery_delays_ns = {name: deque[int](maxlen=LATENCY_WINDOW) for name in streams}
        self._latest_values: dict[str, Array] = {}
        self._delayed: list[tuple[int, int, StreamSample]] = []
        """A heap ordered by arrival time, then by insertion order."""
        self._sequence = count()
        self._cleared_ns = 0

    def needs_sample(self, stream: str, capture_ns: int) -> bool:
        if stream not in self._streams:
            return False
        return self._injector is None or self._injector.should_deliver(stream, capture_ns)

    def add_sample(
        self, stream: str, capture_ns: int, value: Array, arrival_ns: int
    ) -> StreamSample | None:
        """Return the sample, or None if it is dropped or queued for `pop_due_samples`."""
        if stream not in self._streams or capture_ns < self._cleared_ns:
            return None
        if stream in self._negated_streams:
            value = -value
        self.delivery_delays_ns[stream].append(arrival_ns - capture_ns)
        self._latest_values[stream] = value
        if stream in self._force_histories:
            self._force_histories[stream].add(capture_ns, value)
        if self._injector is None:
            return StreamSample(stream, capture_ns, value, arrival_ns)
        delay_ns = self._injector.sample_delivery_delay_ns(stream, capture_ns)
        if delay_ns is not None:
            sample = StreamSample(stream, capture_ns, value, arrival_ns + delay_ns)
            heapq.heappush(self._delayed, (sample.arrival_ns, next(self._sequence), sample))
        return None

    @property
    def due_ns(self) -> int | None:
        """The arrival time of the next delayed sample."""
        return self._delayed[0][0] if self._delayed else None

    def pop_due_samples(self, now_ns: int) -> Iterator[StreamSample]:
        while self._delayed and self._delayed[0][0] <= now_ns:
            yield heapq.heappop(self._delayed)[2]

    def clear(self, now_ns: int) -> None:
        self._cleared_ns = now_ns
        self._delayed.clear()
        for history in self._force_histories.values():
            history.clear()
        if self._injector:
            self._injector.reset()

    def get_current_values(self, now_ns: int) -> dict[str, Array]:
        """Return each stream's newest sample, or a force sensor's resting value."""
        values = dict(self._latest_values)
        for name, history in self._force_histories.items():
            if history:
                values[name] = self._estimate_resting_value(name, now_ns)
        return values

    def reset_tare(self) -> None:
        self._tare.clear()

    def subtract_tare(
        self, windows: dict[str, SampleWindow], now_ns: int, run_start_ns: int | None
    ) -> dict[str, SampleWindow]:
        """Subtract each force sensor's resting value at `run_start_ns`, or at `now_ns` if None."""
        windows = dict(windows)
        for name in self._tared_streams:
            if run_start_ns is None:
                self._tare[name] = self._estimate_resting_value(name, now_ns)
            elif name not in self._tare:
                self._tare[name] = self._estimate_resting_value(name, run_start_ns)
            windows[name] = windows[name]._replace(values=windows[name].values - self._tare[name])
        return windows

    def _estimate_resting_value(self, name: str, time_ns: int) -> Floats:
        return compute_resting_value(*self._force_histories[name].to_arrays(), time_ns)
