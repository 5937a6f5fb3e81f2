"""The training loop, on one or several processes, resumable from any checkpoint."""

import io
import math
import operator
import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch import Tensor
from torch.utils import _pytree as pytree

from chronos_policy_ros.array_types import Array
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.filesystem import write_file_atomically
from chronos_policy_ros.model.policy import PolicyNetwork
from chronos_policy_ros.runtime.bundle.manifest import Manifest
from chronos_policy_ros.training.config import TrainingConfig
from chronos_policy_ros.training.data.dataset import TrainingDataset
from chronos_policy_ros.training.data.feature_cache import FeatureCache
from chronos_policy_ros.training.data.loader import (
    Examples,
    SubBatch,
    SubBatchDataset,
    iter_batches,
)
from chronos_policy_ros.training.export.weight_packing import round_to_half
from chronos_policy_ros.training.optimizers import Optimizers
from chronos_policy_ros.training.progress import Progress
from chronos_policy_ros.training.run_directory import CHECKPOINT
from chronos_policy_ros.training.upstream.checkpoint_reader import is_intact

_MAX_SAVE_TIME_FRACTION = 0.02
"""The maximum fraction of the time that is spent saving checkpoints."""
_MIN_SAVE_INTERVAL_S = 2.0
_MAX_GPU_LOADER_WORKERS = 8
_MAX_PENDING_LOSSES = 2
"""A loss is read this many steps late, so that a GPU always has a step queued."""
_CPU_MICRO_BATCH_SIZES = {"resnet18": 4, "siglip2": 1}
"""A whole batch would exhaust the memory, and delay Ctrl-C for minutes."""
_Result = TypeVar("_Result")


def compile_for_device(
    function: Callable[..., _Result], device: torch.device, mode: str = "default"
) -> Callable[..., _Result]:
    """Compile `function` for a GPU. On a CPU, compiling would take longer than it saves."""
    if device.type == "cpu":
        return function
    return torch.compile(function, dynamic=False, mode=mode)


