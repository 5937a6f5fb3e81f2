import numpy as np
import pytest

from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.data.decoding.decoded_bag import decode_bag
from chronos_policy_ros.data.episodes.action_labels import compute_action_labels
from chronos_policy_ros.data.episodes.episode import split_episodes
from chronos_policy_ros.data.rosbag.reader import find_bags
from chronos_policy_ros.data.validation.episode_report import IDLE
from chronos_policy_ros.geometry.poses import to_rotation_matrices
from chronos_policy_ros.runtime.bundle.processing import (
    build_network_inputs,
    to_model_actions,
    to_robot_actions,
)
from chronos_policy_ros.sim.collect import collect_demonstrations
from chronos_policy_ros.sim.config import SimConfig
from chronos_policy_ros.timing.conditions import TimingCondition
from chronos_policy_ros.timing.history import Histories
from chronos_policy_ros.timing.units import MS, SECOND
from chronos_policy_ros.training.config import make_training_config
from chronos_policy_ros.training.data.dataset import TrainingDataset
from chronos_policy_ros.training.data.loader import sample_training_batch, to_examples
from chronos_policy_ros.training.train import create_policy
from fixtures.support import EPOCH_NS, ROOT, edit_robot_file, rewrite_bag

EVERY_SAMPLE = TimingCondition((1000, 1000), (1000, 1000), (1000, 1000))


def prepare_training(robot, bags, directory, *changes):
    episodes = [e for bag in find_bags([bags]) for e in split_episodes(decode_bag(robot, bag))]
    dataset, settings = (
        TrainingDataset(robot, episodes, SECOND, directory / "tables"),
        make_training_config("small", changes),
    )
    return dataset, *create_policy(dataset, settings), settings


@pytest.mark.parametrize(
    "change", ["positional_encoding=addtime", "history=latest", "schedule=capture"]
)
@pytest.mark.parametrize("file", ["conveyor", "conveyor-relative", "conveyor-joints"])
def test_training_and_the_server_give_the_network_the_same_input(
    demonstrations, tmp_path, change, file
):
    robot = load_robot(ROOT / f"config/{file}.yaml")
    dataset, policy, manifest, _ = prepare_training(
        robot, demonstrations / "episode_000001", tmp_path, change
    )
    batch = dataset.sample_batch(
        np.random.default_rng(0), 8, manifest, [EVERY_SAMPLE], np.zeros(8, int)
    )
    observed, times_s, actions, _ = to_examples(dataset, manifest, batch, rows=slice(1))
    assert policy.predict(observed, times_s, actions).isfinite().all()
    encoded = to_model_actions(manifest, batch.actions, batch.windows)
    trained = build_network_inputs(manifest, batch.windows, batch.first_action_ns)
    for row, request_ns in enumerate(batch.request_ns):
        histories = Histories(manifest.sampling, list(manifest.cameras))
        for name, history in histories.items():
            capture_ns, arrival_ns = dataset.get_times(name)
            for index in np.flatnonzero(arrival_ns <= request_ns):
                history.add(
                    int(capture_ns[index]),
                    index if name == "camera" else dataset.get_values(name)[index],
                )
        decoded_actions = to_robot_actions(manifest, encoded[row], histories.select_windows())
        assert decoded_actions[:, :3] == pytest.approx(batch.actions[row, :, :3])
        for name, served in build_network_inputs(
            manifest, histories.select_windows(), batch.first_action_ns[row]
        ).items():
            assert all(
                np.array_equal(actual, expected[row])
                for actual, expected in zip(served, trained[name], strict=True)
            )


