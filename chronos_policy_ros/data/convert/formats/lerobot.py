"""Read LeRobot datasets. Version 2 has files per episode; in version 3 episodes share files."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from chronos_policy_ros.array_types import Array, Ints
from chronos_policy_ros.data.convert.formats.base import (
    MAX_COLUMNS,
    MAX_MISSING_IMAGES,
    BadEpisodeError,
    Column,
    SourceDataset,
    SourceEpisode,
    convert_to_nanoseconds,
    decode_image_buffer,
    make_unnamed_columns,
)
from chronos_policy_ros.data.convert.formats.lerobot_metadata import (
    INFO_PATH,
    EpisodeRows,
    LerobotMetadata,
    resolve_inside,
    to_numpy,
)
from chronos_policy_ros.data.convert.formats.video import (
    VideoSegment,
    iter_video_images,
    read_video_duration_s,
)
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.timing.units import SECOND

INDEX_FEATURES = ("timestamp", "frame_index", "episode_index", "index", "task_index")
# A first timestamp beyond this is a clock's reading, not an offset into a video.
_MAX_OFFSET_NS = 3600 * SECOND


@dataclass(frozen=True)
class _LerobotEpisode(SourceEpisode):
    root: Path
    rows: EpisodeRows
    videos: Mapping[str, VideoSegment]
    rate_hz: float

    def read_arrays(self, keys: Sequence[str]) -> tuple[Array | None, Mapping[str, Array]]:
        if self.rows.error_message:
            raise BadEpisodeError(self.rows.error_message)
        table = _read_columns(self.rows.path, ("timestamp", *keys)).take(self._find_row_indices())
        stamps = to_numpy(table["timestamp"]) if "timestamp" in table.column_names else None
        return stamps, {key: to_numpy(table[key]) for key in keys}

    def read_images(self, camera: str, times_ns: Ints) -> Iterator[Array]:
        if camera in self.videos:
            return iter_video_images(self.videos[camera], self._read_offsets_ns())
        return map(self._decode_image, self._iter_image_cells(camera))

    def describe_unused_video(self, cameras: Sequence[str]) -> str:
        for camera in filter(self.videos.__contains__, cameras):
            segment, offsets_s = self.videos[camera], self._read_offsets_ns() / SECOND
            duration_s = min(segment.end_s, read_video_duration_s(segment.path)) - segment.start_s
            used_s = max(offsets_s[-1], (len(offsets_s) - 1) / self.rate_hz) + 1 / self.rate_hz
            if (duration_s - used_s) * self.rate_hz > MAX_MISSING_IMAGES + 0.5:
                return (
                    f"{camera} outlasts the rows by {duration_s - used_s:.2f} s. Frames are paired "
                    "by `timestamp`, which is wrong if it was reset after rows were removed"
                )
        return ""

    def _read_offsets_ns(self) -> Ints:
        """Return each row's time in the episode's videos, which --fps does not change."""
        stamps, _ = self.read_arrays(())
        if stamps is not None:
            with suppress(BadEpisodeError):
                times_ns = convert_to_nanoseconds(stamps)
                return times_ns if times_ns[0] < _MAX_OFFSET_NS else times_ns - times_ns[0]
        return np.round(np.arange(self.rows.row_count) * SECOND / self.rate_hz).astype(np.int64)

    def _find_row_indices(self) -> Ints:
        episode_indices = _read_columns(self.rows.path, ("episode_index",))["episode_index"]
        return np.flatnonzero(to_numpy(episode_indices) == self.rows.episode_index)

    def _iter_image_cells(self, camera: str) -> Iterator[Any]:
        """Yield the episode's cells, reading only its row groups, in small batches."""
        rows, start = self._find_row_indices(), 0
        with pq.ParquetFile(self.rows.path) as file:
            for group in range(file.num_row_groups):
                end = start + file.metadata.row_group(group).num_rows
                if start <= rows[-1] and rows[0] < end:
                    for batch in file.iter_batches(32, [group], [camera], use_threads=False):
                        indices = rows[(rows >= start) & (rows < start + len(batch))] - start
                        yield from batch.column(0).take(indices).to_pylist()
                        start += len(batch)
                        if start > rows[-1]:
                            return
                start = end

    def _decode_image(self, cell: Any) -> Array:
        if cell is None:
            raise BadEpisodeError("an image is missing")
        return decode_image_buffer(
            cell["bytes"] or resolve_inside(self.root, cell["path"]).read_bytes()
        )


def open_lerobot(root: Path) -> SourceDataset:
    _read_columns.cache_clear()
    info = json.loads((root / INFO_PATH).read_text(encoding="utf-8"))
    version = str(info["codebase_version"])
    if not version.startswith(("v2.", "v3.")):
        raise ChronosError(
            f"{root} is a LeRobot {version} dataset. Convert it to v2.1 or v3.0 with LeRobot first."
        )
    rate_hz = float(info["fps"])
    if not rate_hz > 0:
        raise ChronosError(f"`fps` in {root / INFO_PATH} is {rate_hz:g}. Set the dataset's rate.")
    metadata = LerobotMetadata(root, info)
    columns, cameras, videos = {}, [], {}
    for key, feature in info["features"].items():
        dtype, width = feature["dtype"], int(np.prod(feature["shape"]))
        if dtype in ("video", "image"):
            cameras.append(key)
        if dtype == "video":
            videos[key] = metadata.locate_videos(key)
        is_numeric = dtype.startswith(("float", "int", "uint", "bool"))
        if is_numeric and key not in INDEX_FEATURES and width <= MAX_COLUMNS:
            columns[key] = _parse_column_names(key, feature.get("names"), width)
    paths = [segment.path for segments in videos.values() for segment in segments.values()]
    if paths and not any(map(Path.is_file, paths)) and (other := next(root.rglob("*.mp4"), None)):
        raise ChronosError(
            f"`video_path` in {root / INFO_PATH} gives paths such as {paths[0]}, but the videos "
            f"have paths such as {other}. Correct the template."
        )
    episodes = []
    for index, rows in metadata.rows.items():
        segments = {key: videos[key][index] for key in videos if index in videos[key]}
        name, prompt = f"episode {index}", metadata.prompts[index]
        episodes.append(_LerobotEpisode(name, index, prompt, root, rows, segments, rate_hz))
    return SourceDataset(
        f"LeRobot {version}", episodes, columns, cameras, rate_hz, decisions=metadata.decisions
    )


def _parse_column_names(key: str, names: Any, width: int) -> list[Column]:
    """Parse `names`: a list, a list of lists, or lists by group, such as {"motors": [...]}."""
    if isinstance(names, dict):
        names = [group if isinstance(group, list) else name for name, group in names.items()]
    flattened = []
    for item in names if isinstance(names, list) else []:
        flattened += item if isinstance(item, list) else [item]
    if len(flattened) != width:
        return make_unnamed_columns(key, width)
    return [Column(key, index, str(name)) for index, name in enumerate(flattened)]


@lru_cache(maxsize=3)
def _read_columns(path: Path, keys: tuple[str, ...]) -> Any:
    """Read Parquet columns. Cached, since consecutive episodes often share a file."""
    with pq.ParquetFile(path) as file:
        return file.read(list(keys), use_threads=False)
