import numpy as np
import pytest

from chronos_policy_ros.data.episodes.command_gaps import fill_pauses, find_stalls
from chronos_policy_ros.data.rosbag.reader import find_single_bag
from chronos_policy_ros.data.validation.topic_statistics import inspect_bag
from chronos_policy_ros.timing.lag_estimation import Signal
from fixtures.episode_bags import (
    GRIPPER,
    TARGETS,
    ReviewedEpisode,
    get_joint_positions,
    get_tool_pose,
    make_array_commands,
    make_gripper_commands,
    make_gripper_states,
    make_joint_states,
    make_poses,
    make_times,
    simulate_first_order_lag,
    to_epoch_ns,
)


def insert_pause(path, begin_s, end_s):
    return lambda time_s: path(time_s - np.clip(time_s - begin_s, 0, end_s - begin_s))


def make_times_outside(begin_s, end_s, hz=50):
    return [time_s for time_s in make_times(hz) if not begin_s < time_s < end_s]


def make_signal(value_at, times_s):
    return Signal(
        np.array([to_epoch_ns(t) for t in times_s]), np.array([value_at(t) for t in times_s])
    )


@pytest.mark.parametrize("seed", range(20))
def test_pause_is_held_and_loss_is_reported_for_any_arm_dynamics(seed):
    rng = np.random.default_rng(seed)
    path, size = (get_tool_pose, 0.3) if seed % 2 else (get_joint_positions, 1.0)
    arm = rng.uniform(0.02, 0.2), size * rng.uniform(-0.03, 0.03), size * 0.001
    begin_s = round(rng.uniform(0.5, 2.5), 1)
    end_s = begin_s + round(rng.uniform(0.6, 2), 1)
    sent_s = make_times_outside(begin_s, end_s, rng.choice([20, 50, 100]))

    resting = insert_pause(path, begin_s, end_s)
    state = make_signal(simulate_first_order_lag(resting, *arm), make_times(100))
    targets, lost = fill_pauses(make_signal(resting, sent_s), state, poses=path is get_tool_pose)
    assert len(lost) == 0
    assert targets.interpolate(np.array([to_epoch_ns(end_s - 0.06)]))[0] == pytest.approx(
        path(begin_s)
    )

    state = make_signal(simulate_first_order_lag(path, *arm), make_times(100))
    _, lost = fill_pauses(make_signal(path, sent_s), state, poses=path is get_tool_pose)
    assert np.abs(lost - [[to_epoch_ns(begin_s), to_epoch_ns(end_s)]]).max() <= 50e6


def test_grasp_during_a_pause_and_a_release_after_the_last_move_are_trained_on(tmp_path):
    path = insert_pause(insert_pause(get_tool_pose, 3.0, 9), 1.5, 2.5)
    sent = make_poses(path, TARGETS, [t for t in make_times_outside(1.5, 2.5) if t <= 4])
    closed = make_gripper_states(lambda time_s: 0.03 if 2.1 < time_s < 4.6 else 0.08)
    state = make_poses(simulate_first_order_lag(path), "/pose")
    episode = ReviewedEpisode(
        tmp_path,
        state,
        sent,
        closed,
        make_gripper_commands((2, 0.0), (4.5, 0.08)),
        pose=True,
        gripper=GRIPPER,
    )
    assert episode.codes == [] and episode.review.usable_s > 4.9
    assert episode.get_max_error(lambda time_s: path(time_s)[:3]) < 0.001
    assert [episode.get_label(time_s)[7] for time_s in (1.9, 2.1, 4.4, 4.6)] == [0.08, 0, 0, 0.08]
    assert [f.code for f in inspect_bag(find_single_bag(episode.directory))[1]] == ["pauses"]
    assert inspect_bag(find_single_bag(episode.directory), {TARGETS})[1] == []


