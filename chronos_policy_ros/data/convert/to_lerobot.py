"""Convert rosbag episodes to LeRobot v3.0, with a data file and a video per camera for each."""

import json
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from chronos_policy_ros.array_types import Array, Ints
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.console import track_progress
from chronos_policy_ros.data.convert.formats.lerobot import INDEX_FEATURES
from chronos_policy_ros.data.convert.formats.lerobot_metadata import INFO_PATH
from chronos_policy_ros.data.convert.output_directory import (
    ConversionResult,
    make_no_episodes_error,
    stage_output,
)
from chronos_policy_ros.data.convert.resampling import (
    ACTION,
    STATE,
    ResampledEpisode,
    ResamplingSettings,
    estimate_camera_rate_hz,
    get_cameras,
    get_column_names,
    group_streams,
    resample_bag,
)
from chronos_policy_ros.data.decoding.cache import use_cache
from chronos_policy_ros.data.rosbag.reader import ROBOT_FILE, Bag, find_bags
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.parallel import map_parallel
from chronos_policy_ros.runtime.adapters.policy_config import (
    DATASET_POLICY_FILE,
    VERSION,
    CameraMapping,
    PolicyFile,
)

_FILES_PER_CHUNK = 1000
_FILE_PATTERN = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_DATA_PATH = f"data/{_FILE_PATTERN}.parquet"
_VIDEO_PATH = f"videos/{{video_key}}/{_FILE_PATTERN}.mp4"
_CAMERA_PREFIX = "observation.images."
_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_Statistics = dict[str, Array]


def convert_to_lerobot(
    source: Path,
    output_directory: Path,
    config: Path | None,
    fps: float | None,
    task: str,
    shrink: bool = False,
    extra_state: Sequence[str] = (),
) -> ConversionResult:
    """Convert the bags in `source`.

    `config` defaults to the first bag's robot file, and `fps` to the fastest camera's rate. A
    non-empty `task` replaces every episode's prompt. With `shrink`, videos have the robot file's
    crop and size. `extra_state` names the streams to append to `observation.state`.
    """
    if fps is not None and fps != round(fps):
        raise ChronosError(f"LeRobot needs an integer rate. Pass --fps {round(fps) or 1}.")
    bags = find_bags([source])
    robot = load_robot(config or _get_recorded_robot_file(bags[0]))
    groups, skipped = group_streams(robot, extra_state), {}
    with use_cache(), stage_output(output_directory, source, last="meta") as staging:
        rate_hz = round(fps) if fps else estimate_camera_rate_hz(robot, bags)
        (video_directory := staging / ".videos").mkdir()
        writer = _LerobotWriter(staging, rate_hz, get_column_names(robot, groups))
        settings = ResamplingSettings(robot, groups, rate_hz, shrink, video_directory)
        resample = partial(resample_bag, settings)
        for results in track_progress(
            map_parallel(resample, list(enumerate(bags))), "Writing", len(bags)
        ):
            for name, resampled in results.items():
                if isinstance(resampled, str):
                    skipped[name] = resampled
                elif reason := writer.add_episode(resampled, task or resampled.prompt):
                    skipped[name] = reason
        if not writer.episodes:
            raise make_no_episodes_error(*next(iter(skipped.items())))
        writer.finish()
        policy_file = _build_policy_file(settings, writer.tasks.most_common(1)[0][0], writer.sizes)
        (staging / INFO_PATH).with_name(DATASET_POLICY_FILE).write_text(
            policy_file.text, encoding="utf-8"
        )
        shutil.rmtree(video_directory)
    seconds = (writer.frame_count - len(writer.episodes)) / rate_hz
    decisions = [f"LeRobot v3.0 at {rate_hz} Hz, with nearest samples and absolute actions."]
    decisions += [
        f"LeRobot's policies do not read {key}. To add it to {STATE}, pass `--observe {names[0]}`."
        for key, names in groups.items()
        if key != STATE
    ]
    return ConversionResult(len(writer.episodes), round(seconds, 3), skipped, decisions, {})


