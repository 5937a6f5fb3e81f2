"""Reconstructs a joint trajectory controller's setpoints from the trajectories sent to it."""

from itertools import pairwise

import numpy as np
from scipy.interpolate import CubicHermiteSpline

from chronos_policy_ros.array_types import Floats, Ints
from chronos_policy_ros.timing.lag_estimation import Signal
from chronos_policy_ros.timing.units import MS, SECOND

_STEP_NS = 10 * MS
_IDLE_NS = 100 * MS
_JOIN_NS = 250 * MS
_SAG_RAD = 0.06


def sample_trajectories(due_ns: Ints, arrival_ns: Ints, rows: Floats, state: Signal) -> Signal:
    """Return the setpoints [M, D] while any trajectory is active, from `CommandReader` samples.

    `rows` [N, 2 D] holds positions and velocities. A trajectory replaces the last on arrival, and
    starts from the current setpoint. Interpolation is cubic with velocities, else linear.
    """
    joints, begin_ns, end_ns = rows.shape[1] // 2, int(state.times_ns[0]), int(state.times_ns[-1])
    first_rows = np.flatnonzero(np.diff(arrival_ns, prepend=-1)).tolist()
    times_parts, value_parts = [np.zeros(0, np.int64)], [np.zeros((0, joints))]
    position, velocity, reached_ns = state.values[0], np.zeros(joints), None
    for first, after in pairwise([*first_rows, len(rows)]):
        from_ns = max(int(arrival_ns[first]), begin_ns)
        replaced_ns = min(int(arrival_ns[after]), end_ns) if after < len(rows) else end_ns
        times_ns = due_ns[first:after]
        ended_before_start = arrival_ns[first] < begin_ns and times_ns[-1] <= begin_ns
        if replaced_ns <= from_ns or ended_before_start:
            continue
        if reached_ns is None or from_ns - reached_ns > _IDLE_NS:
            (measured,) = state.interpolate(np.array([from_ns]))
            if reached_ns is None or np.abs(measured - position).max() > _SAG_RAD:
                position = measured
        positions, velocities = rows[first:after, :joints], rows[first:after, joints:]
        is_missing = np.isnan(positions)
        positions = np.where(is_missing, position, positions)
        velocities = np.where(is_missing, 0, velocities)
        # In a recording that begins during a motion, the setpoint of that moment is unknown.
        joined_late = reached_ns is None and times_ns[0] < min(begin_ns + _JOIN_NS, replaced_ns)
        if times_ns[0] > from_ns and joined_late:
            from_ns = int(times_ns[0])
        elif times_ns[0] > from_ns:
            times_ns = np.insert(times_ns, 0, from_ns)
            positions = np.vstack([position, positions])
            velocities = np.vstack([velocity, velocities])
        reached_ns = max(min(replaced_ns, int(times_ns[-1])), from_ns)
        grid_ns = np.append(np.arange(from_ns, reached_ns, _STEP_NS), reached_ns)
        values, velocity = _interpolate(Signal(times_ns, positions), velocities, grid_ns)
        position = values[-1]
        if reached_ns == replaced_ns and after < len(rows):
            grid_ns, values = grid_ns[:-1], values[:-1]
        else:
            velocity = np.zeros(joints)
        times_parts.append(grid_ns)
        value_parts.append(values)
    return Signal(np.concatenate(times_parts), np.concatenate(value_parts))


def _interpolate(points: Signal, velocities: Floats, times_ns: Ints) -> tuple[Floats, Floats]:
    """Return the positions at `times_ns` and the final velocity, which is zero unless cubic."""
    if len(points.times_ns) < 2 or not np.isfinite(velocities).all():
        return points.interpolate(times_ns), np.zeros(velocities.shape[1])
    points_s = (points.times_ns - points.times_ns[0]) / SECOND
    times_s = np.minimum((times_ns - points.times_ns[0]) / SECOND, points_s[-1])
    curve = CubicHermiteSpline(points_s, points.values, velocities)
    return curve(times_s), curve(times_s[-1], 1)
