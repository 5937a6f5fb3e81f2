"""Progress messages for a training run, with an estimate of the remaining time."""

from collections import deque
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

_FIRST_MESSAGE_S = 3.0
_MAX_INTERVAL_S = 60.0
_RECENT_STEPS = 100
_DAY_S = 86_400


class Progress(NamedTuple):
    steps: float
    """The completed steps. It is fractional during gradient accumulation."""
    loss: float


class ProgressEstimator:
    """Reports within seconds of the start, and then every tenth of the run or every minute."""

    def __init__(self, total_steps: int) -> None:
        self._total_steps = total_steps
        self._recent: deque[tuple[float, float]] = deque(maxlen=_RECENT_STEPS)
        """Pairs of a time in seconds and a step count."""
        self._first_s: float | None = None
        self._losses: list[float] = []
        self._last_message: tuple[float, float] | None = None

    def update(self, progress: Progress, now_s: float) -> str:
        """Record `progress`, and return a message if one is due, or else an empty string."""
        self._losses.append(progress.loss)
        self._recent.append((now_s, progress.steps))
        if self._first_s is None:
            self._first_s = now_s
        if not self._is_due(progress.steps, now_s, self._first_s):
            return ""
        # A median, so that a laptop's sleep does not count as a slow step.
        step_s = median((b_s - a_s) / (b - a) for (a_s, a), (b_s, b) in pairwise(self._recent))
        remaining_s = step_s * (self._total_steps - progress.steps)
        message = (
            f"Step {max(int(progress.steps), 1)} of {self._total_steps}: loss "
            f"{fmean(self._losses):.4f}, {_format_duration(remaining_s)} left at this rate."
        )
        if remaining_s > _DAY_S and self._last_message is None:
            message += (
                " This machine is too slow for these settings. Press Ctrl-C, and train with the "
                "default preset or on a GPU."
            )
        self._losses.clear()
        self._last_message = now_s, progress.steps
        return message

    def _is_due(self, steps: float, now_s: float, first_s: float) -> bool:
        if self._last_message is None:
            return now_s - first_s >= _FIRST_MESSAGE_S
        last_s, last_steps = self._last_message
        return now_s - last_s >= _MAX_INTERVAL_S or steps - last_steps >= self._total_steps / 10


def _format_duration(seconds: float) -> str:
    if seconds > _DAY_S:
        return f"{seconds / _DAY_S:.1f} days"
    if seconds > 7200:
        return f"{seconds / 3600:.1f} hours"
    return f"{seconds / 60:.1f} min"
