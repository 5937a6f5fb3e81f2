"""The `arms` section: actions, controllers, grippers and limits."""

from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import AfterValidator, Discriminator, Field, Tag, model_validator

from chronos_policy_ros.config.base import Name, NumberRange, Positive, Section, validate_range
from chronos_policy_ros.config.controller import Controller
from chronos_policy_ros.config.controller_presets import PRESETS
from chronos_policy_ros.config.gripper import Gripper
from chronos_policy_ros.config.home import Home
from chronos_policy_ros.config.physical_bounds import find_implausible_value
from chronos_policy_ros.config.teleop import CommandTopic, TeleopConfig
from chronos_policy_ros.geometry.actions import ActionKind
from chronos_policy_ros.geometry.distance import Limit
from chronos_policy_ros.serialization import POSE

StiffnessRange = Annotated[tuple[Positive, Positive], AfterValidator(validate_range)]
AngularLimit = Annotated[
    Annotated[Positive, Tag("number")] | Annotated[dict[str, Positive], Tag("mapping")],
    Discriminator(lambda value: "mapping" if isinstance(value, dict) else "number"),
]
"""One number, or a mapping by joint name in which an omitted joint has the default."""
ANGULAR_LIMIT_KEYS = ("speed_rad_per_s", "acceleration_rad_per_s2", "distance_rad", "following_rad")


class Workspace(Section):
    x: NumberRange
    y: NumberRange
    z: NumberRange


class Limits(Section):
    workspace_m: Workspace | None = None
    speed_m_per_s: Positive = 0.25
    acceleration_m_per_s2: Positive = 2.0
    distance_m: Positive = 0.08
    following_m: Positive = 0.015
    joint_range_rad: dict[str, NumberRange] | None = None
    speed_rad_per_s: AngularLimit = 0.75
    acceleration_rad_per_s2: AngularLimit = 6.0
    distance_rad: AngularLimit = 0.3
    following_rad: AngularLimit = 0.06
    stiffness_n_per_m: StiffnessRange = (50.0, 1000.0)
    force_n: Positive = 30.0
    torque_nm: Positive = 10.0

    def get_angular_limit(self, key: str, joints: Sequence[str]) -> Limit:
        """Return the limit `key` of `ANGULAR_LIMIT_KEYS`: one number, or one for each joint."""
        value: float | dict[str, float] = getattr(self, key)
        if not isinstance(value, dict):
            return value
        return np.array([value.get(joint, Limits.model_fields[key].default) for joint in joints])


class ComplianceLabels(Section):
    """Stiffness falls from its maximum to its minimum as the force rises through `force_n`."""

    force_n: NumberRange = (0.5, 5.0)
    stiffness_n_per_m: StiffnessRange = (200.0, 5000.0)
    smoothing_s: Annotated[Positive, Field(le=10)] = 1.0


