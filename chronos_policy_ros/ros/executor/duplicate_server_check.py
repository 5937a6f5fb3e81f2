"""The executor's check that only one policy server is alive."""

import time

from chronos_policy_ros.execution.termination import Termination, TerminationReason
from chronos_policy_ros.ros.core.subscriptions import PollingSubscription
from chronos_policy_ros.ros.introspection.liveliness import SequenceTracker

_DUPLICATE = Termination(TerminationReason.SECOND_PUBLISHER, "Two policy servers run. Stop one.")
_DUPLICATE_OR_KILLED = Termination(
    TerminationReason.SECOND_PUBLISHER,
    "Two policy servers run. Stop one, or wait 20 s if one was killed.",
)


class DuplicateServerCheck:
    def __init__(
        self, chunks: PollingSubscription, statuses: PollingSubscription, timeout_ns: int
    ) -> None:
        """A server that has been silent for `timeout_ns` is no duplicate."""
        self._chunks = chunks
        self._timeout_ns = timeout_ns
        self._trackers = (SequenceTracker(), SequenceTracker())
        chunks.sequence_tracker, statuses.sequence_tracker = self._trackers
        self._start_count = 0

    def on_run_start(self) -> None:
        self._start_count = self._chunks.count_publishers()

    def find_fault(self, *, running: bool) -> Termination | None:
        publisher_count = self._chunks.count_publishers()
        if running:
            self._start_count = min(self._start_count, publisher_count)
        if publisher_count <= 1:
            return None
        # A server that appears during a run is a duplicate even before it publishes.
        if running and publisher_count > self._start_count:
            return _DUPLICATE
        for tracker in self._trackers:
            if not tracker.has_sequence_numbers:
                return _DUPLICATE_OR_KILLED
            overlap_ns = tracker.overlap_ns
            if overlap_ns is not None and time.monotonic_ns() - overlap_ns < self._timeout_ns:
                return _DUPLICATE
        return None
