"""The report on a run log: why a run failed, what the arm did, and the latency of each stage."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from chronos_policy_ros.array_types import Array
from chronos_policy_ros.execution.termination import NORMAL_REASONS
from chronos_policy_ros.messages import (
    COMMAND_SOURCES,
    HOME,
    OPERATOR,
    ExecutorState,
    ExecutorStatus,
    ModelInput,
    MotionTrace,
    decode_samples,
)
from chronos_policy_ros.monitor.reports import html_builder, signal_plots
from chronos_policy_ros.monitor.reports.signal_plots import SignalRow, TimeMark
from chronos_policy_ros.monitor.run_log.analysis import RunLogAnalysis
from chronos_policy_ros.monitor.run_log.standard_messages import get_wrench_topic
from chronos_policy_ros.monitor.telemetry import (
    LATENCY_STAGES,
    concatenate_traces,
    describe_limit_delay,
)
from chronos_policy_ros.monitor.timeline import COLOURS, compute_bars
from chronos_policy_ros.timing.lag_estimation import Signal
from chronos_policy_ros.timing.units import MS, SECOND

PLOTTED_S = 30
_MARK_KINDS = {OPERATOR: signal_plots.OPERATOR, HOME: signal_plots.HOMING}


def is_hold(status: ExecutorStatus) -> bool:
    has_fault = status.reason not in ("", *NORMAL_REASONS)
    return has_fault and status.state in (ExecutorState.STOPPING, ExecutorState.HOLD)


class RunPlotter:
    """Plots the last `PLOTTED_S` seconds of the run that began at `start_ns`."""

    def __init__(self, analysis: RunLogAnalysis, start_ns: int) -> None:
        self._analysis = analysis
        self._robot = analysis.run_log.robot
        self._start_ns = start_ns
        self._traces = {
            arm: [trace for trace in traces if trace.run_start_ns == start_ns]
            for arm, traces in analysis.telemetry.traces.items()
        }
        ends_ns = [int(traces[-1].sent_ns[-1]) for traces in self._traces.values() if traces]
        end_ns = max([analysis.runs[start_ns].time_ns, *ends_ns])
        self._span_ns = max(start_ns, end_ns - PLOTTED_S * SECOND), end_ns
        self._samples = self._read_samples()

    def plot(self) -> signal_plots.SignalPlots:
        rows: list[SignalRow] = []
        marks: list[TimeMark] = []
        for arm, traces in self._traces.items():
            if traces:
                rows += self._make_arm_rows(arm, traces)
                marks = self._make_source_marks(traces)
        if is_hold(self._analysis.final_statuses[self._start_ns]):
            ended_ns = self._analysis.ended_ns[self._start_ns]
            marks.append(
                TimeMark(signal_plots.HOLD, min(ended_ns, self._span_ns[1]), self._span_ns[1])
            )
        images = {}
        for name, samples in self._samples.items():
            stream = self._robot.streams[name]
            if stream.is_camera:
                times_ns = sorted(samples)
                indices = signal_plots.select_images(np.array(times_ns), *self._span_ns)
                images[name] = [(times_ns[row], samples[times_ns[row]]) for row in indices]
            elif stream.measures == "wrench":
                rows.append(signal_plots.make_force_row(name, self._get_signals(name)[0]))
        return signal_plots.plot_signals(self._span_ns, rows, marks, images, zero_ns=self._start_ns)

    def _read_samples(self) -> dict[str, dict[int, Array]]:
        """Return values by stream and time. Raw forces replace the model's inputs, if logged."""
        run_log, streams = self._analysis.run_log, self._robot.streams
        samples: dict[str, dict[int, Array]] = defaultdict(dict)
        forces: dict[str, dict[int, Array]] = defaultdict(dict)
        topics = {get_wrench_topic(name): name for name in streams}
        for topic, arrival_ns, message in run_log.read_span(self._span_ns, ModelInput, topics):
            if topic in topics:
                force = message.wrench.force
                forces[topics[topic]][arrival_ns] = np.array([force.x, force.y, force.z])
                continue
            for batch in message.samples:
                values = decode_samples(batch, streams[batch.stream])
                samples[batch.stream].update(zip(batch.capture_ns.tolist(), values, strict=True))
        return {name: by_time for name, by_time in (samples | forces).items() if by_time}

    def _get_signals(self, stream: str) -> list[Signal]:
        if stream not in self._samples:
            return []
        times_ns, values = zip(*sorted(self._samples[stream].items()), strict=True)
        return [Signal(np.array(times_ns), np.array(values))]

    def _concatenate(self, traces: list[MotionTrace], time_key: str, value_key: str) -> Signal:
        return concatenate_traces(traces, time_key, value_key).slice_time(
            self._span_ns[0], self._span_ns[1] + 1
        )

    def _make_arm_rows(self, name: str, traces: list[MotionTrace]) -> list[SignalRow]:
        targets = self._concatenate(traces, "sent_ns", "targets")
        measured = self._concatenate(traces, "capture_ns", "measured")
        rows = signal_plots.make_motion_rows(self._robot, name, [targets], [measured])
        if gripper := self._robot.arms[name].gripper:
            widths = self._concatenate(traces, "sent_ns", "widths")
            rows.append(SignalRow(gripper.state, [widths], self._get_signals(gripper.state)))
        return rows

    def _make_source_marks(self, traces: list[MotionTrace]) -> list[TimeMark]:
        """Mark teleoperation and homing. Logs of release 0.1.0 record no command source."""
        if not len(traces[0].drivers):
            return []
        times_ns, codes = self._concatenate(traces, "sent_ns", "drivers")
        return [
            mark
            for source, kind in _MARK_KINDS.items()
            for mark in signal_plots.find_marks(
                kind, times_ns, codes[:, 0] == COMMAND_SOURCES.index(source)
            )
        ]


