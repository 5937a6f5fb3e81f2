"""Subscriptions that their owner polls for serialized messages.

An rclpy executor costs ten times as much CPU per message, so it runs only services and actions.
"""

import time
from collections.abc import Iterator
from typing import Any, Generic

from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.qos import DurabilityPolicy, ReliabilityPolicy

from chronos_policy_ros.config.streams import Stream, TopicSource
from chronos_policy_ros.messages import TOPICS, Message, get_type_name, unpack
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.core.qos import DEFAULT_QOS_DEPTH, make_qos_profile
from chronos_policy_ros.ros.core.typesupport import load_interface_type, warm_up_serializer
from chronos_policy_ros.ros.introspection.liveliness import SequenceTracker
from chronos_policy_ros.timing.units import SECOND

_QOS_CHECK_PERIOD_NS = SECOND // 4


class _DisabledCallbackGroup(ReentrantCallbackGroup):  # type: ignore[misc]
    def can_execute(self, entity: Any) -> bool:
        return False


class PollingSubscription:
    def __init__(self, connection: NodeHandle, topic: str, type_name: str, qos: Any) -> None:
        self._node = connection.node
        self._type = load_interface_type(type_name)
        self.topic = topic
        """The name before remapping."""
        self.sequence_tracker: SequenceTracker | None = None
        """If set, it receives the sequence number of each message that is taken."""
        self._subscribe(qos)

    def _subscribe(self, qos: Any) -> None:
        self.qos = qos
        self._group = _DisabledCallbackGroup()
        self.subscription = self._node.create_subscription(
            self._type, self.topic, lambda _: None, qos, callback_group=self._group, raw=True
        )

    def count_publishers(self) -> int:
        return int(self._node.count_publishers(self.subscription.topic_name))

    def take(self, timestamp_key: str = "received_timestamp") -> Iterator[tuple[bytes, int]]:
        """Yield each queued message with its wall-clock arrival time in nanoseconds."""
        handle = self.subscription.handle
        for _ in range(self.qos.depth):
            item = handle.take_message(self._type, True)
            if item is None:
                return
            data, message_info = item
            if self.sequence_tracker:
                self.sequence_tracker.on_message(
                    message_info.get("publication_sequence_number"), time.monotonic_ns()
                )
            # Cyclone DDS reports no arrival time.
            yield data, message_info[timestamp_key] or time.time_ns()


class DriverSubscription(PollingSubscription):
    """Reliable while every publisher is, so that no large image is lost. Otherwise best effort."""

    def __init__(self, connection: NodeHandle, topic: str, type_name: str) -> None:
        depth = 30 if "Image" in type_name else 2000
        super().__init__(connection, topic, type_name, make_qos_profile(depth, reliable=False))
        self._publisher_count = 0
        self._qos_check_due_ns = 0
        self._has_received = False

    def take(self, timestamp_key: str = "received_timestamp") -> Iterator[tuple[bytes, int]]:
        for item in super().take(timestamp_key):
            self._has_received = True
            yield item
        if (now_ns := time.monotonic_ns()) > self._qos_check_due_ns:
            count = self.count_publishers()
            # Silence may mean that a driver has restarted with a different QoS.
            if count and (count != self._publisher_count or not self._has_received):
                self._match_publisher_qos()
            self._publisher_count = count
            self._qos_check_due_ns = now_ns + _QOS_CHECK_PERIOD_NS
            self._has_received = False

    def _match_publisher_qos(self) -> None:
        publishers = self._node.get_publishers_info_by_topic(self.topic)
        reliable = all(p.qos_profile.reliability == ReliabilityPolicy.RELIABLE for p in publishers)
        qos = make_qos_profile(self.qos.depth, reliable=reliable)
        if qos.reliability != self.qos.reliability:
            previous = self.subscription
            self._subscribe(qos)
            self._node.destroy_subscription(previous)


def subscribe_to_source(connection: NodeHandle, source: TopicSource) -> PollingSubscription:
    """Subscribe to `source`. A latched one also delivers messages that were published earlier."""
    if not source.latched:
        return DriverSubscription(connection, source.topic, source.message_type)
    qos = make_qos_profile(DEFAULT_QOS_DEPTH)
    qos.durability = DurabilityPolicy.TRANSIENT_LOCAL
    return PollingSubscription(connection, source.topic, source.message_type, qos)


class StreamSubscription:
    """One stream's messages, from all of its topics."""

    def __init__(self, connection: NodeHandle, stream: Stream) -> None:
        self.subscriptions = [subscribe_to_source(connection, source) for source in stream.sources]
        """The subscriptions, for `NodeHandle.wait`. The last is that of the stream's `topic`."""

    def take(self) -> Iterator[tuple[bytes, int, str]]:
        """Yield each queued message as the arguments of `StreamReader.read_serialized`."""
        for subscription in self.subscriptions:
            for data, arrival_ns in subscription.take():
                yield data, arrival_ns, subscription.topic


class TypedSubscription(PollingSubscription, Generic[Message]):
    """A subscription that deserializes one message type of `chronos_msgs`."""

    def __init__(
        self,
        connection: NodeHandle,
        message_class: type[Message],
        topic: str | None = None,
        *,
        reliable: bool = True,
    ) -> None:
        topic = topic or connection.resolve_name(TOPICS[message_class])
        qos = make_qos_profile(DEFAULT_QOS_DEPTH, reliable=reliable)
        super().__init__(connection, topic, get_type_name(message_class), qos)
        self.message_class = message_class
        warm_up_serializer(get_type_name(message_class))

    def take_messages(self) -> Iterator[tuple[Message, int]]:
        for data, arrival_ns in self.take():
            yield unpack(self.message_class, data), arrival_ns
