"""The state of robot file generation: topics, candidate streams and notes for the user."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
from pydantic import ValidationError
from scipy.ndimage import median_filter

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.autoconfig.controllers import find_solver_topics, infer_controller_section
from chronos_policy_ros.autoconfig.inputs import CommandSubscriber, DraftOptions
from chronos_policy_ros.config.base import format_validation_error
from chronos_policy_ros.config.streams import (
    Stream,
    StreamProposal,
    TopicMessages,
    load_stream_classes,
    parse_stream,
)
from chronos_policy_ros.data.validation.tracking_check import TrackingResult
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.sensors.reader import StreamReader
from chronos_policy_ros.serialization import JOINT_STATE
from chronos_policy_ros.timing.lag_estimation import Signal
from chronos_policy_ros.timing.units import MS

Keys = dict[str, Any]
PLACEHOLDER_TOPIC = "/name_the_target_topic"
COMMAND = re.compile(
    r"target|reference|command|cmd|goal|set_?point|equilibrium|joint_trajectory$|joint_ctrl"
)
LEADER = re.compile(r"leader|gello|master|teleop")
_ECHO = re.compile(r"desired|^/chronos/|/policy_server/")
_TELEOP_NOTE = "is assumed to be the teleoperation device, which is absent at deployment."
_GENERIC_TOKENS = {"joint", "joints", "state", "states", "robot", "arm"}
_SIDES = {"left", "right"}
_DEFAULT_LAG_NS = 100 * MS


class CandidateStream(NamedTuple):
    """A candidate stream. Its keys are narrowed to an arm's joints when that arm is generated."""

    base_name: str
    """The stream's name without its numeric suffix."""
    keys: Keys
    frame_id: str
    signal: Signal
    """Indexed by arrival time. It has no values for a camera."""

    @property
    def topic(self) -> str:
        return str(self.keys["topic"])


class ArmDraft(NamedTuple):
    state: CandidateStream
    keys: Keys
    gripper: Keys | None = None
    """The section of a gripper in the arm's command, with its stream under `state`."""


