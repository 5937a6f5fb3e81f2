import numpy as np
import pytest

from chronos_policy_ros.data.episodes.outliers import (
    find_extreme_spikes,
    find_joint_spikes,
    find_pose_spikes,
)
from chronos_policy_ros.timing.lag_estimation import Signal
from fixtures.episode_bags import (
    ReviewedEpisode,
    get_joint_positions,
    get_tool_pose,
    make_array_commands,
    make_gripper_states,
    make_images,
    make_joint_states,
    make_times,
    simulate_first_order_lag,
    to_epoch_ns,
)


def make_signal(value_at, hz):
    return Signal(
        np.array([to_epoch_ns(t) for t in make_times(hz)]),
        np.array([value_at(t) for t in make_times(hz)]),
    )


@pytest.mark.parametrize("rows", [[0], [250], [499], [100, 101, 102, 103], [10, 12, 300, 400]])
@pytest.mark.parametrize("value", [0, -12.47, 3e38])
def test_spikes_are_found_at_any_index(rows, value):
    for find, path in ((find_joint_spikes, get_joint_positions), (find_pose_spikes, get_tool_pose)):
        signal = make_signal(path, 100)
        signal.values[rows, 2] = value
        assert np.flatnonzero(find(signal)).tolist() == rows


def test_real_steps_are_not_spikes():
    assert not find_joint_spikes(make_signal(lambda t: get_joint_positions(np.floor(t)), 100)).any()
    assert not find_joint_spikes(make_signal(lambda t: [255.0 if 2 <= t < 2.2 else 0], 10)).any()
    flipping = make_signal(get_tool_pose, 100)
    flipping.values[::7, 3:] *= -1
    assert not find_pose_spikes(flipping).any()
    force = make_signal(lambda t: [2.0], 100)
    force.values[[100, 200], 0] = 90, 32767
    assert np.flatnonzero(find_extreme_spikes(force, 30)).tolist() == [200]


def test_command_spike_is_reported_and_dropped(tmp_path):
    sent = make_array_commands(
        lambda time_s: np.zeros(3) if time_s == 2 else get_joint_positions(time_s)
    )
    episode = ReviewedEpisode(
        tmp_path, make_joint_states(simulate_first_order_lag(get_joint_positions)), sent
    )
    assert episode.codes == ["spike"] and episode.get_max_error(get_joint_positions) < 0.001


def test_each_frozen_interval_is_excluded(tmp_path):
    def get_brightness(time_s):
        frozen = 1 <= time_s < 2 or time_s >= 4
        return int(time_s) * 10 if frozen else round(time_s * 10)

    episode = ReviewedEpisode(
        tmp_path,
        make_images(get_brightness),
        make_joint_states(simulate_first_order_lag(get_joint_positions)),
        make_array_commands(get_joint_positions),
    )
    assert episode.codes == ["frozen"] and "1.8 s" in episode.messages
    usable = [episode.is_usable_at(time_s) for time_s in (0.9, 1.5, 2.2, 2.5, 3.9, 4.9)]
    assert usable == [True, False, False, True, True, False]


@pytest.mark.parametrize(
    ("corrupt", "expected_text"),
    [
        (lambda sent: sent[::-1], "another order, which is elbow, shoulder, waist"),
        (np.degrees, "`command_unit: deg`"),
        (lambda sent: sent * [1, -1, 1], "against the commands in shoulder"),
    ],
)
def test_labels_that_do_not_explain_the_motion_are_not_used(tmp_path, corrupt, expected_text):
    sent = make_array_commands(lambda time_s: corrupt(get_joint_positions(time_s)))
    episode = ReviewedEpisode(
        tmp_path, make_joint_states(simulate_first_order_lag(get_joint_positions)), sent
    )
    assert episode.codes[0] == "not_following" and expected_text in episode.messages
    assert episode.review.usable_s == 0 and episode.material is None


def test_no_chunk_reaches_a_gap_in_the_gripper_state_that_gives_labels(tmp_path):
    gripper_states = [row for row in make_gripper_states(lambda _: 0.05) if not 3 < row[0] < 3.5]
    parts = (
        make_joint_states(simulate_first_order_lag(get_joint_positions)),
        make_array_commands(get_joint_positions),
        gripper_states,
    )
    gripper = {"state": "hand", "width_m": [0, 0.08], "action": "/grip"}
    episode = ReviewedEpisode(tmp_path, *parts, gripper=gripper)
    assert episode.codes == ["gap"]
    assert [episode.is_usable_at(time_s) for time_s in (1.9, 2.5, 4.5)] == [True, False, True]
