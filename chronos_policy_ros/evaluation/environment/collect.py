"""Recording of an expert's demonstrations in an environment."""

import shutil
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from chronos_policy_ros import serialization
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.data.decoding.episode_markers import MARKER_TOPIC
from chronos_policy_ros.data.rosbag.writer import BagWriter
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.evaluation.environment.actions import split_action
from chronos_policy_ros.evaluation.environment.episode import EnvironmentEpisode, load_function
from chronos_policy_ros.execution.command import Command
from chronos_policy_ros.execution.controllers.registry import create_adapter
from chronos_policy_ros.parallel import map_parallel
from chronos_policy_ros.timing.units import SIMULATED_EPOCH_NS

_MAX_ATTEMPTS = 20
_ATTEMPT_SEED_STRIDE = 2 * 10**8
"""Beyond any `--seed`, so that a repeated attempt never has the scene of an evaluation."""


def collect_in_environment(
    environment: str, expert: str, robot_file: Path, bag_paths: Mapping[int, Path]
) -> Iterator[Path]:
    """Write a successful demonstration to each of `bag_paths`, by seed, and yield its path.

    `environment` and `expert` are `MODULE:NAME` references.
    """
    for name, arm in load_robot(robot_file).arms.items():
        if arm.commands or arm.gripper_commands:
            raise ChronosError(
                f"arms.{name}: an expert's actions are recorded on the controller's topics. "
                "Remove `commands` and `gripper_commands`."
            )
    record = partial(_record_episode, environment, expert, robot_file)
    yield from map_parallel(record, list(bag_paths.items()))


def _record_episode(environment: str, expert: str, robot_file: Path, job: tuple[int, Path]) -> Path:
    seed, bag_path = job
    robot = load_robot(robot_file)
    for attempt in range(_MAX_ATTEMPTS):
        episode = EnvironmentEpisode(environment, robot, seed + attempt * _ATTEMPT_SEED_STRIDE)
        succeeded = False
        bag = BagWriter(bag_path, robot_file)
        try:
            with bag:
                succeeded = _run_expert(episode, expert, robot, bag)
        finally:
            if not succeeded:
                shutil.rmtree(bag_path)
        if succeeded:
            return bag_path
    raise ChronosError(
        f"{expert} has failed {_MAX_ATTEMPTS} times in a row. Check its actions, and the "
        "environment's `success`."
    )


def _run_expert(episode: EnvironmentEpisode, expert: str, robot: Robot, bag: BagWriter) -> bool:
    """Write one episode to `bag`, and return whether it has succeeded."""
    now_ns = SIMULATED_EPOCH_NS

    def write(topic: str, message: Any) -> None:
        bag.write(topic, message.__msgtype__, now_ns, serialization.serialize(message))

    def write_command(name: str, command: Command) -> None:
        arm = robot.arms[name]
        controller, gripper = arm.controller, arm.gripper
        values = command.get_controller_values(gripper)
        joints = robot.get_command_joint_names(arm)
        data = create_adapter(controller).serialize_target(joints, now_ns, values, values)
        bag.write(controller.target_topic, controller.interface.target_type, now_ns, data)
        if gripper and gripper.topic and command.width is not None:
            width = command.width * gripper.command_scale
            if gripper.recorded_type == serialization.WIDTH:
                write(gripper.topic, serialization.make_width_message(width))
            else:
                write(gripper.topic, serialization.make_float_array_message(np.array([width])))

    compute_action = load_function(expert)(episode.environment)
    while True:
        for name, stream in robot.streams.items():
            write(stream.topic, episode.make_message(name, now_ns))
        if episode.outcome:
            break
        action = compute_action(episode.observation)
        for name, command in split_action(robot, action).items():
            write_command(name, command)
        episode.step(np.asarray(action, np.float64))
        now_ns += episode.step_ns
    for marker in ("success", "stop"):
        write(MARKER_TOPIC, serialization.make_string_message(marker))
    return episode.outcome.success
