"""Fine-tuning from a bundle, and the weighting of corrections."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.data.episodes.selection import load_episodes
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.messages import OPERATOR, POLICY
from chronos_policy_ros.runtime.bundle.manifest import Normalization
from chronos_policy_ros.training.config import make_training_config
from chronos_policy_ros.training.data.split import split_train_validation
from chronos_policy_ros.training.finetuning import widen_scale
from chronos_policy_ros.training.parent_bundle import make_finetuning_config, open_parent
from chronos_policy_ros.training.provenance import get_episode_key
from fixtures import episode_bags
from fixtures.episode_bags import get_joint_positions
from fixtures.support import MODEL, edit_robot_file


@given(st.floats(-4, 4), st.floats(0, 3))
def test_scale_widens_only_when_exceeded_and_covers_old_and_new_values(middle, spread):
    scale = Normalization(offset=(2.0,), scale=(0.5,))
    values = scale.denormalize(np.repeat([[middle - spread], [middle + spread]], 10, axis=0))
    new = widen_scale(scale, values, threshold=1.05)
    if abs(middle) + spread < 1.04:
        assert new == scale
    assert np.abs(new.normalize(values)).max() <= 1.05 + 1e-6
    assert np.abs(new.normalize(np.array([[1.5], [2.5]]))).max() <= 1 + 1e-6


def test_network_settings_are_fixed_by_the_parent(robot, tmp_path):
    parent = open_parent(MODEL, robot)
    settings = make_finetuning_config(parent, ["epochs=2"])
    assert (settings.dim, settings.steps) == (parent.manifest.network.dim, None)
    with pytest.raises(ChronosError, match="`horizon` is fixed by"):
        make_finetuning_config(parent, ["horizon=8"])
    measured = load_robot(edit_robot_file(tmp_path / "robot.yaml", {"arms.arm.labels": "measured"}))
    with pytest.raises(ChronosError, match="commands in one and measured in the other"):
        open_parent(MODEL, measured)


@pytest.mark.parametrize(("operator_s", "share"), [(1, 0.5), (0.1, 2 / (2 + 15))])
def test_corrections_are_upweighted_and_neither_they_nor_learned_episodes_are_held_out(
    tmp_path, operator_s, share
):
    config = episode_bags.write_robot_file(tmp_path)
    observations = (
        episode_bags.make_images(),
        episode_bags.make_joint_states(episode_bags.simulate_first_order_lag(get_joint_positions)),
    )
    for name in "abcd":
        episode_bags.write_episode(
            tmp_path / name,
            config,
            *observations,
            episode_bags.make_array_commands(get_joint_positions),
        )
    command_sources = {0: POLICY, episode_bags.SECONDS - operator_s: OPERATOR}
    episode_bags.write_episode(
        tmp_path / "e",
        config,
        *observations,
        episode_bags.make_motion_traces(get_joint_positions, command_sources),
    )
    robot = load_robot(config)
    episodes = load_episodes(robot, [tmp_path])
    settings = make_training_config("small", ["held_out=0.5"])
    training, held_out = split_train_validation(
        robot, episodes, settings, tmp_path / "tables", set(map(get_episode_key, episodes[:3]))
    )
    assert [review.episode for review in held_out.reviews] == [episodes[3]]
    requests_ns = training.sample_request_times(np.random.default_rng(0), 20_000)
    assert np.mean(requests_ns >= training.get_times("arm")[0][-250]) == pytest.approx(
        share, abs=0.02
    )
