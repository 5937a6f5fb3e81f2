"""Estimation of an arm's actuation lag and a camera's stamp bias from a bag with arm motion."""

from collections.abc import Iterable, Sequence
from typing import Any

import cv2
import numpy as np

from chronos_policy_ros import serialization
from chronos_policy_ros.array_types import Array, Floats, Ints
from chronos_policy_ros.config.base import suggest_choice
from chronos_policy_ros.config.streams import Stream
from chronos_policy_ros.config.teleop import CommandTopic
from chronos_policy_ros.data.decoding.command_reader import CommandReader
from chronos_policy_ros.data.decoding.command_types import COMMAND_TYPES, SetpointCommand
from chronos_policy_ros.data.decoding.unknown_topics import describe_unknown_topics
from chronos_policy_ros.data.episodes.trajectory_sampling import sample_trajectories
from chronos_policy_ros.data.rosbag.reader import Bag
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.geometry.poses import align_quaternion_signs
from chronos_policy_ros.sensors.camera.preprocessing import ImageDecoder, preprocess_image
from chronos_policy_ros.sensors.camera.stream import CAMERA_TYPE_NAMES, ImageStream
from chronos_policy_ros.sensors.joints import FINGER_JOINT_PATTERN
from chronos_policy_ros.sensors.reader import MIN_VISIBLE_MOTION
from chronos_policy_ros.timing.lag_estimation import (
    LagEstimate,
    Signal,
    estimate_tracking_lag,
    find_best_shift,
    find_block_starts,
)
from chronos_policy_ros.timing.units import MS, SECOND

_MAX_UNCERTAINTY_MS = 15
_BIASES_MS = np.arange(-1100, 601, 5)
_PAUSE_NS = 300 * MS
_MIN_IMAGE_COUNT = 150
# A tracking error of this many times the median one during motion indicates a contact.
_CONTACT_ERROR_FACTOR = 4
_THUMBNAIL_SIZE = (64, 64)
_LOW_MOTION = (
    "The bag has too little motion for an estimate. Record 20 s of fast back-and-forth motion, "
    "with pauses"
)


class _TopicTrack:
    def __init__(self, topic: str) -> None:
        self.topic = topic
        self.topics = [topic]
        self.poses = False
        self.joint_names: Sequence[str] = ()
        self._rows: list[tuple[int, int, Array]] = []

    def add(self, message: Any, arrival_ns: int, topic: str) -> None:
        value = _extract_positions(message)
        self.poses = message.__msgtype__.startswith("geometry_msgs/")
        if not value.size:
            return
        if not self._rows or value.shape == self._rows[0][2].shape:
            stamp_ns = serialization.get_stamp_ns(message) if hasattr(message, "header") else 0
            self._rows.append((stamp_ns, arrival_ns, value))
            self.joint_names = getattr(message, "name", ())

    @property
    def stamp_age_ns(self) -> int:
        return int(np.median([arrival_ns - stamp_ns for stamp_ns, arrival_ns, _ in self._rows]))

    def to_signal(self, *, stamped: bool) -> Signal:
        """Return the samples by stamp if `stamped` and on the bag's clock, else by arrival."""
        if len(self._rows) < 2:
            raise ChronosError(self._describe_missing_data())
        stamps_ns, arrivals_ns, values = map(np.array, zip(*self._rows, strict=True))
        times_ns = stamps_ns if stamped and abs(self.stamp_age_ns) < 2 * SECOND else arrivals_ns
        times_ns, first = np.unique(times_ns, return_index=True)
        return Signal(times_ns, values[first])

    def _describe_missing_data(self) -> str:
        return f"{self.topic} has no usable messages. Name another topic."


