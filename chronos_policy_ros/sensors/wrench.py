"""Force and torque streams: WrenchStamped. A sample is always the wrench on the robot."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal

import numpy as np
from pydantic import SerializerFunctionWrapHandler, model_serializer

from chronos_policy_ros import serialization
from chronos_policy_ros.array_types import Floats, Ints
from chronos_policy_ros.config.streams import (
    Decoder,
    HistoryLength,
    Seconds,
    Stream,
    StreamProposal,
    TopicMessages,
)
from chronos_policy_ros.sensors.decoding import to_finite_array
from chronos_policy_ros.sensors.stamped import StampedDecoder
from chronos_policy_ros.timing.units import MS

TARE_NS = 200 * MS


def compute_resting_value(capture_ns: Ints, values: Floats, start_ns: int) -> Floats:
    """Return the median of the last `TARE_NS` of `values` up to `start_ns`, or the first sample."""
    end = max(int(np.searchsorted(capture_ns, start_ns, side="right")), 1)
    begin = int(np.searchsorted(capture_ns, capture_ns[end - 1] - TARE_NS))
    resting: Floats = np.median(values[begin:end], axis=0)
    return resting


# Franka's broadcaster, and its ROS 1 state controller.
_BY_ROBOT_TOPIC = re.compile(r"/(external_wrench_in_(stiffness|base)_frame|F_ext)$")


class WrenchStream(Stream):
    type: Literal["wrench"]
    tare: bool = True
    acts: Literal["on_robot", "by_robot"] | None = None
    """The driver's sign convention. With None, it is inferred from the topic name."""
    count: HistoryLength = 32
    spacing_s: Seconds = 0.01

    message_types = (serialization.WRENCH,)
    measures = "wrench"
    modality = "force"
    is_frame_dependent = True
    decoding_keys = ("negated",)
    compatibility_keys = ("tare",)

    @model_serializer(mode="wrap")
    def _omit_unset_acts(self, dump: SerializerFunctionWrapHandler) -> Any:
        keys = dump(self)
        if self.acts is None:
            keys.pop("acts", None)
        return keys

    @property
    def negated(self) -> bool:
        if self.acts is None:
            return _BY_ROBOT_TOPIC.search(self.topic) is not None
        return self.acts == "by_robot"

    def as_trained(
        self, frame: str = "", values: Floats | None = None, wrapped: Collection[int] = ()
    ) -> Stream:
        return self.model_copy(update={"acts": "by_robot" if self.negated else "on_robot"})

    def needs_negation(self, trained: Stream) -> bool:
        """A bundle that stores no `acts` was trained with the driver's sign."""
        return self.negated and isinstance(trained, WrenchStream) and trained.acts is None

    @property
    def value_shape(self) -> tuple[int, ...]:
        return (6,)

    @property
    def tared(self) -> bool:
        return self.tare

    def decoder(self) -> Decoder:
        if self.negated:
            return StampedDecoder(self, lambda message: -decode_wrench(message))
        return StampedDecoder(self, decode_wrench)

    @classmethod
    def drafts(cls, topic: str, topics: Mapping[str, TopicMessages]) -> Iterator[StreamProposal]:
        keys = {"type": "wrench", "topic": topic}
        if _BY_ROBOT_TOPIC.search(topic):
            keys["acts"] = "by_robot"
        yield StreamProposal("wrench", keys)


def decode_wrench(message: Any) -> Floats:
    force, torque = message.wrench.force, message.wrench.torque
    return to_finite_array((force.x, force.y, force.z, torque.x, torque.y, torque.z))
