"""Convert a dataset to rosbag episodes and a robot file, without loading all of it at once."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.config.base import suggest_choice
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.console import track_progress
from chronos_policy_ros.data.convert.episode_writer import (
    BagSettings,
    is_black,
    translate_read_errors,
    write_episode_bag,
)
from chronos_policy_ros.data.convert.formats.base import (
    BadEpisodeError,
    EpisodeTable,
    SourceDataset,
    SourceEpisode,
    read_episode_table,
)
from chronos_policy_ros.data.convert.formats.registry import open_dataset
from chronos_policy_ros.data.convert.output_directory import (
    ConversionResult,
    make_no_episodes_error,
    stage_output,
)
from chronos_policy_ros.data.convert.robot_config import (
    SourceCamera,
    format_robot_file,
    iter_numeric_topics,
    make_stream_names,
)
from chronos_policy_ros.data.convert.schema.robot_schema import (
    ConversionOptions,
    RobotSchema,
    infer_robot_schema,
)
from chronos_policy_ros.data.rosbag.reader import ROBOT_FILE
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.parallel import map_parallel

_SAMPLE_EPISODES = 24
_MAX_LISTED_TASKS = 10
# A camera may begin with a few black frames while its exposure settles.
_PROBED_IMAGE_COUNT = 30


class _TableReader(NamedTuple):
    dataset: SourceDataset
    rate_hz: float
    restamp: bool

    def read_table(self, episode: SourceEpisode, keys: Sequence[str]) -> EpisodeTable:
        with translate_read_errors():
            return read_episode_table(episode, keys, self.rate_hz, restamp=self.restamp)

    def iter_tables(
        self, episodes: Sequence[SourceEpisode], keys: Sequence[str]
    ) -> Iterator[EpisodeTable]:
        """Yield the readable episodes' tables. The others are reported when bags are written."""
        for episode in episodes:
            with suppress(BadEpisodeError):
                yield self.read_table(episode, keys)


def convert_to_rosbag(
    path: Path, output_directory: Path, options: ConversionOptions
) -> ConversionResult:
    """Convert the dataset at `path` to `takes` and `robot.yaml` in `output_directory`."""
    with stage_output(output_directory, path, last=ROBOT_FILE) as staging:
        return _convert_dataset(_select_tasks(open_dataset(path), options.tasks), staging, options)


def _select_tasks(dataset: SourceDataset, tasks: Sequence[str]) -> SourceDataset:
    """Keep the episodes whose prompt is one of `tasks`, if any, and report a mix of prompts."""
    prompts = list(dict.fromkeys(episode.prompt for episode in dataset.episodes if episode.prompt))
    for task in tasks:
        if task not in prompts:
            hint = (
                suggest_choice(task, prompts[:_MAX_LISTED_TASKS]) if prompts else "Remove --task."
            )
            raise ChronosError(f"--task: no episode has the task '{task:.200}'. {hint}")
    episodes = [episode for episode in dataset.episodes if not tasks or episode.prompt in tasks]
    counts = Counter(episode.prompt for episode in episodes if episode.prompt)
    decisions = list(dataset.decisions)
    if tasks:
        decisions.append(f"--task selects {len(episodes)} of {len(dataset.episodes)} episodes.")
    elif len(counts) > 1:
        common = counts.most_common(_MAX_LISTED_TASKS)
        listing = ", ".join(f"{prompt!r} ({count})" for prompt, count in common)
        decisions.append(
            f"It has {len(counts)} tasks, with these episode counts: {listing}. The model reads no "
            "prompts, so unless the images distinguish the tasks, select one with `--task TEXT`."
        )
    return replace(dataset, episodes=episodes, decisions=decisions)


def _convert_dataset(
    dataset: SourceDataset, directory: Path, options: ConversionOptions
) -> ConversionResult:
    rate_hz, restamp = options.rate_hz or dataset.rate_hz, options.rate_hz is not None
    reader = _TableReader(dataset, rate_hz, restamp)
    schema = infer_robot_schema(dataset.columns, _sample_tables(reader), options)
    cameras, camera_decisions = _select_cameras(reader, schema, options)
    ranges = _compute_topic_ranges(reader, schema)
    decisions = [_describe_timing(reader), *dataset.decisions, *schema.decisions]
    decisions += camera_decisions
    text = format_robot_file(schema, cameras, ranges, decisions, relative=dataset.handheld)
    robot_file, bag_directory = directory / ROBOT_FILE, directory / "takes"
    robot_file.write_text(text, encoding="utf-8")
    _check_robot_file(robot_file)
    topics = list(iter_numeric_topics(schema))
    settings = BagSettings(
        schema.keys, topics, cameras, rate_hz, restamp, robot_file, bag_directory
    )
    jobs = list(enumerate(dataset.episodes))
    results = track_progress(
        map_parallel(partial(write_episode_bag, settings), jobs), "Writing", len(jobs)
    )
    seconds, skipped, warnings = 0.0, {}, []
    for episode, result in zip(dataset.episodes, list(results), strict=True):
        seconds += result.seconds
        if result.skip_reason:
            skipped[episode.name] = result.skip_reason
        if result.warning:
            warnings.append(f"In {episode.name}, {result.warning}.")
    if warnings:
        decisions.append(f"{warnings[0]} That affects {len(warnings)} of {len(jobs)} episodes.")
    if len(skipped) == len(jobs):
        raise make_no_episodes_error(*next(iter(skipped.items())))
    arms = {
        arm.name: {
            "action": arm.action,
            "unit": arm.unit,
            "labels": "commands" if arm.motion.target else "measured",
        }
        for arm in schema.arms
    }
    return ConversionResult(len(jobs) - len(skipped), round(seconds, 3), skipped, decisions, arms)


