"""The `streams` section: the keys that all streams share, and the registry of stream types.

Each type is one module in `sensors`, with a subclass of `Stream` and a `Decoder`. Those modules
import this one, so they are loaded by name on first use.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from pkgutil import resolve_name
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import BeforeValidator, Field, SerializeAsAny

from chronos_policy_ros.array_types import Array, Bools, Floats
from chronos_policy_ros.config.base import Count, Number, Positive, Section, Topic
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.timing.conditions import Modality
from chronos_policy_ros.timing.units import to_ns

STREAM_TYPES = {
    "image": "chronos_policy_ros.sensors.camera.stream:ImageStream",
    "compressed_image": "chronos_policy_ros.sensors.camera.stream:ImageStream",
    "ffmpeg_packet": "chronos_policy_ros.sensors.camera.stream:VideoStream",
    "compressed_video": "chronos_policy_ros.sensors.camera.stream:VideoStream",
    "pose": "chronos_policy_ros.sensors.pose:PoseStream",
    "joints": "chronos_policy_ros.sensors.joints:JointStream",
    "wrench": "chronos_policy_ros.sensors.wrench:WrenchStream",
    "array": "chronos_policy_ros.sensors.array:ArrayStream",
    "tf": "chronos_policy_ros.sensors.tf:TfStream",
}
HistoryLength = Annotated[Count, Field(ge=1, le=1024)]
Seconds = Annotated[Positive, Field(le=2)]
Index = Annotated[Count, Field(ge=0, le=8192)]
Reading = tuple[int, str, Array]
"""A stamp in nanoseconds, a frame_id and a value."""


class TopicSource(NamedTuple):
    """One topic that a stream reads."""

    topic: str
    message_type: str
    latched: bool = False
    """Whether the topic has transient-local durability."""


class TopicMessages(NamedTuple):
    """A topic's first messages in order, from which `chronos init` proposes streams."""

    message_type: str
    messages: Sequence[Any]
    arrivals_ns: Sequence[int] = ()
    """The arrival time of each message, or empty if unknown."""


class StreamProposal(NamedTuple):
    name: str
    """A duplicate name gets a numeric suffix."""
    keys: dict[str, Any]
    """Empty if the topic is skipped, in which case `note` gives the reason."""
    note: str = ""
    """What the user must check or fill in."""


class Decoder(ABC):
    """Converts one stream's messages to readings, for both live data and bags."""

    @abstractmethod
    def decode(self, message: Any, arrival_ns: int, topic: str) -> Reading | None:
        """Return a reading, or None if more messages are needed. Raise ChronosError if invalid."""

    @property
    def missing_input(self) -> str:
        """The input that the next reading still needs and the remedy, or an empty string."""
        return ""

    @property
    def format_label(self) -> str:
        """A camera's image format in brackets, which is appended to its frame_id."""
        return ""

    def reset_image_format(self) -> None:
        """Let the next message set the image format. Until then, other formats are rejected."""
        return None


