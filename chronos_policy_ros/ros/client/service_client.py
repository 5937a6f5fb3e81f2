"""Clients of the stack's services, by base name, for commands, the panel and the keyboard."""

import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.polling import wait_until
from chronos_policy_ros.ros.core.namespaces import prefix_namespace
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.core.services import TRIGGER

# A key that is held down repeats sooner than this.
_REPEAT_S = 0.7
_DISCOVERY_TIMEOUT_S = 10


class ServiceSpec(NamedTuple):
    node: str
    type_name: str = TRIGGER
    timeout_s: float = 10


SERVICES = {
    "start": ServiceSpec("executor"),
    "start_at_speed": ServiceSpec("executor", "chronos_msgs/srv/Start"),
    "stop": ServiceSpec("executor"),
    "home": ServiceSpec("executor", timeout_s=300),
    "home_at": ServiceSpec("executor", "chronos_msgs/srv/Home", 300),
    "take_over": ServiceSpec("executor"),
    "hand_back": ServiceSpec("executor"),
    "toggle_takeover": ServiceSpec("executor"),
    "confirm_pose": ServiceSpec("executor"),
    "swap": ServiceSpec("policy_server", "chronos_msgs/srv/Swap", 600),
    "success": ServiceSpec("recorder"),
    "discard": ServiceSpec("recorder"),
}
ARM_KEYS = {"t": "toggle_takeover", "h": "home", "x": "stop"}
ARM_HELP = "t takes over and hands back, h homes the arm, x stops it"


class ServiceClient:
    def __init__(
        self, connection: NodeHandle, namespace: str | None = None, *, settle_s: float = 0
    ) -> None:
        """Each request but a stop waits `settle_s` after its service has been discovered."""
        self._connection, self._settle_s = connection, settle_s
        self._namespace = namespace or connection.namespace

    def discover(self, *base_names: str) -> None:
        """Create the clients, so that discovery is complete before a later call."""
        for base_name in base_names:
            self._connection.get_client(
                self._resolve_name(base_name), SERVICES[base_name].type_name
            )

    def call(self, base_name: str, **fields: Any) -> str:
        """Return the response's message. Raise ChronosError if the service rejects the request."""
        service, name = SERVICES[base_name], self._resolve_name(base_name)
        client = self._connection.get_client(name, service.type_name)
        # A missing service is reported within the discovery timeout, however slow its response.
        timeout_s = service.timeout_s
        if not wait_until(client.service_is_ready, min(timeout_s, _DISCOVERY_TIMEOUT_S)):
            timeout_s = 0
        elif base_name != "stop":
            time.sleep(self._settle_s)
        return str(self._connection.call(name, timeout_s, **fields).message)

    def try_call(self, base_name: str, **fields: Any) -> str:
        """Return the response's message, or the error's."""
        try:
            return self.call(base_name, **fields)
        except ChronosError as error:
            return str(error)

    def call_async(
        self, on_response: Callable[[str], None], base_name: str, **fields: Any
    ) -> threading.Thread:
        """Call the service on a new thread, so that a stop can follow at once."""
        thread = threading.Thread(
            target=lambda: on_response(self.try_call(base_name, **fields)), daemon=True
        )
        thread.start()
        return thread

    def _resolve_name(self, base_name: str) -> str:
        return prefix_namespace(self._namespace, f"{SERVICES[base_name].node}/{base_name}")


class KeyboardClient:
    """Calls the service that a key is bound to. A key that is held down counts once."""

    def __init__(
        self,
        connection: NodeHandle,
        base_names: Mapping[str, str],
        on_response: Callable[[str], None],
        speed: float = 1,
    ) -> None:
        self._client = ServiceClient(connection)
        self._base_names, self._on_response, self._speed = base_names, on_response, speed
        self._client.discover(*base_names.values())
        self._last_press = ("", 0.0)

    def on_key(self, key: str) -> None:
        if key not in self._base_names:
            return
        (previous, previous_s), self._last_press = self._last_press, (key, time.monotonic())
        if key == previous and time.monotonic() - previous_s < _REPEAT_S:
            return
        base_name = self._base_names[key]
        fields = {"speed": self._speed} if base_name == "start_at_speed" else {}
        self._client.call_async(self._on_response, base_name, **fields)
