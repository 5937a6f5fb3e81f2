"""One pass over a bag that writes the samples of each stream and each command topic to files."""

import json
import multiprocessing
import struct
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from chronos_policy_ros.config.streams import STREAM_TYPES, Stream
from chronos_policy_ros.data.decoding.command_reader import CommandReader
from chronos_policy_ros.data.decoding.episode_markers import MARKER_TOPIC, find_episode_spans
from chronos_policy_ros.data.decoding.motion_trace import MotionTraceReader
from chronos_policy_ros.data.rosbag.reader import Bag
from chronos_policy_ros.data.rosbag.storage import BagRecord
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.sensors.camera.stream import CAMERA_TYPE_NAMES
from chronos_policy_ros.sensors.reader import StreamReader
from chronos_policy_ros.timing.history import Sample
from chronos_policy_ros.timing.units import MS

INDEX_FILE = "index.json"
_MAX_PENDING_IMAGES = 8
_MIN_REPEAT_NS = 100 * MS


class _SeriesWriter(ABC):
    """Writes one series: its times to STEM.times and its values to STEM.values."""

    def __init__(self, stem: Path, files: ExitStack) -> None:
        self._times = files.enter_context(stem.with_suffix(".times").open("wb"))
        self._values = files.enter_context(stem.with_suffix(".values").open("wb"))
        self._metadata: dict[str, Any] = {
            "count": 0,
            "shape": (),
            "frame": "",
            "rejected_count": 0,
            "error": "",
            "form": "",
            "repeats": [],
        }

    def add_record(self, bag: Bag, record: BagRecord, topic: str) -> None:
        try:
            samples = self._decode_record(bag, record, topic)
        except ChronosError as error:
            self._metadata["rejected_count"] += 1
            self._metadata["error"] = str(error)
            return
        for sample in samples:
            self._times.write(struct.pack("=qq", sample.capture_ns, sample.arrival_ns))
            self._values.write(np.ascontiguousarray(sample.value).data)
            self._metadata["shape"] = sample.value.shape
            self._metadata["count"] += 1

    @abstractmethod
    def _decode_record(self, bag: Bag, record: BagRecord, topic: str) -> Sequence[Sample]: ...

    @abstractmethod
    def get_metadata(self, bag: Bag) -> dict[str, Any]:
        """Return the series' entry in the index. Call it after the bag has been read."""


class _StreamWriter(_SeriesWriter):
    def __init__(self, stem: Path, files: ExitStack, reader: StreamReader) -> None:
        super().__init__(stem, files)
        self._reader = reader
        self._types = {source.topic: source.message_type for source in reader.stream.sources}
        self._repeats: dict[int, int] = {}

    def _decode_record(self, bag: Bag, record: BagRecord, topic: str) -> Sequence[Sample]:
        if record.channel.type != self._types[topic]:
            return ()
        sample = self._reader.decode_sample(
            bag.deserialize_record(record), record.arrival_ns, topic
        )
        if sample is None:
            return ()
        health = self._reader.health
        if not self._metadata["count"]:
            self._metadata["frame"] = health.frame
        if sample.capture_ns - health.unchanged_since_ns > _MIN_REPEAT_NS:
            self._repeats[health.unchanged_since_ns] = sample.capture_ns
        return (sample,)

    def get_metadata(self, bag: Bag) -> dict[str, Any]:
        topic, message_type, *_ = self._reader.stream.sources[-1]
        channel, error = bag.channels.get(topic), self._metadata["error"]
        if channel and channel.type != message_type:
            remedy = _suggest_type(channel.type)
            error = f"{topic} carries {channel.type}, not {message_type}. {remedy}"
        elif not self._metadata["count"]:
            error = error or self._reader.missing_input
        return self._metadata | {"error": error, "repeats": list(self._repeats.items())}


