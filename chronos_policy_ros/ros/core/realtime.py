"""Real-time scheduling and precise sleeps with little CPU use."""

import gc
import os
import sys
import threading
import time
from contextlib import suppress

from chronos_policy_ros.timing.units import SECOND

PRIORITY = 20
"""Below the 50 of ros2_control's own loop."""
# A sleep ends tens of microseconds late, so it ends this much early and a busy wait follows.
_BUSY_WAIT_NS = 60_000


def enable_realtime_scheduling() -> None:
    """Give the calling thread real-time priority where permitted, and shorten interpreter pauses.

    Other Python threads get one priority level less. At normal priority, a thread that holds the
    GIL would block the caller for as long as the host is busy.
    """
    for thread in threading.enumerate():
        policy, priority = os.SCHED_RR, PRIORITY - 1
        if thread is threading.current_thread():
            policy, priority = os.SCHED_FIFO, PRIORITY
        with suppress(PermissionError, ProcessLookupError):
            if thread.native_id:
                os.sched_setscheduler(thread.native_id, policy, os.sched_param(priority))
    sys.setswitchinterval(2e-4)
    gc.freeze()


def sleep_until(due_ns: int) -> None:
    """Sleep until at least `due_ns` on the monotonic clock."""
    remaining_ns = due_ns - time.monotonic_ns()
    if remaining_ns > 0:
        time.sleep(remaining_ns / SECOND)


def sleep_precisely_until(due_ns: int) -> None:
    """Like `sleep_until`, but accurate to microseconds."""
    sleep_until(due_ns - _BUSY_WAIT_NS)
    while time.monotonic_ns() < due_ns:
        pass
