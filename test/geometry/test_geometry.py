"""Properties of poses and action spaces."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from chronos_policy_ros.geometry.actions import ActionSpace, ArmActions
from chronos_policy_ros.geometry.poses import (
    compute_rotation_vector,
    multiply_quaternions,
    rotate_quaternion,
    to_rotation_matrix,
)

seeds = st.integers(0, 2**32)


def sample_poses(rng, count):
    return np.hstack([rng.normal(size=(count, 3)), Rotation.random(count, rng).as_quat()])


@given(seeds, st.booleans())
def test_action_encoding_round_trips(seed, relative):
    rng = np.random.default_rng(seed)
    space = ActionSpace(
        [ArmActions("compliance", "a", relative, gripper=True), ArmActions("joints", "b", joints=2)]
    )
    actions = np.hstack([sample_poses(rng, 5), sample_poses(rng, 5), rng.random((5, 4))])
    anchors = {"a": sample_poses(rng, 1)[0]} if relative else {}
    encoded = space.encode(actions, anchors)
    assert encoded.shape == (5, 19 + 1 + 2)
    assert space.encode(space.decode(encoded, anchors), anchors) == pytest.approx(encoded)
    flipped = actions * np.repeat([1, -1, 1, -1, 1], [3, 4, 3, 4, 4])
    assert space.encode(flipped, anchors) == pytest.approx(encoded)


@given(seeds)
def test_single_rotations_agree_with_scipy(seed):
    start, end = Rotation.random(2, np.random.default_rng(seed))
    rotation_vector = compute_rotation_vector(start.as_quat(), -end.as_quat())
    assert rotation_vector == pytest.approx((end * start.inv()).as_rotvec())
    assert abs(
        rotate_quaternion(start.as_quat(), rotation_vector) @ end.as_quat()
    ) == pytest.approx(1)


@given(seeds)
def test_products_and_axes_agree_with_scipy(seed):
    left, right = Rotation.random(2, np.random.default_rng(seed))
    product = np.array(multiply_quaternions(left.as_quat(), right.as_quat()))
    assert to_rotation_matrix(product) == pytest.approx((left * right).as_matrix())
