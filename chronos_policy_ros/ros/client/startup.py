"""Starting and observing a run on a live stack."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.monitor.telemetry import Telemetry
from chronos_policy_ros.polling import wait_until
from chronos_policy_ros.ros.bringup.process_manager import ProcessManager
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.core.subscriptions import TypedSubscription

_READY_TIMEOUT_S = 60
_LAUNCH_TIMEOUT_S = 120
# A check queries the controllers and the controller manager, which can take seconds.
_RESPONSE_TIMEOUT_S = 3


def wait_for_service(connection: NodeHandle, stack: ProcessManager, name: str) -> None:
    """Wait for the Trigger service `name` of one of the stack's nodes, which may be starting."""
    client = connection.get_client(name)

    def is_ready() -> bool:
        stack.check()
        return bool(client.service_is_ready())

    wait_until(is_ready, _LAUNCH_TIMEOUT_S)


def wait_until_ready(
    connection: NodeHandle,
    on_poll: Callable[[], None],
    timeout_s: float = _READY_TIMEOUT_S,
    node: str = "executor",
) -> None:
    """Call `node`'s check service until it passes. Raise its error after `timeout_s`."""
    service = f"{node}/check"
    deadline_s = time.monotonic() + timeout_s
    while not connection.stopping.is_set():
        on_poll()
        is_available = connection.get_client(service).service_is_ready()
        try:
            connection.call(service, _RESPONSE_TIMEOUT_S if is_available else 0)
        except ChronosError:
            if time.monotonic() > deadline_s:
                raise
            time.sleep(0.05)
        else:
            return


def make_poller(
    connection: NodeHandle,
    stack: ProcessManager,
    telemetry: Telemetry,
    message_types: Iterable[type[Any]],
) -> Callable[[], None]:
    """Return a function that raises if a node has exited, and adds new messages to `telemetry`."""
    subscriptions = [TypedSubscription(connection, message_type) for message_type in message_types]

    def poll() -> None:
        stack.check()
        for subscription in subscriptions:
            for message, _ in subscription.take_messages():
                telemetry.add(message)

    return poll


def clear_history_and_start(connection: NodeHandle) -> int:
    """Clear the server's history and start a run. Return a time just before the start."""
    connection.call("policy_server/clear_history")
    start_ns = time.time_ns()
    connection.call("executor/start")
    return start_ns
