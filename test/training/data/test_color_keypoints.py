"""Keypoint labels locate the moving objects of each hue, and train the encoder."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.training.config import make_training_config
from chronos_policy_ros.training.data.color_keypoints import compute_keypoint_labels
from chronos_policy_ros.training.data.loader import SubBatchDataset
from chronos_policy_ros.training.pretrained_encoders import load_initial_encoders
from chronos_policy_ros.training.train import create_policy


@given(st.integers(0, 60), st.integers(10, 44), st.integers(0, 2))
def test_only_the_foreground_hue_has_a_keypoint_at_its_centroid(left, top, channel):
    background = np.full((48, 64, 3), 40, np.uint8)
    background[:8, :20] = 200, 0, 0
    image = background.copy()
    image[top : top + 4, left : left + 4, channel] = 220
    labels = compute_keypoint_labels(image, background, hue_bin_count=3)
    assert labels[:, 2].tolist() == [hue == channel for hue in range(3)]
    assert labels[channel, :2] == pytest.approx([(left + 2) / 16 - 2, (top + 2) / 12 - 2], abs=1e-5)


def test_keypoint_labels_precede_augmentation_and_train_the_encoder(dataset):
    plain, augmented = (
        make_training_config("small", ["hues=8", f"augment={probability}"])
        for probability in (0, 1)
    )
    policy, manifest = create_policy(dataset, plain)
    clean, examples = (
        SubBatchDataset(dataset, manifest, settings)[0].augment_examples()
        for settings in (plain, augmented)
    )
    images, labels = examples.observed["camera"], examples.keypoint_labels["camera"]
    assert not torch.equal(images.values, clean.observed["camera"].values)
    assert torch.equal(labels, clean.keypoint_labels["camera"])
    assert torch.equal(labels[..., 2].any(dim=-1), images.valid)

    def compute_loss(labels):
        noise = torch.zeros_like(examples.actions)[:, None]
        steps = torch.zeros(len(noise), 1, dtype=torch.long)
        return policy(policy.run_frozen(examples.observed), *examples[1:3], labels, noise, steps)

    (compute_loss(examples.keypoint_labels) - compute_loss({})).backward()
    assert policy.get_encoder("camera").votes.grad.abs().max() > 1e-4


def test_hues_are_refused_for_another_encoder(robot):
    with pytest.raises(ChronosError, match="`hues` needs"):
        load_initial_encoders(robot, make_training_config("middle", ["hues=8"]))
