"""The Franka Hand, which is only ever opened or closed.

Its `gripper_action` makes every narrower goal a grasp, and releases unless the fingers stop within
5 mm of that goal. So its `grasp` action is used instead, with a tolerance as wide as the hand.
"""

from collections.abc import Mapping
from typing import Any

from chronos_policy_ros.config.gripper import Gripper
from chronos_policy_ros.execution.controllers.base import ControllerInfo
from chronos_policy_ros.execution.grippers.base import ActionGripper, GripperGoal

STROKE_M = 0.08
# A move beyond the width found by homing fails, and that can be a little short of the stroke.
_OPEN_M = 0.078
_CLOSING_MARGIN_M, _OPENING_MARGIN_M = 0.01, 0.015


class FrankaHand(ActionGripper):
    """Closes when the width falls, and opens when it rises well beyond what the hand holds.

    No fixed threshold would do: labels from the measured width fall only to the object's size.
    """

    preempts = False
    supports_speed = True

    def __init__(self, config: Gripper) -> None:
        super().__init__(config)
        self._max_width_m = self._to_finger_distance_m(config.width_m[1])
        self._open_m = min(self._max_width_m, _OPEN_M)
        self._closed = False
        self._extreme_m = self._max_width_m
        """The maximum commanded width since it opened, or the minimum since it closed."""
        self._measured_m = 0.0

    @classmethod
    def matches(cls, name: str, types: Mapping[str, str]) -> bool:
        return types.get(_get_sibling_action(name, "grasp"), "").endswith("/action/Grasp")

    @property
    def actions(self) -> tuple[str, ...]:
        action = str(self.config.action)
        return _get_sibling_action(action, "grasp"), _get_sibling_action(action, "move")

    def find_error(self, info: ControllerInfo) -> str | None:
        if self._max_width_m > 1.1 * STROKE_M:
            return (
                f"opens to {STROKE_M} m, and `width_m` asks for {self._max_width_m:g}. Its "
                "commands are half the width: set `command_scale: 0.5` and `width_m: [0, 0.08]`."
            )
        return None

    def on_feedback(self, feedback: Any) -> None:
        self._measured_m = feedback.current_width

    def make_goal(self, width: float) -> GripperGoal:
        self._update_closed(self._to_finger_distance_m(width))
        grasp, move = self.actions
        speed = self.config.speed_m_per_s
        if not self._closed:
            return GripperGoal(move, {"width": self._open_m, "speed": speed})
        fields = {
            "width": 0.0,
            "speed": speed,
            "force": self.config.max_effort_n,
            "epsilon.inner": STROKE_M,
            "epsilon.outer": STROKE_M,
        }
        return GripperGoal(grasp, fields)

    def _update_closed(self, width_m: float) -> None:
        if self._closed:
            self._extreme_m = min(self._extreme_m, width_m)
            toggles = width_m >= self._compute_opening_threshold_m()
        else:
            self._extreme_m = max(self._extreme_m, width_m)
            toggles = width_m <= self._extreme_m - _CLOSING_MARGIN_M
        if toggles:
            self._closed = not self._closed
            self._extreme_m = width_m

    def _compute_opening_threshold_m(self) -> float:
        """Return the commanded width at which a closed hand opens."""
        held_m = max(self._extreme_m, self._measured_m)
        beyond_object_m = min(held_m + _OPENING_MARGIN_M, (held_m + self._max_width_m) / 2)
        beyond_noise_m = self._extreme_m + _CLOSING_MARGIN_M
        return min(max(beyond_object_m, beyond_noise_m), self._open_m)

    def _to_finger_distance_m(self, width: float) -> float:
        # `command_scale` gives one finger's position, which is what `gripper_action` takes.
        return 2 * self.scale_width(width)


def _get_sibling_action(action: str, name: str) -> str:
    return f"{action.rpartition('/')[0]}/{name}"
