"""The torch back end. On a GPU, frame encoding and sampling are one CUDA graph each."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from chronos_policy_ros.array_types import Array, Floats
from chronos_policy_ros.console import stderr_console
from chronos_policy_ros.model import diffusion
from chronos_policy_ros.model.cuda_graphs import GraphedFunction, TensorFunction
from chronos_policy_ros.model.policy import PolicyNetwork, build_encoders
from chronos_policy_ros.runtime.backends.base import (
    FULL_PRECISION_TOLERANCE,
    REDUCED_PRECISION_TOLERANCE,
    compute_max_error,
    run_case,
)
from chronos_policy_ros.runtime.bundle.bundle import (
    MANIFEST,
    WEIGHTS,
    Bundle,
    make_damaged_file_error,
)
from chronos_policy_ros.runtime.bundle.processing import NetworkInput, flatten_inputs
from chronos_policy_ros.runtime.policy import Prefix

_MIN_LARGE_WIDTH = 256


def load_policy(bundle: Bundle) -> PolicyNetwork:
    manifest = bundle.manifest
    # Without its `config`, the encoder would be downloaded from a source that the bundle chooses.
    if manifest.encoder and manifest.encoder.is_shared and not manifest.encoder.config:
        raise make_damaged_file_error(bundle.path / MANIFEST)
    encoders = build_encoders(manifest.encoder, manifest.image_sizes) if manifest.encoder else []
    policy = PolicyNetwork(manifest.network, encoders)
    try:
        policy.load_state_dict(load_file(bundle.path / WEIGHTS))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise make_damaged_file_error(bundle.path / WEIGHTS) from error
    return policy.eval()


def _to_tensor(value: Array | Tensor) -> Tensor:
    # torch rejects negative strides, and warns of a read-only array.
    return value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))


class TorchBackend:
    """Runs on the GPU if torch has one.

    There a large model is compiled, and runs in float16 if it then passes all its reference cases.
    A small model gains nothing from either.
    """

    def __init__(self, bundle: Bundle, threads: int) -> None:
        torch.set_num_threads(threads)
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self.name = f"torch-{self._device}"
        self._shape = bundle.manifest.network
        self._steps = [
            (index.to(self._device), weights.to(self._device))
            for index, weights in diffusion.build_sampling_schedule(self._shape)
        ]
        if self._device == "cpu" or self._shape.dim < _MIN_LARGE_WIDTH:
            self._load(bundle, half=False, compiled=False)
            return
        try:
            self._load_fastest(bundle, compiled=True)
        except torch._dynamo.exc.TorchDynamoException as error:
            cause = " ".join(str(error).partition("\n\n")[0].split())
            stderr_console.print(
                f"torch cannot compile for this GPU, so the model runs slower ({cause}). "
                "It needs Triton, a C compiler and Python's headers."
            )
            self._load_fastest(bundle, compiled=False)

    def _load_fastest(self, bundle: Bundle, *, compiled: bool) -> None:
        cases = bundle.load_cases()
        # An imported model has only random reference cases, which cannot validate float16.
        if "imported" not in bundle.manifest.record:
            self._load(bundle, half=True, compiled=compiled)
            if compute_max_error(self, cases) <= REDUCED_PRECISION_TOLERANCE:
                return
        self._load(bundle, half=False, compiled=compiled)
        # The first request triggers compilation.
        run_case(self, cases, 0)

    def _load(self, bundle: Bundle, *, half: bool, compiled: bool) -> None:
        self.half = half
        self.compiled = compiled
        self.tolerance = REDUCED_PRECISION_TOLERANCE if half else FULL_PRECISION_TOLERANCE
        self._policy = load_policy(bundle).to(self._device).requires_grad_(False)
        camera = self._shape.cameras[0]
        blank = torch.zeros(1, 1, *self._shape.get_value_shape(camera), device=self._device)
        self._part_shapes = [
            part.shape for part in self._policy.network.project_frames(camera, blank)
        ]
        if half:
            # Only matrix products use float16. Times, angles, norms and DDIM sums stay float32.
            for module in self._policy.modules():
                if isinstance(module, nn.Linear | nn.Conv2d):
                    module.half()
        if compiled:
            # All blocks share one compilation. Compiling the whole loop would take minutes.
            for block in self._policy.network.blocks:
                block.compile(dynamic=False)
        self._encoders = {
            camera: self._wrap_for_device(partial(self._encode_frame, camera))
            for camera in self._shape.cameras
        }
        self._sampler = self._wrap_for_device(self._sample)

    def encode(self, camera: str, frame: Array) -> list[Tensor]:
        return [self._encoders[camera]([_to_tensor(frame)])]

    def predict(
        self,
        inputs: Mapping[str, NetworkInput],
        action_times_s: Floats,
        noise: Floats,
        prefix: Prefix | None = None,
    ) -> Floats:
        arrays = flatten_inputs(self._shape, inputs, action_times_s, noise, prefix)
        chunks = self._sampler([_to_tensor(array) for array in arrays])
        return np.asarray(chunks[0].cpu().numpy())

    def _wrap_for_device(self, function: TensorFunction) -> TensorFunction:
        if self._device == "cpu":
            return function
        return GraphedFunction(self._use_precision()(function))

    @contextmanager
    def _use_precision(self) -> Iterator[None]:
        # By default cuDNN runs float32 convolutions in TF32, with a 10-bit mantissa.
        with (
            torch.autocast("cuda", torch.float16, enabled=self.half, cache_enabled=False),
            torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        ):
            yield

    def _encode_frame(self, camera: str, tensors: Sequence[Tensor]) -> Tensor:
        """Return a frame's parts as one tensor, so that a request needs one copy per frame."""
        (frame,) = tensors
        features = frame[None].float()
        if frame.dim() == 3:
            features = self._policy.get_encoder(camera)(features)
        parts = self._policy.network.project_frames(camera, features[None])
        return torch.cat([part.flatten() for part in parts])

    def _split_frame(self, frame: Tensor) -> list[Tensor]:
        pieces = torch.split(frame, [shape.numel() for shape in self._part_shapes])
        return [p.reshape(shape) for p, shape in zip(pieces, self._part_shapes, strict=True)]

    def _sample(self, tensors: Sequence[Tensor]) -> Tensor:
        *observed, noisy, actions, weights = tensors
        frame_count = sum(map(self._shape.get_slot_count, self._shape.cameras))
        parts = [part for frame in observed[-frame_count:] for part in self._split_frame(frame)]
        context = self._policy.build_flat_context([*observed[:-frame_count], *parts])
        prefix = diffusion.PrefixTensors(actions, weights)
        for step in self._steps:
            noisy = diffusion.denoise(self._policy.network, context, noisy, step, prefix)
        return noisy
