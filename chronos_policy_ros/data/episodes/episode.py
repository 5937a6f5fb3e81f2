"""A decoded bag's episodes, with outliers removed and commands converted to targets."""

import math
from dataclasses import dataclass

import numpy as np

from chronos_policy_ros.config.arms import Arm
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.data.decoding.command_reader import (
    TRAJECTORIES,
    VELOCITIES,
    get_target_series_name,
    get_width_series_name,
)
from chronos_policy_ros.data.decoding.decoded_bag import DecodedBag
from chronos_policy_ros.data.decoding.episode_markers import SUCCESS_FILE, EpisodeSpan
from chronos_policy_ros.data.decoding.motion_trace import (
    TargetTrace,
    TeleopInterval,
    find_teleop_intervals,
    get_trace_series_name,
)
from chronos_policy_ros.data.decoding.unknown_topics import describe_unknown_topics
from chronos_policy_ros.data.episodes import outliers
from chronos_policy_ros.data.episodes.command_gaps import (
    estimate_joint_unit,
    fill_pauses,
    is_stationary,
)
from chronos_policy_ros.data.episodes.gripper_labels import compute_gripper_labels
from chronos_policy_ros.data.episodes.time_series import MIN_GAP_NS, Track
from chronos_policy_ros.data.episodes.trajectory_sampling import sample_trajectories
from chronos_policy_ros.geometry.angles import unwrap_positions
from chronos_policy_ros.messages import OPERATOR, POLICY
from chronos_policy_ros.timing.lag_estimation import Signal
from chronos_policy_ros.timing.units import to_ns

_EPSILON = 0.002
_ANGLE_TOLERANCE_RAD = 0.8
# A force spike far exceeds this, even in an episode without contact.
_MIN_FORCE_SCALE_N = 30.0


def get_label_sources(robot: Robot, name: str) -> tuple[str, str | None]:
    """Return the names of the series that label arm `name` and its gripper, if it has one."""
    arm = robot.arms[name]
    arm_series = arm.state if arm.labels == "measured" else get_target_series_name(name)
    if arm.gripper is None:
        return arm_series, None
    if arm.has_gripper_command_topic:
        return arm_series, get_width_series_name(name)
    return arm_series, arm.gripper.state


