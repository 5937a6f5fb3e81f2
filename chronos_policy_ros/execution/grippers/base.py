"""The base classes of gripper adapters."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from chronos_policy_ros.config.gripper import Gripper
from chronos_policy_ros.execution.controllers.base import ControllerInfo


class GripperGoal(NamedTuple):
    action: str
    fields: Mapping[str, Any]
    """Keyed by dotted path, such as `command.position`."""


class GripperAdapter(ABC):
    """Converts widths into one gripper type's commands. An instance lasts for one run."""

    parameter_names: ClassVar[tuple[str, ...]] = ()
    """The running controller's parameters that the checks read."""
    uses_joint_position: ClassVar[bool] = True
    """Whether a command is a joint position rather than the width between the fingers."""
    supports_speed: ClassVar[bool] = False

    def __init__(self, config: Gripper) -> None:
        self.config = config

    @classmethod
    @abstractmethod
    def matches(cls, name: str, types: Mapping[str, str]) -> bool:
        """Return whether the topic or action `name` is of this type. `types` is keyed by name."""

    def find_error(self, info: ControllerInfo) -> str | None:
        """Return how the gripper contradicts the robot file, and the remedy, or None."""
        explicit_keys = self.config.model_fields_set
        if "max_effort_n" in explicit_keys and (error := self.find_effort_error(info)):
            return f"ignores `gripper.max_effort_n`: {error}"
        if "speed_m_per_s" in explicit_keys and not self.supports_speed:
            return (
                "ignores `gripper.speed_m_per_s`: only the Franka Hand is sent a speed. Set the "
                "speed in the gripper's driver, and remove the key."
            )
        return None

    def find_effort_error(self, info: ControllerInfo) -> str | None:
        """Return why the gripper would not apply `max_effort_n`, and the remedy, or None."""
        return None

    def scale_width(self, width: float) -> float:
        return width * self.config.command_scale


class TopicGripper(GripperAdapter):
    message_type: ClassVar[str]

    @classmethod
    def matches(cls, name: str, types: Mapping[str, str]) -> bool:
        return types.get(name) == cls.message_type

    def find_effort_error(self, info: ControllerInfo) -> str | None:
        return (
            "its topic carries only a position. Limit the force in its driver, and remove the key."
        )

    @abstractmethod
    def serialize_width(self, width: float) -> bytes:
        """Return the serialized command for `width`."""


class ActionGripper(GripperAdapter):
    preempts: ClassVar[bool] = True
    """Whether a new goal replaces the active one. If not, each must succeed before the next."""

    @property
    def actions(self) -> tuple[str, ...]:
        """The names of the actions that receive its goals."""
        return (str(self.config.action),)

    @abstractmethod
    def make_goal(self, width: float) -> GripperGoal:
        """Return the goal for `width`. It is sent only if it differs from the previous one."""

    def on_feedback(self, feedback: Any) -> None:
        """Process a goal's feedback message."""
