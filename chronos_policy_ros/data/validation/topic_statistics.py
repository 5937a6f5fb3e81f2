"""Statistics and findings per topic: rate, gaps and stamp age."""

import math
import re
from array import array
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from chronos_policy_ros import serialization
from chronos_policy_ros.data.episodes.time_series import find_gaps
from chronos_policy_ros.data.rosbag.reader import Bag, UndecodableError
from chronos_policy_ros.data.rosbag.real_time_factor import describe_real_time_factor
from chronos_policy_ros.sensors.decoding import QUATERNION_TOLERANCE
from chronos_policy_ros.sensors.reader import MAX_AHEAD_NS
from chronos_policy_ros.serialization import TRAJECTORY
from chronos_policy_ros.timing.units import MS, SECOND

_OPTIONAL_TOPIC_SUFFIXES = ("/rosout", "/parameter_events", "/write_split", "/transition_event")
_COMMAND_TOPIC_PATTERN = re.compile(r"target|reference|command|cmd|goal|setpoint|desired")
_MAX_STAMP_AGE_NS = 500 * MS
REAL_TIME_FACTOR = "real_time_factor"
_USE_ARRIVAL = "Fix the driver, or set `stamp: arrival`."


class DataFinding(NamedTuple):
    code: str
    topic: str
    message: str


class TopicSummary(NamedTuple):
    type: str
    count: int  # type: ignore[assignment]
    rate_hz: float | None
    max_gap_ms: float | None
    stamp_age_ms: float | None


class TopicStatistics:
    """Collects the statistics and findings of one topic, in one bag or live."""

    def __init__(self, topic: str, type_name: str) -> None:
        self.topic, self.type = topic, type_name
        self.arrivals_ns, self.ages_ns = array("q"), array("q")
        self._errors: dict[str, tuple[int, str]] = {}
        self._stamps_ns: dict[Any, int] = {}

    def count_error(self, code: str, text: str) -> None:
        count, _ = self._errors.get(code, (0, ""))
        self._errors[code] = count + 1, text

    def check_message(self, message: Any, arrival_ns: int) -> None:
        pose = getattr(message, "pose", message)
        quat = getattr(getattr(pose, "pose", pose), "orientation", None)
        if quat is not None and self.type.startswith(("geometry_msgs", "nav_msgs")):
            norm = math.hypot(quat.x, quat.y, quat.z, quat.w)
            if not abs(norm - 1) <= QUATERNION_TOLERANCE:
                self.count_error(
                    "bad_quaternion", f"have a quaternion of length {norm:.3g}. Fix the driver."
                )
        # A trajectory's stamp is its start time.
        if not hasattr(serialization.get_header(message), "stamp") or self.type == TRAJECTORY:
            return
        stamp_ns = serialization.get_stamp_ns(message)
        if stamp_ns == 0:
            self.count_error("zero_stamps", f"have a zero stamp. {_USE_ARRIVAL}")
            return
        self.ages_ns.append(arrival_ns - stamp_ns)
        # Publishers of different joints may share a topic.
        source = tuple(message.name[:1]) if self.type.endswith("/JointState") else None
        previous_ns = self._stamps_ns.get(source, 0)
        self._stamps_ns[source] = stamp_ns
        # Video packets are in decoding order, in which B-frames follow a later frame.
        if stamp_ns < previous_ns and self.type not in serialization.VIDEO_TYPES:
            self.count_error(
                "backwards_stamps", f"are stamped before their predecessor. {_USE_ARRIVAL}"
            )
        elif stamp_ns == previous_ns:
            self.count_error(
                "repeated_stamps", f"repeat the stamp of their predecessor. {_USE_ARRIVAL}"
            )

    def iter_findings(self) -> Iterator[DataFinding]:
        count = len(self.arrivals_ns)
        for code, (error_count, text) in self._errors.items():
            yield DataFinding(code, self.topic, f"{error_count} of {count} messages {text}")
        age_ns = float(np.median(self.ages_ns)) if self.ages_ns else 0
        if not -MAX_AHEAD_NS <= age_ns <= _MAX_STAMP_AGE_NS:
            side = "behind" if age_ns > 0 else "ahead of"
            text = (
                f"Stamps are {abs(age_ns) / SECOND:.3f} s {side} their arrival. Synchronize the "
                "clocks, turn `use_sim_time` off, or set `stamp: arrival`."
            )
            yield DataFinding("clock_offset", self.topic, text)
        pauses_ns = np.diff(find_gaps(np.sort(self.arrivals_ns))) if self.ages_ns else ()
        if len(pauses_ns) and _COMMAND_TOPIC_PATTERN.search(self.topic):
            text = (
                f"Commands pause for up to {np.max(pauses_ns) / MS:.0f} ms, as they do while an "
                "operator holds still. With --config, the arm's motion tells if any were lost."
            )
            yield DataFinding("pauses", self.topic, text)
        elif len(pauses_ns):
            yield DataFinding(
                "gap", self.topic, format_gap_message(len(pauses_ns), int(np.max(pauses_ns)))
            )


