"""Worker side of a LeRobot checkpoint. LeRobot's own processors do the normalization."""

import os
from typing import Any

import numpy as np
import torch
from lerobot.configs.policies import PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_pre_post_processors

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.runtime.adapters.worker.protocol import Packet


class LerobotWorkerPolicy:
    def __init__(self, directory: str, backend: str, threads: int, updates: dict[str, Any]) -> None:
        """`updates` override the values in the checkpoint's config.json."""
        # Restrict any unpickling inside LeRobot to tensors.
        os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"
        torch.set_num_threads(threads)
        device = {"cpu": "cpu", "cuda": "cuda", "tensorrt": "cuda"}.get(backend)
        self._device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        config = PreTrainedConfig.from_pretrained(directory)
        for key, value in updates.items():
            if not hasattr(config, key):
                raise ChronosError(f"arguments: config.json has no key '{key:.80}'. Correct it.")
            setattr(config, key, value)
        config.device = self._device
        # Backbone weights would be downloaded and then overwritten by the checkpoint's.
        config.pretrained_backbone_weights = None
        if config.type == "diffusion":
            # The policy server schedules the requests, so return all future actions.
            config.n_action_steps = config.horizon - config.n_obs_steps + 1
        self._config = config
        policy_class = get_policy_class(config.type)
        # Without `strict`, missing weights would stay randomly initialized.
        self._policy = policy_class.from_pretrained(directory, config=config, strict=True)
        self._preprocessor, self._postprocessor = make_pre_post_processors(
            config,
            pretrained_path=directory,
            preprocessor_overrides={
                "device_processor": {"device": self._device},
                "rename_observations_processor": {"rename_map": {}},
            },
        )
        self.declaration = {"device": self._device, "ranges": self._get_training_ranges()}

    def predict(self, request: Packet) -> Floats:
        """Return [horizon, columns] actions. Request arrays are [observation steps, ...]."""
        batch: dict[str, Any] = {"task": [request.fields["prompt"]]}
        for key, array in request.arrays.items():
            if key in self._config.image_features:
                array = np.ascontiguousarray(array.transpose(0, 3, 1, 2), np.float32) / 255
            batch[key] = torch.from_numpy(array)
        # `torch.manual_seed` is much slower: it also seeds absent devices.
        torch.default_generator.manual_seed(request.fields["seed"])
        if self._device == "cuda":
            torch.cuda.manual_seed(request.fields["seed"])
        with torch.inference_mode():
            chunk = self._predict_chunk(self._preprocessor(batch))
            actions: Floats = self._postprocessor(chunk)[0].double().numpy()
        return actions

    def _predict_chunk(self, batch: dict[str, Any]) -> Any:
        if self._config.type != "diffusion":
            return self._policy.predict_action_chunk(batch)
        # Diffusion's `predict_action_chunk` reads past steps from a queue of past calls.
        steps = {key: batch[key][None] for key in self._config.input_features}
        if cameras := [steps[key] for key in self._config.image_features]:
            steps["observation.images"] = torch.stack(cameras, dim=2)
        return self._policy.diffusion.generate_actions(steps)

    def _get_training_ranges(self) -> dict[str, Any]:
        """Return each feature's minimum and maximum in training, where the checkpoint has them."""
        stats = {}
        for step in self._preprocessor.steps:
            stats.update(step.state_dict())
        return {
            key: [stats[f"{key}.{bound}"].ravel().tolist() for bound in ("min", "max")]
            for key in (*self._config.input_features, *self._config.output_features)
            if f"{key}.min" in stats and f"{key}.max" in stats
        }
