"""A tree of TF frames, and lookup of one frame's pose in another."""

from collections import deque
from typing import Any

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.geometry.poses import (
    compute_rotation_vector,
    multiply_quaternions,
    rotate_quaternion,
)
from chronos_policy_ros.sensors.decoding import to_pose_array

_MAX_HISTORY = 4096
"""The number of transforms per edge: 4 s at 1 kHz."""


class TfEdge:
    """A child frame's recent transforms in its parent, oldest first."""

    def __init__(self, parent: str, child: str, *, static: bool) -> None:
        self.parent, self.child, self.static = parent, child, static
        self.received_ns = 0
        """The arrival time of the newest transform."""
        self.keeps_history = False
        self._history: deque[tuple[int, Any]] = deque(maxlen=_MAX_HISTORY)

    @property
    def oldest_ns(self) -> int:
        return self._history[0][0]

    @property
    def newest_ns(self) -> int:
        return self._history[-1][0]

    def add(self, stamp_ns: int, arrival_ns: int, transform: Any) -> None:
        if self._history:
            if stamp_ns == self.newest_ns and not self.static:
                return
            if self.static or not self.keeps_history or stamp_ns < self.newest_ns:
                self._history.clear()
        self._history.append((stamp_ns, transform))
        self.received_ns = arrival_ns

    def interpolate_pose(self, time_ns: int) -> Floats:
        """Interpolate the pose [7] at `time_ns`, and discard the transforms before those used."""
        history = self._history
        while len(history) > 1 and history[1][0] <= time_ns:
            history.popleft()
        before_ns, transform = history[0]
        before = to_pose_array(transform.translation, transform.rotation)
        if self.static or before_ns == time_ns:
            return before
        after_ns, transform = history[1]
        after = to_pose_array(transform.translation, transform.rotation)
        fraction = (time_ns - before_ns) / (after_ns - before_ns)
        position = before[:3] + fraction * (after[:3] - before[:3])
        rotation_vector = fraction * compute_rotation_vector(before[3:], after[3:])
        return np.concatenate([position, rotate_quaternion(before[3:], rotation_vector)])


class TfChain:
    """The edges from two frames up to their nearest common ancestor."""

    def __init__(self, from_frame: list[TfEdge], from_child: list[TfEdge]) -> None:
        self._from_frame, self._from_child = from_frame, from_child
        self.dynamic_edges = [edge for edge in from_frame + from_child if not edge.static]
        for edge in self.dynamic_edges:
            edge.keeps_history = True

    def compute_pose(self, time_ns: int) -> Floats:
        """Return the child's pose [7] in the reference frame at `time_ns`."""
        position, quat_xyzw = [0.0, 0.0, 0.0], [0.0, 0.0, 0.0, 1.0]
        for edge in self._from_child:
            pose = edge.interpolate_pose(time_ns).tolist()
            offset = _rotate_vector(pose[3:], position)
            position = [offset[axis] + pose[axis] for axis in range(3)]
            quat_xyzw = list(multiply_quaternions(pose[3:], quat_xyzw))
        for edge in reversed(self._from_frame):
            pose = edge.interpolate_pose(time_ns).tolist()
            inverse = _invert_quaternion(pose[3:])
            position = _rotate_vector(inverse, [position[axis] - pose[axis] for axis in range(3)])
            quat_xyzw = list(multiply_quaternions(inverse, quat_xyzw))
        return np.array(position + quat_xyzw)


class TfTree:
    def __init__(self) -> None:
        self._edges: dict[str, TfEdge] = {}

    @property
    def frames(self) -> list[str]:
        return sorted({*self._edges, *(edge.parent for edge in self._edges.values())})

    def add(self, stamped: Any, stamp_ns: int, arrival_ns: int, *, static: bool) -> bool:
        """Add a TransformStamped, and return whether the tree's topology changed."""
        parent, child = stamped.header.frame_id.lstrip("/"), stamped.child_frame_id.lstrip("/")
        edge = self._edges.get(child)
        changed = edge is None or edge.parent != parent or edge.static != static
        if changed:
            self._edges[child] = TfEdge(parent, child, static=static)
        self._edges[child].add(stamp_ns, arrival_ns, stamped.transform)
        return changed

    def find_chain(self, frame: str, child: str) -> TfChain | None:
        """Return the chain between `frame` and `child`, or None if they are not connected."""
        frame_ancestors, child_ancestors = self._get_ancestors(frame), self._get_ancestors(child)
        for depth, ancestor in enumerate(child_ancestors):
            if ancestor in frame_ancestors:
                below = frame_ancestors[: frame_ancestors.index(ancestor)]
                return TfChain(
                    [self._edges[name] for name in below],
                    [self._edges[name] for name in child_ancestors[:depth]],
                )
        return None

    def find_root(self, frame: str) -> str:
        return self._get_ancestors(frame)[-1]

    def _get_ancestors(self, frame: str) -> list[str]:
        """Return `frame` and its ancestors. A cycle ends before the first repeated frame."""
        ancestors: dict[str, None] = {}
        while frame not in ancestors:
            ancestors[frame] = None
            if frame in self._edges:
                frame = self._edges[frame].parent
        return list(ancestors)


def _invert_quaternion(quat_xyzw: list[float]) -> list[float]:
    x, y, z, w = quat_xyzw
    return [-x, -y, -z, w]


def _rotate_vector(quat_xyzw: list[float], vector: list[float]) -> list[float]:
    product = list(multiply_quaternions(quat_xyzw, [*vector, 0.0]))
    return list(multiply_quaternions(product, _invert_quaternion(quat_xyzw))[:3])
