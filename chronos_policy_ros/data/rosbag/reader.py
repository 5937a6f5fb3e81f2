"""Finding and reading bags: one file, or a directory of split files with optional metadata."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import zstandard
from rosbags.serde import SerdeError
from rosbags.typesys import Stores, TypesysError, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from chronos_policy_ros import serialization
from chronos_policy_ros.data.rosbag.real_time_factor import RealTimeFactorEstimator
from chronos_policy_ros.data.rosbag.storage import (
    CORRUPTION_ERRORS,
    BagChannel,
    BagRecord,
    read_storage,
    read_time_range,
)
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.timing.units import MS

ROBOT_FILE = "robot.yaml"
_FILE_NAME = re.compile(r"(?P<base>.*?)(_(?P<part>\d+))?\.(?P<ext>mcap|db3|bag)(\.zstd|\.active)?")
# Since ROS 2 Lyrical, the files of a bag are named PART_BASE_DATE-TIME.
_DATED_STEM = re.compile(r"(?P<part>\d+)_(?P<base>.*)_\d{4}_\d\d_\d\d-\d\d_\d\d_\d\d\.")
# A recorder drops no messages when it splits a bag, so the gap between two files is short.
_MAX_GAP_NS = 500 * MS


class UndecodableError(ChronosError):
    pass


class Bag:
    """One bag. `read_records` fills the public attributes other than `path` and `files`."""

    def __init__(self, path: Path, files: Sequence[Path]) -> None:
        self.path, self.files = path, files
        self.channels: dict[str, BagChannel] = {}
        self.counts: Counter[str] = Counter()
        self.damaged_files: list[Path] = []
        self.real_time_factor = 1.0
        self._typestores: dict[BagChannel, Typestore | None] = {}

    @property
    def topic_types(self) -> dict[str, str]:
        return {topic: channel.type for topic, channel in self.channels.items()}

    def read_records(self) -> Iterator[BagRecord]:
        self.counts.clear()
        self.damaged_files.clear()
        estimator = RealTimeFactorEstimator()
        for file in self.files:
            try:
                for item in read_storage(file):
                    if isinstance(item, BagChannel):
                        self.channels.setdefault(item.topic, item)
                    else:
                        self.counts[item.channel.topic] += 1
                        with suppress(UndecodableError):
                            estimator.add_record(item, self.deserialize_record)
                        yield item
            except CORRUPTION_ERRORS:
                self.damaged_files.append(file)
            except OSError as error:
                raise ChronosError(f"Cannot read {file}: {error.strerror or error}.") from error
        self.real_time_factor = estimator.estimate_factor()
        if self.damaged_files and not self.channels:
            raise ChronosError(
                f"{self.damaged_files[0]} is not a readable MCAP, SQLite or ROS 1 bag. "
                "Check that it was copied whole."
            )

    def deserialize_record(self, record: BagRecord) -> Any:
        channel, data = record.channel, record.data
        if channel not in self._typestores:
            self._typestores[channel] = _make_typestore(channel)
        store = self._typestores[channel]
        if store is None:
            raise UndecodableError(
                f"the bag has no usable definition of {channel.type} in '{channel.serialization}'."
            )
        try:
            if channel.serialization == "ros1":
                return store.deserialize_ros1(data, channel.type)
            if data.startswith(zstandard.FRAME_HEADER):
                data = zstandard.decompress(data)
            return store.deserialize_cdr(data, channel.type)
        except (SerdeError, zstandard.ZstdError, KeyError) as error:
            raise UndecodableError(f"a message is not a valid {channel.type}.") from error

    def read_declared_counts(self) -> dict[str, int]:
        """Return the message count per topic in `metadata.yaml`, or {} if it is unreadable."""
        try:
            rows = _read_metadata(self.path)["topics_with_message_count"]
            return {row["topic_metadata"]["name"]: int(row["message_count"]) for row in rows}
        except (KeyError, TypeError, ValueError):
            return {}

    def count_lost_messages(self) -> dict[str, int]:
        """Return the number of messages per topic that were declared but not read."""
        return dict(Counter(self.read_declared_counts()) - self.counts)


def _make_typestore(channel: BagChannel) -> Typestore | None:
    if channel.serialization not in ("cdr", "ros1"):
        return None
    # chronos_msgs types gain fields, so a bag is read with its embedded definitions.
    is_chronos_type = channel.type.startswith("chronos_msgs/") and channel.definition
    if (
        channel.serialization == "cdr"
        and channel.type in serialization.TYPESTORE.types
        and not is_chronos_type
    ):
        return serialization.TYPESTORE
    if not channel.definition:
        return None
    store = get_typestore(Stores.EMPTY)
    try:
        store.register(get_types_from_msg(channel.definition, channel.type))
    except (TypesysError, AssertionError):
        return None
    return store


def find_bags(paths: Sequence[Path]) -> list[Bag]:
    """Return the bags at or below `paths`, without duplicates."""
    bags: dict[Path, Bag] = {}
    for path in paths:
        if not path.exists():
            raise ChronosError(f"{path} does not exist. Name a bag, or a directory of bags.")
        matches = _find_bags_at(path)
        if not matches:
            raise ChronosError(f"{path} holds no .mcap, .db3 or .bag file. Name a bag.")
        bags |= {bag.files[0].resolve(): bag for bag in matches}
    return list(bags.values())


def find_single_bag(path: Path) -> Bag:
    first, *others = find_bags([path])
    if others:
        raise ChronosError(f"{path} holds {len(others) + 1} bags. Name one, such as {first.path}.")
    return first


def _find_bags_at(path: Path) -> list[Bag]:
    if path.is_file():
        if path.name == "metadata.yaml":
            return _find_bags_at(path.parent)
        return [Bag(path, [path])] if _FILE_NAME.fullmatch(path.name) else []
    children = [child for child in path.iterdir() if not child.name.startswith(".")]
    children.sort(key=_get_sort_key)
    files: dict[str, Path] = {}
    for child in children:
        if child.is_file() and _FILE_NAME.fullmatch(child.name):
            # A file and its compressed copy may both exist.
            files.setdefault(_strip_zstd(child.name), child)
    # Reading the metadata dominates the time, and a single file does not need it.
    listed_names = _read_listed_names(path) if len(files) > 1 else []
    declared = [files.pop(name) for name in listed_names if name in files]
    groups = [group for series in _split_series(files.values()) for group in _group_by_time(series)]
    bags = [Bag(path, declared)] if declared else []
    bags += [Bag(path if len(groups) == 1 and not declared else g[0], g) for g in groups]
    return bags + [bag for child in children if child.is_dir() for bag in _find_bags_at(child)]


def _get_sort_key(path: Path) -> tuple[str, str]:
    """Sort `episode_0003` after `take_0002`: the recorder numbers both names in one sequence."""
    return re.sub(r"^episode_(?=\d{4}$)", "take_", path.name), path.name


def _split_series(files: Iterable[Path]) -> list[list[Path]]:
    """Group the files whose names differ only in their part number and date, sorted by part."""
    series: dict[tuple[str, str], list[tuple[int, Path]]] = {}
    for file in files:
        match = _FILE_NAME.fullmatch(file.name)
        assert match
        stem = _DATED_STEM.match(file.name) or match
        # ROS 1 has no bag directories: demo_1.bag and demo_2.bag are two bags.
        base = file.name if match["ext"] == "bag" else stem["base"]
        series.setdefault((base, match["ext"]), []).append((int(stem["part"] or -1), file))
    return [[file for _, file in sorted(parts)] for parts in series.values()]


def _group_by_time(files: list[Path]) -> list[list[Path]]:
    """Group numbered files that no `metadata.yaml` lists into runs that are contiguous in time."""
    if len(files) < 2:
        return [files]
    groups: list[list[Path]] = []
    end_ns = None
    for file in files:
        times_ns = read_time_range(file)
        # The last file of a recorder that was killed may be empty.
        if groups and (times_ns is None or (end_ns and abs(times_ns[0] - end_ns) < _MAX_GAP_NS)):
            groups[-1].append(file)
        else:
            groups.append([file])
        end_ns = times_ns[1] if times_ns else end_ns
    return groups


def _read_metadata(directory: Path) -> Any:
    """Return the contents of `metadata.yaml`, or {} if it is unreadable."""
    try:
        return YAML(typ="safe").load(directory / "metadata.yaml")["rosbag2_bagfile_information"]
    except (OSError, YAMLError, KeyError, TypeError, ValueError):
        return {}


def _read_listed_names(directory: Path) -> list[str]:
    try:
        paths = _read_metadata(directory)["relative_file_paths"]
        return [_strip_zstd(Path(path).name) for path in paths]
    except (KeyError, TypeError):
        return []


def _strip_zstd(name: str) -> str:
    return name.removesuffix(".zstd")
