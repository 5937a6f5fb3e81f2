"""Locate each LeRobot episode's rows and video segments, checking the metadata against the files.

Scripts that merge, trim or delete episodes often leave `meta/episodes` stale.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from chronos_policy_ros.array_types import Array
from chronos_policy_ros.data.convert.formats.base import MAX_MISSING_IMAGES, BadEpisodeError
from chronos_policy_ros.data.convert.formats.video import VideoSegment, read_video_duration_s
from chronos_policy_ros.errors import ChronosError

INFO_PATH = "meta/info.json"
_Record = Mapping[str, Any]
_DEFAULT_CHUNK_SIZE = 1000


class EpisodeRows(NamedTuple):
    """The rows of one data file that have the same `episode_index`."""

    path: Path
    episode_index: int
    row_count: int = 0
    task_indices: Sequence[int] = ()
    error_message: str = ""
    """Why the episode cannot be read; empty if it can."""


class LerobotMetadata:
    """`rows` and `prompts` are keyed by episode index. `decisions` describes each correction."""

    def __init__(self, root: Path, info: Mapping[str, Any]) -> None:
        self._root, self._info = root, info
        self._tolerance_s = (MAX_MISSING_IMAGES + 0.5) / info["fps"]
        self._is_v2 = info["codebase_version"].startswith("v2.")
        self.decisions: list[str] = []
        records = self._read_table("episodes", "episodes/**/*.parquet")
        # As in LeRobot, the last record of an index replaces the earlier ones.
        self._records = dict(sorted({int(row["episode_index"]): row for row in records}.items()))
        self.rows = self._locate_rows()
        self.prompts = self._read_prompts()

    def locate_videos(self, camera: str) -> dict[int, VideoSegment]:
        """Return each listed episode's segment of the videos of `camera`."""
        prefix, segments = f"videos/{camera}", {}
        for index, record in self._records.items():
            name = self._format_path("video_path", record, prefix, video_key=camera)
            # A dataset that was converted back to version 2 can retain the former ranges.
            ranges = {} if self._is_v2 and "{episode_index" in self._info["video_path"] else record
            start_s = float(ranges.get(f"{prefix}/from_timestamp") or 0)
            end_s = float(ranges.get(f"{prefix}/to_timestamp") or 0)
            segments[index] = VideoSegment(
                _find_video(self._root, name), start_s, end_s if end_s > start_s else math.inf
            )
        if "{episode_index" in self._info["video_path"]:
            return segments
        for index, segment in segments.items():
            if segment.end_s == math.inf:
                duration_s = self.rows[index].row_count / self._info["fps"]
                segments[index] = segment._replace(end_s=segment.start_s + duration_s)
        errors = self._find_range_errors(segments)
        if errors and (repaired := self._fit_segments_to_files(camera, segments)):
            index = min(errors)
            self.decisions.append(
                f"In episode {index}, {errors[index]}. The episodes' durations fill the videos of "
                f"{camera} exactly, so they are read from those in order."
            )
            segments, errors = repaired, {}
        for group in _group_by_file(segments).values():
            for index, following in pairwise(group):
                segments[index] = segments[index]._replace(limit_s=segments[following].start_s)
        return segments | {i: segments[i]._replace(error_message=errors[i]) for i in errors}

    def _read_table(self, name: str, parquet_pattern: str) -> list[_Record]:
        """Read version 2's `meta/NAME.jsonl` or version 3's Parquet files, without statistics."""
        json_path = self._root / f"meta/{name}.jsonl"
        paths = sorted(self._root.glob(f"meta/{parquet_pattern}"))
        if json_path.is_file() and (not paths or self._is_v2):
            lines = json_path.read_text(encoding="utf-8").split("\n")
            return [json.loads(line) for line in lines if line.strip()]
        records = []
        for path in paths:
            with pq.ParquetFile(path) as file:
                keys = [key for key in file.schema_arrow.names if not key.startswith("stats/")]
                records += file.read(keys).to_pylist()
        return records

    def _format_path(self, template_key: str, record: _Record, prefix: str, **fields: Any) -> str:
        """Fill a path template of meta/info.json. Either version's fields are accepted."""
        index = int(record["episode_index"])
        chunk_index = index // (self._info.get("chunks_size") or _DEFAULT_CHUNK_SIZE)
        fields |= {"episode_index": index, "episode_chunk": chunk_index, "chunk_index": chunk_index}
        for name in ("chunk_index", "file_index"):
            if record.get(f"{prefix}/{name}") is not None:
                fields[name] = int(record[f"{prefix}/{name}"])
        template: Any = self._info.get(template_key)
        try:
            return str(template.format(**fields))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ChronosError(
                f"`{template_key}` in {self._root / INFO_PATH} is {template!r:.200}. Write a path "
                f"whose only fields are {', '.join(f'{{{name}}}' for name in fields)}."
            ) from error

    def _locate_rows(self) -> dict[int, EpisodeRows]:
        """Find each episode's rows. LeRobot loads every data file, whichever one is listed."""
        listed_paths = {
            index: resolve_inside(self._root, self._format_path("data_path", record, "data"))
            for index, record in self._records.items()
        }
        paths = sorted({*listed_paths.values(), *self._root.glob("data/**/*.parquet")})
        contents = {path: _read_episode_rows(path) for path in paths}
        located = {}
        if "{episode_index" in self._info["data_path"]:
            # The file name pairs the rows with the video, also if the files were renumbered.
            for index, path in listed_paths.items():
                if len(contents[path]) == 1:
                    (located[index],) = contents.pop(path)
        candidates: dict[int, list[EpisodeRows]] = {index: [] for index in listed_paths}
        for file_rows in contents.values():
            for rows in file_rows:
                candidates.setdefault(rows.episode_index, []).append(rows)
        for index in candidates.keys() - located.keys():
            located[index] = self._select_rows(index, candidates[index], listed_paths.get(index))
        for index, rows in sorted(located.items()):
            is_stale = rows.path != listed_paths.get(index) or rows.episode_index != index
            if (is_stale or len(candidates[index]) > 1) and not rows.error_message:
                self.decisions.append(
                    f"The metadata disagrees with the data files, first in episode {index}. It is "
                    f"read from the rows of {rows.path} with episode_index {rows.episode_index}."
                )
                break
        return dict(sorted(located.items()))

    def _select_rows(
        self, index: int, candidates: Sequence[EpisodeRows], listed_path: Path | None
    ) -> EpisodeRows:
        if listed_path is None:
            return candidates[0]._replace(error_message="meta/episodes does not list it")
        if not candidates:
            message = f"{listed_path} is missing. Check `data_path` in {INFO_PATH} and the download"
            return EpisodeRows(listed_path, index, 0, (), "" if listed_path.is_file() else message)
        length = self._records[index].get("length")
        for rows in candidates:
            if len(candidates) == 1 or (rows.path, rows.row_count) == (listed_path, length):
                return rows
        message = f"both {candidates[0].path} and {candidates[1].path} have rows with its index"
        return candidates[0]._replace(error_message=message)

    def _read_prompts(self) -> dict[int, str]:
        """Return each episode's tasks, one on a line. LeRobot takes them from the rows."""
        tasks = {
            row["task_index"]: row.get("task", row.get("__index_level_0__"))
            for row in self._read_table("tasks", "tasks.parquet")
        }
        prompts = {}
        for index, rows in self.rows.items():
            texts = [tasks.get(task_index) for task_index in rows.task_indices]
            if not texts or not all(isinstance(text, str) for text in texts):
                texts = self._records.get(index, {}).get("tasks") or []
            prompts[index] = texts if isinstance(texts, str) else "\n".join(map(str, texts))
        return prompts

    def _find_range_errors(self, segments: Mapping[int, VideoSegment]) -> dict[int, str]:
        """Return a message for each episode whose time range contradicts another or its file."""
        errors: dict[int, str] = {}
        for path, group in _group_by_file(segments).items():
            try:
                duration_s = read_video_duration_s(path)
            except BadEpisodeError as error:
                errors |= dict.fromkeys(group, str(error))
                continue
            # A truncated file invalidates only its last ranges, but an offset all of them.
            is_offset = segments[group[0]].start_s > self._tolerance_s
            overruns = [i for i in group if segments[i].end_s > duration_s + self._tolerance_s]
            for index in group if overruns and is_offset else overruns:
                errors[index] = f"the ranges in meta/episodes overrun the end of {path}"
            latest = group[0]
            for index in group[1:]:
                if segments[latest].end_s > segments[index].start_s + self._tolerance_s:
                    message = f"the ranges of episodes {latest} and {index} overlap in {path}"
                    errors |= dict.fromkeys((latest, index), message)
                if segments[index].end_s > segments[latest].end_s:
                    latest = index
        return errors

    def _fit_segments_to_files(
        self, camera: str, segments: Mapping[int, VideoSegment]
    ) -> dict[int, VideoSegment] | None:
        """Concatenate the episodes as LeRobot writes them. Return None unless each file is full."""
        pattern = re.sub(r"\{.*?\}", "*", self._info["video_path"].replace("{video_key}", camera))
        remaining, fitted = list(segments)[::-1], {}
        for path in sorted(self._root.glob(pattern)):
            try:
                start_s, duration_s = 0.0, read_video_duration_s(path)
            except BadEpisodeError:
                return None
            while remaining and start_s < duration_s - self._tolerance_s:
                index = remaining.pop()
                end_s = start_s + segments[index].end_s - segments[index].start_s
                fitted[index], start_s = VideoSegment(path, start_s, end_s), end_s
            if abs(start_s - duration_s) > 0.5 / self._info["fps"]:
                return None
        return None if remaining else fitted


