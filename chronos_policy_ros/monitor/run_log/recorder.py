"""The flight recorder, which writes a bag for each run to a directory of limited size."""

import shutil
from collections import deque
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from chronos_policy_ros import serialization
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.data.rosbag.writer import BagWriter
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.messages import TOPICS, ExecutorStatus, get_type_name
from chronos_policy_ros.monitor.run_log.standard_messages import (
    StandardMessageConverter,
    get_wrench_topic,
)
from chronos_policy_ros.paths import get_state_directory
from chronos_policy_ros.timing.units import MS, SECOND

# A run's messages may arrive before its first status or after its last one.
_MARGIN_NS = 300 * MS
_PREFIX = "flight_"


class _Logger(Protocol):
    def info(self, text: str, /) -> None: ...

    def error(self, text: str, /) -> None: ...


class _Entry(NamedTuple):
    topic: str
    message_type: str
    arrival_ns: int
    data: bytes
    cls: type[Any] | None = None
    """The message's class, if it is a chronos_msgs type."""


def get_run_log_directory(namespace: str = "") -> Path:
    """Return the run logs' directory. Each namespace has its own, and deletes only its own logs."""
    return get_state_directory("flights", namespace.strip("/"))


class RunLogRecorder:
    """Logs each run to a new bag, or every run to `single_bag`, in which case nothing is deleted.

    Topics are stored without the namespace, so all run logs have the same topic names.
    """

    def __init__(
        self, robot_file: Path, log: _Logger, single_bag: Path | None = None, namespace: str = ""
    ) -> None:
        robot = load_robot(robot_file)
        self._robot_file = robot_file
        self._log = log
        self._single_bag = single_bag
        self._directory = get_run_log_directory(namespace)
        self._max_bytes = round(robot.flight_recorder_gb * 1e9)
        self._converter = StandardMessageConverter(robot)
        self._pending: list[_Entry] = []
        self._writer: BagWriter | None = None
        self._run_start_ns = self._until_ns = self._flushed_ns = 0
        self._old_bags: deque[tuple[Path, int]] = deque()

    def add(self, cls: type[Any], arrival_ns: int, data: bytes) -> None:
        self._pending.append(_Entry(TOPICS[cls], get_type_name(cls), arrival_ns, data, cls))

    def add_wrench(self, stream: str, arrival_ns: int, data: bytes) -> None:
        self._pending.append(
            _Entry(get_wrench_topic(stream), serialization.WRENCH, arrival_ns, data)
        )

    def update(self, status: ExecutorStatus | None, now_ns: int) -> None:
        """Write pending messages. On an error, log it and skip this run, without raising."""
        try:
            if status and status.is_moving and self._max_bytes:
                self._until_ns = status.time_ns + _MARGIN_NS
                if status.run_start_ns != self._run_start_ns:
                    self._run_start_ns = status.run_start_ns
                    self._open()
            if self._writer:
                self._write(self._writer)
                self._flush(self._writer, now_ns)
        except (ChronosError, OSError) as error:
            self._writer = None
            self._log.error(f"The flight recorder has stopped for this run. {error}")
        self._pending = [
            entry for entry in self._pending if abs(now_ns - entry.arrival_ns) <= _MARGIN_NS
        ]

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()

    def _open(self) -> None:
        if self._single_bag:
            self._writer = self._writer or BagWriter(self._single_bag, self._robot_file)
            return
        self.close()
        old_bags = [bag for bag in sorted(self._directory.glob(f"{_PREFIX}[0-9]*")) if bag.is_dir()]
        sizes_bytes = [sum(file.stat().st_size for file in bag.iterdir()) for bag in old_bags]
        self._old_bags = deque(zip(old_bags, sizes_bytes, strict=True))
        start_time = datetime.fromtimestamp(self._run_start_ns / SECOND)
        directory = self._directory / f"{_PREFIX}{start_time:%Y%m%d_%H%M%S_%f}"
        self._writer = BagWriter(directory, self._robot_file)
        self._log.info(f"Recording this run in {directory}")

    def _write(self, writer: BagWriter) -> None:
        due = [entry for entry in self._pending if entry.arrival_ns <= self._until_ns]
        self._pending = [entry for entry in self._pending if entry.arrival_ns > self._until_ns]
        for entry in due:
            writer.write(entry.topic, entry.message_type, entry.arrival_ns, entry.data)
            if entry.cls:
                for topic, time_ns, message in self._converter.convert(entry.cls, entry.data):
                    writer.write(
                        topic, message.__msgtype__, time_ns, serialization.serialize(message)
                    )

    def _flush(self, writer: BagWriter, now_ns: int) -> None:
        """Every 0.5 s, flush, delete the oldest logs over the limit, and close a finished bag."""
        if abs(now_ns - self._flushed_ns) <= SECOND // 2:
            return
        self._flushed_ns = now_ns
        writer.flush()
        free_bytes = self._max_bytes - writer.size_bytes
        while self._old_bags and sum(size for _, size in self._old_bags) > free_bytes:
            shutil.rmtree(self._old_bags.popleft()[0])
        if free_bytes < 0:
            self.close()
            raise ChronosError("It has reached `flight_recorder_gb`. Raise that for longer runs.")
        if now_ns > self._until_ns + SECOND and not self._single_bag:
            self.close()
