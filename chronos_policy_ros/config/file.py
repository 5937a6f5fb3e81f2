"""Loading a robot file, and updating its values while preserving its comments."""

import copy
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent

from chronos_policy_ros.config.base import format_validation_error
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.filesystem import write_file_atomically

MAX_BYTES = 64 * 1024
MAX_DEPTH = 16
MAX_ALIASES = 16
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}".encode()
_MAX_CACHE_ENTRIES = 16
_parse_cache: dict[bytes, Any] = {}
"""Parsed files by content, since hundreds of episodes each store a copy of the same file."""


def load_robot(path: Path) -> Robot:
    return _validate_robot(path, read_yaml(path))


def read_yaml(path: Path) -> Any:
    """Return the plain data of a YAML file, enforcing the size and nesting limits."""
    content = _read_content(path)
    if content not in _parse_cache:
        if len(_parse_cache) >= _MAX_CACHE_ENTRIES:
            _parse_cache.clear()
        _parse_cache[content] = _parse_yaml(path, content, YAML(typ="safe", pure=True))
    return copy.deepcopy(_parse_cache[content])


def format_yaml(data: Mapping[str, Any], width: int | None = None) -> str:
    """Return `data` as YAML, with its keys in insertion order."""
    text, yaml = io.StringIO(), YAML(typ="safe", pure=True)
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.width = width
    yaml.dump(data, text)
    return text.getvalue()


def update_robot_file(path: Path, section: tuple[str, ...], values: Mapping[str, Any]) -> None:
    """Set `values` in the nested `section`. Replace the file atomically, and only if valid."""
    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.width = MAX_BYTES  # Prevents rewrapping of the user's lines.
    data = mapping = _parse_yaml(path, _read_content(path), yaml)
    for key in section:
        mapping = mapping[key]
    mapping.update(values)
    _validate_robot(path, data)
    with write_file_atomically(path) as temporary_path:
        yaml.dump(data, temporary_path)


def _read_content(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ChronosError(f"Cannot read the robot file {path}: {error.strerror}.") from error
    if len(content) > MAX_BYTES:
        raise ChronosError(f"{path} is over {MAX_BYTES // 1024} KiB. Is it a robot file?")
    return content


def _parse_yaml(path: Path, content: bytes, yaml: YAML) -> Any:
    try:
        _check_structure(path, content)
        return yaml.load(content)
    except MarkedYAMLError as error:
        raise ChronosError(f"{path}, {_format_syntax_error(error, content)}") from error
    except YAMLError as error:
        raise ChronosError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, TypeError) as error:
        raise ChronosError(f"{path}: {error}. Put that value in quotes.") from error


def _format_syntax_error(error: MarkedYAMLError, content: bytes) -> str:
    """Return the line, cause and remedy, checking first for artifacts of text pasted from HTML."""
    for line_number, line in enumerate(content.splitlines(), 1):
        if _NO_BREAK_SPACE in line.partition(b"#")[0]:
            return f"line {line_number}: it has a no-break space. Replace that by a plain one."
        if line.startswith(b"```"):
            return f"line {line_number}: ``` is Markdown. Remove that line."
    cause = str(error.problem).split(" with value")[0][:200]
    remedy = "Indent with spaces, not tabs." if "'\\t'" in cause else "Correct that line."
    return f"line {error.problem_mark.line + 1}: {cause}. {remedy}"


def _check_structure(path: Path, content: bytes) -> None:
    depth = aliases = 0
    for event in YAML(typ="safe", pure=True).parse(content):
        if isinstance(event, CollectionStartEvent):
            depth += 1
        elif isinstance(event, CollectionEndEvent):
            depth -= 1
        elif isinstance(event, AliasEvent):
            aliases += 1
        if depth > MAX_DEPTH or aliases > MAX_ALIASES:
            raise ChronosError(
                f"{path} has over {MAX_DEPTH} nesting levels or {MAX_ALIASES} aliases. Flatten "
                "it, and expand the aliases."
            )


def _validate_robot(path: Path, data: Any) -> Robot:
    if not isinstance(data, dict):
        raise ChronosError(f"{path} has no `streams` and `arms`. Generate one with `chronos init`.")
    try:
        return Robot.model_validate(data)
    except ValidationError as error:
        raise ChronosError(f"{path}: {format_validation_error(error, data)}") from error
