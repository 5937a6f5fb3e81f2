"""Training names the limits that the episodes exceed, and `--write` raises them."""

import numpy as np
import pytest

from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.data.episodes.selection import load_episodes
from chronos_policy_ros.timing.units import SECOND
from chronos_policy_ros.training.data.dataset import TrainingDataset
from chronos_policy_ros.training.limit_check import (
    ExceededLimit,
    find_exceeded_limits,
    write_limits,
)
from fixtures import episode_bags
from fixtures.support import ROOT, edit_robot_file


def create_dataset(robot_file, bags, directory):
    robot = load_robot(robot_file)
    return TrainingDataset(robot, load_episodes(robot, [bags]), SECOND, directory / "tables")


@pytest.mark.parametrize(
    ("file", "changes", "expected_keys"),
    [
        ("conveyor", {}, []),
        ("conveyor", {"speed_m_per_s": 0.25}, ["speed_m_per_s"]),
        ("conveyor", {"acceleration_m_per_s2": 1}, ["acceleration_m_per_s2"]),
        ("conveyor", {"distance_m": 0.02}, ["distance_m"]),
        ("conveyor", {"workspace_m.x": [0, 0.3]}, ["workspace_m.x"]),
        ("conveyor-joints", {"speed_rad_per_s": 10}, []),
        (
            "conveyor-joints",
            {"joint_range_rad.elbow": [0.3, 0.6], "speed_rad_per_s": 10},
            ["joint_range_rad.elbow"],
        ),
    ],
)
def test_only_exceeded_limits_are_named(demonstrations, tmp_path, file, changes, expected_keys):
    changes = {f"arms.arm.limits.{key}": value for key, value in changes.items()}
    config = edit_robot_file(tmp_path / "robot.yaml", changes, ROOT / f"config/{file}.yaml")
    limits = list(find_exceeded_limits(create_dataset(config, demonstrations, tmp_path)))
    assert [limit.key for limit in limits] == expected_keys
    for limit in limits:
        assert f"`{limit.key}`" in limit.message
        assert (limit.required_value is not None) == ("_per_s" in limit.key)


def create_rotating_dataset(directory, speed_rad_per_s):
    def get_pose(time_s):
        half_rad = speed_rad_per_s * time_s / 2
        return np.array([0.4, 0, 0.3, 0, 0, np.sin(half_rad), np.cos(half_rad)])

    config = episode_bags.write_robot_file(directory, pose=True, labels="measured")
    bag = episode_bags.write_episode(
        directory / "bag",
        config,
        episode_bags.make_images(),
        episode_bags.make_poses(get_pose, "/pose"),
    )
    return config, create_dataset(config, bag, directory)


def test_write_raises_rotation_speed_and_nothing_else(tmp_path, capsys):
    config, dataset = create_rotating_dataset(tmp_path, 2)
    config.write_text("# A comment\n" + config.read_text())
    before = load_robot(config).arms["arm"].limits
    write_limits(config, list(find_exceeded_limits(dataset)))
    assert "arms.arm.limits.speed_rad_per_s from 0.75 to 2.5" in capsys.readouterr().err
    assert config.read_text().startswith("# A comment\n")
    after = load_robot(config).arms["arm"].limits
    assert after.model_dump() == before.model_dump() | {"speed_rad_per_s": 2.5}


def test_write_raises_only_the_joints_that_are_fast_or_sag(tmp_path, capsys):
    def get_target(time_s):
        return np.array([0.6 * np.sin(2 * time_s), min(0.3 * time_s, 0.6), 0.1 * time_s])

    config = episode_bags.write_robot_file(tmp_path)
    edit_robot_file(config, {"arms.arm.limits.speed_rad_per_s": 0.5}, config)
    states = episode_bags.simulate_first_order_lag(get_target, sag=np.array([0, -0.08, 0]))
    parts = episode_bags.make_joint_states(states), episode_bags.make_array_commands(get_target)
    bag = episode_bags.write_episode(tmp_path / "bag", config, episode_bags.make_images(), *parts)
    dataset = create_dataset(config, bag, tmp_path)
    write_limits(config, list(find_exceeded_limits(dataset)))
    assert "limits.speed_rad_per_s.waist from 0.5 to 1.5" in capsys.readouterr().err
    limits = load_robot(config).arms["arm"].limits
    assert limits.speed_rad_per_s == {"waist": 1.5, "shoulder": 0.5, "elbow": 0.5}
    assert limits.following_rad == {"waist": 0.06, "shoulder": 0.1, "elbow": 0.06}
    assert limits.acceleration_rad_per_s2 == 6


def test_implausible_speed_is_named_but_not_written(tmp_path):
    _, dataset = create_rotating_dataset(tmp_path, 12)
    (limit,) = find_exceeded_limits(dataset)
    assert (limit.key, limit.required_value) == ("speed_rad_per_s", None)


def test_write_never_lowers_a_limit(tmp_path):
    config = edit_robot_file(tmp_path / "robot.yaml", {})
    content = config.read_bytes()
    write_limits(config, [ExceededLimit("arm", "speed_m_per_s", "", 0.5)])
    assert config.read_bytes() == content
