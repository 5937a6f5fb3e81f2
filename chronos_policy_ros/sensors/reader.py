"""Conversion of one stream's messages to samples with capture times."""

from typing import Any

import numpy as np
from rosbags.serde import SerdeError

from chronos_policy_ros import serialization
from chronos_policy_ros.array_types import Array
from chronos_policy_ros.config.streams import Stream
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.messages import StreamHealth
from chronos_policy_ros.timing.history import Sample
from chronos_policy_ros.timing.units import MS, SECOND, to_ns

MAX_AHEAD_NS = 20 * MS
MAX_BEHIND_NS = 2 * SECOND
_YEAR_NS = 365 * 86_400 * SECOND
MIN_VISIBLE_MOTION = 0.02
"""The arm displacement, in m or rad, beyond which a working camera's images must differ."""
_DELAY_WINDOW = 16
_USE_ARRIVAL = "set `stamp: arrival`."


class StreamReader:
    """Decodes messages, and rejects those with an invalid value, frame or stamp."""

    def __init__(self, name: str, stream: Stream) -> None:
        self.name, self.stream = name, stream
        self.health = StreamHealth(name)
        self.stamp_age_ns: int | None = None
        """The stamp age of the latest reading, even if its stamp was rejected."""
        self._bias_ns = to_ns(stream.stamp_bias_s)
        self._decoder = stream.decoder()
        self._message_types = {source.topic: source.message_type for source in stream.sources}
        self._is_camera = stream.is_camera
        self._pixels: Array | None = None

    def read_serialized(self, data: bytes, arrival_ns: int, topic: str = "") -> Sample | None:
        message_type = self._message_types[topic or self.stream.topic]
        # A view saves the deserializer's copy of an image.
        buffer = memoryview(data) if self._is_camera else data
        try:
            message = serialization.deserialize(buffer, message_type)
        except SerdeError:
            self._set_error(f"a message is not a {message_type}. Check the stream's `type`.")
            return None
        return self.read(message, arrival_ns, topic)

    def read(self, message: Any, arrival_ns: int, topic: str = "") -> Sample | None:
        """Return the sample, or None with the cause in `health.problem`.

        `topic` is needed only for a message from a source other than `stream.topic`.
        """
        try:
            sample = self.decode_sample(message, arrival_ns, topic)
        except ChronosError as error:
            self._set_error(str(error))
            # Any run is in a hold by now, and the next start checks the image format again.
            if arrival_ns - self.health.newest_ns > to_ns(self.stream.max_age_s) + SECOND:
                self._decoder.reset_image_format()
            return None
        if sample is None and (missing := self.missing_input):
            self._set_error(missing)
        return sample

    @property
    def missing_input(self) -> str:
        """The input that the next sample still needs, or an empty string."""
        return self._decoder.missing_input

    def _set_error(self, error: str) -> None:
        self.health = self.health._replace(problem=error)

    def decode_sample(self, message: Any, arrival_ns: int, topic: str = "") -> Sample | None:
        """Return the sample, or None if more messages are needed. Raise ChronosError if invalid."""
        stream = self.stream
        reading = self._decoder.decode(message, arrival_ns, topic or stream.topic)
        if reading is None:
            return None
        stamp_ns, frame_id, value = reading
        self.stamp_age_ns = arrival_ns - stamp_ns
        if stream.frame is not None and frame_id != stream.frame:
            raise ChronosError(
                f"its frame is '{frame_id}', not '{stream.frame}'. Correct `frame`, or the driver."
            )
        capture_ns = self._compute_capture_ns(stamp_ns, arrival_ns)
        unchanged_since_ns = capture_ns
        if self._is_camera:
            if self._pixels is not None and np.array_equal(value, self._pixels):
                unchanged_since_ns = min(self.health.unchanged_since_ns, capture_ns)
            self._pixels = value
        count, delay_ns = self.health.count + 1, self.health.delay_ns
        delay_ns += (arrival_ns - capture_ns - delay_ns) // min(count, _DELAY_WINDOW)
        self.health = StreamHealth(
            self.name,
            capture_ns,
            unchanged_since_ns,
            delay_ns,
            count,
            frame_id + self._decoder.format_label,
        )
        return Sample(capture_ns, arrival_ns, value)

    def _compute_capture_ns(self, stamp_ns: int, arrival_ns: int) -> int:
        if stamp_ns == 0:
            raise ChronosError(f"stamps are zero. Make the driver stamp them, or {_USE_ARRIVAL}")
        capture_ns = stamp_ns - self._bias_ns
        age_ns = arrival_ns - capture_ns
        if stamp_ns < _YEAR_NS and age_ns > _YEAR_NS:
            raise ChronosError(
                f"stamps are {stamp_ns / SECOND:.1f} s after zero, so they are simulation time or "
                f"uptime. Turn `use_sim_time` off in the driver, or {_USE_ARRIVAL}"
            )
        if not -MAX_AHEAD_NS <= age_ns <= MAX_BEHIND_NS:
            raise ChronosError(
                f"stamps are {abs(age_ns) / SECOND:.3f} s {'behind' if age_ns > 0 else 'ahead of'} "
                f"this host. Synchronize the clocks, check `stamp_bias_s`, or {_USE_ARRIVAL}"
            )
        # A previous stamp in the future dates from before this host's clock stepped back.
        if capture_ns <= self.health.newest_ns <= arrival_ns + MAX_AHEAD_NS:
            error = "repeat" if capture_ns == self.health.newest_ns else "run backwards"
            raise ChronosError(
                f"stamps {error}. Look for a second publisher, fix the driver, or {_USE_ARRIVAL}"
            )
        return capture_ns
