"""Queries of the ROS graph about drivers' and controllers' topics."""

from typing import Any

from rclpy.qos import QoSCompatibility, qos_check_compatible

from chronos_policy_ros.config.base import suggest_choice
from chronos_policy_ros.ros.core.namespaces import prefix_namespace
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.core.qos import make_qos_profile
from chronos_policy_ros.ros.core.subscriptions import PollingSubscription

DISCOVERY_S = 3.0
"""The period of DDS participant announcements, after which a missed node is discovered."""
# These nodes subscribe to a command topic without being its controller.
_OBSERVER_NODE_PREFIXES = (
    "_",
    "recorder",
    "rosbag2_recorder",
    "robot_state_publisher",
    "move_group",
    "rviz",
    "rqt_",
    "plotjuggler",
    "foxglove_bridge",
)


def format_reliability(qos: Any) -> str:
    return str(qos.reliability.name).lower().replace("_", " ")


def diagnose_silent_topic(
    connection: NodeHandle,
    topic: str,
    type_name: str,
    subscription: PollingSubscription | None = None,
) -> str:
    """Return why no message arrives on a driver's topic, and the remedy."""
    publishers = connection.node.get_publishers_info_by_topic(topic)
    topic = connection.node.resolve_topic_name(topic)
    if not publishers:
        topics = connection.node.get_topic_names_and_types()
        candidates = [
            n for n, types in topics if type_name in types and connection.node.count_publishers(n)
        ]
        hint = f" {suggest_choice(topic, candidates)}" if candidates else ""
        return f"nothing publishes {topic}. Start its driver in this ROS domain.{hint}"
    if all(publisher.topic_type != type_name for publisher in publishers):
        return (
            f"{topic} carries {publishers[0].topic_type}, not {type_name}. Correct the robot file."
        )
    if subscription:
        conflicts = [_find_qos_conflict(p.qos_profile, subscription.qos) for p in publishers]
        if all(conflicts):
            return f"{topic} has an incompatible QoS: {conflicts[0]} Retry."
    return (
        f"{publishers[0].node_name} advertises {topic} but sends nothing. Check that driver's log."
    )


def get_command_subscribers(connection: NodeHandle, topic: str) -> list[Any]:
    """Return the subscribers of `topic`, except recorders and visualizers."""
    # A subscription's node name is discovered slightly after the subscription itself.
    return [
        s
        for s in connection.node.get_subscriptions_info_by_topic(topic)
        if "UNKNOWN" in s.node_name or not s.node_name.startswith(_OBSERVER_NODE_PREFIXES)
    ]


def find_subscriber_error(connection: NodeHandle, topic: str, type_name: str) -> str | None:
    subscribers = get_command_subscribers(connection, topic)
    topic = connection.node.resolve_topic_name(topic)
    if not subscribers:
        return f"no controller listens on {topic}. Activate it, or correct its `name` or `topic`."
    matching = [subscriber for subscriber in subscribers if subscriber.topic_type == type_name]
    if not matching:
        return (
            f"{topic} takes {subscribers[0].topic_type}, not {type_name}. Choose another `preset`."
        )
    conflicts = [
        _find_qos_conflict(make_qos_profile(1), subscriber.qos_profile) for subscriber in matching
    ]
    if all(conflicts):
        return (
            f"{topic} has an incompatible QoS: {conflicts[0]} Make it volatile, with no deadline."
        )
    return None


def find_duplicate_publisher(connection: NodeHandle, topic: str, owner: str) -> str | None:
    """Return an error if a node other than `owner` publishes on `topic`."""
    publishers = connection.node.get_publishers_info_by_topic(topic)
    names = [
        prefix_namespace(publisher.node_namespace, publisher.node_name) for publisher in publishers
    ]
    if connection.resolve_name(owner) in names:
        names.remove(connection.resolve_name(owner))
    if names:
        other = "another node" if "UNKNOWN" in names[0] else names[0].lstrip("/")
        return f"{other} also publishes on {topic}. Stop it: only one node may command the arm."
    return None


def _find_qos_conflict(offered: Any, requested: Any) -> str:
    compatibility, reason = qos_check_compatible(offered, requested)
    if compatibility != QoSCompatibility.ERROR:
        return ""
    return f"{reason.removeprefix('ERROR: ').split(';')[0]}."
