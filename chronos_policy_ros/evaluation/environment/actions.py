"""The layout of an environment's action: each arm's target, stiffness and width, in turn."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.config.arms import Arm
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.execution.command import Command


def _get_sizes(robot: Robot, arm: Arm) -> tuple[int, int, int]:
    """Return how many numbers the arm's target, stiffness and width have."""
    has_stiffness = arm.action == "compliance" and arm.controller.resolved_stiffness_topic
    return len(robot.get_joint_names(arm)) or 7, 9 if has_stiffness else 0, 1 if arm.gripper else 0


def join_commands(robot: Robot, commands: Mapping[str, Command]) -> Floats:
    """Return the action for `commands`, which has every arm, and a width for every gripper."""
    parts = []
    for name, arm in robot.arms.items():
        target, width, stiffness, _ = commands[name]
        sizes = _get_sizes(robot, arm)
        values = (target, stiffness, width)
        parts += [np.asarray(v).ravel() for v, size in zip(values, sizes, strict=True) if size]
    return np.concatenate(parts)


def split_action(robot: Robot, action: ArrayLike) -> dict[str, Command]:
    """Return each arm's target and width in an expert's `action`."""
    sizes = [size for arm in robot.arms.values() for size in _get_sizes(robot, arm)]
    numbers = np.asarray(action, np.float64)
    if numbers.shape != (sum(sizes),) or not np.isfinite(numbers).all():
        raise ChronosError(
            f"The expert has returned {np.array2string(numbers, threshold=20)}. Return "
            f"{sum(sizes)} finite numbers: each arm's target, and then its gripper's width."
        )
    parts = np.split(numbers, np.cumsum(sizes))
    return {
        name: Command(target, float(width[0]) if len(width) else None)
        for name, target, width in zip(robot.arms, parts[::3], parts[2::3], strict=False)
    }