def _suggest_type(message_type: str) -> str:
    if message_type in CAMERA_TYPE_NAMES:
        return f"Set `type: {CAMERA_TYPE_NAMES[message_type]}`."
    for name, class_path in STREAM_TYPES.items():
        message_types = resolve_name(class_path).message_types
        if message_types == (message_type,):
            return f"Set `type: {name}`, with the keys that `chronos init` generates from this bag."
    return "Correct the robot file."


class _CommandWriter(_SeriesWriter):
    def __init__(
        self, stem: Path, files: ExitStack, reader: CommandReader | MotionTraceReader
    ) -> None:
        super().__init__(stem, files)
        self._reader = reader

    def _decode_record(self, bag: Bag, record: BagRecord, topic: str) -> Sequence[Sample]:
        return self._reader.decode_samples(bag.deserialize_record(record), record.arrival_ns)

    def get_metadata(self, bag: Bag) -> dict[str, Any]:
        error = self._metadata["error"]
        if not self._metadata["count"]:
            error = error or self._reader.waiting_for
        return self._metadata | {"error": error, "form": self._reader.form}


def write_decoded_series(
    bag: Bag,
    streams: dict[str, Stream],
    commands: Mapping[str, CommandReader | MotionTraceReader],
    directories: Mapping[str, Path],
) -> None:
    """Write each series of `bag` to its entry in `directories`, and an index to each directory.

    A directory's files are numbered in the order of its index.
    """
    names: dict[Path, list[str]] = {}

    def add_stem(name: str) -> Path:
        siblings = names.setdefault(directories[name], [])
        siblings.append(name)
        return directories[name] / str(len(siblings) - 1)

    markers: list[tuple[int, str]] = []
    first_ns, last_ns = 2**63 - 1, 0
    with ExitStack() as files:
        writers: dict[str, _SeriesWriter] = {}
        writers_by_topic: dict[str, list[tuple[_SeriesWriter, str]]] = {}
        for name, stream in streams.items():
            writers[name] = _StreamWriter(add_stem(name), files, StreamReader(name, stream))
            for topic in (source.topic for source in stream.sources):
                writers_by_topic.setdefault(topic.lstrip("/"), []).append((writers[name], topic))
        for name, reader in commands.items():
            writers[name] = _CommandWriter(add_stem(name), files, reader)
            topic = reader.source.topic
            writers_by_topic.setdefault(topic.lstrip("/"), []).append((writers[name], topic))
        # OpenCV releases the GIL, so each camera is decoded on its own thread.
        cameras = [writers[name] for name, stream in streams.items() if stream.is_camera]
        if len(cameras) == 1 and multiprocessing.parent_process():
            # In a pool's worker, handing the images over costs more than it gains.
            cameras.clear()
        threads = {writer: files.enter_context(ThreadPoolExecutor(1)) for writer in cameras}
        pending: deque[Future[None]] = deque()
        for record in bag.read_records():
            first_ns, last_ns = min(first_ns, record.arrival_ns), max(last_ns, record.arrival_ns)
            if record.channel.topic == MARKER_TOPIC:
                markers.append((record.arrival_ns, bag.deserialize_record(record).data))
            for writer, topic in writers_by_topic.get(record.channel.topic.lstrip("/"), ()):
                if writer in threads:
                    pending.append(threads[writer].submit(writer.add_record, bag, record, topic))
                else:
                    writer.add_record(bag, record, topic)
            if len(pending) > _MAX_PENDING_IMAGES:
                pending.popleft().result()
        for job in pending:
            job.result()
    index = {
        "spans": find_episode_spans(markers, first_ns, last_ns) if last_ns else [],
        "topics": sorted(bag.counts),
        "topic_types": bag.topic_types,
        "real_time_factor": bag.real_time_factor,
        "lost": sum(bag.count_lost_messages().values()),
        "damaged": bool(bag.damaged_files),
    }
    for directory, siblings in names.items():
        series = {name: writers[name].get_metadata(bag) for name in siblings}
        (directory / INDEX_FILE).write_text(json.dumps({"series": series, **index}))
