"""Name a robot's columns, and convert them to and from an external policy's order and units."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.config.base import suggest_choice
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.geometry.poses import load_rotation_class
from chronos_policy_ros.runtime.adapters.policy_config import UnitScaling

POSITION = ("x", "y", "z")
_QUATERNION = ("qx", "qy", "qz", "qw")
_POSE = POSITION + _QUATERNION
_ROTVEC = ("rx", "ry", "rz")
_EULER = ("roll", "pitch", "yaw")


def get_action_names(robot: Robot) -> list[str]:
    """Return the name of each action column."""
    stream_columns = get_stream_columns(robot)
    names = []
    for name, arm in robot.arms.items():
        prefix = _get_arm_prefix(robot, name)
        names += stream_columns[arm.state]
        if arm.action == "compliance":
            names += [f"{prefix}virtual_{column}" for column in _POSE] + [f"{prefix}stiffness"]
        if arm.gripper:
            names.append(f"{prefix}gripper")
    return names


def get_stream_columns(robot: Robot) -> dict[str, list[str]]:
    """Return each numeric stream's column names. An arm's state shares its action's names."""
    names = {}
    for name, arm in robot.arms.items():
        prefix = _get_arm_prefix(robot, name)
        names[arm.state] = [prefix + column for column in robot.get_joint_names(arm) or _POSE]
        if arm.gripper:
            names[arm.gripper.state] = [f"{prefix}gripper"]
    for name, stream in robot.observed_streams.items():
        if name not in names and not stream.is_camera:
            used_names = {column for columns in names.values() for column in columns}
            names[name] = [f"{name}_{index}" for index in range(stream.value_shape[0])]
            if stream.joint_names and used_names.isdisjoint(stream.joint_names):
                names[name] = list(stream.joint_names)
    return names


def get_state_streams(robot: Robot) -> list[str]:
    """Return the streams of the state vector: each arm's, then its gripper's if observed."""
    streams = []
    for arm in robot.arms.values():
        streams.append(arm.state)
        if arm.gripper and arm.gripper.state in robot.observed_streams:
            streams.append(arm.gripper.state)
    return streams


def with_rotations(names: Sequence[str]) -> list[str]:
    """Return `names`, followed by rotation vector and Euler angle names for each quaternion."""
    suffixes = _ROTVEC + _EULER
    return [*names, *(prefix + suffix for prefix in _find_prefixes(names) for suffix in suffixes)]


class ColumnMapping:
    """Converts rows between the columns `robot_names` and the columns `policy_names`."""

    def __init__(
        self,
        robot_names: Sequence[str],
        policy_names: Sequence[str],
        units: Mapping[str, UnitScaling],
    ) -> None:
        self.robot_names, self.policy_names = list(robot_names), list(policy_names)
        extended_names = with_rotations(robot_names)
        for name in policy_names:
            if name not in extended_names:
                raise ChronosError(
                    f"the robot has no column '{name:.80}'. {suggest_choice(name, extended_names)}"
                )
        self._width = len(extended_names)
        self._indices = np.array([extended_names.index(name) for name in policy_names])
        scalings = [units.get(name, UnitScaling()) for name in policy_names]
        self._scale, self._offset = np.array([(unit.scale, unit.offset) for unit in scalings]).T

        def get_slice(prefix: str, suffixes: Sequence[str]) -> slice:
            first = extended_names.index(prefix + suffixes[0])
            return slice(first, first + len(suffixes))

        self._rotations = [
            (get_slice(prefix, _QUATERNION), angle_names, get_slice(prefix, angle_names))
            for prefix in _find_prefixes(robot_names)
            for angle_names in (_ROTVEC, _EULER)
            if any(prefix + suffix in policy_names for suffix in angle_names)
        ]

    def check_complete(self) -> None:
        """Raise unless the policy's columns determine each robot column exactly once."""
        counts = Counter(self._indices.tolist())
        for quaternion_slice, angle_names, angle_slice in self._rotations:
            if any(counts[index] != 1 for index in range(angle_slice.start, angle_slice.stop)):
                raise ChronosError(
                    f"a rotation needs each of {', '.join(angle_names)} once. List them."
                )
            counts.update(range(quaternion_slice.start, quaternion_slice.stop))
        for index, name in enumerate(self.robot_names):
            if counts[index] != 1:
                raise ChronosError(
                    f"'{name}' is listed {counts[index]} times. List each of "
                    f"{', '.join(self.robot_names)} once."
                )

    def to_policy(self, rows: Floats) -> Floats:
        extended = np.empty((len(rows), self._width))
        extended[:, : len(self.robot_names)] = rows
        for quaternion_slice, angle_names, angle_slice in self._rotations:
            rotation = load_rotation_class().from_quat(extended[:, quaternion_slice])
            extended[:, angle_slice] = (
                rotation.as_rotvec() if angle_names == _ROTVEC else rotation.as_euler("xyz")
            )
        scaled: Floats = extended[:, self._indices] * self._scale + self._offset
        return scaled

    def to_robot(self, rows: Floats) -> Floats:
        """Convert the policy's rows to the robot's. Requires that `check_complete` has passed."""
        extended = self._to_extended_rows(rows)
        for quaternion_slice, angle_names, angle_slice in self._rotations:
            extended[:, quaternion_slice] = _to_quaternions(extended[:, angle_slice], angle_names)
        return extended[:, : len(self.robot_names)]

    def to_robot_range(self, bounds: Sequence[Sequence[float]]) -> Floats:
        """Convert the policy's [2, columns] bounds to the robot's. Unlisted columns are NaN."""
        return np.sort(self._to_extended_rows(np.array(bounds))[:, : len(self.robot_names)], axis=0)

    def _to_extended_rows(self, rows: Floats) -> Floats:
        extended = np.full((len(rows), self._width), np.nan)
        extended[:, self._indices] = (rows - self._offset) / self._scale
        return extended


def _to_quaternions(angles: Floats, angle_names: Sequence[str]) -> Floats:
    if angle_names == _ROTVEC:
        rotation = load_rotation_class().from_rotvec(angles)
    else:
        rotation = load_rotation_class().from_euler("xyz", angles)
    quat_xyzw: Floats = rotation.as_quat()
    return quat_xyzw


def _get_arm_prefix(robot: Robot, arm: str) -> str:
    return f"{arm}." if len(robot.arms) > 1 else ""


def _find_prefixes(names: Sequence[str]) -> list[str]:
    """Return the name prefix of each quaternion."""
    return [name.removesuffix("qw") for name in names if name.endswith("qw")]
