"""Buffers one arm's commands and measurements between two `MotionTrace` messages."""

import math

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.execution.command import Command
from chronos_policy_ros.execution.state_estimator import StateEstimator
from chronos_policy_ros.messages import COMMAND_SOURCES, MotionTrace


class MotionTraceBuffer:
    def __init__(self, arm: str, *, cartesian: bool) -> None:
        self._arm = arm
        self._cartesian = cartesian
        self._width = math.nan
        self._rows: list[tuple[int, Floats, float, int, Floats, np.uint8]] = []

    def add(self, now_ns: int, command: Command, state: StateEstimator) -> None:
        if command.width is not None:
            self._width = command.width
        driver = np.uint8(COMMAND_SOURCES.index(command.command_source))
        measured = state.capture_ns, state.reading
        self._rows.append((now_ns, command.target, self._width, *measured, driver))

    def drain(self, run_start_ns: int) -> MotionTrace | None:
        """Return and clear the buffered rows."""
        if not self._rows:
            return None
        columns = [np.array(column).ravel() for column in zip(*self._rows, strict=True)]
        self._rows = []
        return MotionTrace(self._arm, self._cartesian, run_start_ns, *columns)
