"""The output directory of a conversion, which is never overwritten or left half-written."""

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.filesystem import lock_output_directory, stage_directory_entries

_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class ConversionResult(NamedTuple):
    """The fields are the JSON keys of `chronos convert`."""

    episodes: int
    seconds: float
    skipped: dict[str, str]
    """The reason, by episode name."""
    decisions: Sequence[str]
    arms: dict[str, dict[str, str | None]]


def make_no_episodes_error(name: str, reason: str) -> ChronosError:
    return ChronosError(f"No episode can be converted. The first is {name}: {reason}.")


@contextmanager
def stage_output(directory: Path, source: Path, last: str) -> Iterator[Path]:
    """Lock `directory`, which must be new or empty, and yield a staging directory in it.

    On success its entries move into `directory`, ending with `last`, which readers look for.
    """
    if directory.resolve().is_relative_to(source.resolve()):
        raise ChronosError(f"{directory} is inside the source. Choose another --out.")
    if directory.exists() and not directory.is_dir():
        raise ChronosError(f"{directory} already exists as a file. Choose another --out.")
    try:
        with lock_output_directory(directory):
            if entry := min(directory.iterdir(), default=None):
                raise ChronosError(f"{entry} already exists. Name a new or empty --out.")
            with stage_directory_entries(directory, last) as staging:
                yield staging
    except OSError as error:
        if error.errno not in _NO_SPACE_ERRNOS:
            raise
        raise ChronosError(
            f"Cannot write {directory}: {os.strerror(error.errno or 0)}. Nothing was converted. "
            "Free some space, or choose another --out."
        ) from error
