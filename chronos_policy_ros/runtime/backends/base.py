"""The interface of an inference back end, and its error on a bundle's reference cases."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from chronos_policy_ros.array_types import Array, Floats
from chronos_policy_ros.runtime.bundle.bundle import ReferenceCases
from chronos_policy_ros.runtime.bundle.processing import NetworkInput
from chronos_policy_ros.runtime.policy import Prefix

FULL_PRECISION_TOLERANCE = 1e-4
"""The maximum RMS error in full precision, in normalized units."""
REDUCED_PRECISION_TOLERANCE = 0.02
"""The maximum RMS error in reduced precision: 1% of the action range."""


class Backend(Protocol):
    name: str
    tolerance: float

    def encode(self, camera: str, frame: Array) -> Any:
        """Run the time-independent stages on a frame's pixels or patch features."""

    def predict(
        self,
        inputs: Mapping[str, NetworkInput],
        action_times_s: Floats,
        noise: Floats,
        prefix: Prefix | None = None,
    ) -> Floats:
        """Return one normalized chunk. A camera's values are results of `encode`, one per slot."""


def run_case(backend: Backend, cases: ReferenceCases, index: int) -> Floats:
    """Return the back end's normalized chunk for the reference case at `index`."""
    inputs = cases.get_inputs(index)
    for name, network_input in inputs.items():
        is_camera = network_input.values.ndim > 2
        if is_camera:
            frames: Any = [backend.encode(name, frame) for frame in network_input.values]
            inputs[name] = network_input._replace(values=frames)
    return backend.predict(inputs, cases.action_times_s[index], cases.noise[index])


def compute_rms(errors: Floats) -> float:
    return float(np.sqrt(np.mean(np.square(errors))))


def to_percent_of_range(error: float) -> float:
    """Convert an error in normalized units to a percentage of their range, -1 to 1."""
    return round(50 * error, 3)


def compute_max_error(backend: Backend, cases: ReferenceCases) -> float:
    """Return the largest RMS error over `cases`, or NaN if any output contains NaN."""
    errors = [
        compute_rms(run_case(backend, cases, index) - expected)
        for index, expected in enumerate(cases.expected)
    ]
    return float(np.max(errors))
