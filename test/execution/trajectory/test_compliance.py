"""The compliance action on controllers without a full stiffness matrix, pressing in MuJoCo."""

from collections import deque

import numpy as np
import pytest

from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.execution.arm_executor import ArmExecutor
from chronos_policy_ros.execution.arm_run import Setpoint
from chronos_policy_ros.sim.tasks.pivoting import Pivoting
from chronos_policy_ros.timing.history import Sample
from chronos_policy_ros.timing.units import MS
from fixtures.support import ROOT, edit_robot_file

CONTROLLERS = {
    "diagonal": {"preset": "crisp"},
    "fixed and soft": {"preset": "fzi", "name": "c", "fixed_stiffness_n_per_m": [500] * 3},
    "fixed and stiff": {"preset": "fzi", "name": "c", "fixed_stiffness_n_per_m": [4000] * 3},
}


def measure_forces_n(tmp_path, controller, stiffness):
    """Return the force over the last second of six."""
    changes = {
        "arms.arm.controller": {"frame": "world", "rate_hz": 100, **controller},
        "arms.arm.limits.workspace_m": {"x": [0, 1], "y": [-1, 1], "z": [0, 1]},
        "arms.arm.limits.stiffness_n_per_m": [50, 5000],
        "arms.arm.cross_stiffness_n_per_m": 1000,
    }
    robot = load_robot(
        edit_robot_file(tmp_path / "robot.yaml", changes, ROOT / "config/pivoting.yaml")
    )
    arm, world = robot.arms["arm"], Pivoting()
    world.arm.stiffness = np.diag(arm.controller.fixed_stiffness_n_per_m or [900] * 3)
    start = world.arm.pose
    on_table = np.concatenate([[0.28, start[1], 0.1935], start[3:]])
    virtual = on_table - (0, 0, 10 / stiffness, 0, 0, 0, 0)
    setpoint = Setpoint(np.array([*on_table, *virtual, stiffness]))
    executor, delayed, forces_n = ArmExecutor(robot, "arm"), deque([start], maxlen=3), []
    executor.on_sample("pose", "world", Sample(0, 0, start))
    executor.on_sample("wrench", "tool", Sample(0, 0, np.zeros(6)))
    executor.start(0, stiffness_in_tool_axes=False)
    for tick in range(600):
        # The measured pose is 20 ms old.
        delayed.append(world.arm.pose)
        now_ns = tick * 10 * MS
        assert not executor.on_sample("pose", "world", Sample(now_ns, now_ns, delayed[0]))
        command = executor.tick(now_ns, setpoint)
        assert not executor.run.tracking_error
        world.arm.target = command.target
        world.arm.stiffness = (
            world.arm.stiffness if command.stiffness is None else command.stiffness
        )
        for _ in range(5):
            world.step()
        forces_n.append(np.linalg.norm(world.wrench[:3]))
    return forces_n[-100:]


@pytest.mark.parametrize("stiffness", [300, 2000])
@pytest.mark.parametrize("name", CONTROLLERS)
def test_force_settles_at_that_of_a_full_stiffness_matrix(tmp_path, name, stiffness):
    full = {"preset": "pose_topic", "topic": "/target_pose", "stiffness_topic": "/matrix"}
    intended_n = np.mean(measure_forces_n(tmp_path, full, stiffness))
    forces_n = measure_forces_n(tmp_path, CONTROLLERS[name], stiffness)
    assert intended_n > 5
    assert np.mean(forces_n) == pytest.approx(intended_n, rel=0.02)
    assert np.ptp(forces_n) < 0.2
