"""The topics that no stream or command decoder reads, for error messages."""

import re
from collections.abc import Mapping

from chronos_policy_ros.config.streams import get_autoconfig_message_counts
from chronos_policy_ros.data.decoding.command_types import COMMAND_TYPES, VELOCITY_TYPES

_INFRASTRUCTURE_TYPE = re.compile(
    r"(rcl_interfaces|rosbag2_interfaces|rosgraph_msgs|lifecycle_msgs|diagnostic_msgs|action_msgs"
    r"|chronos_msgs)/|std_msgs/msg/String$|sensor_msgs/msg/CameraInfo$"
)
_MAX_LISTED = 20


def describe_unknown_topics(types: Mapping[str, str]) -> str:
    """Return a sentence, after a space, that lists the unreadable topics of `types`, or ""."""
    known_types = {*get_autoconfig_message_counts(), *COMMAND_TYPES, *VELOCITY_TYPES}
    entries = [
        f"{topic} ({message_type})"
        for topic, message_type in sorted(types.items())
        if message_type not in known_types and not _INFRASTRUCTURE_TYPE.match(message_type)
    ]
    if not entries:
        return ""
    if len(entries) > _MAX_LISTED:
        entries[_MAX_LISTED:] = [f"and {len(entries) - _MAX_LISTED} more"]
    return f" These topics have an unknown type, and need republishing: {', '.join(entries)}."