class _StreamTrack(_TopicTrack):
    """A state that a stream of the robot file assembles from several topics."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream.topic)
        self.topics = [source.topic for source in stream.sources]
        self.poses = stream.measures == "pose"
        self._decoder = stream.decoder()

    def add(self, message: Any, arrival_ns: int, topic: str) -> None:
        if reading := self._decoder.decode(message, arrival_ns, topic):
            stamp_ns, _, value = reading
            self._rows.append((stamp_ns, arrival_ns, value))

    def _describe_missing_data(self) -> str:
        missing = self._decoder.missing_input
        return f"{self.topic}: {missing}" if missing else super()._describe_missing_data()


class _ImageChangeTrack(_TopicTrack):
    """The mean absolute difference between each image of a camera and the previous one."""

    def __init__(self, topic: str) -> None:
        super().__init__(topic)
        self._decoder = ImageDecoder()
        self._stream = ImageStream.model_construct(topic=topic, size=_THUMBNAIL_SIZE)
        self._previous: Array | None = None
        self._error_message = ""

    def add(self, message: Any, arrival_ns: int, topic: str) -> None:
        if message.__msgtype__ not in CAMERA_TYPE_NAMES:
            raise ChronosError(f"{topic} carries no images. Name a camera's topic.")
        try:
            stamped = self._decoder.decode(message, self._stream)
        except ChronosError as error:
            self._error_message = str(error)
            return
        if stamped is None:
            return
        thumbnail = preprocess_image(stamped.image, self._stream).astype(np.float32)
        pixels = cv2.GaussianBlur(thumbnail, (0, 0), 2.5)
        change = 0 if self._previous is None else np.abs(pixels - self._previous).mean()
        self._previous = pixels
        stamp_ns = serialization.get_stamp_ns(stamped.message)
        self._rows.append((stamp_ns, arrival_ns, np.array([change], float)))

    def _describe_missing_data(self) -> str:
        cause = self._error_message or self._decoder.missing_input
        return f"{self.topic}: {cause}" if cause else super()._describe_missing_data()


def _make_track(topic: str, states: Iterable[Stream]) -> _TopicTrack:
    for stream in states:
        if stream.topic.lstrip("/") == topic.lstrip("/") and len(stream.sources) > 1:
            return _StreamTrack(stream)
    return _TopicTrack(topic)


class _CommandTrack(_TopicTrack):
    """Commands that may be trajectories, whose points are timed by `time_from_start`."""

    def __init__(self, topic: str) -> None:
        super().__init__(topic)
        self._reader: CommandReader | None = None

    def add(self, message: Any, arrival_ns: int, topic: str) -> None:
        if message.__msgtype__ != serialization.TRAJECTORY:
            super().add(message, arrival_ns, topic)
            return
        if self._reader is None and message.joint_names:
            source = CommandTopic.model_construct(topic=topic, type=serialization.TRAJECTORY)
            self._reader = CommandReader(source, tuple(message.joint_names), "commands")
        if self._reader:
            self._rows += self._reader.decode_samples(message, arrival_ns)

    def align_with(self, state: Signal) -> tuple[Signal, Ints]:
        """Return the setpoints, and for each of their columns the index of that of `state`."""
        if self._reader is None or not self._rows:
            command = self.to_signal(stamped=False)
            return command, _match_columns(command, state)
        due_ns, arrival_ns, rows = map(np.array, zip(*self._rows, strict=True))
        positions = np.nan_to_num(rows[:, : rows.shape[1] // 2])
        times_ns, first = np.unique(due_ns, return_index=True)
        columns = _match_columns(Signal(times_ns, positions[first]), state)
        command = sample_trajectories(due_ns, arrival_ns, rows, _select_columns(state, columns))
        if len(command.times_ns) < 2:
            raise ChronosError(self._describe_missing_data())
        return command, columns


def _select_columns(signal: Signal, columns: Ints) -> Signal:
    return signal._replace(values=signal.values[:, columns])


def _match_columns(command: Signal, state: Signal) -> Ints:
    """Return the nearest column of `state` for each of `command`, which need not name them."""
    subsample = slice(None, None, len(state.times_ns) // 1000 + 1)
    distances = np.abs(
        command.interpolate(state.times_ns[subsample])[:, :, None]
        - state.values[subsample, None, :]
    )
    columns: Ints = distances.mean(axis=0).argmin(axis=1)
    return columns


def _extract_positions(message: Any) -> Floats:
    if read := COMMAND_TYPES.get(message.__msgtype__):
        command = read(message, 0)
        if isinstance(command, SetpointCommand):
            return np.nan_to_num(command.values)
    raise ChronosError(
        f"{message.__msgtype__} holds no pose or joint positions. Name another topic, or for TF "
        "add --config with the robot file that names its frames."
    )


def _fill_tracks(bag: Bag, *tracks: _TopicTrack) -> None:
    for record in bag.read_records():
        for track in tracks:
            for topic in track.topics:
                if record.channel.topic.lstrip("/") == topic.lstrip("/"):
                    track.add(bag.deserialize_record(record), record.arrival_ns, topic)
    for track in tracks:
        if track.topic.lstrip("/") not in (topic.lstrip("/") for topic in bag.counts):
            raise ChronosError(
                f"The bag has no {track.topic}. {suggest_choice(track.topic, list(bag.counts))}"
                f"{describe_unknown_topics(bag.topic_types)}"
            )


def _validate_lag(lag: LagEstimate | None, remedy: str) -> LagEstimate:
    if lag is None or lag.uncertainty_ms > _MAX_UNCERTAINTY_MS:
        raise ChronosError(remedy)
    return lag


def estimate_actuation_lag(
    bag: Bag, command_topic: str, state_topic: str, states: Iterable[Stream] = ()
) -> LagEstimate:
    """Estimate the state's lag behind the commands. `states` may decode `state_topic`."""
    commands, measurements = _CommandTrack(command_topic), _make_track(state_topic, states)
    _fill_tracks(bag, commands, measurements)
    state = measurements.to_signal(stamped=True)
    command, columns = commands.align_with(state)
    if commands.poses != measurements.poses:
        raise ChronosError("One topic has poses and the other joints. Name two of the same type.")
    fitted = np.arange(3 if commands.poses else len(columns))
    if names := measurements.joint_names:
        # A gripper in the arm's command stalls on purpose, and has a lag of its own.
        is_arm = np.array([not FINGER_JOINT_PATTERN.search(names[index]) for index in columns])
        fitted = fitted[is_arm] if is_arm.any() else fitted
    command, state = _select_columns(command, fitted), _select_columns(state, columns[fitted])
    breaks = np.flatnonzero(np.diff(command.times_ns) > _PAUSE_NS) + 1
    segments = [*map(Signal, np.split(command.times_ns, breaks), np.split(command.values, breaks))]
    lag = estimate_tracking_lag([(segment, state) for segment in segments])
    if lag:
        state = _drop_contacts(command, state, round(lag.lag_ms * MS))
        lag = estimate_tracking_lag([(segment, state) for segment in segments])
    return _validate_lag(lag, f"{_LOW_MOTION}.")


