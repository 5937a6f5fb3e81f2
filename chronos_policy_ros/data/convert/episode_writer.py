"""Write one source episode as a rosbag."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from chronos_policy_ros import serialization
from chronos_policy_ros.array_types import Array, Ints
from chronos_policy_ros.data.convert.formats.base import (
    MAX_MISSING_IMAGES,
    BadEpisodeError,
    EpisodeTable,
    SourceEpisode,
    read_episode_table,
)
from chronos_policy_ros.data.convert.formats.registry import READ_ERRORS, format_read_error
from chronos_policy_ros.data.convert.robot_config import NumericTopic, SourceCamera
from chronos_policy_ros.data.episodes.prompt import write_prompt
from chronos_policy_ros.data.rosbag.writer import BagWriter
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.timing.units import SECOND, SIMULATED_EPOCH_NS

_BLACK_LEVEL = 12
_JPEG_OPTIONS = (cv2.IMWRITE_JPEG_QUALITY, 85)
_YEAR_2001_NS = 10**9 * SECOND


class BagSettings(NamedTuple):
    """The settings that all episodes of a conversion share."""

    keys: Sequence[str]
    topics: Sequence[NumericTopic]
    cameras: Sequence[SourceCamera]
    rate_hz: float
    restamp: bool
    robot_file: Path
    output_directory: Path


class EpisodeWriteResult(NamedTuple):
    seconds: float = 0.0
    skip_reason: str = ""
    """Why the episode was skipped; empty if it was written."""
    warning: str = ""


@contextmanager
def translate_read_errors() -> Iterator[None]:
    """Convert the errors from reading an episode's files to BadEpisodeError."""
    try:
        yield
    except READ_ERRORS as error:
        raise BadEpisodeError(f"it cannot be read: {format_read_error(error)}") from error


def is_black(image: Array) -> bool:
    return bool(image[::16, ::16].max() <= _BLACK_LEVEL and np.mean(image > _BLACK_LEVEL) < 0.001)


def write_episode_bag(settings: BagSettings, job: tuple[int, SourceEpisode]) -> EpisodeWriteResult:
    """Write the (index, episode) in `job`. An unreadable episode is skipped and leaves no bag."""
    job_index, episode = job
    bag_path = settings.output_directory / f"episode_{episode.episode_index:06d}"
    try:
        with translate_read_errors():
            table = read_episode_table(
                episode, settings.keys, settings.rate_hz, restamp=settings.restamp
            )
        with BagWriter(bag_path, settings.robot_file) as writer:
            seconds = _write_messages(writer, settings, episode, table, job_index)
        if episode.prompt:
            write_prompt(bag_path, episode.prompt)
        warning = episode.describe_unused_video([camera.key for camera in settings.cameras])
        return EpisodeWriteResult(seconds, warning=warning)
    except BadEpisodeError as error:
        shutil.rmtree(bag_path, ignore_errors=True)
        return EpisodeWriteResult(skip_reason=str(error))
    except ChronosError as error:
        # BagWriter's message says that the partial bag is kept, but a conversion removes it.
        if isinstance(error.__cause__, OSError):
            raise error.__cause__ from None
        raise


def _write_messages(
    writer: BagWriter,
    settings: BagSettings,
    episode: SourceEpisode,
    table: EpisodeTable,
    job_index: int,
) -> float:
    """Write all rows, and return the episode's duration in seconds."""
    times_ns = table.times_ns
    if times_ns[0] < _YEAR_2001_NS:
        times_ns = times_ns - times_ns[0] + SIMULATED_EPOCH_NS + job_index * 3600 * SECOND
    with translate_read_errors():
        values = [source.quantity.read(table) for source in settings.topics]
    finite = [np.asarray(np.isfinite(rows).all(axis=1)) for rows in values]
    for source, is_finite in zip(settings.topics, finite, strict=True):
        if is_finite.mean() < 0.5:
            raise BadEpisodeError(f"{source.quantity.columns[0].key} is mostly NaN or infinite")
    videos = [_iter_valid_images(episode, camera, table.times_ns) for camera in settings.cameras]
    newest_ns = 0
    for row, (time_ns, *images) in enumerate(zip(times_ns.tolist(), *videos, strict=True)):
        if time_ns <= newest_ns:
            continue
        newest_ns = time_ns
        for camera, image in zip(settings.cameras, images, strict=True):
            if image is not None:
                message = _make_image_message(camera, time_ns, image)
                writer.write(
                    camera.topic, message.__msgtype__, time_ns, serialization.serialize(message)
                )
        for source, rows, is_finite in zip(settings.topics, values, finite, strict=True):
            if is_finite[row]:
                data = serialization.serialize(source.make_message(time_ns, rows[row]))
                writer.write(source.topic, source.message_type, time_ns, data)
    return (newest_ns - int(times_ns[0])) / SECOND


def _iter_valid_images(
    episode: SourceEpisode, camera: SourceCamera, times_ns: Ints
) -> Iterator[Array | None]:
    """Yield an image for each row, or None for a black one: a gap that training then avoids."""
    image_count = black_count = 0
    with translate_read_errors():
        for image in episode.read_images(camera.key, times_ns):
            image_count += 1
            if is_black(image):
                black_count += 1
                if black_count > len(times_ns) / 2:
                    raise BadEpisodeError(f"the video of {camera.key} is black")
                yield None
            else:
                yield image
    if image_count < max(len(times_ns) - MAX_MISSING_IMAGES, 1):
        raise BadEpisodeError(f"{camera.key} has {image_count} frames for {len(times_ns)} rows")
    yield from [None] * (len(times_ns) - image_count)


def _make_image_message(camera: SourceCamera, time_ns: int, image: Array) -> Any:
    if image.shape[1::-1] != camera.size:
        image = cv2.resize(image, camera.size, interpolation=cv2.INTER_AREA)
    if camera.is_raw:
        return serialization.make_image_message(
            time_ns, camera.name, np.ascontiguousarray(image), "bgr8"
        )
    jpeg = cv2.imencode(".jpg", image, _JPEG_OPTIONS)[1]
    return serialization.make_jpeg_message(time_ns, camera.name, jpeg.ravel())
