"""A node's options as ROS parameters. All are read once, at startup."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rcl_interfaces.msg import ParameterDescriptor, SetParametersResult
from rclpy.parameter_service import ParameterService

from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.ros.bringup.processes import PARAMETERS, NodeOptions, parse_options
from chronos_policy_ros.ros.core.node_handle import NO_SIM_TIME, SIM_TIME, NodeHandle

_RCLPY_PARAMETERS = (SIM_TIME, "start_type_description_service")


def declare_options(
    connection: NodeHandle, module: str, arguments: Mapping[str, Any]
) -> NodeOptions:
    """Declare the parameters of the node in `module`. Their values override `arguments`."""
    node = connection.node
    names = PARAMETERS.get(module, tuple(NodeOptions.model_fields))
    values = dict(arguments)
    # The node has declared every override automatically, whatever its name and type.
    for name, parameter in node.get_parameters_by_prefix("").items():
        if name in _RCLPY_PARAMETERS:
            continue
        node.undeclare_parameter(name)
        if name in names:
            values[name] = _format_argument(parameter.value)
        else:
            # Only a warning, since a launch file may set a parameter for all of its nodes.
            connection.log.warning(
                f"There is no parameter '{name}', only {', '.join(names)}. Limits and topics are "
                "set in the robot file."
            )
    try:
        options = parse_options(values)
    except ChronosError as error:
        raise ChronosError(f"Parameter {error}") from error
    for name in names:
        value = getattr(options, name)
        if value is None or isinstance(value, Path):
            value = str(value or "")
        description = NodeOptions.model_fields[name].description or ""
        descriptor = ParameterDescriptor(description=description, read_only=True)
        node.declare_parameter(name, value, descriptor, ignore_override=True)
    node.add_on_set_parameters_callback(_reject_sim_time)
    ParameterService(node)
    connection.spin()
    return options


def _format_argument(value: Any) -> str:
    """Return `value` in command-line form, whatever type YAML gave it."""
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _reject_sim_time(parameters: Sequence[Any]) -> Any:
    """Reject `use_sim_time`. rclpy itself rejects changes to the read-only parameters."""
    if any(parameter.name == SIM_TIME and parameter.value for parameter in parameters):
        return SetParametersResult(successful=False, reason=NO_SIM_TIME)
    return SetParametersResult(successful=True)