def _build_policy_file(
    settings: ResamplingSettings, task: str, sizes: Mapping[str, tuple[int, int]]
) -> PolicyFile:
    """Return the mapping with which a policy trained on the dataset runs on the robot."""
    robot, groups, rate_hz, shrink, _ = settings
    cameras = {}
    for name, stream in get_cameras(robot).items():
        key, crop = _CAMERA_PREFIX + name, stream.crop if shrink else None
        cameras[key] = CameraMapping(stream=name, size=sizes[key], crop=crop)
    inputs = {key: tuple(names) for key, names in get_column_names(robot, groups).items()}
    actions = inputs.pop(ACTION)
    measured = all(arm.labels == "measured" for arm in robot.arms.values())
    return PolicyFile(
        version=VERSION,
        rate_hz=rate_hz,
        prompt=task,
        cameras=cameras,
        inputs=inputs,
        actions=actions,
        labels="measured" if measured else "commands",
    )


def _get_recorded_robot_file(bag: Bag) -> Path:
    if not (bag.path / ROBOT_FILE).is_file():
        raise ChronosError(f"{bag.path} has no {ROBOT_FILE}. Name a robot file with --config.")
    return bag.path / ROBOT_FILE


class _LerobotWriter:
    def __init__(self, root: Path, rate_hz: int, names: Mapping[str, Sequence[str]]) -> None:
        self._root, self._rate_hz, self._names = root, rate_hz, names
        self.tasks: Counter[str] = Counter()
        """The episode count of each task, in the order of `task_index`."""
        self.episodes: list[dict[str, Any]] = []
        self.frame_count = 0
        self._arrays: dict[str, list[Array]] = {}
        self._histograms: dict[str, Ints] = {}
        self.sizes: dict[str, tuple[int, int]] = {}

    def add_episode(self, resampled: ResampledEpisode, task: str) -> str:
        """Write an episode and return "", or return why it does not match the earlier ones."""
        videos = {_CAMERA_PREFIX + name: video for name, video in resampled.videos.items()}
        for key, video in videos.items():
            if self.sizes.setdefault(key, video.size) != video.size:
                return f"{key} is {video.size}, but in the first episode it is {self.sizes[key]}"
        episode_index, row_count = len(self.episodes), len(resampled.arrays["action"])
        self.tasks[task] += 1
        chunk, file = divmod(episode_index, _FILES_PER_CHUNK)
        indices = {"chunk_index": chunk, "file_index": file}
        arrays: dict[str, Array] = {
            key: resampled.arrays[key].astype(np.float32) for key in resampled.arrays
        }
        arrays |= {
            "timestamp": (np.arange(row_count) / self._rate_hz).astype(np.float32),
            "frame_index": np.arange(row_count),
            "episode_index": np.full(row_count, episode_index),
            "index": self.frame_count + np.arange(row_count),
            "task_index": np.full(row_count, list(self.tasks).index(task)),
        }
        table = pa.table({key: _to_arrow_column(values) for key, values in arrays.items()})
        pq.write_table(table, self._make_path(_DATA_PATH.format(**indices)))
        episode = {
            "episode_index": episode_index,
            "tasks": [task],
            "length": row_count,
            "dataset_from_index": self.frame_count,
            "dataset_to_index": self.frame_count + row_count,
            "meta/episodes/chunk_index": 0,
            "meta/episodes/file_index": 0,
        } | {f"data/{field}": value for field, value in indices.items()}
        stats = {key: _compute_statistics(values) for key, values in arrays.items()}
        for key, video in videos.items():
            video.path.rename(self._make_path(_VIDEO_PATH.format(video_key=key, **indices)))
            span = {"from_timestamp": 0.0, "to_timestamp": row_count / self._rate_hz}
            episode |= {f"videos/{key}/{field}": value for field, value in (indices | span).items()}
            stats[key] = _compute_image_statistics(video.histogram, row_count)
            self._histograms[key] = self._histograms.get(key, 0) + video.histogram
        for key, values in arrays.items():
            self._arrays.setdefault(key, []).append(values)
        for key, statistics in stats.items():
            episode |= {f"stats/{key}/{name}": value.tolist() for name, value in statistics.items()}
        self.episodes.append(episode)
        self.frame_count += row_count
        return ""

    def finish(self) -> None:
        episodes_path = f"meta/episodes/{_FILE_PATTERN}.parquet".format(chunk_index=0, file_index=0)
        pq.write_table(pa.Table.from_pylist(self.episodes), self._make_path(episodes_path))
        pq.write_table(_build_tasks_table([*self.tasks]), self._make_path("meta/tasks.parquet"))
        # Quantiles are over all rows: a mean of the episodes' quantiles is too narrow.
        stats = {key: _compute_statistics(np.concatenate(v)) for key, v in self._arrays.items()}
        for key, histogram in self._histograms.items():
            stats[key] = _compute_image_statistics(histogram, self.frame_count)
        text = json.dumps(stats, indent=4, default=np.ndarray.tolist)
        self._make_path("meta/stats.json").write_text(text)
        info = {
            "codebase_version": "v3.0",
            "robot_type": None,
            "fps": self._rate_hz,
            "total_episodes": len(self.episodes),
            "total_frames": self.frame_count,
            "total_tasks": len(self.tasks),
            "chunks_size": _FILES_PER_CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "splits": {"train": f"0:{len(self.episodes)}"},
            "data_path": _DATA_PATH,
            "video_path": _VIDEO_PATH,
            "features": self._build_features(),
        }
        self._make_path(INFO_PATH).write_text(json.dumps(info, indent=4))

    def _build_features(self) -> dict[str, Any]:
        features: dict[str, Any] = {
            key: {"dtype": "float32", "shape": [len(names)], "names": names}
            for key, names in self._names.items()
        }
        for key, (width, height) in self.sizes.items():
            video = {"height": height, "width": width, "channels": 3, "fps": self._rate_hz}
            encoding = {"codec": "h264", "pix_fmt": "yuv420p", "is_depth_map": False}
            features[key] = {
                "dtype": "video",
                "shape": [height, width, 3],
                "names": ["height", "width", "channels"],
                "info": {f"video.{name}": value for name, value in {**video, **encoding}.items()},
            }
        for key in INDEX_FEATURES:
            dtype = "float32" if key == "timestamp" else "int64"
            features[key] = {"dtype": dtype, "shape": [1], "names": None}
        return features

    def _make_path(self, name: str) -> Path:
        (self._root / name).parent.mkdir(parents=True, exist_ok=True)
        return self._root / name


