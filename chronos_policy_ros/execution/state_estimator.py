"""The executor's estimate of one arm's state."""

import math
from collections.abc import Callable

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.config.arms import Arm
from chronos_policy_ros.geometry.distance import Distance, StateSpace
from chronos_policy_ros.timing.history import Sample
from chronos_policy_ros.timing.units import SECOND

# Between two readings an arm moves at most this margin, plus its travel at twice the speed limit
# or at the speed of an external push.
_JUMP_MARGIN = Distance(0.01, 0.03)
_PUSH_SPEED = Distance(0.5, 2.0)
_MIN_NOISE = Distance(0.003, 0.012)
_SMOOTHING_S = 0.05
_AVERAGING_LENGTH = 16
_WRAP_TOLERANCE_RAD = 0.5


class StateEstimator:
    """Unwraps and smooths an arm's readings, and detects jumps and standstill."""

    def __init__(self, arm: Arm, space: StateSpace) -> None:
        limits = arm.limits
        self.space = space
        self._is_joint_space = arm.action == "joints"
        speed_rad_per_s = float(np.max(limits.get_angular_limit("speed_rad_per_s", space.joints)))
        self._max_speed = Distance(
            max(2 * limits.speed_m_per_s, _PUSH_SPEED.metres),
            max(2 * speed_rad_per_s, _PUSH_SPEED.radians),
        )
        self.reading: Floats = np.zeros(0)
        self.smoothed: Floats = self.reading
        self.capture_ns = 0
        self.motion_count = 0
        """Increments whenever the smoothed reading has moved by more than `noise`."""
        self.stationary_s = 0.0
        self._stationary_state: Floats = self.reading
        self._raw_reading: Floats = self.reading
        self._revolutions_rad: Floats | float = 0.0
        self._mean_step_m = self._mean_step_rad = 0.0
        self.noise = _MIN_NOISE
        """How far the smoothed reading of a stationary arm may vary."""
        self._mean_interval_s = 0.0
        self._sample_count = 0

    def add(
        self, sample: Sample, is_catching_up: Callable[[Floats], bool], *, was_interrupted: bool
    ) -> Distance | None:
        """Process a reading, and return its distance from the previous one if that is a jump.

        `is_catching_up` excuses a long step, as from a driver that repeats a value between updates.
        An interruption of the stream excuses none, since the driver may have been reconfigured.
        """
        interval_s = abs(sample.capture_ns - self.capture_ns) / SECOND
        self.capture_ns = sample.capture_ns
        if not self.reading.size:
            self._raw_reading = sample.value
            self._reset(sample.value)
            return None
        reading = self.space.align(self._unwrap(sample.value), self.reading)
        step = self.space.measure(reading, self.reading)
        # Messages that are stamped on arrival can come in a burst, with no time between them.
        travel_s = max(0 if was_interrupted else interval_s, self._mean_interval_s)
        max_m = self._max_speed.metres * travel_s + _JUMP_MARGIN.metres + 3 * self._mean_step_m
        max_rad = (
            self._max_speed.radians * travel_s + _JUMP_MARGIN.radians + 3 * self._mean_step_rad
        )
        self._update_means(min(step.metres, max_m), min(step.radians, max_rad), interval_s)
        if (step.metres > max_m or step.radians > max_rad) and not is_catching_up(reading):
            self._revolutions_rad = 0.0
            self._reset(sample.value)
            return step
        self.reading = reading
        gain = min(interval_s / _SMOOTHING_S, 1)
        self.smoothed = self.smoothed + gain * (reading - self.smoothed)
        if self.space.measure(self.smoothed, self._stationary_state).exceeds(self.noise):
            self._on_motion()
        else:
            self.stationary_s += interval_s
        return None

    def _reset(self, reading: Floats) -> None:
        self.reading = self.smoothed = reading
        self._on_motion()

    def _on_motion(self) -> None:
        self._stationary_state = self.smoothed
        self.motion_count += 1
        self.stationary_s = 0.0

    def _update_means(self, step_m: float, step_rad: float, interval_s: float) -> None:
        """Update the mean step, which is mostly sensor noise, and the mean interval."""
        self._sample_count += 1
        gain = 1 / min(self._sample_count, _AVERAGING_LENGTH)
        self._mean_step_m += gain * (step_m - self._mean_step_m)
        self._mean_step_rad += gain * (step_rad - self._mean_step_rad)
        self.noise = Distance(
            _MIN_NOISE.metres + self._mean_step_m / 2, _MIN_NOISE.radians + self._mean_step_rad / 2
        )
        self._mean_interval_s += gain * (min(interval_s, 0.1) - self._mean_interval_s)

    def _unwrap(self, raw: Floats) -> Floats:
        """Add the revolutions of joints that are reported within -pi to pi, or 0 to 2 pi."""
        if not self._is_joint_space:
            return raw
        previous, self._raw_reading = self._raw_reading, raw
        change = raw - previous
        if max(map(abs, change.tolist())) > math.pi:
            mean = (raw + previous) / 2
            is_at_wrap = np.minimum(np.abs(mean), np.abs(mean - math.pi)) < _WRAP_TOLERANCE_RAD
            has_wrapped = is_at_wrap & (np.abs(change) > math.pi)
            correction = np.where(has_wrapped, np.sign(change) * math.tau, 0)
            self._revolutions_rad = self._revolutions_rad - correction
        return raw + self._revolutions_rad
