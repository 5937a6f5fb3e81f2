import numpy as np
import pytest

from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.data.decoding.decoded_bag import decode_bag
from chronos_policy_ros.data.episodes.episode import split_episodes
from chronos_policy_ros.data.rosbag.reader import find_bags
from chronos_policy_ros.data.validation.episode_report import (
    collect_dataset_findings,
    review_episodes,
)
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.runtime.bundle.manifest import ACTIONS
from chronos_policy_ros.training.config import make_training_config
from chronos_policy_ros.training.data.split import split_train_validation
from chronos_policy_ros.training.train import create_policy
from fixtures.episode_bags import (
    get_joint_positions,
    make_array_commands,
    make_images,
    make_joint_states,
    simulate_first_order_lag,
    write_episode,
    write_robot_file,
)

GOOD = (
    make_joint_states(simulate_first_order_lag(get_joint_positions)),
    make_array_commands(get_joint_positions),
)
REVERSED = (
    make_joint_states(simulate_first_order_lag(get_joint_positions)),
    make_array_commands(lambda time_s: get_joint_positions(time_s)[::-1]),
)


def write_episodes(directory, *episode_parts, **keys):
    config = write_robot_file(directory, **keys)
    for index, parts in enumerate(episode_parts):
        write_episode(directory / "episodes" / str(index), config, *parts)
    robot, bags = load_robot(config), find_bags([directory / "episodes"])
    return robot, [episode for bag in bags for episode in split_episodes(decode_bag(robot, bag))]


def test_training_uses_the_usable_intervals_and_reports_the_rest(tmp_path, capsys):
    frozen = make_images(lambda time_s: 20 if 2 <= time_s < 4 else round(time_s * 10))
    episode_parts = (
        (*GOOD, make_images()),
        (*GOOD, frozen),
        (*GOOD, make_images(side=16)),
        (*REVERSED, make_images()),
    )
    robot, episodes = write_episodes(tmp_path, *episode_parts, camera={"crop": [0, 0, 8, 8]})
    training, _ = split_train_validation(
        robot, episodes, make_training_config("small", ["held_out=0"]), tmp_path / "tables"
    )
    reviews = review_episodes(robot, episodes)
    assert training.duration_s == pytest.approx(sum(review.usable_s for review in reviews))
    assert [f.code for f in collect_dataset_findings(robot, reviews)] == [
        "resolution",
        "not_following",
    ]
    stderr = " ".join(capsys.readouterr().err.split())
    assert "16 x 16 colour, but other episodes have 8 x 8" in stderr and "another order" in stderr
    for part in ("of 19.9 s", "5.0 s (resolution)", "5.0 s (not_following)", "2.3 s (frozen)"):
        assert part in stderr


@pytest.mark.parametrize(
    ("usable", "counts"),
    [("y", (1, 0)), ("yy", (1, 1)), ("yyn", (1, 1)), ("yn", (1, 0)), ("ny", (1, 0))],
)
def test_a_usable_episode_is_held_out_unless_it_is_the_only_one(tmp_path, usable, counts):
    parts = {"y": (*GOOD, make_images()), "n": GOOD}
    robot, episodes = write_episodes(tmp_path, *(parts[flag] for flag in usable))
    training, held_out = split_train_validation(
        robot, episodes, make_training_config("small"), tmp_path / "tables"
    )
    assert (training.episode_count, held_out.episode_count if held_out else 0) == counts


def test_training_refuses_when_most_labels_do_not_explain_the_motion(tmp_path):
    robot, episodes = write_episodes(tmp_path, (*REVERSED, make_images()))
    with pytest.raises(ChronosError, match="another order, which is elbow, shoulder, waist"):
        split_train_validation(robot, episodes, make_training_config("small"), tmp_path / "tables")
    training, _ = split_train_validation(
        robot, episodes, make_training_config("small", ["check_labels=no"]), tmp_path / "t"
    )
    assert training.episode_count == 1


def test_training_refuses_when_most_episodes_have_the_wrong_unit(tmp_path):
    degrees = make_joint_states(lambda time_s: np.degrees(get_joint_positions(time_s)))
    episode_parts = [(states, make_images()) for states in (GOOD[0], degrees, degrees)]
    robot, episodes = write_episodes(tmp_path, *episode_parts, labels="measured")
    with pytest.raises(ChronosError, match="in 2 of 3 episodes"):
        split_train_validation(robot, episodes, make_training_config("small"), tmp_path / "tables")


def test_neither_a_spike_nor_a_wrap_sets_the_normalization_or_the_trained_range(tmp_path):
    def measure_joints(time_s):
        waist, shoulder, elbow = get_joint_positions(time_s)
        wrapped = (elbow - 1.6) % (2 * np.pi) - np.pi
        return [waist, -12.47 if time_s == 3 else shoulder, wrapped]

    robot, episodes = write_episodes(
        tmp_path, (make_joint_states(measure_joints), make_images()), labels="measured"
    )
    settings = make_training_config("small")
    _, manifest = create_policy(
        split_train_validation(robot, episodes, settings, tmp_path / "tables")[0], settings
    )
    assert manifest.scales["arm"].scale == pytest.approx([0.35] * 3, abs=0.01)
    # An action is an offset from the state, so it may span the whole swing either way.
    assert max(manifest.scales[ACTIONS].scale) < 2 * 0.35 + 0.01
    trained = manifest.streams["arm"]
    assert (trained.low[1], trained.high[1]) == pytest.approx((-1.55, -0.85), abs=0.01)