def _to_arrow_column(values: Array) -> Any:
    """Convert to Arrow. LeRobot stores a feature of width 1 as a scalar."""
    if values.size == len(values):
        return pa.array(values.ravel())
    return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])


def _build_tasks_table(tasks: Sequence[str]) -> Any:
    """Build the table as pandas would: LeRobot reads the task texts from its pandas index."""
    keys = ("name", "field_name", "pandas_type", "numpy_type", "metadata")
    rows = (
        ("task_index", "task_index", "int64", "int64", None),
        ("task", "task", "unicode", "object", None),
    )
    columns = [dict(zip(keys, row, strict=True)) for row in rows]
    metadata = {"index_columns": ["task"], "column_indexes": [], "columns": columns}
    arrays = {"task_index": np.arange(len(tasks)), "task": tasks}
    return pa.table(arrays, metadata={"pandas": json.dumps(metadata)})


def _compute_statistics(values: Array) -> _Statistics:
    values = values.astype(float).reshape(len(values), -1)
    return {
        "min": values.min(axis=0),
        "max": values.max(axis=0),
        "mean": values.mean(axis=0),
        "std": values.std(axis=0),
        "count": np.array([len(values)]),
    } | {name: np.quantile(values, quantile, axis=0) for name, quantile in _QUANTILES.items()}


def _compute_image_statistics(histogram: Ints, row_count: int) -> _Statistics:
    """Return [3, 1, 1] per-channel statistics of pixel values scaled to [0, 1]."""
    cumulative = np.cumsum(histogram, axis=1) / histogram[0].sum()
    quantiles = (np.arange(4096) + 0.5) / 4096
    values = np.stack([np.searchsorted(channel, quantiles) / 255 for channel in cumulative], axis=1)
    stats = {name: value.reshape(-1, 1, 1) for name, value in _compute_statistics(values).items()}
    return stats | {"count": np.array([row_count])}
