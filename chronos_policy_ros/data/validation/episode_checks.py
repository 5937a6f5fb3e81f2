"""Checks of one episode. Each issue comes with the time intervals that it invalidates."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from chronos_policy_ros.array_types import Floats, Ints
from chronos_policy_ros.config.arms import Arm
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.config.streams import Stream
from chronos_policy_ros.data.decoding.command_reader import (
    VELOCITIES,
    create_command_readers,
    get_target_series_name,
    get_width_series_name,
)
from chronos_policy_ros.data.episodes.command_gaps import estimate_joint_unit, find_stalls
from chronos_policy_ros.data.episodes.episode import Episode, get_label_sources
from chronos_policy_ros.data.episodes.gripper_labels import check_gripper_labels
from chronos_policy_ros.data.episodes.outliers import estimate_radian_scale
from chronos_policy_ros.data.episodes.time_series import NO_INTERVALS, Track, find_gaps, is_clear_of
from chronos_policy_ros.data.rosbag.real_time_factor import describe_real_time_factor
from chronos_policy_ros.data.validation.topic_statistics import (
    REAL_TIME_FACTOR,
    DataFinding,
    format_gap_message,
)
from chronos_policy_ros.data.validation.tracking_check import (
    JOINT_TOLERANCE,
    check_joint_tracking,
    check_pose_tracking,
)
from chronos_policy_ros.sensors.camera.freeze_detection import is_camera_frozen
from chronos_policy_ros.sensors.camera.image_format import parse_image_format
from chronos_policy_ros.sensors.joints import is_in_degrees
from chronos_policy_ros.timing.lag_estimation import Signal
from chronos_policy_ros.timing.units import MS, SECOND, to_ns

NOT_FOLLOWING = "not_following"
INVALID_LABEL_CODES = (NOT_FOLLOWING, "unit", "gripper")
"""The findings that invalidate every label of an episode."""
_USE_MEASURED = "set `labels: measured`."
_JOINT_REMEDIES = {
    "order": "List the state's `names` in the controller's order, or set `commands.indices`.",
    "unit": "Set the state's `unit: deg` or `command_unit: deg`, or else `commands.scale`.",
    "sign": "Give those joints -1 in `commands.scale`.",
    "frame": "Set `commands.offset`.",
    "delay": f"Record on a host that receives the commands promptly, or {_USE_MEASURED}",
    "delta": "Set `labels: measured`.",
    "velocity": "Set `labels: measured`.",
}
# An arm that has missed commands needs this long to track them again.
_RECOVERY_NS = 300 * MS
_MIN_WRAP_RAD = 1.5
_WRAP_WINDOW_NS = (-250 * MS, 250 * MS)


class EpisodeIssue(NamedTuple):
    finding: DataFinding
    intervals: Ints = NO_INTERVALS
    before_ns: int = 0
    """How far before a request its observations reach. They must not overlap `intervals`."""
    after_ns: int = 0
    """How far after a request its actions reach. They must not overlap `intervals` either."""


def find_episode_issues(
    robot: Robot, episode: Episode, tracks: dict[str, Track], horizon_ns: int, *, check_labels: bool
) -> Iterator[EpisodeIssue]:
    """Yield an episode's issues. `tracks` are from `Episode.load_tracks`, and none is empty."""
    topics = {name: stream.topic for name, stream in robot.streams.items()}
    topics |= {name: reader.source.topic for name, reader in create_command_readers(robot).items()}
    arm_states = [tracks[arm.state] for arm in robot.arms.values()]
    label_series = _find_label_series(robot, tracks)
    if text := describe_real_time_factor(episode.recording.real_time_factor):
        yield EpisodeIssue(DataFinding(REAL_TIME_FACTOR, "", text))
    for name, track in tracks.items():
        topic, stream = topics[name], robot.streams.get(name)
        if stream and (stream.observe or name in label_series):
            after_ns = horizon_ns if name in label_series else 0
            yield from _check_gaps(episode, stream, track, after_ns)
        if stream and stream.is_camera:
            yield from _check_frozen(stream, track, arm_states)
        if len(track.lost_intervals):
            text = (
                f"Commands are missing for {_sum_s(track.lost_intervals):.1f} s while the arm "
                "went on moving. Check the recorder's network, and for another command source."
            )
            yield EpisodeIssue(DataFinding("gap", topic, text), track.lost_intervals, 0, horizon_ns)
        if track.spike_count:
            text = f"{track.spike_count} samples jump impossibly far and back. They are dropped."
            yield EpisodeIssue(DataFinding("spike", topic, text))
        if track.series.rejected_count:
            text = (
                f"{track.series.rejected_count} messages were refused: {track.series.error_message}"
            )
            yield EpisodeIssue(DataFinding("refused", topic, text))
        if track.series.form == VELOCITIES:
            text = (
                "These are velocities, which do not determine target positions, so the labels "
                "are the measured motion. Set `labels: measured`, and as the controller's `topic` "
                "one that accepts targets."
            )
            yield EpisodeIssue(DataFinding("velocity_commands", topic, text))
    for name, arm in robot.arms.items():
        if arm.action == "joints" and _is_in_degrees(arm, tracks[arm.state]):
            text = (
                "Its positions are far outside `joint_range_rad`, and too large for radians. If "
                "they are degrees, set the stream's `unit: deg`."
            )
            yield EpisodeIssue(DataFinding("unit", topics[arm.state], text))
        if arm.action == "joints":
            for series in (arm.state, get_target_series_name(name)):
                if series in tracks:
                    stream = robot.streams[arm.state]
                    yield from _check_wraps(stream, tracks[series], topics[series], horizon_ns)
        if check_labels and (targets := tracks.get(get_target_series_name(name))):
            yield from _check_stalls(arm, targets, tracks[arm.state], topics[arm.state], horizon_ns)
        if arm.gripper and (width_name := get_width_series_name(name)) in tracks:
            state = episode.load_stream_track(robot, arm.gripper.state)
            labels = tracks[width_name].to_signal()
            if len(state.capture_ns) and (
                error := check_gripper_labels(labels, state.to_signal(), arm.gripper.width_m)
            ):
                yield EpisodeIssue(DataFinding("gripper", topics[width_name], error))


