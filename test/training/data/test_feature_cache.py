import numpy as np
import pytest
import torch
from accelerate import Accelerator

from chronos_policy_ros.data.episodes.selection import load_episodes
from chronos_policy_ros.timing.units import SECOND
from chronos_policy_ros.training.config import make_training_config
from chronos_policy_ros.training.data import feature_cache
from chronos_policy_ros.training.data.dataset import TrainingDataset
from chronos_policy_ros.training.train import create_policy


@torch.no_grad()
def test_cached_features_are_ordered_augmented_per_episode_and_rebuilt_if_damaged(
    robot, demonstrations, tmp_path, monkeypatch
):
    dataset = TrainingDataset(
        robot, load_episodes(robot, [demonstrations])[:2], SECOND, tmp_path / "tables"
    )
    policy, manifest = create_policy(dataset, make_training_config("small"))

    def load_cached(augment, batch_size):
        monkeypatch.setattr(feature_cache, "_ENCODING_BATCH_SIZE", batch_size)
        settings = make_training_config("small", [f"augment={augment}"])
        cache = feature_cache.FeatureCache(
            Accelerator(cpu=True), policy, dataset, manifest, settings
        )
        return cache.load_features(tmp_path / f"{augment}_{batch_size}")["camera"].astype(
            np.float32
        )

    plain, augmented = load_cached(0, 16), load_cached(1, 16)
    indices = np.array([0, 17, len(plain) - 1])
    direct = policy.get_encoder("camera")(
        torch.from_numpy(dataset.load_images("camera", indices)).float()
    )
    assert plain[indices] == pytest.approx(direct.numpy(), abs=2e-3)
    assert np.abs(augmented - plain).max(axis=(1, 2)).min() > 4e-3
    assert load_cached(1, 5) == pytest.approx(augmented, abs=2e-3)

    (path,) = (tmp_path / "0_16").glob("features_*/values")
    path.write_bytes(bytes(path.stat().st_size))
    assert np.array_equal(load_cached(0, 16), plain), "a damaged entry must be rebuilt"
