"""Waiting for a condition that has no event to block on."""

import time
from collections.abc import Callable

_POLL_PERIOD_S = 0.005


def wait_until(condition: Callable[[], object], timeout_s: float = 2.0) -> bool:
    """Poll `condition`, and return whether it became true within `timeout_s`."""
    deadline_s = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline_s:
            return False
        time.sleep(_POLL_PERIOD_S)
    return True