class DraftContext:
    def __init__(
        self,
        types: Mapping[str, str],
        samples: Mapping[str, TopicMessages],
        subscribers: Mapping[str, CommandSubscriber] | None,
        options: DraftOptions,
    ) -> None:
        """A topic in `samples` without messages was recorded but silent.

        `subscribers` is by topic, and None for a bag.
        """
        self.is_live = subscribers is not None
        self.subscribers, self.options = subscribers or {}, options
        self.types = dict(sorted(types.items()))
        self.samples = {
            topic: sample for topic, sample in sorted(samples.items()) if sample.messages
        }
        self.silent = samples.keys() - self.samples.keys()
        self.notes: list[str] = []
        self.streams: list[CandidateStream] = []
        self.upstream_topics: dict[str, str] = {}
        """JointState topics that are named as sensors but precede a state topic, and that topic."""
        for stream_class in sorted(load_stream_classes(), key=lambda cls: cls.is_fallback):
            if not (stream_class.is_fallback and self.get_streams(stream_class.measures)):
                self._add_streams(stream_class)

    def get_streams(self, base_name: str) -> list[CandidateStream]:
        return [stream for stream in self.streams if stream.base_name == base_name]

    def drop(self, stream: CandidateStream) -> None:
        self.streams = [other for other in self.streams if other is not stream]

    def find_topics(self, pattern: re.Pattern[str], *message_types: str) -> list[str]:
        """Return the topics that match `pattern` and `message_types`, those with messages first."""
        matches = [
            topic
            for topic, message_type in self.types.items()
            if message_type in message_types and pattern.search(topic) and not _ECHO.search(topic)
        ]
        return sorted(matches, key=lambda topic: topic not in self.samples)

    def compute_affinity(self, topic: str, stream_topic: str, joints: Iterable[str] = ()) -> int:
        """Return a score for `topic` belonging to the arm with `joints` on `stream_topic`.

        It counts shared tokens, such as `left`, unless the flags assign both topics to arms.
        """
        indices = self.options.get_arm_index(topic), self.options.get_arm_index(stream_topic)
        if None not in indices:
            return 1000 if indices[0] == indices[1] else -1000
        return len(_split_tokens(topic) & _get_arm_tokens(stream_topic, joints))

    def is_on_opposite_side(self, topic: str, stream_topic: str, joints: Iterable[str]) -> bool:
        """Return whether one of `topic` and the arm is named `left` and the other `right`."""
        sides = _split_tokens(topic) & _SIDES, _get_arm_tokens(stream_topic, joints) & _SIDES
        is_opposite = all(sides) and sides[0].isdisjoint(sides[1])
        return is_opposite and not self.options.is_assigned_to(topic, stream_topic)

    def sort_fingers(self, fingers: Iterable[str], joints: Sequence[str]) -> list[str]:
        """Sort `fingers` so that those named like the arm with `joints` come first."""
        return sorted(
            fingers,
            key=lambda name: (
                -self.compute_affinity(name, "", joints),
                -len(commonprefix([name, *joints])),  # noqa: RUF071
            ),
        )

    def select_idle_topic(self, topics: list[str]) -> str:
        """Return the first of `topics` without messages, or a placeholder. Note the others."""
        idle_topics = [topic for topic in topics if topic not in self.samples]
        first, *others = idle_topics or [PLACEHOLDER_TOPIC]
        if others:
            names = ", ".join(others)
            self.notes.append(f"The controller may also be on {names}. Name the active one.")
        return first

    def generate_controller(self, topic: str, default_preset: str) -> Keys:
        section = infer_controller_section([topic], self.types) if topic in self.types else None
        return section or {"preset": default_preset, "topic": topic}

    def read(self, base_name: str, keys: Keys) -> CandidateStream:
        """Decode the stream that `keys` describe. Sets `stamp: arrival` if stamps are unusable."""
        try:
            stream = parse_stream(keys)
        except ValidationError as error:
            raise ChronosError(format_validation_error(error, keys)) from error
        on_arrival = stream.model_copy(update={"stamp": "arrival"})
        frame_id, signal, error_message = self._decode_stream(on_arrival)
        if len(signal.times_ns) == 0:
            raise ChronosError(error_message)
        if stream.stamp == "header" and self.samples[stream.topic].arrivals_ns:
            _, stamped, error_message = self._decode_stream(stream)
            if 2 * len(stamped.times_ns) < len(signal.times_ns):
                keys["stamp"] = "arrival"
                self.notes.append(f"{stream.topic} has `stamp: arrival`, since its {error_message}")
        return CandidateStream(base_name, keys, frame_id, signal)

    def read_numbers(self, topic: str) -> Signal | None:
        """Return a numeric topic's finite messages that have the length of its last message."""
        if topic not in self.samples:
            return None
        rows = [
            np.atleast_1d(message.data).astype(float) for message in self.samples[topic].messages
        ]
        valid_rows = [
            (time_ns, row)
            for time_ns, row in zip(_get_arrivals_ns(self.samples[topic]), rows, strict=True)
            if len(row) == len(rows[-1]) and len(row) and np.isfinite(row).all()
        ]
        return Signal(*map(np.array, zip(*valid_rows, strict=True))) if valid_rows else None

    def _add_streams(self, stream_class: type[Stream]) -> None:
        for topic, sample in self.samples.items():
            if sample.message_type not in stream_class.message_types:
                continue
            is_camera = stream_class.modality == "image" and not _ECHO.search(topic)
            if is_camera or self._is_sensor(topic):
                for proposal in stream_class.drafts(topic, self.samples):
                    self._add_proposal(proposal)

    def _is_sensor(self, topic: str) -> bool:
        """Return whether `topic` is a sensor, and add a note if it only resembles one."""
        if self.options.get_arm_index(topic) is not None:
            return topic in self.options.state_topics
        if COMMAND.search(topic) or _ECHO.search(topic):
            return False
        if LEADER.search(topic):
            if self.types.get(topic) != JOINT_STATE:
                self.notes.append(f"{topic} {_TELEOP_NOTE}")
            return False
        if topic in find_solver_topics(self.types):
            self.notes.append(
                f"{topic} is left out: it is the controller's command, not the arm's pose. Record "
                "/tf and /tf_static, or a pose broadcaster."
            )
            return False
        return True

    def _add_proposal(self, proposal: StreamProposal) -> None:
        keys = proposal.keys
        if "names" in keys and keys["topic"] not in self.options.state_topics:
            keys["names"] = [name for name in keys["names"] if not LEADER.search(name)]
            if not keys["names"]:
                return
        try:
            if keys:
                self.streams.append(self.read(proposal.name, keys))
        except ChronosError as error:
            self.notes.append(f"{keys['topic']} is left out: {error}")
            return
        if proposal.note:
            self.notes.append(proposal.note)

    def _decode_stream(self, stream: Stream) -> tuple[str, Signal, str]:
        """Return the frame ID, the samples and the last decoding error."""
        reader, times_ns, values, error_message = StreamReader("", stream), [], [], ""
        for topic in (source.topic for source in stream.sources if source.topic in self.samples):
            recorded = self.samples[topic]
            for arrival_ns, message in zip(
                _get_arrivals_ns(recorded), recorded.messages, strict=True
            ):
                try:
                    sample = reader.decode_sample(message, arrival_ns, topic)
                except ChronosError as error:
                    error_message = str(error)
                    continue
                if sample:
                    times_ns.append(arrival_ns)
                    values.append(() if stream.is_camera else sample.value)
        signal = Signal(np.array(times_ns, np.int64), np.array(values, float))
        return reader.health.frame, signal, error_message or reader.missing_input

    def read_commands(self, base_name: str, keys: Keys) -> CandidateStream | None:
        """Decode commands that use a sensor message type. Return None if absent or undecodable."""
        if keys["topic"] in self.samples:
            with suppress(ChronosError):
                return self.read(base_name, {**keys, "stamp": "arrival"})
        return None


