"""A node's handle: its lifetime, its names and its publishers."""

import signal
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import rclpy
from rclpy.impl.implementation_singleton import rclpy_implementation
from rclpy.signals import SignalHandlerOptions

from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.messages import TOPICS, get_type_name, pack
from chronos_policy_ros.ros.core import shared_memory
from chronos_policy_ros.ros.core.namespaces import get_shared_ros_args, prefix_namespace
from chronos_policy_ros.ros.core.node_logger import NodeLogger
from chronos_policy_ros.ros.core.qos import DEFAULT_QOS_DEPTH, make_qos_profile
from chronos_policy_ros.ros.core.robot_names import load_namespaced_robot
from chronos_policy_ros.ros.core.services import ServiceHandle
from chronos_policy_ros.ros.core.typesupport import (
    load_interface_type,
    require_ros,
    warm_up_serializer,
)

IMAGE_SAMPLES_TOPIC = "chronos/frames"
"""The topic of camera samples. Unlike other samples, they always wake the server."""
SIM_TIME = "use_sim_time"
NO_SIM_TIME = (
    "`use_sim_time` is set, but inference and the watchdogs run on the wall clock. Unset it, and "
    "give streams that carry simulation time `stamp: arrival`."
)
# The catchable signals that terminate a process by default, except those that report a crash.
_TERMINATION_SIGNALS = (
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGABRT),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF),
    *(signal.SIGXCPU, signal.SIGIO, signal.SIGPWR),
    *range(signal.SIGRTMIN, signal.SIGRTMAX + 1),
)


class HasSubscription(Protocol):
    subscription: Any


class NodeHandle(ServiceHandle):
    """A node with its own context. Relative names resolve in the node's namespace."""

    def __init__(self, name: str, ros_args: Sequence[str] = ()) -> None:
        require_ros()
        shared_memory.remove_dead_segments()
        self._context = rclpy.Context()
        try:
            rclpy.init(
                args=[*ros_args, *get_shared_ros_args()],
                context=self._context,
                signal_handler_options=SignalHandlerOptions.NO,
            )
        except RuntimeError as error:
            cause = str(error).split(", at ")[0].strip()
            raise ChronosError(f"ROS cannot start: {cause}. Check --ros-args.") from error
        node = rclpy.create_node(
            name,
            context=self._context,
            # A leading underscore hides a node, and hidden nodes do not log.
            enable_rosout=not name.startswith("_"),
            start_parameter_services=False,
            automatically_declare_parameters_from_overrides=True,
        )
        super().__init__(node)
        shared_memory.mark_own_segments()
        self.namespace: str = self.node.get_namespace()
        self.log = NodeLogger(self.node.get_logger())
        self._publishers: dict[type[Any], Any] = {}
        self._wait_set = rclpy_implementation.WaitSet(64, 0, 0, 0, 0, 0, self._context.handle)
        if self.node.get_parameter(SIM_TIME).value:
            self.close()
            raise ChronosError(f"{name}: {NO_SIM_TIME}")

    def resolve_name(self, name: str) -> str:
        """Return a name of the stack, such as /executor/status, in this node's namespace."""
        return prefix_namespace(self.namespace, name)

    def load_robot(self, robot_file: Path) -> Robot:
        """Load `robot_file` with its topics resolved in this node's namespace."""
        return load_namespaced_robot(self.namespace, robot_file)

    def __enter__(self) -> "NodeHandle":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def stop_on_signals(self) -> None:
        # Setting an event takes a lock that the interrupted code may hold, so a thread does it.
        for signal_number in _TERMINATION_SIGNALS:
            # Under `nohup`, SIGHUP stays ignored.
            if signal_number == signal.SIGHUP and signal.getsignal(signal_number) == signal.SIG_IGN:
                continue
            signal.signal(
                signal_number, lambda *_: threading.Thread(target=self.stopping.set).start()
            )

    def close(self) -> None:
        self.stopping.set()
        self._stop_spinning()
        self.log.close()
        self.node.destroy_node()
        # `destroy_node` leaves actions open, and with them the shared memory segment.
        for action in list(self.node.waitables):
            action.destroy()
        self._context.try_shutdown()
        shared_memory.remove_dead_segments()

    def create_publisher(self, topic: str, type_name: str, depth: int = 10) -> Any:
        """Create a reliable publisher, which matches every subscriber, for serialized messages."""
        return self.node.create_publisher(
            load_interface_type(type_name), topic, make_qos_profile(depth)
        )

    def create_typed_publisher(self, message_class: type[Any], topic: str | None = None) -> None:
        warm_up_serializer(get_type_name(message_class))
        self._publishers[message_class] = self.create_publisher(
            topic or self.resolve_name(TOPICS[message_class]),
            get_type_name(message_class),
            DEFAULT_QOS_DEPTH,
        )

    def publish(self, message: tuple[Any, ...]) -> None:
        self._publishers[type(message)].publish(pack(message))

    def wait(self, subscriptions: Sequence[HasSubscription], timeout_ns: int) -> None:
        """Block until one of `subscriptions` has a message, or for `timeout_ns`."""
        self._wait_set.clear_entities()
        for subscription in subscriptions:
            self._wait_set.add_subscription(subscription.subscription.handle)
        self._wait_set.wait(max(timeout_ns, 0))
