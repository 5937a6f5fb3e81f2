"""Any controller that takes a PoseStamped. It may take a full stiffness matrix too."""

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.execution.controllers.base import ControllerAdapter
from chronos_policy_ros.messages import Stiffness, pack


class PoseTopic(ControllerAdapter):
    preset = "pose_topic"

    def serialize_stiffness(self, now_ns: int, matrix: Floats) -> bytes:
        return pack(Stiffness(matrix.ravel(), self.config.rotation_stiffness_nm_per_rad))
