"""The executor's core with its inputs and status, for the control loop and the service threads."""

import random
import threading
import time
from collections import defaultdict

from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.execution.executor import Executor
from chronos_policy_ros.messages import (
    ActionChunk,
    ChunkReport,
    ExecutorState,
    ExecutorStatus,
    ServerStatus,
    StreamHealth,
)
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.core.subscriptions import (
    DriverSubscription,
    StreamSubscription,
    TypedSubscription,
)
from chronos_policy_ros.ros.executor.teleop_input import TeleopInput
from chronos_policy_ros.sensors.reader import StreamReader
from chronos_policy_ros.timing.clock import SteadyClock
from chronos_policy_ros.timing.units import MS


class SharedExecutor:
    """Hold `lock` to call any of its methods, or to change `core`."""

    def __init__(self, connection: NodeHandle, robot: Robot) -> None:
        self._connection = connection
        # A restarted executor must not accept chunks that were computed for its predecessor.
        self.core = Executor(robot, first_run=random.randrange(2**30))
        self.lock = threading.Lock()
        self.clock = SteadyClock(time.time_ns(), time.monotonic_ns())
        self.teleop_input = TeleopInput(connection, robot)
        self.chunks = TypedSubscription(connection, ActionChunk)
        self.server_statuses = TypedSubscription(connection, ServerStatus)
        self._health_reports = TypedSubscription(connection, StreamHealth)
        self._streams = [
            (
                StreamReader(name, robot.streams[name]),
                StreamSubscription(connection, robot.streams[name]),
            )
            for name in robot.direct_stream_names
        ]
        self._enable = None
        if robot.enable:
            self._enable = DriverSubscription(
                connection, robot.enable.topic, robot.enable.message_type
            )
        connection.create_typed_publisher(ChunkReport)
        connection.create_typed_publisher(ExecutorStatus)
        self.max_late_ns = 0
        """The longest delay of a tick since the last status."""
        self.published_state = self.core.state
        self._published_source = self.core.command_source
        self._echo_ns = self._echo_received_ns = 0
        self._report: ChunkReport | None = None
        """That of the chunk in progress."""
        self._step_index = 0
        self._step_durations_ns: dict[int, int] = defaultdict(int)

    def get_time_ns(self) -> int:
        """Return the wall time. A step of the host's clock terminates the run."""
        before_ns = time.monotonic_ns()
        wall_ns = time.time_ns()
        after_ns = time.monotonic_ns()
        if step_ns := self.clock.detect_step_ns(before_ns, wall_ns, after_ns):
            self.core.handle_clock_step(step_ns)
        return after_ns + self.clock.offset_ns

    def read_sensors(self) -> None:
        for reader, subscription in self._streams:
            for data, arrival_ns, topic in subscription.take():
                sample = reader.read_serialized(data, arrival_ns, topic)
                self.core.on_sample(reader.health, sample)
        if self._enable:
            for data, arrival_ns in self._enable.take():
                self.core.on_enable_message(data, arrival_ns)
        self.teleop_input.read(self.core)
        for health, _ in self._health_reports.take_messages():
            self.core.on_stream_health(health)

    @property
    def has_chunk_in_progress(self) -> bool:
        return self._report is not None

    @property
    def next_step_ns(self) -> int:
        """How long the next `process_chunk_step` took for the previous chunk."""
        return self._step_durations_ns[self._step_index]

    def process_chunk_step(self) -> ChunkReport | None:
        """Do one step of the chunk in progress or the next. After its last, return its report."""
        start_ns, now_ns = time.monotonic_ns(), self.get_time_ns()
        if self._report is None:
            message = next(self.chunks.take_messages(), None)
            if message is None:
                return None
            self._report = self.core.accept_chunk(*message, self.get_time_ns())
        elif self.core.is_joining:
            self._report = self._report._replace(usable_ns=now_ns)
            self.core.continue_join(now_ns)
        report = None
        if not self.core.is_joining:
            report, self._report = self._report, None
            self._connection.publish(report)
        self._step_durations_ns[self._step_index] = time.monotonic_ns() - start_ns
        self._step_index = 0 if report else self._step_index + 1
        return report

    def process_chunk(self) -> ChunkReport | None:
        """Do all steps of one chunk, if there is one, and return its report."""
        report = self.process_chunk_step()
        while self.has_chunk_in_progress:
            report = self.process_chunk_step()
        return report

    def read_server_statuses(self) -> None:
        for status, received_ns in self.server_statuses.take_messages():
            self.core.on_server_status(status, self.get_time_ns())
            self._echo_ns, self._echo_received_ns = status.sent_ns, received_ns

    def publish_status(self) -> None:
        core = self.core
        status = core.get_status(self.get_time_ns())._replace(
            clock_steps=self.clock.step_count,
            echo_ns=self._echo_ns,
            echo_received_ns=self._echo_received_ns,
            late_ms=self.max_late_ns / MS,
        )
        self._connection.publish(status)
        if (core.state, core.command_source) != (self.published_state, self._published_source):
            self._log_transition(status)
        self.max_late_ns = 0
        self.published_state, self._published_source = core.state, core.command_source

    def _log_transition(self, status: ExecutorStatus) -> None:
        log = self._connection.log
        if status.state == ExecutorState.HOLD:
            log.error(f"Holding ({status.reason}). {status.message}")
        elif status.state == self.published_state == ExecutorState.RUNNING:
            log.info(f"The {status.driver} is driving.")
        elif status.state == ExecutorState.RUNNING:
            log.info(f"Run {status.run} has started ({status.driver}).")
        elif not status.is_moving:
            log.info(f"The run has ended ({status.reason}). {status.message}")
