"""Writes one bag per episode, as the markers start, stop and discard them."""

import re
from collections import deque
from collections.abc import Hashable, Sequence
from contextlib import suppress
from pathlib import Path

from rosbags.serde import SerdeError

from chronos_policy_ros import serialization
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.config.streams import TopicSource
from chronos_policy_ros.data.decoding.command_reader import (
    create_command_readers,
    get_width_series_name,
)
from chronos_policy_ros.data.decoding.episode_markers import MARKER_TOPIC, MARKER_TYPE, SUCCESS_FILE
from chronos_policy_ros.data.rosbag.writer import BagWriter
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.messages import TOPICS, MotionTrace, get_type_name
from chronos_policy_ros.sensors.camera.annex_b import is_entry_point

_MAX_RETAINED_PACKETS = 1000
_DISCARDED = ".discarded"
_EPISODE_NAME = re.compile(r"(?:episode|take)_(\d+)")
"""Earlier releases used the prefix `take_`."""


class _GripperSource(TopicSource):
    """A gripper command topic, whose last message stays active."""


def list_recorded_sources(robot: Robot, namespace: str = "/") -> list[TopicSource]:
    """Return each topic to record, once. `namespace` is that of the stack's own topics."""
    sources = [source for stream in robot.streams.values() for source in stream.sources]
    gripper_series = {get_width_series_name(name) for name in robot.arms}
    for name, reader in create_command_readers(robot).items():
        topic, message_type = reader.source.topic, reader.source.type
        if message_type not in serialization.TYPESTORE.types:
            raise ChronosError(
                f"{topic} carries {message_type}, which is not a standard type. Record with "
                "`ros2 bag record -s mcap`, whose bags can be trained on."
            )
        source_type = _GripperSource if name in gripper_series else TopicSource
        sources.append(source_type(topic, message_type))
    # The motion trace holds the executor's targets and their command source.
    sources.append(
        TopicSource(namespace.rstrip("/") + TOPICS[MotionTrace], get_type_name(MotionTrace))
    )
    by_topic: dict[str, TopicSource] = {}
    for source in sources:
        by_topic.setdefault(source.topic, source)
    return list(by_topic.values())


class EpisodeRecorder:
    def __init__(
        self, directory: Path, robot_file: Path, sources: Sequence[TopicSource] = ()
    ) -> None:
        """Every episode starts with the retained messages of the latched `sources`."""
        self._directory, self._robot_file = directory, robot_file
        self.writer: BagWriter | None = None
        self._last_episode: Path | None = None
        self._gripper_topics = {
            source.topic for source in sources if isinstance(source, _GripperSource)
        }
        self._gripper_commands: dict[str, tuple[str, int, bytes]] = {}
        self._latched = {source.topic for source in sources if source.latched}
        self._retained: dict[tuple[str, str, Hashable], bytes] = {}
        self._video_packets: dict[tuple[str, str], deque[tuple[int, bytes]]] = {}
        """Each video topic's packets since its last key frame, with their arrival times."""
        directory.mkdir(parents=True, exist_ok=True)

    @property
    def has_episode(self) -> bool:
        """Whether there is a running or finished episode to mark."""
        return self._last_episode is not None

    def write(self, topic: str, message_type: str, arrival_ns: int, data: bytes) -> None:
        if self.writer:
            self.writer.write(topic, message_type, arrival_ns, data)
        if topic in self._gripper_topics:
            self._gripper_commands[topic] = message_type, arrival_ns, data
        if message_type in serialization.VIDEO_TYPES:
            packets = self._video_packets.setdefault(
                (topic, message_type), deque(maxlen=_MAX_RETAINED_PACKETS)
            )
            # The episode's review reports a message that does not deserialize.
            with suppress(SerdeError):
                if is_entry_point(serialization.deserialize(data, message_type).data.tobytes()):
                    packets.clear()
            packets.append((arrival_ns, data))
        if topic in self._latched:
            key = topic, message_type, _get_retention_key(message_type, data)
            # The newest goes last, since it overrides the others.
            self._retained.pop(key, None)
            self._retained[key] = data

    def mark(self, marker: str, now_ns: int) -> Path | None:
        """Apply `marker`, and return the directory of the episode that it finishes, if any."""
        finished = self.finish() if marker == "start" else None
        if marker == "start":
            self.writer = BagWriter(self._get_next_directory(), self._robot_file, self._latched)
            self._last_episode = self.writer.directory
            for (topic, message_type, _), data in self._retained.items():
                self.writer.write(topic, message_type, now_ns, data)
            # An episode's first images are predicted from packets that precede it.
            for (topic, message_type), packets in self._video_packets.items():
                for arrival_ns, data in packets:
                    self.writer.write(topic, message_type, arrival_ns, data)
            # A gripper that is commanded on change is still under its last command.
            for topic, (message_type, arrival_ns, data) in self._gripper_commands.items():
                self.writer.write(topic, message_type, arrival_ns, data)
        message = serialization.make_string_message(marker)
        self.write(MARKER_TOPIC, MARKER_TYPE, now_ns, serialization.serialize(message))
        if marker == "success" and self._last_episode and not self.writer:
            (self._last_episode / SUCCESS_FILE).touch()
        if marker == "discard" and self._last_episode:
            self.finish()
            (self._directory / _DISCARDED).mkdir(exist_ok=True)
            self._last_episode.rename(self._directory / _DISCARDED / self._last_episode.name)
            self._last_episode = None
        return self.finish() if marker == "stop" else finished

    def finish(self) -> Path | None:
        writer, self.writer = self.writer, None
        if writer:
            writer.close()
        return writer.directory if writer else None

    def _get_next_directory(self) -> Path:
        paths = [*self._directory.glob("*"), *self._directory.glob(f"{_DISCARDED}/*")]
        numbers = [int(match[1]) for path in paths if (match := _EPISODE_NAME.match(path.name))]
        return self._directory / f"episode_{max(numbers, default=0) + 1:04d}"


def _get_retention_key(message_type: str, data: bytes) -> Hashable:
    """Return the key under which a latched message replaces an earlier one."""
    if message_type != serialization.TRANSFORMS:
        return None
    transforms = serialization.deserialize(data, message_type).transforms
    return frozenset(transform.child_frame_id for transform in transforms)