_TIMELINE_ROWS, _MAX_POINTS = 14, 4000
_NOTABLE_FRACTION = 0.1


class RunReport(RunLogAnalysis):
    @property
    def selected_run_ns(self) -> int:
        """The start of the last run that ended in a hold, or else of the last run."""
        held_ns = [start_ns for start_ns, status in self.final_statuses.items() if is_hold(status)]
        return max(held_ns or self.runs)

    @property
    def cause(self) -> str:
        """Why the selected run failed, as far as the executor's status shows."""
        start_ns = self.selected_run_ns
        run, final = self.runs[start_ns], self.final_statuses[start_ns]
        duration_s = (self.ended_ns.get(start_ns, run.time_ns) - start_ns) / SECOND
        if is_hold(final):
            text = f"ended after {duration_s:.1f} s in the hold '{final.reason}'. {final.message}"
        else:
            text = f"had no fault in its {duration_s:.1f} s."
        notable_ms = _NOTABLE_FRACTION * 1000 * duration_s
        if run.starved_ms > notable_ms:
            text += f" For {run.starved_ms / 1000:.1f} s it had no plan to follow."
        if limit_delay := describe_limit_delay(run):
            text += f" {limit_delay}"
        if not is_hold(final):
            text += " If it failed at its task, compare the model's images with its targets."
        if len(self.runs) == 1:
            return f"The run {text}"
        return f"Run {sorted(self.runs).index(start_ns) + 1} of {len(self.runs)} {text}"

    def render_html(self) -> str:
        latency: dict[str, Any] = {}
        if self.requests:
            latency["stage_rows"] = self._format_stage_rows()
            latency["distribution_png"] = self._plot_latency()
            latency["timeline_png"] = self._plot_timeline()
        return html_builder.render_page(
            "run_report.html",
            "Why did this run fail?",
            cause=self.cause,
            latency_summary=self.summary.verdict,
            plotted_s=PLOTTED_S,
            run_plots=RunPlotter(self, self.selected_run_ns).plot(),
            bag_name=self.run_log.bag.path.name,
            statistics=self._format_statistics(),
            latency=latency,
        )

    def _format_statistics(self) -> list[tuple[str, str]]:
        server, runs, summary = self.telemetry.server, self.runs.values(), self.summary
        reasons = Counter(
            f"{s.reason}: {s.message}" if s.reason else "not recorded"
            for s in self.final_statuses.values()
        )
        total_s = sum(s.time_ns - s.run_start_ns for s in runs) / SECOND
        limited = f"{sum(s.limited_ms for s in runs) / 1000:.1f} s"
        if limit_keys := sorted({s.limited_by for s in runs if s.limited_by}):
            limited += f", mostly to {', '.join(limit_keys)}"
        return [
            ("Model", f"{server.model} on {server.backend}" if server else "unknown"),
            ("Injected timing", server.timing if server else "unknown"),
            ("Runs", f"{len(runs)}, {total_s:.1f} s in all"),
            ("Speed", ", ".join(sorted({f"{s.speed:g}" for s in runs if s.speed})) or "no policy"),
            (
                "Driven by",
                ", ".join(f"{name} {s:.1f} s" for name, s in self.source_durations_s.items()),
            ),
            *((f"Ended ({count})", reason) for reason, count in reasons.most_common(10)),
            ("Requests", f"{summary.requests}, with {summary.stale_actions} stale actions dropped"),
            ("Capture to target", f"{summary.capture_to_target_ms:.1f} ms (median)"),
            ("Time lost to limits", limited),
            ("Without a plan", f"{sum(s.starved_ms for s in runs) / 1000:.1f} s"),
            ("Worst tick", f"{self.late_ms:.1f} ms late"),
        ]

    def _format_stage_rows(self) -> list[list[str]]:
        delays = [request.delivery_ms for request in self.requests]
        stages = {f"sensor: {name}": [row.get(name, 0) for row in delays] for name in delays[-1]}
        for index, name in enumerate(LATENCY_STAGES):
            stages[name] = [request.stages_ms[index] for request in self.requests]
        rows = [
            [name, *(f"{value:.1f}" for value in np.percentile(times_ms, (50, 99, 100)))]
            for name, times_ms in stages.items()
        ]
        lag_ms = self.summary.stages_ms.get("controller")
        lag = "too little motion" if lag_ms is None else f"{lag_ms:.1f}"
        return [*rows, ["controller", lag, "", ""]]

    def _plot_latency(self) -> str:
        figure, (histogram, series) = html_builder.create_plots(1, 2, 2.8, width_ratios=(1, 2))
        histogram.hist([request.latency_ms for request in self.requests], 40, color="#0072b2")
        histogram.set(xlabel="request to usable chunk, ms", ylabel="requests")
        sampled = self.requests[:: len(self.requests) // _MAX_POINTS + 1]
        times_s = [(r.chunk.request_ns - self.start_ns) / SECOND for r in sampled]
        actual_ms = [r.latency_ms for r in sampled]
        estimated_ms = [r.chunk.estimate_ns / MS for r in sampled]
        series.plot(times_s, actual_ms, ".", markersize=3, color="#d55e00", label="actual")
        series.plot(times_s, estimated_ms, color="#0072b2", label="estimated")
        series.set(xlabel="s", ylabel="ms", ylim=(0, 1.25 * series.get_ylim()[1]))
        if self.telemetry.server:
            trained_ms = self.telemetry.server.max_start_delay_ns / MS
            series.axhspan(0, trained_ms, color="#e3f4ee", zorder=0, label="trained range")
        series.legend(frameon=False, ncols=3, loc="upper left")
        return html_builder.encode_figure(figure)

    def _plot_timeline(self) -> str:
        index = int(np.argmax([request.latency_ms for request in self.requests]))
        slowest = self.requests[index].chunk
        nearby = self.requests[max(index - _TIMELINE_ROWS // 2, 0) :][:_TIMELINE_ROWS]
        same_run = [request for request in nearby if request.chunk.run == slowest.run]
        figure, (axes,) = html_builder.create_plots(1, 1, 3.2)
        for name, bars in compute_bars(same_run, slowest.request_ns).items():
            start_ms, end_ms, y = bars.T
            style = {"capstyle": "projecting", "zorder": 1 if name == "unused" else 2}
            axes.hlines(y, start_ms, end_ms, COLOURS[name], linewidth=4, label=name, **style)
        axes.set(xlabel="ms from the slowest request", yticks=[])
        figure.legend(frameon=False, ncols=6, loc="outside upper center")
        return html_builder.encode_figure(figure)
