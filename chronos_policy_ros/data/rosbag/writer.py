"""Writing standard rosbag2 MCAP bags."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from mcap.writer import Writer
from ruamel.yaml import YAML

from chronos_policy_ros import serialization
from chronos_policy_ros.data.rosbag.reader import ROBOT_FILE
from chronos_policy_ros.errors import ChronosError

_CHUNK_BYTES = 4 * 2**20
# Reliable and transient local, as rosbag2 spells it. A duration of zero is unspecified.
_LATCHED_QOS = """\
- history: 1
  depth: 100
  reliability: 1
  durability: 1
  deadline: {sec: 0, nsec: 0}
  lifespan: {sec: 0, nsec: 0}
  liveliness: 1
  liveliness_lease_duration: {sec: 0, nsec: 0}
  avoid_ros_namespace_conventions: false"""


def get_new_bag_paths(output_directory: Path, seeds: range) -> dict[int, Path]:
    """Return the path of each seed's simulated episode. Raise if one exists."""
    bag_paths = {seed: output_directory / f"episode_{seed:06d}" for seed in seeds}
    if existing := next((path for path in bag_paths.values() if path.exists()), None):
        raise ChronosError(f"{existing} exists. Choose another --out, or a --seed beyond it.")
    return bag_paths


class BagWriter:
    """Writes one bag. Flushed messages stay readable if the process is killed."""

    def __init__(self, directory: Path, robot_file: Path, latched: Iterable[str] = ()) -> None:
        """Create `directory` with a copy of `robot_file`. `latched` topics are transient local."""
        self.directory = directory
        self._qos = dict.fromkeys(latched, _LATCHED_QOS)
        self._channels: dict[str, tuple[int, str]] = {}
        self._counts: Counter[str] = Counter()
        self._first_ns = self._last_ns = 0
        self._file_name = f"{directory.name}_0.mcap"
        robot_yaml = robot_file.read_bytes()
        try:
            directory.mkdir(parents=True)
            (directory / ROBOT_FILE).write_bytes(robot_yaml)
            self._file = (directory / self._file_name).open("wb")
        except OSError as error:
            raise self._make_write_error(error) from error
        self._writer = Writer(self._file, chunk_size=_CHUNK_BYTES, enable_crcs=False)
        self._writer.start(profile="ros2")

    def write(self, topic: str, message_type: str, arrival_ns: int, data: bytes) -> None:
        if topic not in self._channels:
            definition, _ = serialization.TYPESTORE.generate_msgdef(message_type, ros_version=2)
            schema = self._writer.register_schema(message_type, "ros2msg", definition.encode())
            metadata = {"offered_qos_profiles": self._qos.get(topic, "")}
            channel_id = self._writer.register_channel(topic, "cdr", schema, metadata)
            self._channels[topic] = channel_id, message_type
        try:
            self._writer.add_message(self._channels[topic][0], arrival_ns, data, arrival_ns)
        except OSError as error:
            raise self._make_write_error(error) from error
        self._first_ns = min(self._first_ns or arrival_ns, arrival_ns)
        self._last_ns = max(self._last_ns, arrival_ns)
        self._counts[topic] += 1

    def flush(self) -> None:
        try:
            self._writer.flush()  # type: ignore[no-untyped-call]
        except OSError as error:
            raise self._make_write_error(error) from error

    @property
    def size_bytes(self) -> int:
        return self._file.tell()

    def close(self) -> None:
        try:
            with self._file:
                self._writer.finish()  # type: ignore[no-untyped-call]
                self._file.flush()
                os.fsync(self._file.fileno())
            YAML().dump(self._build_metadata(), self.directory / "metadata.yaml")
        except OSError as error:
            raise self._make_write_error(error) from error

    def __enter__(self) -> "BagWriter":
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            self.close()
        except ChronosError:
            if error is None:
                raise

    def _make_write_error(self, error: OSError) -> ChronosError:
        return ChronosError(
            f"Cannot write {self.directory}: {error.strerror}. What was written before is "
            "readable. Free some space or choose another directory."
        )

    def _build_metadata(self) -> dict[str, object]:
        def build_statistics() -> dict[str, object]:
            return {
                "starting_time": {"nanoseconds_since_epoch": self._first_ns},
                "duration": {"nanoseconds": self._last_ns - self._first_ns},
                "message_count": self._counts.total(),
            }

        topics = [
            {
                "topic_metadata": {
                    "name": topic,
                    "type": message_type,
                    "serialization_format": "cdr",
                    "offered_qos_profiles": self._qos.get(topic, ""),
                },
                "message_count": self._counts[topic],
            }
            for topic, (_, message_type) in self._channels.items()
        ]
        # Version 5 is the newest that Humble reads.
        return {
            "rosbag2_bagfile_information": {
                "version": 5,
                "storage_identifier": "mcap",
                **build_statistics(),
                "topics_with_message_count": topics,
                "compression_format": "",
                "compression_mode": "",
                "relative_file_paths": [self._file_name],
                "files": [{"path": self._file_name, **build_statistics()}],
            }
        }
