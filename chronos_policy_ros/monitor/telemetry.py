"""Latency metrics and status text, computed from the stack's messages."""

import time
from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from chronos_policy_ros.messages import (
    HOME,
    OPERATOR,
    POLICY,
    ActionChunk,
    ChunkReport,
    ExecutorState,
    ExecutorStatus,
    Figures,
    MotionTrace,
    ServerStatus,
    StreamHealth,
)
from chronos_policy_ros.timing.lag_estimation import Signal, estimate_tracking_lag
from chronos_policy_ros.timing.latency_estimator import LATENCY_WINDOW
from chronos_policy_ros.timing.units import MS, SECOND

TELEMETRY_TYPES = (
    ExecutorStatus,
    ServerStatus,
    StreamHealth,
    ActionChunk,
    ChunkReport,
    MotionTrace,
)
LATENCY_STAGES = ("inference", "transport", "executor")
STAGES = ("sensor", *LATENCY_STAGES, "controller")
BUTTONS = ("start", "stop", "home", "take_over", "hand_back")
"""The executor's services that the panel has a button for."""
_STATUS_TIMEOUT_S = 1.0
_MIN_LIMIT_DELAY_MS = 100
_SOURCE_LABELS = {
    POLICY: "The policy is driving",
    OPERATOR: "The operator is driving",
    HOME: "Homing",
}


class RequestRecord(NamedTuple):
    """A chunk without its actions, and its report."""

    chunk: ActionChunk
    report: ChunkReport

    @property
    def latency_ms(self) -> float:
        return (self.report.usable_ns - self.chunk.request_ns) / MS

    @property
    def delivery_ms(self) -> dict[str, float]:
        delays_ms = (self.chunk.arrival_ns - self.chunk.capture_ns) / MS
        return dict(zip(self.chunk.streams, delays_ms.tolist(), strict=True))

    @property
    def stages_ms(self) -> tuple[float, float, float]:
        """The inference, transport and executor times, whose sum is the latency."""
        chunk, report = self
        return (
            (chunk.answered_ns - chunk.request_ns) / MS,
            (report.received_ns - chunk.answered_ns) / MS,
            (report.usable_ns - report.received_ns) / MS,
        )


def find_slowest_sensor(requests: Sequence[RequestRecord]) -> tuple[float, str]:
    delays = [request.delivery_ms for request in requests]
    names = delays[-1] if delays else {}
    return max(((median(d.get(name, 0) for d in delays), name) for name in names), default=(0, ""))


def concatenate_traces(traces: Sequence[MotionTrace], time_field: str, value_field: str) -> Signal:
    """Concatenate the traces' `time_field` and `value_field` into one signal."""
    times_ns = np.concatenate([getattr(trace, time_field) for trace in traces])
    rows = np.concatenate([getattr(trace, value_field) for trace in traces])
    return Signal(times_ns, rows.reshape(len(times_ns), -1))


def describe_limit_delay(status: ExecutorStatus) -> str:
    """Return the time that limits cost in a run, the main limit and the remedy, or ""."""
    if status.limited_ms < _MIN_LIMIT_DELAY_MS:
        return ""
    limit = f", mostly `{status.limited_by}`" if status.limited_by else ""
    remedy = "`chronos train --write` sets the limits that the demonstrations need."
    # These limits bind on the measured tracking error, and `train --write` never changes them.
    if status.limited_by.partition(".limits.")[2].startswith(("distance", "following")):
        remedy = "The arm fell behind its target. Check for contact, or a slow or soft controller."
    return f"Limits cost {status.limited_ms / 1000:.1f} s{limit}. {remedy}"


