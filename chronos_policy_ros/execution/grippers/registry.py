"""The table of grippers. A gripper's type is detected from its node's topics and actions."""

from collections.abc import Mapping

from chronos_policy_ros.execution.grippers.action_grippers import (
    GripperCommand,
    ParallelGripperCommand,
)
from chronos_policy_ros.execution.grippers.base import GripperAdapter
from chronos_policy_ros.execution.grippers.franka_hand import FrankaHand
from chronos_policy_ros.execution.grippers.topic_grippers import ForwardPositionGripper, WidthTopic

GRIPPERS: tuple[type[GripperAdapter], ...] = (
    FrankaHand,  # first, since it serves GripperCommand too
    GripperCommand,
    ParallelGripperCommand,
    ForwardPositionGripper,
    WidthTopic,
)


def detect_gripper_class(name: str, types: Mapping[str, str]) -> type[GripperAdapter] | None:
    """Return the adapter class for the topic or action `name`. `types` is keyed by name."""
    return next((cls for cls in GRIPPERS if cls.matches(name, types)), None)


def find_action_types(types: Mapping[str, str]) -> dict[str, str]:
    """Return the type of each action, derived from the feedback topics in `types`."""
    return {
        topic.removesuffix("/_action/feedback"): type_name.removesuffix("_FeedbackMessage")
        for topic, type_name in types.items()
        if topic.endswith("/_action/feedback")
    }
