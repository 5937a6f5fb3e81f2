"""The joint trajectory controller of ros2_controllers."""

from collections.abc import Sequence

import numpy as np

from chronos_policy_ros import serialization
from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.execution.controllers.base import (
    ControllerAdapter,
    ControllerInfo,
    ControllerRequirements,
)
from chronos_policy_ros.execution.controllers.forward_position import format_joint_mismatch
from chronos_policy_ros.timing.units import to_ns


class JointTrajectory(ControllerAdapter):
    preset = "joint_trajectory"
    parameter_names = ("joints", "allow_partial_joints_goal")

    def serialize_target(
        self, joints: Sequence[str], now_ns: int, previous: Floats, target: Floats
    ) -> bytes:
        """Serialize a linear segment of one period from `previous` to `target`.

        By default the controller interpolates from the measured state to the first point, which
        would undo the accumulated lead. A first point at time zero gives that segment no duration.
        """
        offsets_ns = [0, to_ns(self.config.period_s)]
        points = np.array([previous, target])
        return serialization.serialize(
            serialization.make_trajectory_message(joints, offsets_ns, points)
        )

    def find_error(self, info: ControllerInfo, requirements: ControllerRequirements) -> str | None:
        joints = info.parameters.get("joints")
        if not joints or not requirements.joints:
            return None
        unknown = set(requirements.joints) - set(joints)
        missing = set(joints) - set(requirements.joints)
        if unknown or (missing and not info.parameters.get("allow_partial_joints_goal")):
            return format_joint_mismatch(joints, requirements.joints)
        return None