def test_grasp_before_the_first_move_is_trained_on(tmp_path):
    path = insert_pause(get_joint_positions, 0, 1.8)
    closed = make_gripper_states(lambda time_s: 0.03 if time_s > 1.1 else 0.08)
    parts = (
        make_joint_states(simulate_first_order_lag(path)),
        make_array_commands(path, make_times(50, 1.8)),
        closed,
        make_gripper_commands((1, 0.0)),
    )
    episode = ReviewedEpisode(tmp_path, *parts, gripper=GRIPPER)
    assert episode.codes == [] and episode.is_usable_at(1.0)
    assert episode.get_label(1.2) == pytest.approx([*get_joint_positions(0), 0])


def test_sparse_goals_are_held_and_not_interpolated(tmp_path):
    def get_goal(time_s):
        return get_joint_positions(np.floor(time_s))

    episode = ReviewedEpisode(
        tmp_path,
        make_joint_states(simulate_first_order_lag(get_goal, 0.15)),
        make_array_commands(get_goal, [1, 2, 3, 4]),
    )
    assert episode.codes == [] and episode.is_usable_at(1.0)
    for time_s in (1.02, 1.9, 3.5, 4.9):
        assert episode.get_label(time_s) == pytest.approx(get_goal(time_s))


@pytest.mark.parametrize(("begin_s", "end_s", "usable_s"), [(2, 2.4, 3.6), (2.5, 9, 1.5)])
def test_lost_commands_are_reported_and_no_chunk_overlaps_them(tmp_path, begin_s, end_s, usable_s):
    episode = ReviewedEpisode(
        tmp_path,
        make_joint_states(simulate_first_order_lag(get_joint_positions)),
        make_array_commands(get_joint_positions, make_times_outside(begin_s, end_s)),
    )
    assert episode.codes == ["gap"] and "went on moving" in episode.messages
    assert episode.review.usable_s == pytest.approx(usable_s, abs=0.1)
    assert not episode.is_usable_at(begin_s - 0.9)
    assert episode.review.usable_s + sum(episode.review.left_out_s.values()) == pytest.approx(
        5, abs=0.05
    )


def test_stalled_interval_is_excluded(tmp_path):
    def get_stalled_position(time_s):
        return get_joint_positions(2 if 2 < time_s < 4 else time_s)

    episode = ReviewedEpisode(
        tmp_path,
        make_joint_states(simulate_first_order_lag(get_stalled_position)),
        make_array_commands(get_joint_positions),
    )
    assert episode.codes == ["stalled"]
    assert episode.is_usable_at(0.5) and not episode.is_usable_at(3)


def test_missing_commands_are_accepted_only_for_a_stationary_arm(tmp_path_factory):
    gripper_parts = (
        make_gripper_states(lambda time_s: 0.08 if time_s < 1.1 else 0.0),
        make_gripper_commands((1, 0.0)),
    )
    still = make_joint_states(lambda _: get_joint_positions(0))
    episode = ReviewedEpisode(
        tmp_path_factory.mktemp("still"), still, *gripper_parts, gripper=GRIPPER
    )
    assert episode.get_max_error(lambda _: get_joint_positions(0)) == 0
    episode = ReviewedEpisode(
        tmp_path_factory.mktemp("moving"),
        make_joint_states(get_joint_positions),
        *gripper_parts,
        gripper=GRIPPER,
    )
    assert episode.codes == ["unusable"] and "no commands" in episode.messages


def test_arm_that_lags_by_most_of_a_second_is_not_stalled():
    def path(time_s):
        return get_joint_positions(3 * np.clip(time_s - 1.5, 0, 1.5))

    late = make_signal(lambda time_s: path(time_s - 0.9), make_times(30))
    assert len(find_stalls(make_signal(path, make_times(30)), late, poses=False)) == 0


def test_commands_missing_from_the_start_are_reported(tmp_path):
    episode = ReviewedEpisode(
        tmp_path,
        make_joint_states(simulate_first_order_lag(get_joint_positions)),
        make_array_commands(get_joint_positions, make_times(50, 2)),
    )
    assert episode.codes == ["gap"] and episode.review.usable_s == pytest.approx(3, abs=0.05)
