"""Adapters for the GripperCommand and ParallelGripperCommand actions."""

from collections.abc import Mapping

from chronos_policy_ros.execution.controllers.base import ControllerInfo
from chronos_policy_ros.execution.grippers.base import ActionGripper, GripperGoal


class ParallelGripperCommand(ActionGripper):
    parameter_names = ("max_effort_interface",)

    @classmethod
    def matches(cls, name: str, types: Mapping[str, str]) -> bool:
        return types.get(name, "").endswith("/action/ParallelGripperCommand")

    def find_effort_error(self, info: ControllerInfo) -> str | None:
        if info.parameters.get("max_effort_interface") == "":
            return (
                "its `max_effort_interface` is empty. Set that and reload the controller, or limit "
                "the force in the gripper's driver and remove the key."
            )
        return None

    def make_goal(self, width: float) -> GripperGoal:
        """Return a goal with exactly one position. The controller ignores joint names."""
        fields = {
            "command.position": [self.scale_width(width)],
            "command.effort": [self.config.max_effort_n],
        }
        return GripperGoal(self.actions[0], fields)


class GripperCommand(ActionGripper):
    @classmethod
    def matches(cls, name: str, types: Mapping[str, str]) -> bool:
        return types.get(name, "").endswith("/action/GripperCommand")

    def find_effort_error(self, info: ControllerInfo) -> str | None:
        if info.plugin == "position_controllers/GripperActionController":
            return (
                f"{info.plugin} commands only a position. Use the effort controller, or limit the "
                "force in the gripper's driver and remove the key."
            )
        return None

    def make_goal(self, width: float) -> GripperGoal:
        fields = {
            "command.position": self.scale_width(width),
            "command.max_effort": self.config.max_effort_n,
        }
        return GripperGoal(self.actions[0], fields)
