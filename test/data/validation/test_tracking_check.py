"""A healthy arm passes the tracking check, and each command mismatch is diagnosed."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter1d
from scipy.signal import lfilter
from scipy.spatial.transform import Rotation

from chronos_policy_ros.data.validation.tracking_check import (
    check_joint_tracking,
    check_pose_tracking,
)
from chronos_policy_ros.timing.lag_estimation import Signal
from chronos_policy_ros.timing.units import MS

NAMES = list("abcdef")
TIMES_NS = 1_750_000_000 * 10**9 + np.arange(400) * 20 * MS
SEEDS = range(3)


def make_random_path(rng, columns, size):
    path = gaussian_filter1d(rng.normal(size=(len(TIMES_NS), columns)), 30, axis=0)
    return size * (path - path.mean(axis=0)) / path.std(axis=0)


def simulate_tracking(rng, targets, noise):
    """Return a compliant arm's states: delayed, smoothed and noisy, with two spikes."""
    delay, decay = rng.integers(1, 8), rng.uniform(0.3, 0.85)
    delayed = np.concatenate([targets[:1].repeat(delay, axis=0), targets[:-delay]])
    states = targets[0] + lfilter([1 - decay], [1, -decay], delayed - targets[0], axis=0)
    states += rng.normal(0, noise, states.shape)
    states[rng.integers(len(states), size=2), 0] = -12.47
    return states


def make_joint_signals(seed):
    rng = np.random.default_rng(seed)
    targets = make_random_path(rng, 6, rng.uniform(0.1, 0.4, 6)) + rng.uniform(-2, 2, 6)
    targets[:, 5] = targets[0, 5]
    return rng, targets, simulate_tracking(rng, targets, 0.001)


def make_pose_signals(seed):
    rng = np.random.default_rng(seed)
    path = make_random_path(rng, 6, np.array([0.08] * 3 + [0.2] * 3)) + (0.45, 0.1, 0.3, 0, 0, 0)
    measured = simulate_tracking(rng, path, 0.0003)
    tool_rotation = Rotation.from_euler("xyz", (2.8, 0.2, 0.9))
    return [
        np.hstack([p[:, :3], (Rotation.from_rotvec(p[:, 3:]) * tool_rotation).as_quat()])
        for p in (path, measured)
    ]


def make_pairs(commands, states, sent=slice(None)):
    return [(Signal(TIMES_NS[sent], commands[sent]), Signal(TIMES_NS + MS, states))]


@pytest.mark.parametrize("seed", range(20))
def test_arm_that_lags_sags_and_presses_follows(seed):
    rng, targets, states = make_joint_signals(seed)
    states += rng.uniform(-0.15, 0.15, 6)
    states[:, 1] = np.maximum(states[:, 1], np.quantile(states[:, 1], 0.3))
    states[7] = np.nan
    assert check_joint_tracking(make_pairs(targets, states), NAMES).follows


def test_slow_arm_with_a_joint_at_its_limit_follows():
    reach = np.sin(np.linspace(0, np.pi, len(TIMES_NS) - 120)) ** 0.5
    targets = np.pad(reach, 60)[:, None] * (0.9, 0.7, 0.1, 1.5, 0, 0)
    states = np.pad(targets, ((45, 0), (0, 0)))[:-45]
    states[:, 1] = np.minimum(states[:, 1], 0.16)
    result = check_joint_tracking(make_pairs(targets, states), NAMES)
    assert result.follows and result.lag_s == pytest.approx(0.9, abs=0.03)


def test_command_holds_through_a_pause():
    rng, targets, _ = make_joint_signals(0)
    sent = np.arange(len(targets)) % 100 < 50
    targets = targets[np.cumsum(sent) - 1]
    assert check_joint_tracking(
        make_pairs(targets, simulate_tracking(rng, targets, 0.001), sent), NAMES
    ).follows


def test_too_little_motion_gives_no_finding():
    _, targets, states = make_joint_signals(0)
    assert check_joint_tracking(make_pairs(targets, 0.001 * states), NAMES).follows is None
    assert check_joint_tracking(make_pairs(targets, states, slice(1)), NAMES).follows is None
    assert check_joint_tracking([], NAMES).follows is None
    assert check_pose_tracking([]).follows is None


JOINT_FAULTS = [
    ("order", lambda targets: targets[:, [2, 0, 1, 3, 5, 4]]),
    ("order", lambda targets: np.degrees(targets[:, [1, 0, 2, 3, 4, 5]])),
    ("unit", np.degrees),
    ("sign", lambda targets: targets * (1, 1, -1, 1, 1, 1)),
    ("frame", lambda targets: targets + (0, np.pi / 2, 0, 0, 0, 0)),
    ("wrapped", lambda targets: targets + 2 * np.pi * (targets < np.median(targets, axis=0))),
    ("delta", lambda targets: np.gradient(targets, axis=0)),
    ("velocity", lambda targets: np.gradient(targets, 0.02, axis=0)),
    ("delay", lambda targets: np.pad(targets, ((60, 0), (0, 0)), "edge")[:-60]),
    ("unexplained", lambda targets: make_joint_signals(99)[1]),
]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("cause", "corrupt"), JOINT_FAULTS)
def test_joint_command_mismatch_is_diagnosed(seed, cause, corrupt):
    _, targets, states = make_joint_signals(seed)
    result = check_joint_tracking(make_pairs(corrupt(targets), states), NAMES)
    assert (result.follows, result.cause) == (False, cause)


def test_diagnosed_order_restores_the_commands():
    _, targets, states = make_joint_signals(1)
    shuffled = targets[:, [2, 0, 1, 3, 5, 4]]
    result = check_joint_tracking(make_pairs(shuffled, states), NAMES)
    assert np.array_equal(shuffled[:, result.order], targets)
    assert "c, a, b, d, f, e" in result.message


@pytest.mark.parametrize("seed", range(10))
def test_tool_that_presses_on_a_table_follows(seed):
    targets, states = make_pose_signals(seed)
    states[:, 2] = np.maximum(states[:, 2], targets[:, 2].min() + 0.06)
    states[::3, 3:] *= -1
    assert check_pose_tracking(make_pairs(targets, states)).follows


def transform_poses(poses, base=(0, 0, 0), tool=(0, 0, 0)):
    base, tool = Rotation.from_rotvec(base), Rotation.from_rotvec(tool)
    orientations = base * Rotation.from_quat(poses[:, 3:]) * tool
    return np.hstack([base.apply(poses[:, :3]), orientations.as_quat()])


POSE_FAULTS = [
    ("unit", lambda poses: poses * (1000, 1000, 1000, 1, 1, 1, 1)),
    ("frame", lambda poses: poses + (0, 0, 0.2, 0, 0, 0, 0)),
    ("frame", lambda poses: transform_poses(poses, base=(0, 0, 1.2))),
    ("frame", lambda poses: transform_poses(poses, tool=(0, 0, 0.785))),
    ("sign", lambda poses: poses * (1, -1, 1, 1, 1, 1, 1)),
    ("order", lambda poses: poses[:, [0, 1, 2, 6, 3, 4, 5]]),
    ("delta", lambda poses: np.hstack([np.gradient(poses[:, :3], axis=0), poses[:, 3:]])),
]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("cause", "corrupt"), POSE_FAULTS)
def test_pose_command_mismatch_is_diagnosed(seed, cause, corrupt):
    targets, states = make_pose_signals(seed)
    result = check_pose_tracking(make_pairs(corrupt(targets), states))
    assert (result.follows, result.cause) == (False, cause)
