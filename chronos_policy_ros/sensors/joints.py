"""Joint position streams: JointState."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, model_validator

from chronos_policy_ros import serialization
from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.config.base import Number
from chronos_policy_ros.config.streams import (
    Decoder,
    Index,
    Reading,
    Stream,
    StreamProposal,
    TopicMessages,
)
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.geometry import angles

JOINT_STATE = "sensor_msgs/msg/JointState"
FINGER_JOINT_PATTERN = re.compile(r"finger|gripper|knuckle|jaw", re.I)
_GRIPPER_TOPIC = re.compile(r"grip|robotiq|hand(?![a-z])")
_WHEEL = re.compile(r"wheel|caster")
_MAX_PLAUSIBLE_RAD = 7.0
Unit = Literal["rad", "deg"]
RADIANS_PER = {"rad": 1.0, "deg": math.pi / 180}


class JointStream(Stream):
    type: Literal["joints"]
    names: Annotated[tuple[str, ...], Field(min_length=1, max_length=64)]
    indices: tuple[Index, ...] | None = None
    scale: Number = 1.0
    unit: Unit = "rad"
    command_unit: Unit | None = None
    """Defaults to `unit`."""
    turn_centres_rad: dict[str, Number] = {}
    """For each joint that wraps, the centre of the 2 pi interval that the model's inputs use."""

    message_types = (JOINT_STATE,)
    measures = "joints"
    decoding_keys = ("names", "indices", "scale", "unit")
    compatibility_keys = ("names", "scale")
    autoconfig_message_count = 500

    @model_validator(mode="after")
    def _validate_joints(self) -> "JointStream":
        if len(set(self.names)) < len(self.names):
            raise ValueError("a joint is named twice. List each once.")
        if self.indices is not None and len(self.indices) != len(self.names):
            raise ValueError("`indices` and `names` differ in length. Give one index per name.")
        if self.scale == 0:
            raise ValueError("`scale` is 0. Give the factor from the driver's numbers.")
        for name in self.turn_centres_rad.keys() - self.names:
            raise ValueError(f"`turn_centres_rad` has '{name:.80}', and `names` has not. Add it.")
        return self

    @property
    def value_shape(self) -> tuple[int, ...]:
        return (len(self.names),)

    @property
    def joint_names(self) -> tuple[str, ...]:
        return self.names

    @property
    def scaled(self) -> bool:
        return self.scale != 1

    @property
    def radians_per_command(self) -> float:
        return RADIANS_PER[self.command_unit or self.unit]

    @property
    def wrapping_columns(self) -> list[int]:
        return [self.names.index(name) for name in self.turn_centres_rad]

    def encode_values(self, values: Floats, anchor: Floats | None) -> Floats:
        """Unwrap a window [..., N, joints], with its newest sample in the model's interval."""
        if not self.turn_centres_rad:
            return values
        columns, window = self.wrapping_columns, self.get_bounded_values(values)
        newest_first = window[..., ::-1, columns]
        window[..., columns] = np.unwrap(newest_first, axis=-2)[..., ::-1, :]
        return window

    def get_bounded_values(self, values: Floats) -> Floats:
        if not self.turn_centres_rad:
            return values
        columns, centres = self.wrapping_columns, np.array(list(self.turn_centres_rad.values()))
        wrapped = values.copy()
        wrapped[..., columns] -= angles.round_to_revolutions(values[..., columns] - centres)
        return wrapped

    def as_trained(
        self, frame: str = "", values: Floats | None = None, wrapped: Collection[int] = ()
    ) -> Stream:
        if values is None or self.scaled:
            return self
        centres = {
            name: angles.compute_wrap_centre(values[:, column])
            for column, name in enumerate(self.names)
            if column in wrapped or angles.can_wrap(values[:, column])
        }
        return self.model_copy(update={"turn_centres_rad": centres | self.turn_centres_rad})

    def decoder(self) -> Decoder:
        return _JointDecoder(self)

    @classmethod
    def drafts(cls, topic: str, topics: Mapping[str, TopicMessages]) -> Iterator[StreamProposal]:
        """Yield one stream of arm joints and one of fingers, over all publishers on the topic."""
        positions = _group_positions_by_name(topics[topic].messages)
        names = [name for name in positions if not _WHEEL.search(name)]
        fingers = [name for name in names if FINGER_JOINT_PATTERN.search(name)]
        if _GRIPPER_TOPIC.search(topic) and len(names) <= 2:
            fingers = names
        joints = [name for name in names if name not in fingers]
        is_unnamed = not any(message.name for message in topics[topic].messages)
        for stream_name, selected in (("joints", joints), ("gripper", fingers)):
            keys: dict[str, Any] = {"type": "joints", "topic": topic, "names": selected}
            notes = []
            if is_unnamed:
                keys["indices"] = [list(positions).index(name) for name in selected]
                notes.append(f"{topic} names no joints. Give `names` the controller's.")
            if stream_name == "joints" and is_in_degrees([positions[name] for name in selected]):
                keys["unit"] = "deg"
                notes.append(
                    f"{topic} is too large for radians, so it has `unit: deg`. Check that."
                )
            if selected:
                yield StreamProposal(stream_name, keys, " ".join(notes))


