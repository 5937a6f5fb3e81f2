"""The image encoder factory, and all encoders but the default one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from chronos_policy_ros.config.model import EncoderShape
from chronos_policy_ros.model.vision.base import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    ImageEncoder,
    make_load_error,
)
from chronos_policy_ros.model.vision.spatial_softmax import SpatialSoftmaxEncoder

# Other configuration keys are dropped: `attn_implementation`, for one, imports code from the hub.
_ARCHITECTURE_KEYS = {
    *("dtype", "hidden_act", "num_channels"),
    *("depths", "embedding_size", "hidden_sizes", "layer_type"),
    *("downsample_in_bottleneck", "downsample_in_first_stage"),
    *("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers"),
    *("attention_dropout", "image_size", "layer_norm_eps", "patch_size", "vision_use_head"),
}


class KeypointEncoder(ImageEncoder):
    """Finds keypoints after subtracting a fixed background. Version 1 bundles use it."""

    background: Tensor

    def __init__(self, keypoints: int, size: tuple[int, int]) -> None:
        super().__init__()
        width, height = size
        self.feature_dim = 3 * keypoints
        self.patch_grid = 1
        self.register_buffer("background", torch.zeros(height, width, 3))
        self.maps = nn.Sequential(
            nn.Conv2d(3, 16, 4, stride=2, padding=1), nn.ReLU(), nn.Conv2d(16, keypoints, 1)
        )
        rows, columns = torch.meshgrid(
            torch.linspace(-1, 1, height // 2), torch.linspace(-1, 1, width // 2), indexing="ij"
        )
        grid = torch.stack([columns.flatten(), rows.flatten(), torch.ones(rows.numel())])
        self.register_buffer("_grid", grid, persistent=False)

    def run_trainable(self, frozen_output: Tensor) -> Tensor:
        foreground = ((frozen_output - self.background) / 64).permute(0, 3, 1, 2)
        maps = self.maps(foreground).float().permute(0, 2, 3, 1).flatten(1, 2)
        with torch.autocast(frozen_output.device.type, enabled=False):
            centred = maps - maps.mean(dim=1, keepdim=True)
            std = ((centred * centred).mean(dim=1, keepdim=True) + 1e-6).sqrt()
            moments = self.get_buffer("_grid") @ functional.relu(centred - 2 * std) / std
            mass = moments[:, 2:] + 1
            return torch.cat([3 * moments[:, :2] / mass, mass.log() - 4], dim=1).flatten(1)[:, None]


class _PretrainedEncoder(ImageEncoder):
    """A Hugging Face vision backbone, with the authors' preprocessing."""

    _image_size: int
    _mean: Tensor
    _std: Tensor
    vision: Any

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        """`mean` and `std` are per channel, for pixel values from 0 to 1."""
        super().__init__()
        # Buffers move with the weights. A CUDA graph cannot capture a copy from the host.
        self.register_buffer("_mean", torch.tensor(mean)[:, None, None], persistent=False)
        self.register_buffer("_std", torch.tensor(std)[:, None, None], persistent=False)

    def complete_shape(self, shape: EncoderShape) -> EncoderShape:
        return shape.model_copy(update={"config": self.vision.config.to_diff_dict()})

    def _preprocess(self, pixels: Tensor) -> Tensor:
        image = pixels.permute(0, 3, 1, 2) / 255
        if image.shape[2:] != (self._image_size, self._image_size):
            image = _resize(image, self._image_size)
        return (image - self._mean) / self._std


def _resize(image: Tensor, size: int) -> Tensor:
    """Resize bilinearly. It exports as MatMul, since ONNX Runtime 1.23 cannot resize on a GPU."""
    if not torch.compiler.is_exporting():
        return functional.interpolate(image, size, mode="bilinear", align_corners=True)
    for length in image.shape[2:]:
        distances = np.linspace(0, length - 1, size)[:, None] - np.arange(length)
        weights = np.maximum(1 - np.abs(distances), 0).astype(np.float32)
        image = (torch.from_numpy(weights) @ image).mT
    return image


class SiglipEncoder(_PretrainedEncoder):
    def __init__(self, shape: EncoderShape) -> None:
        super().__init__(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))
        self.vision = _load_backbone("SiglipVisionModel", shape, vision_use_head=False)
        config = self.vision.config
        self._image_size = config.image_size
        self.feature_dim = config.hidden_size
        self.patch_grid = config.image_size // config.patch_size

    def run_trainable(self, frozen_output: Tensor) -> Tensor:
        features: Tensor = self.vision(self._preprocess(frozen_output)).last_hidden_state
        return features


class ResNetEncoder(_PretrainedEncoder):
    _image_size = 224
    feature_dim = 512
    patch_grid = 7

    def __init__(self, shape: EncoderShape) -> None:
        super().__init__(IMAGENET_MEAN, IMAGENET_STD)
        self.vision = _load_backbone("ResNetModel", shape)

    def train(self, mode: bool = True) -> "ResNetEncoder":
        # A batch's frames are too correlated for batch norm, so its pretrained statistics stay.
        return super().train(False)

    def run_trainable(self, frozen_output: Tensor) -> Tensor:
        maps: Tensor = self.vision(self._preprocess(frozen_output)).last_hidden_state
        return maps.flatten(2).transpose(1, 2)


def _load_backbone(architecture: str, shape: EncoderShape, **options: Any) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model_class = getattr(transformers, architecture)

    def build_config(values: dict[str, Any]) -> Any:
        return model_class.config_class(
            **{key: values[key] for key in _ARCHITECTURE_KEYS & {*values}}
        )

    if shape.config:
        return model_class(build_config(shape.config))
    try:
        values = model_class.config_class.from_pretrained(shape.pretrained).to_dict()
        config = build_config(values | options)
        return model_class.from_pretrained(shape.pretrained, config=config)
    except OSError as error:
        raise make_load_error(shape.pretrained) from error


def build_encoder(shape: EncoderShape, size: tuple[int, int]) -> ImageEncoder:
    if shape.kind == "landmarks":
        return SpatialSoftmaxEncoder(shape.keypoints, size, shape.hues)
    if shape.kind == "keypoints":
        return KeypointEncoder(shape.keypoints, size)
    if shape.kind == "siglip2":
        return SiglipEncoder(shape)
    return ResNetEncoder(shape)
