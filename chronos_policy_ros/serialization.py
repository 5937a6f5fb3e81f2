"""Construction and CDR serialization of standard messages, without a ROS installation.

Nodes publish and receive serialized messages, so live data and bags share the same code.
"""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from chronos_policy_ros.array_types import Array, Floats
from chronos_policy_ros.timing.units import SECOND

TYPESTORE = get_typestore(Stores.ROS2_HUMBLE)
POSE = "geometry_msgs/msg/PoseStamped"
WRENCH = "geometry_msgs/msg/WrenchStamped"
TRANSFORMS = "tf2_msgs/msg/TFMessage"
FLOAT_ARRAY = "std_msgs/msg/Float64MultiArray"
TRAJECTORY = "trajectory_msgs/msg/JointTrajectory"
JOINT_STATE = "sensor_msgs/msg/JointState"
JOINT_GROUP_COMMAND = "interbotix_xs_msgs/msg/JointGroupCommand"
STIFFNESS = "chronos_msgs/msg/Stiffness"
WIDTH = "std_msgs/msg/Float64"
FFMPEG_PACKET = "ffmpeg_image_transport_msgs/msg/FFMPEGPacket"
COMPRESSED_VIDEO = "foxglove_msgs/msg/CompressedVideo"
VIDEO_TYPES = (FFMPEG_PACKET, COMPRESSED_VIDEO)
OPTIONAL_DEFINITIONS = {
    TRANSFORMS: "geometry_msgs/TransformStamped[] transforms\n",
    FFMPEG_PACKET: (
        "std_msgs/Header header\nint32 width\nint32 height\nstring encoding\nuint64 pts\n"
        "uint8 flags\nbool is_bigendian\nuint8[] data\n"
    ),
    COMPRESSED_VIDEO: (
        "builtin_interfaces/Time timestamp\nstring frame_id\nuint8[] data\nstring format\n"
    ),
}
"""The fields of the supported types whose packages a ROS installation may lack."""
for _type in VIDEO_TYPES:
    TYPESTORE.register(get_types_from_msg(OPTIONAL_DEFINITIONS[_type], _type))
_EMPTY = np.zeros(0)


def serialize(message: Any) -> bytes:
    return bytes(TYPESTORE.serialize_cdr(message, message.__msgtype__))


def deserialize(data: bytes | memoryview, message_type: str) -> Any:
    return TYPESTORE.deserialize_cdr(data, message_type)


def get_header(message: Any) -> Any:
    """Return a message's `stamp` and `frame_id`, or None if it has no header."""
    header = getattr(message, "header", None)
    if header is None and getattr(message, "__msgtype__", "") == COMPRESSED_VIDEO:
        return SimpleNamespace(stamp=message.timestamp, frame_id=message.frame_id)
    return header


def get_stamp_ns(message: Any) -> int:
    stamp = get_header(message).stamp
    return int(stamp.sec) * SECOND + int(stamp.nanosec)


def _make(package: str, name: str, *fields: Any) -> Any:
    return TYPESTORE.types[f"{package}/msg/{name}"](*fields)


def _make_header(time_ns: int, frame: str) -> Any:
    stamp = _make("builtin_interfaces", "Time", *divmod(time_ns, SECOND))
    return _make("std_msgs", "Header", stamp, frame)


def make_pose_message(time_ns: int, frame: str, pose: Floats) -> Any:
    values = pose.tolist()
    point = _make("geometry_msgs", "Point", *values[:3])
    body = _make("geometry_msgs", "Pose", point, _make("geometry_msgs", "Quaternion", *values[3:]))
    return _make("geometry_msgs", "PoseStamped", _make_header(time_ns, frame), body)


def make_path_message(time_ns: int, frame: str, times_ns: Sequence[int], poses: Floats) -> Any:
    stamped_poses = [
        make_pose_message(t, frame, pose) for t, pose in zip(times_ns, poses, strict=True)
    ]
    return _make("nav_msgs", "Path", _make_header(time_ns, frame), stamped_poses)


def make_wrench_message(time_ns: int, frame: str, wrench: Floats) -> Any:
    force, torque = (_make("geometry_msgs", "Vector3", *v) for v in wrench.reshape(2, 3).tolist())
    body = _make("geometry_msgs", "Wrench", force, torque)
    return _make("geometry_msgs", "WrenchStamped", _make_header(time_ns, frame), body)


def make_transforms_message(time_ns: int, poses: Mapping[tuple[str, str], Floats]) -> Any:
    """Build a TFMessage from each child's pose [7] in its parent, keyed by (parent, child)."""
    transforms = []
    for (parent, child), pose in poses.items():
        values = pose.tolist()
        translation = _make("geometry_msgs", "Vector3", *values[:3])
        rotation = _make("geometry_msgs", "Quaternion", *values[3:])
        body = _make("geometry_msgs", "Transform", translation, rotation)
        header = _make_header(time_ns, parent)
        transforms.append(_make("geometry_msgs", "TransformStamped", header, child, body))
    return _make("tf2_msgs", "TFMessage", transforms)


def make_joint_state_message(time_ns: int, names: Sequence[str], positions: Floats) -> Any:
    header = _make_header(time_ns, "")
    return _make("sensor_msgs", "JointState", header, list(names), positions, _EMPTY, _EMPTY)


def make_trajectory_message(
    names: Sequence[str], after_ns: Sequence[int], positions: Floats
) -> Any:
    """Build a JointTrajectory of `positions` [N, joints]. Its zero stamp means start on arrival."""
    points = []
    for time_ns, row in zip(after_ns, positions, strict=True):
        duration = _make("builtin_interfaces", "Duration", *divmod(time_ns, SECOND))
        fields = (np.ascontiguousarray(row), _EMPTY, _EMPTY, _EMPTY, duration)
        points.append(_make("trajectory_msgs", "JointTrajectoryPoint", *fields))
    return _make("trajectory_msgs", "JointTrajectory", _make_header(0, ""), list(names), points)


def make_float_array_message(numbers: Floats) -> Any:
    layout = _make("std_msgs", "MultiArrayLayout", [], 0)
    return _make("std_msgs", "Float64MultiArray", layout, np.ascontiguousarray(numbers))


def make_width_message(width: float) -> Any:
    return _make("std_msgs", "Float64", width)


def make_image_message(time_ns: int, frame: str, pixels: Array, encoding: str = "rgb8") -> Any:
    height, width, channels = pixels.shape
    fields = (height, width, encoding, 0, width * channels, pixels.reshape(-1))
    return _make("sensor_msgs", "Image", _make_header(time_ns, frame), *fields)


def make_jpeg_message(time_ns: int, frame: str, data: Array) -> Any:
    header = _make_header(time_ns, frame)
    return _make("sensor_msgs", "CompressedImage", header, "bgr8; jpeg compressed bgr8", data)


def make_diagnostics_message(
    time_ns: int, name: str, level: int, text: str, rows: Sequence[tuple[str, str]]
) -> Any:
    values = [_make("diagnostic_msgs", "KeyValue", *row) for row in rows]
    status = _make("diagnostic_msgs", "DiagnosticStatus", level, name, text, "", values)
    return _make("diagnostic_msgs", "DiagnosticArray", _make_header(time_ns, ""), [status])


def make_string_message(text: str) -> Any:
    return _make("std_msgs", "String", text)
