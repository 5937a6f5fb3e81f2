"""Adapter for a user-defined policy class, which runs in a worker."""

import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.config.base import Count, Number, Section, format_validation_error
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.config.streams import HistoryLength
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.runtime.adapters.feature_mapping import MAX_HORIZON, build_fixed_rate_spec
from chronos_policy_ros.runtime.adapters.policy_config import (
    MAPPING_KEYS,
    PolicyFile,
    add_error_context,
)
from chronos_policy_ros.runtime.adapters.supervisor import Supervisor, validate_actions
from chronos_policy_ros.runtime.adapters.worker.protocol import Packet
from chronos_policy_ros.runtime.adapters.worker_client import WorkerClient, resolve_interpreter
from chronos_policy_ros.runtime.policy import PolicyOpener, PolicyRequest

_WORKER_CLASS = "chronos_policy_ros.runtime.adapters.worker.python_policy:PythonWorkerPolicy"


def _expand_stream_list(streams: Any) -> Any:
    return dict.fromkeys(map(str, streams), 1) if isinstance(streams, list) else streams


class _Declaration(Section):
    streams: Annotated[
        dict[str, HistoryLength], BeforeValidator(_expand_stream_list), Field(min_length=1)
    ]
    action_period_s: Annotated[Number, Field(ge=0.001, le=1)]
    horizon: Annotated[Count, Field(ge=2, le=MAX_HORIZON)]


def make_class_opener(
    name: str, location: Path, policy_file: PolicyFile, robot: Robot
) -> PolicyOpener:
    """Return a loader for `location`, DIRECTORY/module[.py]:Class. The module may be installed."""
    policy_file.reject_keys("a Python class", *MAPPING_KEYS)
    module, _, class_name = location.name.partition(":")
    module, directory = module.removesuffix(".py"), str(location.parent.resolve())
    python = resolve_interpreter(Path(policy_file.python)) if policy_file.python else sys.executable
    package = module.partition(".")[0]
    # The packages of another interpreter cannot be checked from this process.
    if not (policy_file.python or PathFinder.find_spec(package, [directory]) or find_spec(package)):
        raise ChronosError(
            f"no module '{package}' is in {directory} or installed. Name its file, as in "
            f"path/to/{package}.py:{class_name}."
        )
    worker = WorkerClient(
        python,
        _WORKER_CLASS,
        directory=directory,
        name=f"{module}:{class_name}",
        arguments=policy_file.arguments,
    )
    return lambda: ClassPolicy(name, worker, robot)


class ClassPolicy:
    backend_name = "python"

    def __init__(self, name: str, worker: WorkerClient, robot: Robot) -> None:
        self._supervisor = Supervisor(worker, robot)
        self._supervisor.open()
        try:
            declared = _Declaration.model_validate(worker.declaration)
        except ValidationError as error:
            raise ChronosError(format_validation_error(error, worker.declaration)) from error
        self.spec = build_fixed_rate_spec(
            name, robot, declared.streams, declared.action_period_s, declared.horizon
        )
        self._shape = declared.horizon, robot.action_space.width
        self._reset_pending = True

    def reset(self) -> None:
        """Defer the reset to the next request, so that this call can neither hang nor fail."""
        self._reset_pending = True

    @add_error_context("model")
    def predict(self, request: PolicyRequest) -> Floats:
        arrays = {"times_ns": self.spec.get_action_times_ns(request.first_action_ns)}
        for name, window in request.windows.items():
            arrays |= {f"{name}.{field}": array for field, array in window._asdict().items()}
        response = self._supervisor.send_request(Packet({"reset": self._reset_pending}, arrays))
        self._reset_pending = False
        return validate_actions(response, self._shape)
