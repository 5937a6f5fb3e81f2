"""Maps the motion of one arm's teleoperation device to goals for that arm."""

import math

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.execution.arm_run import ArmRun
from chronos_policy_ros.execution.command_sources.noise_filter import NoiseFilter
from chronos_policy_ros.execution.command_sources.teleop_gripper import TeleopGripper
from chronos_policy_ros.execution.termination import Termination, TerminationReason
from chronos_policy_ros.geometry.distance import Distance
from chronos_policy_ros.geometry.vectors import Vector
from chronos_policy_ros.timing.units import MS, SECOND, to_ns

# Between two messages a hand moves at most this margin, plus its travel at this speed.
_JUMP_MARGIN = Distance(0.05, 0.3)
_MAX_HAND_SPEED = Distance(3.0, 10.0)
_PAUSE_S = 0.25
_MAX_INTERPOLATION_S = 0.1
_MAX_VALUE = 1e3
# In absolute mode, the offset shrinks by this fraction of the device's travel. Motion within
# the backlash, by unit, is noise and does not count as travel.
_CONVERGENCE_FRACTION = 0.5
_BACKLASH = {"m": 0.005, "rad": 0.02}
# Goals that arrive in a burst are all kept if they are this far apart.
_WAYPOINT_SPACING = Distance(0.005, 0.015)
_MIN_MOTION = Distance(0.001, 0.005)


def make_bad_command(arm_name: str, cause: str) -> Termination:
    text = f"{arm_name}: the operator's device sent an invalid command: {cause}"
    return Termination(TerminationReason.BAD_COMMAND, text)


class TeleopDevice:
    """For one takeover. The goal moves as the device does from then on, so it never jumps."""

    def __init__(self, name: str, run: ArmRun, now_ns: int, gripper: TeleopGripper | None) -> None:
        assert run.config.operator
        self._name, self._config, self._gripper = name, run.config.operator, gripper
        self._is_joint_space = run.config.action == "joints"
        self._target_limiter, self._space = run.target_limiter, run.space
        self._message_ns = now_ns
        self._mean_interval_s = 0.0
        self._device_state: Floats | None = None
        self._backlash_center: Vector = []
        self._origin = self._interpolated = run.target_limiter.stopping_target
        self._filters = [
            NoiseFilter(part, self._origin.tolist()) for part in self._target_limiter.parts
        ]
        self._goals = [self._origin]
        """Those that have not been sampled yet. The last is the current one."""
        self._interpolation_s = 0.0
        self._width = math.nan
        self._has_moved = False

    @property
    def has_moved(self) -> bool:
        """Whether the operator has moved the device or its trigger since the takeover."""
        return self._has_moved or not math.isnan(self._width)

    def on_state(self, state: Floats, arrival_ns: int) -> Termination | None:
        """Process the device's pose [7] or joint positions."""
        if not np.abs(state).max() < _MAX_VALUE:
            cause = f"a value is NaN or over {_MAX_VALUE:g}. Check its driver."
            return make_bad_command(self._name, cause)
        interval_s = abs(arrival_ns - self._message_ns) / SECOND
        self._message_ns = arrival_ns
        previous = self._device_state
        state = self._unwrap(state, self._origin if previous is None else previous)
        self._device_state = state
        # A device that was moved while it sent nothing continues from its new position.
        if previous is None or (
            interval_s > _PAUSE_S and self._space.measure(previous, state).exceeds(_JUMP_MARGIN)
        ):
            self._backlash_center = state.tolist()
            return None
        if interval_s <= _PAUSE_S:
            # Messages can arrive in a burst, with no time between them.
            travel = _MAX_HAND_SPEED.scale(max(interval_s, self._mean_interval_s))
            step = self._space.measure(previous, state)
            if step.exceeds(_JUMP_MARGIN.add(travel)):
                cause = f"it jumped by {step}. Check its tracking, and that it alone publishes."
                return make_bad_command(self._name, cause)
            self._mean_interval_s += (interval_s - self._mean_interval_s) / 4
        goal = self._move_goal(previous.tolist(), state.tolist())
        last_kept = self._goals[-2] if len(self._goals) > 1 else self._interpolated
        if not self._space.measure(last_kept, self._goals[-1]).exceeds(_WAYPOINT_SPACING):
            self._goals.pop()
        self._goals.append(goal)
        self._interpolation_s = min(self._mean_interval_s, _MAX_INTERPOLATION_S)
        self._has_moved |= self._space.measure(self._origin, goal).exceeds(_MIN_MOTION)
        return None

    def check_timeout(self, now_ns: int) -> Termination | None:
        max_age_s = self._config.max_age_s
        if max_age_s is None or now_ns - self._message_ns <= to_ns(max_age_s):
            return None
        return Termination(
            TerminationReason.OPERATOR_LOST,
            f"{self._name}: {self._config.commands.topic} has been silent for "
            f"{(now_ns - self._message_ns) / MS:.0f} ms. Check the device, or remove "
            "`operator.max_age_s` if it publishes only while it moves.",
        )

    def sample(self, step_s: float) -> tuple[Floats, float]:
        """Return the waypoints [N, D] of the next `step_s`, and the width at the last, or NaN.

        A slow device's steps are spread over the interval between its messages.
        """
        *waypoints, goal = self._goals
        self._goals = [goal]
        fraction = step_s / max(self._interpolation_s, step_s)
        self._interpolation_s -= step_s
        start = waypoints[-1] if waypoints else self._interpolated
        self._interpolated = self._target_limiter.interpolate(start, goal, fraction)
        if self._gripper and self._gripper.width is not None:
            previous = self._gripper.matched_width if math.isnan(self._width) else self._width
            self._width = self._gripper.width - (1 - fraction) * (self._gripper.width - previous)

        waypoints.append(self._interpolated)
        filtered: list[Vector] = [[] for _ in waypoints]
        for row, state in zip(filtered, waypoints, strict=True):
            for noise_filter in self._filters:
                row += noise_filter.update(state.tolist(), step_s / len(waypoints))
        return np.array(filtered), self._width

    def _move_goal(self, previous: Vector, state: Vector) -> Floats:
        """Return the goal after the device's step. In absolute mode it also nears the device."""
        goals: Vector = []
        centers: Vector = []
        for columns, limiter, unit in self._target_limiter.parts:
            step = limiter.subtract(state[columns], previous[columns])
            goal = limiter.add(self._goals[-1][columns].tolist(), step, 1)
            center = self._backlash_center[columns]
            offset = limiter.subtract(state[columns], center)
            travel = max(limiter.compute_norm(offset) - _BACKLASH[unit], 0)
            centers += limiter.add(center, limiter.clip_norm(offset, travel), 1)
            if self._config.mode == "absolute":
                error = limiter.subtract(state[columns], goal)
                error = limiter.clip_norm(error, _CONVERGENCE_FRACTION * travel)
                goal = limiter.add(goal, error, 1)
            goals += goal
        self._backlash_center = centers
        return np.array(goals)

    def _unwrap(self, state: Floats, reference: Floats) -> Floats:
        """Shift wrapped angles of continuous joints to the revolution of `reference`."""
        if not self._is_joint_space:
            return state
        return state + np.round((reference - state) / math.tau) * math.tau
