"""Resample episodes to a fixed rate, as numeric rows and one video per camera."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from chronos_policy_ros.array_types import Array, Floats, Ints
from chronos_policy_ros.config.base import suggest_choice
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.data.convert.formats.base import BadEpisodeError
from chronos_policy_ros.data.decoding.decoded_bag import decode_bag
from chronos_policy_ros.data.episodes.action_labels import compute_action_labels
from chronos_policy_ros.data.episodes.episode import (
    Episode,
    describe_missing_series,
    get_label_sources,
    split_episodes,
)
from chronos_policy_ros.data.episodes.prompt import read_prompt
from chronos_policy_ros.data.episodes.time_series import Track
from chronos_policy_ros.data.rosbag.reader import Bag, UndecodableError
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.runtime.adapters.feature_names import (
    get_action_names,
    get_state_streams,
    get_stream_columns,
)
from chronos_policy_ros.sensors.camera.preprocessing import ImageDecoder, preprocess_image
from chronos_policy_ros.sensors.camera.stream import ImageStream
from chronos_policy_ros.sensors.wrench import compute_resting_value
from chronos_policy_ros.timing.units import MS, SECOND

STATE, ACTION = "observation.state", "action"
_FULL_SIZE = {"size": (8192, 8192), "crop": None}
# A key frame every second frame keeps random access fast, as in LeRobot's own videos. The fastest
# preset also decodes fastest, and at this `crf` costs file size rather than quality.
_H264_OPTIONS = {"crf": "18", "g": "2", "preset": "ultrafast"}
_MAX_GAP_NS = 1000 * MS
_PIXEL_STEP = 8


StreamGroups = Mapping[str, Sequence[str]]
"""The names of the streams in each observation array."""


class ResamplingSettings(NamedTuple):
    robot: Robot
    groups: StreamGroups
    rate_hz: int
    shrink: bool
    """Whether videos have the robot file's crop and size."""
    video_directory: Path


class EncodedVideo(NamedTuple):
    path: Path
    size: tuple[int, int]
    histogram: Ints
    """[3, 256]: the count of each value in each RGB channel."""


class ResampledEpisode(NamedTuple):
    arrays: dict[str, Floats]
    videos: dict[str, EncodedVideo]
    prompt: str


def get_cameras(robot: Robot) -> dict[str, ImageStream]:
    streams = robot.observed_streams.items()
    return {name: stream for name, stream in streams if isinstance(stream, ImageStream)}


def get_column_names(robot: Robot, groups: StreamGroups) -> dict[str, list[str]]:
    """Return each numeric array's column names. State and action use the same names."""
    measured = get_stream_columns(robot)
    return {
        key: [column for name in streams for column in measured[name]]
        for key, streams in groups.items()
    } | {ACTION: get_action_names(robot)}


def resample_bag(
    settings: ResamplingSettings, job: tuple[int, Bag]
) -> dict[str, ResampledEpisode | str]:
    """Return each episode of the bag in `job` by name, or the reason why it is skipped."""
    bag_index, bag = job
    robot, groups, rate_hz, shrink, directory = settings
    results: dict[str, ResampledEpisode | str] = {}
    for index, episode in enumerate(split_episodes(decode_bag(robot, bag))):
        try:
            arrays, arrivals_ns = _resample_episode(robot, groups, episode, rate_hz)
        except BadEpisodeError as error:
            results[episode.name] = str(error).rstrip(".")
            continue
        prefix = directory / f"{bag_index}-{index}"
        videos = _encode_videos(robot, bag, arrivals_ns, rate_hz, shrink, prefix)
        results[episode.name] = ResampledEpisode(arrays, videos, read_prompt(bag.path))
    return results or {str(bag.path): "it has no episode"}


def group_streams(robot: Robot, extra_state: Sequence[str]) -> StreamGroups:
    """Group the numeric streams, starting with the state, which ends with `extra_state`."""
    numeric = [name for name, stream in robot.observed_streams.items() if not stream.is_camera]
    for name in extra_state:
        if name not in numeric:
            raise ChronosError(
                f"--observe: the robot file observes no numeric stream '{name:.80}'. "
                f"{suggest_choice(name, numeric)}"
            )
    state = list(dict.fromkeys([*get_state_streams(robot), *extra_state]))
    others = [name for name in numeric if name not in state]
    return {STATE: state} | {f"observation.sensors.{name}": [name] for name in others}


