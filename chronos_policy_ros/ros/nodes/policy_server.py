"""The policy server node. It follows the executor's clock and ignores its own host's wall clock."""

import gc
import queue
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from chronos_policy_ros import serialization
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.geometry.poses import load_rotation_class
from chronos_policy_ros.messages import (
    ActionChunk,
    ChunkReport,
    ExecutorState,
    ExecutorStatus,
    ModelInput,
    Samples,
    ServerStatus,
    StreamHealth,
    decode_samples,
)
from chronos_policy_ros.polling import wait_until
from chronos_policy_ros.ros.bringup.processes import NodeOptions
from chronos_policy_ros.ros.client.service_client import SERVICES
from chronos_policy_ros.ros.core.node_handle import IMAGE_SAMPLES_TOPIC, NodeHandle
from chronos_policy_ros.ros.core.subscriptions import PollingSubscription, TypedSubscription
from chronos_policy_ros.runtime.factory import open_policy
from chronos_policy_ros.runtime.server import Server
from chronos_policy_ros.runtime.serving.swap import (
    SETTLE_TIMEOUT_S,
    WARM_UP_TIMEOUT_S,
    get_warm_up_error,
    open_requested_policy,
)
from chronos_policy_ros.timing.clock import ClockOffsetEstimator
from chronos_policy_ros.timing.conditions import validate_timing
from chronos_policy_ros.timing.units import MS

_STATUS_PERIOD_NS = 50 * MS
_SCENE_IMAGE_PERIOD_NS = 1000 * MS
_IMAGE = "sensor_msgs/msg/Image"
_SWAPPING_ERROR = "model: another one is being loaded. Wait for that."
_CLOCK_TIMEOUT_S = 5
SCENE_TOPIC = "/policy_server/scene"
JobResult = TypeVar("JobResult")


