"""The scripted operator's demonstrations, and the success conditions of Cup and Peg."""

import math

import numpy as np
import pytest

from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.data.rosbag.reader import find_single_bag
from chronos_policy_ros.data.validation.episode_report import filter_valid_times, review_bag
from chronos_policy_ros.sim.arm import FINGERS, MAX_WIDTH_M
from chronos_policy_ros.sim.collect import collect_demonstrations
from chronos_policy_ros.sim.config import SimConfig, get_task_robot_file
from chronos_policy_ros.sim.drivers import TARGET_GRIPPER
from chronos_policy_ros.sim.scripted_operator import PERIOD_NS, ScriptedOperator
from chronos_policy_ros.sim.tasks import peg
from chronos_policy_ros.sim.tasks.registry import get_simulator, load_task
from chronos_policy_ros.timing.units import SECOND


def get_world(task):
    return get_simulator(task, SimConfig())[0]


def iter_commands(task, seed):
    """Simulate one demonstration, and yield each tick's commands by topic."""
    world = get_world(task)
    operator = ScriptedOperator(task, world, load_robot(get_task_robot_file(task)), seed, 0)
    while not operator.done:
        if world.time_ns % PERIOD_NS == 0:
            yield dict(operator.compute_commands(0))
        world.step()


@pytest.mark.parametrize("task", ["cup", "peg"])
def test_operator_succeeds_at_first_attempt(task):
    for seed in range(4):
        list(iter_commands(task, seed))
        assert get_world(task).outcome.success


@pytest.mark.parametrize("task", ["cup", "peg"])
def test_late_start_has_no_findings_and_labels_keep_the_grasp(task, tmp_path):
    robot = load_robot(get_task_robot_file(task))
    (bag,) = collect_demonstrations(task, 1, tmp_path, 7, SimConfig(camera_hz=10))
    (review,) = review_bag(robot, find_single_bag(bag))
    assert review.findings == []
    widths_m = filter_valid_times(robot, review.episode)[1].labels.values[:100, -1]
    assert widths_m == pytest.approx(get_world(task).starting_grip_m)
    if task == "peg":
        for finger in FINGERS:
            sample_count = len(review.episode.load_raw_track(finger).capture_ns)
            assert sample_count / review.duration_s == pytest.approx(360, abs=1)


def test_cup_fails_when_not_released_or_off_the_saucer():
    world = get_world("cup")
    for aim_error_m, opens_gripper, reason in ((0, False, "timeout"), (0.025, True, "beside")):
        world.reset(1)
        expert = load_task("cup").expert(world)
        expert.aim_error_m = np.array([aim_error_m, 0, 0])
        while world.outcome is None:
            if world.time_ns % PERIOD_NS == 0:
                world.arm.target, _ = expert.compute_action(PERIOD_NS / SECOND)
                if opens_gripper and world.cup[2] < world.get_saucer_position()[2] + 0.002:
                    world.arm.set_gripper_width(MAX_WIDTH_M)
            world.step()
        assert (world.outcome.success, world.outcome.reason) == (False, reason)


@pytest.mark.parametrize("seed", [0, 2])
def test_peg_expert_times_out_without_finger_wrenches(seed, monkeypatch):
    world = get_world("peg")
    monkeypatch.setattr(world, peg.Peg.get_finger_wrench.__name__, lambda finger: np.zeros(6))
    world.reset(seed)
    expert = peg.PegExpert(world)
    while world.outcome is None:
        if world.time_ns % PERIOD_NS == 0:
            world.arm.target, _ = expert.compute_action(PERIOD_NS / SECOND)
        world.step()
    assert world.outcome.reason == "timeout"
    assert math.dist(world.arm.pose[:3], world.face) < 0.01


def test_socket_tilts_both_ways_and_finger_sensors_are_tared():
    world, tilts_deg = get_world("peg"), set()
    for seed in range(6):
        world.reset(seed)
        tilts_deg.add(round(math.degrees(math.asin(world.axes[1, 2]))))
        for _ in range(50):
            world.step()
        for finger in FINGERS:
            assert np.linalg.norm(world.arm.get_finger_wrench(finger)[:3]) > 15
            assert np.linalg.norm(world.get_finger_wrench(finger)[:3]) < 0.5
    assert tilts_deg == {-15, 15}


def test_flawless_episode_has_no_disturbance_no_unrecorded_motion_and_one_grasp():
    world = get_world("conveyor-flawless")
    # On the plain Conveyor task, both seeds begin with an aim error.
    for seed in (0, 1):
        widths_m, start = [], None
        for commands in iter_commands("conveyor-flawless", seed):
            start = world.arm.target if start is None else start
            assert not world.arm.disturbance_n.any()
            if commands:
                widths_m.append(commands[TARGET_GRIPPER].data)
            else:
                assert (world.arm.target == start).all()
        assert world.outcome.success
        closing = np.diff(widths_m) < 0
        assert (np.diff(closing.astype(int), prepend=0) == 1).sum() == 1
