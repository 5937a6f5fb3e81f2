"""Decoding of message types that hold a header and exactly one sample."""

from collections.abc import Callable
from typing import Any

from chronos_policy_ros import serialization
from chronos_policy_ros.array_types import Array
from chronos_policy_ros.config.streams import Decoder, Reading, Stream


class StampedDecoder(Decoder):
    def __init__(self, stream: Stream, decode_value: Callable[[Any], Array]) -> None:
        self._decode_value = decode_value
        self._use_header = stream.stamp == "header"

    def decode(self, message: Any, arrival_ns: int, topic: str) -> Reading:
        stamp_ns = serialization.get_stamp_ns(message) if self._use_header else arrival_ns
        return stamp_ns, message.header.frame_id, self._decode_value(message)
