"""The driver of Interbotix X-Series arms, such as ALOHA's. Its commands carry no joint names."""

from collections.abc import Sequence

import numpy as np
from rosbags.typesys import get_types_from_msg

from chronos_policy_ros import serialization
from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.execution.controllers.base import ControllerAdapter
from chronos_policy_ros.serialization import JOINT_GROUP_COMMAND, TYPESTORE


class Interbotix(ControllerAdapter):
    preset = "interbotix"

    def serialize_target(
        self, joints: Sequence[str], now_ns: int, previous: Floats, target: Floats
    ) -> bytes:
        """Command the driver's group `arm`, or `all`, which adds the gripper's motor in radians."""
        if JOINT_GROUP_COMMAND not in TYPESTORE.types:
            fields = "string name\nfloat32[] cmd"
            TYPESTORE.register(get_types_from_msg(fields, JOINT_GROUP_COMMAND))
        group = "all" if "gripper" in joints else "arm"
        message = TYPESTORE.types[JOINT_GROUP_COMMAND](group, target.astype(np.float32))
        return serialization.serialize(message)