def _group_positions_by_name(messages: Sequence[Any]) -> dict[str, list[float]]:
    positions: dict[str, list[float]] = {}
    for message in messages:
        names = message.name or [f"joint_{i + 1}" for i in range(len(message.position))]
        for name, position in zip(names, message.position.tolist(), strict=False):
            if math.isfinite(position):
                positions.setdefault(name, []).append(position)
    return positions


def is_in_degrees(joints: Sequence[Sequence[float]]) -> bool:
    """Return whether half of the nonzero joints exceed 2 pi. One continuous joint alone may."""
    magnitudes = [np.percentile(np.abs(positions), 95) for positions in joints]
    implausible_count = sum(magnitude > _MAX_PLAUSIBLE_RAD for magnitude in magnitudes)
    return implausible_count >= max(2, sum(magnitude > 0.1 for magnitude in magnitudes) / 2)


class _JointDecoder(Decoder):
    """Collects joints by name from messages that may each hold only a subset."""

    def __init__(self, stream: JointStream) -> None:
        self._stream = stream
        self._columns = {name: column for column, name in enumerate(stream.names)}
        self._factor = stream.scale * RADIANS_PER[stream.unit]
        self._positions = [0.0] * len(stream.names)
        self._stamps_ns: dict[int, int] = {}

    def decode(self, message: Any, arrival_ns: int, topic: str) -> Reading | None:
        """Return a reading with the oldest joint's stamp, once every joint has been updated."""
        stamp_ns = (
            serialization.get_stamp_ns(message) if self._stream.stamp == "header" else arrival_ns
        )
        positions = message.position.tolist()
        if message.name:
            named = zip(message.name, positions, strict=False)
            pairs = [(self._columns[name], value) for name, value in named if name in self._columns]
        elif self._stream.indices is None:
            raise ChronosError("its messages name no joints. Add `indices` to the stream.")
        else:
            indices = enumerate(self._stream.indices)
            pairs = [(column, positions[i]) for column, i in indices if i < len(positions)]
        for column, value in pairs:
            if math.isfinite(value):
                self._positions[column] = value
                self._stamps_ns[column] = stamp_ns
        if len(self._stamps_ns) < len(self._columns):
            return None
        oldest_ns = min(self._stamps_ns.values())
        self._stamps_ns.clear()
        return oldest_ns, message.header.frame_id, np.array(self._positions) * self._factor

    @property
    def missing_input(self) -> str:
        missing = [name for name, column in self._columns.items() if column not in self._stamps_ns]
        return (
            f"no position for {', '.join(missing)}. Check `names` against the topic, and the "
            "driver."
        )