def test_randomization_covers_the_recorded_delay_and_uses_only_recorded_images(
    robot, demonstrations, tmp_path
):
    dataset, _, manifest, settings = prepare_training(robot, demonstrations, tmp_path)
    batch = sample_training_batch(dataset, manifest, settings, np.random.default_rng(0), 2000)
    image_times_ns = batch.windows["camera"].capture_ns
    ages_ms, delays_ms = (
        (batch.request_ns - image_times_ns[:, -1]) / MS,
        (batch.first_action_ns - batch.request_ns) / MS,
    )
    assert 150 <= ages_ms.min() < 155 and ages_ms.max() > 500
    assert np.isin(image_times_ns, dataset.get_times("camera")[0]).all()
    assert np.mean(delays_ms == 0) == pytest.approx(0.5, abs=0.05) and 195 < delays_ms.max() <= 200


def test_no_window_spans_a_gap(robot, demonstrations, tmp_path):
    def drop_poses(topic, time_ns, message):
        return (
            None
            if topic == "/current_pose" and 1000 * MS < time_ns - EPOCH_NS < 1400 * MS
            else message
        )

    dataset, _, manifest, _ = prepare_training(
        robot,
        rewrite_bag(demonstrations / "episode_000000", tmp_path / "gap", drop_poses),
        tmp_path,
    )
    batch = dataset.sample_batch(
        np.random.default_rng(0), 1000, manifest, [EVERY_SAMPLE], np.zeros(1000, int)
    )
    assert (batch.request_ns - batch.windows["pose"].capture_ns[:, 0]).max() < 130 * MS


def test_idle_start_is_trimmed_and_a_constant_joint_has_a_minimum_scale(demonstrations, tmp_path):
    dataset, _, manifest, _ = prepare_training(
        load_robot(ROOT / "config/conveyor-joints.yaml"), demonstrations, tmp_path
    )
    assert sum(review.left_out_s[IDLE] for review in dataset.reviews) > 0.3
    assert min(min(scale.scale) for scale in manifest.scales.values()) >= 0.005


def test_compliance_labels_reproduce_the_recorded_force(demonstrations, tmp_path):
    def apply_force(topic, time_ns, message):
        if topic == "/wrench":
            force = message.wrench.force
            force.x, force.y, force.z = 2.0, 0.0, -8.0 * (time_ns - EPOCH_NS > SECOND)
        return message

    changes = {
        "arms.arm.action": "compliance",
        "arms.arm.controller.stiffness_topic": "/k",
        "arms.arm.labels": "measured",
    }
    robot = load_robot(edit_robot_file(tmp_path / "robot.yaml", changes))
    (bag,) = find_bags(
        [rewrite_bag(demonstrations / "episode_000000", tmp_path / "bag", apply_force)]
    )
    (episode,) = split_episodes(decode_bag(robot, bag))
    free, *_, loaded = compute_action_labels(robot, episode.load_tracks(robot), EPOCH_NS).values
    assert (free[14], loaded[14]) == (5000, 200)
    assert free[7:10] == pytest.approx(free[:3])
    assert 200 * (loaded[7:10] - loaded[:3]) @ to_rotation_matrices(loaded[3:7]) == pytest.approx(
        [0, 0, 8], abs=1e-6
    )


@pytest.mark.parametrize(("timing", "in_step"), [("synchronous", True), ("nominal", False)])
def test_only_synchronous_training_never_varies_a_samples_age(robot, tmp_path, timing, in_step):
    bags = list(
        collect_demonstrations("conveyor", 1, tmp_path / "bags", 0, SimConfig(camera_hz=40))
    )
    changes = f"timing={timing}", "history=latest"
    dataset, _, manifest, settings = prepare_training(robot, bags[0], tmp_path, *changes)
    batch = sample_training_batch(dataset, manifest, settings, np.random.default_rng(0), 500)
    has_history = batch.request_ns >= dataset.get_times("camera")[0][0] + 50 * MS
    assert has_history.mean() > 0.9
    for window in batch.windows.values():
        ages_ns = (batch.request_ns[:, None] - window.capture_ns)[has_history]
        assert (ages_ns == [50 * MS, 0]).all() == in_step
