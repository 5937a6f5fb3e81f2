"""The robot file's top-level schema, and validation of references between its sections."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from chronos_policy_ros.config.arms import ANGULAR_LIMIT_KEYS, Arm
from chronos_policy_ros.config.base import (
    Count,
    Name,
    Number,
    Positive,
    Section,
    check_version,
    suggest_choice,
)
from chronos_policy_ros.config.gripper import Gripper
from chronos_policy_ros.config.streams import AnyStream, Stream
from chronos_policy_ros.config.teleop import CommandTopic, Enable, Takeover
from chronos_policy_ros.geometry.actions import ActionSpace, ArmActions

VERSION = 1


class StreamGroup(Section):
    """Streams whose samples are forwarded only in time-synchronized sets."""

    streams: Annotated[tuple[Name, ...], Field(min_length=2)]
    tolerance_s: Annotated[Number, Field(ge=0, le=0.5)] = 0.01


Schedule = Literal["timed", "request", "arrival", "capture", "rtc"]
"""Where a chunk's first action lies: after the estimated start delay, at the request, at the
chunk's arrival, at the newest frame's capture, or at the request with Real-Time Chunking."""


class PolicySection(Section):
    schedule: Schedule | None = None
    backend: Literal["auto", "cpu", "cuda", "tensorrt", "torch"] = "auto"
    request_rate_hz: Annotated[Number, Field(ge=0.5, le=100)] = 10.0
    server_timeout_s: Annotated[Positive, Field(le=10)] = 1.0
    threads: Annotated[Count, Field(ge=1, le=256)] | None = None
    check_scene: bool = True
    allow_failed_validation: bool = False
    """Whether a model may start although it failed validation on its held-out episodes."""


class Robot(Section):
    version: int
    from_dataset: bool = False
    """Set by `chronos convert`, whose topics and limits are placeholders. Forbids all motion."""
    streams: Annotated[dict[Name, AnyStream], Field(min_length=1, max_length=32)]
    groups: dict[Name, StreamGroup] = {}
    arms: Annotated[dict[Name, Arm], Field(min_length=1, max_length=8)]
    enable: Enable | None = None
    takeover: Takeover | None = None
    policy: PolicySection = PolicySection()
    flight_recorder_gb: Annotated[Number, Field(ge=0, le=1e6)] = 10.0

    @property
    def observed_streams(self) -> dict[str, Stream]:
        """The model's input streams."""
        return {name: stream for name, stream in self.streams.items() if stream.observe}

    @property
    def has_camera(self) -> bool:
        return any(stream.is_camera for stream in self.observed_streams.values())

    @property
    def has_operator(self) -> bool:
        return any(arm.operator for arm in self.arms.values())

    @property
    def direct_stream_names(self) -> list[str]:
        """The streams that the executor reads directly from the drivers."""
        names = [name for arm in self.arms.values() for name in (arm.state, *arm.force)]
        for arm in self.arms.values():
            if arm.gripper and (
                arm.has_gripper_in_command or "gripper_commands" in arm.operator_sources
            ):
                names.append(arm.gripper.state)
        return list(dict.fromkeys(names))

    @property
    def motion_errors(self) -> dict[str, str]:
        """By arm, the error that forbids commanding it. Recording and training still work."""
        errors = {}
        for name, arm in self.arms.items():
            if self.from_dataset:
                errors[name] = (
                    "The robot file was drafted from a dataset: its topics are made up, and its "
                    "limits are only the range of the data. Put in your arm's own topics, "
                    "controller and limits, check the units, and remove `from_dataset`."
                )
            elif self.streams[arm.state].radians_per_command != 1:
                errors[name] = (
                    f"{name}: its controller takes degrees, and targets are sent in radians. Make "
                    f"it take radians, then set `command_unit: rad` in streams.{arm.state}."
                )
            elif arm.limit_error:
                errors[name] = f"{name}: {arm.limit_error}"
        return errors

    def with_schedule(self, schedule: Schedule | None) -> "Robot":
        policy = self.policy.model_copy(update={"schedule": schedule or self.policy.schedule})
        return self.model_copy(update={"policy": policy})

    def get_joint_names(self, arm: Arm) -> tuple[str, ...]:
        return self.streams[arm.state].joint_names

    def get_command_joint_names(self, arm: Arm) -> tuple[str, ...]:
        """Return the joints of the controller's command, in order. They may include the gripper."""
        joints = self.get_joint_names(arm)
        if arm.gripper is None or (index := arm.gripper.command_index) is None:
            return joints
        return (*joints[:index], *self.streams[arm.gripper.state].joint_names, *joints[index:])

    def get_arm_actions(self, arm: Arm) -> ArmActions:
        joint_count = len(self.get_joint_names(arm))
        return ArmActions(arm.action, arm.state, arm.relative, joint_count, arm.gripper is not None)

    @property
    def action_space(self) -> ActionSpace:
        return ActionSpace([self.get_arm_actions(arm) for arm in self.arms.values()])

    @model_validator(mode="before")
    @classmethod
    def _check_version(cls, data: Any) -> Any:
        return check_version(data, "robot file", VERSION)

    @model_validator(mode="after")
    def _check_references(self) -> "Robot":
        for name, arm in self.arms.items():
            self._check_arm(f"arms.{name}", arm)
        self._check_operators()
        topics = [arm.controller.target_topic for arm in self.arms.values()]
        if len(set(topics)) < len(topics):
            raise ValueError("arms: two arms have the same target topic. Give each its own.")
        types = {arm.controller.target_topic: "targets" for arm in self.arms.values()}
        for name, stream in self.streams.items():
            if (other := types.setdefault(stream.topic, stream.type)) != stream.type:
                raise ValueError(
                    f"streams.{name}: {stream.topic} is also named for {other}. Correct one."
                )
        grouped = [member for group in self.groups.values() for member in group.streams]
        for member in grouped:
            self._get_stream("groups", member, None)
            if grouped.count(member) > 1:
                raise ValueError(f"groups: '{member}' is listed twice. Put it in one group, once.")
        has_numeric_stream = any(not stream.is_camera for stream in self.observed_streams.values())
        # A dataset without images can still be inspected.
        if not has_numeric_stream or not (self.has_camera or self.from_dataset):
            raise ValueError("streams: the model needs a camera and one other stream. Add them.")
        return self

    def _check_arm(self, path: str, arm: Arm) -> None:
        quantity = "joints" if arm.action == "joints" else "pose"
        state = self._get_stream(f"{path}.state", arm.state, quantity)
        if arm.relative and not state.observe:
            raise ValueError(f"{path}: relative poses need '{arm.state}' observed. Set `observe`.")
        if state.measures == "joints":
            if state.scaled:
                raise ValueError(
                    f"streams.{arm.state}: an arm's joints take no `scale`. Remove it, and if "
                    "they are in degrees set `unit: deg`."
                )
            if set(arm.limits.joint_range_rad or ()) != set(state.joint_names):
                raise ValueError(
                    f"{path}.limits.joint_range_rad: give one range for each of "
                    f"{', '.join(state.joint_names)}, and no other."
                )
        joints = state.joint_names
        for key in ANGULAR_LIMIT_KEYS:
            _check_limit_joints(f"{path}.limits.{key}", getattr(arm.limits, key), joints)
        if arm.commands:
            self._check_unobserved(f"{path}.commands", arm.commands, joints)
        if arm.operator:
            self._check_unobserved(f"{path}.operator.commands", arm.operator.commands, joints)
        if arm.home:
            try:
                arm.home.get_target(state.joint_names)
            except ValueError as error:
                raise ValueError(f"{path}.home: {error}") from error
        for force in arm.force:
            self._get_stream(f"{path}.force", force, "wrench")
        if arm.gripper:
            width = self._get_stream(f"{path}.gripper.state", arm.gripper.state, "joints")
            if len(width.joint_names) != 1:
                raise ValueError(
                    f"{path}.gripper.state: '{arm.gripper.state}' must be one number, the "
                    "width. Name one finger and set `scale`."
                )
            _check_command_index(f"{path}.gripper", arm.gripper, width, joints)

    def _check_operators(self) -> None:
        if self.takeover and not self.has_operator:
            raise ValueError("takeover: no arm has an `operator`. Add one, or remove `takeover`.")
        outputs = {arm.controller.target_topic for arm in self.arms.values()}
        outputs |= {arm.gripper.topic or "" for arm in self.arms.values() if arm.gripper}
        for name, arm in self.arms.items():
            for key, source in arm.operator_sources.items():
                if source.topic in outputs:
                    raise ValueError(
                        f"arms.{name}.operator.{key}: only the executor may publish on "
                        f"{source.topic}. Remap the device to a topic of its own, and name that."
                    )

    def _check_unobserved(self, path: str, source: CommandTopic, joints: tuple[str, ...]) -> None:
        """Raise if the model observes `source`. A leader may share a topic under other names."""
        commanded = set(source.names or joints)
        for name, stream in self.observed_streams.items():
            other_joints = stream.joint_names and commanded.isdisjoint(stream.joint_names)
            if stream.topic == source.topic and not other_joints:
                raise ValueError(
                    f"{path}: the model would see {source.topic} as '{name}', but the "
                    "operator's commands are absent when the policy runs. Remove that stream."
                )

    def _get_stream(self, path: str, name: str, quantity: str | None) -> Stream:
        if name not in self.streams:
            raise ValueError(
                f"{path}: no stream '{name}'. {suggest_choice(name, list(self.streams))}"
            )
        stream = self.streams[name]
        if quantity and stream.measures != quantity:
            raise ValueError(f"{path}: '{name}' has type {stream.type}. Name a {quantity} stream.")
        return stream


