"""Determines which request times of an episode are valid for training, and why others are not.

`inspect`, the recorder and `train` all use this module, so their results agree.
"""

import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from chronos_policy_ros.array_types import Bools, Ints
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.data.decoding.cache import use_cache
from chronos_policy_ros.data.decoding.command_reader import create_command_readers
from chronos_policy_ros.data.decoding.decoded_bag import decode_bag
from chronos_policy_ros.data.decoding.motion_trace import TeleopInterval
from chronos_policy_ros.data.episodes.action_labels import LABEL_PERIOD_NS, compute_action_labels
from chronos_policy_ros.data.episodes.episode import (
    Episode,
    describe_missing_series,
    find_motion_start_ns,
    get_label_sources,
    get_label_start_ns,
    split_episodes,
)
from chronos_policy_ros.data.episodes.time_series import Track, is_clear_of
from chronos_policy_ros.data.rosbag.reader import Bag, find_bags
from chronos_policy_ros.data.validation.cached_statistics import load_topic_statistics
from chronos_policy_ros.data.validation.episode_checks import (
    INVALID_LABEL_CODES,
    NOT_FOLLOWING,
    check_label_tracking,
    find_episode_issues,
    find_image_format_mismatches,
)
from chronos_policy_ros.data.validation.topic_statistics import DataFinding, TopicStatistics
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.timing.lag_estimation import Signal
from chronos_policy_ros.timing.units import SECOND

_HORIZON_NS = SECOND
"""The time from a request to its last action, with the default training settings."""
IDLE = "idle lead-in"
_UNLABELLED = "no sample or command yet"
_NOT_OPERATOR = "the operator not driving"
_LONG_IDLE_S = 2
_LOW_SPACE_EPISODE_COUNT = 10
_SEVERITIES = {
    "unusable": 100,
    NOT_FOLLOWING: 100,
    "resolution": 100,
    "gripper": 50,
    "unit": 50,
    "frozen": 20,
    "stalled": 20,
    "wrap": 20,
    "gap": 10,
    "refused": 5,
    "spike": 5,
}


class EpisodeReview(NamedTuple):
    episode: Episode
    findings: list[DataFinding]
    usable_s: float
    left_out_s: dict[str, float]
    """The excluded seconds, by a finding's code or another cause."""
    corrections_s: float = 0.0
    """The usable seconds in which the operator had taken over from a policy."""

    @property
    def severity(self) -> int:
        severity = sum(_SEVERITIES.get(finding.code, 1) for finding in self.findings)
        return severity if self.usable_s else severity + _SEVERITIES["unusable"]

    @property
    def duration_s(self) -> float:
        return _get_duration_s(self.episode)


class TrainingSegments(NamedTuple):
    """The data of one episode that training uses."""

    tracks: dict[str, Track]
    labels: Signal
    usable: Bools
    """For each label's time, whether a request then may be trained on."""
    corrections: Bools
    """Which of the usable requests are corrections."""


class BagInspection(NamedTuple):
    statistics: list[TopicStatistics]
    findings: list[DataFinding]
    """The findings on the topics."""
    reviews: list[EpisodeReview]


def inspect_episodes(robot: Robot, bag: Bag) -> BagInspection:
    """Check the topics and the episodes of `bag`. Call it inside `use_cache`."""
    command_topics = {reader.source.topic for reader in create_command_readers(robot).values()}
    return BagInspection(*load_topic_statistics(bag, command_topics), review_bag(robot, bag))


def review_bag(robot: Robot, bag: Bag) -> list[EpisodeReview]:
    return review_episodes(robot, split_episodes(decode_bag(robot, bag)))


def review_episodes(robot: Robot, episodes: Sequence[Episode]) -> list[EpisodeReview]:
    return reject_other_formats(
        robot, [filter_valid_times(robot, episode)[0] for episode in episodes]
    )


def reject_other_formats(robot: Robot, reviews: Sequence[EpisodeReview]) -> list[EpisodeReview]:
    """Reject the episodes whose image format is not the most common one among `reviews`."""
    findings = find_image_format_mismatches(robot, [review.episode for review in reviews])
    return [
        reject_episode(review.episode, findings[review.episode.name])
        if review.episode.name in findings
        else review
        for review in reviews
    ]


def summarize_episode(directory: Path, robot_file: Path) -> str:
    """Return the recorder's message on a new episode: its usable time, findings and disk space."""
    try:
        with use_cache():
            (review,) = inspect_episodes(load_robot(robot_file), find_bags([directory])[0]).reviews
        size_bytes = sum(path.stat().st_size for path in directory.iterdir())
        remaining_count = shutil.disk_usage(directory).free // size_bytes
    except (ChronosError, OSError, ValueError) as error:
        return f"{directory.name}: not checked. {error}"
    lines = [f"{finding.topic} {finding.message}".strip() for finding in review.findings]
    if remaining_count < _LOW_SPACE_EPISODE_COUNT:
        lines.append(f"The disk has space for {remaining_count} more episodes. Free some space.")
    durations = f"{review.duration_s:.1f} s, {review.usable_s:.1f} s of it usable"
    if review.corrections_s:
        durations += f", {review.corrections_s:.1f} s as corrections"
    heading = f"{directory.name}: {durations}, {'to check' if lines else 'good'}."
    return "\n  ".join([heading, *lines])


