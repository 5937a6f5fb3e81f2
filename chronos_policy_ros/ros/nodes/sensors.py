"""A sensor node: converts drivers' messages to samples with capture times, at the model's size."""

import time
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import cv2

from chronos_policy_ros.allocator import disable_heap_trimming
from chronos_policy_ros.config.robot import Robot, StreamGroup
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.messages import Samples, StreamHealth
from chronos_policy_ros.ros.bringup.processes import NodeOptions, parse_stream_names
from chronos_policy_ros.ros.core.node_handle import IMAGE_SAMPLES_TOPIC, NodeHandle
from chronos_policy_ros.ros.core.subscriptions import StreamSubscription
from chronos_policy_ros.ros.core.typesupport import load_interface_type
from chronos_policy_ros.sensors.reader import StreamReader
from chronos_policy_ros.timing.history import Sample
from chronos_policy_ros.timing.units import MS, SECOND, to_ns

BATCH_NS = 8 * MS
"""Streams other than cameras are published at most this often."""
_HEALTH_PERIOD_NS = 25 * MS
_IDLE_PERIOD_NS = 50 * MS
_UNSYNCHRONIZED_ERROR = "no samples of its group are close in time. Raise `tolerance_s`."
SampleCallback = Callable[[StreamHealth, Sample], None]


class SensorNode:
    def __init__(self, connection: NodeHandle, robot: Robot, names: Sequence[str]) -> None:
        self._connection = connection
        streams = {name: robot.streams[name] for name in names}
        self._readers = [StreamReader(name, stream) for name, stream in streams.items()]
        self._subscriptions = [
            StreamSubscription(connection, stream) for stream in streams.values()
        ]
        self._has_camera = any(stream.modality == "image" for stream in streams.values())
        connection.create_typed_publisher(
            Samples, IMAGE_SAMPLES_TOPIC if self._has_camera else None
        )
        connection.create_typed_publisher(StreamHealth)
        self._health_period_ns = min(
            _HEALTH_PERIOD_NS, *(to_ns(s.max_age_s / 5) for s in streams.values())
        )
        self._health = {name: StreamHealth(name) for name in names}
        self._batches: dict[str, list[Sample]] = {name: [] for name in names}
        group = next((group for group in robot.groups.values() if names[0] in group.streams), None)
        self._on_sample = (
            _make_synchronizer(group, self._queue_sample) if group else self._queue_sample
        )
        self._unsynchronized_error = _UNSYNCHRONIZED_ERROR if group else ""

    def run(self) -> None:
        connection = self._connection
        health_due_ns = 0
        published_health = dict(self._health)
        subscriptions = [
            part for subscription in self._subscriptions for part in subscription.subscriptions
        ]
        while not connection.stopping.is_set():
            pending = published_health != self._health
            connection.wait(
                subscriptions, health_due_ns - time.monotonic_ns() if pending else _IDLE_PERIOD_NS
            )
            wake_ns = time.monotonic_ns()
            self._drain_subscriptions()
            # Repeated periodically, or late subscribers would miss a persistent error.
            overdue = wake_ns >= health_due_ns + _IDLE_PERIOD_NS
            if overdue or (wake_ns >= health_due_ns and published_health != self._health):
                health_due_ns = wake_ns + self._health_period_ns
                for name, health in self._health.items():
                    if overdue or health != published_health[name]:
                        connection.publish(health)
                published_health = dict(self._health)
            if not self._has_camera:
                time.sleep(max(wake_ns + BATCH_NS - time.monotonic_ns(), 0) / SECOND)

    def _drain_subscriptions(self) -> None:
        for reader, subscription in zip(self._readers, self._subscriptions, strict=True):
            name = reader.name
            for data, arrival_ns, topic in subscription.take():
                sample = reader.read_serialized(data, arrival_ns, topic)
                if sample is None or self._unsynchronized_error:
                    problem = reader.health.problem or self._unsynchronized_error
                    self._health[name] = self._health[name]._replace(problem=problem)
                if sample:
                    self._on_sample(reader.health, sample)
        for name, batch in self._batches.items():
            if batch:
                capture_ns, _, values = zip(*batch, strict=True)
                self._connection.publish(Samples.from_values(name, capture_ns, values))
                batch.clear()

    def _queue_sample(self, health: StreamHealth, sample: Sample) -> None:
        self._health[health.stream] = health
        self._batches[health.stream].append(sample)


def _make_synchronizer(group: StreamGroup, on_sample: SampleCallback) -> SampleCallback:
    """Return a callback that matches samples by capture time and forwards only complete sets."""
    try:
        import message_filters
    except ImportError as error:
        raise ChronosError(
            "`groups` needs the ROS package message_filters. Install it, or remove `groups`."
        ) from error
    filters = {name: message_filters.SimpleFilter() for name in group.streams}
    stamp = load_interface_type("builtin_interfaces/msg/Time")

    def on_match(*items: Any) -> None:
        for item in items:
            on_sample(item.health, item.sample)

    def add_sample(health: StreamHealth, sample: Sample) -> None:
        seconds, nanoseconds = divmod(sample.capture_ns, SECOND)
        header = SimpleNamespace(stamp=stamp(sec=seconds, nanosec=nanoseconds))
        item = SimpleNamespace(header=header, health=health, sample=sample)
        filters[health.stream].signalMessage(item)

    slop_s = max(group.tolerance_s, 1e-6)
    synchronizer = message_filters.ApproximateTimeSynchronizer(list(filters.values()), 30, slop_s)
    synchronizer.registerCallback(on_match)
    return add_sample


def main(connection: NodeHandle, options: NodeOptions) -> None:
    cv2.setNumThreads(0)
    disable_heap_trimming()
    robot = connection.load_robot(options.config)
    SensorNode(connection, robot, parse_stream_names(robot, options)).run()
