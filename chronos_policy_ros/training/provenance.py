"""The episodes that a bundle was trained on, as its `takes.json` lists them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from chronos_policy_ros.config.base import Section
from chronos_policy_ros.data.episodes.episode import Episode
from chronos_policy_ros.data.validation.episode_report import EpisodeReview
from chronos_policy_ros.runtime.bundle.bundle import EPISODE_LIST, Bundle, make_damaged_file_error

EpisodeRole = Literal["trained", "held_out", "earlier"]
"""An `earlier` episode trained only an ancestor of this bundle."""
EpisodeKey = tuple[str, int, int]


class EpisodeProvenance(Section):
    name: str
    role: EpisodeRole
    start_ns: int
    end_ns: int
    usable_s: float
    corrections_s: float

    @property
    def key(self) -> EpisodeKey:
        return Path(self.name).name, self.start_ns, self.end_ns


_EPISODE_LIST = TypeAdapter(list[EpisodeProvenance])


def get_episode_key(episode: Episode) -> EpisodeKey:
    """Return an identifier that stays the same when the episode's directory is moved."""
    return Path(episode.name).name, episode.span.start_ns, episode.span.end_ns


def load_trained_episodes(bundle: Bundle) -> list[EpisodeProvenance]:
    """Return the episodes that trained `bundle` or its ancestors, or [] if it lists none."""
    path = bundle.path / EPISODE_LIST
    if not path.exists():
        return []
    try:
        records = _EPISODE_LIST.validate_json(path.read_bytes())
    except ValidationError as error:
        raise make_damaged_file_error(path) from error
    return [record for record in records if record.role != "held_out"]


def serialize_episode_list(
    trained: Sequence[EpisodeReview],
    held_out: Sequence[EpisodeReview],
    earlier: Sequence[EpisodeProvenance],
) -> bytes:
    records = [_make_record(review, "trained") for review in trained if review.usable_s]
    records += [_make_record(review, "held_out") for review in held_out if review.usable_s]
    keys = {record.key for record in records}
    records += [
        record.model_copy(update={"role": "earlier"})
        for record in earlier
        if record.key not in keys
    ]
    return _EPISODE_LIST.dump_json(records, indent=1) + b"\n"


def _make_record(review: EpisodeReview, role: EpisodeRole) -> EpisodeProvenance:
    episode = review.episode
    return EpisodeProvenance(
        name=episode.name,
        role=role,
        start_ns=episode.span.start_ns,
        end_ns=episode.span.end_ns,
        usable_s=round(review.usable_s, 2),
        corrections_s=round(review.corrections_s, 2),
    )
