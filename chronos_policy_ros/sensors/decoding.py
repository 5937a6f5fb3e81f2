"""Extraction of values from messages that serve as both measurements and commands."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.errors import ChronosError

QUATERNION_TOLERANCE = 0.05


def decode_pose(message: Any) -> Floats:
    return to_pose_array(message.pose.position, message.pose.orientation)


def to_pose_array(point: Any, quat: Any) -> Floats:
    """Convert a point and a quaternion message to xyz and a unit xyzw. Raise if invalid."""
    norm = math.hypot(quat.x, quat.y, quat.z, quat.w)
    if not abs(norm - 1) <= QUATERNION_TOLERANCE:
        raise ChronosError(f"a quaternion has length {norm:.3g}, not 1. Fix its publisher.")
    quat_xyzw = (quat.x / norm, quat.y / norm, quat.z / norm, quat.w / norm)
    return to_finite_array((point.x, point.y, point.z, *quat_xyzw))


def to_finite_array(values: Sequence[float]) -> Floats:
    if not math.isfinite(sum(values)):
        raise ChronosError("a message holds NaN or infinity. Fix its publisher.")
    return np.array(values, dtype=np.float64)
