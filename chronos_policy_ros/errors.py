"""The errors that are shown to the user as one message, with no traceback."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

_DISK_FULL_MESSAGES = tuple(map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)))


class ChronosError(Exception):
    """An error whose message says what was seen, what was expected and what to do."""


class NodeEndedError(ChronosError):
    """A node has exited, and has already printed its own error."""


class PolicyFailedError(ChronosError):
    """A policy crashed, timed out or returned invalid actions. The stack stays up, in a hold."""


@contextmanager
def translate_os_errors(destination: object = "a file") -> Iterator[None]:
    """Raise ChronosError in place of a full disk, or of an OSError that names a path."""
    try:
        yield
    except ChronosError:
        raise
    except Exception as error:
        # Native libraries such as torch and safetensors wrap a write error in their own types.
        cause: BaseException | None = error
        while cause:
            for message in _DISK_FULL_MESSAGES:
                if message in str(cause):
                    path = getattr(cause, "filename", None) or destination
                    raise ChronosError(
                        f"Cannot write {path}: {message}. Free some space and repeat the command."
                    ) from error
            cause = cause.__context__
        if not isinstance(error, OSError) or not error.filename:
            raise
        raise ChronosError(
            f"{error.filename}: {error.strerror}. Check the path and its permissions."
        ) from error
