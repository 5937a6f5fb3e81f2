"""Discovery of the nodes that take one arm's commands, and their check against the robot file."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from chronos_policy_ros.config.arms import Arm
from chronos_policy_ros.config.gripper import Gripper
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.execution.controllers.base import (
    ControllerInfo,
    ControllerRequirements,
    ServiceCall,
)
from chronos_policy_ros.execution.controllers.lifecycle import NodeName, select_active_controllers
from chronos_policy_ros.execution.controllers.registry import detect_adapter
from chronos_policy_ros.execution.grippers.base import ActionGripper, GripperAdapter, TopicGripper
from chronos_policy_ros.execution.grippers.registry import detect_gripper_class, find_action_types
from chronos_policy_ros.execution.termination import Termination, TerminationReason
from chronos_policy_ros.polling import wait_until
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.introspection import graph
from chronos_policy_ros.ros.introspection.controller_manager import ControllerManagers
from chronos_policy_ros.ros.introspection.service_calls import (
    fetch_parameters,
    get_published_types,
    get_service_types,
    require_interface_type,
)
from chronos_policy_ros.ros.introspection.tool_link_check import find_tool_link_error


class DiscoveryResult(NamedTuple):
    managed: dict[NodeName, str]
    """The controllers that must stay active, each with the remedy for its deactivation."""
    setup_calls: list[ServiceCall]
    stiffness_in_tool_axes: bool
    gripper: GripperAdapter | None


def get_command_types(connection: NodeHandle, arm: Arm) -> dict[str, str]:
    """Return the type of each command topic. A gripper's is that of its subscriber."""
    controller, gripper = arm.controller, arm.gripper
    types = {controller.target_topic: controller.interface.target_type}
    if arm.action == "compliance" and controller.resolved_stiffness_topic:
        types[controller.resolved_stiffness_topic] = str(controller.interface.stiffness_type)
    if gripper and gripper.topic and not gripper.action:
        cls = _detect_topic_gripper(connection, gripper)
        types[gripper.topic] = cls.message_type if cls else gripper.recorded_type
    return types


def find_graph_faults(
    connection: NodeHandle, name: str, arm: Arm, owner: str
) -> Iterator[Termination]:
    """Yield the faults that the graph shows, without blocking. Only `owner` may publish."""
    for topic, type_name in get_command_types(connection, arm).items():
        if error := graph.find_subscriber_error(connection, topic, type_name):
            if (
                topic == arm.controller.resolved_stiffness_topic
                and not graph.get_command_subscribers(connection, topic)
            ):
                error = (
                    f"no controller takes a stiffness on {topic}. Correct `stiffness_topic`, or "
                    "state the controller's own in `fixed_stiffness_n_per_m`."
                )
            yield Termination(TerminationReason.CONTROLLER_LOST, f"{name}: {error}")
        if error := graph.find_duplicate_publisher(connection, topic, owner):
            yield Termination(TerminationReason.SECOND_PUBLISHER, f"{name}: {error}")
    action = arm.gripper.action if arm.gripper else None
    if action and not _find_action_servers(connection, action):
        message = f"{name}: nothing serves {action}. Start the gripper."
        yield Termination(TerminationReason.CONTROLLER_LOST, message)


def get_action_types(connection: NodeHandle, action: str) -> dict[str, str]:
    """Return the type of each action of the node that serves `action`."""
    types: dict[str, str] = {}
    for node in _get_node_names(_find_action_servers(connection, action)):
        types |= find_action_types(get_published_types(connection, node))
    return types


