"""Sample the messages of a bag or of live topics for robot file generation, in bounded memory."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from chronos_policy_ros.autoconfig.urdf import is_description_topic
from chronos_policy_ros.config.streams import TopicMessages, get_autoconfig_message_counts
from chronos_policy_ros.data.rosbag.reader import Bag, UndecodableError
from chronos_policy_ros.serialization import FLOAT_ARRAY, JOINT_STATE, POSE, TRAJECTORY, WIDTH
from chronos_policy_ros.timing.units import MS

_MOTION_TYPES = (JOINT_STATE, FLOAT_ARRAY, POSE, TRAJECTORY, WIDTH)
"""The message types that show how the arm tracks its commands."""
_MAX_MESSAGES = 2000


class _Decimator:
    """Keeps at most `_MAX_MESSAGES` from a whole topic, by increasing their spacing."""

    def __init__(self) -> None:
        self.messages: list[tuple[int, Any]] = []
        self._spacing_ns = 5 * MS

    def add(self, arrival_ns: int, message: Any) -> None:
        if self.messages and arrival_ns < self.messages[-1][0] + self._spacing_ns:
            return
        self.messages.append((arrival_ns, message))
        if len(self.messages) > _MAX_MESSAGES:
            self.messages = self.messages[::2]
            self._spacing_ns = (arrival_ns - self.messages[0][0]) // len(self.messages)


class TopicSampler:
    """Keeps decimated messages of the motion types, and the first few of the other types."""

    def __init__(self) -> None:
        self._required_counts = get_autoconfig_message_counts()
        self._first_messages: dict[str, list[tuple[int, Any]]] = {}
        self._decimators: dict[str, dict[tuple[str, ...], _Decimator]] = {}

    def is_sampled(self, topic: str, message_type: str) -> bool:
        return (
            message_type in _MOTION_TYPES
            or message_type in self._required_counts
            or is_description_topic(topic, message_type)
        )

    def add_message(
        self, topic: str, message_type: str, arrival_ns: int, deserialize: Callable[[], Any]
    ) -> None:
        """Call `deserialize` only if the message may be kept."""
        if message_type in _MOTION_TYPES:
            message = deserialize()
            # Publishers that share a topic are distinguished by joint names, so that each is kept.
            publisher = tuple(getattr(message, "name", ()))
            decimators = self._decimators.setdefault(topic, {})
            decimators.setdefault(publisher, _Decimator()).add(arrival_ns, message)
        elif self.is_sampled(topic, message_type):
            rows = self._first_messages.setdefault(topic, [])
            if len(rows) < self._required_counts.get(message_type, 1):
                rows.append((arrival_ns, deserialize()))

    def get_messages(self, topic: str, message_type: str) -> TopicMessages:
        rows = list(self._first_messages.get(topic, ()))
        for decimator in self._decimators.get(topic, {}).values():
            rows += decimator.messages
        rows.sort(key=lambda row: row[0])
        return TopicMessages(message_type, [row[1] for row in rows], [row[0] for row in rows])


def sample_topics(bag: Bag) -> tuple[dict[str, str], dict[str, TopicMessages]]:
    """Return each topic's type and a sample of its messages, which is empty for a silent topic."""
    sampler = TopicSampler()
    for record in bag.read_records():
        with suppress(UndecodableError):
            deserialize = partial(bag.deserialize_record, record)
            channel = record.channel
            sampler.add_message(channel.topic, channel.type, record.arrival_ns, deserialize)
    samples = {
        f"/{topic.lstrip('/')}": sampler.get_messages(topic, channel.type)
        for topic, channel in bag.channels.items()
    }
    return {topic: sample.message_type for topic, sample in samples.items()}, samples
