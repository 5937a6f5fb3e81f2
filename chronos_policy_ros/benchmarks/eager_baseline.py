"""The inference benchmarks' baseline: the same weights in eager float32 torch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from chronos_policy_ros.array_types import Array
from chronos_policy_ros.model.policy import PolicyNetwork
from chronos_policy_ros.model.torch_backend import load_policy
from chronos_policy_ros.model.transformer import Observation
from chronos_policy_ros.runtime.bundle.bundle import Bundle, ReferenceCases


def make_eager_baseline(bundle: Bundle, cases: ReferenceCases, device: str) -> Callable[[], Tensor]:
    """Return the baseline: a function that runs the first reference case in eager float32."""
    return partial(predict_cases, load_policy(bundle).to(device), cases, slice(1), device)


@torch.inference_mode()
def predict_cases(policy: PolicyNetwork, cases: ReferenceCases, rows: slice, device: str) -> Tensor:
    """Return the chunks of the `rows` of `cases` on the host. `policy` must be on `device`."""

    def load_rows(array: Array) -> Tensor:
        return torch.tensor(array[rows], device=device)

    observed = {name: Observation(*map(load_rows, item)) for name, item in cases.inputs.items()}
    return policy.predict(observed, load_rows(cases.action_times_s), load_rows(cases.noise)).cpu()
