"""The past path of a target, which is the only path on which it may retract."""

import math

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.geometry.distance import StateSpace

SPACING_M = 0.001
_CAPACITY = 2048
# Where the path passes this close to itself, the return route omits the loop.
_SHORTCUT_M = 0.003
_MAX_CORNERS = 300
# Of two waypoints that are equally near a reading, the one earlier on the route is chosen.
_ARC_LENGTH_COST = 0.02


class TargetHistory:
    """Past targets, multiplied by their space's weights so that distances are in metres."""

    def __init__(self, space: StateSpace, start: Floats) -> None:
        self._space = space
        self._points = np.empty((_CAPACITY, len(start)))
        self._points[0] = start * space.weights
        self._count = 1

    def add(self, target: Floats) -> None:
        point = target * self._space.weights
        if math.dist(point.tolist(), self._points[self._count - 1].tolist()) < SPACING_M:
            return
        if self._count == _CAPACITY:
            self._count = _CAPACITY // 2
            self._points[: self._count] = self._points[self._count :]
        self._points[self._count] = point
        self._count += 1

    def find_nearest(self, target: Floats, reading: Floats, radius_m: float) -> Floats:
        """Return the past target within `radius_m` of `target` that is nearest `reading`."""
        points = self._get_recent_points(target, radius_m)
        point = self._space.align(reading, target) * self._space.weights
        nearest: Floats = points[np.argmin(np.linalg.norm(points - point, axis=1))]
        return nearest / self._space.weights

    def plan_return(self, target: Floats, radius_m: float) -> "ReturnRoute":
        points = self._get_recent_points(target, radius_m)
        corners = [0]
        while corners[-1] < len(points) - 1 and len(corners) < _MAX_CORNERS:
            index = corners[-1]
            distances_m = np.linalg.norm(points[index:] - points[index], axis=1)
            last_close = int(np.flatnonzero(distances_m < _SHORTCUT_M)[-1])
            corners.append(index + max(last_close, 1))
        return ReturnRoute(self._space, points[corners])

    def _get_recent_points(self, target: Floats, radius_m: float) -> Floats:
        """Return the points from `target` back to where the path first leaves `radius_m`."""
        points = np.vstack([target * self._space.weights, self._points[: self._count][::-1]])
        outside = np.flatnonzero(np.linalg.norm(points - points[0], axis=1) > radius_m)
        return points[: outside[0]] if len(outside) else points


class ReturnRoute:
    """Waypoints that are `SPACING_M` apart. The first is the current target."""

    def __init__(self, space: StateSpace, corners: Floats) -> None:
        self._space = space
        lengths_m = np.linalg.norm(np.diff(corners, axis=0), axis=1)
        corners_m = np.concatenate([[0], np.cumsum(lengths_m)])
        self._arc_m = np.linspace(0, corners_m[-1], math.ceil(corners_m[-1] / SPACING_M) + 1)
        self._points = np.column_stack([np.interp(self._arc_m, corners_m, c) for c in corners.T])
        self.last_index = len(self._points) - 1

    def get_waypoint(self, index: int) -> Floats:
        waypoint: Floats = self._points[index] / self._space.weights
        return waypoint

    def find_nearest_index(self, reading: Floats) -> int:
        point = self._space.align(reading, self.get_waypoint(0)) * self._space.weights
        distances_m = np.linalg.norm(self._points - point, axis=1)
        return int(np.argmin(distances_m + _ARC_LENGTH_COST * self._arc_m))