def _check_limit_joints(
    path: str, limit: float | dict[str, float], joints: tuple[str, ...]
) -> None:
    if not isinstance(limit, dict):
        return
    if not joints:
        raise ValueError(f"{path}: only a joint action has limits by joint. Give one number.")
    for name in limit:
        if name not in joints:
            raise ValueError(
                f"{path}: the arm has no joint '{name:.80}'. {suggest_choice(name, list(joints))}"
            )


def _check_command_index(
    path: str, gripper: Gripper, width: Stream, joints: tuple[str, ...]
) -> None:
    if gripper.command_index is None:
        return
    if width.joint_names[0] in joints:
        raise ValueError(
            f"{path}: '{width.joint_names[0]}' is also one of the arm's joints. Remove it from "
            "the `names` of the arm's `state`, and from `limits`."
        )
    if gripper.command_index > len(joints):
        raise ValueError(
            f"{path}.command_index: it is {gripper.command_index}, but the command has "
            f"{len(joints) + 1} numbers. Count from 0."
        )
    # The first command repeats the measured width, so a wrong factor would move the gripper.
    is_converted = width.scaled or width.radians_per_command != 1
    if is_converted and "command_scale" not in gripper.model_fields_set:
        raise ValueError(
            f"{path}: '{gripper.state}' has a `scale` or a `unit`. Add `command_scale`, the "
            "factor from its values to the controller's."
        )
