"""The base class and field types of configuration sections, and their error messages."""

from difflib import get_close_matches
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from chronos_policy_ros.config.topic_names import resolve_topic_name


def _reject_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def validate_range(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] >= bounds[1]:
        raise ValueError(f"expected [low, high], but {bounds[0]} is not below {bounds[1]}")
    return bounds


Number = Annotated[float, BeforeValidator(_reject_bool)]
Count = Annotated[int, BeforeValidator(_reject_bool)]
Positive = Annotated[Number, Field(gt=0)]
LagSeconds = Annotated[Number, Field(ge=0, le=0.5)]
NumberRange = Annotated[tuple[Number, Number], AfterValidator(validate_range)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z](_?[A-Za-z0-9])*$", max_length=64)]
_TOPIC_PATTERN = r"^/?[A-Za-z_][A-Za-z0-9_]*(/[A-Za-z_][A-Za-z0-9_]*)*$"
Topic = Annotated[
    str, Field(pattern=_TOPIC_PATTERN, max_length=200), AfterValidator(resolve_topic_name)
]


def suggest_choice(name: str, choices: list[str]) -> str:
    """Return a sentence that suggests the choice closest to an unknown `name`, or lists all."""
    matches = get_close_matches(name, choices, n=1)
    return f"Did you mean '{matches[0]}'?" if matches else f"Choose from {', '.join(choices)}."


def check_version(data: Any, file_type: str, max_version: int) -> Any:
    """Return `data`. Raise ValueError if its `version` is not from 1 to `max_version`."""
    version = data.get("version") if isinstance(data, dict) else None
    if isinstance(version, int) and not 1 <= version <= max_version:
        raise ValueError(
            f"this is a version {version} {file_type}, and this release reads up to version "
            f"{max_version}. Upgrade chronos-policy-ros."
        )
    return data


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for key in data:
            if key not in cls.model_fields:
                name = str(key)[:80]
                raise ValueError(
                    f"unknown key {name!r}. {suggest_choice(name, list(cls.model_fields))}"
                )
        return data


def format_validation_error(error: ValidationError, data: Any) -> str:
    """Format pydantic's first error, prefixed by the path of keys that exist in `data`."""
    details = error.errors(include_url=False)[0]
    path = []
    for part in details["loc"]:
        if isinstance(data, list):
            data = dict(enumerate(data))
        if isinstance(data, dict) and part in data:
            data = data[part]
            path.append(str(part))
    message, value = details["msg"].removeprefix("Value error, "), details["input"]
    if details["type"] == "missing":
        message = f"'{details['loc'][-1]}' is missing. Add it."
    elif details["type"] == "string_pattern_mismatch":
        is_topic = "/" in details["ctx"]["pattern"]
        expected = "a topic name, such as camera/image" if is_topic else "letters, digits and _"
        message = f"found {value!r:.80}. Write {expected}."
    elif details["type"] != "value_error" and not isinstance(value, dict | list):
        message += f", but it is {'empty' if value is None else repr(value)[:80]}."
    return f"{'.'.join(path)}: {message}" if path else message
