"""The settings of a training run, and the presets."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, field_validator

from chronos_policy_ros.config.base import (
    Positive,
    Section,
    format_validation_error,
    suggest_choice,
)
from chronos_policy_ros.config.model import Size
from chronos_policy_ros.config.robot import Schedule
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.timing.conditions import CONDITIONS, TimingCondition

Fraction = Annotated[float, Field(ge=0, le=1)]
Steps = Annotated[int, Field(ge=0, le=10**8)]
TRAINING_CONDITIONS = {
    **CONDITIONS,
    # Every recorded sample at its recorded delay, as a robot runs.
    "recorded": TimingCondition((200, 200), (200, 200), (200, 200)),
    # No randomization at all: not even the newest sample's age varies.
    "synchronous": TimingCondition(in_step=True),
    "paper": TimingCondition((12.5, 33.33), (12.5, 33.33), (1, 100), 0.05),
}
_EXAMPLES_AT_ONE_SECOND = 7200
_EXPONENT = 0.6
"""Ten times the data give four times the steps."""


class TrainingConfig(Section):
    """The defaults are the `small` preset."""

    encoder: Literal["landmarks", "resnet18", "siglip2"] = "landmarks"
    pretrained: str = "microsoft/resnet-18"
    """A Hugging Face name or directory, or a bundle whose image encoders to start from."""
    keypoints: Size = 32
    hues: Annotated[int, Field(ge=0, le=64)] = 0
    """The number of hue bins for which the `landmarks` encoder learns keypoint labels."""
    dim: Size = 128
    layers: Size = 3
    heads: Size = 4
    rotary_pairs: Size = 12
    horizon: Annotated[int, Field(ge=2, le=256)] = 16
    actions_per_token: Size = 8
    forces_per_token: Size = 8
    trends: bool = True
    """Whether a model that sees several images also gets velocity features of its inputs."""
    actions_from_state: bool = True
    action_period_s: Annotated[Positive, Field(le=1)] = 0.05
    noise_scale: Annotated[Positive, Field(le=1)] = 0.3
    num_train_timesteps: Size = 24
    inference_steps: Size = 4
    step_spacing: Literal["leading", "trailing"] = "trailing"

    positional_encoding: Literal["time", "addtime", "index"] = "time"
    history: Literal["by_age", "latest"] = "by_age"
    newest_only: bool = True
    """Whether a camera or state with no `count` in the robot file gives only its newest sample."""
    schedule: Schedule = "timed"
    timing: Annotated[tuple[str, ...], Field(min_length=1)] = ("recorded", "small", "wide")
    max_start_delay_s: Annotated[float, Field(ge=0, le=2)] = 0.2

    steps: Annotated[Steps, Field(ge=1)] | None = None
    """With neither this nor `epochs`, the amount of data decides."""
    epochs: Positive | None = None
    """An epoch has one request per action period of the data."""
    batch: Size = 64
    uses: Annotated[int, Field(ge=1, le=16)] = 4
    """The echo factor: the number of steps in which an example is used."""
    draws: Annotated[int, Field(ge=1, le=64)] = 4
    """The number of noise samples for each example in a step."""
    optimizer: Literal["muon", "adamw"] = "muon"
    learning_rate: Positive = 2e-3
    warmup_steps: Steps = 100
    encoder_share: Fraction = 1.0
    """The fraction of the steps in which the encoder is trained. Then its features are cached."""
    encoder_rate: Positive = 1.0
    precision: Literal["auto", "no", "bf16"] = "auto"
    augment: Fraction = 0.9
    """The probability that an example's images are augmented."""
    hide_old_frames: Fraction = 0.3
    hide_old_states: Fraction = 0.6
    """Both are probabilities that an example sees only the newest sample."""
    correction_share: Fraction = 0.5
    """The fraction of the examples that is sampled from corrections, if there are any."""
    held_out: Annotated[float, Field(ge=0, le=0.5)] = 0.05
    check_labels: bool = True
    """Whether to leave out intervals in which the arm did not track its labels."""
    seed: Annotated[int, Field(ge=0)] = 0

    @property
    def sub_batch_size(self) -> int:
        """How many of a batch's examples are new in each step."""
        return self.batch // self.echo_factor

    @property
    def echo_factor(self) -> int:
        """`uses`, reduced to a divisor of `batch`."""
        return math.gcd(self.batch, self.uses)

    def compute_step_count(self, duration_s: float) -> int:
        """Return the number of optimizer steps for `duration_s` seconds of data."""
        if self.steps:
            return self.steps
        if self.epochs:
            return math.ceil(self.epochs * duration_s / self.action_period_s / self.batch)
        return math.ceil(_EXAMPLES_AT_ONE_SECOND * math.pow(duration_s, _EXPONENT) / self.batch)

    @property
    def conditions(self) -> list[TimingCondition]:
        return [TRAINING_CONDITIONS[name] for name in self.timing]

    @field_validator("timing", mode="before")
    @classmethod
    def _validate_timing(cls, names: Any) -> Any:
        names = names.split(",") if isinstance(names, str) else names
        for name in names:
            if name not in TRAINING_CONDITIONS:
                raise ValueError(
                    f"unknown '{name}'. {suggest_choice(name, list(TRAINING_CONDITIONS))}"
                )
        return names


_PRETRAINED = {
    "optimizer": "adamw",
    "learning_rate": 3e-4,
    "encoder_rate": 0.1,
    "uses": 1,
    "draws": 1,
    "actions_per_token": 1,
    "forces_per_token": 1,
    "noise_scale": 1,
    "augment": 0.3,
    "epochs": 50,
    "rotary_pairs": 16,
    "newest_only": False,
    "trends": False,
}
PRESETS: dict[str, dict[str, Any]] = {
    "small": {},
    "middle": {
        **_PRETRAINED,
        "encoder": "resnet18",
        "dim": 256,
        "layers": 6,
        "warmup_steps": 500,
    },
    "paper": {
        **_PRETRAINED,
        "encoder": "siglip2",
        "pretrained": "google/siglip2-base-patch16-256",
        "dim": 512,
        "layers": 16,
        "heads": 8,
        "inference_steps": 8,
        "step_spacing": "leading",
        "actions_from_state": False,
        "hide_old_frames": 0,
        "hide_old_states": 0,
        "timing": ("paper",),
        "max_start_delay_s": 0.1,
        "batch": 128,
        "warmup_steps": 2000,
    },
}


def make_training_config(preset: str, assignments: Sequence[str] = ()) -> TrainingConfig:
    """Return a preset with `key=value` overrides."""
    if preset not in PRESETS:
        raise ChronosError(f"Unknown preset '{preset}'. {suggest_choice(preset, list(PRESETS))}")
    return apply_overrides(PRESETS[preset], assignments)


def apply_overrides(values: dict[str, Any], assignments: Sequence[str]) -> TrainingConfig:
    """Validate `values` with `key=value` overrides. Raise ChronosError for a bad one."""
    changes: dict[str, Any] = dict(assignment.partition("=")[::2] for assignment in assignments)
    if "train_steps" in changes:
        raise ChronosError(
            "--set: unknown key 'train_steps'. Use `steps` for the length of training, or "
            "`num_train_timesteps` for the number of diffusion noise levels."
        )
    values = values | changes
    try:
        return TrainingConfig.model_validate(values)
    except ValidationError as error:
        raise ChronosError(f"--set: {format_validation_error(error, values)}") from error
