"""The report on recorded episodes: which to drop, with each one's findings and plots."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from chronos_policy_ros.array_types import Array
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.data.episodes.episode import get_label_sources
from chronos_policy_ros.data.episodes.time_series import Track
from chronos_policy_ros.data.validation.episode_report import EpisodeReview, filter_valid_times
from chronos_policy_ros.monitor.reports import html_builder, signal_plots
from chronos_policy_ros.monitor.reports.signal_plots import SignalRow, TimeMark
from chronos_policy_ros.timing.lag_estimation import Signal

_MAX_PLOTTED = 12
# These findings mean that the robot file misreads the labels, so recording again would not help.
_ROBOT_FILE_CODES = {"gripper", "unit"}
_DROP, _CORRECT, _PARTLY, _GOOD = "drop", "correct the robot file", "keep, with findings", "keep"
_INSTRUCTIONS = {
    _DROP: "Drop or record again, since training can use nothing of it",
    _CORRECT: "Correct the robot file before you train on",
    _PARTLY: "Keep, since training excludes the invalid parts",
}


def render_dataset_report(robot: Robot, reviews: Sequence[EpisodeReview]) -> str:
    """Render the report on `reviews`, which must be sorted worst first."""
    reviews = _with_short_names(reviews)
    rows, names = [], defaultdict(list)
    for review in reviews:
        name, advice = review.episode.name, _get_advice(review)
        codes = ", ".join(finding.code for finding in review.findings)
        rows.append((name, advice, f"{review.duration_s:.1f}", f"{review.usable_s:.1f}", codes))
        names[advice].append(name)
    return html_builder.render_page(
        "dataset_report.html",
        "Which episodes should I drop?",
        drop_count=len(names[_DROP]),
        usable_s=sum(review.usable_s for review in reviews),
        duration_s=sum(review.duration_s for review in reviews),
        groups=[(instruction, names[advice]) for advice, instruction in _INSTRUCTIONS.items()],
        sections=[_make_section(robot, review) for review in reviews[:_MAX_PLOTTED]],
        rows=rows,
    )


def _with_short_names(reviews: Sequence[EpisodeReview]) -> list[EpisodeReview]:
    """Remove the common parent directory from the episodes' names."""
    paths = [Path(review.episode.name).absolute() for review in reviews]
    directory = os.path.commonpath([path.parent for path in paths] or [Path()])
    return [
        review._replace(episode=replace(review.episode, name=str(path.relative_to(directory))))
        for review, path in zip(reviews, paths, strict=True)
    ]


def _get_advice(review: EpisodeReview) -> str:
    if any(finding.code in _ROBOT_FILE_CODES for finding in review.findings):
        return _CORRECT
    if not review.usable_s:
        return _DROP
    return _PARTLY if review.findings else _GOOD


def _make_section(
    robot: Robot, review: EpisodeReview
) -> tuple[str, list[str], signal_plots.SignalPlots]:
    """Return the heading, findings and plots of one episode."""
    episode = review.episode
    findings = [f"{finding.code} {finding.topic}: {finding.message}" for finding in review.findings]
    needed = episode.load_tracks(robot)
    streams = {n: needed.get(n) or episode.load_stream_track(robot, n) for n in robot.streams}
    tracks = {name: track for name, track in (streams | needed).items() if len(track.capture_ns)}
    span_ns = episode.span.start_ns, episode.span.end_ns
    images = {}
    for name, track in tracks.items():
        if len(track.series.shape) == 3:
            indices = signal_plots.select_images(track.capture_ns, *span_ns)
            images[name] = [_read_image(track, row) for row in indices]
    rows, marks = _make_rows(robot, tracks), _make_marks(robot, review)
    plots = signal_plots.plot_signals(span_ns, rows, marks, images)
    return f"{episode.name}: {_get_advice(review)}", findings, plots


def _read_image(track: Track, row: int) -> tuple[int, Array]:
    (pixels,) = track.series.read_values(track.first_row + row, track.first_row + row + 1)
    return int(track.capture_ns[row]), pixels


def _make_rows(robot: Robot, tracks: dict[str, Track]) -> list[SignalRow]:
    def get_signals(name: str | None) -> list[Signal]:
        return [tracks[name].to_signal()] if name in tracks else []

    rows = []
    for name, arm in robot.arms.items():
        motion_source, gripper_source = get_label_sources(robot, name)
        commands = get_signals(motion_source) if motion_source != arm.state else []
        rows += signal_plots.make_motion_rows(robot, name, commands, get_signals(arm.state))
        if arm.gripper:
            widths = get_signals(gripper_source) if gripper_source != arm.gripper.state else []
            steps = [_to_step_signal(signal) for signal in widths]
            rows.append(SignalRow(arm.gripper.state, steps, get_signals(arm.gripper.state)))
    for name, stream in robot.streams.items():
        if stream.measures == "wrench" and name in tracks:
            rows.append(signal_plots.make_force_row(name, tracks[name].to_signal()))
    return rows


def _to_step_signal(commands: Signal) -> Signal:
    """Convert to a zero-order hold, since a gripper command applies until the next one."""
    return Signal(commands.times_ns.repeat(2)[1:], commands.values.repeat(2, axis=0)[:-1])


def _make_marks(robot: Robot, review: EpisodeReview) -> list[TimeMark]:
    episode = review.episode
    start_ns, end_ns = episode.span.start_ns, episode.span.end_ns
    takeovers = episode.find_teleop_intervals(robot) or ()
    marks = [TimeMark(signal_plots.OPERATOR, span.start_ns, span.end_ns) for span in takeovers]
    segments = filter_valid_times(robot, episode)[1] if review.usable_s else None
    if segments is None:
        return [*marks, TimeMark(signal_plots.EXCLUDED, start_ns, end_ns)]
    times_ns = np.array([start_ns, *segments.labels.times_ns, segments.labels.times_ns[-1], end_ns])
    excluded = np.array([True, *~segments.usable, True, True])
    return marks + signal_plots.find_marks(signal_plots.EXCLUDED, times_ns, excluded)
