"""The label of a gripper in the arm's command is its command, not where it stalls."""

import numpy as np
import pytest

from chronos_policy_ros import serialization
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.data.decoding.command_reader import create_teleop_readers
from chronos_policy_ros.data.episodes.home_pose import select_home_pose
from chronos_policy_ros.data.episodes.selection import load_episodes
from fixtures.episode_bags import (
    JOINTS,
    TARGETS,
    ReviewedEpisode,
    get_joint_positions,
    make_array_commands,
    make_gripper_states,
    make_joint_states,
    make_times,
    simulate_first_order_lag,
)
from fixtures.support import ROOT

GRIPPER = {"state": "hand", "command_index": 1, "width_m": [0, 100], "deadband_m": 1}
NAMES = [JOINTS[0], "gap", *JOINTS[1:]]
STALL_WIDTH = 40.0


def get_width(time_s):
    return np.interp(time_s, (1, 2), (90, 5))


def get_command(time_s):
    return np.insert(get_joint_positions(time_s), 1, get_width(time_s))


def make_trajectories():
    return [
        (t, TARGETS, serialization.make_trajectory_message(NAMES, [0], get_command(t)[None]))
        for t in make_times(50)
    ]


def review_grasp(directory, messages, **keys):
    states = make_joint_states(simulate_first_order_lag(get_joint_positions, sag=-0.04))
    widths = make_gripper_states(lambda time_s: max(get_width(time_s - 0.05), STALL_WIDTH))
    return ReviewedEpisode(directory, states, widths, messages, gripper=GRIPPER, **keys)


@pytest.mark.parametrize(
    ("make_commands", "keys"),
    [
        (lambda: make_array_commands(get_command), {}),
        (make_trajectories, {"controller": {"preset": "joint_trajectory", "topic": TARGETS}}),
        (
            lambda: make_joint_states(get_command, "/leader", NAMES),
            {"commands": {"topic": "/leader", "type": serialization.JOINT_STATE}},
        ),
    ],
    ids=["array", "trajectory", "leader"],
)
def test_labels_are_the_joints_and_then_the_commanded_width(tmp_path, make_commands, keys):
    episode = review_grasp(tmp_path, make_commands(), **keys)
    assert episode.codes == [] and episode.review.usable_s > 4.5
    assert episode.get_label(3) == pytest.approx([*get_joint_positions(3), 5], abs=0.02)


def test_hand_guided_label_is_the_measured_width(tmp_path):
    assert review_grasp(tmp_path, [], labels="measured").get_label(3)[-1] == STALL_WIDTH


def test_home_of_a_sagging_arm_is_its_first_command(tmp_path):
    episode = review_grasp(tmp_path, make_array_commands(get_command))
    robot = load_robot(tmp_path / "robot.yaml")
    home = select_home_pose(robot, load_episodes(robot, [episode.directory]))
    assert home == pytest.approx([*get_joint_positions(0), 90])


def test_matched_leader_also_commands_the_gripper():
    robot = load_robot(ROOT / "config/so101.yaml")
    names = robot.get_command_joint_names(robot.arms["arm"])
    message = serialization.make_joint_state_message(0, names[::-1], np.arange(6.0)[::-1].copy())
    values = {
        key: reader.decode_samples(message, 1)[0].value.tolist()
        for (_, key), reader in create_teleop_readers(robot).items()
    }
    assert values == {"commands": [0, 1, 2, 3, 4], "gripper_commands": [5]}
