"""Select the adapter for a `--model` argument that is not a bundle."""

import re
from pathlib import Path

from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.runtime.adapters.lerobot import make_lerobot_opener
from chronos_policy_ros.runtime.adapters.lerobot_config import find_checkpoint
from chronos_policy_ros.runtime.adapters.openpi import make_openpi_opener
from chronos_policy_ros.runtime.adapters.policy_config import (
    VERSION,
    PolicyFile,
    add_error_context,
    load_policy_file,
)
from chronos_policy_ros.runtime.adapters.python_class import make_class_opener
from chronos_policy_ros.runtime.policy import PolicyOpener

# Converted to a Path, a URL loses one of its two slashes and may gain a directory prefix.
_ADDRESS_PATTERN = re.compile(r"(?:^|/)(wss?):/+(.+)")
_CLASS_PATTERN = re.compile(r"\w[\w.-]*:(?!\d)\w[\w.]*")
_MODEL_FORMS = "a LeRobot checkpoint, `module:Class`, or an openpi server's `ws://host:port`"


def make_adapter_opener(model: Path, robot: Robot) -> PolicyOpener:
    """Return a function that loads the policy, after all checks that need no loading."""
    location, policy_file = resolve_model_argument(model)
    name = str(model.resolve())
    with add_error_context(model):
        if directory := find_checkpoint(location):
            opener = make_lerobot_opener(name, directory, policy_file, robot)
        elif address := _ADDRESS_PATTERN.search(str(location)):
            opener = make_openpi_opener(name, f"{address[1]}://{address[2]}", policy_file, robot)
        elif _CLASS_PATTERN.fullmatch(location.name):
            opener = make_class_opener(name, location, policy_file, robot)
        else:
            opener = None
    if opener:
        return add_error_context(model)(opener)
    if policy_file.model:
        raise ChronosError(f"{model}: no model at {location}. Set `model` to {_MODEL_FORMS}.")
    raise ChronosError(
        f"No model at {model}. Name a bundle from `chronos train` or `chronos import`, a "
        f"policy file, {_MODEL_FORMS}."
    )


def resolve_model_argument(model: Path) -> tuple[Path, PolicyFile]:
    """Return the policy's location and policy file, whose paths are relative to its directory."""
    if model.suffix.lower() not in (".yaml", ".yml"):
        return model, PolicyFile(version=VERSION)
    policy_file, directory = load_policy_file(model), model.resolve().parent
    if not policy_file.model:
        raise ChronosError(f"{model}: 'model' is missing. Set it to {_MODEL_FORMS}.")
    location = directory / Path(policy_file.model).expanduser()
    if policy_file.python:
        python = directory / Path(policy_file.python).expanduser()
        policy_file = policy_file.model_copy(update={"python": str(python)})
    return location, policy_file
