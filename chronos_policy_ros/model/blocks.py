"""The transformer's layers. Attribute names are those of the authors' checkpoints."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from chronos_policy_ros.model.time_encoding import RotaryEncoding

Memory = tuple[Tensor, Tensor]
"""The keys and values of the image tokens, for one block's cross-attention."""
_EPSILON = 1e-6


class TokenEncoding(NamedTuple):
    """The rotary encoding and attention bias of a token sequence."""

    rotation: RotaryEncoding | None
    bias: Tensor | None
    """Added to the attention scores where these tokens are the keys."""

    def rotate(self, heads: Tensor) -> Tensor:
        """Apply the rotary time encoding, if there is one, to queries or keys."""
        return self.rotation.apply(heads) if self.rotation else heads


class RmsNorm(nn.Module):
    """RMS normalization, computed in float32."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad:
            # Equivalent, with fewer memory passes. ONNX has this operator only from opset 23.
            return functional.rms_norm(x, self.weight.shape, self.weight.to(x.dtype), _EPSILON)
        x_float = x.float()
        mean_square = x_float.pow(2).mean(-1, keepdim=True)
        return (x_float / (mean_square + _EPSILON).sqrt() * self.weight).to(x.dtype)


class Mish(nn.Module):
    """Mish from basic operators, so that ONNX Runtime can constant-fold the step embeddings."""

    def forward(self, x: Tensor) -> Tensor:
        return x * functional.softplus(x).tanh()


class Mlp(nn.Module):
    def __init__(self, width: int, output_width: int, approximate: str) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, width)
        self.fc2 = nn.Linear(width, output_width)
        self.activation = nn.GELU(approximate)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.fc2(self.activation(self.fc1(x)))
        return result


def make_projector(input_width: int, width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(input_width, width),
        nn.GELU("tanh"),
        nn.Linear(width, width),
        nn.GELU("tanh"),
        nn.Linear(width, width),
    )


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q_norm = RmsNorm(width // heads)
        self.k_norm = RmsNorm(width // heads)

    def split_heads(self, x: Tensor) -> Tensor:
        """Reshape [batch, tokens, width] to [batch, heads, tokens, head width]."""
        return x.reshape(*x.shape[:2], self.heads, -1).transpose(1, 2)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        bias = None if bias is None else bias.to(query.dtype)
        if query.requires_grad and query.is_cpu:
            # With few tokens, the fused kernel's backward pass takes several times as long.
            scores = query @ key.mT / math.sqrt(query.shape[-1])
            output = (scores if bias is None else scores + bias).softmax(dim=-1) @ value
        else:
            output = functional.scaled_dot_product_attention(query, key, value, bias)
        return output.transpose(1, 2).flatten(2)


class SelfAttention(_Attention):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads)
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor, tokens: TokenEncoding) -> Tensor:
        query, key, value = self.qkv(x).chunk(3, dim=-1)
        query = tokens.rotate(self.q_norm(self.split_heads(query)))
        key = tokens.rotate(self.k_norm(self.split_heads(key)))
        result: Tensor = self.proj(self.attend(query, key, self.split_heads(value), tokens.bias))
        return result


class CrossAttention(_Attention):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads)
        self.q = nn.Linear(width, width)
        self.kv = nn.Linear(width, 2 * width)
        self.linear = nn.Linear(width, width)

    def project_kv(self, image_tokens: Tensor) -> Memory:
        """Project image tokens to keys and values. The keys are not yet rotated."""
        key, value = self.kv(image_tokens).chunk(2, dim=-1)
        return self.k_norm(self.split_heads(key)), self.split_heads(value)

    def forward(
        self, x: Tensor, tokens: TokenEncoding, kv: Memory, images: TokenEncoding
    ) -> Tensor:
        query = tokens.rotate(self.q_norm(self.split_heads(self.q(x))))
        result: Tensor = self.linear(self.attend(query, *kv, images.bias))
        return result


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1 = RmsNorm(width)
        self.norm2 = RmsNorm(width)
        self.norm3 = RmsNorm(width)
        self.attn = SelfAttention(width, heads)
        self.cross_attn = CrossAttention(width, heads)
        self.ff = Mlp(width, width, "none")

    def forward(
        self, x: Tensor, tokens: TokenEncoding, kv: Memory, images: TokenEncoding, has_image: Tensor
    ) -> Tensor:
        x = x + self.attn(self.norm1(x), tokens)
        x = x + has_image * self.cross_attn(self.norm2(x), tokens, kv, images)
        result: Tensor = x + self.ff(self.norm3(x))
        return result