class Trainer:
    def __init__(
        self,
        accelerator: Accelerator,
        policy: PolicyNetwork,
        dataset: TrainingDataset,
        manifest: Manifest,
        settings: TrainingConfig,
        directory: Path,
    ) -> None:
        self._accelerator = accelerator
        self._policy = policy
        self._dataset = dataset
        self._manifest = manifest
        self._settings = settings
        self._directory = directory
        if settings.sub_batch_size % accelerator.num_processes:
            raise ChronosError(
                f"A batch's {settings.sub_batch_size} new examples do not divide among "
                f"{accelerator.num_processes} processes. Change it with --set batch=N."
            )
        self._rows = slice(accelerator.process_index, None, accelerator.num_processes)
        self.steps = settings.compute_step_count(dataset.duration_s)
        self._frozen_from = round(settings.encoder_share * self.steps)
        # CUDA graphs ("reduce-overhead") are not used with gradient synchronization.
        mode = "reduce-overhead" if accelerator.num_processes == 1 else "default"
        model = accelerator.prepare(policy.train())
        self._compute_loss: Callable[..., Tensor] = compile_for_device(
            model, accelerator.device, mode
        )
        # Its results are reused in later steps, and a CUDA graph would overwrite them.
        self._preprocess = compile_for_device(self._augment_and_run_frozen, accelerator.device)
        self._parameters = [weights for weights in policy.parameters() if weights.requires_grad]
        self._pending_losses: deque[tuple[float, Tensor, Any]] = deque()
        """The step count, the loss on the host, and the event that ends its copy."""
        dtype = torch.bfloat16 if accelerator.mixed_precision == "bf16" else torch.float32
        self._optimizers = Optimizers(policy, settings, self.steps, dtype)
        self.completed_steps = 0
        if (directory / CHECKPOINT).exists():
            if not is_intact(directory / CHECKPOINT):
                raise ChronosError(
                    f"{directory / CHECKPOINT} is damaged, so training cannot resume. Remove that "
                    "file to train from the start."
                )
            checkpoint = torch.load(directory / CHECKPOINT, "cpu", weights_only=True)
            policy.load_state_dict(checkpoint["weights"])
            self._optimizers.load_state_dict(checkpoint["optimizers"])
            self.completed_steps = checkpoint["done"]

    def run_steps(self) -> Iterator[Progress]:
        """Run the remaining steps, yielding the progress. Each loss is the mean over processes."""
        yield from self._train_until(self._frozen_from, None)
        if self.completed_steps < self.steps:
            # A resumed run must find the encoder that the features came from.
            self._save_checkpoint()
            cache = FeatureCache(
                self._accelerator, self._policy, self._dataset, self._manifest, self._settings
            )
            # An encoder that is never trained gives every run the same features.
            features = cache.load_features(self._directory if self._frozen_from else None)
            yield from self._train_until(self.steps, features)
        if self._settings.encoder == "landmarks":
            round_to_half(self._policy)
        self._save_checkpoint()

    def _train_until(self, end: int, features: dict[str, Array] | None) -> Iterator[Progress]:
        """Run the steps before `end`, on cached `features` if given and otherwise on pixels."""
        sub_batches = SubBatchDataset(
            self._dataset, self._manifest, self._settings, self._rows, features
        )
        steps = range(self.completed_steps, end)
        echo_factor = self._settings.echo_factor
        next_save_s = time.monotonic() + _MIN_SAVE_INTERVAL_S
        prepare, worker_count = self._prepare_examples, self._get_worker_count()
        for batch in iter_batches(sub_batches, steps, echo_factor, prepare, worker_count):
            loss = yield from self._accumulate_gradients(batch)
            norm = torch.nn.utils.clip_grad_norm_(self._parameters, 1.0, foreach=True)
            self._optimizers.step(self.completed_steps)
            self.completed_steps += 1
            # A finite loss can have a gradient that is not, which corrupts the weights.
            self._queue_loss(self.completed_steps, torch.where(norm.isfinite(), loss, math.nan))
            yield from self._read_losses(_MAX_PENDING_LOSSES)
            if time.monotonic() > next_save_s:
                yield from self._read_losses()
                now_s = time.monotonic()
                self._save_checkpoint()
                saving_s = time.monotonic() - now_s
                next_save_s = now_s + max(saving_s / _MAX_SAVE_TIME_FRACTION, _MIN_SAVE_INTERVAL_S)
        yield from self._read_losses()

    def _accumulate_gradients(self, batch: Examples) -> Generator[Progress, None, Tensor]:
        """Accumulate a batch's gradients, in micro-batches if it is large, and return its loss."""
        accelerator = self._accelerator
        size = micro_batch_size = len(batch.actions)
        if accelerator.device.type == "cpu":
            micro_batch_size = _CPU_MICRO_BATCH_SIZES.get(self._settings.encoder, size)
        inputs = (*batch, *self._sample_noise())
        total_loss = torch.zeros((), device=accelerator.device)
        for start in range(0, size, micro_batch_size):
            rows = slice(start, start + micro_batch_size)
            fraction = min(micro_batch_size, size - start) / size
            loss = self._compute_loss(*pytree.tree_map(operator.itemgetter(rows), inputs))
            accelerator.backward(loss * fraction)
            total_loss.add_(loss.detach(), alpha=fraction)
            if rows.stop < size:
                self._queue_loss(self.completed_steps + rows.stop / size, loss.detach())
                yield from self._read_losses()
        return total_loss

    def _queue_loss(self, steps: float, loss: Tensor) -> None:
        """Start copying the mean of `loss` over the processes to the host, without waiting."""
        host_loss = self._accelerator.reduce(loss, "mean").to("cpu", non_blocking=True)
        copied = torch.get_device_module(loss.device).Event()
        copied.record()
        self._pending_losses.append((steps, host_loss, copied))

    def _read_losses(self, pending_count: int = 0) -> Iterator[Progress]:
        """Yield all but the newest `pending_count` losses. Raise ChronosError for a NaN."""
        while len(self._pending_losses) > pending_count:
            steps, host_loss, copied = self._pending_losses.popleft()
            copied.synchronize()
            if not math.isfinite(loss := float(host_loss)):
                raise ChronosError(
                    f"Loss is {loss} at step {math.ceil(steps)} with learning_rate="
                    f"{self._settings.learning_rate:g}. Reduce it with --set learning_rate=X."
                )
            yield Progress(steps, loss)

    def _prepare_examples(self, sub_batch: SubBatch) -> Examples:
        sub_batch = send_to_device(sub_batch, self._accelerator.device, non_blocking=True)
        with self._accelerator.autocast():
            return self._preprocess(sub_batch)

    def _augment_and_run_frozen(self, sub_batch: SubBatch) -> Examples:
        examples = sub_batch.augment_examples()
        return examples.replace_observed(self._policy.run_frozen(examples.observed))

    def _sample_noise(self) -> list[Tensor]:
        """Sample this step's noise and diffusion timesteps, stratified within each example."""
        settings, shape = self._settings, self._manifest.network
        rng = np.random.default_rng([settings.seed, self.completed_steps, 1])
        size = settings.batch, settings.draws
        noise = rng.standard_normal((*size, shape.horizon, shape.action_dim), np.float32)
        fraction = (np.arange(settings.draws) + rng.random(size)) / settings.draws
        timesteps = (fraction * shape.num_train_timesteps).astype(np.int64)
        device = self._accelerator.device
        tensors = [torch.from_numpy(array[self._rows]).contiguous() for array in (noise, timesteps)]
        if device.type == "cuda":
            tensors = [tensor.pin_memory() for tensor in tensors]
        return [tensor.to(device, non_blocking=True) for tensor in tensors]

    def _get_worker_count(self) -> int:
        """Return the loader worker count. On a CPU, workers would compete with the network."""
        if self._accelerator.device.type == "cpu":
            return 0
        return min(_MAX_GPU_LOADER_WORKERS, len(os.sched_getaffinity(0)))

    def _save_checkpoint(self) -> None:
        if self._accelerator.is_main_process:
            state = {
                "weights": self._policy.state_dict(),
                "optimizers": self._optimizers.state_dict(),
                "done": self.completed_steps,
            }
            # Writing to a file itself, torch would report a full disk as a RuntimeError.
            buffer = io.BytesIO()
            torch.save(state, buffer)
            with write_file_atomically(self._directory / CHECKPOINT) as path:
                path.write_bytes(buffer.getbuffer())
