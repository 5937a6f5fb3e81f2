"""The observer node: run log, diagnostics and the plan for RViz. No other node depends on it."""

import time
from typing import Any

from chronos_policy_ros import serialization
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.messages import ActionChunk, ExecutorState, Figures, ModelInput, unpack
from chronos_policy_ros.monitor.run_log.recorder import RunLogRecorder
from chronos_policy_ros.monitor.telemetry import TELEMETRY_TYPES, Telemetry
from chronos_policy_ros.ros.bringup.processes import NodeOptions
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.core.qos import make_qos_profile
from chronos_policy_ros.ros.core.subscriptions import PollingSubscription, TypedSubscription
from chronos_policy_ros.serialization import TRAJECTORY

_PERIOD_S = 0.1
_PERIODS_PER_DIAGNOSTICS = 10
_OK, _WARN, _ERROR = range(3)


class PlanPublisher:
    def __init__(self, connection: NodeHandle, robot: Robot) -> None:
        self._robot = robot
        self._publishers = []
        for name, arm in robot.arms.items():
            message_type = TRAJECTORY if arm.action == "joints" else "nav_msgs/msg/Path"
            self._publishers.append(
                connection.create_publisher(f"chronos/plan/{name}", message_type)
            )

    def publish_plan(self, chunk: ActionChunk) -> None:
        robot = self._robot
        if len(chunk.actions) != chunk.horizon * robot.action_space.width:
            return
        parts = robot.action_space.split(chunk.rows)
        for publisher, arm, (actions, rows) in zip(
            self._publishers, robot.arms.values(), parts, strict=True
        ):
            if not publisher.get_subscription_count():
                continue
            if actions.joints:
                offsets_ns = (chunk.times_ns - chunk.first_action_ns).tolist()
                message = serialization.make_trajectory_message(
                    robot.get_joint_names(arm), offsets_ns, rows[:, : actions.joints]
                )
            else:
                frame_id = arm.controller.frame or ""
                message = serialization.make_path_message(
                    chunk.request_ns, frame_id, chunk.times_ns.tolist(), rows[:, :7]
                )
            publisher.publish(serialization.serialize(message))


def _make_diagnostics(name: str, telemetry: Telemetry) -> Any:
    status, server = telemetry.executor, telemetry.server
    if status is None or telemetry.has_timed_out or status.state == ExecutorState.HOLD:
        level = _ERROR
    elif server is None or server.problems or server.timing_problem or server.failure:
        level = _WARN
    else:
        level = _OK
    return serialization.make_diagnostics_message(
        time.time_ns(), name, level, telemetry.format_headline(), telemetry.format_rows()
    )


class ObserverNode:
    def __init__(self, connection: NodeHandle, options: NodeOptions) -> None:
        self._connection = connection
        robot = connection.load_robot(options.config)
        self._telemetry = Telemetry()
        self._recorder = RunLogRecorder(
            options.config, connection.log, options.out, connection.namespace
        )
        self._subscriptions: list[TypedSubscription[Any]] = [
            TypedSubscription(connection, message_type)
            for message_type in (*TELEMETRY_TYPES, ModelInput)
        ]
        # Best effort, so that no driver waits or resends for it.
        self._wrenches = {
            name: PollingSubscription(
                connection,
                stream.topic,
                serialization.WRENCH,
                make_qos_profile(2000, reliable=False),
            )
            for name, stream in robot.streams.items()
            if stream.message_type == serialization.WRENCH and robot.flight_recorder_gb
        }
        self._plan_publisher = PlanPublisher(connection, robot)
        self._diagnostics = connection.create_publisher(
            "/diagnostics", "diagnostic_msgs/msg/DiagnosticArray"
        )
        connection.create_typed_publisher(Figures)

    def run(self) -> None:
        connection = self._connection
        name = connection.resolve_name("chronos").lstrip("/")
        period_count = 0
        while not connection.stopping.wait(_PERIOD_S):
            self._drain_subscriptions()
            if metrics := self._telemetry.compute_metrics():
                connection.publish(metrics)
            period_count += 1
            if period_count % _PERIODS_PER_DIAGNOSTICS == 0:
                self._diagnostics.publish(
                    serialization.serialize(_make_diagnostics(name, self._telemetry))
                )
        self._drain_subscriptions()
        self._recorder.close()

    def _drain_subscriptions(self) -> None:
        received = [
            (arrival_ns, subscription.message_class, data)
            for subscription in self._subscriptions
            for data, arrival_ns in subscription.take()
        ]
        for arrival_ns, message_type, data in sorted(received, key=lambda item: item[0]):
            self._recorder.add(message_type, arrival_ns, data)
            if message_type is not ModelInput:
                message = unpack(message_type, data)
                self._telemetry.add(message)
                if message_type is ActionChunk:
                    self._plan_publisher.publish_plan(message)
        for name, subscription in self._wrenches.items():
            for data, arrival_ns in subscription.take():
                self._recorder.add_wrench(name, arrival_ns, data)
        self._recorder.update(self._telemetry.executor, time.time_ns())


def main(connection: NodeHandle, options: NodeOptions) -> None:
    ObserverNode(connection, options).run()
