"""Removes a teleoperation device's noise, which would lengthen the path and add corners to it."""

import math

from chronos_policy_ros.execution.trajectory.target_limiter import LimitedPart
from chronos_policy_ros.geometry.vectors import Vector, subtract_vectors

_TIME_CONSTANT_S = 0.025
_MAX_ERROR = {"m": 0.008, "rad": 0.02}
# Less noise than this fraction of `_MAX_ERROR` is not filtered.
_MIN_FRACTION = 0.1
_AMPLITUDE_GAIN = 0.05


class NoiseFilter:
    """A second-order low-pass filter whose output stays within the noise amplitude of its input.

    The amplitude is the input's mean second difference, so a clean device passes without lag.
    """

    def __init__(self, part: LimitedPart, initial_state: Vector) -> None:
        self._columns, self._limiter, self._unit = part
        self._input = initial_state[self._columns]
        self._stages = [self._input] * 2
        self._step = [0.0] * len(self._limiter.velocity)
        self._amplitude = 0.0

    def update(self, state: Vector, step_s: float) -> Vector:
        """Return the filtered columns of `state`, which follows the last one by `step_s`."""
        limiter, value = self._limiter, state[self._columns]
        step = limiter.subtract(value, self._input)
        limit = _MAX_ERROR[self._unit]
        amplitude = min(limiter.compute_norm(subtract_vectors(step, self._step)), limit)
        self._amplitude += _AMPLITUDE_GAIN * (amplitude - self._amplitude)
        self._input, self._step = value, step
        max_error = min(max(2 * self._amplitude - _MIN_FRACTION * limit, 0), limit)
        retention = math.exp(-step_s / _TIME_CONSTANT_S)
        output = value
        for index, previous in enumerate(self._stages):
            output = limiter.add(output, limiter.subtract(previous, output), retention)
            error = limiter.clip_norm(limiter.subtract(output, value), max_error)
            output = self._stages[index] = limiter.add(value, error, 1)
        return output