def _drop_contacts(command: Signal, state: Signal, lag_ns: int) -> Signal:
    """Drop the states with an outlying tracking error, which would dominate a least-squares fit."""
    expected = command.interpolate(state.times_ns - lag_ns)
    residuals = expected - state.values
    errors = np.linalg.norm(residuals - np.median(residuals, axis=0), axis=1)
    steps = np.linalg.norm(np.gradient(expected, axis=0), axis=1)
    is_free = errors <= _CONTACT_ERROR_FACTOR * np.median(errors[steps >= steps.mean()])
    return Signal(state.times_ns[is_free], state.values[is_free])


def estimate_camera_bias(
    bag: Bag,
    camera_topic: str,
    state_topic: str,
    states: Iterable[Stream] = (),
    *,
    stamped: bool = True,
) -> tuple[LagEstimate, int]:
    """Estimate the stamp bias, and return it with the stamps' age on arrival in ns.

    The squared difference of two images is approximately a quadratic form in the arm's displacement
    between their captures. The bias is the time shift at which such a form fits best.
    """
    tracks = _ImageChangeTrack(camera_topic), _make_track(state_topic, states)
    _fill_tracks(bag, *tracks)
    images, state = tracks[0].to_signal(stamped=stamped), tracks[1].to_signal(stamped=True)
    age_ns = tracks[0].stamp_age_ns
    if not stamped or abs(age_ns) >= 2 * SECOND:
        age_ns = 0
    remedy = f"{_LOW_MOTION}, in the camera's view and with nothing else moving."
    if tracks[1].poses:
        state.values[:, 3:] = align_quaternion_signs(state.values[:, 3:])
    changes, starts = images.values[1:, 0], find_block_starts(images.times_ns[1:])
    if (
        len(changes) < _MIN_IMAGE_COUNT
        or not changes.any()
        or np.ptp(state.values, axis=0).max() < MIN_VISIBLE_MOTION
    ):
        raise ChronosError(remedy)
    # Relative errors, so that starts and stops, which reveal the timing, get equal weight.
    weights = 1 / (changes + 0.3 * changes.mean()) ** 2
    rows, columns = np.triu_indices(state.values.shape[1])
    observed, costs = changes**2 * weights, []
    for bias_ms in _BIASES_MS:
        deltas = (
            np.diff(state.interpolate(images.times_ns - bias_ms * MS), axis=0) / MIN_VISIBLE_MOTION
        )
        terms = np.c_[deltas[:, rows] * deltas[:, columns], np.ones(len(changes))]
        terms *= weights[:, None]
        fitted = terms @ np.linalg.lstsq(terms.T @ terms, terms.T @ observed, rcond=1e-12)[0]
        costs.append(np.add.reduceat(np.square(fitted - observed), starts))
    return _validate_lag(find_best_shift(_BIASES_MS, np.array(costs).T), remedy), age_ns
