"""The policy file: which policy to run, and how its inputs and actions map to this robot."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, ValidationError, model_validator
from ruamel.yaml import YAML

from chronos_policy_ros.config.base import (
    Name,
    Number,
    Section,
    check_version,
    format_validation_error,
    suggest_choice,
)
from chronos_policy_ros.config.file import read_yaml
from chronos_policy_ros.config.streams import Index
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.sensors.camera.stream import SideLength

VERSION = 1
DATASET_POLICY_FILE = "chronos.yaml"
"""Name of the policy file that `chronos convert` writes to a LeRobot dataset's `meta` directory."""
_UNIT_SCALES = {"deg": math.degrees(1), "mm": 1000.0, "rad": 1.0, "m": 1.0}
_ColumnNames = Annotated[tuple[str, ...], Field(min_length=1, max_length=1024)]


class UnitScaling(Section):
    """policy value = robot value * `scale` + `offset`."""

    scale: Number = 1.0
    offset: Number = 0.0

    @model_validator(mode="before")
    @classmethod
    def _parse_unit_name(cls, data: Any) -> Any:
        if not isinstance(data, str):
            return data
        if data not in _UNIT_SCALES:
            raise ValueError(
                f"unknown unit '{data:.80}'. {suggest_choice(data, list(_UNIT_SCALES))}"
            )
        return {"scale": _UNIT_SCALES[data]}

    @model_validator(mode="after")
    def _check_invertible(self) -> "UnitScaling":
        if self.scale == 0:
            raise ValueError("`scale` is 0. Set it to the policy's value per robot unit.")
        return self


class CameraMapping(Section):
    """`crop` and `size` are those used in training. Without `crop`, images are uncropped."""

    stream: Name
    crop: tuple[Index, Index, SideLength, SideLength] | None = None
    size: tuple[SideLength, SideLength] | None = None
    channels_first: bool = False
    within: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _parse_stream_name(cls, data: Any) -> Any:
        return {"stream": data} if isinstance(data, str) else data


class PolicyFile(Section):
    version: int
    model: str | None = None
    python: str | None = None
    arguments: dict[str, JsonValue] = {}
    rate_hz: Annotated[Number, Field(ge=1, le=1000)] | None = None
    prompt: str = ""
    cameras: dict[str, CameraMapping] = {}
    inputs: dict[str, _ColumnNames] = {}
    actions: _ColumnNames | None = None
    labels: Literal["commands", "measured"] = "commands"
    units: dict[str, UnitScaling] = {}
    action_units: dict[str, UnitScaling] = {}

    @model_validator(mode="before")
    @classmethod
    def _check_version(cls, data: Any) -> Any:
        if isinstance(data, dict) and "streams" in data and "arms" in data:
            raise ValueError("this is a robot file. Name it with --config.")
        return check_version(data, "policy file", VERSION)

    def reject_keys(self, policy_type: str, *keys: str) -> None:
        """Raise if any of `keys` is set, since `policy_type` would silently ignore it."""
        for key in keys:
            if key in self.model_fields_set:
                raise ChronosError(f"`{key}` does not apply to {policy_type}. Remove it.")

    @property
    def text(self) -> str:
        yaml, text = YAML(typ="safe", pure=True), io.StringIO()
        yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
        yaml.dump(self.model_dump(mode="json", exclude_defaults=True), text)
        return text.getvalue()


MAPPING_KEYS = (
    "rate_hz",
    "prompt",
    "cameras",
    "inputs",
    "actions",
    "labels",
    "units",
    "action_units",
)
"""The keys that describe a policy's inputs and actions, as opposed to how it is loaded."""


@contextmanager
def add_error_context(context: object) -> Iterator[None]:
    """Prefix the message of any ChronosError with `context`, such as a file or a key."""
    try:
        yield
    except ChronosError as error:
        raise type(error)(f"{context}: {error}") from error


def load_policy_file(path: Path) -> PolicyFile:
    try:
        data = read_yaml(path)
    except ChronosError as error:
        raise ChronosError(str(error).replace("robot file", "policy file")) from error
    if not isinstance(data, dict):
        raise ChronosError(f"{path} has no `version` and `model`. Write them as `key: value`.")
    try:
        return PolicyFile.model_validate(data)
    except ValidationError as error:
        raise ChronosError(f"{path}: {format_validation_error(error, data)}") from error
