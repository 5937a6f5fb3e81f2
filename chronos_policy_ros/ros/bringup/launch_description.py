"""The launch description that the files in `launch/` share."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from launch.actions import DeclareLaunchArgument, OpaqueFunction, Shutdown
from launch_ros.actions import Node

from chronos_policy_ros.ros.bringup.processes import NodeProcess
from chronos_policy_ros.ros.core.namespaces import validate_namespace
from chronos_policy_ros.ros.core.typesupport import require_ros
from launch import LaunchDescription

# The executor reports the loss of any other node, and must outlive it to bring the arm to rest.
_REQUIRED_PROCESSES = ("executor", "recorder", "episodes", "sim")


def make_launch_description(
    arguments: Mapping[str, tuple[str | None, str]],
    get_processes: Callable[[dict[str, str]], list[NodeProcess]],
) -> Any:
    """Return a description. `arguments` maps names to a default (None if required) and help."""

    def make_actions(context: Any) -> list[Any]:
        values = context.launch_configurations
        validate_namespace(values["namespace"])
        process_list = get_processes({name: values[name] for name in arguments})
        require_ros()
        return [_make_node(process, values["namespace"]) for process in process_list]

    declared = [
        DeclareLaunchArgument(name, default_value=default, description=help_text)
        for name, (default, help_text) in arguments.items()
    ]
    namespace = DeclareLaunchArgument(
        "namespace", default_value="", description="The stack's namespace, below a pushed one"
    )
    return LaunchDescription([*declared, namespace, OpaqueFunction(function=make_actions)])


def _make_node(process: NodeProcess, namespace: str) -> Any:
    """Return a `Node` action, which respects `PushRosNamespace`, `SetRemap` and `SetParameter`."""
    return Node(
        # This interpreter, so that a clone needs no workspace.
        executable=sys.executable,
        arguments=process.command[1:],
        namespace=namespace or None,
        exec_name=process.name,
        output="screen",
        on_exit=[Shutdown()] if process.name in _REQUIRED_PROCESSES else None,
    )
