"""Split episodes into training and held-out sets, and report what is left out."""

import shutil
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.console import stderr_console
from chronos_policy_ros.data.episodes.episode import Episode
from chronos_policy_ros.data.validation.episode_checks import (
    INVALID_LABEL_CODES,
    find_image_format_mismatches,
)
from chronos_policy_ros.data.validation.episode_report import (
    EpisodeReview,
    filter_valid_times,
    reject_episode,
)
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.messages import POLICY
from chronos_policy_ros.timing.units import to_ns
from chronos_policy_ros.training.config import TrainingConfig
from chronos_policy_ros.training.data.dataset import TrainingDataset
from chronos_policy_ros.training.provenance import EpisodeKey, get_episode_key

_MAX_FINDINGS_PER_CODE = 5


def split_train_validation(
    robot: Robot,
    episodes: Sequence[Episode],
    settings: TrainingConfig,
    directory: Path,
    trained_keys: Collection[EpisodeKey] = (),
) -> tuple[TrainingDataset, TrainingDataset | None]:
    """Return the training and the held-out datasets, with their tables in `directory`.

    Corrections are too few to hold out, and an episode in `trained_keys` would validate nothing.
    """
    if not robot.has_camera:
        raise ChronosError("The episodes have no images, but the model needs a camera.")
    shutil.rmtree(directory, ignore_errors=True)
    horizon_ns = to_ns(settings.max_start_delay_s + settings.horizon * settings.action_period_s)
    mismatched = find_image_format_mismatches(robot, episodes)
    reviews = [
        reject_episode(episode, mismatched[episode.name])
        for episode in episodes
        if episode.name in mismatched
    ]
    episodes = [episode for episode in episodes if episode.name not in mismatched]
    held_out_indices = _choose_held_out(robot, episodes, settings, horizon_ns, trained_keys)

    def build_dataset(name: str, indices: set[int]) -> TrainingDataset:
        subset = [episodes[index] for index in sorted(indices)]
        return TrainingDataset(
            robot,
            subset,
            horizon_ns,
            directory / name,
            check_labels=settings.check_labels,
            correction_fraction=settings.correction_share,
        )

    training = build_dataset("training", set(range(len(episodes))) - held_out_indices)
    held_out = build_dataset("held_out", held_out_indices)
    reviews += training.reviews + held_out.reviews
    _raise_if_labels_are_invalid(reviews)
    if not training.episode_count:
        reason = "The bags hold no episode."
        if training.reviews:
            reason = (
                f"{training.reviews[0].episode.name}: {training.reviews[0].findings[0].message}"
            )
        raise ChronosError(f"Nothing to train on. {reason}")
    _log_findings(reviews)
    _log_left_out(reviews)
    stderr_console.print(
        f"Training on {training.episode_count} episodes ({training.duration_s:.1f} s). "
        f"Held out: {held_out.episode_count}."
    )
    if training.corrections_s:
        stderr_console.print(
            f"Corrections are {training.corrections_s:.1f} s of that, and give "
            f"{training.correction_fraction:.0%} of the examples."
        )
    return training, held_out if held_out.episode_count else None


def _choose_held_out(
    robot: Robot,
    episodes: Sequence[Episode],
    settings: TrainingConfig,
    horizon_ns: int,
    trained_keys: Collection[EpisodeKey],
) -> set[int]:
    """Return the indices of at least one usable episode, unless training would have none left."""
    if not settings.held_out:
        return set()

    def is_usable(index: int) -> bool:
        review, _ = filter_valid_times(
            robot, episodes[index], horizon_ns, check_labels=settings.check_labels
        )
        return review.usable_s > 0

    def can_hold_out(index: int) -> bool:
        episode = episodes[index]
        has_policy = any(
            len(trace.get_source_times(POLICY)) for trace in episode.load_traces(robot).values()
        )
        return not has_policy and get_episode_key(episode) not in trained_keys and is_usable(index)

    order = np.random.default_rng(0).permutation(len(episodes)).tolist()
    count = max(round(settings.held_out * len(episodes)), 1)
    indices = list(islice(filter(can_hold_out, order), count))
    if not any(is_usable(index) for index in order if index not in indices):
        return set(indices[:-1])
    return set(indices)


def _raise_if_labels_are_invalid(reviews: Sequence[EpisodeReview]) -> None:
    """Raise if most episodes have invalid labels. The rest then only moved too little to fail."""
    invalid = [review for review in reviews if review.left_out_s.keys() & INVALID_LABEL_CODES]
    if len(invalid) > sum(review.usable_s > 0 for review in reviews):
        first = invalid[0]
        raise ChronosError(
            f"The labels do not explain the motion in {len(invalid)} of {len(reviews)} episodes. "
            f"{first.episode.name}: {first.findings[0].message}"
        )


def _log_findings(reviews: Sequence[EpisodeReview]) -> None:
    lines: dict[str, list[str]] = defaultdict(list)
    for review in reviews:
        name = review.episode.name
        if not review.usable_s:
            code, topic, message = review.findings[0]
            lines[code].append(f"Left out {name}: {f'{code} {topic}'.strip()}: {message}")
            continue
        for code, topic, message in review.findings:
            if code != "idle_start":
                lines[code].append(f"{name}: {code} {topic}: {message}")
    for code, messages in lines.items():
        for line in messages[:_MAX_FINDINGS_PER_CODE]:
            stderr_console.print(line)
        if (omitted := len(messages) - _MAX_FINDINGS_PER_CODE) > 0:
            stderr_console.print(
                f"And {omitted} more findings of `{code}`. `chronos inspect` lists them."
            )


def _log_left_out(reviews: Sequence[EpisodeReview]) -> None:
    left_out_s: dict[str, float] = defaultdict(float)
    for review in reviews:
        for cause, seconds in review.left_out_s.items():
            left_out_s[cause] += seconds
    causes = sorted(left_out_s.items(), key=lambda item: -item[1])
    parts = ", ".join(f"{seconds:.1f} s ({cause})" for cause, seconds in causes if seconds >= 0.05)
    total_s = sum(review.duration_s for review in reviews)
    summary = f"Left out {sum(left_out_s.values()):.1f} s of {total_s:.1f} s"
    stderr_console.print(f"{summary}: {parts}." if parts else f"{summary}.")
