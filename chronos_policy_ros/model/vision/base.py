"""An image encoder: [frames, height, width, 3] from 0 to 255, to [frames, patches, features]."""

from torch import Tensor, nn

from chronos_policy_ros.config.model import EncoderShape
from chronos_policy_ros.errors import ChronosError

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class ImageEncoder(nn.Module):
    """A frozen stage, then a trainable one. Training reuses the frozen stage's output."""

    feature_dim: int
    patch_grid: int

    def run_frozen(self, pixels: Tensor) -> Tensor:
        """Run the frozen stage. Its output has three axes per frame."""
        return pixels

    def run_trainable(self, frozen_output: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, pixels: Tensor) -> Tensor:
        return self.run_trainable(self.run_frozen(pixels))

    def complete_shape(self, shape: EncoderShape) -> EncoderShape:
        """Return `shape` with the configuration that rebuilds this encoder without a download."""
        return shape


def make_load_error(source: str | None) -> ChronosError:
    return ChronosError(
        f"Cannot load the image encoder '{source}'. Connect to huggingface.co, or name a "
        "directory with its `model.safetensors`: --set pretrained=DIRECTORY."
    )
