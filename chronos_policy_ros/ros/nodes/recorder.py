"""The recorder node. Keys and services publish markers, and only markers delimit episodes."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from chronos_policy_ros import serialization
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.config.streams import TopicSource
from chronos_policy_ros.data.decoding.episode_markers import MARKER_TOPIC, MARKER_TYPE
from chronos_policy_ros.data.episode_recorder import EpisodeRecorder, list_recorded_sources
from chronos_policy_ros.data.validation.episode_report import summarize_episode
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.filesystem import lock_output_directory
from chronos_policy_ros.keys import KeyReader
from chronos_policy_ros.messages import HOME, TOPICS, ExecutorStatus
from chronos_policy_ros.parallel import initialize_background_worker
from chronos_policy_ros.ros.bringup.processes import NodeOptions
from chronos_policy_ros.ros.client.service_client import ARM_HELP, ARM_KEYS, KeyboardClient
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.core.qos import make_qos_profile
from chronos_policy_ros.ros.core.subscriptions import (
    PollingSubscription,
    TypedSubscription,
    subscribe_to_source,
)

_PERIOD_S, _FLUSH_S = 0.02, 0.4
_HELP = "Space or Enter starts and stops an episode, s stops it as a success, d discards, q quits."


class RecorderNode:
    def __init__(
        self, connection: NodeHandle, robot_file: Path, output_directory: Path, *, each_run: bool
    ) -> None:
        self._connection = connection
        self._log = connection.log
        self._robot_file = robot_file
        robot = load_robot(robot_file)
        # Topics are stored without the namespace, so an episode can be trained on anywhere.
        stored = list_recorded_sources(robot)
        live = list_recorded_sources(connection.load_robot(robot_file), connection.namespace)
        if len(stored) != len(live):
            raise ChronosError(
                f"{robot_file} has a topic both as a relative and as an absolute name, which an "
                "episode cannot tell apart. Write them in one way."
            )
        self._recorder = EpisodeRecorder(output_directory, robot_file, stored)
        self._subscriptions = {
            source: subscribe_to_source(connection, live_source)
            for source, live_source in zip(stored, live, strict=True)
        }
        markers = connection.resolve_name(MARKER_TOPIC)
        self._subscriptions[TopicSource(MARKER_TOPIC, MARKER_TYPE)] = PollingSubscription(
            connection, markers, MARKER_TYPE, make_qos_profile(100)
        )
        self._markers = connection.create_publisher(markers, MARKER_TYPE)
        self._pool = ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), initialize_background_worker
        )
        self._statuses = TypedSubscription(connection, ExecutorStatus) if each_run else None
        sensors = (source for stream in robot.streams.values() for source in stream.sources)
        self._silent_topics = {source.topic for source in sensors if not source.latched}
        if each_run:
            self._silent_topics.add(TOPICS[ExecutorStatus])
        connection.create_service("~/check", self._check_ready)
        self._run_start_ns: int | None = None
        self._arm_keys = None
        if robot.has_operator and not each_run:
            self._arm_keys = KeyboardClient(connection, ARM_KEYS, self._log.info)
        for marker in ("start", "stop", "success", "discard"):
            connection.create_service(f"~/{marker}", partial(self._on_request, marker))

    def run(self, keys: KeyReader) -> None:
        flushed_s = time.monotonic()
        self._log.info(self._get_instructions(keys))
        while not self._connection.stopping.is_set():
            self._on_key(keys.read_key(_PERIOD_S))
            self._mark_runs()
            self._drain_subscriptions()
            if self._recorder.writer and time.monotonic() - flushed_s > _FLUSH_S:
                flushed_s = time.monotonic()
                self._recorder.writer.flush()
        self._submit_review(self._recorder.finish())
        self._pool.shutdown()

    def _get_instructions(self, keys: KeyReader) -> str:
        if self._statuses:
            return "Each run is recorded as an episode."
        if not keys.interactive:
            service = self._connection.node.resolve_service_name("~/start")
            return f"Call {service} to begin an episode."
        return f"{_HELP} {ARM_HELP}." if self._arm_keys else _HELP

    def _mark_runs(self) -> None:
        """Record each run that the policy or the operator commands as an episode."""
        for status, _ in self._statuses.take_messages() if self._statuses else ():
            self._silent_topics.discard(TOPICS[ExecutorStatus])
            run_start_ns = (
                status.run_start_ns if status.is_moving and status.driver != HOME else None
            )
            if run_start_ns != self._run_start_ns:
                self._run_start_ns = run_start_ns
                self._mark("stop" if run_start_ns is None else "start")

    def _mark(self, marker: str) -> None:
        self._markers.publish(serialization.serialize(serialization.make_string_message(marker)))

    def _drain_subscriptions(self) -> None:
        messages = [
            (arrival_ns, source.topic, source.message_type, data)
            for source, subscription in self._subscriptions.items()
            for data, arrival_ns in subscription.take()
        ]
        for arrival_ns, topic, message_type, data in sorted(messages, key=lambda item: item[0]):
            self._silent_topics.discard(topic)
            if topic != MARKER_TOPIC:
                self._recorder.write(topic, message_type, arrival_ns, data)
                continue
            marker = serialization.deserialize(data, MARKER_TYPE).data
            self._submit_review(self._recorder.mark(marker, arrival_ns))
            if marker == "start" and self._recorder.writer:
                self._log.info(f"Recording {self._recorder.writer.directory.name}.")
            elif marker == "discard":
                self._log.info("Discarded.")

    def _submit_review(self, directory: Path | None) -> None:
        if directory:
            job = self._pool.submit(summarize_episode, directory, self._robot_file)
            job.add_done_callback(lambda done: self._log.info(done.result()))

    def _check_ready(self) -> str:
        """Raise until every topic has delivered, since DDS can take seconds to connect."""
        if topics := sorted(self._silent_topics):
            raise ChronosError(f"Nothing has come on {topics[0]} yet. Wait, or check its node.")
        return "Ready to record."

    def _on_request(self, marker: str) -> str:
        recording = self._recorder.writer is not None
        if marker == "start" and recording:
            raise ChronosError("An episode is running. Stop it first.")
        if marker == "stop" and not recording:
            raise ChronosError("No episode is running. Start one.")
        if marker in ("success", "discard") and not self._recorder.has_episode:
            raise ChronosError("There is no episode to mark. Record one.")
        self._mark(marker)
        return "Done."

    def _on_key(self, key: str) -> None:
        toggle = ("stop",) if self._recorder.writer else ("start",)
        success = ("success", "stop") if self._recorder.writer else ("success",)
        markers = {" ": toggle, "\n": toggle, "s": success, "d": ("discard",)}
        if self._arm_keys:
            self._arm_keys.on_key(key)
        try:
            for marker in markers.get(key, ()):
                self._on_request(marker)
        except ChronosError as error:
            self._log.warning(str(error))
        if key == "q":
            self._connection.stopping.set()


def main(connection: NodeHandle, options: NodeOptions) -> None:
    if options.out is None:
        raise ChronosError("Parameter out is missing. Name the directory for episodes.")
    with lock_output_directory(options.out), KeyReader() as keys:
        RecorderNode(connection, options.config, options.out, each_run=options.each_run).run(keys)
