"""Poses as xyz and an xyzw quaternion (7-D), or as xyz and two rotation matrix rows (9-D)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.geometry.vectors import Vector


def load_rotation_class() -> Any:
    """Return SciPy's Rotation class. Its import costs 0.25 s, and most nodes never need it."""
    from scipy.spatial.transform import Rotation

    return Rotation


def to_rotation_matrices(quat_xyzw: Floats) -> Floats:
    matrices: Floats = load_rotation_class().from_quat(quat_xyzw.reshape(-1, 4)).as_matrix()
    return matrices.reshape(*quat_xyzw.shape[:-1], 3, 3)


def encode_poses(poses: Floats, anchor: Floats | None = None) -> Floats:
    """Encode [..., N, 7] as [..., N, 9], in the frame of `anchor` [..., 7] if given."""
    position = poses[..., :3]
    rotation = to_rotation_matrices(poses[..., 3:])
    if anchor is not None:
        axes = to_rotation_matrices(anchor[..., 3:])
        position = (position - anchor[..., None, :3]) @ axes
        rotation = axes.swapaxes(-1, -2)[..., None, :, :] @ rotation
    return np.concatenate([position, rotation[..., 0, :], rotation[..., 1, :]], axis=-1)


def decode_poses(encoded: Floats, anchor: Floats | None = None) -> Floats:
    """Decode [N, 9] to [N, 7]. A degenerate rotation gives all NaN, which the executor rejects."""
    position, first, second = encoded[:, :3], encoded[:, 3:6], encoded[:, 6:]
    with np.errstate(all="ignore"):
        first = first / np.linalg.norm(first, axis=1, keepdims=True)
        second = second - first * (first * second).sum(axis=1, keepdims=True)
        norm = np.linalg.norm(second, axis=1, keepdims=True)
        second = second / norm
    if not (norm > 1e-6).all() or not np.isfinite(second).all():
        return np.full((len(encoded), 7), np.nan)
    rotation = np.stack([first, second, np.cross(first, second)], axis=1)
    if anchor is not None:
        axes = to_rotation_matrices(anchor[3:])
        position = anchor[:3] + position @ axes.T
        rotation = axes @ rotation
    return np.concatenate([position, load_rotation_class().from_matrix(rotation).as_quat()], axis=1)


def align_quaternion_signs(quat_xyzw: Floats) -> Floats:
    """Flip the signs of quaternions [N, 4] so that interpolation follows the shortest arc."""
    flips = np.where((quat_xyzw[1:] * quat_xyzw[:-1]).sum(axis=1) < 0, -1.0, 1.0)
    signed: Floats = quat_xyzw * np.concatenate([[1.0], np.cumprod(flips)])[:, None]
    return signed


# The functions below run on every tick and cannot be batched. SciPy's take many times longer
# for one rotation (docs/architecture.md).


def subtract_quaternions(end_xyzw: Vector, start_xyzw: Vector) -> Vector:
    """Return the shortest rotation vector, in world axes, from `start_xyzw` to `end_xyzw`."""
    x, y, z, w = start_xyzw
    x, y, z, w = multiply_quaternions(end_xyzw, (-x, -y, -z, w))
    sine = math.hypot(x, y, z)
    scale = math.copysign(2 * math.atan2(sine, abs(w)) / sine, w) if sine else 0.0
    return [x * scale, y * scale, z * scale]


def add_rotation(quat_xyzw: Vector, rotation_vector: Vector, factor: float) -> Vector:
    """Return `quat_xyzw` rotated by `factor` times `rotation_vector`, in world axes and rad."""
    x, y, z = rotation_vector
    norm = math.hypot(x, y, z)
    half_angle = factor * norm / 2
    scale = math.sin(half_angle) / norm if norm else 0.0
    rotation = x * scale, y * scale, z * scale, math.cos(half_angle)
    x, y, z, w = multiply_quaternions(rotation, quat_xyzw)
    length = math.hypot(x, y, z, w)
    return [x / length, y / length, z / length, w / length]


def compute_rotation_vector(start_xyzw: Floats, end_xyzw: Floats) -> Floats:
    """`subtract_quaternions` for arrays."""
    return np.array(subtract_quaternions(end_xyzw.tolist(), start_xyzw.tolist()))


def rotate_quaternion(quat_xyzw: Floats, rotation_vector: Floats) -> Floats:
    """`add_rotation` for arrays."""
    return np.array(add_rotation(quat_xyzw.tolist(), rotation_vector.tolist(), 1))


def to_rotation_matrix(quat_xyzw: Floats) -> Floats:
    """Return the rotation matrix of one unit quaternion."""
    x, y, z, w = quat_xyzw.tolist()
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    axes: Floats = np.eye(3) + 2 * (w * cross + cross @ cross)
    return axes


def multiply_quaternions(
    left: Sequence[float], right: Sequence[float]
) -> tuple[float, float, float, float]:
    """Return the xyzw quaternion of the rotation `right` followed by `left`."""
    ax, ay, az, aw = left
    bx, by, bz, bw = right
    return (
        aw * bx + ax * bw + ay * bz - az * by,
        aw * by - ax * bz + ay * bw + az * bx,
        aw * bz + ax * by - ay * bx + az * bw,
        aw * bw - ax * bx - ay * by - az * bz,
    )
