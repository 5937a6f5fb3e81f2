"""MoveIt Servo. It ignores poses until it has been switched to them."""

from chronos_policy_ros.execution.controllers.base import (
    ControllerAdapter,
    ControllerInfo,
    ControllerRequirements,
    ServiceCall,
)

_POSE_COMMANDS = 2


class Servo(ControllerAdapter):
    preset = "servo"

    def find_error(self, info: ControllerInfo, requirements: ControllerRequirements) -> str | None:
        if _find_switch_call(info) is None:
            return "offers no `switch_command_type`. Run the MoveIt Servo of Jazzy or later."
        return None

    def get_setup_call(self, info: ControllerInfo) -> ServiceCall | None:
        return _find_switch_call(info)

    @classmethod
    def matches(cls, info: ControllerInfo) -> bool:
        return _find_switch_call(info) is not None


def _find_switch_call(info: ControllerInfo) -> ServiceCall | None:
    for service, type_name in info.services.items():
        if type_name.endswith("/srv/ServoCommandType"):
            return ServiceCall(service, type_name, {"command_type": _POSE_COMMANDS})
    return None