@dataclass(frozen=True)
class Episode:
    name: str
    recording: DecodedBag
    span: EpisodeSpan

    @property
    def succeeded(self) -> bool:
        return self.span.success or (self.recording.path / SUCCESS_FILE).exists()

    def load_traces(self, robot: Robot) -> dict[str, TargetTrace]:
        """Return the executor's trace per arm, or {} if no policy or operator commanded it."""
        tracks = {name: self.load_raw_track(get_trace_series_name(name)) for name in robot.arms}
        if not all(len(track.capture_ns) for track in tracks.values()):
            return {}
        traces = {name: TargetTrace(*track.to_signal()) for name, track in tracks.items()}
        is_commanded = any(
            len(trace.get_source_times(POLICY, OPERATOR)) for trace in traces.values()
        )
        return traces if is_commanded else {}

    def find_teleop_intervals(self, robot: Robot) -> list[TeleopInterval] | None:
        """Return the teleop intervals, or None if the commands bypassed the executor."""
        traces = self.load_traces(robot)
        return find_teleop_intervals(list(traces.values())) if traces else None

    def load_raw_track(self, name: str, *, with_previous: bool = False) -> Track:
        """Return the raw samples. `with_previous` adds the last message before the episode."""
        series = self.recording.series[name]
        capture_ns, arrival_ns = series.read_times()
        first = int(np.searchsorted(arrival_ns, self.span.start_ns))
        if with_previous and first > 0:
            first = int(np.searchsorted(arrival_ns, arrival_ns[first - 1]))
        last = int(np.searchsorted(arrival_ns, self.span.end_ns, side="right"))
        return Track(series, first, capture_ns[first:last], arrival_ns[first:last])

    def load_tracks(self, robot: Robot) -> dict[str, Track]:
        """Return what training reads: streams without spikes, and commands as targets."""
        names = [*robot.observed_streams]
        for arm in robot.arms.values():
            names.append(arm.state)
            if arm.gripper and not arm.has_gripper_command_topic:
                names.append(arm.gripper.state)
            if arm.action == "compliance":
                names += arm.force
        tracks = {name: self.load_stream_track(robot, name) for name in dict.fromkeys(names)}
        traces = self.load_traces(robot)
        for name, arm in robot.arms.items():
            measured = tracks[arm.state]
            target_name, width_name = get_target_series_name(name), get_width_series_name(name)
            if arm.labels == "commands" and traces:
                tracks[target_name] = self._read_targets(name, arm, traces[name], measured)
            elif arm.labels == "commands":
                tracks[target_name] = self._compute_targets(name, arm, measured)
            if arm.gripper and arm.has_gripper_command_topic:
                if traces:
                    trace_track = self.load_raw_track(get_trace_series_name(name))
                    commands = trace_track.with_signal(traces[name].widths)
                else:
                    commands = self.load_raw_track(width_name, with_previous=True)
                state = self.load_stream_track(robot, arm.gripper.state)
                tracks[width_name] = _compute_widths(commands, arm.gripper.width_m, state)
        return tracks

    def load_stream_track(self, robot: Robot, name: str) -> Track:
        track, stream = self.load_raw_track(name), robot.streams[name]
        if stream.is_camera or not len(track.capture_ns):
            return track
        signal = track.to_signal()
        for arm in robot.arms.values():
            if arm.gripper and arm.gripper.state == name:
                low, high = arm.gripper.width_m
                return track.drop_spikes(
                    outliers.find_width_spikes(signal, high - low, commanded=False)
                )
        if stream.measures == "pose":
            return track.drop_spikes(outliers.find_pose_spikes(signal))
        if stream.measures == "joints":
            positions, wrapped = unwrap_positions(signal.values)
            track = track._replace(processed_values=positions, wrapped=tuple(wrapped))
            return track.drop_spikes(outliers.find_joint_spikes(track.to_signal()))
        scale = _MIN_FORCE_SCALE_N if stream.modality == "force" else 1.0
        return track.drop_spikes(outliers.find_extreme_spikes(signal, scale))

    def _read_targets(self, name: str, arm: Arm, trace: TargetTrace, measured: Track) -> Track:
        """Return the executor's targets, which are limited and have no pauses or spikes."""
        track = self.load_raw_track(get_trace_series_name(name)).with_signal(trace.targets)
        if arm.action == "joints" and len(measured.capture_ns):
            return _align_revolutions(track, measured.to_signal())
        return track

    def _compute_targets(self, name: str, arm: Arm, measured: Track) -> Track:
        form = self.recording.series[get_target_series_name(name)].form
        track = self.load_raw_track(
            get_target_series_name(name), with_previous=form == TRAJECTORIES
        )
        if not len(measured.capture_ns):
            return track
        state, poses = measured.to_signal(), arm.action != "joints"
        if form == VELOCITIES:
            # The equivalent position target leads the measured motion by the arm's lag.
            lag_ns = to_ns(arm.controller.actuation_lag_s)
            return track.with_signal(Signal(state.times_ns - lag_ns, state.values))
        if len(track.capture_ns) and not poses:
            track = _align_revolutions(track, state)
        if len(track.capture_ns) and form == TRAJECTORIES:
            points = track.capture_ns, track.arrival_ns, track.read_values()
            track = track.with_signal(sample_trajectories(*points, state))
        if not len(track.capture_ns):
            # An idle arm, such as the unused one of two, gets no commands at all.
            is_idle = not track.series.error_message and is_stationary(state, poses=poses)
            rest = Signal(state.times_ns[[0, -1]], state.values[[0, 0]])
            return track.with_signal(rest) if is_idle else track
        find_spikes = outliers.find_pose_spikes if poses else outliers.find_joint_spikes
        track = track.drop_spikes(find_spikes(track.to_signal()))
        targets, lost = fill_pauses(track.to_signal(), state, poses=poses)
        return track.with_signal(targets)._replace(lost_intervals=lost)


