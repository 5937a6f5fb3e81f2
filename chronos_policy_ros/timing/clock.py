"""The executor's clock, on its own host and as estimated by another host."""

from collections import deque

from chronos_policy_ros.timing.units import MS

MIN_STEP_NS = 20 * MS
_MAX_ROUND_TRIPS = 50


class SteadyClock:
    """Wall time, advanced by the monotonic clock and rebased only when the wall clock steps."""

    def __init__(self, wall_ns: int, monotonic_ns: int) -> None:
        self.offset_ns = wall_ns - monotonic_ns
        self.step_count = 0

    def detect_step_ns(self, before_ns: int, wall_ns: int, after_ns: int) -> int:
        """Return the wall clock's step since the last call, or 0, and rebase by it.

        `wall_ns` is read between the monotonic readings `before_ns` and `after_ns`, so suspending
        the process between readings is not detected as a step.
        """
        earliest_ns = before_ns + self.offset_ns
        latest_ns = after_ns + self.offset_ns
        expected_ns = min(max(wall_ns, earliest_ns), latest_ns)
        step_ns = wall_ns - expected_ns
        if abs(step_ns) < MIN_STEP_NS:
            return 0
        self.offset_ns += step_ns
        self.step_count += 1
        return step_ns


class ClockOffsetEstimator:
    """Estimates the offset from a local monotonic clock to a remote clock from round trips."""

    def __init__(self) -> None:
        self._round_trips: deque[tuple[int, int]] = deque(maxlen=_MAX_ROUND_TRIPS)
        self.offset_ns: int | None = None

    def add(self, sent_ns: int, received_ns: int, answered_ns: int, returned_ns: int) -> None:
        """Add a round trip. `sent_ns` and `returned_ns` are local, the other two remote."""
        travel_ns = (returned_ns - sent_ns) - (answered_ns - received_ns)
        offset_ns = ((received_ns - sent_ns) + (answered_ns - returned_ns)) // 2
        if travel_ns >= 0:
            self._round_trips.append((travel_ns, offset_ns))
            # The shortest round trip has the smallest possible error from asymmetric delays.
            _, self.offset_ns = min(self._round_trips)
