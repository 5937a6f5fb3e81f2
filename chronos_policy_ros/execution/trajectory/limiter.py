"""The last stage before a controller. It enforces the limits for any reference."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from operator import truediv

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.geometry.distance import Limit
from chronos_policy_ros.geometry.poses import add_rotation, subtract_quaternions
from chronos_policy_ros.geometry.vectors import (
    Vector,
    add_scaled,
    compute_dot,
    scale_vector,
    subtract_vectors,
)

CORRECTION_FRACTION = 0.6
"""The fraction of the acceleration limit that corrects errors. The rest tracks the reference."""
DISTANCE_FRACTION = 0.9
"""The target slows down for this fraction of the distance limit, so the limit rarely brakes."""
EPSILON = 1e-9


@dataclass(frozen=True)
class Bounds:
    speed: Limit
    acceleration: Limit
    distance: Limit
    """From the target to the measured position."""
    low: Floats | None = None
    high: Floats | None = None


class Limiter:
    """Tracks a reference in Cartesian space. A feasible reference passes unchanged.

    A step is taken only if braking right after it would stop within the bounds. The measured
    position can only reduce the speed: the direction depends on the reference alone. A position
    that starts outside `low` and `high` may move inward, and never outward.
    """

    subtract: Callable[[Vector, Vector], Vector] = staticmethod(subtract_vectors)
    """Return the step to the first position from the second."""
    add: Callable[[Vector, Vector, float], Vector] = staticmethod(add_scaled)
    """Return a position after a step that is multiplied by a factor."""

    def __init__(self, bounds: Bounds, position: Vector) -> None:
        self.bounds = bounds
        self.position = self.initial_position = position
        self._zero = [0.0] * len(self.subtract(position, position))
        self.velocity = self._zero
        self.reference: Vector | None = None
        """The latest one passed to `track`."""
        self.low: Vector = []
        self.high: Vector = []
        """The present bounds of the position. Both are empty if it has none."""
        self._is_outside = False
        self.extend_bounds(position)

    def compute_norm(self, vector: Vector) -> float:
        return math.hypot(*vector)

    def compute_ratio(self, vector: Vector, limit: Limit) -> float:
        """Return the fraction of `limit` that `vector` uses."""
        return math.hypot(*vector) / float(limit)

    def project_limit(self, limit: Limit, direction: Vector) -> float:
        """Return the largest norm that `limit` permits along `direction`, of any length."""
        return float(limit)

    def compute_margin(self, offset: Vector, direction: Vector, radius: Limit) -> tuple[float, int]:
        """Return how far `offset` can move along a unit `direction` until its norm is `radius`.

        The second value is the index of the joint that binds, or 0 for a pose.
        """
        projection = compute_dot(offset, direction)
        slack = max(float(radius) ** 2 - math.hypot(*offset) ** 2, 0)
        return math.sqrt(projection**2 + slack) - projection, 0

    def clip_norm(self, vector: Vector, limit: float) -> Vector:
        norm = self.compute_norm(vector)
        return vector if norm <= limit else scale_vector(vector, limit / norm)

    @property
    def stopping_time_s(self) -> float:
        return self.compute_ratio(self.velocity, self.bounds.acceleration)

    @property
    def stopping_position(self) -> Vector:
        return self.add(self.position, self.velocity, self.stopping_time_s / 2)

    def compute_tracking_speed(self, direction: Vector, tolerance: float) -> float:
        """Return the highest reference speed along `direction` with an error within `tolerance`."""
        error = 0.0
        if self.reference is not None:
            error = self.compute_norm(self.subtract(self.reference, self.position))
        speed = compute_dot(self.velocity, direction) / math.hypot(*direction) ** 2
        lateral = add_scaled(self.velocity, direction, -speed)
        acceleration = self.project_limit(self.bounds.acceleration, direction)
        lateral_acceleration = self.project_limit(self.bounds.acceleration, lateral)
        error += self.compute_norm(lateral) ** 2 / (2 * lateral_acceleration)
        slack = 2 * acceleration * (tolerance - error)
        return speed + math.sqrt(max(slack, 0))

    def extend_bounds(self, position: Vector) -> None:
        """Set the position bounds to the configured ones, extended to include `position`."""
        if self.bounds.low is not None and self.bounds.high is not None:
            low, high = self.bounds.low.tolist(), self.bounds.high.tolist()
            self.low, self.high = list(map(min, low, position)), list(map(max, high, position))
            self._is_outside = self.low != low or self.high != high

    def clamp(self, position: Vector) -> Vector:
        """Return the nearest position within the bounds."""
        for index, low in enumerate(self.low):
            if not low <= position[index] <= self.high[index]:
                return list(map(min, map(max, position, self.low), self.high))
        return position

    def brake(self, step_s: float) -> None:
        self.reference = None
        self._advance(self._accelerate(self._zero, step_s), step_s)

    def apply_idle_time(self, duration_s: float) -> None:
        """Count an interval without published targets as braking, since the arm slowed down."""
        self.velocity = self._accelerate(self._zero, duration_s)

    def move_toward(self, goal: Vector, step_s: float) -> None:
        """Step toward a fixed goal, regardless of the measured position."""
        self.reference = None
        self._step(self._compute_velocity(self.clamp(goal), self._zero, step_s), None, step_s)

    def track(
        self, reference: Vector, measured: Vector, step_s: float, max_stopping_s: float = math.inf
    ) -> None:
        """Step after `reference`, and arrive there slowly enough to stop in `max_stopping_s`."""
        reference = self.clamp(reference)
        previous = reference if self.reference is None else self.reference
        self.reference = reference
        step = self.subtract(reference, previous)
        travel_s = max(step_s, self.compute_ratio(step, self.bounds.speed))
        feedforward = scale_vector(step, 1 / travel_s)
        velocity = self._compute_velocity(reference, feedforward, step_s, max_stopping_s)
        self._step(self._limit_distance(velocity, measured, step_s), measured, step_s)
        if self._is_outside:
            self.extend_bounds(self.position)

    def _compute_velocity(
        self,
        reference: Vector,
        feedforward: Vector,
        step_s: float,
        max_stopping_s: float = math.inf,
    ) -> Vector:
        """Return the velocity that converges on a reference which moves at `feedforward`."""
        error = add_scaled(self.subtract(reference, self.position), feedforward, -step_s)
        distance = self.compute_norm(error)
        correction_s = max(step_s, distance / self._compute_max_speed(distance, error, step_s))
        velocity = add_scaled(feedforward, error, 1 / correction_s)
        acceleration = self.project_limit(self.bounds.acceleration, velocity)
        max_speed = math.sqrt((max_stopping_s * acceleration) ** 2 + acceleration * distance)
        speed_limit = self.project_limit(self.bounds.speed, velocity)
        velocity = self.clip_norm(velocity, min(max_speed, speed_limit))
        if not self.low:
            return velocity
        horizon_s = self._compute_horizon_s(velocity, step_s)
        stop = self.add(self.position, velocity, horizon_s)
        clamped = self.clamp(stop)
        if clamped == stop:
            return velocity
        # Only the axes that approach a bound slow down, so the target slides along it.
        return scale_vector(self.subtract(clamped, self.position), 1 / horizon_s)

    def _limit_distance(self, velocity: Vector, measured: Vector, step_s: float) -> Vector:
        """Scale `velocity` so that the target can stop within the distance limit."""
        speed = self.compute_norm(velocity)
        if speed < EPSILON:
            return velocity
        offset = self.subtract(self.position, measured)
        radius = DISTANCE_FRACTION * self.bounds.distance
        margin, _ = self.compute_margin(offset, scale_vector(velocity, 1 / speed), radius)
        max_speed = min(self._compute_max_speed(margin, velocity, step_s), margin / step_s)
        return self.clip_norm(velocity, max_speed)

    def _compute_max_speed(
        self, stopping_distance: float, direction: Vector, step_s: float
    ) -> float:
        deceleration = CORRECTION_FRACTION * self.project_limit(self.bounds.acceleration, direction)
        half_step = deceleration * step_s / 2
        speed = math.sqrt(half_step**2 + 2 * deceleration * stopping_distance) - half_step
        return max(speed, half_step)

    def _compute_horizon_s(self, velocity: Vector, step_s: float) -> float:
        """Return the time at constant `velocity` that covers one step and a full stop."""
        return step_s + self.compute_ratio(velocity, self.bounds.acceleration) / 2

    def _step(self, desired: Vector, measured: Vector | None, step_s: float) -> None:
        velocity = self._accelerate(desired, step_s)
        if not self._can_stop(velocity, measured, step_s):
            velocity = self._accelerate(self._zero, step_s)
        self._advance(velocity, step_s)

    def _can_stop(self, velocity: Vector, measured: Vector | None, step_s: float) -> bool:
        stop = self.add(self.position, velocity, self._compute_horizon_s(velocity, step_s))
        if math.dist(stop, self.clamp(stop)) > EPSILON:
            return False
        if measured is None:
            return True
        ratio = self.compute_ratio(self.subtract(stop, measured), self.bounds.distance)
        if ratio <= 1:
            return True
        # The arm may have been pushed beyond the limit. The distance may then only decrease.
        offset = self.subtract(self.stopping_position, measured)
        return ratio < self.compute_ratio(offset, self.bounds.distance)

    def _accelerate(self, desired: Vector, step_s: float) -> Vector:
        """Return the velocity nearest `desired` that is reachable within `step_s`."""
        change = subtract_vectors(desired, self.velocity)
        duration_s = self.compute_ratio(change, self.bounds.acceleration)
        if duration_s <= step_s:
            return desired
        return add_scaled(self.velocity, change, step_s / duration_s)

    def _advance(self, velocity: Vector, step_s: float) -> None:
        self.velocity = velocity
        self.position = self.clamp(self.add(self.position, velocity, step_s))


class JointLimiter(Limiter):
    """The bounds apply to each joint separately, and each joint may have its own."""

    def compute_norm(self, vector: Vector) -> float:
        return max(map(abs, vector))

    def compute_ratio(self, vector: Vector, limit: Limit) -> float:
        if isinstance(limit, np.ndarray):
            return self.compute_norm(list(map(truediv, vector, limit.tolist())))
        return self.compute_norm(vector) / limit

    def project_limit(self, limit: Limit, direction: Vector) -> float:
        if not isinstance(limit, np.ndarray):
            return limit
        ratio = self.compute_ratio(direction, limit)
        return self.compute_norm(direction) / ratio if ratio > 0 else float(limit.min())

    def compute_margin(self, offset: Vector, direction: Vector, radius: Limit) -> tuple[float, int]:
        radii = radius.tolist() if isinstance(radius, np.ndarray) else [radius] * len(offset)
        margins = [(math.inf, 0)]
        for index, component in enumerate(direction):
            if abs(component) > EPSILON:
                lead = offset[index] if component > 0 else -offset[index]
                margins.append((max(radii[index] - lead, 0) / abs(component), index))
        return min(margins)


class RotationLimiter(Limiter):
    """Positions are xyzw quaternions, and velocities are rotation vectors."""

    subtract = staticmethod(subtract_quaternions)
    add = staticmethod(add_rotation)
