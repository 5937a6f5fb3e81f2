"""The executor's motion traces in a recording: each arm's targets and their command source."""

from typing import Any, NamedTuple

import numpy as np

from chronos_policy_ros.array_types import Bools, Floats, Ints
from chronos_policy_ros.config.teleop import CommandTopic
from chronos_policy_ros.data.decoding.command_reader import SETPOINTS
from chronos_policy_ros.messages import (
    COMMAND_SOURCES,
    NO_SOURCE,
    OPERATOR,
    POLICY,
    TOPICS,
    MotionTrace,
    convert_message,
    get_type_name,
)
from chronos_policy_ros.timing.history import Sample
from chronos_policy_ros.timing.lag_estimation import Signal
from chronos_policy_ros.timing.units import MS

# A longer gap between targets means that the run had ended.
_MAX_TARGET_GAP_NS = 300 * MS


def get_trace_series_name(arm: str) -> str:
    return f"{arm}.sent"


class MotionTraceReader:
    """Decodes one arm's MotionTrace messages, with the interface of `CommandReader`.

    A sample holds the command source's index, the gripper width or NaN, and the target.
    """

    form = SETPOINTS
    waiting_for = ""

    def __init__(self, arm: str) -> None:
        self._arm = arm
        self.source = CommandTopic(topic=TOPICS[MotionTrace], type=get_type_name(MotionTrace))

    def decode_samples(self, message: Any, arrival_ns: int) -> list[Sample]:
        if message.__msgtype__ != self.source.type or message.arm != self._arm:
            return []
        trace = convert_message(MotionTrace, message)
        count = len(trace.sent_ns)
        # Traces of earlier releases lack `drivers`. Their only command source was the policy.
        sources = (
            trace.drivers if len(trace.drivers) else np.full(count, COMMAND_SOURCES.index(POLICY))
        )
        rows = np.column_stack([sources, trace.widths, trace.targets.reshape(count, -1)])
        return [Sample(t, t, row) for t, row in zip(trace.sent_ns.tolist(), rows, strict=True)]


class TargetTrace(NamedTuple):
    """The samples of a `MotionTraceReader` in one episode."""

    times_ns: Ints
    rows: Floats

    def get_source_times(self, *sources: str) -> Ints:
        """Return the times at which one of `sources` chose the target."""
        indices = [COMMAND_SOURCES.index(source) for source in sources]
        return self.times_ns[np.isin(self.rows[:, 0], indices)]

    @property
    def targets(self) -> Signal:
        return Signal(self.times_ns, self.rows[:, 2:])

    @property
    def widths(self) -> Signal:
        """The gripper's commands, at each change."""
        widths = self.rows[:, 1]
        changed = np.isfinite(widths) & (np.diff(widths, prepend=np.inf) != 0)
        return Signal(self.times_ns[changed], widths[changed, None])


class TeleopInterval(NamedTuple):
    """An interval in which the operator commanded the arms."""

    start_ns: int
    end_ns: int
    is_correction: bool
    """Whether the policy commanded the arms before it."""
    is_final: bool
    """Whether no other command source followed it."""

    def contains_requests(self, times_ns: Ints, horizon_ns: int) -> Bools:
        """Return which requests have all their actions, up to `horizon_ns` later, in the interval.

        After a final interval the last action holds, so every request in it qualifies.
        """
        end_ns = self.end_ns if self.is_final else self.end_ns - horizon_ns
        return (self.start_ns <= times_ns) & (times_ns <= end_ns)


def find_teleop_intervals(traces: list[TargetTrace]) -> list[TeleopInterval]:
    """Return the teleop intervals. Each starts at the operator's first command to any arm."""
    others = [source for source in COMMAND_SOURCES if source not in (OPERATOR, NO_SOURCE)]
    teleop_ns, policy_ns, others_ns = (
        np.unique(np.concatenate([trace.get_source_times(*sources) for trace in traces]))
        for sources in ([OPERATOR], [POLICY], others)
    )
    if not len(teleop_ns):
        return []
    interrupted = np.diff(np.searchsorted(others_ns, teleop_ns)) > 0
    has_gap = np.diff(teleop_ns) > _MAX_TARGET_GAP_NS
    parts = np.split(teleop_ns, np.flatnonzero(interrupted | has_gap) + 1)
    last_ns = max(teleop_ns[-1], others_ns.max(initial=0))
    return [
        TeleopInterval(
            int(part[0]), int(part[-1]), bool((policy_ns < part[0]).any()), part[-1] == last_ns
        )
        for part in parts
    ]
