"""The bars of the request timeline, which the panel and the report both draw."""

from collections.abc import Sequence

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.monitor.telemetry import RequestRecord
from chronos_policy_ros.timing.units import MS

COLOURS = {
    "capture to arrival": "#0072b2",
    "inference": "#e69f00",
    "transport": "#cc79a7",
    "dropped": "#d55e00",
    "executed": "#009e73",
    "unused": "#c9ced4",
}


def compute_bars(requests: Sequence[RequestRecord], origin_ns: int) -> dict[str, Floats]:
    """Return [N, 3] of start and end (ms from `origin_ns`) and y, for each key of `COLOURS`."""
    bars: dict[str, list[tuple[float, float, float]]] = {name: [] for name in COLOURS}

    def add_bar(name: str, start_ns: int, end_ns: int, y: float) -> None:
        if end_ns > start_ns:
            bars[name].append(((start_ns - origin_ns) / MS, (end_ns - origin_ns) / MS, y))

    for index, (chunk, report) in enumerate(requests):
        row = len(requests) - 1 - index
        pairs = zip(chunk.capture_ns.tolist(), chunk.arrival_ns.tolist(), strict=True)
        for stream_index, (capture_ns, arrival_ns) in enumerate(pairs):
            offset = 0.6 * stream_index / len(chunk.streams)
            add_bar("capture to arrival", capture_ns, arrival_ns, row - 0.25 + offset)
        add_bar("inference", chunk.request_ns, chunk.answered_ns, row - 0.15)
        add_bar("transport", chunk.answered_ns, report.usable_ns, row - 0.15)
        first_ns = report.usable_ns if chunk.from_arrival else chunk.first_action_ns
        end_ns = first_ns + (chunk.horizon - 1) * chunk.period_ns
        begin_ns = replaced_ns = max(first_ns, report.usable_ns)
        if report.followed and row:
            next_chunk, next_report = requests[index + 1]
            replaced_ns = min(max(next_chunk.first_action_ns, next_report.usable_ns), end_ns)
        elif report.followed:
            replaced_ns = min(max(origin_ns, begin_ns), end_ns)
        add_bar("dropped", first_ns, min(report.usable_ns, end_ns), row + 0.15)
        add_bar("executed", begin_ns, replaced_ns, row + 0.15)
        add_bar("unused", replaced_ns, end_ns, row + 0.15)
    return {name: np.array(rows).reshape(-1, 3) for name, rows in bars.items()}
