"""A client of ros2_control's `list_controllers` services."""

from collections.abc import Sequence
from typing import Any

from chronos_policy_ros.execution.controllers.base import ServiceCall
from chronos_policy_ros.execution.controllers.lifecycle import (
    ControllerState,
    NodeName,
    find_manager_services,
)
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.introspection.service_calls import get_service_types, send_request


class ControllerManagers:
    """The controller managers that are in the graph at construction, in any namespace."""

    def __init__(self, connection: NodeHandle) -> None:
        self._connection = connection
        self._nodes = [NodeName(*pair) for pair in connection.node.get_node_names_and_namespaces()]
        self._managers: dict[str, NodeName] = {}
        self._types: dict[str, str] = {}
        for node in self._nodes:
            for service, type_name in get_service_types(connection, node).items():
                if type_name.endswith("/srv/ListControllers"):
                    self._managers[service], self._types[service] = node, type_name

    def fetch_states(self, nodes: Sequence[NodeName]) -> dict[NodeName, ControllerState]:
        """Return the current state of each of `nodes` that a manager lists."""
        entries: dict[str, Any] = {}
        states = {}
        for node in nodes:
            for service in find_manager_services(node, self._managers, self._nodes):
                if service not in entries:
                    call = ServiceCall(service, self._types[service], {})
                    entries[service] = send_request(self._connection, call).controller
                for entry in entries[service]:
                    if entry.name == node.name:
                        states[node] = ControllerState(entry.state, entry.type, entry.is_chained)
        return states
