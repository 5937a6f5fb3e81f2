"""Reduces a gripper's continuous width setpoint to the few commands that it is sent."""

from chronos_policy_ros.config.gripper import Gripper
from chronos_policy_ros.timing.units import MS

_STEADY_NS = 200 * MS
_STEADY_FRACTION = 0.1
_EPSILON_M = 1e-6


class GripperCommandFilter:
    """Passes a width that has changed by the deadband, or by less and has then been steady."""

    def __init__(self, gripper: Gripper) -> None:
        self._gripper = gripper
        self._sent_width: float | None = None
        self._steady_width = 0.0
        self._steady_since_ns = 0

    def update(self, now_ns: int, width: float) -> float | None:
        """Return the width to send now, or None."""
        low, high = self._gripper.width_m
        width = min(max(width, low), high)
        deadband_m = self._gripper.deadband_m
        if abs(width - self._steady_width) > _STEADY_FRACTION * deadband_m:
            self._steady_width, self._steady_since_ns = width, now_ns
        if self._sent_width is not None:
            is_steady = now_ns - self._steady_since_ns >= _STEADY_NS
            if abs(width - self._sent_width) < (_EPSILON_M if is_steady else deadband_m):
                return None
        self._sent_width = width
        self._steady_since_ns = now_ns
        return width
