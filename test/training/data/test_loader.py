"""Batch assembly, augmentation, settings and progress messages."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.paths import get_package_path
from chronos_policy_ros.training.config import make_training_config
from chronos_policy_ros.training.data.image_augmentation import augment_images
from chronos_policy_ros.training.data.loader import iter_batches
from chronos_policy_ros.training.manifest_builder import get_history_length
from chronos_policy_ros.training.progress import Progress, ProgressEstimator
from chronos_policy_ros.training.validation import ValidationMetrics


class IndexDataset(torch.utils.data.Dataset):
    def __getitem__(self, index):
        return torch.tensor([index])


@given(uses=st.integers(1, 6), first=st.integers(0, 150))
def test_each_sub_batch_is_prepared_once_and_resuming_gives_the_same_batches(uses, first):
    prepared = []

    def prepare(sub_batch):
        prepared.append(int(sub_batch))
        return sub_batch

    uninterrupted = [
        batch.tolist() for batch in iter_batches(IndexDataset(), range(160), uses, prepare, 0)
    ]
    assert prepared == list(range(160))
    assert all(len(batch) == uses and batch[0] == step for step, batch in enumerate(uninterrupted))
    assert len(set(uninterrupted[-1])) == uses
    resumed = iter_batches(IndexDataset(), range(first, 160), uses, prepare, 0)
    assert [batch.tolist() for batch in resumed] == uninterrupted[first:]


@given(seed=st.integers(0, 10**6), is_depth=st.booleans())
def test_augmentation_adds_no_motion_and_does_not_modify_its_input(seed, is_depth):
    image = np.random.default_rng(seed).integers(256, size=(40, 56, 3), dtype=np.uint8)
    images = np.array([image, image])
    first, second = augment_images(images, np.random.default_rng(seed), is_depth=is_depth)
    assert first.dtype == np.uint8 and np.array_equal(first, second)
    assert np.array_equal(images, [image, image])


def test_lighting_jitter_changes_colour_images_but_not_depth_images():
    images, rng = np.full((1, 32, 32, 3), 100, np.uint8), np.random.default_rng(0)
    assert all((augment_images(images, rng, is_depth=True) == 100).all() for _ in range(20))
    greys = [np.median(augment_images(images, rng, is_depth=False)) for _ in range(100)]
    assert min(greys) < 78 and max(greys) > 122


@pytest.mark.parametrize(
    ("file", "preset", "expected"),
    [
        ("conveyor", "small", {"camera": 3, "pose": 2, "gripper": 1}),
        ("conveyor", "middle", {"camera": 3, "pose": 2, "gripper": 2}),
        ("conveyor-relative", "small", {"camera": 3, "pose": 2, "gripper": 1}),
    ],
)
def test_explicit_count_and_relative_pose_keep_their_history(file, preset, expected):
    robot, settings = (
        load_robot(get_package_path("config", f"{file}.yaml")),
        make_training_config(preset),
    )
    assert {
        name: get_history_length(robot, name, settings) for name in robot.observed_streams
    } == expected


def test_step_count_grows_with_the_data_unless_it_is_set():
    small, tenfold = (
        make_training_config("small").compute_step_count(seconds) for seconds in (200, 2000)
    )
    assert 2 * small < tenfold < 10 * small
    assert make_training_config("paper", ["steps=7"]).compute_step_count(2000) == 7


@pytest.mark.parametrize(("step_s", "left"), [(0.25, "41.6 min"), (600, "69.4 days")])
def test_remaining_time_is_reported_within_seconds_and_warns_beyond_a_day(step_s, left):
    estimator = ProgressEstimator(10_000)
    messages = [estimator.update(Progress(now_s / step_s, 0.1), now_s) for now_s in range(1, 8)]
    (message,) = filter(None, messages)
    assert messages[3] == message and f"{left} left" in message
    assert ("too slow" in message) == ("days" in left)


def test_suspension_does_not_change_the_remaining_time():
    estimator = ProgressEstimator(1000)
    for step in range(1, 400):
        estimator.update(Progress(step, 0.1), step / 2)
    assert "5.0 min left" in estimator.update(Progress(400, 0.1), 3600)


@pytest.mark.parametrize(
    ("errors", "message"),
    [
        ((5, 20, 15), "uses its camera"),
        ((5, 20, 5.2), "ignores its"),
        ((19, 20, 30), "Do not run"),
        ((21.5, 23.2, 56.1), "several ways"),
        ((24, 23.2, 56.1), "Do not run"),
    ],
)
def test_summary_and_failure_flag_follow_the_errors(errors, message):
    assert message in ValidationMetrics(*errors, "mm", {}).summary
    assert ValidationMetrics(*errors, "mm", {}).failed == (message == "Do not run")


def test_train_steps_is_refused_and_points_to_steps():
    with pytest.raises(ChronosError, match="Use `steps`"):
        make_training_config("small", ["train_steps=5000"])
    assert make_training_config("small", ["num_train_timesteps=50"]).num_train_timesteps == 50
