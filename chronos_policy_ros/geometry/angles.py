"""Continuous joints, whose readings wrap at -pi and pi, or at 0 and 2 pi.

Decoders leave such readings unchanged, since the controller expects the driver's convention.
"""

import math

import numpy as np

from chronos_policy_ros.array_types import Floats

_BOUNDARY_MARGIN_RAD = 0.5
"""The maximum distance from the wrap boundary of the readings before and after a wrap."""
_OVERSHOOT_RAD = 0.01
_LOWER_BOUNDS_RAD = (-math.pi, 0.0)
_MIN_IN_RANGE_FRACTION = 0.98
"""The fraction of readings that must be in range, so that outliers do not hide a wrap."""


def round_to_revolutions(angles_rad: Floats) -> Floats:
    """Round `angles_rad` to the nearest multiples of 2 pi."""
    nearest: Floats = np.round(angles_rad / math.tau) * math.tau
    return nearest


def compute_wrapped_error(offsets_rad: Floats) -> Floats:
    """Return each column's mean absolute offset, ignoring whole revolutions."""
    error_rad: Floats = np.abs(offsets_rad - round_to_revolutions(offsets_rad)).mean(axis=0)
    return error_rad


def unwrap_positions(positions: Floats) -> tuple[Floats, list[int]]:
    """Return an episode's `positions` [N, joints] unwrapped, and the columns that wrapped.

    Any step other than a wrap is preserved, so that outlier detection still finds it.
    """
    continuous, wrapped = positions.copy(), []
    for column in range(positions.shape[1] if len(positions) > 1 else 0):
        steps_rad = _find_wraps(positions[:, column])
        if steps_rad.any():
            continuous[1:, column] -= np.cumsum(steps_rad)
            wrapped.append(column)
    return continuous, wrapped


def _find_wraps(angles_rad: Floats) -> Floats:
    """Return, for each step, the multiple of 2 pi by which the reading wrapped, or 0."""
    wraps_rad = np.zeros(len(angles_rad) - 1)
    for lower_rad in _LOWER_BOUNDS_RAD:
        in_range = np.abs(angles_rad - lower_rad - math.pi) <= math.pi + _OVERSHOOT_RAD
        if in_range.mean() < _MIN_IN_RANGE_FRACTION:
            continue
        # An outlier at the moment of a wrap must not hide the wrap, so one row may be skipped.
        to_boundary_rad = np.abs(
            angles_rad - lower_rad - round_to_revolutions(angles_rad - lower_rad)
        )
        rows = np.flatnonzero(in_range & (to_boundary_rad < _BOUNDARY_MARGIN_RAD))
        steps_rad = round_to_revolutions(np.diff(angles_rad[rows]))
        adjacent = np.diff(rows) <= 2
        wraps_rad[rows[1:][adjacent] - 1] += steps_rad[adjacent]
    return wraps_rad


def can_wrap(angles_rad: Floats) -> bool:
    """Return whether a joint that never wrapped stayed within [-pi, pi] and approached a bound."""
    max_rad = float(np.abs(angles_rad).max())
    is_near_bound = math.pi - _BOUNDARY_MARGIN_RAD < max_rad <= math.pi + _OVERSHOOT_RAD
    return is_near_bound and _find_widest_unused_arc(angles_rad)[1] > math.pi


def compute_wrap_centre(angles_rad: Floats) -> float:
    """Return the angle opposite the widest unused arc, within pi of the first reading."""
    start_rad, width_rad = _find_widest_unused_arc(angles_rad)
    opposite_rad = start_rad + width_rad / 2 + math.pi
    return float(opposite_rad - round_to_revolutions(opposite_rad - angles_rad[0]))


def _find_widest_unused_arc(angles_rad: Floats) -> tuple[float, float]:
    """Return the start and width of the widest arc that contains no reading."""
    used = np.unique(np.round(angles_rad % math.tau, 3))
    widths = np.diff(used, append=used[0] + math.tau)
    widest = widths.argmax()
    return float(used[widest]), float(widths[widest])
