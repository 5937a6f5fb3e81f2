"""Send requests to a policy in another process, and survive its hangs and crashes."""

import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from queue import SimpleQueue
from typing import Any, Protocol

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.errors import PolicyFailedError

LOAD_TIMEOUT_S = 300.0
"""Timeout for loading and for the first request, during which a model may compile."""
HANG_TIMEOUT_S = 10.0
"""A request that takes longer is aborted, and the transport is reopened."""
_Call = tuple[Future[Any], Callable[[], Any]]


class PolicyTransport(Protocol):
    """`open` and `send_request` may block until another thread calls `close`."""

    @property
    def is_open(self) -> bool: ...

    def open(self) -> None: ...

    def send_request(self, request: Any) -> Any: ...

    def close(self) -> None: ...


class Supervisor:
    """Times out requests, discards late responses and reopens a broken transport.

    Every failure raises PolicyFailedError. The transport closes when this object is collected.
    """

    def __init__(self, transport: PolicyTransport, robot: Robot) -> None:
        self._transport = transport
        weakref.finalize(self, transport.close)
        self._calls: SimpleQueue[_Call | None] = SimpleQueue()
        weakref.finalize(self, self._calls.put, None)
        # A hung thread pool worker would block interpreter exit.
        threading.Thread(target=_run_calls, args=[self._calls], daemon=True).start()
        # Report a hang before the executor's watchdog reports the whole server as lost.
        watchdog_s = robot.policy.server_timeout_s
        self._timeout_s = max(0.8 * (watchdog_s - 1 / robot.policy.request_rate_hz), watchdog_s / 2)
        self._has_responded = False
        self._future: Future[Any] | None = None
        self._abort_deadline_s = 0.0
        self._error_message = ""

    def open(self, warm_up_request: Any = None) -> Any:
        """Wait until the policy is loaded. Return the response to `warm_up_request`, if given."""
        self._open_transport = partial(_open_and_warm_up, self._transport, warm_up_request)
        future = self._start_call(self._open_transport, LOAD_TIMEOUT_S)
        return self._wait_for_result(future, LOAD_TIMEOUT_S)

    def send_request(self, request: Any) -> Any:
        if self._future is not None and not self._future.done():
            if time.monotonic() > self._abort_deadline_s:
                self._transport.close()
            raise PolicyFailedError(self._error_message)
        if not self._transport.is_open:
            self._start_call(self._open_transport, LOAD_TIMEOUT_S)
            raise PolicyFailedError(self._error_message)
        future = self._start_call(partial(self._transport.send_request, request), HANG_TIMEOUT_S)
        # The arm does not move before the first response, so it gets the longer timeout.
        timeout_s = self._timeout_s if self._has_responded else HANG_TIMEOUT_S
        response = self._wait_for_result(future, timeout_s)
        self._has_responded = True
        return response

    def _start_call(self, function: Callable[[], Any], abort_timeout_s: float) -> Future[Any]:
        """Run `function` in the thread. A reference to `self` in it would prevent collection."""
        self._future = Future()
        self._abort_deadline_s = time.monotonic() + abort_timeout_s
        self._calls.put((self._future, function))
        return self._future

    def _wait_for_result(self, future: Future[Any], timeout_s: float) -> Any:
        if not wait([future], timeout_s).done:
            self._error_message = (
                f"the policy has not answered within {timeout_s:.3g} s. If it is only slow, use a "
                "faster machine or raise `policy.server_timeout_s`."
            )
        elif error := future.exception():
            self._error_message = str(error)
        else:
            return future.result()
        raise PolicyFailedError(self._error_message)


def _open_and_warm_up(transport: PolicyTransport, warm_up_request: Any) -> Any:
    transport.open()
    return None if warm_up_request is None else transport.send_request(warm_up_request)


def _run_calls(calls: SimpleQueue[_Call | None]) -> None:
    for future, function in iter(calls.get, None):
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)


def validate_actions(response: Floats, shape: tuple[int, int]) -> Floats:
    """Return `response`. Raise PolicyFailedError unless it is finite and has `shape`."""
    if response.shape != shape:
        raise PolicyFailedError(
            f"the actions have shape {response.shape}, expected {shape}. Correct the policy or its "
            "declaration."
        )
    if not np.isfinite(response).all():
        raise PolicyFailedError("the actions contain NaN or infinity. Check weights and inputs.")
    return response
