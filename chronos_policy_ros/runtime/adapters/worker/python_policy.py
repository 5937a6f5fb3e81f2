"""Worker side of a user-defined policy class."""

import sys
from pkgutil import resolve_name
from typing import Any

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.runtime.adapters.worker.protocol import Packet
from chronos_policy_ros.timing.history import SampleWindow

_DECLARED_ATTRIBUTES = ("streams", "action_period_s", "horizon")


class PythonWorkerPolicy:
    def __init__(self, directory: str, name: str, arguments: dict[str, Any]) -> None:
        """Instantiate the `module:Class` in `name`, searching `directory` first."""
        sys.path.insert(0, directory)
        self._policy = resolve_name(name)(**arguments)
        for member in (*_DECLARED_ATTRIBUTES, "predict"):
            if not hasattr(self._policy, member):
                raise ChronosError(f"the class has no `{member}`. Add it.")
        # Convert NumPy values to Python types, which JSON can serialize.
        self.declaration = {
            member: np.asarray(getattr(self._policy, member)).tolist()
            for member in _DECLARED_ATTRIBUTES
        }

    def predict(self, request: Packet) -> Floats:
        if request.fields["reset"] and hasattr(self._policy, "reset"):
            self._policy.reset()
        samples = {
            name: SampleWindow(
                *(request.arrays[f"{name}.{field}"] for field in SampleWindow._fields)
            )
            for name in self._policy.streams
        }
        actions = self._policy.predict(samples, request.arrays["times_ns"])
        try:
            return np.asarray(actions, np.float64)
        except (TypeError, ValueError) as error:
            raise ChronosError(
                f"`predict` returned a {type(actions).__name__} that is not a numeric array. "
                "Return a NumPy array with one row for each action time."
            ) from error
