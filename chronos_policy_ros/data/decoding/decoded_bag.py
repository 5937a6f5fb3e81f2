"""A bag decoded according to a robot file, and stored in the decode cache."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from chronos_policy_ros.array_types import Array, Ints
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.config.streams import Stream
from chronos_policy_ros.data.decoding.bag_decoder import INDEX_FILE, write_decoded_series
from chronos_policy_ros.data.decoding.cache import ensure_cache_entries
from chronos_policy_ros.data.decoding.cache_keys import get_entry_name
from chronos_policy_ros.data.decoding.command_reader import create_command_readers
from chronos_policy_ros.data.decoding.episode_markers import EpisodeSpan
from chronos_policy_ros.data.decoding.motion_trace import MotionTraceReader, get_trace_series_name
from chronos_policy_ros.data.rosbag.reader import ROBOT_FILE, Bag
from chronos_policy_ros.paths import get_cache_directory


class Series:
    """One stream's or command topic's samples in time order. Values are read on demand."""

    def __init__(self, stem: Path, metadata: dict[str, Any]) -> None:
        self.stem = stem
        self.count: int = metadata["count"]
        self.shape: tuple[int, ...] = tuple(metadata["shape"])
        self.frame: str = metadata["frame"]
        self.rejected_count: int = metadata["rejected_count"]
        self.error_message: str = metadata["error"]
        self.form: str = metadata["form"]
        """For commands: SETPOINTS, TRAJECTORIES or VELOCITIES."""
        self.repeats: Ints = np.array(metadata["repeats"], dtype=np.int64).reshape(-1, 2)
        """For a camera: [N, 2] first and last capture times of each run of identical images."""
        self._dtype = np.uint8 if len(self.shape) == 3 else np.float64

    def read_times(self) -> tuple[Ints, Ints]:
        """Read the capture and arrival times in ns. A command's capture time is its due time."""
        capture_ns, arrival_ns = np.fromfile(f"{self.stem}.times", np.int64).reshape(-1, 2).T
        return capture_ns, arrival_ns

    def read_values(self, start: int = 0, stop: int | None = None) -> Array:
        size = int(np.prod(self.shape))
        count = (self.count if stop is None else stop) - start
        offset = start * size * np.dtype(self._dtype).itemsize
        flat = np.fromfile(f"{self.stem}.values", self._dtype, count * size, offset=offset)
        return flat.reshape(count, *self.shape)


class DecodedBag:
    def __init__(self, bag_path: Path, directory: Path, cameras: Mapping[str, Path]) -> None:
        """`cameras` has each camera's cache entry, and `directory` is that of all other series."""
        metadata = json.loads((directory / INDEX_FILE).read_text())
        self.path = bag_path
        self.series: dict[str, Series] = {}
        for name, camera_directory in cameras.items():
            entry, *_ = json.loads((camera_directory / INDEX_FILE).read_text())["series"].values()
            self.series[name] = Series(camera_directory / "0", entry)
        entries = enumerate(metadata["series"].items())
        self.series |= {name: Series(directory / str(i), entry) for i, (name, entry) in entries}
        self.spans = [EpisodeSpan(*span) for span in metadata["spans"]]
        self.topics: list[str] = metadata["topics"]
        self.topic_types: dict[str, str] = metadata["topic_types"]
        self.real_time_factor: float = metadata["real_time_factor"]
        self.lost_count: int = metadata["lost"]
        self.is_damaged: bool = metadata["damaged"]


def decode_bag(robot: Robot, bag: Bag, cache: Path | None = None) -> DecodedBag:
    """Decode `bag`, or load it from `cache`, which defaults to the user's decode cache.

    Images dominate the cost, so each camera has an entry that depends only on its own settings.
    """
    streams, commands = _apply_recorded_bias(robot, bag), create_command_readers(robot)
    traces = {get_trace_series_name(name): MotionTraceReader(name) for name in robot.arms}
    root = cache or get_cache_directory("bags")

    def get_entry(settings: object, names: Sequence[str]) -> Path:
        biases_s = [streams[name].stamp_bias_s for name in names]
        return root / get_entry_name(bag, __name__, settings, biases_s)

    cameras = {
        name: get_entry(stream.decoding_settings, [name])
        for name, stream in robot.streams.items()
        if stream.is_camera
    }
    others = sorted(streams.keys() - cameras.keys())
    settings = {name: robot.streams[name].decoding_settings for name in others}
    command_keys = {name: reader.key for name, reader in commands.items()}
    shared_entry = get_entry([settings, command_keys, sorted(traces)], others)

    def write_missing(directories: Mapping[Path, Path]) -> None:
        entries = dict.fromkeys([*others, *commands, *traces], shared_entry) | cameras
        missing = {name: directories[path] for name, path in entries.items() if path in directories}
        write_decoded_series(
            bag,
            {name: stream for name, stream in streams.items() if name in missing},
            {**commands, **traces} if shared_entry in directories else {},
            missing,
        )

    ensure_cache_entries([shared_entry, *cameras.values()], write_missing)
    return DecodedBag(bag.path, shared_entry, cameras)


def _apply_recorded_bias(robot: Robot, bag: Bag) -> dict[str, Stream]:
    """Return the streams with the bag's own `stamp_bias_s`, which can differ at every launch."""
    streams = dict(robot.streams)
    if (bag.path / ROBOT_FILE).is_file():
        recorded = load_robot(bag.path / ROBOT_FILE).streams.values()
        calibrated = (s for s in recorded if "stamp_bias_s" in s.model_fields_set)
        biases = {(s.topic, s.stamp): s.stamp_bias_s for s in calibrated}
        for name, stream in streams.items():
            bias_s = biases.get((stream.topic, stream.stamp), stream.stamp_bias_s)
            streams[name] = stream.model_copy(update={"stamp_bias_s": bias_s})
    return streams
