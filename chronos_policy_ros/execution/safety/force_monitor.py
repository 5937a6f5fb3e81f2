"""One arm's force and torque limits, and the zero readings of its sensors."""

import math

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.config.arms import Limits
from chronos_policy_ros.execution.termination import Termination, TerminationReason
from chronos_policy_ros.sensors.wrench import TARE_NS, compute_resting_value
from chronos_policy_ros.timing.history import History, Sample

MAX_BIAS_FRACTION = 0.2
"""A persistent reading counts as sensor bias up to this fraction of the limit. The rest may be a
contact."""
# A load counts as released below both of these.
_RELEASED_N = 2.0
_RELEASED_FRACTION = 0.1
_CONTACT_FRACTION = 0.5
_Wrench = list[float]


class ForceMonitor:
    """Requires |reading - tare| <= limit and |reading - bias| <= limit, for force and torque.

    `tare` is the resting value before a run, which removes the tool's weight. It could hide a
    contact, so `bias`, the smallest reading since the launch, is a second zero.
    """

    def __init__(self, name: str, limits: Limits, *, tared: bool) -> None:
        self.name = name
        self.history = History(TARE_NS)
        self.reading: _Wrench = [0.0] * 6
        self.tare: _Wrench = [0.0] * 6
        self.bias: _Wrench = [0.0] * 6
        self._is_tared = tared
        self._limits = ((slice(0, 3), limits.force_n, "N"), (slice(3, 6), limits.torque_nm, "Nm"))
        self._min_norms = [math.inf, math.inf]

    def add(self, sample: Sample) -> None:
        self.history.add(sample.capture_ns, sample.value)
        self.reading = sample.value.tolist()
        if not self._is_tared:
            return
        for index, (columns, limit, _) in enumerate(self._limits):
            norm = math.hypot(*self.reading[columns])
            if norm < self._min_norms[index]:
                self._min_norms[index] = norm
                fraction = min(MAX_BIAS_FRACTION * limit / norm, 1) if norm else 1
                self.bias[columns] = [fraction * value for value in self.reading[columns]]

    def update_tare(self, now_ns: int) -> None:
        """Use the resting value, or the latest reading if a load has just been released."""
        if not self._is_tared:
            return
        resting = compute_resting_value(*self.history.to_arrays(), now_ns).tolist()
        is_released = math.hypot(*resting[:3]) - math.hypot(*self.reading[:3]) > _RELEASED_N
        self.tare = self.reading if is_released else resting

    @property
    def force_n(self) -> float:
        return math.dist(self.reading[:3], self.tare[:3])

    def check_limits(self, *zeros: _Wrench) -> Termination | None:
        for zero in zeros:
            for columns, limit, unit in self._limits:
                norm = math.dist(self.reading[columns], zero[columns])
                if norm > limit:
                    return Termination(
                        TerminationReason.FORCE,
                        f"{self.name}: {norm:.1f} {unit} is over the limit of {limit:g}. Free the "
                        "arm, or zero the sensor in its driver.",
                    )
        return None


class ContactLoad:
    """The load on an arm's sensors, projected on its direction at the start of a force hold."""

    def __init__(self, monitors: list[ForceMonitor], limits: Limits) -> None:
        released_fraction = min(_RELEASED_N / limits.force_n, _RELEASED_FRACTION)
        scale = 1 / np.repeat([limits.force_n, limits.torque_nm], 3)
        self._projections: list[tuple[ForceMonitor, Floats, float]] = []
        for monitor in monitors:
            zeros = np.array([monitor.tare, monitor.bias])
            loads = (np.array(monitor.reading) - zeros) * scale
            norms = np.hypot.reduce(loads, axis=1)
            # The hold came from another sensor, and this one may only measure a payload.
            if norms.max() < _CONTACT_FRACTION:
                continue
            weights = loads[np.argmax(norms)] / norms.max() * scale / released_fraction
            self._projections.append((monitor, weights, float((zeros @ weights).min())))

    @property
    def relative_load(self) -> float:
        """The largest remaining load. At 1 or less it counts as released."""
        loads = [weights.dot(one.reading) - zero for one, weights, zero in self._projections]
        return float(max(loads, default=0))
