"""Episodes recorded through the executor, episode selection and the home pose."""

import numpy as np
import pytest

from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.data.episodes.home_pose import select_home_pose
from chronos_policy_ros.data.episodes.selection import EpisodeFilter, load_episodes
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.messages import HOME, NO_SOURCE, OPERATOR, POLICY
from fixtures import episode_bags
from fixtures.episode_bags import (
    ReviewedEpisode,
    get_joint_positions,
    make_array_commands,
    make_joint_states,
    make_motion_traces,
    simulate_first_order_lag,
)

STATES = make_joint_states(simulate_first_order_lag(get_joint_positions))


def test_only_teleop_intervals_give_labels(tmp_path):
    sources = {0: POLICY, 1: NO_SOURCE, 1.2: OPERATOR, 3: POLICY, 3.5: OPERATOR, 4.5: NO_SOURCE}
    # The device's own commands differ from the executor's targets.
    device = make_array_commands(lambda time_s: get_joint_positions(time_s) + 1, topic="/leader")
    source = {"topic": "/leader", "type": "std_msgs/msg/Float64MultiArray"}
    episode = ReviewedEpisode(
        tmp_path, STATES, device, make_motion_traces(get_joint_positions, sources), commands=source
    )
    # Requests from 2 s on would have the policy's actions in their next second.
    trained = [time_s for time_s in np.arange(0.05, 5, 0.1) if episode.is_usable_at(time_s)]
    assert trained == pytest.approx([*np.arange(1.25, 2, 0.1), *np.arange(3.55, 4.5, 0.1)])
    assert episode.get_max_error(get_joint_positions) < 1e-3
    assert episode.get_label(4.9) == pytest.approx(get_joint_positions(4.49), abs=0.01)
    assert episode.review.corrections_s == pytest.approx(episode.review.usable_s)
    assert episode.material.tracks["camera"].capture_ns[0] == episode_bags.to_epoch_ns(0)
    assert not episode.codes


def test_teleop_from_rest_is_not_a_correction(tmp_path):
    episode = ReviewedEpisode(
        tmp_path, STATES, make_motion_traces(get_joint_positions, {0: NO_SOURCE, 0.5: OPERATOR})
    )
    assert (
        episode.review.usable_s == pytest.approx(4.5, abs=0.05) and not episode.review.corrections_s
    )


@pytest.mark.parametrize("sources", [{0: POLICY}, {0: POLICY, 1: OPERATOR, 1.8: POLICY}])
def test_policy_actions_are_never_trained_on(tmp_path, sources):
    episode = ReviewedEpisode(
        tmp_path,
        STATES,
        make_array_commands(get_joint_positions),
        make_motion_traces(get_joint_positions, sources),
    )
    assert episode.codes == ["no_operator"] and episode.material is None


def test_homing_trace_does_not_replace_direct_controller_commands(tmp_path):
    episode = ReviewedEpisode(
        tmp_path,
        STATES,
        make_array_commands(get_joint_positions),
        make_motion_traces(get_joint_positions, {0: HOME})[:2],
    )
    assert episode.review.usable_s > 4.8


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Two directories of episodes with different start poses."""
    directory = tmp_path_factory.mktemp("dataset")
    config = episode_bags.write_robot_file(directory, gripper=episode_bags.GRIPPER)
    for name, shift in {"mon/a": 0, "mon/b": 0.1, "tue/a": 2}.items():
        states = make_joint_states(lambda time_s, shift=shift: get_joint_positions(time_s) + shift)
        parts = (
            states,
            episode_bags.make_gripper_states(lambda _: 0.03),
            episode_bags.make_gripper_commands((0, 0.025)),
        )
        episode_bags.write_episode(directory / name, config, *parts)
    (directory / "mon/b/success").touch()
    robot = load_robot(config)
    return directory, robot, load_episodes(robot, [directory])


def test_episodes_are_selected_by_success_name_or_directory(dataset):
    directory, _, episodes = dataset

    def select_names(*without, successes=False):
        choice = EpisodeFilter(successes, [pattern.format(directory) for pattern in without])
        return [episode.name.removeprefix(f"{directory}/") for episode in choice.select(episodes)]

    assert select_names(successes=True) == ["mon/b"]
    assert select_names("b", "{}/tue/a/") == ["mon/a"]
    assert select_names("{}/mon") == ["tue/a"]
    for without, message in (
        ("a", "2 episodes are named"),
        ("c", "no episode is named"),
        ("{}", "None of"),
    ):
        with pytest.raises(ChronosError, match=message):
            select_names(without)


def test_home_pose_is_the_most_central_start_with_its_gripper_command(dataset):
    _, robot, episodes = dataset
    assert select_home_pose(robot, episodes) == pytest.approx(
        [*get_joint_positions(0) + 0.1, 0.025]
    )