class ServerNode:
    def __init__(self, connection: NodeHandle, robot: Robot, options: NodeOptions) -> None:
        self._connection = connection
        self._robot = robot
        assert options.model
        names = filter(None, map(str.strip, options.allow_policy.split(",")))
        self._allowed_policies = [options.model, *map(Path, names)]
        self._server = Server(
            robot, open_policy(options.model, robot), options.timing, options.seed
        )
        self._frames = TypedSubscription(connection, Samples, IMAGE_SAMPLES_TOPIC)
        self._samples = TypedSubscription(connection, Samples)
        self._reports = TypedSubscription(connection, ChunkReport)
        self._executor_statuses = TypedSubscription(connection, ExecutorStatus)
        self._health = TypedSubscription(connection, StreamHealth)
        for message_class in (ActionChunk, ModelInput, ServerStatus):
            connection.create_typed_publisher(message_class)
        self._scene_publisher = connection.create_publisher(
            connection.resolve_name(SCENE_TOPIC), _IMAGE, 1
        )
        self._scene_image_due_ns = 0
        self._clock = ClockOffsetEstimator()
        self._clock_steps = 0
        self._status = ExecutorStatus(0, 0, 0, ExecutorState.SHADOW)
        self._swapping = False
        self._pings: deque[int] = deque(maxlen=100)
        self._frame_ids: dict[str, str] = {}
        self._outgoing: deque[ActionChunk] = deque()
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        connection.create_service("~/clear_history", self._clear_history)
        connection.create_service("~/swap", self._swap, SERVICES["swap"].type_name)

    def run(self) -> None:
        connection = self._connection
        status_ns = 0
        while not connection.stopping.is_set():
            self._read_executor_statuses()
            while not self._jobs.empty():
                job, future = self._jobs.get()
                future.set_result(job())
            times_ns: list[int | None] = []
            wake_on: list[PollingSubscription] = [self._executor_statuses]
            if self._clock.offset_ns is not None:
                wake_on += [self._frames, self._reports]
                self._serve_requests()
                times_ns = [self._server.due_ns, *(chunk.answered_ns for chunk in self._outgoing)]
                # Other samples wake the loop only while a request is possible.
                if self._get_time_ns() >= self._server.earliest_request_ns:
                    wake_on.append(self._samples)
                else:
                    times_ns.append(self._server.earliest_request_ns)
            if time.monotonic_ns() >= status_ns:
                status_ns = time.monotonic_ns() + _STATUS_PERIOD_NS
                self._send_status()
            waits_ns = [
                time_ns - self._get_time_ns() for time_ns in times_ns if time_ns is not None
            ]
            connection.wait(wake_on, min([status_ns - time.monotonic_ns(), *waits_ns]))

    def _get_time_ns(self) -> int:
        return time.monotonic_ns() + (self._clock.offset_ns or 0)

    def _read_executor_statuses(self) -> None:
        for status, arrival_ns in self._executor_statuses.take_messages():
            returned_ns = time.monotonic_ns() - max(time.time_ns() - arrival_ns, 0)
            if status.clock_steps != self._clock_steps:
                self._clock_steps = status.clock_steps
                self._clock = ClockOffsetEstimator()
                self._pings.clear()
                self._outgoing.clear()
                self._server.clear_history(status.time_ns)
            if status.echo_ns in self._pings:
                self._clock.add(
                    status.echo_ns, status.echo_received_ns, status.time_ns, returned_ns
                )
            self._server.on_executor_status(status)
            self._status = status

    def _serve_requests(self) -> None:
        connection, server = self._connection, self._server
        for report, _ in self._reports.take_messages():
            server.on_chunk_report(report)
        for subscription in (self._samples, self._frames):
            for samples, arrival_ns in subscription.take_messages():
                self._add_samples(
                    samples, self._get_time_ns() - max(time.time_ns() - arrival_ns, 0)
                )
        failure = server.failure
        response = server.process_request(self._get_time_ns())
        if server.failure and not failure:
            connection.log.error(server.failure)
            self._send_status()
        if response:
            self._outgoing.append(server.stamp_response(response.chunk, self._get_time_ns()))
        while self._outgoing and self._outgoing[0].answered_ns <= self._get_time_ns():
            connection.publish(self._outgoing.popleft())
        if response and self._status.in_policy_run:
            connection.publish(server.make_model_input(response))
        # Encoding must not extend the injected delay of a queued chunk.
        if not self._outgoing and server.prefetch_frames(self._get_time_ns()):
            server.finish_prefetch(self._get_time_ns())

    def _add_samples(self, samples: Samples, arrival_ns: int) -> None:
        name = samples.stream
        try:
            values = decode_samples(samples, self._robot.streams[name])
        except (KeyError, ValueError) as error:
            raise ChronosError(
                f"The sensor nodes' '{name}' does not match this robot file. Use one file on both "
                "hosts."
            ) from error
        for capture_ns, value in zip(samples.capture_ns.tolist(), values, strict=True):
            self._server.add_sample(name, capture_ns, value, arrival_ns)

    def _send_status(self) -> None:
        for health, _ in self._health.take_messages():
            if health.count:
                self._frame_ids[health.stream] = health.frame
        status = self._server.get_status(self._get_time_ns(), self._frame_ids)
        if self._swapping:
            status = status._replace(problems=[_SWAPPING_ERROR])
        self._pings.append(time.monotonic_ns())
        self._connection.publish(status._replace(sent_ns=self._pings[-1]))
        if status.problems:
            self._publish_scene_image()

    def _publish_scene_image(self) -> None:
        """Publish a refused camera's image, for users without access to this host's files."""
        image = self._server.scene_checker.comparison_image
        if image is not None and time.monotonic_ns() >= self._scene_image_due_ns:
            self._scene_image_due_ns = time.monotonic_ns() + _SCENE_IMAGE_PERIOD_NS
            self._scene_publisher.publish(
                serialization.serialize(
                    serialization.make_image_message(self._get_time_ns(), "", image)
                )
            )

    def _run_on_loop(self, job: Callable[[], JobResult]) -> JobResult:
        """Run `job` on the loop's thread, which alone may use the server, and return its result."""
        future: Future[JobResult] = Future()
        self._jobs.put((job, future))
        while not wait([future], 0.1).done:
            if self._connection.stopping.is_set():
                raise ChronosError("The policy server is shutting down. Check its log.")
        return future.result()

    def _wait_for_executor(self) -> None:
        if not wait_until(lambda: self._clock.offset_ns is not None, _CLOCK_TIMEOUT_S):
            raise ChronosError("The policy server has not reached the executor yet. Start that.")

    def _clear_history(self) -> str:
        self._wait_for_executor()
        self._run_on_loop(lambda: self._server.clear_history(self._get_time_ns()))
        return "Cleared."

    def _swap(self, model: str, timing: str, seed: int) -> str:
        """Replace the policy. The response names no model, which keeps trials blind."""
        try:
            if error := self._try_policy(Path(model), timing, seed):
                raise ChronosError(f"{error} The old policy stays.")
        finally:
            self._set_swapping(swapping=False)
        # The old server is a reference cycle, and may hold GPU memory.
        gc.unfreeze()
        gc.collect()
        gc.freeze()
        self._connection.log.info("Another policy is loaded.")
        return "The new policy is loaded."

    def _try_policy(self, model: Path, timing: str, seed: int) -> str:
        """Return "" if the new policy is serving, or an error if the old one is."""
        try:
            self._wait_for_executor()
            self._raise_if_running()
            self._set_swapping(swapping=True)
            self._raise_if_running()
            timing = validate_timing(timing or self._server.timing)
            policy = open_requested_policy(model, self._allowed_policies, self._robot)
            old, new = self._server, Server(self._robot, policy, timing, seed)
        # No fault of the new policy may end the node.
        except Exception as error:
            return str(error) if isinstance(error, ChronosError) else f"{error!r}."
        self._run_on_loop(partial(self._install_server, new))
        wait_until(
            lambda: new.has_latency_estimate or new.failure or self._connection.stopping.is_set(),
            WARM_UP_TIMEOUT_S,
        )
        # Samples that queued up during the load arrive late, until newer ones replace them.
        wait_until(
            lambda: new.failure or not self._run_on_loop(self._get_warm_up_error), SETTLE_TIMEOUT_S
        )
        return self._run_on_loop(partial(self._roll_back_on_error, old))

    def _get_warm_up_error(self) -> str:
        return get_warm_up_error(self._server, self._get_time_ns())

    def _roll_back_on_error(self, old: Server) -> str:
        if error := self._get_warm_up_error():
            self._install_server(old)
        return error

    def _raise_if_running(self) -> None:
        if self._status.in_policy_run:
            raise ChronosError("The policy is in a run. Stop that, and swap again.")

    def _set_swapping(self, *, swapping: bool) -> None:
        """Set the flag that blocks starts, and wait until the executor has received it."""
        self._swapping = swapping
        # A status that is being assembled now may still carry the previous value.
        after_ns = time.monotonic_ns() + _STATUS_PERIOD_NS // 5
        wait_until(lambda: self._status.echo_ns > after_ns)

    def _install_server(self, server: Server) -> None:
        self._outgoing.clear()
        server.on_executor_status(self._status)
        self._server = server


def main(connection: NodeHandle, options: NodeOptions) -> None:
    if options.model is None:
        raise ChronosError("Parameter model is missing. Name a directory made by `chronos train`.")
    robot = connection.load_robot(options.config)
    node = ServerNode(connection, robot, options)
    # Free while DDS discovery is in progress. Later it would delay a request.
    load_rotation_class()
    # The model is not named, which keeps trials blind.
    connection.log.info("The policy is loaded.")
    gc.freeze()
    node.run()
