"""Detect a dataset's format. A format's libraries are imported only when it is opened."""

import zipfile
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name

from chronos_policy_ros.data.convert.formats.base import SourceDataset
from chronos_policy_ros.errors import ChronosError

READ_ERRORS = (OSError, ValueError, LookupError, TypeError, RuntimeError, zipfile.BadZipFile)
"""What the formats' libraries raise for a truncated or malformed file."""


def _is_lerobot(path: Path) -> bool:
    return (path / "meta/info.json").is_file()


def _is_replay_buffer(path: Path) -> bool:
    return (path / "meta/episode_ends").is_dir() or (path.suffix == ".zip" and path.is_file())


def _is_hdf5(path: Path) -> bool:
    return path.suffix.lower() in (".hdf5", ".h5", ".hdf") and path.is_file()


_ALOHA_OPENER = "chronos_policy_ros.data.convert.formats.aloha:open_aloha"
_FORMATS: dict[str, Callable[[Path], bool]] = {
    "chronos_policy_ros.data.convert.formats.lerobot:open_lerobot": _is_lerobot,
    "chronos_policy_ros.data.convert.formats.replay_buffer:open_replay_buffer": _is_replay_buffer,
    "chronos_policy_ros.data.convert.formats.robomimic:open_robomimic": _is_hdf5,
}


def open_dataset(source: Path) -> SourceDataset:
    """Open the dataset at `source`, or the only dataset directly inside it."""
    if not source.exists():
        raise ChronosError(f"{source} does not exist. Name a dataset's directory or file.")
    try:
        dataset = _detect_and_open(source)
    except (*READ_ERRORS, AttributeError) as error:
        raise ChronosError(
            f"Cannot read {source}: {format_read_error(error)}. Check that it was fully "
            "downloaded, and is a LeRobot, Diffusion Policy, UMI, robomimic or ALOHA dataset."
        ) from error
    if not dataset.episodes:
        raise ChronosError(f"{source} lists no episodes. Check that it was fully downloaded.")
    if not dataset.rate_hz > 0:
        raise ChronosError(f"{source} gives a rate of {dataset.rate_hz} Hz. Correct its metadata.")
    return dataset


def _detect_and_open(source: Path) -> SourceDataset:
    matches = _find_datasets([source])
    if not matches and source.is_dir():
        matches = _find_datasets(sorted(source.glob("[!.]*")))
    if not matches:
        raise ChronosError(
            f"{source} is not a LeRobot dataset (meta/info.json), Zarr store (meta/episode_ends), "
            "robomimic .hdf5 file or directory of ALOHA's .hdf5 files. Name one. To convert "
            "recorded episodes, add `--to lerobot`."
        )
    hdf5_paths = [path for path, _ in matches if _is_hdf5(path)]
    aloha: SourceDataset | None = resolve_name(_ALOHA_OPENER)(hdf5_paths) if hdf5_paths else None
    if aloha:
        return aloha
    path, opener = matches[0]
    if len(matches) > 1:
        raise ChronosError(f"{source} holds {len(matches)} datasets. Name one, such as {path}.")
    opened: SourceDataset = resolve_name(opener)(path)
    return opened


def format_read_error(error: Exception) -> str:
    message = str(error).partition("\n")[0][:200].rstrip(".")
    return f"it lacks {message}" if isinstance(error, KeyError) else message


def _find_datasets(paths: list[Path]) -> list[tuple[Path, str]]:
    return [(path, opener) for path in paths for opener, detect in _FORMATS.items() if detect(path)]
