"""The thread count for inference."""

import os


def choose_thread_count(requested: int | None) -> int:
    """Return `requested`, or by default all cores but one, which is left to the executor."""
    return requested or max(len(os.sched_getaffinity(0)) - 1, 1)
