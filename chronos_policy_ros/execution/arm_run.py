"""One arm for one run: from its setpoint to the command for this tick."""

import math
from typing import NamedTuple

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.config.arms import Arm
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.execution.command import Command
from chronos_policy_ros.execution.safety.force_monitor import ContactLoad, ForceMonitor
from chronos_policy_ros.execution.safety.retraction import (
    Retraction,
    RetractionGoal,
    ReturnToArm,
    UnloadContact,
)
from chronos_policy_ros.execution.safety.target_history import TargetHistory
from chronos_policy_ros.execution.safety.tracking_monitor import TrackingMonitor
from chronos_policy_ros.execution.state_estimator import StateEstimator
from chronos_policy_ros.execution.trajectory.compliance import VirtualSpring, has_stiffness_cap
from chronos_policy_ros.execution.trajectory.gripper_filter import GripperCommandFilter
from chronos_policy_ros.execution.trajectory.limiter import DISTANCE_FRACTION
from chronos_policy_ros.execution.trajectory.target_limiter import LimitedPart, TargetLimiter
from chronos_policy_ros.geometry.vectors import Vector, compute_dot, scale_vector
from chronos_policy_ros.timing.units import SECOND, to_ns

MAX_STEP_PERIODS = 3
"""However late a tick is, its step is at most this many periods of travel."""
# After braking, an arm has this long to arrive, unless it has been stationary for `_STUCK_S`.
_ARRIVAL_TIMEOUT_S = 2.0
_STUCK_S = 0.3
_RETRACTION_TIMEOUT_S = 5.0
# In multiples of the stall tolerance: how far a target moves before the arm has responded, and how
# far it leads the arm while homing. Both exceed 1, so that a blocked arm is detected.
_PROBE_DISTANCE = 1.2
_HOMING_DISTANCE = 1.4
# A compliance action presses with at most this fraction of the distance limit.
_CONTACT_FRACTION = 0.75


class Setpoint(NamedTuple):
    action: Floats
    """Joint positions, a pose [7] or a compliance action [15]."""
    width: float | None = None
    """None leaves the gripper as it is."""
    max_stopping_s: float = math.inf
    """The highest speed here, divided by the acceleration limit, that the path ahead allows."""