def _resample_episode(
    robot: Robot, groups: StreamGroups, episode: Episode, rate_hz: int
) -> tuple[dict[str, Floats], dict[str, Ints]]:
    """Return the arrays, and for each camera the arrival time of each row's image."""
    tracks = episode.load_tracks(robot)
    if error_message := describe_missing_series(robot, episode, tracks):
        raise BadEpisodeError(error_message)
    streams = [*get_cameras(robot), *chain(*groups.values())]
    label_streams = [get_label_sources(robot, name)[0] for name in robot.arms]
    start_ns = max(int(tracks[name].capture_ns[0]) for name in streams + label_streams)
    end_ns = min(int(tracks[name].capture_ns[-1]) for name in streams)
    row_count = round((end_ns - start_ns) * rate_hz / SECOND) + 1
    if row_count < 2:
        raise BadEpisodeError("its streams and its commands do not overlap in time")
    times_ns = start_ns + np.arange(row_count) * SECOND // rate_hz
    rows = {name: _find_nearest_rows(name, tracks[name].capture_ns, times_ns) for name in streams}
    arrays = {}
    for key, names in groups.items():
        values = [_get_values(robot, name, tracks[name], start_ns)[rows[name]] for name in names]
        arrays[key] = np.hstack(values)
    label_start_ns = min(start_ns, *(tracks[name].capture_ns[-1] for name in label_streams))
    labels = compute_action_labels(robot, tracks, label_start_ns)
    actions = labels.interpolate(times_ns)
    next_actions = labels.interpolate(times_ns + SECOND // rate_hz)
    first_column = 0
    for arm, layout in zip(robot.arms.values(), robot.action_space.arms, strict=True):
        # A measured label at the row's own time would only repeat the state.
        if arm.labels == "measured":
            motion = slice(first_column, first_column + layout.motion_width)
            actions[:, motion] = next_actions[:, motion]
        for columns in layout.quaternion_slices:
            quat_xyzw = actions[:, first_column + columns.start : first_column + columns.stop]
            quat_xyzw /= np.linalg.norm(quat_xyzw, axis=1, keepdims=True)
        first_column += layout.width
    arrivals_ns = {name: tracks[name].arrival_ns[rows[name]] for name in get_cameras(robot)}
    return arrays | {ACTION: actions}, arrivals_ns


def _get_values(robot: Robot, name: str, track: Track, start_ns: int) -> Floats:
    """Return a stream's values as a deployed policy receives them."""
    values = track.read_values()
    if robot.streams[name].tared:
        return values - compute_resting_value(track.capture_ns, values, start_ns)
    return values


def _find_nearest_rows(name: str, capture_ns: Ints, times_ns: Ints) -> Ints:
    midpoints_ns = capture_ns[:-1] + np.diff(capture_ns) // 2
    rows = np.searchsorted(midpoints_ns, times_ns)
    max_gap_ns = int(np.diff(capture_ns[rows[0] : rows[-1] + 1]).max(initial=0))
    if max_gap_ns > _MAX_GAP_NS:
        raise BadEpisodeError(f"{name} has a gap of {max_gap_ns / SECOND:.1f} s")
    return rows


def _encode_videos(
    robot: Robot,
    bag: Bag,
    arrivals_ns: Mapping[str, Ints],
    rate_hz: int,
    shrink: bool,
    prefix: Path,
) -> dict[str, EncodedVideo]:
    """Read the images from the bag again, since the decode cache holds them downscaled."""
    cameras = get_cameras(robot)
    repeats = {name: Counter(times_ns.tolist()) for name, times_ns in arrivals_ns.items()}
    with ExitStack() as files:
        encoders = {}
        for name, stream in cameras.items():
            path = prefix.with_name(f"{prefix.name}-{name}.mp4")
            container = files.enter_context(
                av.open(files.enter_context(path.open("wb")), "w", "mp4")
            )
            encoders[name] = _VideoEncoder(container, stream, rate_hz, shrink, path)
        for record in bag.read_records():
            for name, stream in cameras.items():
                if record.channel.topic.lstrip("/") == stream.topic.lstrip("/"):
                    with suppress(UndecodableError):
                        message = bag.deserialize_record(record)
                        encoders[name].add_image(message, repeats[name].pop(record.arrival_ns, 0))
            if not any(repeats.values()):
                break
        return {name: encoder.finish() for name, encoder in encoders.items()}


class _VideoEncoder:
    def __init__(
        self, container: Any, camera: ImageStream, rate_hz: int, shrink: bool, path: Path
    ) -> None:
        self._container, self._camera, self._shrink, self._path = container, camera, shrink, path
        self._stream = container.add_stream("libx264", rate_hz, options=_H264_OPTIONS)
        # With frame threads, encoding overlaps the decoding of the next image.
        self._stream.codec_context.thread_type = "FRAME"
        self._stream.codec_context.thread_count = 2
        self._histogram = np.zeros((3, 256), np.int64)
        self._frame_count = 0
        self._decoder = ImageDecoder()
        # Only `--shrink` lets a JPEG be decoded at a reduced size.
        self._settings = camera if shrink else camera.model_copy(update=_FULL_SIZE)

    def add_image(self, message: Any, repeats: int) -> None:
        if repeats == 0:
            self._decoder.skip(message, self._settings)
            return
        stamped = self._decoder.decode(message, self._settings)
        assert stamped, "The decode cache has an image for this message."
        if self._frame_count == 0:
            camera = self._camera
            size = camera.size if self._shrink else stamped.image.resolution
            # H.264 subsamples chroma in 2 x 2 blocks, so it needs even dimensions.
            size = (size[0] + size[0] % 2, size[1] + size[1] % 2)
            crop = camera.crop if self._shrink else None
            self._camera = camera.model_copy(update={"size": size, "crop": crop})
            codec = self._stream.codec_context
            codec.width, codec.height = size
        pixels: Array = preprocess_image(stamped.image, self._camera)
        for channel, counts in enumerate(self._histogram):
            values = pixels[::_PIXEL_STEP, ::_PIXEL_STEP, channel].ravel()
            counts += repeats * np.bincount(values, minlength=256)
        for _ in range(repeats):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts = self._frame_count
            self._container.mux(self._stream.encode(frame))
            self._frame_count += 1

    def finish(self) -> EncodedVideo:
        self._container.mux(self._stream.encode())
        return EncodedVideo(self._path, self._camera.size, self._histogram)


def estimate_camera_rate_hz(robot: Robot, bags: Sequence[Bag]) -> int:
    """Return the fastest camera's rate in the first usable bag; without cameras, any stream's."""
    names = get_cameras(robot) or robot.observed_streams
    for bag in bags:
        series = decode_bag(robot, bag).series
        intervals_ns = [np.diff(series[name].read_times()[0]) for name in names]
        if all(len(intervals) for intervals in intervals_ns):
            period_ns = min(float(np.median(intervals)) for intervals in intervals_ns)
            return max(round(SECOND / period_ns), 1)
    raise BadEpisodeError("No episode has images from every camera. Check the robot file's topics.")
