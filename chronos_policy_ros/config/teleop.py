"""The robot file's `operator`, `commands`, `enable` and `takeover` sections."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from chronos_policy_ros.config.base import Count, Number, Positive, Section, Topic
from chronos_policy_ros.config.streams import Index


class CommandTopic(Section):
    """A read-only topic of action labels, each `scale` * value + `offset`."""

    topic: Topic
    type: Annotated[str, Field(max_length=200)]
    """The message type, such as sensor_msgs/msg/JointState."""
    names: tuple[str, ...] | None = None
    """The source's names for the joints of the state, in the state's order."""
    indices: tuple[Index, ...] | None = None
    """The same selection as zero-based indices into a message."""
    scale: Number | tuple[Number, ...] = 1.0
    offset: Number | tuple[Number, ...] = 0.0

    @property
    def is_remapped(self) -> bool:
        """Whether it selects or converts values. Otherwise it is laid out as the arm's command."""
        return (self.names, self.indices, self.scale, self.offset) != (None, None, 1, 0)

    @model_validator(mode="after")
    def _validate_joint_selection(self) -> "CommandTopic":
        if self.names is not None and self.indices is not None:
            raise ValueError("`names` and `indices` both choose the joints. Remove one.")
        return self


_MESSAGE_TYPES = {"bool": "std_msgs/msg/Bool", "joy": "sensor_msgs/msg/Joy"}


class Button(Section):
    """A boolean input topic, such as a pedal or one gamepad button."""

    topic: Topic
    type: Literal["bool", "joy"] = "bool"
    button: Annotated[Count, Field(ge=0, le=255)] | None = None
    inverted: bool = False
    """Whether a true message means released."""

    @property
    def message_type(self) -> str:
        return _MESSAGE_TYPES[self.type]

    @model_validator(mode="after")
    def _validate_button(self) -> "Button":
        if self.type == "joy" and self.button is None:
            raise ValueError("type joy needs the number of a `button`. Add it.")
        if self.type != "joy" and self.button is not None:
            raise ValueError("only type joy has a `button`. Set `type: joy`, or remove it.")
        return self


class Enable(Button):
    """The input that permits motion: a dead-man pedal, a gamepad button or a driver's signal."""

    max_age_s: Annotated[Positive, Field(le=2)] = 0.25


class Takeover(Button):
    """Gives the operator control while pressed (`hold`) or between two presses (`toggle`)."""

    mode: Literal["hold", "toggle"] = "hold"


class TeleopConfig(Section):
    commands: CommandTopic
    gripper_commands: CommandTopic | None = None
    mode: Literal["relative", "absolute"] = "relative"
    """`relative` keeps the device-to-arm offset. `absolute` reduces it as the device moves."""
    max_age_s: Annotated[Positive, Field(le=10)] | None = None
    """The message timeout of a device that publishes continuously. With None, a gap is a pause."""
