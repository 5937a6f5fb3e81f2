"""The message types that can carry commands, each with a parser."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from chronos_policy_ros import serialization
from chronos_policy_ros.array_types import Floats, Ints
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.sensors.decoding import decode_pose, to_pose_array
from chronos_policy_ros.timing.units import SECOND

# A trajectory that would begin later or end earlier than this is stamped on another clock.
_LATEST_START_NS = 60 * SECOND
_EARLIEST_END_NS = -SECOND


class SetpointCommand(NamedTuple):
    """Values that take effect on arrival."""

    values: Floats
    names: Sequence[str] = ()
    is_pose: bool = False


class TrajectoryCommand(NamedTuple):
    """Points with absolute times. A trajectory without points stops the arm."""

    times_ns: Ints
    positions: Floats
    velocities: Floats
    """NaN where a point gives none."""
    names: Sequence[str]


RecordedCommand = SetpointCommand | TrajectoryCommand


def _to_floats(values: Any) -> Floats:
    return np.atleast_1d(np.asarray(values, dtype=np.float64))


def _parse_stamped_pose(message: Any, _: int) -> RecordedCommand:
    return SetpointCommand(decode_pose(message), is_pose=True)


def _parse_pose(message: Any, _: int) -> RecordedCommand:
    return SetpointCommand(to_pose_array(message.position, message.orientation), is_pose=True)


def _parse_transform(message: Any, _: int) -> RecordedCommand:
    transform = message.transform
    return SetpointCommand(to_pose_array(transform.translation, transform.rotation), is_pose=True)


def _parse_data(message: Any, _: int) -> RecordedCommand:
    return SetpointCommand(_to_floats(message.data))


def _parse_joint_state(message: Any, _: int) -> RecordedCommand:
    return SetpointCommand(_to_floats(message.position), message.name)


def _parse_trajectory_point(message: Any, _: int) -> RecordedCommand:
    return SetpointCommand(_to_floats(message.positions))


def _parse_controller_state(message: Any, _: int) -> RecordedCommand:
    """Return a trajectory controller's reference, which is named `desired` before Iron."""
    points = [getattr(message, name) for name in ("reference", "desired") if hasattr(message, name)]
    positions = max((point.positions for point in points), key=len)
    return SetpointCommand(_to_floats(positions), message.joint_names)


def _parse_gripper_command(message: Any, _: int) -> RecordedCommand:
    return SetpointCommand(_to_floats(message.position))


def _parse_interbotix(message: Any, _: int) -> RecordedCommand:
    return SetpointCommand(_to_floats(message.cmd))


def _parse_trajectory(message: Any, arrival_ns: int) -> RecordedCommand:
    """Parse a trajectory, which starts at its stamp, or on arrival if the stamp is zero."""
    shape = len(message.points), len(message.joint_names)
    positions, velocities = np.zeros(shape), np.full(shape, np.nan)
    offsets_ns = np.zeros(len(message.points), dtype=np.int64)
    for row, point in enumerate(message.points):
        if len(point.positions) != shape[1]:
            raise ChronosError(
                "a trajectory's point does not give each joint's position. If the arm is "
                "commanded by velocity, set `labels: measured`."
            )
        positions[row] = point.positions
        if len(point.velocities) == shape[1]:
            velocities[row] = point.velocities
        offsets_ns[row] = point.time_from_start.sec * SECOND + point.time_from_start.nanosec
    if (np.diff(offsets_ns) <= 0).any():
        raise ChronosError("a trajectory's times do not increase. Fix its publisher.")
    delay_ns = serialization.get_stamp_ns(message) - arrival_ns
    is_same_clock = _EARLIEST_END_NS - offsets_ns.max(initial=0) < delay_ns < _LATEST_START_NS
    if serialization.get_stamp_ns(message) == 0 or not is_same_clock:
        delay_ns = 0
    times_ns = arrival_ns + delay_ns + offsets_ns
    return TrajectoryCommand(times_ns, positions, velocities, message.joint_names)


COMMAND_TYPES: dict[str, Callable[[Any, int], RecordedCommand]] = {
    serialization.POSE: _parse_stamped_pose,
    "geometry_msgs/msg/Pose": _parse_pose,
    "geometry_msgs/msg/TransformStamped": _parse_transform,
    serialization.FLOAT_ARRAY: _parse_data,
    "std_msgs/msg/Float32MultiArray": _parse_data,
    serialization.WIDTH: _parse_data,
    "std_msgs/msg/Float32": _parse_data,
    "std_msgs/msg/Int32": _parse_data,
    "std_msgs/msg/UInt8": _parse_data,
    "std_msgs/msg/Bool": _parse_data,
    serialization.JOINT_STATE: _parse_joint_state,
    serialization.TRAJECTORY: _parse_trajectory,
    "trajectory_msgs/msg/JointTrajectoryPoint": _parse_trajectory_point,
    "control_msgs/msg/JointTrajectoryControllerState": _parse_controller_state,
    "control_msgs/msg/GripperCommand": _parse_gripper_command,
    serialization.JOINT_GROUP_COMMAND: _parse_interbotix,
    "interbotix_xs_msgs/msg/JointSingleCommand": _parse_interbotix,
}
"""Parsers by message type. Their arguments are a message and its arrival time in ns."""

POSE_TYPES = (serialization.POSE, "geometry_msgs/msg/Pose", "geometry_msgs/msg/TransformStamped")
VELOCITY_TYPES = (
    "geometry_msgs/msg/TwistStamped",
    "geometry_msgs/msg/Twist",
    "control_msgs/msg/JointJog",
)
"""These do not determine a target position, since a servo scales, filters and limits them."""
