"""The default image encoder: frozen early stages of ResNet-18, then a learned spatial softmax."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.model.blocks import Mlp
from chronos_policy_ros.model.vision.base import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    ImageEncoder,
    make_load_error,
)

_STAGE_CHANNELS = 128
_WIDTH = 48
_VALUES_PER_KEYPOINT = 3
_WEIGHTS = "model.safetensors"
_BATCH_NORM_EPSILON = 1e-5
_MIN_WINOGRAD_FRAMES = 12


class _ResidualBlock(nn.Module):
    def __init__(self, input_width: int, width: int) -> None:
        super().__init__()
        stride = width // input_width
        self.layer = nn.ModuleList(
            [nn.Conv2d(input_width, width, 3, stride, 1), nn.Conv2d(width, width, 3, 1, 1)]
        )
        self.shortcut = nn.Conv2d(input_width, width, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, maps: Tensor) -> Tensor:
        hidden = _convolve(self.layer[0], maps).relu_()
        return _convolve(self.layer[1], hidden).add_(self.shortcut(maps)).relu_()


def _should_use_winograd(maps: Tensor) -> bool:
    """Return whether to use NNPACK, which is up to twice as fast on float32 batches on a CPU."""
    if not maps.is_cpu or maps.dtype != torch.float32 or torch.compiler.is_compiling():
        return False
    return len(maps) >= _MIN_WINOGRAD_FRAMES and bool(torch._nnpack_available())


def _convolve(layer: Any, maps: Tensor) -> Tensor:
    if layer.stride == (1, 1) and _should_use_winograd(maps):
        return torch._nnpack_spatial_convolution(maps, layer.weight, layer.bias, layer.padding)
    result: Tensor = layer(maps)
    return result


def _apply_max_pool(maps: Tensor) -> Tensor:
    """Apply ResNet's max pooling. On a CPU, torch's spends most of its time on unused indices."""
    if not maps.is_cpu or torch.compiler.is_compiling():
        return functional.max_pool2d(maps, 3, 2, 1)
    for _ in range(2):
        even, odd = maps[:, :, ::2], maps[:, :, 1::2]
        maps = even.clone()
        maps[:, :, : odd.shape[2]].clamp_(min=odd)
        maps[:, :, 1:].clamp_(min=odd[:, :, : even.shape[2] - 1])
        maps = maps.mT
    return maps.contiguous(memory_format=torch.channels_last)


class ResNetStages(nn.Module):
    """ResNet-18 up to stride 8, with its batch norms folded into the convolutions."""

    _mean: Tensor
    _std: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("_mean", 255 * torch.tensor(IMAGENET_MEAN), persistent=False)
        self.register_buffer("_std", 255 * torch.tensor(IMAGENET_STD), persistent=False)
        self.stem = nn.Conv2d(3, 64, 7, 2, 3)
        widths = ((64, 64), (64, 64), (64, _STAGE_CHANNELS), (_STAGE_CHANNELS, _STAGE_CHANNELS))
        self.blocks = nn.Sequential(*(_ResidualBlock(*pair) for pair in widths))
        self.requires_grad_(False)

    def forward(self, pixels: Tensor) -> Tensor:
        """Map [frames, height, width, 3] pixels to channels-last feature maps."""
        # A CPU vectorizes an operation on whole rows, but not a broadcast over three channels.
        mean, std = (values.repeat(pixels.shape[2], 1) for values in (self._mean, self._std))
        image = ((pixels - mean) / std).permute(0, 3, 1, 2)
        maps = _apply_max_pool(self.stem(image)).relu_()
        if _should_use_winograd(maps):
            maps = maps.contiguous()
        features: Tensor = self.blocks(maps)
        return features.permute(0, 2, 3, 1)

    def load_pretrained(self, source: str) -> None:
        """Load the weights of a Hugging Face ResNet-18. `source` is a hub name or a directory."""
        from huggingface_hub import hf_hub_download

        try:
            is_local = Path(source).is_dir()
            path = Path(source, _WEIGHTS) if is_local else hf_hub_download(source, _WEIGHTS)
            tensors = {name.removeprefix("resnet."): t for name, t in load_file(path).items()}
        except (OSError, ValueError, SafetensorError) as error:
            raise make_load_error(source) from error
        try:
            self.load_state_dict(self._fold_batch_norms(tensors))
        except (KeyError, RuntimeError) as error:
            raise ChronosError(
                f"'{source}' is not a ResNet-18. Name one with --set pretrained=NAME, or omit it."
            ) from error

    def _fold_batch_norms(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        folded: dict[str, Tensor] = {}
        for name, module in self.named_modules():
            if not isinstance(module, nn.Conv2d):
                continue
            prefix = "embedder.embedder"
            if name != "stem":
                _, number, part = name.split(".", 2)
                stage, layer = divmod(int(number), 2)
                prefix = f"encoder.stages.{stage}.layers.{layer}.{part}"
            folded[f"{name}.weight"], folded[f"{name}.bias"] = nn.utils.fuse_conv_bn_weights(
                tensors[f"{prefix}.convolution.weight"],
                None,
                tensors[f"{prefix}.normalization.running_mean"],
                tensors[f"{prefix}.normalization.running_var"],
                _BATCH_NORM_EPSILON,
                tensors[f"{prefix}.normalization.weight"],
                tensors[f"{prefix}.normalization.bias"],
            )
        return folded


class SpatialSoftmaxEncoder(ImageEncoder):
    """Encodes a frame as keypoints, each with an x, a y and one appearance value.

    Each feature map cell regresses an offset, which gives sub-cell accuracy. The features end in
    one predicted position per hue bin, which training compares with the keypoint labels.
    """

    _grid: Tensor

    def __init__(self, keypoint_count: int, size: tuple[int, int], hue_bin_count: int = 0) -> None:
        super().__init__()
        keypoint_width = _VALUES_PER_KEYPOINT * keypoint_count
        self.feature_dim = keypoint_width + 2 * hue_bin_count
        self.patch_grid = 1
        self.stages = ResNetStages()
        self.maps = nn.Sequential(
            nn.Conv2d(_STAGE_CHANNELS, _WIDTH, 1),
            nn.ReLU(inplace=True),
            nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1),
            nn.ReLU(inplace=True),
        )
        self.scores = nn.Linear(_WIDTH, keypoint_count)
        self.votes = nn.Parameter(0.02 * torch.randn(keypoint_count, _WIDTH, _VALUES_PER_KEYPOINT))
        self.places = Mlp(keypoint_width, 2 * hue_bin_count, "tanh") if hue_bin_count else None
        width, height = (-(-side // 8) for side in size)
        rows, columns = torch.meshgrid(
            torch.linspace(-2, 2, height), torch.linspace(-2, 2, width), indexing="ij"
        )
        grid = torch.stack([columns, rows, torch.zeros_like(rows)], dim=-1).flatten(0, 1)
        self.register_buffer("_grid", grid, persistent=False)

    def run_frozen(self, pixels: Tensor) -> Tensor:
        maps: Tensor = self.stages(pixels)
        return maps

    def run_trainable(self, frozen_output: Tensor) -> Tensor:
        cells = self.maps(frozen_output.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(1, 2)
        scores = self.scores(cells).mT
        weights = (4 * scores.float()).softmax(dim=-1)
        # The offsets are linear in a cell's features, so those are averaged first.
        pooled = (weights @ cells).transpose(0, 1)
        offsets = (pooled @ self.votes).transpose(0, 1)
        with torch.autocast(frozen_output.device.type, enabled=False):
            features: Tensor = (weights @ self._grid + offsets).flatten(1)[:, None]
        if self.places:
            features = torch.cat([features, self.places(features).float()], dim=-1)
        return features
