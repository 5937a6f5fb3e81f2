"""The adapter class of each controller preset."""

from chronos_policy_ros.config.controller import Controller
from chronos_policy_ros.execution.controllers.base import ControllerAdapter, ControllerInfo
from chronos_policy_ros.execution.controllers.crisp import Crisp
from chronos_policy_ros.execution.controllers.forward_position import ForwardPosition
from chronos_policy_ros.execution.controllers.fzi import Fzi
from chronos_policy_ros.execution.controllers.interbotix import Interbotix
from chronos_policy_ros.execution.controllers.joint_state import JointState
from chronos_policy_ros.execution.controllers.joint_trajectory import JointTrajectory
from chronos_policy_ros.execution.controllers.mayr import Mayr
from chronos_policy_ros.execution.controllers.moveit_servo import Servo
from chronos_policy_ros.execution.controllers.pose_topic import PoseTopic

ADAPTERS: dict[str, type[ControllerAdapter]] = {
    cls.preset: cls
    for cls in (
        Crisp,
        Fzi,
        Mayr,
        Servo,
        PoseTopic,
        ForwardPosition,
        JointTrajectory,
        JointState,
        Interbotix,
    )
}


def create_adapter(config: Controller) -> ControllerAdapter:
    return ADAPTERS[config.preset](config)


def detect_adapter(config: Controller, info: ControllerInfo) -> ControllerAdapter:
    """Return the adapter of the running controller if it is known, or else of `config.preset`."""
    for cls in ADAPTERS.values():
        if cls.matches(info):
            return cls(config)
    return create_adapter(config)
