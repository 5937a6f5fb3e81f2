"""A file cache of every image's features under a frozen encoder.

Each episode gets its own fixed augmentation, so a model trained on the cache still sees variation.
"""

import hashlib
from functools import partial
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator

from chronos_policy_ros.array_types import Array
from chronos_policy_ros.console import stderr_console
from chronos_policy_ros.data.decoding.cache import ensure_cache_entry
from chronos_policy_ros.model.policy import PolicyNetwork
from chronos_policy_ros.paths import get_cache_directory
from chronos_policy_ros.runtime.bundle.manifest import Manifest
from chronos_policy_ros.training.config import TrainingConfig
from chronos_policy_ros.training.data.dataset import TrainingDataset
from chronos_policy_ros.training.data.image_augmentation import maybe_augment_images

_ENCODING_BATCH_SIZE = 16
_VALUES_FILE = "values"


class FeatureCache:
    def __init__(
        self,
        accelerator: Accelerator,
        policy: PolicyNetwork,
        dataset: TrainingDataset,
        manifest: Manifest,
        settings: TrainingConfig,
    ) -> None:
        self._accelerator = accelerator
        self._policy = policy
        self._dataset = dataset
        self._manifest = manifest
        self._augment_probability = settings.augment

    def load_features(self, directory: Path | None) -> dict[str, Array]:
        """Return each camera's memory-mapped features, rebuilding missing or damaged files.

        The files are in `directory`, or with None in the cache that all runs share.
        """
        features = {}
        for camera in self._policy.shape.cameras:
            key = self._compute_key(camera)
            entry = (
                directory / f"features_{key}" if directory else get_cache_directory("encoded", key)
            )
            with self._accelerator.main_process_first():
                ensure_cache_entry(entry, partial(self._write_features, camera))
            values = np.asarray(np.memmap(entry / _VALUES_FILE, np.float16, "r"))
            features[camera] = values.reshape(-1, *self._policy.shape.get_value_shape(camera))
        return features

    def _compute_key(self, camera: str) -> str:
        images_key = self._dataset.get_image_cache_key(camera)
        key = f"{images_key} {self._accelerator.mixed_precision} {self._augment_probability}"
        digest = hashlib.sha256(key.encode())
        for tensor in self._policy.get_encoder(camera).state_dict().values():
            digest.update(tensor.cpu().numpy().tobytes())
        return digest.hexdigest()[:24]

    @torch.no_grad()
    def _write_features(self, camera: str, directory: Path) -> None:
        stderr_console.print(f"Encoding the images of {camera}.")
        encoder = self._policy.get_encoder(camera)
        with (directory / _VALUES_FILE).open("wb") as file, self._accelerator.autocast():
            for episode, images in self._dataset.iter_images(camera, _ENCODING_BATCH_SIZE):
                augmented_images = self._augment_images(episode, camera, images)
                pixels = torch.from_numpy(augmented_images).to(self._accelerator.device).float()
                file.write(encoder(pixels).half().cpu().numpy().tobytes())

    def _augment_images(self, episode: int, camera: str, images: Array) -> Array:
        rng = np.random.default_rng([episode, self._policy.shape.cameras.index(camera)])
        trained = self._manifest.streams[camera].config
        return maybe_augment_images(images, rng, trained, self._augment_probability)
