"""Interpolation, the limiters and the force compensation."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from chronos_policy_ros.execution.trajectory.compliance import (
    ForceCompensator,
    make_stiffness_matrix,
)
from chronos_policy_ros.execution.trajectory.limiter import Bounds, JointLimiter, Limiter
from fixtures.executor.arm import HOME, ExecutorFixture, make_robot, translate

seeds = st.integers(0, 2**32)


@given(seeds)
@settings(max_examples=8)
def test_rotation_takes_the_short_way_through_180_degrees(seed):
    rng = np.random.default_rng(seed)

    def get_pose(t):
        rotation = Rotation.from_euler("z", 174 + 16 * t, degrees=True)
        return np.array([*HOME[:3], *rng.choice([-1, 1]) * rotation.as_quat()])

    rig = ExecutorFixture(make_robot(), get_pose(0)).start()
    rig.play(get_pose, 0.75, every_ticks=30)
    angles = np.degrees(Rotation.from_quat(rig.targets[:, 3:]).as_rotvec()[:, 2]) % 360
    assert np.diff(angles).min() > 0
    assert angles[30:] == pytest.approx(174 + 0.16 * np.arange(31, 76), abs=0.01)


def test_chunk_discontinuity_decays_within_100_ms():
    limits = {"speed_m_per_s": 2, "acceleration_m_per_s2": 100, "following_m": 0.05}
    rig = ExecutorFixture(make_robot(limits=limits)).start()
    rig.play(lambda t: translate(HOME, 0.1 * t), 0.2)
    rig.play(lambda t: translate(HOME, 0.04 + 0.1 * t), 0.1)
    assert rig.targets[[19, 24, 29], 0] - HOME[0] == pytest.approx([0.02, 0.035, 0.05])
    assert rig.executor.get_status(rig.now_ns).seam == pytest.approx(20)


@given(seeds, st.sampled_from([Limiter, JointLimiter]))
def test_no_reference_exceeds_a_limit(seed, cls):
    rng, bounds = (
        np.random.default_rng(seed),
        Bounds(0.5, 3, 0.1, -0.2 * np.ones(3), 0.2 * np.ones(3)),
    )
    limiter, reference, measured = cls(bounds, [0.0] * 3), np.zeros(3), np.zeros(3)
    for _ in range(300):
        reference = rng.normal(0, 0.5, 3) if rng.random() < 0.03 else reference
        step_s = rng.uniform(0.002, 0.015)
        position, velocity = np.array([limiter.position, limiter.velocity])
        limiter.track(reference.tolist(), measured.tolist(), step_s)
        assert limiter.compute_norm(limiter.position - position) <= bounds.speed * step_s + 1e-9
        assert (
            limiter.compute_norm((limiter.position - position) / step_s - velocity)
            <= bounds.acceleration * step_s + 1e-6
        )
        assert np.abs(limiter.position).max() <= 0.2
        assert limiter.compute_norm(limiter.position - measured) <= bounds.distance + 1e-3
        measured = measured + 0.02 * (limiter.position - measured)


def test_feasible_reference_passes_unchanged():
    limiter = Limiter(Bounds(0.5, 3, 0.1), [0.0] * 3)
    for tick in range(400):
        reference = 0.05 * (1 - np.cos(tick * 0.005 * np.array([3, 4, 5])))
        limiter.track(reference.tolist(), limiter.position, 0.005)
        assert limiter.position == pytest.approx(reference, abs=1e-9)


@given(seeds)
def test_intended_force_is_kept_on_another_stiffness(seed):
    rng = np.random.default_rng(seed)
    virtual, actual = rng.normal(0, 0.02, 3), np.diag(rng.uniform(300, 900, 3))
    intended, compensator = (
        make_stiffness_matrix(virtual, rng.uniform(100, 2000), 1000),
        ForceCompensator(np.zeros(3)),
    )
    for _ in range(300):
        target = compensator.compute_target(
            np.zeros(3), virtual, np.zeros(3), intended, actual, 0.1
        )
    assert actual @ target == pytest.approx(intended @ virtual, abs=1e-3)
