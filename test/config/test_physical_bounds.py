"""Values in the wrong unit open as stored data, and never drive an arm."""

import pytest

from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.execution.executor import Executor
from chronos_policy_ros.ros.bringup.processes import NodeOptions, list_deployment_processes
from fixtures.support import ROOT, edit_robot_file


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("limits.speed_m_per_s", 250, "in mm/s, convert it to m/s"),
        ("limits.distance_m", 80, "in mm, convert it to m"),
        ("limits.following_m", 15, "in mm,"),
        ("limits.acceleration_m_per_s2", 2000, "in mm/s^2"),
        ("limits.workspace_m.y", [-360, 0], "has -360"),
        ("limits.joint_range_rad", {"elbow": [-90, 90]}, "in degrees, convert it to rad"),
        ("limits.speed_rad_per_s", 45, "in degrees/s"),
        ("limits.distance_rad", 17, "in degrees"),
        ("limits.torque_nm", 10000, "in Nmm"),
        ("gripper.speed_m_per_s", 100, "in mm/s"),
        ("gripper.width_m", [0, 108], "not mm"),
        ("gripper.deadband_m", 2, "not mm"),
        ("home.position_m", [309, 240, 532], "in mm,"),
        ("home.width_m", 100, "not mm"),
    ],
)
def test_wrong_unit_opens_but_refuses_deployment_and_start(tmp_path, key, value, expected):
    path = edit_robot_file(tmp_path / "robot.yaml", {f"arms.arm.{key}": value})
    error = Executor(load_robot(path)).get_start_errors(0)["arm"]
    assert expected in error and key.removesuffix(".y") in error
    with pytest.raises(ChronosError) as refusal:
        list_deployment_processes(NodeOptions(config=path), "robot")
    assert error in str(refusal.value)


def test_gripper_may_use_the_raw_unit_of_its_driver(tmp_path):
    changes = {"arms.arm.gripper.width_m": [0, 255], "arms.arm.gripper.deadband_m": 2}
    assert not load_robot(edit_robot_file(tmp_path / "robot.yaml", changes)).motion_errors


def test_shipped_robot_files_are_plausible():
    errors = [load_robot(path).motion_errors for path in ROOT.glob("config/*.yaml")]
    assert errors and not any(errors)
