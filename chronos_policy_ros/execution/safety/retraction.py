"""Retracts a target along its past path until the arm exerts no force."""

import math
from typing import Protocol

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.execution.safety.force_monitor import ContactLoad
from chronos_policy_ros.execution.safety.target_history import SPACING_M, ReturnRoute, TargetHistory
from chronos_policy_ros.execution.state_estimator import StateEstimator
from chronos_policy_ros.geometry.distance import DistanceLimit, StateSpace, compute_travel_m

# The target moves toward the waypoint this far ahead, which also keeps the retraction slow.
_LOOKAHEAD_M = 0.005
# Each sign of progress allows this much more travel.
_INCREMENT_M = 0.01
_PROGRESS_TIMEOUT_S = 0.5
_AT_ARM_M = 0.002
_MIN_PROGRESS_M = 0.001


class RetractionGoal(Protocol):
    """Decides how far a retraction goes. It cannot influence the direction."""

    def is_reached(self, target: Floats) -> bool: ...

    def has_progressed(self) -> bool:
        """Return whether there is new evidence that retracting helps."""


class UnloadContact:
    """Reached when the force has gone. `state` is None if the readings cannot be trusted."""

    def __init__(self, contact: ContactLoad, state: StateEstimator | None) -> None:
        self._contact = contact
        self._state = state
        self._min_load = math.inf
        self._motion_count = state.motion_count if state else 0

    def is_reached(self, target: Floats) -> bool:
        return self._contact.relative_load <= 1

    def has_progressed(self) -> bool:
        if self._state is None:
            return True
        # An arm that slides back along a surface moves for a while before its force falls.
        if self._state.motion_count != self._motion_count:
            self._motion_count = self._state.motion_count
            return True
        if self._contact.relative_load < self._min_load - 0.25:
            self._min_load = self._contact.relative_load
            return True
        return False


class ReturnToArm:
    """Reached when the target is back at the arm. An error within `tolerance` may be sag.

    An arm that has come free lags behind the retracting target, so its error is measured to the
    nearest target of the retraction so far.
    """

    def __init__(self, state: StateEstimator, target: Floats, tolerance: DistanceLimit) -> None:
        self._state = state
        self._tolerance = tolerance
        self._initial_state = state.smoothed
        self._history = TargetHistory(state.space, target)
        self._nearest = target
        self._min_error_m = compute_travel_m(state.space, state.smoothed, target)
        self._is_first_increment = tolerance.is_exceeded(state.smoothed, target)
        self._motion_count = state.motion_count

    def is_reached(self, target: Floats) -> bool:
        state = self._state
        self._history.add(target)
        self._nearest = self._history.find_nearest(target, state.smoothed, math.inf)
        return compute_travel_m(state.space, state.smoothed, self._nearest) < _AT_ARM_M

    def has_progressed(self) -> bool:
        """Only an arm that moves with the target, as on a slanted wall, gets further increments."""
        space, state = self._state.space, self._state
        if self._is_first_increment:
            self._is_first_increment = False
            return True
        if not space.measure(state.smoothed, self._initial_state).exceeds(state.noise):
            return False
        error_m = compute_travel_m(space, state.smoothed, self._nearest)
        if error_m < self._min_error_m - _MIN_PROGRESS_M:
            self._min_error_m = error_m
            return True
        if state.motion_count != self._motion_count:
            self._motion_count = state.motion_count
            return self._tolerance.is_exceeded(state.smoothed, self._nearest)
        return False


class Retraction:
    """Moves the target along a route, and always terminates.

    It goes as far as the waypoint nearest the arm. Beyond that it goes one increment for each sign
    of progress, so a target never departs from an arm that a hardware stop has frozen.
    """

    def __init__(
        self,
        space: StateSpace,
        route: ReturnRoute,
        goal: RetractionGoal,
        reading: Floats | None,
        timeout_s: float,
    ) -> None:
        self._space = space
        self._route = route
        self._goal = goal
        self._remaining_s = timeout_s
        self._wait_s = 0.0
        self._index = 0
        self._arm_index = 0 if reading is None else route.find_nearest_index(reading)
        self._max_index = self._arm_index
        self._stops_at_arm = False

    def stop_at_arm(self) -> None:
        self._stops_at_arm = True
        self._max_index = max(self._arm_index, self._index)

    def get_waypoint(self, target: Floats, step_s: float) -> Floats | None:
        """Return where `target` should move on this tick, or None if the retraction is over."""
        self._remaining_s -= step_s
        is_timed_out = self._remaining_s < 0 or self._wait_s > _PROGRESS_TIMEOUT_S
        if self._goal.is_reached(target) or is_timed_out:
            return None
        if self._goal.has_progressed() and not self._stops_at_arm:
            passed_index = max(self._index - round(_LOOKAHEAD_M / SPACING_M), 0)
            next_index = min(passed_index + round(_INCREMENT_M / SPACING_M), self._route.last_index)
            self._max_index = max(self._max_index, next_index)
        while self._index < self._max_index and self._compute_distance_m(target) < _LOOKAHEAD_M:
            self._index += 1
            self._wait_s = 0.0
        if self._index == self._max_index and self._compute_distance_m(target) < SPACING_M:
            self._wait_s += step_s
        return self._route.get_waypoint(self._index)

    def _compute_distance_m(self, target: Floats) -> float:
        return compute_travel_m(self._space, self._route.get_waypoint(self._index), target)
