"""Detection of a camera that repeats one image while an arm moves, in bags and in live data."""

from collections.abc import Iterable

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.messages import StreamHealth
from chronos_policy_ros.sensors.reader import MIN_VISIBLE_MOTION
from chronos_policy_ros.timing.units import MS

# An image captured this long after a visible motion must show it, despite any residual stamp bias.
_VISIBLE_AFTER_NS = 100 * MS


def is_camera_frozen(unchanged_ns: int, max_age_ns: int, arm_states: Iterable[Floats]) -> bool:
    """Return whether images were identical for over `max_age_ns` while an arm visibly moved.

    `arm_states` holds each arm's [N, D] poses or joint positions during the `unchanged_ns`.
    """
    return unchanged_ns > max_age_ns and any(map(_has_visible_motion, arm_states))


def _has_visible_motion(states: Floats) -> bool:
    # The absolute value makes the quaternions q and -q equal.
    return len(states) > 0 and bool(np.ptp(np.abs(states), axis=0).max() > MIN_VISIBLE_MOTION)


class FrozenCameraDetector:
    """Applies `is_camera_frozen` to the health reports of one live camera."""

    def __init__(self, max_age_ns: int) -> None:
        self._max_age_ns = max_age_ns
        self._unchanged_since_ns: int | None = None
        self._states: Floats = np.zeros((2, 0))
        """The arm state at the first identical image, and the latest one up to `_motion_ns`."""
        self._motion_ns: int | None = None

    def update(self, health: StreamHealth, state: Floats, state_capture_ns: int) -> bool:
        """Return whether the camera is frozen. `state` [D] concatenates the arms' newest states."""
        if health.unchanged_since_ns != self._unchanged_since_ns:
            self._unchanged_since_ns, self._motion_ns = health.unchanged_since_ns, None
            self._states = np.stack([state, state])
        elif self._motion_ns is None:
            self._states[1] = state
            if _has_visible_motion(self._states):
                self._motion_ns = state_capture_ns
        elif health.newest_ns > self._motion_ns + _VISIBLE_AFTER_NS:
            unchanged_ns = health.newest_ns - health.unchanged_since_ns
            return is_camera_frozen(unchanged_ns, self._max_age_ns, [self._states])
        return False