class Telemetry:
    def __init__(self, max_length: int | None = 200) -> None:
        """Keep at most `max_length` requests and traces, or all of them if it is None."""
        self._max_length = max_length
        self.requests: deque[RequestRecord] = deque(maxlen=max_length)
        self.traces: dict[str, deque[MotionTrace]] = {}
        self.health: dict[str, deque[StreamHealth]] = {}
        self.executor: ExecutorStatus | None = None
        self.server: ServerStatus | None = None
        self._status_received_s = 0.0
        self._unmatched: dict[int, Any] = {}
        self._controller_ms = float("nan")
        self._controller_ns = 0

    def add(self, message: tuple[Any, ...]) -> None:
        if isinstance(message, ActionChunk):
            self._match_request(message._replace(actions=np.zeros(0)))
        elif isinstance(message, ChunkReport):
            self._match_request(message)
        elif isinstance(message, MotionTrace):
            self.traces.setdefault(message.arm, deque(maxlen=self._max_length)).append(message)
        elif isinstance(message, StreamHealth):
            self.health.setdefault(message.stream, deque(maxlen=LATENCY_WINDOW * 2)).append(message)
        elif isinstance(message, ExecutorStatus):
            self.executor, self._status_received_s = message, time.monotonic()
        elif isinstance(message, ServerStatus):
            self.server = message

    def _match_request(self, message: ActionChunk | ChunkReport) -> None:
        other = self._unmatched.pop(message.request_ns, None)
        if isinstance(message, ActionChunk) and isinstance(other, ChunkReport):
            self.requests.append(RequestRecord(message, other))
        elif isinstance(message, ChunkReport) and isinstance(other, ActionChunk):
            self.requests.append(RequestRecord(other, message))
        else:
            self._unmatched[message.request_ns] = message
            if len(self._unmatched) > 10 * LATENCY_WINDOW:
                del self._unmatched[next(iter(self._unmatched))]

    def get_motions(self, arm: str) -> list[tuple[Signal, Signal]]:
        """Return a (targets, measured positions) pair for each run of `arm`."""
        traces = self.traces[arm]
        sent_ns, targets = concatenate_traces(traces, "sent_ns", "targets")
        capture_ns, measured = concatenate_traces(traces, "capture_ns", "measured")
        columns = slice(3 if traces[0].cartesian else None)
        runs = np.repeat([t.run_start_ns for t in traces], [len(t.sent_ns) for t in traces])
        segments = np.split(np.arange(len(sent_ns)), np.flatnonzero(np.diff(runs)) + 1)
        return [
            (Signal(sent_ns[p], targets[p, columns]), Signal(capture_ns[p], measured[p, columns]))
            for p in segments
        ]

    def estimate_controller_lags_ms(self) -> dict[str, float]:
        """Estimate the actuation lag of each arm that has moved enough."""
        lags = {arm: estimate_tracking_lag(self.get_motions(arm)) for arm in self.traces}
        return {arm: lag.lag_ms for arm, lag in lags.items() if lag}

    def compute_metrics(self) -> Figures | None:
        requests, status = list(self.requests)[-LATENCY_WINDOW:], self.executor
        if not requests or status is None:
            return None
        if status.is_moving and abs(status.time_ns - self._controller_ns) > SECOND:
            self._controller_ms = max(
                self.estimate_controller_lags_ms().values(), default=self._controller_ms
            )
            self._controller_ns = status.time_ns
        stages_ms = zip(*(request.stages_ms for request in requests), strict=True)
        inference_ms, transport_ms, executor_ms = map(median, stages_ms)
        return Figures(
            requests[-1].chunk.estimate_ns / MS,
            median(request.latency_ms for request in requests),
            find_slowest_sensor(requests)[0],
            inference_ms,
            transport_ms,
            executor_ms,
            self._controller_ms,
            status.plan_left_ms,
            status.seam,
        )

    def _compute_stream_rates(self) -> dict[str, tuple[float, float]]:
        """Return each stream's rate in Hz and its newest sample's age in ms."""
        rows = {}
        for name, recent in sorted(self.health.items()):
            first, last = recent[0], recent[-1]
            span_s = (last.newest_ns - first.newest_ns) / SECOND
            executor_ns = self.executor.time_ns if self.executor else 0
            now_ns = max(executor_ns, last.newest_ns + last.delay_ns)
            rate_hz = (last.count - first.count) / span_s if span_s > 0 else 0
            rows[name] = rate_hz, (now_ns - last.newest_ns) / MS if last.count else float("nan")
        return rows

    @property
    def has_timed_out(self) -> bool:
        return (
            self.executor is not None
            and time.monotonic() - self._status_received_s > _STATUS_TIMEOUT_S
        )

    def format_headline(self) -> str:
        status, server = self.executor, self.server
        if status is None:
            return "Waiting for the executor."
        if self.has_timed_out:
            return "The executor has gone silent."
        text = f"{status.state.capitalize()}. "
        if status.state == ExecutorState.RUNNING:
            text += _SOURCE_LABELS.get(status.driver, status.driver)
            if status.driver == POLICY and status.speed != 1:
                text += f" at speed {status.speed:g}"
            text += ". "
        if status.reason:
            text += f"{status.reason}: {status.message} "
        if limit_delay := describe_limit_delay(status):
            text += f"{limit_delay} "
        if server and not status.is_moving:
            text += " ".join([server.failure or server.timing_problem, *server.problems])
        return text.strip()

    def _get_discontinuity_unit(self) -> str:
        """Return the chunk discontinuity's unit, which is known only once a trace has arrived."""
        units = {"mm" if traces[-1].cartesian else "mrad" for traces in self.traces.values()}
        return " or ".join(sorted(units or {"mm", "mrad"}))

    def format_rows(self) -> list[tuple[str, str]]:
        """Return the live metrics as (name, text) rows."""
        metrics = self.compute_metrics()
        server = self.server
        rows = []
        if metrics and server:
            trained_ms = server.max_start_delay_ns / MS
            suffix = ", outside it" if 0 < trained_ms < metrics.latency_ms else ""
            rows += [
                ("latency", f"{metrics.latency_ms:.1f} ms, estimated {metrics.estimated_ms:.1f}"),
                ("trained range", f"0 to {trained_ms:.0f} ms{suffix}"),
                ("injected timing", server.timing),
                *((stage, f"{getattr(metrics, f'{stage}_ms'):.1f} ms") for stage in STAGES),
                ("plan left", f"{metrics.plan_left_ms:.0f} ms"),
                ("seam", f"{metrics.seam:.1f} {self._get_discontinuity_unit()}"),
            ]
        for name, (rate_hz, age_ms) in self._compute_stream_rates().items():
            rows.append((name, f"{rate_hz:.0f} Hz, {age_ms:.0f} ms old"))
        return [(name, text.replace("nan ms", "unknown")) for name, text in rows]