def collect_dataset_findings(robot: Robot, reviewed: Sequence[EpisodeReview]) -> list[DataFinding]:
    """Return the findings that concern the robot file or differences between episodes."""
    findings: dict[tuple[str, str], DataFinding] = {}
    for review in reviewed:
        for finding in review.findings:
            if finding.code in (NOT_FOLLOWING, "resolution"):
                named = finding._replace(message=f"{review.episode.name}: {finding.message}")
                findings.setdefault((finding.code, finding.topic), named)
    recordings = [review.episode.recording for review in reviewed if review.usable_s]
    for name, stream in robot.observed_streams.items():
        if error := stream.get_mixed_frames_error(
            sorted({item.series[name].frame for item in recordings})
        ):
            findings["frame", name] = DataFinding("frame", stream.topic, f"{name}: {error}")
    return list(findings.values())


def reject_episode(episode: Episode, *findings: DataFinding) -> EpisodeReview:
    """Return a review that excludes the whole episode, for the first of `findings`."""
    return EpisodeReview(episode, list(findings), 0.0, {findings[0].code: _get_duration_s(episode)})


def filter_valid_times(
    robot: Robot, episode: Episode, horizon_ns: int = _HORIZON_NS, *, check_labels: bool = True
) -> tuple[EpisodeReview, TrainingSegments | None]:
    """Return an episode's review, and its training data unless none is usable.

    `horizon_ns` is the time from a request to its last action. `check_labels` enables the tracking
    and stall checks.
    """
    tracks, span = episode.load_tracks(robot), episode.span
    if error := describe_missing_series(robot, episode, tracks):
        return reject_episode(episode, DataFinding("unusable", "", error)), None
    intervals = episode.find_teleop_intervals(robot)
    if intervals is not None and not _has_usable_interval(intervals, horizon_ns):
        message = (
            f"The operator never drove for over {horizon_ns / SECOND:g} s, and nothing is learned "
            "from a policy's own actions."
        )
        return reject_episode(episode, DataFinding("no_operator", "", message)), None
    moving_ns = find_motion_start_ns(robot, tracks)
    if moving_ns is None:
        message = "The arm is never commanded to move. Record it again."
        return reject_episode(episode, DataFinding("unusable", "", message)), None
    issues = list(
        find_episode_issues(robot, episode, tracks, horizon_ns, check_labels=check_labels)
    )
    # Streams that share a topic have the same findings.
    findings = list(dict.fromkeys(issue.finding for issue in issues))
    if check_labels and (mismatch := check_label_tracking(robot, tracks, issues)):
        findings.insert(0, mismatch)
    findings.sort(key=lambda finding: finding.code not in INVALID_LABEL_CODES)
    if findings and findings[0].code in INVALID_LABEL_CODES:
        return reject_episode(episode, *findings), None
    ready_ns = max(int(tracks[name].arrival_ns[0]) for name in robot.observed_streams)
    ready_ns = max(ready_ns, get_label_start_ns(robot, tracks), span.start_ns)
    start_ns = max(ready_ns, moving_ns)
    if start_ns >= max(tracks[get_label_sources(robot, n)[0]].capture_ns[-1] for n in robot.arms):
        message = "Its streams and its commands do not overlap in time. Record it again."
        return reject_episode(episode, DataFinding("unusable", "", message), *findings), None
    if (idle_s := (moving_ns - span.start_ns) / SECOND) > _LONG_IDLE_S:
        message = f"It idles for {idle_s:.1f} s. Training trims that."
        findings.insert(0, DataFinding("idle_start", "", message))

    labels = compute_action_labels(robot, tracks, start_ns)
    left_out_ns = Counter({_UNLABELLED: ready_ns - span.start_ns, IDLE: start_ns - ready_ns})
    usable = np.ones(len(labels.times_ns), dtype=bool)
    corrections = np.zeros_like(usable)
    if intervals:
        labels = labels.slice_time(start_ns, max(intervals[-1].end_ns, start_ns) + 1)
        usable = _mask_requests(intervals, labels.times_ns, horizon_ns)
        correcting = [interval for interval in intervals if interval.is_correction]
        corrections = _mask_requests(correcting, labels.times_ns, horizon_ns)
        left_out_ns[_NOT_OPERATOR] = span.end_ns - start_ns - int(usable.sum()) * LABEL_PERIOD_NS
    for finding, invalid_ns, before_ns, after_ns in issues:
        clear = is_clear_of(labels.times_ns, invalid_ns, before_ns, after_ns)
        left_out_ns[finding.code] += int((usable & ~clear).sum()) * LABEL_PERIOD_NS
        usable &= clear
    if any(len(track.lost_intervals) for track in tracks.values()):
        left_out_ns["gap"] += max(span.end_ns - int(labels.times_ns[-1]), 0)
    if not usable.any():
        findings.sort(key=lambda finding: -left_out_ns[finding.code])
        findings = findings or [
            DataFinding("no_operator", "", "The operator drove only at its start.")
        ]
        return reject_episode(episode, *findings), None
    left_out_s = {cause: ns / SECOND for cause, ns in left_out_ns.items() if ns > 0}
    usable_s = min(int(usable.sum()) * LABEL_PERIOD_NS / SECOND, _get_duration_s(episode))
    corrections &= usable
    corrections_s = int(corrections.sum()) * LABEL_PERIOD_NS / SECOND
    review = EpisodeReview(episode, findings, usable_s, left_out_s, corrections_s)
    return review, TrainingSegments(tracks, labels, usable, corrections)


def _has_usable_interval(intervals: Sequence[TeleopInterval], horizon_ns: int) -> bool:
    return any(item.is_final or item.end_ns - item.start_ns > horizon_ns for item in intervals)


def _mask_requests(intervals: Sequence[TeleopInterval], times_ns: Ints, horizon_ns: int) -> Bools:
    inside = np.zeros(len(times_ns), dtype=bool)
    for interval in intervals:
        inside |= interval.contains_requests(times_ns, horizon_ns)
    return inside


def _get_duration_s(episode: Episode) -> float:
    return (episode.span.end_ns - episode.span.start_ns) / SECOND