def _compute_widths(track: Track, width_range: tuple[float, float], measured: Track) -> Track:
    """Return a gripper's labels, computed from its commands in `track`."""
    commands = Signal(track.capture_ns, track.read_values().reshape(-1, 1))
    if not len(measured.capture_ns) or (track.series.error_message and not track.series.count):
        return track
    state = measured.to_signal()
    if len(track.capture_ns) and track.series.form == TRAJECTORIES:
        commands = sample_trajectories(
            track.capture_ns, track.arrival_ns, track.read_values(), state
        )
    track = track.with_signal(commands)
    if len(track.capture_ns):
        travel = width_range[1] - width_range[0]
        track = track.drop_spikes(outliers.find_width_spikes(commands, travel, commanded=True))
    return track.with_signal(compute_gripper_labels(track.to_signal(), state, width_range))


def _align_revolutions(track: Track, state: Signal) -> Track:
    """Shift joint commands by multiples of 2π to match `state`, if they differ only by those."""
    values, joints = track.read_values(), state.values.shape[1]
    differences = state.interpolate(track.capture_ns) - values[:, :joints]
    revolutions = np.nan_to_num(np.round(differences / math.tau))
    is_mismatched = np.abs(differences - revolutions * math.tau) > _ANGLE_TOLERANCE_RAD
    wraps = (is_mismatched.mean(axis=0) < 0.1) & (np.median(np.abs(revolutions), axis=0) <= 2)
    if estimate_joint_unit(state) == 1:
        values[:, :joints] += np.where(wraps, revolutions * math.tau, 0)
    return track._replace(processed_values=values)


def split_episodes(recording: DecodedBag) -> list[Episode]:
    is_single = len(recording.spans) == 1
    return [
        Episode(str(recording.path) + ("" if is_single else f"#{number}"), recording, span)
        for number, span in enumerate(recording.spans, 1)
    ]


def describe_missing_series(robot: Robot, episode: Episode, tracks: dict[str, Track]) -> str | None:
    """Return an error message if any of `tracks` is empty."""
    for name, track in tracks.items():
        if len(track.capture_ns):
            continue
        if track.series.error_message:
            return f"{name}: {track.series.error_message}"
        topics = ", ".join(episode.recording.topics[:12]) or "nothing"
        topics += f".{describe_unknown_topics(episode.recording.topic_types)}"
        if name in robot.streams:
            return f"{name}: no messages on {robot.streams[name].topic}. The bag has {topics}"
        if name.endswith(".target"):
            remedy = "name their topic under `commands`, or set `labels: measured`"
        else:
            remedy = "or name their topic under `gripper_commands`"
        return f"{name}: no commands. Record them, {remedy}. The bag has {topics}"
    return None


def get_label_start_ns(robot: Robot, tracks: dict[str, Track]) -> int:
    """Return the first time at which every arm's target is known."""
    return max(int(tracks[get_label_sources(robot, name)[0]].capture_ns[0]) for name in robot.arms)


def find_motion_start_ns(robot: Robot, tracks: dict[str, Track]) -> int | None:
    """Return the last time before any label changes, or None if none does."""
    starts, from_ns = [], get_label_start_ns(robot, tracks)
    for name in robot.arms:
        for source in filter(None, get_label_sources(robot, name)):
            times_ns, values = tracks[source].to_signal()
            first = max(int(np.searchsorted(times_ns, from_ns, side="right")) - 1, 0)
            moved = first + np.flatnonzero(np.abs(values[first:] - values[first]).max(1) > _EPSILON)
            if len(moved):
                before_ns = max(times_ns[moved[0] - 1], times_ns[moved[0]] - MIN_GAP_NS)
                starts.append(max(int(before_ns), from_ns))
    return min(starts, default=None)