def _get_arrivals_ns(sample: TopicMessages) -> list[int]:
    """Return the arrival times, or evenly spaced times if they are unknown."""
    return list(sample.arrivals_ns or range(MS, (len(sample.messages) + 1) * MS, MS))


def _split_tokens(text: str) -> set[str]:
    return set(re.findall(r"[a-z]+|\d+", text.lower())) - _GENERIC_TOKENS


def _get_arm_tokens(stream_topic: str, joints: Iterable[str]) -> set[str]:
    joint_tokens = [_split_tokens(name) for name in joints] or [set()]
    return _split_tokens(stream_topic) | set.intersection(*joint_tokens)


def sample_lagged_states(commands: Signal, states: Signal) -> Floats:
    """Return the state at a typical actuation lag after each command."""
    return states.interpolate(commands.times_ns + _DEFAULT_LAG_NS)


def get_mismatch_message(result: TrackingResult) -> str:
    """Return the message if the commands are misinterpreted (order, unit, sign), else "".

    Wrapped angles are compensated for, and lost commands can leave the motion unexplained.
    """
    return "" if result.cause in (None, "wrapped", "unexplained") else result.message


def compute_bounds(values: Floats) -> tuple[Floats, Floats]:
    """Return each column's minimum and maximum, ignoring single-sample outliers."""
    filtered = median_filter(values, size=(3, 1), mode="mirror")
    return filtered.min(axis=0), filtered.max(axis=0)


def pad_range(low: float, high: float, margin: float) -> list[float]:
    return [round(float(low - margin), 3), round(float(high + margin), 3)]
