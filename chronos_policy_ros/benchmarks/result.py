"""The result type and timing helpers that the benchmarks share."""

import os
import platform
import re
from collections.abc import Callable
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple


class BenchmarkResult(NamedTuple):
    """Our cost and the baseline's, in `unit`. Lower is better."""

    ours: float
    baseline: float
    unit: str
    details: dict[str, Any]


def describe_hardware() -> str:
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {match[1] if match else platform.machine()}"


def measure_alternately(
    ours: Callable[[], object], baseline: Callable[[], object], rounds: int
) -> list[float]:
    """Run both alternately for a warm-up round and `rounds` more. Return both medians in ms."""
    times_s: list[list[float]] = [[], []]
    for _ in range(rounds + 1):
        for function, durations_s in zip((ours, baseline), times_s, strict=True):
            start_s = perf_counter()
            function()
            durations_s.append(perf_counter() - start_s)
    return [1000 * median(durations_s[1:]) for durations_s in times_s]
