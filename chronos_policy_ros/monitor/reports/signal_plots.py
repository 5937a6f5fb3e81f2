"""Plots of camera images and signals on one time axis, with shaded intervals."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from chronos_policy_ros.array_types import Array, Bools, Ints
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.monitor.reports import html_builder
from chronos_policy_ros.timing.lag_estimation import Signal
from chronos_policy_ros.timing.units import SECOND

_STRIP_IMAGE_COUNT = 8
BLUE, ORANGE = "#0072b2", "#e69f00"
EXCLUDED, OPERATOR, HOMING, HOLD = "excluded", "operator", "homing", "hold"
_MARK_COLOURS = {EXCLUDED: "#8c959f", OPERATOR: "#009e73", HOMING: "#cc79a7", HOLD: "#d55e00"}
_MAX_POINTS = 3000
_ROW_INCHES = 0.85


class SignalRow(NamedTuple):
    """One scalar over time. Each signal has one column and is drawn as one line."""

    label: str
    commanded: Sequence[Signal] = ()
    measured: Sequence[Signal] = ()


class TimeMark(NamedTuple):
    kind: str
    start_ns: int
    end_ns: int


class SignalPlots(NamedTuple):
    """The argument of the `signals` macro in page.html. All images are base64 PNGs."""

    image_strips: list[list[tuple[str, str]]]
    figure_png: str = ""


def select_column(signal: Signal, index: int) -> Signal:
    return Signal(signal.times_ns, signal.values[:, index, None])


def make_motion_rows(
    robot: Robot, name: str, commanded: Sequence[Signal], measured: Sequence[Signal]
) -> list[SignalRow]:
    """Make a row for each joint of the arm `name`, or for each axis of its position."""
    labels = robot.get_joint_names(robot.arms[name]) or ("x, m", "y, m", "z, m")
    return [
        SignalRow(
            label if len(robot.arms) == 1 else f"{name}\n{label}",
            [select_column(signal, index) for signal in commanded],
            [select_column(signal, index) for signal in measured],
        )
        for index, label in enumerate(labels)
    ]


def make_force_row(name: str, wrenches: Signal) -> SignalRow:
    magnitude_n = np.linalg.norm(wrenches.values[:, :3], axis=1, keepdims=True)
    return SignalRow(f"{name}, N", measured=[Signal(wrenches.times_ns, magnitude_n)])


def find_marks(kind: str, times_ns: Ints, mask: Bools) -> list[TimeMark]:
    """Return a mark for each contiguous true segment of `mask`."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
    return [TimeMark(kind, *span_ns) for span_ns in times_ns.take(edges, mode="clip").tolist()]


def select_images(capture_ns: Ints, start_ns: int, end_ns: int) -> list[int]:
    """Return the index of the image nearest the centre of each cell of the strip."""
    centres_ns = (np.arange(_STRIP_IMAGE_COUNT) + 0.5) / _STRIP_IMAGE_COUNT * (end_ns - start_ns)
    return [int(np.abs(capture_ns - start_ns - centre_ns).argmin()) for centre_ns in centres_ns]


def plot_signals(
    span_ns: tuple[int, int],
    rows: Sequence[SignalRow],
    marks: Sequence[TimeMark] = (),
    images: Mapping[str, Sequence[tuple[int, Array]]] | None = None,
    *,
    zero_ns: int | None = None,
    names: tuple[str, str] = ("commanded", "measured"),
) -> SignalPlots:
    """Plot `rows` over `span_ns`, below each camera's (capture_ns, RGB) from `select_images`.

    The time axis counts from `zero_ns`. `names` label the commanded and the measured lines.
    """
    origin_ns = span_ns[0] if zero_ns is None else zero_ns

    def to_seconds(times_ns: Any) -> Any:
        return (times_ns - origin_ns) / SECOND

    strips = [
        [
            (f"{camera}, {to_seconds(t):.1f} s", html_builder.encode_image(pixels))
            for t, pixels in strip
        ]
        for camera, strip in (images or {}).items()
    ]
    if not rows:
        return SignalPlots(strips)
    figure, plots = _get_empty_plots(len(rows))
    legend = {}
    for axes, row in zip(plots, rows, strict=True):
        lines = (names[1], ORANGE, row.measured), (names[0], BLUE, row.commanded)
        for name, colour, signals in lines:
            for times_ns, values in signals:
                indices = _decimate(values[:, 0])
                times_s = to_seconds(times_ns[indices])
                (legend[name],) = axes.plot(times_s, values[indices], colour, lw=1.1)
        for kind, start_ns, end_ns in marks:
            style = {"color": _MARK_COLOURS[kind], "alpha": 0.22, "linewidth": 0.8}
            legend[kind] = axes.axvspan(to_seconds(start_ns), to_seconds(end_ns), **style)
        axes.set_ylabel(row.label, rotation=0, ha="right", va="center", wrap=True)
        axes.ticklabel_format(axis="y", useOffset=False)
    right_ns = max(span_ns[1], span_ns[0] + 1)
    plots[-1].set(xlabel="s", xlim=(to_seconds(span_ns[0]), to_seconds(right_ns)))
    figure.legend(legend.values(), legend, frameon=False, ncols=6, loc="upper right", borderpad=0)
    return SignalPlots(strips, html_builder.encode_figure(figure))


@functools.cache
def _get_shared_plots(row_count: int) -> tuple[Figure, list[Any]]:
    return html_builder.create_time_plots(row_count, _ROW_INCHES)


def _get_empty_plots(row_count: int) -> tuple[Figure, list[Any]]:
    """Return a reused figure, since creating axes and ticks takes longer than drawing them."""
    figure, plots = _get_shared_plots(row_count)
    figure.legends.clear()
    for axes in plots:
        for artist in (*axes.lines, *axes.patches):
            artist.remove()
        axes.relim()
        axes.set_ylim(0, 1, auto=True)
    return figure, plots


def _decimate(values: Array) -> Ints:
    """Return the indices to draw. Each block keeps its extremes, as a peak may explain a hold."""
    block_size = len(values) // _MAX_POINTS
    if block_size < 2:
        return np.arange(len(values))
    starts = np.arange(len(values) // block_size) * block_size
    blocks = values[: len(starts) * block_size].reshape(-1, block_size)
    tail = np.arange(blocks.size, len(values))
    return np.unique(np.concatenate([starts + blocks.argmin(1), starts + blocks.argmax(1), tail]))
