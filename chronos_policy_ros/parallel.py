"""Parallel execution of independent jobs in worker processes."""

import ctypes
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from typing import TypeVar

from chronos_policy_ros.allocator import disable_heap_trimming

Job = TypeVar("Job")
Result = TypeVar("Result")
_PENDING_PER_WORKER = 8
_PR_SET_PDEATHSIG = 1
_BACKGROUND_NICENESS = 15


def terminate_with_parent() -> None:
    """Ignore SIGINT, which the parent handles, and receive SIGTERM when the parent exits."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _initialize_worker() -> None:
    terminate_with_parent()
    disable_heap_trimming()


def initialize_background_worker() -> None:
    """Set up a worker that must yield the CPU and the disk to the nodes that run beside it."""
    _initialize_worker()
    os.nice(_BACKGROUND_NICENESS)


def map_parallel(
    function: Callable[[Job], Result], jobs: Sequence[Job], jobs_per_worker: int = 4
) -> Iterator[Result]:
    """Yield `function(job)` for each of `jobs`, in order. Only a few results are held at a time.

    Fewer than `jobs_per_worker` jobs finish before a new process has completed its imports.
    """
    worker_count = min(len(os.sched_getaffinity(0)), len(jobs) // jobs_per_worker)
    if worker_count < 2:
        yield from map(function, jobs)
        return
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(worker_count, context, _initialize_worker)
    pending: deque[Future[Result]] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(function, job))
            if len(pending) > _PENDING_PER_WORKER * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
