"""Demonstrations by the scripted expert, written as bags like those of a real recorder."""

from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from chronos_policy_ros import serialization
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.data.decoding.episode_markers import MARKER_TOPIC
from chronos_policy_ros.data.rosbag.writer import BagWriter, get_new_bag_paths
from chronos_policy_ros.parallel import map_parallel
from chronos_policy_ros.sim.config import SimConfig, get_task_robot_file
from chronos_policy_ros.sim.drivers import SimDrivers
from chronos_policy_ros.sim.scripted_operator import PERIOD_NS, MessageBatch, ScriptedOperator
from chronos_policy_ros.sim.tasks.registry import get_simulator
from chronos_policy_ros.sim.world import STEP_NS, World
from chronos_policy_ros.timing.units import SIMULATED_EPOCH_NS

SUCCESS_MARKERS = [
    (MARKER_TOPIC, serialization.make_string_message(marker)) for marker in ("success", "stop")
]


def write_messages(bag: BagWriter, arrival_ns: int, messages: MessageBatch) -> None:
    for topic, message in messages:
        bag.write(topic, message.__msgtype__, arrival_ns, serialization.serialize(message))


def write_sensors(
    bag: BagWriter, drivers: SimDrivers, sim_config: SimConfig, time_ns: int, now_ns: int
) -> None:
    """Write the captures that are due at episode time `time_ns`, with the clock at `now_ns`."""
    for topic in drivers.sensor_types:
        if sim_config.is_capture_due_on_tick(topic, time_ns, STEP_NS):
            message = drivers.make_message(topic, now_ns + sim_config.get_stamp_bias_ns(topic))
            write_messages(bag, now_ns + sim_config.get_delay_ns(topic), [(topic, message)])


def collect_demonstrations(
    task: str, episodes: int, output_directory: Path, seed: int, sim_config: SimConfig
) -> Iterator[Path]:
    """Write one bag for each of `episodes` successful demonstrations, and yield its path."""
    yield from map_parallel(
        partial(_record_episode, task, get_task_robot_file(task), sim_config),
        list(get_new_bag_paths(output_directory, range(seed, seed + episodes)).items()),
    )


def _record_episode(
    task: str, robot_file: Path, sim_config: SimConfig, job: tuple[int, Path]
) -> Path:
    seed, bag_path = job
    world, drivers = get_simulator(task, sim_config)
    robot = load_robot(robot_file)
    attempt = next(index for index in count() if _is_successful(task, world, robot, seed, index))
    with BagWriter(bag_path, robot_file) as bag:
        for commands in _iter_commands(task, world, robot, seed, attempt):
            now_ns = SIMULATED_EPOCH_NS + world.time_ns
            write_sensors(bag, drivers, sim_config, world.time_ns, now_ns)
            write_messages(bag, now_ns, commands)
        write_messages(bag, now_ns, SUCCESS_MARKERS)
    return bag_path


def _is_successful(task: str, world: World, robot: Robot, seed: int, attempt: int) -> bool:
    """Simulate the attempt without rendering, which is cheap and keeps failures off the disk."""
    (arm,) = robot.arms.values()
    for _ in _iter_commands(task, world, robot, seed, attempt):
        if np.linalg.norm(world.wrench[:3]) > arm.limits.force_n:
            return False
    return world.outcome is not None and world.outcome.success


def _iter_commands(
    task: str, world: World, robot: Robot, seed: int, attempt: int
) -> Iterator[MessageBatch]:
    operator = ScriptedOperator(task, world, robot, seed, attempt)
    while not operator.done:
        if world.time_ns % PERIOD_NS == 0:
            yield operator.compute_commands(SIMULATED_EPOCH_NS + world.time_ns)
        elif world.has_finger_sensors:
            yield []
        world.step()
