"""The optimizers of a run and their learning-rate schedule."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import nn

from chronos_policy_ros.model.policy import PolicyNetwork
from chronos_policy_ros.model.vision.spatial_softmax import SpatialSoftmaxEncoder
from chronos_policy_ros.training.config import TrainingConfig

_MIN_HIDDEN_WIDTH = 32


class Muon(torch.optim.Optimizer):
    """Orthogonalized momentum (Jordan et al. 2024), at AdamW's update size.

    torch's implementation works in bfloat16, one matrix at a time. On a CPU without bfloat16
    that takes longer than the small preset's forward and backward pass together.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        # A frozen encoder's matrices have no gradient.
        matrices = [matrix for matrix in group["params"] if matrix.grad is not None]
        if not matrices:
            return
        for matrix in matrices:
            if not self.state[matrix]:
                self.state[matrix]["momentum_buffer"] = torch.zeros_like(matrix)
        gradients = [matrix.grad for matrix in matrices]
        momenta = [self.state[matrix]["momentum_buffer"] for matrix in matrices]
        torch._foreach_lerp_(momenta, gradients, 0.05)
        directions = torch._foreach_lerp(gradients, momenta, 0.95)
        torch._foreach_mul_(matrices, 1 - 0.01 * group["lr"])
        indices_by_shape = defaultdict(list)
        for index, matrix in enumerate(matrices):
            indices_by_shape[matrix.shape].append(index)
        for indices in indices_by_shape.values():
            stacked = torch.stack([directions[index] for index in indices])
            # The fused subtraction needs the parameters' dtype and strides.
            updates = stacked.flatten(2)
            updates.copy_(_orthogonalize(updates, group["dtype"]))
            step_size = 0.2 * math.sqrt(max(updates.shape[1:])) * group["lr"]
            targets = [matrices[index] for index in indices]
            torch._foreach_sub_(targets, updates.view_as(stacked).unbind(), alpha=step_size)


def _orthogonalize(matrices: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Run five Newton-Schulz iterations in `dtype` on [matrices, rows, columns]."""
    is_wide = matrices.shape[1] < matrices.shape[2]
    x: torch.Tensor = matrices.mT if is_wide else matrices
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    for _ in range(5):
        gram = x.mT @ x
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, x, polynomial, beta=3.4445)
    return x.mT if is_wide else x


def _get_hidden_matrices(policy: PolicyNetwork) -> list[torch.Tensor]:
    """Return the weight matrices between wide layers, except a pretrained encoder's."""
    modules = [
        policy.network,
        *(e for e in policy.encoders if isinstance(e, SpatialSoftmaxEncoder)),
    ]
    layers = (layer for part in modules for layer in part.modules())
    weights = (layer.weight for layer in layers if isinstance(layer, nn.Linear | nn.Conv2d))
    return [w for w in weights if w.requires_grad and min(w.shape[:2]) >= _MIN_HIDDEN_WIDTH]


class Optimizers:
    """AdamW as in the paper. With `optimizer=muon`, Muon updates the hidden layers' matrices."""

    def __init__(
        self, policy: PolicyNetwork, settings: TrainingConfig, steps: int, dtype: torch.dtype
    ) -> None:
        """`dtype` is the type in which this machine multiplies matrices fastest."""
        learning_rate, use_muon = settings.learning_rate, settings.optimizer == "muon"
        matrices = _get_hidden_matrices(policy) if use_muon else []
        muon_parameters = set(matrices)
        network_parameters = [p for p in policy.network.parameters() if p not in muon_parameters]
        trainable = [p for p in policy.encoders.parameters() if p.requires_grad]
        encoder_parameters = [p for p in trainable if p not in muon_parameters]
        groups: list[dict[str, Any]] = [
            {"params": network_parameters},
            {"params": encoder_parameters, "lr": learning_rate * settings.encoder_rate},
        ]
        betas = (0.9, 0.99) if use_muon else (0.95, 0.999)
        self._optimizers: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(groups, learning_rate, betas, weight_decay=1e-6, fused=True)
        ]
        if matrices:
            self._optimizers.append(Muon(matrices, {"lr": learning_rate, "dtype": dtype}))
        self._peak_rates = [
            group["lr"] for optimizer in self._optimizers for group in optimizer.param_groups
        ]
        self._warmup_steps, self._steps = settings.warmup_steps, steps

    def step(self, step: int) -> None:
        warmup = min((step + 1) / (self._warmup_steps + 1), 1)
        lr_scale = warmup * math.cos(math.pi / 2 * step / self._steps) ** 2
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        for group, peak in zip(groups, self._peak_rates, strict=True):
            group["lr"] = peak * lr_scale
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def state_dict(self) -> list[dict[str, Any]]:
        return [optimizer.state_dict() for optimizer in self._optimizers]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        for optimizer, state in zip(self._optimizers, states, strict=True):
            optimizer.load_state_dict(state)
