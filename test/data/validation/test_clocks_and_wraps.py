"""Recordings whose values are valid one by one, but which would teach a wrong motion."""

import re

import numpy as np
import pytest

from chronos_policy_ros import serialization
from chronos_policy_ros.data.rosbag.reader import find_single_bag
from chronos_policy_ros.data.validation.topic_statistics import inspect_bag
from chronos_policy_ros.errors import ChronosError
from fixtures import episode_bags as bags
from fixtures.cli import invoke, invoke_json
from fixtures.episode_bags import ReviewedEpisode, get_joint_positions


def make_clock_rows(factor):
    """Return /clock of a simulator that is reset after 2 s."""
    types = serialization.TYPESTORE.types
    rows = []
    for time_s in bags.make_times(20):
        stamp = divmod(round(1e9 * factor * (time_s - 2 * (time_s > 2))), 10**9)
        clock = types["rosgraph_msgs/msg/Clock"](types["builtin_interfaces/msg/Time"](*stamp))
        rows.append((time_s, "/clock", clock))
    return rows


@pytest.mark.parametrize(("factor", "codes"), [(0.6, ["real_time_factor"]), (0.97, [])])
def test_simulation_clock_that_differs_from_arrivals_is_a_finding(tmp_path, factor, codes):
    episode = ReviewedEpisode(
        tmp_path,
        bags.make_joint_states(get_joint_positions),
        bags.make_array_commands(get_joint_positions),
        make_clock_rows(factor),
    )
    assert episode.codes == codes
    assert [f.code for f in inspect_bag(find_single_bag(episode.directory))[1]] == codes


def test_init_reports_a_fast_simulation_from_its_stamps(tmp_path):
    parts = bags.make_images(), bags.make_joint_states(get_joint_positions)
    rows = [(time_s / 2, topic, message) for part in parts for time_s, topic, message in part]
    bag = bags.write_episode(tmp_path / "bag", bags.write_robot_file(tmp_path), rows)
    notes = invoke_json("init", bag, "--out", tmp_path / "draft.yaml")["notes"]
    assert "real-time factor of 2," in " ".join(notes)


@pytest.mark.parametrize(("low", "period"), [(-100, 200), (0, 4096)])
def test_wrap_in_another_unit_is_named_and_excluded(tmp_path, low, period):
    def compute_readings(time_s):
        fractions = 0.5 + 0.2 * get_joint_positions(time_s)
        fractions[2] = (0.85 + 0.05 * time_s) % 1
        return low + period * fractions

    limits = {"joint_range_rad": dict.fromkeys(bags.JOINTS, (low, low + period))}
    episode = ReviewedEpisode(
        tmp_path,
        bags.make_joint_states(lambda time_s: compute_readings(time_s - 0.06)),
        bags.make_array_commands(compute_readings),
        limits=limits,
    )
    assert set(episode.codes) == {"wrap"} and "elbow jumps" in episode.messages
    assert [episode.is_usable_at(time_s) for time_s in (1.5, 2.5, 3.1, 4)] == [1, 0, 0, 1]


def test_step_command_is_no_wrap(tmp_path):
    def compute_targets(time_s):
        return get_joint_positions(time_s) * (1, 1, 0) + (0, 0, 2.0 * (time_s > 2))

    states = bags.make_joint_states(bags.simulate_first_order_lag(compute_targets))
    assert ReviewedEpisode(tmp_path, states, bags.make_array_commands(compute_targets)).codes == []


def test_missing_camera_error_lists_topics_of_unknown_type(tmp_path):
    message = serialization.TYPESTORE.types["std_msgs/msg/UInt8MultiArray"](
        serialization.make_float_array_message(np.zeros(1)).layout, np.zeros(4, np.uint8)
    )
    config = bags.write_robot_file(tmp_path)
    states = bags.make_joint_states(get_joint_positions)
    bag = bags.write_episode(tmp_path / "bag", config, states, [(1, "/video", message)])
    expected = "/video (std_msgs/msg/UInt8MultiArray)"
    with pytest.raises(ChronosError, match=re.escape(expected)):
        invoke("init", bag, "--out", tmp_path / "draft.yaml")
    (episode,) = invoke_json("inspect", bag, "--config", config)["episodes"]
    assert expected in episode["findings"][0]["message"]