def _sample_tables(reader: _TableReader) -> list[EpisodeTable]:
    """Read a sample of episodes that is spread over the whole dataset."""
    episodes, keys = reader.dataset.episodes, list(reader.dataset.columns)
    if not keys:
        raise ChronosError("The dataset has no numeric arrays. A policy needs the arm's state.")
    step = math.ceil(len(episodes) / _SAMPLE_EPISODES)
    interleaved = [episode for first in range(step) for episode in episodes[first::step]]
    tables = list(islice(reader.iter_tables(interleaved, keys), _SAMPLE_EPISODES))
    try:
        return tables or [reader.read_table(episodes[0], keys)]
    except BadEpisodeError as error:
        raise make_no_episodes_error(episodes[0].name, str(error)) from error


def _select_cameras(
    reader: _TableReader, schema: RobotSchema, options: ConversionOptions
) -> tuple[list[SourceCamera], list[str]]:
    """Return the colour cameras that are not black, and a description of each decision."""
    available = list(reader.dataset.cameras)
    if not available and not options.cameras:
        return [], ["It has no images. Its episodes can be inspected, but training needs a camera."]
    for key in options.cameras:
        if key not in available:
            raise ChronosError(
                f"--camera: the dataset has no '{key}'. {suggest_choice(key, available)}"
            )
    keys = list(dict.fromkeys(options.cameras)) or available
    cameras, lines = [], []
    for key, name in zip(keys, make_stream_names(keys, "camera"), strict=True):
        try:
            if not options.cameras and re.search("depth|segment", key.lower()):
                raise BadEpisodeError("it is not a colour camera")
            width, height = _probe_image_size(reader, schema, key)
        except BadEpisodeError as error:
            lines.append(f"{key} is left out: {error}.")
            continue
        if options.height and options.height < height:
            width, height = max(round(width * options.height / height), 1), options.height
        cameras.append(SourceCamera(key, name, (width, height)))
        lines.append(f"{name}: from {key}, {width} x {height}.")
    if not cameras:
        raise ChronosError(f"No camera has frames. {' '.join(lines)}")
    return cameras, lines


def _probe_image_size(reader: _TableReader, schema: RobotSchema, camera: str) -> tuple[int, int]:
    reason = ""
    for episode in reader.dataset.episodes:
        try:
            with translate_read_errors():
                times_ns = reader.read_table(episode, schema.keys).times_ns
                for image in islice(episode.read_images(camera, times_ns), _PROBED_IMAGE_COUNT):
                    if not is_black(image):
                        return image.shape[1], image.shape[0]
            reason = reason or f"in {episode.name} it is black"
        except BadEpisodeError as error:
            reason = reason or f"in {episode.name} {error}"
    raise BadEpisodeError(f"no episode has a usable image; {reason}")


def _compute_topic_ranges(reader: _TableReader, schema: RobotSchema) -> dict[str, Floats]:
    """Return each topic's [2, columns] minimum and maximum over all episodes."""
    ranges: dict[str, Floats] = {}
    topics = list(iter_numeric_topics(schema))
    for table in reader.iter_tables(reader.dataset.episodes, schema.keys):
        for source in topics:
            rows = source.quantity.read(table)
            rows = np.vstack([rows[np.isfinite(rows).all(axis=1)], *ranges.get(source.topic, ())])
            if len(rows):
                ranges[source.topic] = np.stack([rows.min(axis=0), rows.max(axis=0)])
    for source in topics:
        if source.topic not in ranges:
            key = source.quantity.columns[-1].key
            raise ChronosError(f"{key} holds no valid row. Name another state with --state.")
    return ranges


def _describe_timing(reader: _TableReader) -> str:
    dataset = reader.dataset
    if reader.restamp:
        return f"{dataset.format}, at {reader.rate_hz:g} Hz as set by --fps."
    if dataset.rate_is_assumed:
        return (
            f"{dataset.format}, with no timestamps and no rate. {reader.rate_hz:.4g} Hz, the "
            "format's default, is assumed (else pass --fps)."
        )
    return f"{dataset.format}, with its own timing."


def _check_robot_file(path: Path) -> None:
    try:
        load_robot(path)
    except ChronosError as error:
        raise ChronosError(
            f"No robot file can describe this dataset: {str(error).removeprefix(f'{path}: ')} "
            "Select a subset with --state, --action-key and --camera."
        ) from error
