"""The encoders and the transformer as one set of weights."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from chronos_policy_ros.config.model import EncoderShape, NetworkShape
from chronos_policy_ros.model import diffusion
from chronos_policy_ros.model.transformer import DenoisingContext, Observation, Transformer
from chronos_policy_ros.model.vision.backbones import build_encoder
from chronos_policy_ros.model.vision.base import ImageEncoder

_KEYPOINT_LOSS_WEIGHT = 0.5


def _compute_keypoint_loss(features: Tensor, labels: Tensor) -> Tensor:
    """Return the mean L1 error of the predicted positions. `labels` is [batch, slots, hues, 3]."""
    centres, is_present = labels[..., :2], labels[..., 2:]
    positions = features[..., -2 * labels.shape[2] :].reshape(centres.shape)
    return ((positions - centres).abs() * is_present).mean()


def build_encoders(shape: EncoderShape, sizes: Sequence[tuple[int, int]]) -> list[ImageEncoder]:
    """Build one encoder per camera, or a single shared one. `sizes` are (width, height)."""
    return [build_encoder(shape, size) for size in (sizes[:1] if shape.is_shared else sizes)]


class PolicyNetwork(nn.Module):
    _alpha_bars: Tensor

    def __init__(self, shape: NetworkShape, encoders: Sequence[ImageEncoder]) -> None:
        super().__init__()
        self.shape = shape
        self.network = Transformer(shape)
        self.encoders = nn.ModuleList(encoders)
        alpha_bars = torch.tensor(diffusion.compute_alpha_bars(shape.num_train_timesteps))
        self.register_buffer("_alpha_bars", alpha_bars, persistent=False)

    def get_encoder(self, camera: str) -> ImageEncoder:
        is_shared = len(self.encoders) == 1
        encoder = self.encoders[0 if is_shared else self.shape.cameras.index(camera)]
        assert isinstance(encoder, ImageEncoder)
        return encoder

    @torch.no_grad()
    def run_frozen(self, observed: Mapping[str, Observation]) -> dict[str, Observation]:
        """Run each encoder's frozen stage on frames. Features pass through unchanged."""
        return self._run_stage(observed, lambda encoder, frames: encoder.run_frozen(frames.float()))

    def build_context(
        self, observed: Mapping[str, Observation], action_times_s: Tensor, noise_samples: int = 1
    ) -> DenoisingContext:
        """Prepare a batch of requests for denoising, from the result of `run_frozen`."""
        encoded = self.run_trainable(observed)
        frames = [
            self.network.project_frames(name, encoded[name].values) for name in self.shape.cameras
        ]
        return self.network.build_context(encoded, frames, action_times_s, noise_samples)

    def run_trainable(self, observed: Mapping[str, Observation]) -> dict[str, Observation]:
        """Run each encoder's trainable stage on frames. Features pass through unchanged."""
        return self._run_stage(observed, lambda encoder, frames: encoder.run_trainable(frames))

    def _run_stage(
        self, observed: Mapping[str, Observation], stage: Callable[[ImageEncoder, Tensor], Tensor]
    ) -> dict[str, Observation]:
        """Apply `stage` to frames. A CPU skips masked ones, which do not affect the network."""
        result = dict(observed)
        for name in self.shape.cameras:
            frames, _, valid = observed[name]
            if frames.dim() != 5:
                continue
            encoder = self.get_encoder(name)
            # Indexing by a mask would wait for a GPU, and give the compiler a dynamic shape.
            can_skip = frames.is_cpu and not torch.compiler.is_compiling()
            if can_skip and self.shape.use_validity_masks and valid.any():
                indices = valid.flatten().nonzero()[:, 0]
                output = stage(encoder, frames.flatten(0, 1).index_select(0, indices))
                values = output.new_zeros((valid.numel(), *output.shape[1:]))
                values.index_copy_(0, indices, output)
            else:
                values = stage(encoder, frames.flatten(0, 1))
            result[name] = observed[name].replace_values(torch.unflatten(values, 0, valid.shape))
        return result

    def build_flat_context(self, tensors: Sequence[Tensor]) -> DenoisingContext:
        """Like `build_context`, from a flat list of tensors.

        Their order is: action times, each input's times and validity, state values, and the parts
        of each encoded frame.
        """
        shape = self.shape
        remaining = iter(tensors)
        action_times_s = next(remaining)
        timing = {name: (next(remaining), next(remaining)) for name in shape.inputs}
        values = {name: next(remaining) for name in shape.proprio_dims}
        # A camera's values are in its encoded frames, so its times are a placeholder.
        observed = {
            name: Observation(values.get(name, times_s), times_s, valid)
            for name, (times_s, valid) in timing.items()
        }
        parts = list(remaining)
        parts_per_frame = len(parts) // sum(map(shape.get_slot_count, shape.cameras))
        frames = [parts[i : i + parts_per_frame] for i in range(0, len(parts), parts_per_frame)]
        return self.network.build_context(observed, frames, action_times_s)

    def forward(
        self,
        observed: Mapping[str, Observation],
        action_times_s: Tensor,
        actions: Tensor,
        keypoint_labels: Mapping[str, Tensor],
        noise: Tensor,
        step: Tensor,
    ) -> Tensor:
        """Return the training loss. Axis 1 of `noise` and `step` indexes the noise samples."""
        encoded = self.run_trainable(observed)
        context = self.build_context(encoded, action_times_s, step.shape[1])
        loss = diffusion.compute_loss(self.network, context, actions, noise, step, self._alpha_bars)
        for camera, labels in keypoint_labels.items():
            keypoint_loss = _compute_keypoint_loss(encoded[camera].values, labels)
            loss = loss + _KEYPOINT_LOSS_WEIGHT * keypoint_loss
        return loss

    def predict(
        self,
        observed: Mapping[str, Observation],
        action_times_s: Tensor,
        noise: Tensor,
        steps: int | None = None,
    ) -> Tensor:
        """Denoise `noise` into normalized actions. `steps` defaults to `inference_steps`."""
        context = self.build_context(self.run_frozen(observed), action_times_s)
        shape = self.shape.model_copy(update={"inference_steps": steps} if steps else {})
        for index, weights in diffusion.build_sampling_schedule(shape):
            step = index.to(noise.device), weights.to(noise.device)
            noise = diffusion.denoise(self.network, context, noise, step)
        return noise
