"""Analysis of a run log: the latency of each stage, and how each run terminated."""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from chronos_policy_ros.messages import ExecutorState, ExecutorStatus
from chronos_policy_ros.monitor.run_log.reader import RunLog
from chronos_policy_ros.monitor.telemetry import (
    LATENCY_STAGES,
    TELEMETRY_TYPES,
    Telemetry,
    find_slowest_sensor,
)
from chronos_policy_ros.timing.units import MS, SECOND

_NEGLIGIBLE_MS = 20
_REMEDIES = {
    "sensor": "Lower its resolution or exposure, or check its driver and link.",
    "inference": "Use fewer denoising steps or a faster back end.",
    "transport": "Check the link between the policy server and the executor.",
    "executor": "Give the executor real-time priority, or a core of its own.",
    "controller": "Stiffen it, or if this is its normal lag, run `chronos calibrate actuation`.",
}


class RunSummary(NamedTuple):
    stage: str
    """The stage with the largest delay, or "none"."""
    verdict: str
    stages_ms: dict[str, float]
    requests: int
    latency_ms: dict[str, float]
    capture_to_target_ms: float
    stale_actions: int


class RunLogAnalysis:
    def __init__(self, path: Path) -> None:
        self.run_log = RunLog(path)
        self.telemetry = Telemetry(max_length=None)
        self.runs: dict[int, ExecutorStatus] = {}
        self.final_statuses: dict[int, ExecutorStatus] = {}
        self.late_ms = 0.0
        self.source_durations_s: dict[str, float] = defaultdict(float)
        """The time for which each command source controlled the arm."""
        self.ended_ns: dict[int, int] = {}
        """By run start time, the time of the run's first status that is not "running"."""
        for message in self.run_log.read_messages(TELEMETRY_TYPES):
            self._add(message)
        self.requests = [request for request in self.telemetry.requests if request.report.followed]
        if not self.runs:
            raise self.run_log.no_run_error
        self.start_ns = min(self.runs)
        self.summary = self._summarize()

    def _add(self, message: tuple[Any, ...]) -> None:
        self.telemetry.add(message)
        if isinstance(message, ExecutorStatus):
            previous = self.runs.get(message.run_start_ns)
            if previous and previous.state == ExecutorState.RUNNING and message.is_moving:
                elapsed_s = (message.time_ns - previous.time_ns) / SECOND
                self.source_durations_s[previous.driver] += elapsed_s
            if message.is_moving:
                self.runs[message.run_start_ns] = message
                self.late_ms = max(self.late_ms, message.late_ms)
            if message.run_start_ns in self.runs:
                self.final_statuses[message.run_start_ns] = message
                if message.state != ExecutorState.RUNNING:
                    self.ended_ns.setdefault(message.run_start_ns, message.time_ns)

    def _summarize(self) -> RunSummary:
        requests, arms = self.requests, self.run_log.robot.arms
        sensor_ms, sensor = find_slowest_sensor(requests)
        medians_ms = np.median([r.stages_ms for r in requests] or [(0, 0, 0)], axis=0).tolist()
        stages_ms = {"sensor": sensor_ms, **dict(zip(LATENCY_STAGES, medians_ms, strict=True))}
        lost_ms = dict(stages_ms)
        if lags_ms := self.telemetry.estimate_controller_lags_ms():
            stages_ms["controller"] = max(lags_ms.values())
            nominal_ms = {name: 1000 * arms[name].controller.actuation_lag_s for name in lags_ms}
            lost_ms["controller"] = max(lags_ms[name] - nominal_ms[name] for name in lags_ms)
        stage = max(lost_ms, key=lambda name: lost_ms[name])
        locations = {"sensor": f"the sensor '{sensor}'", "executor": "the executor"}
        location = locations.get(stage, stage)
        amount = f"{lost_ms[stage]:.0f} ms"
        if stage == "controller":
            location, amount = "the controller", f"{amount} beyond its calibrated lag"
        text = f"Most time was lost in {location}: {amount}. {_REMEDIES[stage]}"
        if not requests:
            stage, text = "none", "No chunk was followed. See the termination reasons below."
        elif lost_ms[stage] < _NEGLIGIBLE_MS:
            stage = "none"
            text = f"No stage lost over {_NEGLIGIBLE_MS} ms. The most was in {location}: {amount}."
        latencies_ms = [request.latency_ms for request in requests]
        p50, p99 = np.percentile(latencies_ms or [0], (50, 99)).round(2).tolist()
        return RunSummary(
            stage,
            text,
            {name: round(value, 1) for name, value in stages_ms.items()},
            len(requests),
            {"p50": p50, "p99": p99},
            round(self._compute_capture_to_target_ms(), 1),
            sum(request.report.dropped for request in requests),
        )

    def _compute_capture_to_target_ms(self) -> float:
        """Return the median time from an image's capture to its chunk's first target."""
        cameras = {n for n, s in self.run_log.robot.streams.items() if s.modality == "image"}
        traces = next(iter(self.telemetry.traces.values()), ())
        sent_ns = np.concatenate([trace.sent_ns for trace in traces] or [np.zeros(1, int)])
        delays_ms = []
        for chunk, report in self.requests:
            image_ns = max(
                (t for n, t in zip(chunk.streams, chunk.capture_ns, strict=True) if n in cameras),
                default=0,
            )
            effective_ns = max(report.usable_ns, chunk.first_action_ns - chunk.leads_ns[0])
            index = np.searchsorted(sent_ns, effective_ns)
            if image_ns and index < len(sent_ns):
                delays_ms.append((sent_ns[index] - image_ns) / MS)
        return float(np.median(delays_ms or [0]))
