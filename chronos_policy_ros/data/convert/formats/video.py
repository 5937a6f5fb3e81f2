"""Decode images from a video file."""

import math
import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from chronos_policy_ros.array_types import Array, Ints
from chronos_policy_ros.data.convert.formats.base import MAX_MISSING_IMAGES, BadEpisodeError
from chronos_policy_ros.timing.units import SECOND

# FFmpeg enum values. An unspecified colour space counts as BT.601.
_BT601 = (2, 5, 6)
_FULL_RANGE = 2


class VideoSegment(NamedTuple):
    """An episode's part of a video file. Times count from the file's first frame."""

    path: Path
    start_s: float = 0.0
    end_s: float = math.inf
    limit_s: float = math.inf
    """The start of the next episode in the file."""
    error_message: str = ""
    """Why the segment cannot be trusted; empty if it can."""


def iter_video_images(segment: VideoSegment, offsets_ns: Ints) -> Iterator[Array]:
    """Yield a BGR image for each row. `offsets_ns` [rows] are times from the segment's start.

    Frames are selected by time, as LeRobot does. The exception is a segment with one frame per row
    whose frame times are not the rows': its frame rate is only nominal.
    """
    if segment.error_message:
        raise BadEpisodeError(segment.error_message)
    with _open_video(segment.path) as (container, stream):
        if multiprocessing.parent_process():
            # Worker processes already occupy every core.
            stream.codec_context.thread_count = 1
            cv2.setNumThreads(1)
        period_s, duration_s = _get_period_s(stream), _get_duration_s(container, stream)
        offsets_s = offsets_ns / SECOND
        is_on_frames = np.abs(offsets_s / period_s - np.round(offsets_s / period_s)).max() < 0.1
        available_s = min(segment.limit_s, duration_s) - segment.start_s
        is_inside = offsets_s[0] >= 0 and offsets_s[-1] < available_s - period_s / 2
        frame_count = round((min(segment.end_s, duration_s) - segment.start_s) / period_s)
        has_frame_per_row = abs(frame_count - len(offsets_s)) <= MAX_MISSING_IMAGES
        by_row = has_frame_per_row and not (is_on_frames and is_inside)
        # Subtracting half a period selects the nearest frame.
        origin_s = float((stream.start_time or 0) * (stream.time_base or 0)) - period_s / 2
        times_s = origin_s + segment.start_s + offsets_s
        first_s = origin_s + segment.start_s if by_row else times_s[0]
        stop_s = origin_s + (segment.end_s if by_row else segment.limit_s)
        if first_s > 0:
            container.seek(int(first_s / (stream.time_base or 1)), stream=stream)
        decoded = takewhile(lambda frame: frame.time < stop_s, container.decode(stream))
        frames = (frame for frame in decoded if frame.time >= first_s)
        selected = frames if by_row else _select_by_time(frames, times_s.tolist())
        converter = VideoReformatter()
        for frame in islice(selected, len(offsets_s)):
            yield _to_bgr(frame, converter)


def read_video_duration_s(path: Path) -> float:
    with _open_video(path) as (container, stream):
        return _get_duration_s(container, stream)


@contextmanager
def _open_video(path: Path) -> Iterator[tuple[Any, Any]]:
    """Yield the container and its video stream, and convert FFmpeg's errors in the block."""
    if not path.is_file():
        raise BadEpisodeError(f"its video {path} is missing")
    try:
        # Pass a file object, since FFmpeg would parse a path with a colon as a URL.
        with path.open("rb") as file, av.open(file, "r") as container:
            if not container.streams.video:
                raise BadEpisodeError(f"{path} holds no video")
            yield container, container.streams.video[0]
    except av.FFmpegError as error:
        raise BadEpisodeError(
            f"its video {path} cannot be decoded. Check that it was fully downloaded"
        ) from error


def _get_period_s(stream: Any) -> float:
    return 1 / float(stream.average_rate or stream.guessed_rate or 30)


def _get_duration_s(container: Any, stream: Any) -> float:
    """Matroska and fragmented MP4 store no frame count."""
    return float(stream.frames * _get_period_s(stream) or (container.duration or 0) / av.time_base)


def _to_bgr(frame: Any, converter: VideoReformatter) -> Array:
    """Convert with OpenCV if possible: it is five times as fast, but only for BT.601 YUV 4:2:0."""
    is_limited_bt601 = frame.colorspace in _BT601 and frame.color_range != _FULL_RANGE
    has_even_sides = frame.width % 2 == 0 and frame.height % 2 == 0
    if frame.format.name == "yuv420p" and is_limited_bt601 and has_even_sides:
        return np.asarray(cv2.cvtColor(frame.to_ndarray(), cv2.COLOR_YUV2BGR_I420))
    return np.asarray(converter.reformat(frame, format="bgr24").to_ndarray())


def _select_by_time(frames: Iterator[Any], times_s: list[float]) -> Iterator[Any]:
    """Yield the first frame at or after each of `times_s`."""
    row = 0
    for frame in frames:
        while row < len(times_s) and frame.time >= times_s[row]:
            yield frame
            row += 1