def format_gap_message(count: int, longest_ns: int) -> str:
    counted = "1 gap" if count == 1 else f"{count} gaps"
    return f"{counted}, up to {longest_ns / MS:.0f} ms. Check the driver and its connection."


def summarize_topic(statistics: Sequence[TopicStatistics]) -> TopicSummary:
    """Summarize one topic over several bags. The time between bags is not a gap."""
    intervals_ns = np.concatenate([np.diff(np.sort(entry.arrivals_ns)) for entry in statistics])
    ages_ns = np.concatenate([entry.ages_ns for entry in statistics])
    return TopicSummary(
        statistics[0].type,
        sum(len(entry.arrivals_ns) for entry in statistics),
        round(SECOND / float(intervals_ns.mean()), 2) if intervals_ns.any() else None,
        round(float(intervals_ns.max()) / MS, 2) if len(intervals_ns) else None,
        round(float(np.median(ages_ns)) / MS, 2) if len(ages_ns) else None,
    )


def inspect_bag(
    bag: Bag, command_topics: Collection[str] = ()
) -> tuple[list[TopicStatistics], list[DataFinding]]:
    """Return statistics and findings. The timing of `command_topics` is exempt: they may pause."""
    statistics: dict[str, TopicStatistics] = {}
    for record in bag.read_records():
        topic = record.channel.topic
        if topic not in statistics:
            statistics[topic] = TopicStatistics(topic, record.channel.type)
        statistics[topic].arrivals_ns.append(record.arrival_ns)
        try:
            statistics[topic].check_message(bag.deserialize_record(record), record.arrival_ns)
        except UndecodableError as error:
            statistics[topic].count_error("undecodable", f"cannot be decoded: {error}")
    findings = [
        finding
        for entry in statistics.values()
        for finding in entry.iter_findings()
        if entry.topic not in command_topics or finding.code in ("bad_quaternion", "undecodable")
    ]
    for topic in bag.channels:
        if topic not in statistics and not topic.endswith(_OPTIONAL_TOPIC_SUFFIXES):
            findings.append(DataFinding("empty", topic, "It has no messages. Check its publisher."))
    if not bag.counts:
        findings = [DataFinding("empty", "", "The bag has no messages. Record it again.")]
    if text := describe_real_time_factor(bag.real_time_factor):
        findings.append(DataFinding(REAL_TIME_FACTOR, "", text))
    for file in bag.damaged_files:
        text = f"{file.name} is truncated or damaged. Its readable part is used."
        findings.append(DataFinding("truncated", "", text))
    for topic, lost in bag.count_lost_messages().items():
        text = f"metadata.yaml declares {lost} more messages than there are. Copy every file again."
        findings.append(DataFinding("missing_messages", topic, text))
    return list(statistics.values()), findings
