"""Adapters for grippers that are commanded on a topic."""

import numpy as np

from chronos_policy_ros import serialization
from chronos_policy_ros.execution.controllers.base import ControllerInfo
from chronos_policy_ros.execution.controllers.forward_position import find_interface_error
from chronos_policy_ros.execution.grippers.base import TopicGripper


class WidthTopic(TopicGripper):
    message_type = serialization.WIDTH
    uses_joint_position = False

    def serialize_width(self, width: float) -> bytes:
        return serialization.serialize(serialization.make_width_message(self.scale_width(width)))


class ForwardPositionGripper(TopicGripper):
    message_type = serialization.FLOAT_ARRAY
    parameter_names = ("joints", "interface_name")

    def serialize_width(self, width: float) -> bytes:
        return serialization.serialize(
            serialization.make_float_array_message(np.array([self.scale_width(width)]))
        )

    def find_error(self, info: ControllerInfo) -> str | None:
        joints = info.parameters.get("joints", ())
        if len(joints) > 1:
            return f"takes {len(joints)} joints. Give it one, and let the others mimic that."
        return find_interface_error(info) or super().find_error(info)
