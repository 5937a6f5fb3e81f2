"""The policy as a command source: joins its chunks into one commanded path."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from chronos_policy_ros.array_types import Bools, Floats
from chronos_policy_ros.execution.arm_run import ArmRun, Setpoint
from chronos_policy_ros.execution.command_sources.base import PathSource
from chronos_policy_ros.execution.termination import Termination, TerminationReason
from chronos_policy_ros.execution.trajectory.interpolator import ChunkInterpolator, DeviationLimit
from chronos_policy_ros.execution.trajectory.limiter import CORRECTION_FRACTION, EPSILON
from chronos_policy_ros.execution.trajectory.path import SEGMENT_S, CommandedPath
from chronos_policy_ros.execution.trajectory.path_clock import TimeLoss
from chronos_policy_ros.execution.trajectory.path_layout import ArmColumns
from chronos_policy_ros.geometry.poses import align_quaternion_signs
from chronos_policy_ros.messages import ActionChunk
from chronos_policy_ros.timing.units import SECOND

MIN_BLEND_S, MAX_BLEND_S = 0.1, 0.3
MAX_LAG_S = 10.0
# The following distances are in the tolerances of `PathLayout.measure`.
_MAX_SPLINE_DEVIATION = 0.6
_MAX_GRIPPER_OFFSET = 2.0
_MAX_RATE_OFFSET = 10.0  # per second
_RATE_PER_OFFSET = 15.0  # per second
# The usual and the largest difference between two chunks that predict the same motion.
_NOISE, _MAX_NOISE = 2.0, 3.0
# A chunk continues the unplayed path if it starts this much nearer to it than to the target.
_CONTINUATION_RATIO = 0.25
# Of two nearly equal matches for a chunk, the one with less lag wins by up to this distance.
_LAG_COST = 0.5
# A chunk is matched by its values at these times after its start, and so also by its direction.
_MATCH_OFFSETS_S = np.array([0, 0.05])
# A pause is played in full up to this duration, which lets a gripper close. After that, lost time
# is recovered from it at `_PAUSE_RATE`.
_MIN_PAUSE_S = 1.0
_PAUSE_RATE = 2.0
# Time that late ticks have lost is recovered at this rate.
_RECOVERY_RATE = 1.1
_MAX_SEGMENTS_PER_ACTION = 5
_SAME_REVOLUTION_RAD = 1.0
_DIFFERENCE_STEP_S = 1e-4


class PolicySource(PathSource):
    """Plays the unplayed path up to where a new chunk continues it, and drops the rest.

    A policy that plans from the measured state therefore continues from where the arm is, and one
    that keeps its own schedule has all of its path played. The remaining offset decays as quickly
    as the acceleration limit allows, in `MIN_BLEND_S` to `MAX_BLEND_S`. A gripper is never blended.
    """

    with_compliance = True

    def __init__(self, runs: Mapping[str, ArmRun], now_ns: int, time_loss: TimeLoss) -> None:
        super().__init__(runs, now_ns, time_loss)
        self.discontinuity = 0.0
        """The largest offset of an arm at the latest chunk, in m or rad."""
        self._has_chunk = False
        self._unblended = CommandedPath.from_value(self._layout.initial_value)
        """The chunks as the policy sent them, on the schedule of the path."""
        self._pause_value = self._layout.initial_value
        self._pause_start_s = 0.0

    def advance(self, now_ns: int) -> dict[str, Setpoint]:
        setpoints = super().advance(now_ns)
        return setpoints if self._has_chunk else {}

    def get_termination(self, now_ns: int) -> Termination | None:
        if self.lag_s <= MAX_LAG_S:
            return None
        return Termination(
            TerminationReason.POLICY_AHEAD,
            f"The policy is over {MAX_LAG_S:g} s ahead of the arm, which is slowed by "
            f"`{self._clock.binding_limit}`. Start with a lower --speed, or raise that limit.",
        )

    def join_chunk(self, chunk: ActionChunk, now_ns: int) -> Iterator[None]:
        """Join `chunk` to the path, in steps between which there may be ticks.

        The path changes in the last step.
        """
        now_s = max(self._to_seconds(now_ns), self._now_s)
        # No target has been sent since the last tick, so the path may change from then on.
        first_action_s = self._to_seconds(chunk.first_action_ns - max(chunk.leads_ns.tolist()))
        start_s = min(max(first_action_s, self._now_s), now_s)
        splines = self._create_splines(chunk, start_s)
        if min(splines[arm.motion.start].end_s for arm in self._layout.arms) <= now_s:
            return
        yield
        path = self._blend_chunk(chunk, splines, max(start_s, self._now_s))
        yield
        self._clock.set_path(path)
        self._has_chunk = True

    def _blend_chunk(
        self, chunk: ActionChunk, splines: Mapping[int, ChunkInterpolator], now_s: float
    ) -> CommandedPath:
        """Return the path that leaves the present one at `now_s` or later, for the `splines`."""
        arms = self._layout.arms
        starts_s = {column: max(spline.start_s, now_s) for column, spline in splines.items()}
        last_start_s = max(starts_s.values())
        if skipped_s := self._find_skipped_time(splines, last_start_s):
            self._clock.skip(skipped_s)
            self._unblended = self._unblended.shift(skipped_s)

        step_s = max(SEGMENT_S, chunk.period_ns / SECOND / _MAX_SEGMENTS_PER_ACTION)
        end_s = max(last_start_s + MAX_BLEND_S, *(spline.end_s for spline in splines.values()))
        # Waypoints and the midpoints between them.
        count = 2 * math.ceil((end_s - now_s) / step_s - 1e-6) + 1
        times_s = now_s + step_s / 2 * np.arange(count)
        # Two more rows for each arm give its offset at its start, and that offset's rate.
        extra_s = [starts_s[arm.motion.start] + s for arm in arms for s in (0, _DIFFERENCE_STEP_S)]
        sample_times_s = np.concatenate([times_s, extra_s])
        unblended = _sample_splines(splines, sample_times_s)
        old = self._clock.path.sample(sample_times_s)
        offsets = (old[count:] - unblended[count:]).reshape(len(arms), 2, -1)
        unblended, old = unblended[:count], old[:count]
        values = old.copy()
        self.discontinuity = 0.0
        for arm, arm_offsets in zip(arms, offsets, strict=True):
            start_s = starts_s[arm.motion.start]
            rows = slice(int(times_s.searchsorted(start_s, "right")), None)
            values[rows, arm.motion] = unblended[rows, arm.motion] + self._compute_decay(
                arm, arm_offsets[:, arm.motion], times_s[rows] - start_s, blend=chunk.blend
            )
            if arm.gripper is not None:
                is_on_chunk = self._is_near(arm, values, unblended)
                is_on_chunk[: max(int(times_s.searchsorted(starts_s[arm.gripper])), 1)] = False
                # Each width belongs to its own path. Between the two, the latest one is held.
                widths = np.where(is_on_chunk, unblended[:, arm.gripper], old[:, arm.gripper])
                is_valid = is_on_chunk | self._is_near(arm, values, old)
                latest = np.maximum.accumulate(np.where(is_valid, np.arange(count), 0))
                values[:, arm.gripper] = widths[latest]
        self._layout.constrain(values)

        waypoints = values[::2]
        midpoint_offsets = np.zeros(waypoints.shape)
        for arm in arms if chunk.blend else ():
            chord_midpoints = (waypoints[:-1, arm.motion] + waypoints[1:, arm.motion]) / 2
            midpoint_offsets[:-1, arm.motion] = values[1::2, arm.motion] - chord_midpoints
        history = self._unblended.discard_before(self._clock.time_s)
        self._unblended = history.join(times_s[::2], unblended[::2])
        return self._clock.path.join(times_s[::2], waypoints, midpoint_offsets)

    def _create_splines(self, chunk: ActionChunk, now_s: float) -> dict[int, ChunkInterpolator]:
        """Return a spline for each arm and gripper, by its first column, with its lead applied."""
        actions = chunk.rows.astype(np.float64)
        previous = self._clock.path.get_value(now_s)
        for arm in self._layout.arms:
            if not arm.quaternions:
                actions[:, arm.motion] = _unwrap(actions[:, arm.motion], previous[arm.motion])
        self._layout.constrain(actions)
        times_ns = chunk.times_ns - self._origin_ns
        # A feasible curve deviates from its chord by at most acceleration * period^2 / 8.
        weights, groups = self._layout.weights, self._layout.norm_groups
        max_deviations = np.minimum(
            self._layout.accelerations * (chunk.period_ns / SECOND) ** 2 / 8,
            _MAX_SPLINE_DEVIATION / np.maximum(weights, EPSILON),
        )
        splines = {}
        for arm, leads_ns in zip(self._layout.arms, chunk.leads_ns.reshape(-1, 2), strict=True):
            times_s = (times_ns - leads_ns[0]) / SECOND
            current = min(int(times_s.searchsorted(now_s)), len(actions) - 1)
            for columns in arm.quaternions:
                quaternions = align_quaternion_signs(actions[:, columns])
                sign = math.copysign(1, quaternions[current] @ previous[columns])
                actions[:, columns] = sign * quaternions
            if arm.compliance is not None:
                actions[:, arm.compliance] = 1 / np.maximum(actions[:, arm.compliance], 1)
            limit = DeviationLimit(max_deviations[arm.motion], groups[arm.motion, arm.motion])
            splines[arm.motion.start] = ChunkInterpolator(
                times_s, actions[:, arm.motion], now_s, limit if chunk.blend else None
            )
            if arm.gripper is not None:
                splines[arm.gripper] = ChunkInterpolator(
                    (times_ns - leads_ns[1]) / SECOND, actions[:, arm.gripper, None], now_s, None
                )
        return splines

    def _find_skipped_time(self, splines: Mapping[int, ChunkInterpolator], start_s: float) -> float:
        """Return how much of the lag to drop: all of it, unless the chunk continues the path."""
        lag_s = self.lag_s
        if lag_s < _DIFFERENCE_STEP_S:
            return 0.0
        times_s = start_s + _MATCH_OFFSETS_S
        new = _sample_splines(splines, times_s)
        count = math.ceil(2 * lag_s / SEGMENT_S)
        candidates_s = lag_s / count * np.arange(count + 1)
        old = self._unblended.sample((times_s - candidates_s[:, None]).ravel())
        distances = self._layout.measure(old.reshape(-1, *new.shape) - new).mean(axis=1)
        direct = self._layout.measure(self._clock.path.sample(times_s - lag_s) - new).mean()
        # A chunk that agrees with the schedule within noise keeps every pause and repetition.
        if distances[0] < min(distances.min(), direct, _MAX_NOISE) + _NOISE:
            return 0.0
        if distances.min() > _CONTINUATION_RATIO * direct:
            return lag_s
        return float(candidates_s[np.argmin(distances - _LAG_COST * candidates_s / lag_s)])

    def _is_near(self, arm: ArmColumns, first: Floats, second: Floats) -> Bools:
        squares = np.square((first - second)[:, arm.motion])
        weights = self._layout.weights[arm.motion]
        is_near: Bools = squares @ np.square(weights) <= _MAX_GRIPPER_OFFSET**2
        return is_near

    def _compute_decay(
        self, arm: ArmColumns, offsets: Floats, elapsed_s: Floats, *, blend: bool
    ) -> Floats | float:
        """Return the decaying offsets [N, D] from the chunk to the path, `elapsed_s` [N] later.

        `offsets` [2, D] are of the arm's columns, at its start and `_DIFFERENCE_STEP_S` later.
        """
        weights = self._layout.weights[arm.motion]
        offset = offsets[0]
        rate = np.where(weights, (offsets[1] - offset) / _DIFFERENCE_STEP_S, 0)
        # The rate's decay bends the path away from the chunk, so it is limited.
        offset_norm = math.hypot(*(offset * weights).tolist())
        rate_norm = math.hypot(*(rate * weights).tolist())
        limiter, first = arm.run.target_limiter.primary, arm.target.start - arm.motion.start
        columns = slice(first, first + len(limiter.position))
        primary_offset, primary_rate = offset[columns].tolist(), rate[columns].tolist()
        excess = max(
            rate_norm / (_MAX_RATE_OFFSET + _RATE_PER_OFFSET * offset_norm),
            limiter.compute_ratio(primary_rate, limiter.bounds.speed),
            1,
        )
        if self._has_chunk:
            self.discontinuity = max(self.discontinuity, limiter.compute_norm(primary_offset))
        if not blend:
            return 0.0
        # A cubic decay of duration T accelerates by at most 6 offset / T^2 + 4 rate / T.
        acceleration = CORRECTION_FRACTION * limiter.bounds.acceleration
        rate_s = limiter.compute_ratio(primary_rate, acceleration) / excess
        root_s = math.sqrt(4 * rate_s**2 + 6 * limiter.compute_ratio(primary_offset, acceleration))
        duration_s = min(max(2 * rate_s + root_s, MIN_BLEND_S), MAX_BLEND_S)
        u = np.minimum(elapsed_s / duration_s, 1)[:, None]
        slope = 2 * offset + duration_s / excess * rate
        residuals: Floats = np.square(1 - u) * (offset + u * slope)
        return residuals

    def _get_max_rate(self) -> float:
        if self.lag_s <= 2 * self._tick_period_s:
            self._pause_start_s, self._late_s = self._now_s, 0.0
            return self.max_rate
        value = self._clock.value
        if self._layout.measure(value - self._pause_value) > _NOISE:
            self._pause_value, self._pause_start_s = value, self._now_s
        if self._now_s - self._pause_start_s > _MIN_PAUSE_S:
            return _PAUSE_RATE
        if self._late_s <= 0:
            return self.max_rate
        self._late_s -= (_RECOVERY_RATE - 1) * self._tick_period_s
        return _RECOVERY_RATE

    def _record_time_loss(self, lost_s: float, step_s: float) -> None:
        """Waiting at the end of the path counts as starving."""
        if self.remaining_s <= _DIFFERENCE_STEP_S:
            self._time_loss.starved_s += step_s
        else:
            super()._record_time_loss(lost_s, step_s)


def _sample_splines(splines: Mapping[int, ChunkInterpolator], times_s: Floats) -> Floats:
    return np.concatenate([spline.sample(times_s) for spline in splines.values()], axis=1)


def _unwrap(joints: Floats, reference: Floats) -> Floats:
    """Shift wrapped angles [N, D] of continuous joints to the revolution of `reference` [D]."""
    joints = np.unwrap(joints, axis=0)
    offsets = joints[0] - reference
    revolutions_rad = np.round(offsets / math.tau) * math.tau
    is_wrapped = np.abs(offsets - revolutions_rad) < _SAME_REVOLUTION_RAD
    unwrapped: Floats = joints - np.where(is_wrapped, revolutions_rad, 0)
    return unwrapped
