"""Image augmentation: shift, roll, lighting changes and random rectangles as distractors.

Parameters are sampled on the host, and applied to a whole batch on the training device.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from chronos_policy_ros.array_types import Array
from chronos_policy_ros.config.streams import Stream
from chronos_policy_ros.sensors.camera.stream import ImageStream

_MAX_SHIFT = 0.06
"""As a fraction of the image side."""
_MAX_ROLL_DEGREES = 2.0
_BRIGHTNESS_JITTER = 0.3
_COLOUR_JITTER = 0.12
_MAX_DISTRACTORS = 3
_DISTRACTOR_SIDES = (0.025, 0.17)


class Augmentations(NamedTuple):
    """One transform per example, for all of its images, so that it adds no motion."""

    affine: Tensor
    """[examples, 2, 3], from an output pixel's (x, y, 1) to its input position."""
    boxes: Tensor
    """[examples, distractors, 4]: left, top, right and bottom. An unused box is empty."""
    colours: Tensor
    """[examples, distractors, 3]"""
    gain: Tensor
    """[examples, 3]"""

    def apply(self, images: Tensor) -> Tensor:
        """Transform uint8 `images`, [examples, slots, height, width, 3], on their device."""
        count, slot_count, height, width, _ = images.shape
        x = torch.arange(width, device=images.device)
        y = torch.arange(height, device=images.device)[:, None]
        # Not a matrix product, which autocast would round to bfloat16.
        source_x, source_y = (
            row[:, 0] * x + (row[:, 1] * y + row[:, 2])
            for row in self.affine[..., None, None].unbind(1)
        )
        grid = torch.stack([(2 * source_x + 1) / width, (2 * source_y + 1) / height], dim=-1) - 1
        planes = images.permute(0, 1, 4, 2, 3).reshape(count, -1, height, width).float()
        output = functional.grid_sample(planes, grid, padding_mode="border", align_corners=False)
        output = output.reshape(count, slot_count, 3, height, width)
        for index in range(_MAX_DISTRACTORS):
            left, top, right, bottom = self.boxes[:, index, :, None, None, None, None].unbind(1)
            mask = ((left <= x) & (x < right)).float() * ((top <= y) & (y < bottom)).float()
            output.lerp_(self.colours[:, None, index, :, None, None], mask)
        output = output.mul_(self.gain[:, None, :, None, None]).round_().clamp_(max=255)
        return torch.stack(output.to(torch.uint8).unbind(2), dim=-1)


def sample_augmentations(
    images: Array, rngs: Sequence[np.random.Generator], trained: Stream, probability: float
) -> Augmentations:
    """Sample transforms for `images`, [examples, slots, H, W, 3], with one generator per example.

    An example is augmented with `probability`, and otherwise gets the identity. `trained` tells
    depth, which the robot file may not state.
    """
    is_depth = isinstance(trained, ImageStream) and trained.kind == "depth"
    return _stack_parameters(
        [
            _sample_parameters(window[-1], rng, is_depth)
            if rng.random() < probability
            else _make_identity_parameters()
            for window, rng in zip(images, rngs, strict=True)
        ]
    )


def maybe_augment_images(
    images: Array, rng: np.random.Generator, trained: Stream, probability: float
) -> Array:
    """With `probability`, apply one random transform to all `images`, [N, H, W, 3]."""
    augmentations = sample_augmentations(images[None], [rng], trained, probability)
    return augmentations.apply(torch.tensor(images[None]))[0].numpy()


def augment_images(images: Array, rng: np.random.Generator, *, is_depth: bool) -> Array:
    """Apply one random transform to all `images`, [N, H, W, 3]."""
    augmentations = _stack_parameters([_sample_parameters(images[-1], rng, is_depth)])
    return augmentations.apply(torch.tensor(images[None]))[0].numpy()


def _make_identity_parameters() -> list[Array]:
    boxes, colours = np.zeros((_MAX_DISTRACTORS, 4)), np.zeros((_MAX_DISTRACTORS, 3))
    return [np.eye(2, 3), boxes, colours, np.ones(3)]


def _sample_parameters(image: Array, rng: np.random.Generator, is_depth: bool) -> list[Array]:
    """Return one row of each `Augmentations` field. A depth distractor has a value of `image`."""
    _, boxes, colours, gain = _make_identity_parameters()
    height, width = image.shape[:2]
    size = np.array((width, height))
    # A roll blurs, so half of the images are not rolled and stay as sharp as live ones.
    roll_degrees = rng.uniform(-_MAX_ROLL_DEGREES, _MAX_ROLL_DEGREES) if rng.random() < 0.5 else 0.0
    transform = cv2.getRotationMatrix2D((width / 2, height / 2), roll_degrees, 1)
    transform[:, 2] += np.round(rng.uniform(-_MAX_SHIFT, _MAX_SHIFT, 2) * size)
    for index in range(rng.integers(_MAX_DISTRACTORS + 1)):
        sides = np.ceil(rng.uniform(*_DISTRACTOR_SIDES, 2) * size).astype(int)
        corner = rng.integers(size - sides + 1)
        boxes[index] = *corner, *(corner + sides)
        colours[index] = rng.integers(256, size=3)
        if is_depth:
            colours[index] = image[rng.integers(height), rng.integers(width)]
    if not is_depth:
        brightness = rng.uniform(1 - _BRIGHTNESS_JITTER, 1 + _BRIGHTNESS_JITTER)
        gain = brightness * rng.uniform(1 - _COLOUR_JITTER, 1 + _COLOUR_JITTER, 3)
    return [cv2.invertAffineTransform(transform), boxes, colours, gain]


def _stack_parameters(rows: Sequence[Sequence[Array]]) -> Augmentations:
    fields = zip(*rows, strict=True)
    return Augmentations(*(torch.from_numpy(np.array(field, np.float32)) for field in fields))