class ControllerDiscovery:
    """Queries the nodes themselves, which can take seconds. It has no side effects."""

    def __init__(self, connection: NodeHandle, robot: Robot, arm: Arm) -> None:
        self._connection, self._arm, self._state = connection, arm, robot.streams[arm.state]
        self._joints = robot.get_command_joint_names(arm)
        if not wait_until(self._are_names_known):
            raise ChronosError("its controller's node name has not been discovered yet. Try again.")
        self.managers = ControllerManagers(connection)

    def validate(self) -> DiscoveryResult:
        """Raise if the controller or the gripper would prevent a run."""
        connection, config = self._connection, self._arm.controller
        requirements = _get_requirements(self._arm, self._joints)
        managed: dict[NodeName, str] = {}
        setup_calls = []
        in_tool_axes = False
        for node, info in self._find_active(self._get_subscribers(), config.name).items():
            adapter = detect_adapter(config, info)
            parameters = fetch_parameters(connection, node, adapter.parameter_names)
            info = info._replace(parameters=parameters)
            error = adapter.find_error(info, requirements)
            if not error and (link := parameters.get(adapter.tool_link_parameter)):
                error = find_tool_link_error(connection, link, str(config.frame), self._state)
            if error:
                raise ChronosError(f"{node} {error}")
            if info.plugin:
                managed[node] = adapter.deactivation_remedy
            if call := adapter.get_setup_call(info):
                require_interface_type(call.type, call.service)
                setup_calls.append(call)
            in_tool_axes |= adapter.uses_tool_axes(info)
        gripper = self._detect_gripper()
        if gripper:
            for node, info in self._find_active(self._get_gripper_endpoints()).items():
                parameters = fetch_parameters(connection, node, gripper.parameter_names)
                if error := gripper.find_error(info._replace(parameters=parameters)):
                    raise ChronosError(f"{node} {error}")
                if info.plugin:
                    managed[node] = "Activate it."
        return DiscoveryResult(managed, setup_calls, in_tool_axes, gripper)

    def _get_subscribers(self) -> list[Any]:
        return graph.get_command_subscribers(self._connection, self._arm.controller.target_topic)

    def _get_gripper_endpoints(self) -> list[Any]:
        gripper = self._arm.gripper
        if gripper is None or gripper.is_in_arm_command:
            return []
        if gripper.action:
            return _find_action_servers(self._connection, gripper.action)
        return graph.get_command_subscribers(self._connection, str(gripper.topic))

    def _are_names_known(self) -> bool:
        endpoints = self._get_subscribers() + self._get_gripper_endpoints()
        return not any("UNKNOWN" in endpoint.node_name for endpoint in endpoints)

    def _find_active(
        self, endpoints: Sequence[Any], name: str | None = None
    ) -> dict[NodeName, ControllerInfo]:
        connection, nodes = self._connection, _get_node_names(endpoints)
        states = self.managers.fetch_states(nodes)
        publishers = connection.node.get_publishers_info_by_topic(self._state.topic)
        state_nodes = _get_node_names(publishers)
        infos = {}
        for node in select_active_controllers(nodes, states, name):
            plugin = (states[node].plugin or "unknown") if node in states else ""
            services = get_service_types(connection, node)
            infos[node] = ControllerInfo(plugin, services, publishes_state=node in state_nodes)
        return infos

    def _detect_gripper(self) -> GripperAdapter | None:
        gripper = self._arm.gripper
        if gripper is None or gripper.is_in_arm_command:
            return None
        if not gripper.action:
            topic_class = _detect_topic_gripper(self._connection, gripper)
            if topic_class is None:
                raise ChronosError(f"no gripper listens on {gripper.topic}. Start it.")
            return topic_class(gripper)
        types = get_action_types(self._connection, gripper.action)
        cls = detect_gripper_class(gripper.action, types)
        if cls is None or not issubclass(cls, ActionGripper):
            raise ChronosError(
                f"{gripper.action} is a {types.get(gripper.action, 'vanished action')}. Name a "
                "GripperCommand or ParallelGripperCommand action."
            )
        adapter = cls(gripper)
        for action in adapter.actions:
            if action not in types:
                raise ChronosError(f"nothing serves {action}. Start the gripper.")
            require_interface_type(types[action], action)
        return adapter


def _get_node_names(endpoints: Sequence[Any]) -> list[NodeName]:
    return list(dict.fromkeys(NodeName(e.node_name, e.node_namespace) for e in endpoints))


def _find_action_servers(connection: NodeHandle, action: str) -> list[Any]:
    """Return the publishers of `action`'s feedback topic, which every action server has."""
    return list(connection.node.get_publishers_info_by_topic(f"{action}/_action/feedback"))


def _get_requirements(arm: Arm, joints: tuple[str, ...]) -> ControllerRequirements:
    controller, max_stiffness = arm.controller, arm.limits.stiffness_n_per_m[1]
    if controller.fixed_stiffness_n_per_m:
        return ControllerRequirements(joints)
    if arm.action == "compliance":
        sent = min(max_stiffness, controller.interface.max_stiffness_n_per_m)
        return ControllerRequirements(joints, sent_stiffness_n_per_m=sent)
    if "stiffness_n_per_m" in arm.limits.model_fields_set:
        return ControllerRequirements(joints, stiffness_limit_n_per_m=max_stiffness)
    return ControllerRequirements(joints)


def _detect_topic_gripper(connection: NodeHandle, gripper: Gripper) -> type[TopicGripper] | None:
    topic = str(gripper.topic)
    for subscriber in graph.get_command_subscribers(connection, topic):
        cls = detect_gripper_class(topic, {topic: subscriber.topic_type})
        if cls and issubclass(cls, TopicGripper):
            return cls
    return None
