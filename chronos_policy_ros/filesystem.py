"""Directory locks, atomic writes and temporary directories that survive a killed process."""

import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from chronos_policy_ros.errors import ChronosError

TEMPORARY_PREFIX = ".chronos-tmp-"
_JOURNAL_FILE = ".chronos-journal"


@contextmanager
def lock_output_directory(directory: Path) -> Iterator[None]:
    """Create `directory`, lock it exclusively and remove what killed commands left in it.

    Raise ChronosError if it is already locked, even by this process. The lock is on the directory
    itself, so it adds no file, and the kernel releases it when the process dies. If the block
    raises, a directory that this call created and that is still empty is removed.
    """
    existed = directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    with _try_lock(directory) as locked:
        if not locked:
            raise ChronosError(
                f"Another command is writing to {directory}. "
                "Wait for it to finish, or choose another --out."
            )
        remove_stale_temporary_directories(directory)
        _remove_partial_output(directory)
        try:
            yield
        except BaseException:
            if not existed:
                with suppress(OSError):
                    directory.rmdir()
            raise


@contextmanager
def create_temporary_directory(parent: Path) -> Iterator[Path]:
    """Yield a hidden directory in `parent`, which is locked during the block and removed after."""
    parent.mkdir(parents=True, exist_ok=True)
    remove_stale_temporary_directories(parent)
    # Until it is locked, another process can remove the new directory as stale.
    while True:
        directory = Path(tempfile.mkdtemp(prefix=TEMPORARY_PREFIX, dir=parent))
        with _try_lock(directory) as locked:
            if locked:
                try:
                    yield directory
                finally:
                    shutil.rmtree(directory, ignore_errors=True)
                return


def remove_stale_temporary_directories(parent: Path) -> None:
    """Remove what `create_temporary_directory` left in `parent` in processes that were killed."""
    for directory in parent.glob(f"{TEMPORARY_PREFIX}*"):
        with suppress(OSError), _try_lock(directory) as locked:
            if locked:
                shutil.rmtree(directory)


@contextmanager
def write_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` if the block succeeds.

    Parent directories are created. An existing file keeps its permissions and symbolic links to it.
    """
    path = path.resolve()
    with create_temporary_directory(path.parent) as directory:
        temporary_path = directory / path.name
        yield temporary_path
        with temporary_path.open("rb") as file:
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)


@contextmanager
def write_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield an empty directory, which is renamed to `path` if the block succeeds.

    Raise OSError if `path` is not empty by then.
    """
    with create_temporary_directory(path.parent) as directory:
        temporary_path = directory / path.name
        temporary_path.mkdir()
        yield temporary_path
        temporary_path.rename(path)


@contextmanager
def stage_directory_entries(directory: Path, last: str) -> Iterator[Path]:
    """Yield an empty directory, whose entries move into `directory` if the block succeeds.

    The entry named `last` moves last, so that its presence shows that the others are complete.
    If the moves are interrupted, the next `lock_output_directory` removes the moved entries.
    """
    with create_temporary_directory(directory) as staging_directory:
        yield staging_directory
        entries = sorted(staging_directory.iterdir(), key=lambda path: path.name == last)
        with write_file_atomically(directory / _JOURNAL_FILE) as journal:
            mtimes_ns = {entry.name: entry.lstat().st_mtime_ns for entry in entries}
            journal.write_text(json.dumps([last, mtimes_ns]))
        for entry in entries:
            entry.replace(directory / entry.name)
        (directory / _JOURNAL_FILE).unlink()


def _remove_partial_output(directory: Path) -> None:
    """Remove the unmodified entries that an interrupted `stage_directory_entries` had moved."""
    journal = directory / _JOURNAL_FILE
    if not journal.exists():
        return
    last, mtimes_ns = json.loads(journal.read_text())
    if not (directory / last).exists():
        with create_temporary_directory(directory) as temporary_directory:
            for entry in list(directory.iterdir()):
                if entry.lstat().st_mtime_ns == mtimes_ns.get(entry.name):
                    entry.rename(temporary_directory / entry.name)
    journal.unlink()


@contextmanager
def _try_lock(directory: Path) -> Iterator[bool]:
    """Yield whether the lock was acquired. It is not if `directory` was removed meanwhile."""
    descriptor, locked = None, False
    try:
        with suppress(BlockingIOError, FileNotFoundError):
            descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locked = os.path.samestat(os.fstat(descriptor), directory.stat())
        yield locked
    finally:
        if descriptor is not None:
            # Closing alone would leave the lock with forked workers, which share the descriptor.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)
