"""Delays injected into the simulated robot are recovered from 20 s of arm motion."""

import shutil
from collections import deque
from functools import cache

import numpy as np
import pytest

from chronos_policy_ros import serialization
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.data.calibration import estimate_actuation_lag, estimate_camera_bias
from chronos_policy_ros.data.rosbag.reader import find_single_bag
from chronos_policy_ros.data.rosbag.writer import BagWriter
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.sim.config import CAMERA_TOPIC, SimConfig
from chronos_policy_ros.sim.tasks.registry import get_simulator
from chronos_policy_ros.timing.units import MS, SECOND
from fixtures.cli import invoke_json
from fixtures.support import CONVEYOR, EPOCH_NS

POSE, TARGET = "/current_pose", "/target_pose"


def record_motion(directory, delay_ms, reach_m=0.1, with_camera=True):
    """Record a bag in which both the actuation and the image stamps are `delay_ms` late."""
    sim_config, rng = SimConfig(camera_hz=30, image_side=128), np.random.default_rng(0)
    world, drivers = get_simulator("conveyor", sim_config)
    world.reset(3)
    start = before = goal = world.arm.pose
    pending, start_ns, length_ns = deque([start] * (delay_ms // 10)), 0, 1

    with BagWriter(directory, CONVEYOR) as bag:

        def write(topic, after_ms, message):
            arrival_ns = EPOCH_NS + world.time_ns + after_ms * MS
            bag.write(topic, message.__msgtype__, arrival_ns, serialization.serialize(message))

        while (time_ns := world.time_ns) < 20 * SECOND:
            if time_ns % (10 * MS) == 0:
                if time_ns > start_ns + 1.3 * length_ns:
                    offset = rng.uniform(-reach_m, reach_m, 3) - (0, 0, reach_m / 2)
                    before, goal = goal, start + np.pad(offset, (0, 4))
                    start_ns, length_ns = time_ns, rng.uniform(0.4, 0.9) * SECOND
                fraction = np.sin(np.pi / 2 * min((time_ns - start_ns) / length_ns, 1)) ** 2
                pending.append(before + fraction * (goal - before))
                write(
                    TARGET,
                    0,
                    serialization.make_pose_message(EPOCH_NS + time_ns, "world", pending[-1]),
                )
                write(POSE, 1, drivers.make_message(POSE, EPOCH_NS + time_ns))
                world.arm.target = pending.popleft()
            if with_camera and sim_config.is_capture_due(CAMERA_TOPIC, time_ns, 2 * MS):
                write(
                    CAMERA_TOPIC,
                    delay_ms + 5,
                    drivers.make_message(CAMERA_TOPIC, EPOCH_NS + time_ns + delay_ms * MS),
                )
            world.step()
    return find_single_bag(directory)


@pytest.fixture(scope="module")
def get_bag(tmp_path_factory):
    return cache(
        lambda delay_ms: record_motion(tmp_path_factory.mktemp("motion") / "bag", delay_ms)
    )


@pytest.fixture(scope="module")
def baseline_ms(tmp_path_factory):
    bag = record_motion(tmp_path_factory.mktemp("baseline") / "bag", 0, with_camera=False)
    return estimate_actuation_lag(bag, TARGET, POSE).lag_ms


@pytest.mark.parametrize("delay_ms", [20, 90, 200])
def test_injected_delays_are_recovered(get_bag, baseline_ms, delay_ms):
    bag = get_bag(delay_ms)
    arm, (camera, age_ns) = (
        estimate_actuation_lag(bag, TARGET, POSE),
        estimate_camera_bias(bag, CAMERA_TOPIC, POSE),
    )
    assert arm.lag_ms - baseline_ms == pytest.approx(delay_ms, abs=5)
    assert camera.lag_ms == pytest.approx(delay_ms, abs=10)
    assert 0 < arm.uncertainty_ms < 5 and 0 < camera.uncertainty_ms < 10
    assert age_ns == 5 * MS


def test_too_little_motion_is_refused(tmp_path):
    bag = record_motion(tmp_path / "bag", 50, reach_m=0.0005)
    for calibrate, topic in (
        (estimate_actuation_lag, TARGET),
        (estimate_camera_bias, CAMERA_TOPIC),
    ):
        with pytest.raises(ChronosError, match="too little motion"):
            calibrate(bag, topic, POSE)


def test_results_are_written_into_the_robot_file(get_bag, tmp_path):
    bag, path = get_bag(90).path, shutil.copy(CONVEYOR, tmp_path / "robot.yaml")
    arm = invoke_json(
        "calibrate", "actuation", bag, "--command", TARGET, "--state", POSE, "--write", path
    )
    camera = invoke_json(
        "calibrate", "camera", bag, "--camera", CAMERA_TOPIC, "--state", POSE, "--write", path
    )
    robot = load_robot(path)
    assert robot.arms["arm"].controller.actuation_lag_s == pytest.approx(arm["lag_ms"] / 1000)
    assert robot.streams["camera"].stamp_bias_s == pytest.approx(camera["lag_ms"] / 1000)
    assert robot.streams["camera"].stamp_age_s == 0.005


def test_stalled_gripper_in_the_command_does_not_affect_the_arms_lag(tmp_path):
    def compute_command(time_s):
        return np.array([np.sin(3 * time_s), 2 + np.sin(5 * time_s), -3 + 0.9 * np.sin(time_s)])

    with BagWriter(tmp_path / "bag", CONVEYOR) as bag:
        for time_ns in range(0, 10 * SECOND, 20 * MS):
            now_ns, positions = EPOCH_NS + time_ns, compute_command(time_ns / SECOND - 0.08)
            positions[2] = max(positions[2], -2.5)
            names = ["shoulder", "elbow", "gripper"]
            messages = {
                "/commands": serialization.make_float_array_message(
                    compute_command(time_ns / SECOND)
                ),
                "/state": serialization.make_joint_state_message(now_ns, names, positions),
            }
            for topic, message in messages.items():
                bag.write(topic, message.__msgtype__, now_ns, serialization.serialize(message))
    lag = estimate_actuation_lag(find_single_bag(tmp_path / "bag"), "/commands", "/state")
    assert lag.lag_ms == pytest.approx(80, abs=1)
