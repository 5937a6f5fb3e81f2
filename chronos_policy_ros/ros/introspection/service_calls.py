"""Blocking calls to other nodes' services, and queries of their endpoints and parameters."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from rclpy.node import NodeNameNonExistentError
from rclpy.parameter import parameter_value_to_python

from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.execution.controllers.base import ServiceCall
from chronos_policy_ros.execution.controllers.lifecycle import NodeName
from chronos_policy_ros.polling import wait_until
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.core.typesupport import load_interface_type


def wait_for_result(future: Any, timeout_s: float = 2.0) -> Any:
    """Return the result of `future`, or None after `timeout_s`."""
    done = threading.Event()
    future.add_done_callback(lambda _: done.set())
    done.wait(timeout_s)
    return future.result() if future.done() else None


def require_interface_type(type_name: str, endpoint: str) -> Any:
    """Return the class of `endpoint`'s type. Raise if its package is missing."""
    try:
        return load_interface_type(type_name)
    except (ImportError, AttributeError) as error:
        raise ChronosError(
            f"{endpoint} needs the ROS package {type_name.partition('/')[0]}, with {type_name}. "
            "Install it, or source the workspace that has it."
        ) from error


def send_request(connection: NodeHandle, call: ServiceCall) -> Any:
    """Return the response to `call`. Raise on a timeout."""
    request = require_interface_type(call.type, call.service).Request(**call.fields)
    client = connection.get_client(call.service, call.type)
    if wait_until(client.service_is_ready):
        future = client.call_async(request)
        if (response := wait_for_result(future)) is not None:
            return response
        client.remove_pending_request(future)
    raise ChronosError(f"{call.service} does not answer. Check that node's log, or restart it.")


def get_service_types(connection: NodeHandle, node: NodeName) -> dict[str, str]:
    """Return the type of each service of `node`."""
    return _query_types(connection.node.get_service_names_and_types_by_node, node)


def get_published_types(connection: NodeHandle, node: NodeName) -> dict[str, str]:
    """Return the type of each topic that `node` publishes."""
    return _query_types(connection.node.get_publisher_names_and_types_by_node, node)


def _query_types(query: Callable[[str, str], Any], node: NodeName) -> dict[str, str]:
    try:
        return {name: types[0] for name, types in query(node.name, node.namespace)}
    except NodeNameNonExistentError:
        return {}


def fetch_parameters(
    connection: NodeHandle, node: NodeName, names: Sequence[str]
) -> dict[str, Any]:
    """Return the values of those parameters in `names` that `node` has."""
    service = f"{node}/get_parameters"
    if not names or service not in get_service_types(connection, node):
        return {}
    values = {}
    # One request per name: rclcpp returns no values at all if any name is unknown.
    for name in names:
        call = ServiceCall(service, "rcl_interfaces/srv/GetParameters", {"names": [name]})
        for value in send_request(connection, call).values:
            values[name] = parameter_value_to_python(value)
    return {name: value for name, value in values.items() if value is not None}