class ArmRun:
    """Tracks setpoints through the spring and the limiters.

    After `halt` it brakes, waits for the arm to arrive, and retracts once if the arm is in contact
    or stuck.
    """

    def __init__(
        self,
        robot: Robot,
        arm: Arm,
        state: StateEstimator,
        force_monitors: list[ForceMonitor],
        history: TargetHistory,
        start: Floats,
        now_ns: int,
        *,
        stiffness_in_tool_axes: bool = False,
    ) -> None:
        self.config = arm
        self.space = state.space
        self.history = history
        self.target_limiter = TargetLimiter(robot, arm, start)
        self.monitor = TrackingMonitor(arm, state, history, force_monitors)
        self._state = state
        self._force_monitors = force_monitors
        self._gripper_filter = GripperCommandFilter(arm.gripper) if arm.gripper else None
        self._spring: VirtualSpring | None = None
        if arm.action == "compliance" or has_stiffness_cap(arm):
            self._spring = VirtualSpring(arm, start, in_tool_axes=stiffness_in_tool_axes)
        self._nominal_pose: Floats | None = None
        self._contact_offset_m = 0.0
        self._period_ns = to_ns(arm.controller.period_s)
        self._max_step_s = MAX_STEP_PERIODS * arm.controller.period_s
        self._tick_period_ns = min(to_ns(one.controller.period_s) for one in robot.arms.values())
        self._last_tick_ns = now_ns - self._period_ns
        self._deadline_ns = now_ns
        self.tracking_error: str | None = None
        """Why the arm does not follow its target, if it does not."""
        self.is_state_trusted = True
        """False once the readings have jumped or gone stale, or another node moves the arm."""
        self.is_controller_lost = False
        """The target then returns to the arm, since a reactivated controller may jump to it."""
        self.is_enabled = True
        self.is_homing = False
        self.is_at_rest = False
        self._is_halted = False
        self._is_braking_only = False
        self._contact: ContactLoad | None = None
        self._retraction: Retraction | None = None
        self._wait_s = 0.0

    @property
    def earliest_tick_ns(self) -> int:
        """The time from which a tick commands the arm. Ticks come at the fastest arm's rate.

        Each command advances the deadline by a period, so the mean rate is never exceeded.
        """
        near_deadline_ns = self._deadline_ns - 2 * self._tick_period_ns // 5
        return max(near_deadline_ns, self._last_tick_ns + self._period_ns // 2)

    def shift_clock(self, step_ns: int) -> None:
        self._last_tick_ns += step_ns
        self._deadline_ns += step_ns

    def reset_reference(self) -> None:
        """Prepare for another command source, whose first setpoint implies no velocity."""
        for limiter in self.target_limiter.limiters:
            limiter.reference = None
        self._nominal_pose, self._contact_offset_m = None, 0.0
        self.is_homing = False
        if self._spring:
            self._spring.reset(self.target_limiter.target)

    def compute_margin(self, part: LimitedPart, direction: Vector) -> tuple[float, str, str]:
        """Return how far a part's reference may move along a unit `direction`, in m or rad.

        The other values are the binding key of `limits`, without its unit, and its joint or "".
        """
        columns, limiter, unit = part
        reference = limiter.position if limiter.reference is None else limiter.reference
        lead = limiter.subtract(reference, self._state.reading.tolist()[columns])
        radius = DISTANCE_FRACTION * limiter.bounds.distance
        margins = [(limiter.compute_margin(lead, direction, radius), "distance")]
        tolerance = self.monitor.tolerance.metres if unit == "m" else self.monitor.tolerance.radians
        # A controller that connects late gets the first target that reaches it as a step.
        if not self.monitor.has_responded:
            radius = _PROBE_DISTANCE * tolerance + (self._contact_offset_m if unit == "m" else 0)
            travel = limiter.subtract(reference, limiter.initial_position)
            margins.append((limiter.compute_margin(travel, direction, radius), "following"))
        if self.is_homing:
            # Only the lead along the path counts, so that sag across the path does not stop it.
            lead = scale_vector(
                direction, compute_dot(lead, direction) / math.hypot(*direction) ** 2
            )
            radius = _HOMING_DISTANCE * tolerance
            margins.append((limiter.compute_margin(lead, direction, radius), "following"))
        (margin, index), key = min(margins)
        return margin, key, self.space.joints[index] if self.space.joints else ""

    def halt(self) -> None:
        """Come to rest from the next tick on. The gripper gets no more commands."""
        self._is_halted = True
        self._gripper_filter = None

    def unload(self) -> None:
        """After halting, also retract until the force that is measured now has gone."""
        if self._contact is None and not self._is_braking_only:
            self._contact = ContactLoad(self._force_monitors, self.config.limits)

    def abort(self) -> None:
        """Come to rest without using any measurement."""
        self.halt()
        self._is_braking_only = True

    def tick(self, now_ns: int, setpoint: Setpoint | None) -> Command:
        """Return this tick's command. Without a `setpoint`, the target brakes."""
        elapsed_s = (now_ns - self._last_tick_ns) / SECOND
        step_s = min(elapsed_s, self._max_step_s)
        self._last_tick_ns = now_ns
        self._deadline_ns = max(self._deadline_ns, now_ns - self._tick_period_ns) + self._period_ns
        if elapsed_s > step_s:
            for limiter in self.target_limiter.limiters:
                limiter.apply_idle_time(elapsed_s - step_s)
        if self._is_halted:
            self._stop(step_s)
        else:
            self._track(setpoint, step_s)
        target = self.target_limiter.target
        self.history.add(target)
        width = None
        if self._gripper_filter and setpoint and setpoint.width is not None:
            width = self._gripper_filter.update(now_ns, setpoint.width)
        return Command(target, width, self._spring.sent_stiffness if self._spring else None)

    def _track(self, setpoint: Setpoint | None, step_s: float) -> None:
        motion, reading = self.target_limiter, self._state.reading
        if setpoint is None:
            motion.brake(step_s)
        else:
            reference = self._compute_reference(setpoint.action, step_s)
            motion.track(reference, reading, step_s, setpoint.max_stopping_s)
        target = motion.target
        spring_force_n = self._spring.compute_force_n(target, reading) if self._spring else 0.0
        self.tracking_error = self.monitor.update(
            target, self._nominal_pose, spring_force_n, step_s
        )

    def _compute_reference(self, action: Floats, step_s: float) -> Floats:
        if self._spring is None:
            return action
        primary, target, reading = (
            self.target_limiter.primary,
            self.target_limiter.target,
            self._state.reading,
        )
        if len(action) == len(target):
            return self._spring.apply_pose(action, target, reading, step_s)
        # The arm is expected at the nominal position, in the virtual orientation.
        quat_xyzw = action[10:14] / math.hypot(*action[10:14].tolist())
        nominal_position = primary.clamp(action[:3].tolist())
        self._nominal_pose = np.array(nominal_position + quat_xyzw.tolist())
        reference = self._spring.apply_action(action, target, reading, step_s)
        # Saturating the force here keeps the distance limit from stopping the clock in a contact.
        # The depth is taken along the commanded offset, so that a lagging arm does not count.
        offset = action[7:10] - action[:3]
        self._contact_offset_m = primary.compute_norm(offset.tolist())
        max_depth_m = _CONTACT_FRACTION * self.config.limits.distance_m
        if self._contact_offset_m > max_depth_m:
            normal = offset / self._contact_offset_m
            reference[:3] -= max(normal.dot(reference[:3] - action[:3]) - max_depth_m, 0) * normal
        return reference

    def _stop(self, step_s: float) -> None:
        if self._retraction and not self._is_braking_only:
            if not self.is_enabled:
                self._retraction.stop_at_arm()
            waypoint = self._retraction.get_waypoint(self.target_limiter.target, step_s)
            if waypoint is not None:
                self.target_limiter.move_toward(waypoint, step_s)
                return
            self._is_braking_only = True
        self.target_limiter.brake(step_s)
        if self.target_limiter.stopping_time_s > 0:
            return
        if self._is_braking_only:
            self.is_at_rest = True
            return
        self._wait_s += step_s
        state, target = self._state, self.target_limiter.target
        is_stuck = self.tracking_error is not None or self.is_controller_lost
        if self._contact and self._contact.relative_load > 1:
            self._retract(UnloadContact(self._contact, state if self.is_state_trusted else None))
        elif not self.is_state_trusted or not (is_stuck or self._is_lagging(target)):
            self.is_at_rest = True
        elif is_stuck or min(state.stationary_s, self._wait_s) >= _STUCK_S:
            self._retract(ReturnToArm(state, target, self.monitor.tolerance))
        elif self._wait_s > _ARRIVAL_TIMEOUT_S:
            self.is_at_rest = True

    def _is_lagging(self, target: Floats) -> bool:
        return not self.is_at_rest and self.monitor.is_lagging(target, self._nominal_pose)

    def _retract(self, goal: RetractionGoal) -> None:
        self.is_at_rest = False
        # The way back may lead to a start that was outside the bounds.
        self.target_limiter.primary.extend_bounds(self.target_limiter.primary.initial_position)
        route = self.history.plan_return(self.target_limiter.target, self.monitor.search_radius_m)
        reading = self._state.smoothed if self.is_state_trusted else None
        travel_s = max(
            float(np.max(one.bounds.distance / one.bounds.speed))
            for one in self.target_limiter.limiters
        )
        timeout_s = _RETRACTION_TIMEOUT_S + 2 * travel_s
        self._retraction = Retraction(self.space, route, goal, reading, timeout_s)
