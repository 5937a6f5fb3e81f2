"""The working directory of an unfinished training run, inside its output directory."""

import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from chronos_policy_ros.config.model import rename_train_steps
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.data.episodes.episode import Episode
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.filesystem import (
    remove_stale_temporary_directories,
    write_directory_atomically,
    write_file_atomically,
)
from chronos_policy_ros.runtime.bundle.bundle import Bundle
from chronos_policy_ros.training.config import TrainingConfig

RUN_DIRECTORY, LOGS, CHECKPOINT = "unfinished", "logs", "checkpoint.pt"
_DESCRIPTION = "run.json"
_WRITTEN_PATTERNS = (_DESCRIPTION, f"{CHECKPOINT}*", "tables_[0-9]*", "features_*", LOGS)


def require_empty_directory(directory: Path, allowed_names: Sequence[str] = ()) -> None:
    """Raise ChronosError if `directory` has an entry that is not in `allowed_names`."""
    if any(entry.name not in allowed_names for entry in directory.iterdir()):
        raise ChronosError(f"{directory} exists and is not empty. Choose another --out.")


def check_output_directory(output_directory: Path) -> None:
    """Raise ChronosError unless `output_directory` is empty or holds a run that `train` began."""
    directory = output_directory / RUN_DIRECTORY
    if _read_description(directory) is None:
        require_empty_directory(output_directory)
    elif not (directory / CHECKPOINT).exists():
        require_empty_directory(output_directory, (RUN_DIRECTORY, LOGS))


def prepare_run_directory(
    directory: Path,
    robot: Robot,
    episodes: Sequence[Episode],
    settings: TrainingConfig,
    parent: Bundle | None,
) -> None:
    """Describe this run in `directory`. Raise ChronosError if it has another run's checkpoint."""
    description = {
        "settings": settings.model_dump(mode="json"),
        # Limits do not affect the weights, so they may be raised before a run is resumed.
        "robot file": robot.model_dump(
            mode="json", include={"streams", "arms"}, exclude={"arms": {"__all__": {"limits"}}}
        ),
        "stream or arm names": [*robot.streams, *robot.arms],
        "bags": [[episode.span.start_ns, episode.span.end_ns] for episode in episodes],
        "--from": str(parent.path.resolve()) if parent else None,
    }
    stored = _read_description(directory)
    if stored is None:
        with write_directory_atomically(directory) as temporary_directory:
            (temporary_directory / _DESCRIPTION).write_text(json.dumps(description))
    elif not (directory / CHECKPOINT).exists():
        with write_file_atomically(directory / _DESCRIPTION) as temporary_path:
            temporary_path.write_text(json.dumps(description))
    elif changed := _find_changed_keys(stored, description):
        raise ChronosError(
            f"{directory.parent} holds an unfinished run with other {' and '.join(changed)}. "
            "Repeat its command to resume it, or choose another --out."
        )


def remove_run_directory(directory: Path) -> None:
    """Remove what training wrote in `directory`, and the directory itself if that empties it."""
    remove_stale_temporary_directories(directory)
    for pattern in _WRITTEN_PATTERNS:
        for path in list(directory.glob(pattern)):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
    with suppress(OSError):
        directory.rmdir()


def _read_description(directory: Path) -> dict[str, Any] | None:
    """Return the stored description, or None if `train` did not create `directory`."""
    with suppress(OSError, ValueError):
        stored = json.loads((directory / _DESCRIPTION).read_text())
        if isinstance(stored, dict) and stored.keys() >= {"settings", "robot file", "bags"}:
            return {**stored, "settings": rename_train_steps(stored["settings"])}
    return None


def _find_changed_keys(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """Compare recursively, ignoring keys that only one side has, as after an upgrade."""

    def is_changed(key: str) -> bool:
        if isinstance(stored[key], dict) and isinstance(current[key], dict):
            return bool(_find_changed_keys(stored[key], current[key]))
        return bool(stored[key] != current[key])

    return [key for key in current if key in stored and is_changed(key)]
