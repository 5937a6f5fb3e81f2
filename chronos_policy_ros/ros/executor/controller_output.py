"""The executor's ROS output for one arm: its controller and its gripper."""

import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from rclpy.duration import Duration
from rclpy.publisher import PublisherEventCallbacks
from rclpy.qos import ReliabilityPolicy

from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.execution.command import Command
from chronos_policy_ros.execution.controllers.lifecycle import NodeName
from chronos_policy_ros.execution.controllers.registry import create_adapter
from chronos_policy_ros.execution.grippers.base import ActionGripper, GripperAdapter, TopicGripper
from chronos_policy_ros.execution.termination import Termination, TerminationReason
from chronos_policy_ros.geometry.poses import to_rotation_matrix
from chronos_policy_ros.polling import wait_until
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.core.qos import make_qos_profile
from chronos_policy_ros.ros.core.typesupport import require_tf_messages
from chronos_policy_ros.ros.executor.gripper_output import (
    ActionSender,
    GoalClient,
    GripperSender,
    TopicSender,
)
from chronos_policy_ros.ros.introspection import graph
from chronos_policy_ros.ros.introspection.controller_discovery import (
    ControllerDiscovery,
    find_graph_faults,
    get_action_types,
    get_command_types,
)
from chronos_policy_ros.ros.introspection.controller_manager import ControllerManagers
from chronos_policy_ros.ros.introspection.service_calls import require_interface_type, send_request

_POLL_PERIOD_S = 0.1
# A subscriber matches a new publisher, and takes its last message, slightly after we see it.
_SETTLE_S = 0.05
_ACK_TIMEOUT_S = 0.2


def find_controller_faults(
    connection: NodeHandle, robot: Robot, name: str, owner: str = "executor"
) -> Iterator[Termination]:
    """Yield the faults of arm `name`'s controller and gripper that would prevent a start.

    `owner` is the only node that may publish commands.
    """
    arm = robot.arms[name]
    faults = list(find_graph_faults(connection, name, arm, owner))
    yield from faults
    if not faults:
        try:
            ControllerDiscovery(connection, robot, arm).validate()
        except ChronosError as error:
            yield Termination(TerminationReason.CONTROLLER_LOST, f"{name}: {error}")


def _create_removable_publisher(connection: NodeHandle, topic: str, type_name: str) -> Any:
    """Omit event handlers, through which a spinning executor keeps a destroyed publisher alive."""
    no_events = PublisherEventCallbacks(use_default_callbacks=False)
    message_class = require_interface_type(type_name, topic)
    return connection.node.create_publisher(
        message_class, topic, make_qos_profile(1), event_callbacks=no_events
    )


class _ActivityMonitor:
    """Polls the controller managers until a controller in `remedies` is no longer active."""

    def __init__(self, managers: ControllerManagers, remedies: Mapping[NodeName, str]) -> None:
        self._managers, self._remedies = managers, remedies
        self.error: str | None = None
        self.stopping = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        while not self.error and not self.stopping.wait(_POLL_PERIOD_S):
            try:
                self.error = self._find_inactive_controller()
            # Any exception that ends this thread must also end the run.
            except Exception as error:
                self.error = str(error) or repr(error)

    def _find_inactive_controller(self) -> str | None:
        states = self._managers.fetch_states(list(self._remedies))
        for node, remedy in self._remedies.items():
            if node not in states:
                return f"{node} has been unloaded. Load and activate it."
            if not states[node].accepts_commands:
                return f"{node} is now {states[node]}. {remedy}"
        return None


