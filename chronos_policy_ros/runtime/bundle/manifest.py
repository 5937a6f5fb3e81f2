"""What a bundle records about its model, in `manifest.json`."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, model_validator

from chronos_policy_ros.array_types import Floats, Ints
from chronos_policy_ros.config.base import Positive, Section, check_version
from chronos_policy_ros.config.model import EncoderShape, NetworkShape
from chronos_policy_ros.config.robot import Schedule
from chronos_policy_ros.geometry.actions import ActionSpace
from chronos_policy_ros.runtime.policy import TrainedArm, TrainedStream
from chronos_policy_ros.timing.history import SamplingRule
from chronos_policy_ros.timing.units import to_ns

VERSION = 3
ACTIONS = "actions"
Precision = Literal["int8", "fp16", "bf16"]
"""No back end runs `bf16`. A stored bundle may list it, and then its float32 graph is used."""
CLEAR_ERROR_RATIO = 0.85
"""An error is clearly lower than another when their ratio is below this."""


def is_validation_failure(error: float, still_error: float, blind_error: float) -> bool:
    """Return whether held-out errors say that a model must not run.

    With multimodal demonstrations a good model is only slightly below `still_error`, so it also
    passes if it is below that and below half of `blind_error`.
    """
    return not (
        error < CLEAR_ERROR_RATIO * still_error or error < min(still_error, blind_error / 2)
    )


class Normalization(Section):
    """The normalization of one of the network's inputs, or of its actions."""

    offset: tuple[float, ...]
    scale: tuple[Positive, ...]

    def normalize(self, values: Floats) -> Floats:
        normalized: Floats = ((values - self.offset) / self.scale).astype(np.float32)
        return normalized

    def denormalize(self, normalized: Floats) -> Floats:
        values: Floats = normalized * np.array(self.scale) + self.offset
        return values


class Manifest(Section):
    version: int = VERSION
    network: NetworkShape
    scales: dict[str, Normalization]
    encoder: EncoderShape | None = None
    inputs: dict[str, tuple[str, ...]] = {}
    """Network input to the streams joined in it. The first gives the capture times."""
    streams: dict[str, TrainedStream] = {}
    arms: dict[str, TrainedArm] = {}
    action_period_s: Positive = 0.05
    max_start_delay_s: Annotated[float, Field(ge=0)] = 0.2
    history: Literal["by_age", "latest"] = "by_age"
    schedule: Schedule = "timed"
    actions_from_state: bool = False
    """Whether the model gives positions and joints as offsets from the arm's newest sample."""
    home: tuple[float, ...] = ()
    """The start state of its episodes, in the format of `Home.srv`."""
    reduced: dict[str, Precision] = {}
    """The graphs with a lower-precision variant that passed the export's checks."""
    failed_validation: bool = False
    """Whether `train` said not to run the model."""
    sha256: dict[str, str] = {}
    """The checksums of the weights and graphs, by file name. Versions 1 and 2 have none."""
    record: dict[str, Any] = {}
    """The training settings and metrics."""

    @property
    def cameras(self) -> dict[str, str]:
        """For each camera stream, the name of the network's input."""
        return {self.inputs[name][0]: name for name in self.network.cameras}

    @property
    def image_sizes(self) -> list[tuple[int, int]]:
        """Each camera's width and height."""
        shapes = (self.streams[stream].config.value_shape for stream in self.cameras)
        return [(width, height) for height, width, _ in shapes]

    @property
    def encoder_graphs(self) -> dict[str, str]:
        """The name of each camera's encoder graph. Cameras of one size may share it."""
        if self.encoder is None:
            return {}
        sizes = self.image_sizes
        graphs = {}
        for index, camera in enumerate(self.network.cameras):
            owner = sizes.index(sizes[index]) if self.encoder.is_shared else index
            graphs[camera] = f"encoder_{owner}"
        return graphs

    @property
    def graphs(self) -> list[str]:
        frames = (f"frame_{index}" for index in range(len(self.network.cameras)))
        return [*dict.fromkeys(self.encoder_graphs.values()), *frames, "policy"]

    @property
    def sampling(self) -> dict[str, SamplingRule]:
        """For each stream, which of its samples the network sees."""
        sampling = {}
        for name, streams in self.inputs.items():
            for stream in streams:
                sampling[stream] = SamplingRule(
                    count=self.network.get_slot_count(name),
                    spacing_ns=self.streams[stream].config.spacing_ns,
                    latest=self.history == "latest",
                    ends_at_frame=self.is_aligned_to_image(stream),
                    joined_to=None if stream == streams[0] else streams[0],
                )
        return sampling

    def get_spacing_ns(self, stream: str) -> int:
        """Return the spacing of a stream's samples, or 0 if the latest samples are used."""
        return self.streams[stream].config.spacing_ns if self.history == "by_age" else 0

    def is_aligned_to_image(self, stream: str) -> bool:
        """Return whether the stream's window ends at the newest image, where the chunk starts."""
        return self.schedule == "capture" and self.streams[stream].config.modality == "state"

    @property
    def action_space(self) -> ActionSpace:
        return ActionSpace([arm.actions for arm in self.arms.values()])

    @property
    def action_offsets_ns(self) -> Ints:
        return to_ns(self.action_period_s) * np.arange(self.network.horizon, dtype=np.int64)

    @model_validator(mode="before")
    @classmethod
    def _check_version(cls, data: Any) -> Any:
        return check_version(data, "bundle", VERSION)

    @model_validator(mode="before")
    @classmethod
    def _infer_failed_validation(cls, data: Any) -> Any:
        """Version 2 stores only the held-out errors, which `train` judged by the same rule."""
        match data:
            case {
                "version": 2,
                "record": {
                    "held_out": {
                        "error": float(error),
                        "still_error": float(still_error),
                        "blind_error": float(blind_error),
                    }
                },
            }:
                failed = is_validation_failure(error, still_error, blind_error)
                return {**data, "failed_validation": failed}
        return data

    @model_validator(mode="after")
    def _validate_scales(self) -> "Manifest":
        for name, width in {**self.network.proprio_dims, ACTIONS: self.network.action_dim}.items():
            scale = self.scales.get(name)
            if scale is None or len(scale.offset) != width or len(scale.scale) != width:
                raise ValueError(f"the normalization of '{name}' is missing or not {width} wide.")
        return self