def _find_label_series(robot: Robot, tracks: dict[str, Track]) -> set[str]:
    """Return the names of all series from which labels are computed."""
    names: set[str] = set()
    for name, arm in robot.arms.items():
        arm_series, gripper_series = get_label_sources(robot, name)
        names.add(arm.state if tracks[arm_series].series.form == VELOCITIES else arm_series)
        if gripper_series:
            names.add(gripper_series)
        if arm.action == "compliance":
            names.update((arm.state, *arm.force))
    return names


def _is_in_degrees(arm: Arm, state: Track) -> bool:
    """Return whether positions look like degrees. In pixels or counts, the limits are too."""
    positions = state.read_values()
    max_limit = np.abs(list((arm.limits.joint_range_rad or {}).values())).max()
    return bool(np.abs(positions).max() > max_limit) and is_in_degrees(positions.T.tolist())


def _check_gaps(
    episode: Episode, stream: Stream, track: Track, after_ns: int
) -> Iterator[EpisodeIssue]:
    """Yield a stream's gaps, including any at the episode's start or end."""
    first_ns = int(track.arrival_ns[0])
    due_ns = min(episode.span.start_ns + first_ns - int(track.capture_ns[0]), first_ns)
    intervals = find_gaps(np.sort(np.append(track.arrival_ns, (due_ns, episode.span.end_ns))))
    if len(intervals):
        text = format_gap_message(len(intervals), int(np.diff(intervals).max()))
        # Nothing is trained on before the first sample anyway.
        invalid = intervals[intervals[:, 1] > first_ns]
        yield EpisodeIssue(
            DataFinding("gap", stream.topic, text), invalid, stream.span_ns, after_ns
        )


def _check_frozen(stream: Stream, images: Track, states: Sequence[Track]) -> Iterator[EpisodeIssue]:
    signals, frozen = [state.to_signal() for state in states], []
    for begin_ns, end_ns in np.clip(images.series.repeats, *images.capture_ns[[0, -1]]).tolist():
        arm_states = (signal.slice_time(begin_ns, end_ns).values for signal in signals)
        if is_camera_frozen(end_ns - begin_ns, to_ns(stream.max_age_s), arm_states):
            frozen.append((begin_ns, end_ns))
    if frozen:
        text = (
            f"Frames stay identical for {_sum_s(np.array(frozen)):.1f} s while the arm moves. "
            "Restart the driver."
        )
        # Requests are timed by arrival, and the first new image arrives a period later.
        delay_ns = int(np.median(images.arrival_ns[1:] - images.capture_ns[:-1]))
        finding = DataFinding("frozen", stream.topic, text)
        yield EpisodeIssue(finding, np.array(frozen), stream.span_ns + max(delay_ns, 0))


