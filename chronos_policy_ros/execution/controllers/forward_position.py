"""The forward position controller of ros2_controllers. Its commands carry no joint names."""

from collections.abc import Sequence

from chronos_policy_ros import serialization
from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.execution.controllers.base import (
    ControllerAdapter,
    ControllerInfo,
    ControllerRequirements,
)


class ForwardPosition(ControllerAdapter):
    preset = "forward_position"
    parameter_names = ("joints", "interface_name")

    def serialize_target(
        self, joints: Sequence[str], now_ns: int, previous: Floats, target: Floats
    ) -> bytes:
        return serialization.serialize(serialization.make_float_array_message(target))

    def find_error(self, info: ControllerInfo, requirements: ControllerRequirements) -> str | None:
        joints = tuple(info.parameters.get("joints", requirements.joints))
        if requirements.joints and joints != requirements.joints:
            return format_joint_mismatch(joints, requirements.joints)
        return find_interface_error(info)


def format_joint_mismatch(actual: Sequence[str], configured: Sequence[str]) -> str:
    return (
        f"takes {', '.join(actual)}, but the robot file commands {', '.join(configured)}. Give "
        "the state stream these `names`, in this order, except a gripper, which has its "
        "`command_index`."
    )


def find_interface_error(info: ControllerInfo) -> str | None:
    """Reject the velocity and effort controllers, which take the same message type."""
    interface = info.parameters.get("interface_name") or "position"
    if interface != "position":
        return f"would take positions as {interface}. Use a position controller."
    return None
