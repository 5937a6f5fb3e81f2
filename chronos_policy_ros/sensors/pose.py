"""Pose streams: PoseStamped, and the base class of all pose streams."""

from collections.abc import Iterator, Mapping
from typing import Literal

import numpy as np

from chronos_policy_ros import serialization
from chronos_policy_ros.array_types import Array, Bools, Floats
from chronos_policy_ros.config.streams import Decoder, Stream, StreamProposal, TopicMessages
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.geometry.actions import POSE_ROTATION
from chronos_policy_ros.geometry.poses import encode_poses
from chronos_policy_ros.sensors.decoding import QUATERNION_TOLERANCE, decode_pose
from chronos_policy_ros.sensors.stamped import StampedDecoder


class BasePoseStream(Stream):
    """A sample is xyz and a unit xyzw quaternion."""

    measures = "pose"
    is_frame_dependent = True

    @property
    def value_shape(self) -> tuple[int, ...]:
        return (7,)

    @property
    def rotation_columns(self) -> Bools:
        return np.array(POSE_ROTATION)

    def encode_values(self, values: Floats, anchor: Floats | None) -> Floats:
        return encode_poses(values, anchor)

    def get_bounded_values(self, values: Floats) -> Floats:
        return values[..., :3]

    def validate_value(self, value: Array) -> Array:
        pose = super().validate_value(value)
        if abs(np.linalg.norm(pose[3:]) - 1) > QUATERNION_TOLERANCE:
            raise ChronosError("give xyz and then a unit xyzw quaternion.")
        return pose


class PoseStream(BasePoseStream):
    type: Literal["pose"]

    message_types = (serialization.POSE,)

    def decoder(self) -> Decoder:
        return StampedDecoder(self, decode_pose)

    @classmethod
    def drafts(cls, topic: str, topics: Mapping[str, TopicMessages]) -> Iterator[StreamProposal]:
        yield StreamProposal("pose", {"type": "pose", "topic": topic})
