"""The results of `chronos reproduce` as Markdown tables and a figure."""

import json
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from chronos_policy_ros.evaluation.paper.experiments import TABLES, ExperimentRow
from chronos_policy_ros.evaluation.paper.reproduce import CPU_TIMES_FILE, get_cell_path
from chronos_policy_ros.monitor.confidence_interval import compute_wilson_interval
from chronos_policy_ros.monitor.reports import html_builder


class SuccessRate(NamedTuple):
    """A success rate and its 95% interval, in percent."""

    percent: float
    low: float
    high: float


ResultTable = list[tuple[ExperimentRow, dict[str, SuccessRate | None]]]
"""Every row has the same timing conditions."""


def write_results(output_directory: Path) -> str:
    """Write `results.md` and `results.png`, and return the text. Empty rows are omitted."""
    tables = {}
    for title, rows in TABLES.items():
        if table := _load_table(output_directory, rows):
            tables[title] = table
    lines = []
    figure, plots = html_builder.create_plots(len(tables), 1, 2.2 * len(tables))
    for axes, (title, table) in zip(plots, tables.items(), strict=True):
        lines += _format_table(title, table)
        _plot_table(axes, title, table)
    figure.savefig(output_directory / "results.png", dpi=90)
    text = "\n".join([*lines, _format_cpu_time(output_directory)])
    (output_directory / "results.md").write_text(text)
    return text


def _format_cpu_time(output_directory: Path) -> str:
    if not (output_directory / CPU_TIMES_FILE).exists():
        return ""
    core_s: Counter[str] = Counter()
    for line in (output_directory / CPU_TIMES_FILE).read_text().splitlines():
        step = json.loads(line)
        core_s[step["stage"]] += step["core_s"]
    stages = ", ".join(f"{seconds / 60:.0f} {stage}" for stage, seconds in core_s.items())
    return f"This took {core_s.total() / 60:.0f} core-minutes: {stages}.\n"


def _load_table(output_directory: Path, rows: list[ExperimentRow]) -> ResultTable:
    timings = dict.fromkeys(timing for row in rows for timing in row.episodes)
    table = []
    for row in rows:
        cells: dict[str, SuccessRate | None] = dict.fromkeys(timings)
        for timing in row.episodes:
            cells[timing] = _load_cell(get_cell_path(output_directory, row, timing))
        if any(cells.values()):
            table.append((row, cells))
    return table


def _load_cell(path: Path) -> SuccessRate | None:
    if not path.exists():
        return None
    counts = json.loads(path.read_text())
    successes, episodes = counts["successes"], counts["episodes"]
    return SuccessRate(100 * successes / episodes, *compute_wilson_interval(successes, episodes))


def _get_timings(table: ResultTable) -> list[str]:
    _, cells = table[0]
    return list(cells)


def _format_table(title: str, table: ResultTable) -> list[str]:
    header = ["Success, %", "Episodes", *(f"`{timing}`" for timing in _get_timings(table))]
    lines = [f"### {title}", "", _format_row(header), _format_row(["---"] * len(header))]
    for row, cells in table:
        values = ("{:.3g} ({:.0f}-{:.0f})".format(*cell) if cell else "" for cell in cells.values())
        counts = [str(count) for count in row.episodes.values()]
        episodes = ", ".join(counts) if len(set(counts)) > 1 else counts[0]
        lines.append(_format_row([row.label, episodes, *values]))
        if row.published:
            published = (f"*{percent}*" for percent in row.published)
            lines.append(_format_row(["*in the paper*", "450", *published]))
    return [*lines, ""]


def _format_row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _plot_table(axes: Any, title: str, table: ResultTable) -> None:
    width = 0.8 / len(table)
    for index, (row, cells) in enumerate(table):
        filled = [cell or SuccessRate(np.nan, np.nan, np.nan) for cell in cells.values()]
        percent, low, high = np.array(filled).T
        x = np.arange(len(cells)) - 0.4 + (index + 0.5) * width
        errors = np.abs([percent - low, high - percent])
        axes.bar(x, percent, width, yerr=errors, label=row.label, error_kw={"linewidth": 0.7})
    axes.set_xticks(range(len(_get_timings(table))), _get_timings(table))
    axes.set(title=title, ylabel="success, %", ylim=(0, 100))
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
