"""The cosine noise schedule, the training loss and DDIM sampling."""

import math
from itertools import accumulate, pairwise
from operator import mul
from typing import NamedTuple

import torch
from torch import Tensor

from chronos_policy_ros.config.model import NetworkShape
from chronos_policy_ros.model.transformer import DenoisingContext, Transformer


def compute_alpha_bars(timestep_count: int) -> list[float]:
    """Return the fraction of signal variance at each timestep (alpha-bar in DDPM)."""
    curve = [
        math.cos(math.pi / 2 * (step / timestep_count + 0.008) / 1.008) ** 2
        for step in range(timestep_count + 1)
    ]
    return list(accumulate((max(after / before, 0.001) for before, after in pairwise(curve)), mul))


def select_timesteps(shape: NetworkShape) -> list[int]:
    """Return the training timesteps that sampling visits, noisiest first.

    `leading` spacing ends at 0, as in the paper. `trailing` spacing starts at pure noise, so that
    sampling with one or two steps matches training.
    """
    total, count = shape.num_train_timesteps, shape.inference_steps
    if shape.step_spacing == "leading":
        return [index * total // count for index in reversed(range(count))]
    return [(index + 1) * total // count - 1 for index in reversed(range(count))]


def compute_loss(
    network: Transformer,
    context: DenoisingContext,
    clean: Tensor,
    noise: Tensor,
    step: Tensor,
    alpha_bars: Tensor,
) -> Tensor:
    """Return the mean absolute error of the clean actions that `network` estimates.

    `clean` is [batch, horizon, width], `noise` is [batch, noise samples, horizon, width], and
    `step` is [batch, noise samples]. `alpha_bars` is the result of `compute_alpha_bars`.
    """
    shape = network.shape
    alpha_bar = alpha_bars[step, None, None]
    noisy = alpha_bar.sqrt() * clean[:, None] / shape.noise_scale + (1 - alpha_bar).sqrt() * noise
    estimate: Tensor = network(context, noisy.flatten(1, 2), step)
    return (estimate.reshape(noisy.shape) * shape.noise_scale - clean[:, None]).abs().mean()


def build_sampling_schedule(shape: NetworkShape) -> list[tuple[Tensor, Tensor]]:
    """Return each sampling step's timestep and the three coefficients of `denoise`."""
    alpha_bars = compute_alpha_bars(shape.num_train_timesteps)
    steps = select_timesteps(shape)
    next_alpha_bars = [alpha_bars[step] for step in steps[1:]] + [1.0]
    rows = []
    for step, next_alpha_bar in zip(steps, next_alpha_bars, strict=True):
        noise_ratio = math.sqrt((1 - next_alpha_bar) / (1 - alpha_bars[step]))
        scale = 1.0 if step == steps[-1] else shape.noise_scale
        clean_ratio = noise_ratio * math.sqrt(alpha_bars[step]) / scale
        weights = (math.sqrt(next_alpha_bar) / scale, noise_ratio, clean_ratio)
        rows.append((torch.tensor([step]), torch.tensor(weights)))
    return rows


class PrefixTensors(NamedTuple):
    """Real-Time Chunking: the committed actions, and the weight of each."""

    actions: Tensor
    weights: Tensor


def denoise(
    network: Transformer,
    context: DenoisingContext,
    noisy: Tensor,
    step: tuple[Tensor, Tensor],
    prefix: PrefixTensors | None = None,
) -> Tensor:
    """Run one DDIM step. Actions are in units of `noise_scale` until after the last step."""
    index, weights = step
    clean = network(context, noisy, index) * network.shape.noise_scale
    if prefix:
        clean = clean + prefix.weights * (prefix.actions - clean)
    result: Tensor = weights[0] * clean.clamp(-1, 1) + weights[1] * noisy - weights[2] * clean
    return result
