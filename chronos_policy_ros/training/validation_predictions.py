"""A model's predicted chunks along a few held-out episodes, stored for the training report."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from chronos_policy_ros.model.policy import PolicyNetwork
from chronos_policy_ros.runtime.bundle.manifest import Manifest
from chronos_policy_ros.timing.lag_estimation import Signal
from chronos_policy_ros.training.config import TRAINING_CONDITIONS
from chronos_policy_ros.training.data.dataset import TrainingDataset
from chronos_policy_ros.training.data.loader import to_examples
from chronos_policy_ros.training.validation import predict_chunks

PREDICTIONS = "predictions.json"
_EPISODE_COUNT, _CHUNK_COUNT, _POINT_COUNT = 3, 12, 400


class EpisodePredictions(NamedTuple):
    name: str
    demonstrated: Signal
    chunks: list[Signal]


@torch.no_grad()
def write_predictions(
    policy: PolicyNetwork, held_out: TrainingDataset, manifest: Manifest, path: Path
) -> None:
    """Write the chunks of evenly spaced requests in each episode, without latency, to `path`."""
    names = [Path(review.episode.name).name for review in held_out.reviews if review.usable_s]
    rng, episodes = np.random.default_rng(0), []
    for episode, name in enumerate(names[:_EPISODE_COUNT]):
        usable_ns = held_out.get_request_times(episode)
        request_ns = usable_ns[np.arange(_CHUNK_COUNT) * len(usable_ns) // _CHUNK_COUNT]
        no_delay_ns = np.zeros_like(request_ns)
        conditions = [TRAINING_CONDITIONS["recorded"]]
        batch = held_out.build_batch(request_ns, rng, manifest, conditions, no_delay_ns)
        actions = predict_chunks(policy, manifest, batch, to_examples(held_out, manifest, batch))
        chunks_ns = batch.first_action_ns[:, None] + manifest.action_offsets_ns
        end_ns = max(usable_ns[-1], chunks_ns.max())
        grid_ns = usable_ns[0] + np.linspace(0, end_ns - usable_ns[0], _POINT_COUNT, dtype=np.int64)
        signals = [
            (grid_ns, held_out.interpolate_actions(grid_ns)),
            *zip(chunks_ns, actions, strict=True),
        ]
        episodes.append([name, [[part.tolist() for part in signal] for signal in signals]])
    path.write_text(json.dumps(episodes))


def read_predictions(path: Path) -> list[EpisodePredictions]:
    episodes = []
    for name, lists in json.loads(path.read_text()):
        expected, *chunks = (Signal(np.array(times_ns), np.array(rows)) for times_ns, rows in lists)
        episodes.append(EpisodePredictions(name, expected, chunks))
    return episodes
