"""Loading episodes, and selecting among them by success, name or path."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from chronos_policy_ros.config.base import suggest_choice
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.console import stderr_console, track_progress
from chronos_policy_ros.data.decoding.decoded_bag import decode_bag
from chronos_policy_ros.data.episodes.episode import Episode, split_episodes
from chronos_policy_ros.data.rosbag.reader import find_bags
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.parallel import map_parallel


def load_episodes(robot: Robot, paths: Sequence[Path]) -> list[Episode]:
    """Decode the bags at or below `paths` into episodes. Call it inside `use_cache`."""
    bags, episodes = find_bags(paths), []
    for recording in track_progress(
        map_parallel(partial(decode_bag, robot), bags), "Decoding", len(bags)
    ):
        if recording.is_damaged or recording.lost_count:
            stderr_console.print(
                f"{recording.path} is truncated or damaged. Its readable part is used."
            )
        episodes += split_episodes(recording)
    return episodes


class EpisodeFilter(NamedTuple):
    successes: bool = False
    """Whether to keep only episodes that are marked as a success."""
    without: Sequence[str] = ()
    """Episodes to exclude, each by its name, its path or a parent directory."""

    def select(self, episodes: Sequence[Episode]) -> list[Episode]:
        excluded = {match.name for name in self.without for match in _find_episodes(name, episodes)}
        selected = [episode for episode in episodes if episode.name not in excluded]
        if self.successes:
            selected = [episode for episode in selected if episode.succeeded]
        if len(selected) < len(episodes):
            if not selected:
                raise ChronosError(
                    f"None of the {len(episodes)} episodes is left. Omit --successes or "
                    "--without, or mark the episodes that succeeded."
                )
            stderr_console.print(f"Chose {len(selected)} of {len(episodes)} episodes.")
        return selected


ALL_EPISODES = EpisodeFilter()


def _find_episodes(name: str, episodes: Sequence[Episode]) -> list[Episode]:
    path = Path(name).resolve()
    path_matches = [
        episode
        for episode in episodes
        if Path(episode.name).resolve() == path
        or episode.recording.path.resolve().is_relative_to(path)
    ]
    matches = path_matches or [episode for episode in episodes if Path(episode.name).name == name]
    if not matches:
        names = [Path(episode.name).name for episode in episodes]
        hint = suggest_choice(name, names) if len(names) < 20 else "`chronos inspect` lists them."
        raise ChronosError(f"--without: no episode is named '{name}'. {hint}")
    if not path_matches and len(matches) > 1:
        raise ChronosError(
            f"--without: {len(matches)} episodes are named '{name}'. Give a path, such as "
            f"{matches[0].name}."
        )
    return matches