def resolve_inside(root: Path, name: str) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise BadEpisodeError(f"{root} names {name}, which is outside it. Correct its metadata")
    return root / name


def _read_episode_rows(path: Path) -> list[EpisodeRows]:
    """List a data file's episodes. An unreadable file has none, and is reported when converted."""
    try:
        with pq.ParquetFile(path) as file:
            table = file.read(["episode_index", "task_index"], use_threads=False)
    except (OSError, pa.ArrowException):
        return []
    columns = {key: to_numpy(table[key]).ravel().tolist() for key in table.column_names}
    indices = columns.get("episode_index", [])
    tasks: dict[int, list[int]] = {}
    for index, task in dict.fromkeys(zip(indices, columns.get("task_index", []), strict=False)):
        tasks.setdefault(index, []).append(task)
    counts = Counter(indices).items()
    return [EpisodeRows(path, int(index), count, tasks.get(index, ())) for index, count in counts]


def to_numpy(column: Any) -> Array:
    """Convert an Arrow column of numbers or nested lists to a [rows, columns] array."""
    values = column.combine_chunks()
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    while pa.types.is_nested(values.type):
        values = values.flatten()
    flattened: Array = values.to_numpy(zero_copy_only=False)
    return flattened.reshape(len(column), -1) if len(column) else flattened


def _group_by_file(segments: Mapping[int, VideoSegment]) -> dict[Path, list[int]]:
    """Return the episode indices of each file, ordered by start time."""
    groups: dict[Path, list[int]] = {}
    for index in sorted(segments, key=lambda index: segments[index].start_s):
        groups.setdefault(segments[index].path, []).append(index)
    return groups


def _find_video(root: Path, name: str) -> Path:
    """Return a video's path. Uploaders rename the top directory, so search its siblings too."""
    path = resolve_inside(root, name)
    top_directory, *remainder = Path(name).parts
    if remainder and not (root / top_directory).exists():
        for directory in sorted(root.iterdir()):
            candidate = directory.joinpath(*remainder)
            if candidate.parent.is_dir() and directory.name not in ("data", "meta"):
                return candidate
    return path