class Stream(Section):
    """A sensor stream, and the length and spacing of its history in the model's input."""

    type: str
    topic: Topic
    stamp: Literal["header", "arrival"] = "header"
    stamp_bias_s: Annotated[Number, Field(ge=-2, le=2)] = 0.0
    stamp_age_s: Number | None = None
    frame: str | None = None
    observe: bool = True
    count: HistoryLength = 2
    spacing_s: Seconds = 0.1
    max_age_s: Seconds = 0.25

    message_types: ClassVar[tuple[str, ...]]
    measures: ClassVar[str]
    """The measured quantity, such as "pose", "joints" or "wrench", regardless of `type`."""
    modality: ClassVar[Modality] = "state"
    is_frame_dependent: ClassVar[bool] = False
    """Whether the meaning of a value depends on its coordinate frame."""
    decoding_keys: ClassVar[tuple[str, ...]] = ()
    """The type-specific attributes on which a decoded sample depends."""
    compatibility_keys: ClassVar[tuple[str, ...]] = ()
    """The attributes that must be equal in a robot file and a bundle."""
    autoconfig_message_count: ClassVar[int] = 1
    """How many of a topic's first messages `drafts` needs."""
    is_fallback: ClassVar[bool] = False
    """Whether it is proposed only when no other stream measures the same quantity."""

    @abstractmethod
    def decoder(self) -> Decoder: ...

    @classmethod
    @abstractmethod
    def drafts(cls, topic: str, topics: Mapping[str, TopicMessages]) -> Iterator[StreamProposal]:
        """Yield the streams that `chronos init` proposes for a topic of one of `message_types`."""

    @property
    @abstractmethod
    def value_shape(self) -> tuple[int, ...]: ...

    @property
    def message_type(self) -> str:
        return self.message_types[0]

    @property
    def sources(self) -> tuple[TopicSource, ...]:
        """The topics that the stream reads, latched ones first."""
        return (TopicSource(self.topic, self.message_type),)

    @property
    def decoding_settings(self) -> dict[str, Any]:
        """All settings on which a decoded sample depends."""
        keys = ("type", "topic", "stamp", "stamp_bias_s", "frame", *self.decoding_keys)
        return {key: getattr(self, key) for key in keys}

    @property
    def is_camera(self) -> bool:
        return self.modality == "image"

    @property
    def opens_device(self) -> bool:
        """Whether this stack publishes the topic itself."""
        return False

    @property
    def tared(self) -> bool:
        """Whether the resting value before an episode or a run is subtracted."""
        return False

    @property
    def joint_names(self) -> tuple[str, ...]:
        return ()

    @property
    def scaled(self) -> bool:
        """Whether samples are the driver's values times a scale other than 1."""
        return False

    @property
    def radians_per_command(self) -> float:
        """The unit of commands to the measured joints, in radians."""
        return 1.0

    @property
    def wrapping_columns(self) -> list[int]:
        """In a bundle, the indices of the joints whose readings wrap after one revolution."""
        return []

    @property
    def rotation_columns(self) -> Bools:
        """A mask of the model's input columns that hold a rotation, and so are not normalized."""
        return np.zeros(self.value_shape[0], dtype=bool)

    @property
    def model_width(self) -> int:
        return len(self.rotation_columns)

    def encode_values(self, values: Floats, anchor: Floats | None) -> Floats:
        """Encode samples [..., N, D] as model inputs, relative to `anchor` [..., D] if given."""
        return values

    def get_bounded_values(self, values: Floats) -> Floats:
        """Return the columns that a start compares with their range in training."""
        return values

    def as_trained(
        self, frame: str = "", values: Floats | None = None, wrapped: Collection[int] = ()
    ) -> "Stream":
        """Return the stream as a new bundle stores it, with every inferred default made explicit.

        `frame` is the episodes' frame_id, `values` their samples [N, D], and `wrapped` the indices
        of the columns that wrapped.
        """
        return self

    def get_mixed_frames_error(self, frames: Sequence[str]) -> str:
        """Return the error for training on episodes with these distinct frame_ids, or ""."""
        if not self.is_frame_dependent or len(frames) < 2:
            return ""
        return (
            f"the bags give it in the frames {', '.join(frames)}. Set the stream's `frame` "
            "to the right one, and episodes in any other are excluded."
        )

    def get_frame_error(self, trained_frame: str, frame: str) -> str:
        """Return the error for passing samples in `frame` to this trained stream, or ""."""
        if not self.is_frame_dependent or trained_frame in ("", frame):
            return ""
        return (
            f"its frame is '{frame}', but training had '{trained_frame}'. "
            "Publish it in that frame, or retrain."
        )

    def needs_negation(self, trained: "Stream") -> bool:
        """Return whether a bundle that stores `trained` needs this stream's samples negated."""
        return False

    def validate_value(self, value: Array) -> Array:
        """Validate and convert a `value` that a Python caller passes instead of a message."""
        numbers = value.astype(np.float64).ravel()
        if numbers.shape != self.value_shape or not np.isfinite(numbers).all():
            raise ChronosError(f"give {self.value_shape[0]} finite numbers, not {numbers}.")
        return numbers

    @property
    def spacing_ns(self) -> int:
        return to_ns(self.spacing_s)

    @property
    def span_ns(self) -> int:
        return (self.count - 1) * self.spacing_ns


def load_stream_classes() -> list[type[Stream]]:
    return [resolve_name(name) for name in dict.fromkeys(STREAM_TYPES.values())]


def get_autoconfig_message_counts() -> dict[str, int]:
    """Return how many messages `chronos init` needs, by supported message type."""
    return {
        message_type: stream_class.autoconfig_message_count
        for stream_class in load_stream_classes()
        for message_type in stream_class.message_types
    }


def parse_stream(keys: Any) -> Stream:
    """Validate a stream's `keys` against the class that its `type` names."""
    if isinstance(keys, Stream):
        return keys
    if not isinstance(keys, dict):
        raise ValueError("expected a stream's keys, such as `type` and `topic`.")
    if keys.get("type") is None:
        raise ValueError("'type' is missing. Add it.")
    name = str(keys["type"])[:80]
    if name not in STREAM_TYPES:
        choices = ", ".join(map(repr, STREAM_TYPES))
        raise ValueError(f"unknown type '{name}'. Choose from {choices}.")
    stream_class: type[Stream] = resolve_name(STREAM_TYPES[name])
    return stream_class.model_validate(keys)


AnyStream = Annotated[SerializeAsAny[Stream], BeforeValidator(parse_stream)]
