"""Runs the executor's start checks on a robot, without needing any other node of this stack."""

import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from chronos_policy_ros.data.decoding.command_reader import create_teleop_readers
from chronos_policy_ros.data.validation.topic_statistics import TopicStatistics, summarize_topic
from chronos_policy_ros.execution.executor import Executor
from chronos_policy_ros.ros.bringup.process_manager import ProcessManager
from chronos_policy_ros.ros.bringup.processes import NodeOptions, list_camera_processes
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.core.subscriptions import DriverSubscription, StreamSubscription
from chronos_policy_ros.ros.executor.controller_output import find_controller_faults
from chronos_policy_ros.ros.introspection import graph
from chronos_policy_ros.runtime.factory import open_policy
from chronos_policy_ros.runtime.server import Server
from chronos_policy_ros.sensors.reader import StreamReader
from chronos_policy_ros.timing.units import MS


class CheckResult(NamedTuple):
    subject: str
    topic: str
    rate_hz: float | None = None
    max_gap_ms: float | None = None
    stamp_age_ms: float | None = None
    frame: str = ""
    qos: str = ""
    problem: str = ""


class Doctor:
    """Checks a live robot. Only the cameras that the robot file opens itself are published."""

    def __init__(self, connection: NodeHandle, robot_file: Path, model: Path | None) -> None:
        self._connection = connection
        self._options = NodeOptions(config=robot_file)
        self._robot = robot = connection.load_robot(robot_file)
        self._executor = Executor(robot)
        self._server = Server(robot, open_policy(model, robot)) if model else None
        self._readers = [StreamReader(name, stream) for name, stream in robot.streams.items()]
        self._subscriptions = [
            StreamSubscription(connection, stream) for stream in robot.streams.values()
        ]
        self._enable = None
        if robot.enable:
            self._enable = DriverSubscription(
                connection, robot.enable.topic, robot.enable.message_type
            )
        self._enable_received = False
        self._latencies_ms: list[float] = []

    def run_checks(self, seconds: float) -> list[CheckResult]:
        """Observe the robot for `seconds`, and return one row per stream, arm, device and model."""
        with ProcessManager() as stack:
            self._receive(graph.DISCOVERY_S, until_received=True)
            for camera in list_camera_processes(self._robot, self._options):
                topic = self._robot.streams[camera.options.streams].topic
                if not self._connection.node.get_publishers_info_by_topic(topic):
                    stack.start(camera)
            self._receive(2 * graph.DISCOVERY_S, until_received=True)
            self._receive(0.5)
            all_stats = self._receive(seconds)
            stack.check()
            return list(self._diagnose(all_stats))

    def _receive(self, seconds: float, *, until_received: bool = False) -> list[TopicStatistics]:
        streams = self._robot.streams.values()
        all_stats = [TopicStatistics(stream.topic, stream.message_type) for stream in streams]
        executor, server = self._executor, self._server
        end_s = time.monotonic() + seconds
        parts = [
            part for subscription in self._subscriptions for part in subscription.subscriptions
        ]
        while time.monotonic() < end_s:
            enable_known = self._enable is None or self._enable_received
            if until_received and enable_known and all(stats.arrivals_ns for stats in all_stats):
                break
            self._connection.wait(parts, 10 * MS)
            if server and (response := server.process_request(time.time_ns())):
                now_ns = time.time_ns()
                chunk = server.stamp_response(response.chunk, now_ns)
                server.on_chunk_report(executor.on_chunk(chunk, now_ns, now_ns))
                self._latencies_ms.append((now_ns - response.chunk.request_ns) / MS)
            for reader, subscription, stats in zip(
                self._readers, self._subscriptions, all_stats, strict=True
            ):
                for data, arrival_ns, topic in subscription.take():
                    sample = reader.read_serialized(data, arrival_ns, topic)
                    # Most /tf messages concern other frames, and yield no sample and no error.
                    if topic == stats.topic and (sample or reader.health.problem):
                        stats.arrivals_ns.append(arrival_ns)
                        if reader.stamp_age_ns is not None:
                            stats.ages_ns.append(reader.stamp_age_ns)
                    if reader.name in self._robot.direct_stream_names:
                        executor.on_sample(reader.health, sample)
                    executor.on_stream_health(reader.health)
                    if sample and server:
                        server.add_sample(reader.name, sample.capture_ns, sample.value, arrival_ns)
            if self._enable:
                for data, arrival_ns in self._enable.take():
                    executor.on_enable_message(data, arrival_ns)
                    self._enable_received = True
        return all_stats

    def _diagnose(self, all_stats: list[TopicStatistics]) -> Iterator[CheckResult]:
        connection = self._connection
        now_ns = time.time_ns()
        frames = {
            reader.name: reader.health.frame for reader in self._readers if reader.health.count
        }
        if self._server:
            self._executor.on_server_status(self._server.get_status(now_ns, frames), now_ns)
        start_errors = self._executor.get_start_errors(now_ns)
        for reader, subscription, stats in zip(
            self._readers, self._subscriptions, all_stats, strict=True
        ):
            name, stream = reader.name, reader.stream
            error_message = start_errors.get(name, "")
            if not stats.arrivals_ns:
                cause = graph.diagnose_silent_topic(
                    connection, stream.topic, stream.message_type, subscription.subscriptions[-1]
                )
                error_message = f"{name}: {cause}"
            publishers = connection.node.get_publishers_info_by_topic(stream.topic)
            timing, frame = summarize_topic([stats])[2:], frames.get(name, "")
            yield CheckResult(
                name, stream.topic, *timing, frame, _format_qos(publishers), error_message
            )
        for name, arm in self._robot.arms.items():
            controller = arm.controller
            faults = find_controller_faults(connection, self._robot, name)
            fault = next(faults, None)
            yield CheckResult(
                name,
                controller.target_topic,
                round(1 / controller.period_s),
                frame=controller.frame or "",
                qos=_format_qos(graph.get_command_subscribers(connection, controller.target_topic)),
                problem=fault.message if fault else start_errors.get(name, ""),
            )
        if enable := self._robot.enable:
            error_message = start_errors.get("enable", "")
            if not self._enable_received:
                cause = graph.diagnose_silent_topic(
                    connection, enable.topic, enable.message_type, self._enable
                )
                error_message = f"enable: {cause}"
            publishers = connection.node.get_publishers_info_by_topic(enable.topic)
            yield CheckResult(
                "enable", enable.topic, qos=_format_qos(publishers), problem=error_message
            )
        for (name, key), device in create_teleop_readers(self._robot).items():
            source = device.source
            yield self._diagnose_device(f"{name}.operator.{key}", source.topic, source.type)
        if takeover := self._robot.takeover:
            yield self._diagnose_device("takeover", takeover.topic, takeover.message_type)
        if self._server:
            latency = f"{median(self._latencies_ms):.1f} ms a request" if self._latencies_ms else ""
            yield CheckResult("model", latency, problem=start_errors.get("model", ""))

    def _diagnose_device(self, subject: str, topic: str, message_type: str) -> CheckResult:
        """Check only that `topic` has a publisher: an idle input device may send nothing."""
        publishers = self._connection.node.get_publishers_info_by_topic(topic)
        error_message = ""
        if all(publisher.topic_type != message_type for publisher in publishers):
            error_message = (
                f"{subject}: {graph.diagnose_silent_topic(self._connection, topic, message_type)}"
            )
        return CheckResult(subject, topic, qos=_format_qos(publishers), problem=error_message)


def _format_qos(endpoints: list[Any]) -> str:
    return ", ".join(
        sorted({graph.format_reliability(endpoint.qos_profile) for endpoint in endpoints})
    )
