"""Any driver that takes its position commands as a JointState, such as the AgileX Piper's."""

from collections.abc import Sequence

from chronos_policy_ros import serialization
from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.execution.controllers.base import ControllerAdapter


class JointState(ControllerAdapter):
    preset = "joint_state"

    def serialize_target(
        self, joints: Sequence[str], now_ns: int, previous: Floats, target: Floats
    ) -> bytes:
        """Leave `velocity` and `effort` empty, since drivers give them meanings of their own."""
        return serialization.serialize(
            serialization.make_joint_state_message(now_ns, joints, target)
        )
