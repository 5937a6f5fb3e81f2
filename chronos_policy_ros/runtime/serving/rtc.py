"""Real-Time Chunking (Black et al.): the weight of the previous chunk in the next one."""

import math

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.runtime.policy import Prefix


def compute_rtc_prefix(previous: Floats, executed_steps: float, delay_steps: float) -> Prefix:
    """Resample `previous`, [horizon, width], at the new chunk's steps, and weight each step."""
    steps = np.arange(len(previous))
    positions = steps + executed_steps
    shifted = np.stack([np.interp(positions, steps, column) for column in previous.T], 1)
    overlap = len(previous) - round(executed_steps)
    frozen = math.ceil(delay_steps)
    fraction = np.clip((overlap - steps) / max(overlap - frozen + 1, 1), 0, 1)
    weights = fraction * np.expm1(fraction) / (math.e - 1)
    return shifted.astype(np.float32), weights[:, None].astype(np.float32)
