"""The inputs of robot file generation other than messages: flags and the live ROS graph."""

from collections.abc import Sequence
from typing import NamedTuple


class DraftOptions(NamedTuple):
    """The flags of `chronos init`. Topics at the same index belong to the same arm."""

    state_topics: Sequence[str] = ()
    command_topics: Sequence[str] = ()
    leader_topics: Sequence[str] = ()
    joint_orders: Sequence[Sequence[str]] = ()
    """The joints of each command whose messages do not name them."""
    gripper_joints: Sequence[str] = ()
    urdf: str = ""
    """The text of a URDF that replaces those on `robot_description`."""

    def get_arm_index(self, topic: str) -> int | None:
        for topics in (self.state_topics, self.command_topics, self.leader_topics):
            if topic in topics:
                return topics.index(topic)
        return None

    def is_assigned_to(self, topic: str, state_topic: str) -> bool:
        """Return whether a flag lists one topic per state topic, and pairs these two."""
        return any(
            len(topics) == len(self.state_topics)
            and (topic, state_topic) in zip(topics, self.state_topics, strict=True)
            for topics in (self.command_topics, self.leader_topics)
        )


class CommandSubscriber(NamedTuple):
    """What the live graph shows of the nodes that subscribe to a joint topic."""

    joints: tuple[str, ...] = ()
    """Their parameter `joints`, or empty if they have none."""
    published_topics: frozenset[str] = frozenset()
    is_active: bool = True
    accepts_positions: bool = True
