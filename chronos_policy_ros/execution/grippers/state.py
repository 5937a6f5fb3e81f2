"""The width that a gripper is holding, across runs."""

import math

from chronos_policy_ros.config.gripper import Gripper

MATCH_FRACTION = 0.1
"""Two widths match if they differ by at most this fraction of the gripper's range."""


class GripperState:
    """A gripper that holds an object stays short of its command, and that gap is its force."""

    def __init__(self, gripper: Gripper) -> None:
        self._low, self._high = gripper.width_m
        self.measured_width: float | None = None
        self._sent_width: float | None = None
        self._min_error = math.inf
        """The smallest distance from `_sent_width` that has been measured since it was sent."""

    @property
    def held_width(self) -> float | None:
        """The width that leaves the gripper as it is: our last command, while that applies."""
        return self.measured_width if self._sent_width is None else self._sent_width

    def is_plausible(self, width: float) -> bool:
        margin = (self._high - self._low) / 2
        return self._low - margin <= width <= self._high + margin

    def on_command_sent(self, width: float) -> None:
        if width != self._sent_width:
            self._sent_width, self._min_error = width, math.inf

    def on_measurement(self, width: float, *, is_running: bool) -> None:
        self.measured_width = width
        if self._sent_width is None:
            return
        error = abs(width - self._sent_width)
        self._min_error = min(self._min_error, error)
        # Another node or a hand has moved the gripper away from our command.
        if not is_running and error > self._min_error + MATCH_FRACTION * (self._high - self._low):
            self._sent_width = None