class Arm(Section):
    action: ActionKind
    relative: bool = False
    state: Name
    force: tuple[Name, ...] = ()
    labels: Literal["commands", "measured"] = "commands"
    commands: CommandTopic | None = None
    gripper_commands: CommandTopic | None = None
    compliance_labels: ComplianceLabels = ComplianceLabels()
    cross_stiffness_n_per_m: Positive = 1000.0
    controller: Controller
    gripper: Gripper | None = None
    limits: Limits
    home: Home | None = None
    operator: TeleopConfig | None = None

    @property
    def measured_labels(self) -> tuple[bool, bool]:
        """Whether the arm's and the gripper's labels are measured states rather than commands.

        A compliance label's virtual pose is derived from the measured pose.
        """
        return (
            self.labels == "measured" or self.action == "compliance",
            self.gripper is not None and not self.has_gripper_command_topic,
        )

    def get_command_leads_s(self, measured_labels: tuple[bool, bool]) -> tuple[float, float]:
        """Return how early the arm's and the gripper's commands are sent, in seconds.

        Labels that are commands already include the actuation lag, so they get no lead.
        """
        arm_measured, gripper_measured = measured_labels
        return (
            self.controller.actuation_lag_s if arm_measured else 0.0,
            self.gripper.actuation_lag_s if self.gripper and gripper_measured else 0.0,
        )

    @property
    def limit_error(self) -> str | None:
        """A limit that cannot be enforced or has the wrong unit. Such a file only trains."""
        for key in ("force_n", "torque_nm"):
            if key in self.limits.model_fields_set and not self.force:
                return (
                    f"`limits.{key}` is set, but the arm lists no `force` stream to measure it. "
                    "List a wrench stream there, or remove the limit."
                )
        return find_implausible_value(self.limits, self.gripper, self.home)

    @property
    def has_gripper_command_topic(self) -> bool:
        """Whether a topic carries the gripper's commands. Otherwise its labels are measured."""
        return self.gripper_label_source is not None

    @property
    def has_gripper_in_command(self) -> bool:
        return self.gripper is not None and self.gripper.is_in_arm_command

    @property
    def gripper_label_source(self) -> CommandTopic | None:
        """The topic with the gripper's commands, scaled to widths."""
        gripper, controller = self.gripper, self.controller
        if gripper is None or self.gripper_commands:
            return self.gripper_commands
        if gripper.topic:
            topic, message_type = gripper.topic, gripper.recorded_type
        elif not gripper.is_in_arm_command or self.labels == "measured":
            return None
        elif self.commands and not self.commands.is_remapped:
            topic, message_type = self.commands.topic, self.commands.type
        else:
            topic, message_type = controller.target_topic, controller.interface.target_type
        return CommandTopic(topic=topic, type=message_type, scale=1 / gripper.command_scale)

    @property
    def operator_sources(self) -> dict[str, CommandTopic]:
        """The operator's topics, by key. A leader's command may include the gripper."""
        if self.operator is None:
            return {}
        sources = {"commands": self.operator.commands}
        if self.operator.gripper_commands:
            sources["gripper_commands"] = self.operator.gripper_commands
        elif self.gripper and self.has_gripper_in_command and not sources["commands"].is_remapped:
            update = {"scale": 1 / self.gripper.command_scale}
            sources["gripper_commands"] = sources["commands"].model_copy(update=update)
        return sources

    @model_validator(mode="after")
    def _validate_consistency(self) -> "Arm":
        controller = self.controller
        cartesian = self.action != "joints"
        gripper_commands = self.gripper_commands or (
            self.operator and self.operator.gripper_commands
        )
        if gripper_commands and not self.gripper:
            raise ValueError("`gripper_commands` needs a `gripper`. Add it, or remove them.")
        if self.home and self.home.width_m is not None and not self.gripper:
            raise ValueError("`home.width_m` needs a `gripper`. Add it, or remove the width.")
        if cartesian != (controller.interface.target_type == POSE):
            compatible = [n for n, p in PRESETS.items() if (p.target_type == POSE) == cartesian]
            raise ValueError(
                f"preset {controller.preset} cannot take {self.action} actions. "
                f"Choose from {', '.join(compatible)}."
            )
        if cartesian and self.has_gripper_in_command:
            raise ValueError(
                "a pose target cannot carry a gripper. Replace `gripper.command_index` by the "
                "gripper's `topic` or `action`."
            )
        if self.relative and not cartesian:
            raise ValueError("joint actions are absolute. Remove `relative`.")
        bounds_key = "workspace_m" if cartesian else "joint_range_rad"
        if getattr(self.limits, bounds_key) is None:
            raise ValueError(f"`limits.{bounds_key}` is missing. Add where this arm may go.")
        if self.action == "compliance" and not (
            controller.resolved_stiffness_topic or controller.fixed_stiffness_n_per_m
        ):
            raise ValueError(
                "a compliance action needs the controller's stiffness. Add "
                "`controller.fixed_stiffness_n_per_m`, or a `stiffness_topic` if it takes one."
            )
        return self
