"""The table of simulated tasks."""

import subprocess
import sys

import pytest

from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.runtime.bundle.bundle import Bundle
from chronos_policy_ros.sim.config import get_task_model, get_task_robot_file
from chronos_policy_ros.sim.tasks import TASKS
from chronos_policy_ros.sim.tasks.registry import load_task


@pytest.mark.parametrize("name", TASKS)
def test_task_bundle_matches_its_robot_file(name):
    Bundle.open(get_task_model(name)).check_matches(load_robot(get_task_robot_file(name)))


@pytest.mark.parametrize("name", TASKS)
def test_task_has_a_world_and_an_expert(name):
    task = load_task(name)
    world = task.world()
    pose, _ = task.expert(world).compute_action(0.01)
    assert pose.shape == world.arm.pose.shape


def test_task_files_are_found_without_mujoco():
    code = (
        "import sys; sys.modules['mujoco'] = None;"
        f"from {get_task_model.__module__} import {get_task_model.__name__} as get_model;"
        "assert get_model('conveyor-varying').name == 'conveyor'"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
