"""An arm's `gripper` section."""

from typing import Literal

from pydantic import model_validator

from chronos_policy_ros.config.base import LagSeconds, Name, NumberRange, Positive, Section, Topic
from chronos_policy_ros.config.streams import Index
from chronos_policy_ros.serialization import FLOAT_ARRAY, WIDTH


class Gripper(Section):
    """Widths are in the unit of its `state` stream, which may be a joint's radians."""

    state: Name
    topic: Topic | None = None
    topic_type: Literal["number", "array"] | None = None
    action: Topic | None = None
    command_index: Index | None = None
    """Its index in the arm's own command, for a gripper that the arm's controller drives."""
    width_m: NumberRange
    command_scale: Positive = 1.0
    max_effort_n: Positive = 20.0
    speed_m_per_s: Positive = 0.1
    deadband_m: Positive = 0.002
    actuation_lag_s: LagSeconds = 0.0

    @property
    def is_in_arm_command(self) -> bool:
        return self.command_index is not None

    @property
    def recorded_type(self) -> str:
        """The message type of `topic`. A forward controller is recognized by the topic's name."""
        if self.topic_type:
            return FLOAT_ARRAY if self.topic_type == "array" else WIDTH
        return FLOAT_ARRAY if (self.topic or "").endswith("controller/commands") else WIDTH

    @model_validator(mode="after")
    def _validate_required_keys(self) -> "Gripper":
        if self.is_in_arm_command:
            for key in ("topic", "topic_type", "action", "max_effort_n", "speed_m_per_s"):
                if key in self.model_fields_set and getattr(self, key) is not None:
                    raise ValueError(
                        f"with `command_index`, the gripper gets only a position in the arm's "
                        f"command, so `{key}` has no effect. Remove one of the two."
                    )
        elif not self.topic and not self.action:
            raise ValueError(
                "a gripper needs a `topic` or an `action`, or its `command_index` in the arm's "
                "command. Add one."
            )
        return self
