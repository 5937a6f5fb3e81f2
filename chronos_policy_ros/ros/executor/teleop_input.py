"""The executor node's subscriptions to the operator's devices and takeover pedal."""

import queue
import time
from itertools import count

import psutil

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.data.decoding.command_reader import CommandReader, create_teleop_readers
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.execution.command_sources.teleop_device import make_bad_command
from chronos_policy_ros.execution.executor import Executor
from chronos_policy_ros.execution.safety.switches import TakeoverInput
from chronos_policy_ros.execution.termination import Termination, TerminationReason
from chronos_policy_ros.messages import OPERATOR, TOPICS, ExecutorStatus
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.core.subscriptions import DriverSubscription
from chronos_policy_ros.ros.core.typesupport import warm_up_serializer
from chronos_policy_ros.ros.introspection import liveliness

# A device that has published this recently is alive, even if its process was misidentified.
_RECENT_S = 0.25


class _DeviceTopic:
    """One of the operator's topics."""

    def __init__(self, connection: NodeHandle, reader: CommandReader) -> None:
        self._connection, self._reader = connection, reader
        self.topic = reader.source.topic
        self.subscription = DriverSubscription(connection, self.topic, reader.source.type)
        warm_up_serializer(reader.source.type)
        self._sequence_numbers = count(1)
        self._message_s = 0.0
        self._processes: dict[bytes, psutil.Process | None] = {}

    def decode(self, data: bytes) -> Floats | None:
        """Raise ChronosError if the message is invalid."""
        self._message_s = time.monotonic()
        # With arrival times, the reader would drop all messages after the clock steps back.
        samples = self._reader.decode_serialized(data, next(self._sequence_numbers))
        return samples[0].value if samples else None

    def is_gone(self) -> bool:
        """Return whether the topic has no live publisher. Silence alone does not count."""
        if self.subscription.count_publishers() != len(self._processes) or self._are_all_dead():
            node = self._connection.node
            status_topic = self._connection.resolve_name(TOPICS[ExecutorStatus])
            ids = [
                bytes(endpoint.endpoint_gid)
                for endpoint in node.get_publishers_info_by_topic(self.topic)
            ]
            self._processes = {
                gid: self._processes.get(gid)
                or liveliness.find_local_process(node, status_topic, gid)
                for gid in ids
            }
        return self._are_all_dead() and time.monotonic() - self._message_s > _RECENT_S

    def _are_all_dead(self) -> bool:
        return all(
            process and not liveliness.is_process_alive(process)
            for process in self._processes.values()
        )


class TeleopInput:
    def __init__(self, connection: NodeHandle, robot: Robot) -> None:
        self._devices = {
            key: _DeviceTopic(connection, reader)
            for key, reader in create_teleop_readers(robot).items()
        }
        self._pedal: tuple[DriverSubscription, TakeoverInput] | None = None
        if takeover := robot.takeover:
            subscription = DriverSubscription(connection, takeover.topic, takeover.message_type)
            warm_up_serializer(takeover.message_type)
            self._pedal = subscription, TakeoverInput(takeover)
        self.takeover_requests: queue.SimpleQueue[bool] = queue.SimpleQueue()
        """From the pedal: true to take over, and false to hand back."""
        self.pedal_error = ""
        self.device_loss: Termination | None = None
        """The result of the latest `check_devices`."""

    def read(self, core: Executor) -> None:
        """Pass all pending messages to `core`."""
        for (name, key), device in self._devices.items():
            arm = core.arms[name]
            for data, arrival_ns in device.subscription.take():
                try:
                    value = device.decode(data)
                except ChronosError as error:
                    core.on_teleop_fault(make_bad_command(name, str(error)))
                    continue
                if value is None:
                    continue
                if key == "commands":
                    core.on_teleop_fault(arm.on_device_state(value, arrival_ns))
                else:
                    core.on_teleop_fault(arm.on_device_width(float(value[0])))
        self._read_pedal(core)

    def check_devices(self) -> None:
        """Update `device_loss`. It queries the graph and the OS, so it can block."""
        texts = [
            f"{name}: nothing publishes {device.topic}. Start the operator's device."
            for (name, _), device in self._devices.items()
            if device.is_gone()
        ]
        self.device_loss = Termination(TerminationReason.OPERATOR_LOST, texts[0]) if texts else None

    def _read_pedal(self, core: Executor) -> None:
        if self._pedal is None:
            return
        subscription, pedal = self._pedal
        for data, _ in subscription.take():
            try:
                request = pedal.on_message(
                    data, is_running=core.is_moving, is_teleoperating=core.is_commanded_by(OPERATOR)
                )
            except ChronosError as error:
                self.pedal_error = f"takeover: {error}"
                core.on_teleop_fault(Termination(TerminationReason.BAD_COMMAND, self.pedal_error))
                continue
            self.pedal_error = ""
            if request is not None:
                self.takeover_requests.put(request)
