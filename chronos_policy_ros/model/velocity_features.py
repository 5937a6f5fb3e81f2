"""Velocity features: each input's rate of change, extrapolated to each action time."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from chronos_policy_ros.config.model import NetworkShape
from chronos_policy_ros.model.blocks import make_projector

_DAMPING_S = 0.05
"""Damps the finite difference of samples closer than this, which is mostly noise."""
_TIME_SCALE = 4.0
"""Scales typical sample ages, a few tenths of a second, to about 1."""


class VelocityFeatures(nn.Module):
    """Embeds the newest samples, their velocities and their extrapolation for each action token.

    Rotary time affects only attention weights, from which a small network is slow to learn that
    position = last position + velocity * age, so that product is an input. A network without time
    encoding gets plain differences between samples.
    """

    def __init__(self, shape: NetworkShape) -> None:
        super().__init__()
        self._shape = shape
        self._is_timed = shape.positional_encoding != "index"
        width = 0
        for name in shape.velocity_inputs:
            size, older_count = shape.get_value_shape(name)[-1], shape.get_slot_count(name) - 1
            width += size + older_count * (size + 1)
            if self._is_timed:
                width += 1 + older_count * (size + 1)
                if name in shape.proprio_dims:
                    width += older_count * size
        self.projector = make_projector(width, shape.dim)

    def forward(self, inputs: Mapping[str, Sequence[Tensor]], token_times_s: Tensor) -> Tensor:
        """Return [batch, tokens, dim] embeddings for `token_times_s`, [batch, tokens].

        Each input has values, [batch, slots, width], times and a validity mask, oldest first.
        """
        _, frame_times_s, _ = inputs[self._shape.cameras[0]]
        parts = []
        for name in self._shape.velocity_inputs:
            values, times_s, valid = inputs[name]
            newest_s = times_s[:, -1:]
            mask = valid[:, :-1].to(values.dtype)
            deltas = (values[:, -1:] - values[:, :-1]) * mask[..., None]
            parts += [values[:, -1:], mask[:, None]]
            if not self._is_timed:
                parts.append(deltas.flatten(1)[:, None])
                continue
            gaps_s = (newest_s - times_s[:, :-1]) * mask
            inverse_gaps = gaps_s / (gaps_s**2 + _DAMPING_S**2)
            rates = (deltas * inverse_gaps[..., None]).flatten(1)[:, None]
            age_s = (token_times_s - newest_s)[..., None]
            parts += [rates, rates * age_s, _TIME_SCALE * age_s, _TIME_SCALE * gaps_s[:, None]]
            if name in self._shape.proprio_dims:
                # A moving camera's frame is ambiguous without the pose at its capture time.
                parts.append(rates * (frame_times_s[:, -1:] - newest_s)[..., None])
        token_count = token_times_s.shape[1]
        features = torch.cat([part.expand(-1, token_count, -1) for part in parts], dim=-1)
        embedding: Tensor = self.projector(features)
        return embedding
