"""The disk cache of decoded bags and image features: checksummed entries and a size limit."""

import fcntl
import math
import os
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from chronos_policy_ros import filesystem
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.paths import get_cache_directory

GROUP_SEPARATOR = "-"
"""Entries whose names are equal up to this character belong to one dataset."""
_LIMIT_VARIABLE = "CHRONOS_CACHE_GB"
_DEFAULT_LIMIT_GB = 20.0
_MAX_UNUSED_S = 30 * 86_400
_SUBDIRECTORIES = ("bags", "encoded")
_CHECKSUM_FILE, _VERIFIED_FILE = ".checksum", ".verified"
_READ_BYTES = 2**20
_MIN_SYNCED_BYTES = 2**24


def ensure_cache_entry(entry: Path, build: Callable[[Path], None]) -> None:
    """Build the directory `entry` unless it is intact, and mark it as recently used.

    `build` writes the entry's files into the empty directory that it is given.
    """
    ensure_cache_entries([entry], lambda directories: build(directories[entry]))


def ensure_cache_entries(
    entries: Sequence[Path], build: Callable[[dict[Path, Path]], None]
) -> None:
    """Like `ensure_cache_entry`. One call of `build` gets a directory for each missing entry."""
    with _translate_write_errors(entries[0].parent):
        if missing := [entry for entry in entries if not _is_intact(entry)]:
            with filesystem.create_temporary_directory(entries[0].parent) as parent:
                directories = {entry: parent / entry.name for entry in missing}
                for directory in directories.values():
                    directory.mkdir()
                build(directories)
                for entry, directory in directories.items():
                    _commit_entry(directory, entry)
        for entry in entries:
            entry.touch()


def _commit_entry(directory: Path, entry: Path) -> None:
    (directory / _CHECKSUM_FILE).write_bytes(_compute_checksum(directory))
    _mark_verified(directory, _get_signature(directory))
    try:
        if entry.exists() and not _is_intact(entry):
            _remove_entry(entry)
        directory.rename(entry)
    except OSError:
        # Another command may have built the same entry meanwhile.
        if not _is_intact(entry):
            raise


@contextmanager
def use_cache() -> Iterator[None]:
    """Protect the entries used in the block from eviction by other commands, and evict after it.

    The block locks a lease file of its own, which the kernel releases however the process ends.
    """
    limit_bytes, lease_directory = _get_limit_bytes(), get_cache_directory("users")
    with _translate_write_errors(get_cache_directory()):
        lease_directory.mkdir(parents=True, exist_ok=True)
        lease = tempfile.NamedTemporaryFile(dir=lease_directory)  # noqa: SIM115
    start_s = os.fstat(lease.fileno()).st_mtime
    try:
        with lease:
            fcntl.flock(lease, fcntl.LOCK_EX)
            yield
    finally:
        _evict_entries(limit_bytes, start_s)


@contextmanager
def _translate_write_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        path = Path(error.filename or directory)
        if not (path.is_relative_to(directory) or directory.is_relative_to(path)):
            raise
        raise ChronosError(
            f"Cannot write the decode cache in {directory}: {error.strerror}. "
            "Free some space, or set XDG_CACHE_HOME to a writable directory on another disk."
        ) from error


def _is_intact(entry: Path) -> bool:
    """Return whether the files of `entry` match its checksum.

    A dataset can hold tens of gigabytes, so a match is trusted until the signature changes.
    """
    try:
        signature, verified_path = _get_signature(entry), entry / _VERIFIED_FILE
        if verified_path.exists() and verified_path.read_text("latin-1") == repr(signature):
            return True
        if (entry / _CHECKSUM_FILE).read_bytes() != _compute_checksum(entry):
            return False
    except OSError:
        return False
    with suppress(OSError):
        _mark_verified(entry, signature)
    return True


class _Signature(NamedTuple):
    versions: list[tuple[str, int, int]]
    boot_time_s: float | None
    """A power loss can damage recent files. None for a large entry, which is synced instead."""


def _get_signature(entry: Path) -> _Signature:
    stats = [(path.name, path.stat()) for path in _list_data_files(entry)]
    versions = [(name, stat.st_size, stat.st_ctime_ns) for name, stat in stats]
    is_large = sum(stat.st_size for _, stat in stats) >= _MIN_SYNCED_BYTES
    return _Signature(versions, None if is_large else psutil.boot_time())


def _mark_verified(entry: Path, signature: _Signature) -> None:
    if signature.boot_time_s is None:
        for path in _list_data_files(entry):
            with path.open("rb") as file:
                os.fsync(file.fileno())
    (entry / _VERIFIED_FILE).write_text(repr(signature))


def _list_data_files(entry: Path) -> list[Path]:
    return sorted(entry.glob("[!.]*"))


def _compute_checksum(entry: Path) -> bytes:
    checksum = 0
    for path in _list_data_files(entry):
        checksum = zlib.crc32(f"{path.name} {path.stat().st_size}".encode(), checksum)
        with path.open("rb") as file:
            while block := file.read(_READ_BYTES):
                checksum = zlib.crc32(block, checksum)
    return b"%08x" % checksum


def _remove_entry(entry: Path) -> None:
    """Rename `entry` before deleting it, so that no reader finds it partly deleted."""
    with filesystem.create_temporary_directory(entry.parent) as directory:
        entry.rename(directory / entry.name)


def _get_limit_bytes() -> float:
    text = os.environ.get(_LIMIT_VARIABLE) or str(_DEFAULT_LIMIT_GB)
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise ChronosError(f"{_LIMIT_VARIABLE} is '{text:.40}'. Give a number of gigabytes.")


def _evict_entries(limit_bytes: float, start_s: float) -> None:
    """Remove the least recently used entries until the rest fit, and any unused for 30 days.

    The groups used since `start_s` stay even beyond the limit, or else a large dataset would be
    decoded again by every command, and lose its first episodes while its last are recorded.
    """
    entries = []
    for subdirectory in map(get_cache_directory, _SUBDIRECTORIES):
        filesystem.remove_stale_temporary_directories(subdirectory)
        for entry in subdirectory.glob("[!.]*"):
            with suppress(OSError), os.scandir(entry) as files:
                size_bytes = sum(file.stat().st_size for file in files)
                entries.append((entry.stat().st_mtime, size_bytes, entry))
    total_bytes = sum(size_bytes for _, size_bytes, _ in entries)
    start_s = min(start_s, _find_oldest_lease_s())
    used_groups = {_get_group(entry) for used_s, _, entry in entries if used_s >= start_s}
    for last_used_s, size_bytes, entry in sorted(entries):
        is_excess = total_bytes > limit_bytes and _get_group(entry) not in used_groups
        if last_used_s < start_s and (is_excess or time.time() - last_used_s >= _MAX_UNUSED_S):
            with suppress(OSError):
                if entry.stat().st_mtime == last_used_s:
                    _remove_entry(entry)
                    total_bytes -= size_bytes


def _get_group(entry: Path) -> str:
    return entry.name.partition(GROUP_SEPARATOR)[0]


def _find_oldest_lease_s() -> float:
    """Return the start time of the earliest command that still uses the cache."""
    oldest_s = math.inf
    for path in get_cache_directory("users").glob("*"):
        with suppress(OSError), path.open("rb") as lease:
            start_s = path.stat().st_mtime
            try:
                fcntl.flock(lease, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                oldest_s = min(oldest_s, start_s)
            else:
                if time.time() - start_s > _MAX_UNUSED_S:
                    path.unlink()
    return oldest_s
