"""The layout of action vectors.

An action concatenates one part per arm. In messages a part is absolute, with 7-D poses:

    pose         target pose
    compliance   nominal pose, virtual pose, stiffness in N/m
    joints       one position per joint

followed by the gripper's width, if any. The model uses 9-D poses, which may be relative.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from chronos_policy_ros.array_types import Bools, Floats
from chronos_policy_ros.geometry.poses import decode_poses, encode_poses

ActionKind = Literal["pose", "compliance", "joints"]
_POSE_COUNTS = {"pose": 1, "compliance": 2, "joints": 0}
POSE_ROTATION = [False] * 3 + [True] * 6
"""A mask of the rotation columns of a 9-D pose."""


@dataclass(frozen=True)
class ArmActions:
    """The layout of one arm's part of an action."""

    kind: ActionKind
    state: str
    """The stream that measures the arm. Its newest sample anchors relative poses."""
    relative: bool = False
    joints: int = 0
    gripper: bool = False

    def __str__(self) -> str:
        label: str = self.kind
        if self.joints:
            label = f"{self.joints} joints"
        elif self.relative:
            label = f"relative {label}"
        gripper = " and a gripper" if self.gripper else ""
        return f"{label} on '{self.state}'{gripper}"

    @property
    def pose_count(self) -> int:
        return _POSE_COUNTS[self.kind]

    @property
    def motion_width(self) -> int:
        """The number of columns before the gripper's width."""
        stiffness_count = 1 if self.kind == "compliance" else 0
        return 7 * self.pose_count + stiffness_count + self.joints

    @property
    def width(self) -> int:
        return self.motion_width + 1 if self.gripper else self.motion_width

    @property
    def model_width(self) -> int:
        return self.width + 2 * self.pose_count

    @property
    def quaternion_slices(self) -> list[slice]:
        return [slice(7 * i + 3, 7 * i + 7) for i in range(self.pose_count)]


class ActionSpace:
    """Converts actions between the message representation and the model's."""

    def __init__(self, arms: Sequence[ArmActions]) -> None:
        self.arms = tuple(arms)
        self.width = sum(arm.width for arm in arms)
        self.model_width = sum(arm.model_width for arm in arms)

    def split(self, actions: Floats) -> Iterator[tuple[ArmActions, Floats]]:
        start = 0
        for arm in self.arms:
            yield arm, actions[..., start : start + arm.width]
            start += arm.width

    def encode(self, actions: Floats, anchors: Mapping[str, Floats]) -> Floats:
        """Encode [..., N, width] as [..., N, model_width]. `anchors` are poses by state stream."""
        parts = []
        for arm, part in self.split(actions):
            anchor = anchors.get(arm.state)
            parts += [
                encode_poses(part[..., 7 * i : 7 * i + 7], anchor) for i in range(arm.pose_count)
            ]
            parts.append(part[..., 7 * arm.pose_count :])
        return np.concatenate(parts, axis=-1)

    def decode(self, encoded: Floats, anchors: Mapping[str, Floats]) -> Floats:
        """Invert `encode` for [N, model_width]."""
        parts = []
        start = 0
        for arm in self.arms:
            part = encoded[:, start : start + arm.model_width]
            anchor = anchors.get(arm.state)
            parts += [
                decode_poses(part[:, 9 * i : 9 * i + 9], anchor) for i in range(arm.pose_count)
            ]
            parts.append(part[:, 9 * arm.pose_count :])
            start += arm.model_width
        return np.concatenate(parts, axis=1)

    @property
    def rotation_columns(self) -> Bools:
        """A mask of the model's columns that hold rotation matrix rows."""
        mask: list[bool] = []
        for arm in self.arms:
            mask += POSE_ROTATION * arm.pose_count + [False] * (
                arm.model_width - 9 * arm.pose_count
            )
        return np.array(mask)
