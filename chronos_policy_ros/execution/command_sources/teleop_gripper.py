"""Maps a teleoperation trigger to a gripper's width, so that a takeover drops nothing."""

import numpy as np

from chronos_policy_ros.config.gripper import Gripper
from chronos_policy_ros.execution.grippers.state import MATCH_FRACTION, GripperState


class TeleopGripper:
    """After a takeover, the gripper keeps its width until the trigger has matched that width.

    From then on the width is a monotonic function of the trigger through that match, so a closing
    trigger never opens the gripper.
    """

    def __init__(self, gripper: Gripper, state: GripperState) -> None:
        self._state = state
        self._range = gripper.width_m
        self._tolerance = MATCH_FRACTION * (self._range[1] - self._range[0])
        self._deadband = gripper.deadband_m
        self.width: float | None = None
        """The width to command. It is None until the trigger has matched and then moved."""
        self._trigger: float | None = None
        self._match: tuple[float, float] | None = None
        """The trigger's value and the gripper's width when they matched."""

    @property
    def matched_width(self) -> float:
        """The gripper's width when the trigger matched it, from which `width` departs."""
        assert self._match
        return self._match[1]

    def reset(self) -> None:
        """Call it at each takeover."""
        self.width = self._match = None

    def on_trigger(self, trigger: float) -> None:
        low, high = self._range
        trigger = min(max(trigger, low), high)
        previous = trigger if self._trigger is None else self._trigger
        self._trigger = trigger
        if self._match is None:
            if self._state.held_width is None:
                return
            held = min(max(self._state.held_width, low), high)
            nearest = min(max(held, min(previous, trigger)), max(previous, trigger))
            if abs(nearest - held) > self._tolerance:
                return
            self._match = nearest, held
        matched_trigger, held = self._match
        if self.width is not None or abs(trigger - matched_trigger) > self._deadband:
            # The outer knots lie just beyond the range, because the match may be at its end.
            knots = [low - 1e-9, matched_trigger, high + 1e-9]
            self.width = float(np.interp(trigger, knots, [low, held, high]))
