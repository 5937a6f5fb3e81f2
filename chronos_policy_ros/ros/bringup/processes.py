"""The list of processes that launch files and commands start from a robot file."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field, NonNegativeInt, ValidationError

from chronos_policy_ros.config.base import Section, format_validation_error, suggest_choice
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.data.decoding.command_reader import create_teleop_readers
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.runtime.factory import check_model
from chronos_policy_ros.timing.conditions import NO_INJECTION, validate_timing


class NodeOptions(Section):
    """A node's options, from `key=value` command-line arguments or from ROS parameters."""

    config: Path = Field(description="The robot file.")
    model: Path | None = Field(default=None, description="The bundle's directory.")
    allow_policy: str = Field(
        default="",
        description="Policies that `swap` may load besides bundles, separated by commas.",
    )
    timing: str = Field(default=NO_INJECTION, description="The timing condition to inject.")
    seed: NonNegativeInt = Field(default=0, description="The random seed.")
    streams: str = Field(default="", description="The node's streams, separated by commas.")
    task: str = Field(default="", description="The simulated task.")
    rig: str = Field(default="", description="The simulated rig's rates and delays.")
    look: str = Field(default="", description="The simulated scene's look.")
    episodes: NonNegativeInt = Field(
        default=0, description="The number of episodes to run or to demonstrate."
    )
    with_model: bool = Field(default=True, description="False if no policy server will run.")
    record: Path | None = Field(
        default=None, description="The directory in which each run is recorded."
    )
    each_run: bool = Field(default=False, description="Whether each run is recorded as an episode.")
    out: Path | None = Field(
        default=None, description="The directory for episodes, or one run log for all runs."
    )


PARAMETERS = {
    "camera": ("config", "streams"),
    "sensors": ("config", "streams"),
    "policy_server": ("config", "model", "allow_policy", "timing", "seed"),
    "executor": ("config",),
    "observer": ("config", "out"),
    "recorder": ("config", "out", "each_run"),
    "sim": ("config", "task", "rig", "look", "episodes", "seed"),
    "episodes": ("episodes", "seed"),
}
"""The options that each node declares as ROS parameters."""


def parse_options(arguments: Mapping[str, Any]) -> NodeOptions:
    """Validate `arguments`. Empty values count as absent."""
    values = {key: value for key, value in arguments.items() if value not in ("", None)}
    try:
        return NodeOptions.model_validate(values)
    except ValidationError as error:
        raise ChronosError(format_validation_error(error, values)) from error


class NodeProcess(NamedTuple):
    name: str
    """The node's name. The part before a double underscore is its module's name."""
    options: NodeOptions
    package: str = "chronos_policy_ros.ros.nodes"

    @property
    def command(self) -> list[str]:
        values = self.options.model_dump(exclude_defaults=True)
        arguments = [f"{key}={value}" for key, value in values.items()]
        return [sys.executable, "-m", self.package, self.name, *arguments]


def parse_stream_names(robot: Robot, options: NodeOptions) -> list[str]:
    """Return the names in `options.streams`. Raise if the robot file lacks one."""
    names = [name.strip() for name in options.streams.split(",")]
    for name in names:
        if name not in robot.streams:
            hint = suggest_choice(name, list(robot.streams))
            raise ChronosError(f"Parameter streams: the robot file has no '{name:.80}'. {hint}")
    return names


def list_camera_processes(robot: Robot, options: NodeOptions) -> list[NodeProcess]:
    return [
        NodeProcess(f"camera__{name}", NodeOptions(config=options.config, streams=name))
        for name, stream in robot.streams.items()
        if stream.opens_device
    ]


def list_sensor_processes(robot: Robot, options: NodeOptions) -> list[NodeProcess]:
    """Return a process for each group and each other camera, so that they decode in parallel."""
    stream_sets = [list(group.streams) for group in robot.groups.values()]
    grouped = {name for names in stream_sets for name in names}
    ungrouped = {
        name: stream for name, stream in robot.observed_streams.items() if name not in grouped
    }
    stream_sets += [[name] for name, stream in ungrouped.items() if stream.is_camera]
    stream_sets.append([name for name, stream in ungrouped.items() if not stream.is_camera])
    return [
        NodeProcess(
            f"sensors__{names[0]}", NodeOptions(config=options.config, streams=",".join(names))
        )
        for names in stream_sets
        if names
    ]


def list_deployment_processes(options: NodeOptions, role: str = "all") -> list[NodeProcess]:
    """Return the processes of `role`. Validate first, so that an error is reported only once."""
    if role not in ("all", "robot", "server"):
        raise ChronosError(f"Unknown role '{role}'. Choose from all, robot, server.")
    robot = load_robot(options.config)
    processes = []
    if role != "robot":
        if options.model is None:
            raise ChronosError("No model is named. Name a directory made by `chronos train`.")
        validate_timing(options.timing)
        check_model(options.model, robot)
        processes.append(NodeProcess("policy_server", options))
    if role != "server":
        _raise_if_not_drivable(robot, options)
        processes += [
            *list_camera_processes(robot, options),
            *list_sensor_processes(robot, options),
            NodeProcess("executor", NodeOptions(config=options.config)),
            NodeProcess("observer", NodeOptions(config=options.config, out=options.out)),
        ]
        if options.record:
            recorder_options = NodeOptions(config=options.config, out=options.record, each_run=True)
            processes.append(NodeProcess("recorder", recorder_options))
    return processes


def list_recording_processes(options: NodeOptions) -> list[NodeProcess]:
    """Return what recording needs without a deployment: cameras, and an executor for teleop."""
    robot = load_robot(options.config)
    processes = list_camera_processes(robot, options)
    if robot.has_operator:
        _raise_if_not_drivable(robot, options)
        processes.append(
            NodeProcess("executor", NodeOptions(config=options.config, with_model=False))
        )
    return processes


def _raise_if_not_drivable(robot: Robot, options: NodeOptions) -> None:
    if errors := list(robot.motion_errors.values()):
        raise ChronosError(f"{options.config}: {errors[0]}")
    create_teleop_readers(robot)