def _check_wraps(
    stream: Stream, track: Track, topic: str, horizon_ns: int
) -> Iterator[EpisodeIssue]:
    """Yield the jumps across a joint's whole range, other than by 2 pi, which are unwrapped."""
    times_ns, positions = track.to_signal()
    min_jump = _MIN_WRAP_RAD * estimate_radian_scale(positions)
    for joint, values in zip(stream.joint_names, positions.T, strict=True):
        if not len(rows := _find_wrap_rows(times_ns, values, min_jump)):
            continue
        text = (
            f"{joint} jumps from {values[rows[0]]:.3g} to {values[rows[0] + 1]:.3g}, so its "
            "reading wraps around. Training excludes each jump. Calibrate the joint so that the "
            "wrap lies outside its working range."
        )
        intervals = np.stack([times_ns[rows], times_ns[rows + 1]], axis=1)
        before_ns = max(stream.span_ns, _RECOVERY_NS)
        yield EpisodeIssue(DataFinding("wrap", topic, text), intervals, before_ns, horizon_ns)


def _find_wrap_rows(times_ns: Ints, values: Floats, min_jump: float) -> Ints:
    """Return the rows after which `values` [N] jump to their other extreme, against the motion."""
    steps = np.diff(values)
    is_jump = np.abs(steps) > max(0.8 * float(np.ptp(values)), min_jump)
    if not len(rows := np.flatnonzero(is_jump)):
        return rows
    continuous = Signal(times_ns[1:], np.cumsum(np.where(is_jump, 0, steps))[:, None])
    before, after = (continuous.interpolate(times_ns[rows] + ns)[:, 0] for ns in _WRAP_WINDOW_NS)
    wrap_rows: Ints = rows[(after - before) * steps[rows] < 0]
    return wrap_rows


def _check_stalls(
    arm: Arm, targets: Track, state: Track, topic: str, horizon_ns: int
) -> Iterator[EpisodeIssue]:
    intervals = find_stalls(targets.to_signal(), state.to_signal(), poses=arm.action != "joints")
    if len(intervals):
        text = (
            f"The arm stands still for {_sum_s(intervals):.1f} s while its commands move. Look "
            "for a protective stop, a disengaged leader arm, or a driver that repeats its state."
        )
        yield EpisodeIssue(DataFinding("stalled", topic, text), intervals, _RECOVERY_NS, horizon_ns)


def check_label_tracking(
    robot: Robot, tracks: dict[str, Track], issues: Sequence[EpisodeIssue]
) -> DataFinding | None:
    """Return a finding for the first arm that does not track its labels outside of `issues`."""
    readers = create_command_readers(robot)
    for name, arm in robot.arms.items():
        if get_target_series_name(name) not in tracks:
            continue
        state = tracks[arm.state].to_signal()
        is_valid = np.ones(len(state.times_ns), dtype=bool)
        for issue in issues:
            if issue.after_ns:
                is_valid &= is_clear_of(state.times_ns, issue.intervals, _RECOVERY_NS, 0)
        measured = Signal(state.times_ns[is_valid], state.values[is_valid])
        pair = tracks[get_target_series_name(name)].to_signal(), measured
        remedy = f"Check that the topic is this arm's and in its state's frame, or {_USE_MEASURED}"
        if arm.action == "joints":
            tolerance = JOINT_TOLERANCE.scale(estimate_joint_unit(state))
            result = check_joint_tracking([pair], robot.get_joint_names(arm), tolerance)
            default_remedy = f"Check that the topic is this arm's, or {_USE_MEASURED}"
            remedy = _JOINT_REMEDIES.get(result.cause or "", default_remedy)
        else:
            result = check_pose_tracking([pair])
        if result.follows is False:
            topic = readers[get_target_series_name(name)].source.topic
            return DataFinding(NOT_FOLLOWING, topic, f"{result.message} {remedy}")
    return None


def find_image_format_mismatches(
    robot: Robot, episodes: Sequence[Episode]
) -> dict[str, DataFinding]:
    """Return a finding per episode name whose image format differs from the most common one."""
    findings = {}
    for name, stream in robot.observed_streams.items():
        formats = {episode.name: episode.recording.series[name].frame for episode in episodes}
        duration_ns: dict[str, int] = defaultdict(int)
        for episode in episodes:
            if parse_image_format(formats[episode.name]):
                duration_ns[formats[episode.name]] += episode.span.end_ns - episode.span.start_ns
        common = max(duration_ns, key=duration_ns.__getitem__, default="")
        for episode_name, actual in formats.items():
            if actual in duration_ns and stream.get_mixed_frames_error([common, actual]):
                text = (
                    f"The resolution or kind of its frames is {parse_image_format(actual)}, but "
                    f"other episodes have {parse_image_format(common)}, so the model would see "
                    "another view. To train on this one, set the stream's `resolution` and `kind`."
                )
                findings[episode_name] = DataFinding("resolution", stream.topic, text)
    return findings


def _sum_s(intervals: Ints) -> float:
    return int(np.diff(intervals).sum()) / SECOND
