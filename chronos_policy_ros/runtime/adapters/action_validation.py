"""Detect from a policy's actions that its column names, order or units do not match the robot."""

import math
from collections.abc import Mapping

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.errors import PolicyFailedError
from chronos_policy_ros.geometry.poses import compute_rotation_vector
from chronos_policy_ros.runtime.adapters.feature_names import get_action_names
from chronos_policy_ros.timing.history import SampleWindow

_REMEDY = "Check the order of `actions` and their `units`. They must be absolute targets."
_MAX_POSITION_M = 10.0
_JOINT_MARGIN_RAD = 4 * math.pi
# The first action may be this many times the arm's distance limit from the measured state.
_START_DISTANCE_FACTOR = 2
# Predicted quaternions have norms in this range; other columns rarely do.
_QUATERNION_NORM_RANGE = (0.5, 1.5)


class PlausibilityChecker:
    """Coarse checks that raise PolicyFailedError. Enforcing limits is the executor's job."""

    def __init__(self, robot: Robot) -> None:
        self._robot = robot
        self._space = robot.action_space
        self._names = get_action_names(robot)
        bounds = np.full((2, self._space.width), [[-np.inf], [np.inf]])
        for arm, (layout, view) in zip(robot.arms.values(), self._space.split(bounds), strict=True):
            for index, joint in enumerate(robot.get_joint_names(arm)):
                low, high = (arm.limits.joint_range_rad or {})[joint]
                view[:, index] = low - _JOINT_MARGIN_RAD, high + _JOINT_MARGIN_RAD
            if layout.pose_count:
                view[:, :3] = [[-_MAX_POSITION_M], [_MAX_POSITION_M]]
            if arm.gripper:
                low, high = arm.gripper.width_m
                view[:, -1] = low - (high - low), high + (high - low)
        self._low, self._high = bounds

    def check_magnitudes(self, rows: Floats, description: str) -> None:
        """Raise if a value of [N, action width] `rows`, in robot units, is absurd. NaN passes."""
        outside = (rows < self._low) | (rows > self._high)
        if outside.any():
            row, column = np.argwhere(outside)[0]
            raise PolicyFailedError(
                f"{description} '{self._names[column]}' reaches {rows[row, column]:.3g} in "
                f"the robot's units, far outside the arm's range. {_REMEDY}"
            )

    def validate_actions(self, actions: Floats, windows: Mapping[str, SampleWindow]) -> Floats:
        """Normalize quaternions in place. Raise unless `actions` start near each observed arm."""
        self.check_magnitudes(actions, "action column")
        for name, (layout, view) in zip(self._robot.arms, self._space.split(actions), strict=True):
            for columns in layout.quaternion_slices:
                view[:, columns] = _normalize_quaternions(view[:, columns])
            if layout.state in windows:
                self._check_start(name, view[0], windows[layout.state].values[-1])
        return actions

    def _check_start(self, name: str, first_action: Floats, state: Floats) -> None:
        arm = self._robot.arms[name]
        joints = self._robot.get_joint_names(arm)
        limit_rad = arm.limits.get_angular_limit("distance_rad", joints)
        if joints:
            errors_rad = np.abs(first_action[: len(state)] - state)
            index = int(np.argmax(errors_rad / limit_rad))
            joint_limit_rad = np.broadcast_to(limit_rad, len(joints))[index]
            checks = [(errors_rad[index], joint_limit_rad, "rad", f"'{name}' at {joints[index]}")]
        else:
            distance_m = math.dist(first_action[:3], state[:3])
            distance_rad = math.hypot(*compute_rotation_vector(state[3:], first_action[3:7]))
            checks = [
                (distance_m, arm.limits.distance_m, "m", f"'{name}'"),
                (distance_rad, limit_rad, "rad", f"'{name}'"),
            ]
        for distance, limit, unit, subject in checks:
            if distance > _START_DISTANCE_FACTOR * limit:
                raise PolicyFailedError(
                    f"the first action is {distance:.2f} {unit} from the state of {subject}, over "
                    f"{_START_DISTANCE_FACTOR} times `limits.distance_{unit}`. Start from a "
                    f"demonstrated pose. {_REMEDY}"
                )


def _normalize_quaternions(quat_xyzw: Floats) -> Floats:
    norms = np.linalg.norm(quat_xyzw, axis=1, keepdims=True)
    min_norm, max_norm = _QUATERNION_NORM_RANGE
    if norms.min() < min_norm or norms.max() > max_norm:
        raise PolicyFailedError(f"the actions' qx, qy, qz, qw are far from unit length. {_REMEDY}")
    normalized: Floats = quat_xyzw / norms
    return normalized
