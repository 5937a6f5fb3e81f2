"""Cleanup of the Fast DDS shared memory that this package's killed processes leave behind.

A process holds a lock on `SEGMENT_el` for as long as it uses a segment. This package's
processes also create an empty marker file `chronos_SEGMENT`, which identifies their segments.
"""

import fcntl
import re
from contextlib import suppress
from pathlib import Path

_SHM_DIRECTORY = Path("/dev/shm")
_MARKER_PREFIX = "chronos_"
_LOCK_SUFFIX = "_el"
_SEGMENT_PATTERN = re.compile(r"fast(dds|rtps)_[0-9a-f]{16}")


def mark_own_segments() -> None:
    for descriptor in list(Path("/proc/self/fd").iterdir()):
        with suppress(OSError):
            lock = descriptor.readlink()
            segment = lock.name.removesuffix(_LOCK_SUFFIX)
            if lock == _SHM_DIRECTORY / f"{segment}{_LOCK_SUFFIX}" and _SEGMENT_PATTERN.fullmatch(
                segment
            ):
                (_SHM_DIRECTORY / f"{_MARKER_PREFIX}{segment}").touch()


def remove_dead_segments() -> None:
    for marker in _SHM_DIRECTORY.glob(f"{_MARKER_PREFIX}fast*"):
        segment = marker.name.removeprefix(_MARKER_PREFIX)
        # Another user's files cannot be removed, and are left for that user's next start.
        with suppress(OSError):
            if _SEGMENT_PATTERN.fullmatch(segment) and not _is_in_use(segment):
                for name in (segment, f"{segment}{_LOCK_SUFFIX}", marker.name):
                    (_SHM_DIRECTORY / name).unlink(missing_ok=True)


def _is_in_use(segment: str) -> bool:
    try:
        with (_SHM_DIRECTORY / f"{segment}{_LOCK_SUFFIX}").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    return False
