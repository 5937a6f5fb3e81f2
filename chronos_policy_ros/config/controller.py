"""An arm's `controller` section."""

from typing import Annotated

from pydantic import Field, field_validator, model_validator

from chronos_policy_ros.config.base import (
    LagSeconds,
    Number,
    Positive,
    Section,
    Topic,
    suggest_choice,
)
from chronos_policy_ros.config.controller_presets import PRESETS, ControllerInterface
from chronos_policy_ros.serialization import POSE

ControllerName = Annotated[str, Field(pattern=r"^[A-Za-z_]\w*(/[A-Za-z_]\w*)*$")]


class Controller(Section):
    preset: str
    name: ControllerName | None = None
    topic: Topic | None = None
    frame: str | None = None
    rate_hz: Annotated[Number, Field(ge=20, le=1000)] | None = None
    stiffness_topic: Topic | None = None
    fixed_stiffness_n_per_m: tuple[Positive, Positive, Positive] | None = None
    rotation_stiffness_nm_per_rad: Positive = 30.0
    actuation_lag_s: LagSeconds = 0.0

    @property
    def interface(self) -> ControllerInterface:
        return PRESETS[self.preset]

    @property
    def period_s(self) -> float:
        return 1 / (self.rate_hz or self.interface.rate_hz)

    @property
    def target_topic(self) -> str:
        return self.topic or (self.interface.target_topic or "").format(name=self.name)

    @property
    def resolved_stiffness_topic(self) -> str | None:
        """The topic on which stiffness is sent, or None if it is fixed or not accepted."""
        if self.fixed_stiffness_n_per_m or not self.interface.stiffness_type:
            return None
        template = self.interface.stiffness_topic or ""
        if "{name}" in template and not self.name:
            template = ""
        return self.stiffness_topic or template.format(name=self.name) or None

    @field_validator("preset")
    @classmethod
    def _validate_preset(cls, preset: str) -> str:
        if preset not in PRESETS:
            raise ValueError(
                f"unknown preset '{preset:.80}'. {suggest_choice(preset, list(PRESETS))}"
            )
        return preset

    @model_validator(mode="after")
    def _validate_required_keys(self) -> "Controller":
        template = self.interface.target_topic
        if not self.topic and template is None:
            raise ValueError(f"preset {self.preset} needs the target's `topic`. Add it.")
        if not self.topic and not self.name and "{name}" in str(template):
            raise ValueError(f"preset {self.preset} needs the controller's `name`. Add it.")
        if self.interface.target_type == POSE and not self.frame:
            raise ValueError("`frame` is missing. Add the frame that the controller works in.")
        return self
