"""The network's two encodings of physical time: rotary and additive."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_MIN_PERIOD_S = 0.1
_MAX_PERIOD_S = 2.0


def _compute_frequencies(count: int) -> Tensor:
    """Return `count` frequencies in radians per second, with logarithmically spaced periods."""
    ratio = _MAX_PERIOD_S / _MIN_PERIOD_S
    periods = [_MIN_PERIOD_S * ratio ** (j / max(count - 1, 1)) for j in range(count)]
    return torch.tensor([2 * math.pi / period for period in periods])


class RotaryEncoding(NamedTuple):
    cos: Tensor
    sin: Tensor
    rotation_90: Tensor

    def apply(self, heads: Tensor) -> Tensor:
        """Rotate adjacent channel pairs of [batch, heads, tokens, width]."""
        return (heads * self.cos + self._rotate_90(heads) * self.sin).to(heads.dtype)

    def _rotate_90(self, heads: Tensor) -> Tensor:
        if heads.is_cuda and torch.compiler.is_compiling():
            # Equivalent shifts, which the compiler fuses with the surrounding operations.
            previous_signs = functional.pad(self.rotation_90.diagonal(1), (1, 0))
            next_signs = functional.pad(self.rotation_90.diagonal(-1), (0, 1))
            return heads.roll(1, -1) * previous_signs + heads.roll(-1, -1) * next_signs
        return heads @ self.rotation_90


class Rope(nn.Module):
    """Converts times to rotations of the first `pairs` channel pairs. The rest are unchanged."""

    _frequencies: Tensor
    _rotation_90: Tensor

    def __init__(self, pairs: int, head_width: int) -> None:
        super().__init__()
        frequencies = torch.zeros(head_width)
        frequencies[: 2 * pairs] = _compute_frequencies(pairs).repeat_interleave(2)
        even = 2 * torch.arange(pairs)
        rotation_90 = torch.zeros(head_width, head_width)
        rotation_90[even, even + 1] = 1
        rotation_90[even + 1, even] = -1
        self.register_buffer("_frequencies", frequencies, persistent=False)
        self.register_buffer("_rotation_90", rotation_90, persistent=False)

    def forward(self, times_s: Tensor) -> RotaryEncoding:
        angles = times_s[:, None, :, None] * self._frequencies
        return RotaryEncoding(angles.cos(), angles.sin(), self._rotation_90)


class AddedTime(nn.Module):
    """The paper's AddTime: Fourier features of a time, as an embedding to add to its token."""

    _frequencies: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("_frequencies", _compute_frequencies(16), persistent=False)
        self.mlp = nn.Sequential(nn.Linear(32, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, times_s: Tensor) -> Tensor:
        angles = times_s[..., None] * self._frequencies
        embedding: Tensor = self.mlp(torch.cat([angles.sin(), angles.cos()], dim=-1))
        return embedding
