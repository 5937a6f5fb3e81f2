"""The report on a training run: its loss, and its predictions for held-out episodes."""

from collections.abc import Iterator

import numpy as np
from matplotlib.ticker import LogFormatter
from scipy.ndimage import uniform_filter1d
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.monitor.reports import html_builder, signal_plots
from chronos_policy_ros.monitor.reports.signal_plots import SignalRow
from chronos_policy_ros.runtime.bundle.bundle import Bundle
from chronos_policy_ros.timing.lag_estimation import Signal
from chronos_policy_ros.training.run_directory import LOGS
from chronos_policy_ros.training.validation import ValidationMetrics
from chronos_policy_ros.training.validation_predictions import (
    PREDICTIONS,
    EpisodePredictions,
    read_predictions,
)

_SMOOTHED_POINTS = 100


def render_training_report(bundle: Bundle, robot: Robot) -> str:
    """Render the report from the `logs` directory that training wrote in `bundle`."""
    validation, predictions = None, []
    if errors := bundle.manifest.record["held_out"]:
        held_out = ValidationMetrics(**errors)
        validation = {"summary": held_out.summary, "table": held_out.table}
        for predicted in read_predictions(bundle.path / LOGS / PREDICTIONS):
            predictions.append((predicted.name, _plot_predictions(robot, predicted)))
    context = {"validation": validation, "predictions": predictions, "loss_png": _plot_loss(bundle)}
    return html_builder.render_page("training_report.html", "Has the model learned?", **context)


def _plot_loss(bundle: Bundle) -> str:
    log = EventAccumulator(str(bundle.path / LOGS), {"scalars": 0}).Reload()
    # A resumed run logs some steps twice.
    by_step = {event.step: event.value for event in log.Scalars("loss")}
    steps, losses = np.array(sorted(by_step.items())).T
    figure, (axes,) = html_builder.create_plots(1, 1, 2.4)
    axes.plot(steps, losses, signal_plots.BLUE, lw=0.5, alpha=0.25)
    axes.plot(
        steps, uniform_filter1d(losses, len(losses) // _SMOOTHED_POINTS + 1), signal_plots.BLUE
    )
    axes.set(xlabel="step", ylabel="loss", yscale="log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(LogFormatter())
    return html_builder.encode_figure(figure)


def _plot_predictions(robot: Robot, predicted: EpisodePredictions) -> signal_plots.SignalPlots:
    span_ns = int(predicted.demonstrated.times_ns[0]), int(predicted.demonstrated.times_ns[-1])
    rows = list(_make_rows(robot, predicted))
    return signal_plots.plot_signals(span_ns, rows, names=("predicted chunks", "demonstrated"))


def _make_rows(robot: Robot, predicted: EpisodePredictions) -> Iterator[SignalRow]:
    start = 0
    for (name, arm), layout in zip(robot.arms.items(), robot.action_space.arms, strict=True):
        demonstrated, *chunks = (
            Signal(times_ns, values[:, start : start + layout.width])
            for times_ns, values in (predicted.demonstrated, *predicted.chunks)
        )
        yield from signal_plots.make_motion_rows(robot, name, chunks, [demonstrated])
        if arm.gripper:
            widths = [signal_plots.select_column(chunk, -1) for chunk in chunks]
            yield SignalRow(
                arm.gripper.state, widths, [signal_plots.select_column(demonstrated, -1)]
            )
        start += layout.width
