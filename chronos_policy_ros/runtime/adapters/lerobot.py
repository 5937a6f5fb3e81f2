"""Adapter for a LeRobot checkpoint, which runs in a worker under LeRobot's interpreter."""

import os
import shutil
import zlib
from dataclasses import replace
from pathlib import Path

from chronos_policy_ros.array_types import Array, Floats
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.runtime.adapters.config_template import make_policy_file_error
from chronos_policy_ros.runtime.adapters.feature_mapping import ACTION, RobotMapping
from chronos_policy_ros.runtime.adapters.lerobot_config import LerobotCheckpoint
from chronos_policy_ros.runtime.adapters.policy_config import (
    DATASET_POLICY_FILE,
    MAPPING_KEYS,
    PolicyFile,
    add_error_context,
    load_policy_file,
)
from chronos_policy_ros.runtime.adapters.supervisor import Supervisor
from chronos_policy_ros.runtime.adapters.worker.protocol import Packet
from chronos_policy_ros.runtime.adapters.worker_client import WorkerClient, resolve_interpreter
from chronos_policy_ros.runtime.policy import PolicyOpener, PolicyRequest
from chronos_policy_ros.runtime.threads import choose_thread_count

LEROBOT_PYTHON_VARIABLE = "CHRONOS_LEROBOT_PYTHON"
_WORKER_CLASS = "chronos_policy_ros.runtime.adapters.worker.lerobot_policy:LerobotWorkerPolicy"


def make_lerobot_opener(
    name: str, directory: Path, policy_file: PolicyFile, robot: Robot
) -> PolicyOpener:
    """Validate the checkpoint in `directory` and return a function that loads it."""
    checkpoint = LerobotCheckpoint(directory)
    policy_file = resolve_policy_file(policy_file, checkpoint, robot)
    mapping = RobotMapping(policy_file, robot, checkpoint.config.n_obs_steps)
    worker = WorkerClient(
        find_lerobot_python(policy_file),
        _WORKER_CLASS,
        directory=str(checkpoint.directory),
        backend=robot.policy.backend,
        threads=choose_thread_count(robot.policy.threads),
        updates=policy_file.arguments,
    )
    return lambda: LerobotPolicy(name, worker, mapping, robot)


class LerobotPolicy:
    def __init__(
        self, name: str, worker: WorkerClient, mapping: RobotMapping, robot: Robot
    ) -> None:
        self._mapping = mapping
        self._supervisor = Supervisor(worker, robot)
        response = self._supervisor.open(self._build_packet(mapping.make_blank_inputs(), 0))
        spec = mapping.build_spec(name, response, worker.declaration["ranges"])
        # The request's noise seeds LeRobot's generator, so that a run can be replayed.
        self.spec = replace(spec, noise_width=1)
        self.backend_name = f"lerobot {worker.declaration['device']}"

    def reset(self) -> None:
        """Do nothing: every request holds all of the policy's observation steps."""

    @add_error_context("model")
    def predict(self, request: PolicyRequest) -> Floats:
        seed = zlib.crc32(request.noise.astype("f4").tobytes())
        packet = self._build_packet(self._mapping.make_inputs(request.windows), seed)
        response = self._supervisor.send_request(packet)
        return self._mapping.to_robot_actions(response, self.spec.horizon, request.windows)

    def _build_packet(self, inputs: dict[str, Array], seed: int) -> Packet:
        return Packet({"prompt": self._mapping.file.prompt, "seed": seed}, inputs)


def _fill_mapping_keys(
    policy_file: PolicyFile, checkpoint: LerobotCheckpoint, robot: Robot
) -> PolicyFile:
    """Fill the unset mapping keys from the policy file that `chronos convert` wrote."""
    for directory in filter(None, (checkpoint.directory, checkpoint.metadata_directory)):
        if (directory / DATASET_POLICY_FILE).is_file():
            dataset_file = load_policy_file(directory / DATASET_POLICY_FILE)
            keys = set(MAPPING_KEYS) - policy_file.model_fields_set
            return policy_file.model_copy(update={key: getattr(dataset_file, key) for key in keys})
    if policy_file.actions is not None:
        return policy_file
    features = checkpoint.config.input_features
    cameras = [key for key, feature in features.items() if feature.is_camera]
    raise make_policy_file_error(
        "a LeRobot checkpoint does not declare its columns. If `chronos convert` wrote its "
        f"dataset, copy that dataset's meta/{DATASET_POLICY_FILE} next to the weights. Otherwise:",
        robot,
        str(checkpoint.directory),
        cameras,
        {key: checkpoint.get_column_names(key) for key in features if key not in cameras},
        checkpoint.get_column_names(ACTION),
        checkpoint.info.fps if checkpoint.info else None,
    )


def resolve_policy_file(
    policy_file: PolicyFile, checkpoint: LerobotCheckpoint, robot: Robot
) -> PolicyFile:
    """Keep only the checkpoint's input keys. Raise if the file contradicts its training data."""
    policy_file = _fill_mapping_keys(policy_file, checkpoint, robot)
    config, info = checkpoint.config, checkpoint.info
    if info and policy_file.rate_hz != info.fps:
        raise ChronosError(f"the training dataset has {info.fps:g} fps. Set `rate_hz` to that.")
    cameras, inputs = {}, {}
    for key, feature in config.input_features.items():
        section = "cameras" if feature.is_camera else "inputs"
        if key not in getattr(policy_file, section):
            raise ChronosError(f"the checkpoint requires '{key:.80}'. Add that key to `{section}`.")
        if feature.is_camera:
            camera = policy_file.cameras[key]
            if camera.channels_first or camera.within:
                raise ChronosError("`channels_first` and `within` are for openpi. Remove them.")
            cameras[key] = camera.model_copy(update={"size": feature.shape[:0:-1]})
        else:
            inputs[key] = policy_file.inputs[key]
            _check_names(f"inputs.{key}", inputs[key], feature.shape[0], checkpoint, key)
    for feature in config.output_features.values():
        _check_names("actions", policy_file.actions or (), feature.shape[0], checkpoint, ACTION)
    return policy_file.model_copy(update={"cameras": cameras, "inputs": inputs})


def _check_names(
    location: str, names: tuple[str, ...], width: int, checkpoint: LerobotCheckpoint, key: str
) -> None:
    if len(names) != width:
        raise ChronosError(f"{location}: the checkpoint has {width} columns, not {len(names)}.")
    dataset_names = checkpoint.get_column_names(key)
    for index, name in enumerate(names):
        if name in dataset_names and dataset_names.index(name) != index:
            raise ChronosError(
                f"{location}: '{name}' is column {index + 1}, but the dataset's order is "
                f"{', '.join(dataset_names)}. List them in that order."
            )


def find_lerobot_python(policy_file: PolicyFile) -> str:
    """Return the interpreter from the policy file, the environment or `lerobot-train`."""
    if configured_path := policy_file.python or os.environ.get(LEROBOT_PYTHON_VARIABLE):
        return resolve_interpreter(Path(configured_path).expanduser())
    if trainer := shutil.which("lerobot-train"):
        return resolve_interpreter(Path(trainer).resolve().with_name("python"))
    raise ChronosError(
        "LeRobot runs in its own Python. Set it with `export "
        f"{LEROBOT_PYTHON_VARIABLE}=/path/to/bin/python`, or with `python` in a policy file."
    )
