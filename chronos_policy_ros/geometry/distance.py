"""Distances between two states of an arm, which are poses or joint positions."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from chronos_policy_ros.array_types import Floats

# Typical lever arms, which convert an angle to a displacement of the tool.
_TOOL_LENGTH_M = 0.25
_ARM_LENGTH_M = 0.5

Limit = float | Floats
"""One number, or one for each joint."""


class Distance(NamedTuple):
    """A translation and an angle. For joints, `radians` is the largest joint difference."""

    metres: float
    radians: float
    joint: str = ""
    """The joint whose difference `radians` is."""

    def exceeds(self, other: "Distance") -> bool:
        return self.metres > other.metres or self.radians > other.radians

    def scale(self, factor: float) -> "Distance":
        return Distance(self.metres * factor, self.radians * factor)

    def add(self, other: "Distance") -> "Distance":
        return Distance(self.metres + other.metres, self.radians + other.radians)

    def __str__(self) -> str:
        angle = f"{math.degrees(self.radians):.1f} degrees"
        if self.joint:
            return f"{angle} at {self.joint}"
        if self.metres == 0:
            return angle
        return f"{1000 * self.metres:.0f} mm and {angle}"


class StateSpace(Protocol):
    joints: tuple[str, ...]
    """Their names. A pose has none."""
    weights: Floats
    """Multiplies a state so that Euclidean distances approximate tool travel in metres."""

    def measure(self, first: Floats, second: Floats) -> Distance: ...

    def to_metres(self, distance: Distance) -> float:
        """Return the approximate tool travel that covers `distance`."""

    def align(self, state: Floats, reference: Floats) -> Floats:
        """Return the representation of `state` that is numerically closest to `reference`."""


class PoseSpace:
    joints: tuple[str, ...] = ()

    def __init__(self) -> None:
        # A quaternion changes by half the angle.
        self.weights: Floats = np.array([1, 1, 1, *[2 * _TOOL_LENGTH_M] * 4])

    def measure(self, first: Floats, second: Floats) -> Distance:
        a, b = first.tolist(), second.tolist()
        negated = [-component for component in b[3:]]
        chord = min(math.dist(a[3:], b[3:]), math.dist(a[3:], negated))
        return Distance(math.dist(a[:3], b[:3]), 4 * math.asin(min(chord / 2, 1)))

    def to_metres(self, distance: Distance) -> float:
        return max(distance.metres, _TOOL_LENGTH_M * distance.radians)

    def align(self, state: Floats, reference: Floats) -> Floats:
        if state[3:].dot(reference[3:]) >= 0:
            return state
        return np.concatenate([state[:3], -state[3:]])


class JointSpace:
    def __init__(self, joints: Sequence[str]) -> None:
        self.joints = tuple(joints)
        self.weights: Floats = np.full(len(joints), _ARM_LENGTH_M)

    def measure(self, first: Floats, second: Floats) -> Distance:
        differences = np.abs(first - second).tolist()
        largest = max(differences)
        return Distance(0.0, largest, self.joints[differences.index(largest)])

    def to_metres(self, distance: Distance) -> float:
        return _ARM_LENGTH_M * distance.radians

    def align(self, state: Floats, reference: Floats) -> Floats:
        return state


class DistanceLimit(NamedTuple):
    """The largest permitted distance between two states of `space`."""

    space: StateSpace
    metres: float
    radians: Limit

    @property
    def travel_m(self) -> float:
        """The approximate tool travel that covers the limit of every joint."""
        return self.space.to_metres(Distance(self.metres, float(np.max(self.radians))))

    def scale(self, factor: float) -> "DistanceLimit":
        return DistanceLimit(self.space, self.metres * factor, self.radians * factor)

    def is_exceeded(self, first: Floats, second: Floats) -> bool:
        if isinstance(self.radians, np.ndarray):
            return bool((np.abs(first - second) > self.radians).any())
        metres, radians, _ = self.space.measure(first, second)
        return metres > self.metres or radians > self.radians

    def measure_worst(self, first: Floats, second: Floats) -> Distance:
        """Return the distance of two poses, or of the joint that is farthest for its limit."""
        if not self.space.joints:
            return self.space.measure(first, second)
        differences = np.abs(first - second)
        index = int(np.argmax(differences / self.radians))
        return Distance(0.0, float(differences[index]), self.space.joints[index])


def compute_travel_m(space: StateSpace, first: Floats, second: Floats) -> float:
    """Return the weighted Euclidean distance between two states."""
    offset = (space.align(first, second) - second) * space.weights
    return math.sqrt(offset.dot(offset))