class ControllerOutput:
    """Its publishers exist only from `open` to `close`, so others can command the arm between runs.

    `open`, `close` and `find_fault(thorough=True)` can block. The other methods do not.
    """

    def __init__(self, connection: NodeHandle, robot: Robot, name: str) -> None:
        self._connection, self._name, self._arm = connection, name, robot.arms[name]
        self._joints = robot.get_command_joint_names(self._arm)
        self._robot = robot
        self._adapter = create_adapter(self._arm.controller)
        if self._adapter.tool_link_parameter:
            # A build of the message package must not delay a start beyond its caller's timeout.
            require_tf_messages()
        self._lock = threading.Lock()
        self._publishers: dict[str, Any] = {}
        self._clients: dict[tuple[str, str], GoalClient] = {}
        self._gripper: GripperSender | None = None
        self._monitor: _ActivityMonitor | None = None
        self._previous: Command | None = None
        self._valid_counts: list[int] = []
        self.stiffness_in_tool_axes = False

    def open(self) -> None:
        """Prepare the controller and the gripper for a run. Raise if they are not ready."""
        with self._lock:
            if self._publishers:
                return
            if fault := next(self._find_graph_faults(), None):
                raise ChronosError(fault.message)
            try:
                self._connect()
            except ChronosError as error:
                self._release()
                raise ChronosError(f"{self._name}: {error}") from error

    def close(self) -> None:
        """Deliver the last target and width, and destroy the publishers."""
        with self._lock:
            self._release()

    def serialize_command(self, command: Command, now_ns: int) -> bytes:
        previous = (self._previous or command).get_controller_values(self._arm.gripper)
        values = command.get_controller_values(self._arm.gripper)
        return self._adapter.serialize_target(self._joints, now_ns, previous, values)

    def send(self, target: bytes, command: Command, now_ns: int) -> None:
        controller = self._arm.controller
        self._publishers[controller.target_topic].publish(target)
        self._previous = command
        if command.stiffness is not None and controller.resolved_stiffness_topic:
            matrix = command.stiffness
            if self.stiffness_in_tool_axes:
                axes = to_rotation_matrix(command.target[3:])
                matrix = axes.T @ matrix @ axes
            message = self._adapter.serialize_stiffness(now_ns, matrix)
            self._publishers[controller.resolved_stiffness_topic].publish(message)
        if command.width is not None and self._gripper:
            self._gripper.send(command.width)

    def cancel_pending_gripper_commands(self) -> float | None:
        """Drop queued gripper goals, retries and repeats. Never blocks, and is idempotent.

        A goal that the gripper has already received continues, and its width is returned. A later
        `send` is delivered.
        """
        if (sender := self._gripper) is None:
            return None
        sender.cancel_pending()
        return sender.delivered_width

    def find_fault(self, *, thorough: bool = False) -> Termination | None:
        """Return what prevents a start if `thorough`, or else the fault that ends the run."""
        if thorough:
            with self._lock:
                faults = find_controller_faults(
                    self._connection, self._robot, self._name, self._owner
                )
                return next(faults, None)
        for source in (self._monitor, self._gripper):
            if source and source.error:
                return Termination(
                    TerminationReason.CONTROLLER_LOST, f"{self._name}: {source.error}"
                )
        # Counting is cheap, so the graph is read only when a count has changed.
        counts = self._count_endpoints()
        if counts == self._valid_counts:
            return None
        fault = next(self._find_graph_faults(), None)
        if fault is None:
            self._valid_counts = counts
        return fault

    @property
    def _owner(self) -> str:
        """The node that may publish commands. Between runs none may, not even another executor."""
        return str(self._connection.node.get_name()) if self._publishers else ""

    def _find_graph_faults(self) -> Iterator[Termination]:
        return find_graph_faults(self._connection, self._name, self._arm, self._owner)

    def _count_endpoints(self) -> list[int]:
        node, gripper = self._connection.node, self._arm.gripper
        counts = []
        for publisher in self._publishers.values():
            counts.append(publisher.get_subscription_count())
            counts.append(node.count_subscribers(publisher.topic_name))
            counts.append(node.count_publishers(publisher.topic_name))
        if gripper and gripper.action:
            counts.append(
                node.count_publishers(node.resolve_topic_name(f"{gripper.action}/_action/feedback"))
            )
        return counts

    def _connect(self) -> None:
        connection = self._connection
        discovery = ControllerDiscovery(connection, self._robot, self._arm)
        result = discovery.validate()
        for call in result.setup_calls:
            if not send_request(connection, call).success:
                raise ChronosError(f"{call.service} refuses {call.fields}. Check that node's log.")
        for topic, type_name in get_command_types(connection, self._arm).items():
            publisher = self._publishers[topic] = _create_removable_publisher(
                connection, topic, type_name
            )
            if not wait_until(publisher.get_subscription_count):
                raise ChronosError(f"nothing connects to {topic}. Restart its controller.")
        if result.gripper:
            self._gripper = self._create_sender(result.gripper)
        if result.managed:
            self._monitor = _ActivityMonitor(discovery.managers, result.managed)
        self.stiffness_in_tool_axes = result.stiffness_in_tool_axes
        self._warm_up_serializers(result.gripper)
        time.sleep(_SETTLE_S)

    def _warm_up_serializers(self, gripper: GripperAdapter | None) -> None:
        """Serialize one command of each type without sending it.

        The first message of a type generates its serializer, which takes several ticks.
        """
        target = np.zeros(len(self._joints) if self._arm.action == "joints" else 7)
        self._adapter.serialize_target(self._joints, 0, target, target)
        if self._arm.controller.resolved_stiffness_topic in self._publishers:
            self._adapter.serialize_stiffness(0, np.eye(3))
        if isinstance(gripper, TopicGripper):
            gripper.serialize_width(0.0)

    def _create_sender(self, adapter: GripperAdapter) -> GripperSender:
        connection, gripper = self._connection, adapter.config
        if isinstance(adapter, TopicGripper):
            topic = str(gripper.topic)
            reliable = all(
                subscriber.qos_profile.reliability == ReliabilityPolicy.RELIABLE
                for subscriber in graph.get_command_subscribers(connection, topic)
            )
            return TopicSender(adapter, self._publishers[topic], repeat=not reliable)
        assert isinstance(adapter, ActionGripper)
        types, clients = get_action_types(connection, str(gripper.action)), {}
        for action in adapter.actions:
            if action not in types:
                raise ChronosError(f"nothing serves {action}. Start the gripper.")
            key = action, types[action]
            if key not in self._clients:
                self._clients[key] = GoalClient(connection, *key)
            clients[action] = self._clients[key]
            clients[action].wait_for_server()
        return ActionSender(adapter, clients)

    def _release(self) -> None:
        if self._monitor:
            self._monitor.stopping.set()
        if self._gripper:
            self._gripper.close()
        publishers = list(self._publishers.values())
        if self._previous is not None:
            # rclpy holds the GIL while it waits, so poll with a zero timeout.
            wait_until(
                lambda: all(p.wait_for_all_acked(Duration()) for p in publishers), _ACK_TIMEOUT_S
            )
            time.sleep(_SETTLE_S)
        self._publishers, self._valid_counts = {}, []
        self._monitor = self._gripper = self._previous = None
        for publisher in publishers:
            self._connection.node.destroy_publisher(publisher)
