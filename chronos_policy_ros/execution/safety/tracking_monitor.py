"""Detects an arm that does not follow its target."""

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.config.arms import Arm
from chronos_policy_ros.execution.safety.force_monitor import ForceMonitor
from chronos_policy_ros.execution.safety.target_history import TargetHistory
from chronos_policy_ros.execution.state_estimator import StateEstimator
from chronos_policy_ros.execution.termination import Termination, TerminationReason
from chronos_policy_ros.geometry.distance import (
    Distance,
    DistanceLimit,
    StateSpace,
    compute_travel_m,
)

STALL_TIMEOUT_S = 0.7
"""How long an arm may be stationary behind its target without a contact force."""
BLOCKED_TIMEOUT_S = 2.0
"""The same with a contact force, and how long the target may stay at the distance limit."""
_AT_LIMIT_FRACTION = 0.8
_CONTACT_N = 3.0


def make_not_following(arm_name: str, cause: str) -> Termination:
    return Termination(
        TerminationReason.NOT_FOLLOWING,
        f"{arm_name}: {cause} Check that nothing blocks the arm, that no hardware stop is pressed "
        "and that its readings are live. For a very soft arm, raise `limits.following_m` or "
        "`following_rad`.",
    )


def make_distance_limit(arm: Arm, space: StateSpace, name: str) -> DistanceLimit:
    """Return the arm's limits `NAME_m` and `NAME_rad`. `name` is "distance" or "following"."""
    radians = arm.limits.get_angular_limit(f"{name}_rad", space.joints)
    return DistanceLimit(space, getattr(arm.limits, f"{name}_m"), radians)


class TrackingMonitor:
    """For one run. Only an error along the target's past path counts, so sag under load does not.

    A `nominal` argument is the pose at which a compliance action expects the arm.
    """

    def __init__(
        self,
        arm: Arm,
        state: StateEstimator,
        history: TargetHistory,
        force_monitors: list[ForceMonitor],
    ) -> None:
        self._space = state.space
        self._state = state
        self._history = history
        self._force_monitors = force_monitors
        self.tolerance = make_distance_limit(arm, state.space, "following")
        self.distance_limit = make_distance_limit(arm, state.space, "distance")
        self._near_limit = self.distance_limit.scale(_AT_LIMIT_FRACTION)
        self.search_radius_m = 1.5 * self.distance_limit.travel_m
        """How far back in the target's history the arm is searched for."""
        self.has_responded = False
        """Whether the arm has moved, or its contact force has changed, in this run."""
        self._initial_state = self._state_before_limit = state.smoothed
        self._initial_force_n = self._get_force_n()
        self._motion_count = state.motion_count
        self._stationary_s = 0.0
        self._at_limit_s = 0.0

    def is_lagging(self, target: Floats, nominal: Floats | None = None) -> bool:
        """Return whether the arm is behind `target` along its path by more than the tolerance."""
        tolerance = self._get_exceeded_tolerance(target, nominal)
        if tolerance is None:
            return False
        nearest = self._history.find_nearest(target, self._state.smoothed, self.search_radius_m)
        return tolerance.is_exceeded(nearest, target)

    def is_catching_up(self, reading: Floats, target: Floats) -> bool:
        """Return whether a new `reading` is on the target's path, and nearer than the last one."""
        space = self._space
        previous_error_m = compute_travel_m(space, self._state.reading, target)
        if compute_travel_m(space, reading, target) >= previous_error_m:
            return False
        nearest = self._history.find_nearest(target, reading, self.search_radius_m)
        return not self.tolerance.is_exceeded(reading, nearest)

    def is_at_distance_limit(self, target: Floats) -> bool:
        return self._near_limit.is_exceeded(self._state.smoothed, target)

    def measure_error(self, target: Floats) -> Distance:
        """Return the arm's distance from `target`, at the joint that is farthest for its limit."""
        return self.tolerance.measure_worst(self._state.smoothed, target)

    def update(
        self, target: Floats, nominal: Floats | None, spring_force_n: float, step_s: float
    ) -> str | None:
        """Process one tick, and return why the arm does not follow, if it does not.

        `spring_force_n` is the force that a compliance action should cause.
        """
        state, force_n = self._state, self._get_force_n()
        if not self.has_responded:
            has_moved = self._space.measure(state.smoothed, self._initial_state).exceeds(
                state.noise
            )
            self.has_responded = has_moved or abs(force_n - self._initial_force_n) > _CONTACT_N

        is_at_limit = self.is_at_distance_limit(target)
        if is_at_limit and (nominal is None or self.is_at_distance_limit(nominal)):
            self._at_limit_s += step_s
        else:
            self._at_limit_s, self._state_before_limit = 0.0, state.smoothed
        if self._at_limit_s > BLOCKED_TIMEOUT_S and self._is_trailing(target):
            self._at_limit_s, self._state_before_limit = 0.0, state.smoothed
        if self._at_limit_s > BLOCKED_TIMEOUT_S:
            return (
                f"it has stayed at the distance limit from its target for {BLOCKED_TIMEOUT_S:g} s, "
                f"off by {self.distance_limit.measure_worst(state.smoothed, target)}."
            )

        is_in_contact = force_n > _CONTACT_N
        is_pressing = nominal is not None and is_in_contact and force_n > spring_force_n / 2
        has_moved = state.motion_count != self._motion_count
        self._motion_count = state.motion_count
        if has_moved or is_pressing or self._get_exceeded_tolerance(target, nominal) is None:
            self._stationary_s = 0.0
            return None
        self._stationary_s += step_s
        if self._stationary_s < (BLOCKED_TIMEOUT_S if is_in_contact else STALL_TIMEOUT_S):
            return None
        self._stationary_s = 0.0
        if not self.is_lagging(target, nominal):
            return None
        return f"it stands still, off its target by {self.measure_error(target)}."

    def _is_trailing(self, target: Floats) -> bool:
        """Return whether the arm is merely slow: it keeps moving, and is on the target's path."""
        state = self._state
        nearest = self._history.find_nearest(target, state.smoothed, self.search_radius_m)
        is_on_path = not self.tolerance.is_exceeded(state.smoothed, nearest)
        has_travelled = self.tolerance.is_exceeded(state.smoothed, self._state_before_limit)
        return is_on_path and state.stationary_s < STALL_TIMEOUT_S and has_travelled

    def _get_force_n(self) -> float:
        return sum(monitor.force_n for monitor in self._force_monitors)

    def _get_exceeded_tolerance(
        self, target: Floats, nominal: Floats | None
    ) -> DistanceLimit | None:
        """Return the tolerance that the distance from the arm to `target` exceeds, if it does."""
        reading, tolerance = self._state.smoothed, self.tolerance
        if nominal is not None:
            if not tolerance.is_exceeded(reading, nominal):
                return None
            # A soft action keeps its target close to the arm, however far away the plan is.
            tolerance = tolerance._replace(metres=tolerance.metres / 3)
        return tolerance if tolerance.is_exceeded(reading, target) else None
