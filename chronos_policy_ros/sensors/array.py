"""Array streams, such as tactile pads: Float32MultiArray and Float64MultiArray."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from chronos_policy_ros import serialization
from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.config.base import Count
from chronos_policy_ros.config.streams import (
    Decoder,
    Reading,
    Stream,
    StreamProposal,
    TopicMessages,
)
from chronos_policy_ros.errors import ChronosError

MAX_LENGTH = 4096
_MESSAGE_TYPES = {"float32": "std_msgs/msg/Float32MultiArray", "float64": serialization.FLOAT_ARRAY}
# Commands to controllers and grippers use the same message types, so the topic name decides.
_SENSOR = re.compile(r"tactile|touch|taxel|(?<![a-z])pads?(?![a-z])|skin|pressure|sensor", re.I)
_CONTROL = re.compile(
    r"control|ctrl|set_?point|desired|servo|teleop|leader|action|joint|stiffness|gains"
    r"|gripper|hand|finger",
    re.I,
)


class ArrayStream(Stream):
    type: Literal["array"]
    length: Annotated[Count, Field(ge=1, le=MAX_LENGTH)]
    element: Literal["float32", "float64"] = "float32"
    stamp: Literal["arrival"] = "arrival"
    frame: None = None

    message_types = tuple(_MESSAGE_TYPES.values())
    measures = "array"
    decoding_keys = ("length", "element")
    compatibility_keys = ("length",)

    @property
    def message_type(self) -> str:
        return _MESSAGE_TYPES[self.element]

    @property
    def value_shape(self) -> tuple[int, ...]:
        return (self.length,)

    def decoder(self) -> Decoder:
        return _ArrayDecoder(self.length)

    @classmethod
    def drafts(cls, topic: str, topics: Mapping[str, TopicMessages]) -> Iterator[StreamProposal]:
        if _CONTROL.search(topic) and not _SENSOR.search(topic):
            return
        try:
            length = len(_read_elements(topics[topic].messages[0]))
        except ChronosError:
            return
        if 1 <= length <= MAX_LENGTH:
            element = (
                "float64" if topics[topic].message_type == serialization.FLOAT_ARRAY else "float32"
            )
            keys = {"type": "array", "topic": topic, "length": length, "element": element}
            yield StreamProposal("array", keys)


class _ArrayDecoder(Decoder):
    def __init__(self, length: int) -> None:
        self._length = length

    def decode(self, message: Any, arrival_ns: int, topic: str) -> Reading:
        values = _read_elements(message)
        if len(values) != self._length:
            raise ChronosError(
                f"a message holds {len(values)} numbers, not {self._length}. Correct `length`, "
                "or its publisher."
            )
        if not np.isfinite(values).all():
            raise ChronosError("a message holds NaN or infinity. Fix its publisher.")
        return arrival_ns, "", values


def _read_elements(message: Any) -> Floats:
    """Return the array's values in row-major order, without padding.

    Strides are used only if there is padding, since many publishers set them incorrectly.
    """
    dimensions = message.layout.dim
    data: Floats = message.data[message.layout.data_offset :].astype(np.float64)
    sizes = [dimension.size for dimension in dimensions]
    if not any(sizes) or math.prod(sizes) == len(data):
        return data
    # A dimension's stride is its total extent, which is the step of the preceding dimension.
    steps = [*(dimension.stride for dimension in dimensions[1:]), 1]
    extent = 1
    for size, step in zip(reversed(sizes), reversed(steps), strict=True):
        overlaps = step < extent
        extent += (size - 1) * step
        if size == 0 or overlaps or extent > len(data):
            raise ChronosError(
                f"a message's layout of {' x '.join(map(str, sizes[:8]))} does not match its "
                f"{len(data)} numbers. Fix its publisher's sizes and strides."
            )
    indices = np.zeros(1, np.int64)
    for size, step in zip(sizes, steps, strict=True):
        indices = np.add.outer(indices, step * np.arange(size)).ravel()
    return data[indices]
