"""The common form of all source formats: episodes of arrays and images, one row per step."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np

from chronos_policy_ros.array_types import Array, Floats, Ints
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.timing.units import SECOND

MAX_COLUMNS = 4096
# Encoders can drop the last one or two frames of a video.
MAX_MISSING_IMAGES = 2
_BLOCK_BYTES = 32 * 2**20


class BadEpisodeError(ChronosError):
    """One episode cannot be converted. It is skipped, and the conversion continues."""


class Column(NamedTuple):
    key: str
    """The key of the array that contains the column."""
    column_index: int
    name: str = ""
    role: str = ""
    """Inferred tokens that supplement `name`, such as "arm2 gripper"."""


class EpisodeTable(NamedTuple):
    times_ns: Ints
    arrays: Mapping[str, Floats]
    """Each array is [rows, columns]."""


@dataclass(frozen=True)
class SourceEpisode(ABC):
    """Holds no open file, so that it can be sent to a worker process."""

    name: str
    episode_index: int
    """The episode's number in the source, which can have gaps."""
    prompt: str

    @abstractmethod
    def read_arrays(self, keys: Sequence[str]) -> tuple[Array | None, Mapping[str, Array]]:
        """Return the timestamps (None if the format has none) and the arrays named by `keys`."""

    @abstractmethod
    def read_images(self, camera: str, times_ns: Ints) -> Iterator[Array]:
        """Yield one uint8 BGR image for each row."""

    def describe_unused_video(self, cameras: Sequence[str]) -> str:
        """Return a message if a video of `cameras` outlasts the rows, and otherwise ""."""
        return ""


@dataclass(frozen=True)
class SourceDataset:
    format: str
    episodes: Sequence[SourceEpisode]
    columns: Mapping[str, Sequence[Column]]
    """The columns of each numeric array."""
    cameras: Sequence[str]
    rate_hz: float
    """Used for episodes without usable timestamps."""
    rate_is_assumed: bool = False
    handheld: bool = False
    """Whether poses were tracked in a coordinate frame that differs between scenes."""
    decisions: Sequence[str] = ()
    """The corrections made to its metadata."""


def make_unnamed_columns(key: str, width: int) -> list[Column]:
    return [Column(key, index) for index in range(width)]


def parse_episode_indices(names: Sequence[str]) -> list[int]:
    """Return the last number in each name if those are unique, and otherwise the names' indices."""
    matches = [re.search(r"(\d+)\D*$", name) for name in names]
    indices = [int(match[1]) for match in matches if match]
    return indices if len(set(indices)) == len(names) else list(range(len(names)))


def classify_arrays(arrays: Mapping[str, Any]) -> tuple[dict[str, list[Column]], list[str]]:
    """Split arrays, by `shape` and `dtype`, into numeric columns and camera keys."""
    columns, cameras = {}, []
    for key, array in arrays.items():
        if array.dtype.kind not in "fiub":
            continue
        if len(array.shape) == 4 and {array.shape[1], array.shape[3]} & {1, 3, 4}:
            cameras.append(key)
        elif array.shape and 0 < (width := int(np.prod(array.shape[1:]))) <= MAX_COLUMNS:
            columns[key] = make_unnamed_columns(key, width)
    return columns, cameras


def read_episode_table(
    episode: SourceEpisode, keys: Sequence[str], rate_hz: float, *, restamp: bool
) -> EpisodeTable:
    """Read the arrays `keys`. With `restamp` or no timestamps, space the rows at `rate_hz`."""
    stamps, arrays = episode.read_arrays(keys)
    lengths = {len(array) for array in arrays.values()}
    if len(lengths) > 1:
        raise BadEpisodeError(f"its arrays differ in length: {sorted(lengths)} rows")
    row_count = lengths.pop()
    if row_count < 2:
        raise BadEpisodeError("it has fewer than two rows")
    matrices = {
        key: np.asarray(array, float).reshape(row_count, -1) for key, array in arrays.items()
    }
    if stamps is None or restamp:
        return EpisodeTable(
            np.round(np.arange(row_count) * SECOND / rate_hz).astype(np.int64), matrices
        )
    return EpisodeTable(convert_to_nanoseconds(stamps), matrices)


def convert_to_nanoseconds(timestamps: Array) -> Ints:
    """Convert stamps in s, ms, us or ns, inferring the unit from their median interval."""
    stamps = np.asarray(timestamps, float).reshape(len(timestamps), -1)[:, 0]
    intervals, is_newest = np.diff(stamps), stamps[1:] > np.maximum.accumulate(stamps)[:-1]
    if not np.isfinite(stamps).all() or is_newest.mean() < 0.9:
        raise BadEpisodeError("its timestamps do not increase. Pass --fps to replace them")
    unit_ns = SECOND
    while unit_ns > 1 and np.median(intervals) * unit_ns > 2 * SECOND:
        unit_ns //= 1000
    times_ns: Ints = np.round(stamps * unit_ns).astype(np.int64)
    return times_ns


def decode_image_buffer(data: bytes) -> Array:
    """Decode a JPEG or PNG buffer, which may be padded with zeros."""
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR) if data else None
    if pixels is None:
        raise BadEpisodeError("an image cannot be decoded")
    return pixels


def iter_array_images(array: Any, start: int, stop: int) -> Iterator[Array]:
    """Yield rows `start` to `stop` of an on-disk RGB array as BGR images, reading in blocks."""
    rows_per_block = max(_BLOCK_BYTES // (int(np.prod(array.shape[1:])) * array.dtype.itemsize), 1)
    for block_start in range(start, stop, rows_per_block):
        block = array[block_start : min(block_start + rows_per_block, stop)]
        if block.shape[3] > 4:
            block = block.transpose(0, 2, 3, 1)
        if block.dtype.kind == "f" and block.max(initial=0) <= 1:
            block = block * 255
        conversion = cv2.COLOR_GRAY2BGR if block.shape[3] == 1 else cv2.COLOR_RGB2BGR
        for image in block:
            yield cv2.cvtColor(cv2.convertScaleAbs(np.ascontiguousarray(image)), conversion)
