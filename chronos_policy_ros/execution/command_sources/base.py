"""The base class of the command sources."""

from collections.abc import Mapping

from chronos_policy_ros.execution.arm_run import MAX_STEP_PERIODS, ArmRun, Setpoint
from chronos_policy_ros.execution.termination import Termination
from chronos_policy_ros.execution.trajectory.path_clock import PathClock, TimeLoss
from chronos_policy_ros.execution.trajectory.path_layout import PathLayout
from chronos_policy_ros.timing.units import SECOND


class PathSource:
    """Writes one commanded path for all arms, which a `PathClock` plays within the limits.

    It exists from one hand-over to the next. No measurement may influence the path.
    """

    max_rate = 1.0
    """The largest ratio of path time to real time. Above 1, lost time is recovered."""
    with_compliance = False

    def __init__(self, runs: Mapping[str, ArmRun], now_ns: int, time_loss: TimeLoss) -> None:
        for run in runs.values():
            run.reset_reference()
        self._layout = PathLayout(runs, with_compliance=self.with_compliance)
        self._clock = PathClock(self._layout, self.max_rate)
        self._time_loss = time_loss
        self._tick_period_s = min(run.config.controller.period_s for run in runs.values())
        self._origin_ns = now_ns
        self._now_s = 0.0
        self._late_s = 0.0
        """The time that late ticks have lost, and that has not been recovered."""

    @property
    def lag_s(self) -> float:
        """How far the targets are behind the path's schedule."""
        return max(self._now_s - self._clock.time_s, 0)

    @property
    def remaining_s(self) -> float:
        """The scheduled duration of the path that has not been played yet."""
        return max(self._clock.path.end_s - self._clock.time_s, 0)

    def advance(self, now_ns: int) -> dict[str, Setpoint]:
        """Play one tick, and return the setpoints by arm. An arm without one brakes."""
        now_s = self._to_seconds(now_ns)
        elapsed_s, self._now_s = now_s - self._now_s, now_s
        self._extend_path()
        step_s = min(elapsed_s, MAX_STEP_PERIODS * self._tick_period_s)
        self._late_s += elapsed_s - step_s
        lost_s = self._clock.advance(now_s, elapsed_s, step_s, self._get_max_rate())
        self._record_time_loss(lost_s, step_s)
        return self._layout.split(self._clock.value, self._clock.braking_speed)

    def get_termination(self, now_ns: int) -> Termination | None:
        raise NotImplementedError

    def _to_seconds(self, time_ns: int) -> float:
        return (time_ns - self._origin_ns) / SECOND

    def _extend_path(self) -> None:
        """Called at the beginning of each tick."""

    def _get_max_rate(self) -> float:
        return self.max_rate

    def _record_time_loss(self, lost_s: float, step_s: float) -> None:
        if lost_s > 0:
            self._time_loss.by_limit[self._clock.binding_limit] += lost_s
