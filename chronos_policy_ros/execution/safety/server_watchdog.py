"""Detects a policy server that is lost, not ready or working on stale inputs."""

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.execution.safety.chunk_validation import find_stale_input
from chronos_policy_ros.execution.termination import Termination, TerminationReason
from chronos_policy_ros.messages import ActionChunk, ServerStatus
from chronos_policy_ros.timing.conditions import NO_INJECTION
from chronos_policy_ros.timing.units import MS, to_ns


class ServerWatchdog:
    def __init__(self, robot: Robot) -> None:
        self._robot = robot
        self.timeout_ns = to_ns(robot.policy.server_timeout_s)
        self.chunk_ns = 0
        """When the latest usable chunk arrived, or the policy became the command source."""
        self.stale_input_error: str | None = None
        """Set if the latest chunk was computed from a stale stream."""
        self._input_check_ns = 0
        self._status: ServerStatus | None = None
        self._status_ns = 0

    @property
    def home(self) -> Floats:
        """Where the model's training episodes began. It is empty if that is unknown."""
        return self._status.home if self._status else np.zeros(0)

    def on_status(self, status: ServerStatus, now_ns: int) -> None:
        self._status, self._status_ns = status, now_ns

    def reset(self, now_ns: int) -> None:
        """Call it when the policy becomes the command source."""
        self.chunk_ns = now_ns
        self.stale_input_error = None

    def check_inputs(self, chunk: ActionChunk, now_ns: int) -> Termination | None:
        """Set `stale_input_error`. The second consecutive stale chunk terminates the run."""
        timing = self._status.timing if self._status else NO_INJECTION
        was_stale = self.stale_input_error is not None
        self.stale_input_error = error = find_stale_input(chunk, self._robot, timing)
        self._input_check_ns = now_ns
        return Termination(TerminationReason.STALE_SENSOR, error) if was_stale and error else None

    def check_status(self) -> Termination | None:
        """Return the termination that the server's own status calls for."""
        if self._status and self._status.failure:
            return Termination(TerminationReason.POLICY_FAILED, self._status.failure)
        if self._status and self._status.timing_problem:
            return Termination(TerminationReason.TIMING_OUT_OF_RANGE, self._status.timing_problem)
        return None

    def check_timeout(self, now_ns: int) -> Termination | None:
        if now_ns - self.chunk_ns <= self.timeout_ns:
            return None
        return Termination(
            TerminationReason.SERVER_LOST,
            f"No usable chunk has come for {self.timeout_ns / MS:.0f} ms. "
            "Check the policy server and the network to it.",
        )

    def get_start_error(self, now_ns: int, speed: float) -> str | None:
        status = self._status
        if status is None or abs(now_ns - self._status_ns) > self.timeout_ns:
            return "model: no policy server answers. Start it, and read its output."
        if termination := self.check_status():
            return termination.message
        if status.problems:
            return status.problems[0]
        if speed != 1 and not status.top_speed:
            return "model: this policy server plays only as demonstrated. Start at speed 1."
        if speed > max(status.top_speed, 1):
            return (
                f"model: its latency and its sensors' delays allow a speed of {status.top_speed:g} "
                f"at most, not {speed:g}. Start slower, or use a faster machine."
            )
        if abs(now_ns - self._input_check_ns) <= self.timeout_ns:
            return self.stale_input_error
        return None
