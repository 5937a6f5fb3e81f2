"""Classifies gaps in an arm's commands, by the measured state, as pauses or lost commands.

Distances in this module are in radians, with one metre counted as 2.5 rad.
"""

import numpy as np
from scipy.ndimage import maximum_filter1d, minimum_filter1d

from chronos_policy_ros.array_types import Floats, Ints
from chronos_policy_ros.data.episodes.outliers import MAX_SPAN_RAD
from chronos_policy_ros.data.episodes.time_series import (
    NO_INTERVALS,
    compute_median_period_ns,
    get_gap_threshold_ns,
)
from chronos_policy_ros.geometry.poses import encode_poses
from chronos_policy_ros.timing.lag_estimation import Signal
from chronos_policy_ros.timing.units import MS, SECOND

_RAD_PER_M = 2.5
_NOISE = 0.01
_TOLERANCE = 0.02
# A grasp or a contact may deflect a compliant arm this far from a constant target.
_MAX_DEFLECTION = 0.075
# No controller leaves an arm standing while its target travels this far.
_STALL_DISTANCE = 0.3
_MIN_PAUSE_NS = 50 * MS
# Commands further apart than this are discrete goals, not samples of a motion.
_MAX_PERIOD_NS = 350 * MS
_STEP_NS = 5 * MS
_LAG_NS = 400 * MS
_MIN_REST_NS = 300 * MS
_GRID_NS = 50 * MS
# An operator may take over an arm that has been moving for this long.
_TAKEOVER_NS = 1500 * MS


def estimate_joint_unit(state: Signal) -> float:
    """Return the equivalent of one radian in the unit of `state`, which may be pixels."""
    span = float(np.ptp(state.values, axis=0).max())
    return span / 2 if span > MAX_SPAN_RAD else 1.0


def to_metric_coordinates(state: Signal, *others: Signal, poses: bool) -> list[Signal]:
    """Return the signals in coordinates whose Euclidean distances are in this module's unit."""
    if not poses:
        unit = estimate_joint_unit(state)
        return [Signal(times_ns, values / unit) for times_ns, values in (state, *others)]
    weights = np.array([_RAD_PER_M] * 3 + [0.8] * 6)
    return [Signal(t, encode_poses(values) * weights) for t, values in (state, *others)]


def is_stationary(state: Signal, *, poses: bool) -> bool:
    (measured,) = to_metric_coordinates(state, poses=poses)
    return _compute_extent(measured.values) < _TOLERANCE


def fill_pauses(commands: Signal, state: Signal, *, poses: bool) -> tuple[Signal, Ints]:
    """Return the commands with each pause held, and the [N, 2] intervals of lost commands in ns.

    The last command holds until `state` ends. Before the first, the resting state is the target.
    """
    measured, commanded = to_metric_coordinates(state, commands, poses=poses)
    times_ns, period_ns = commands.times_ns, compute_median_period_ns(commands.times_ns)
    if not _STEP_NS < period_ns <= _MAX_PERIOD_NS:
        period_ns = _STEP_NS
    pause_ns = min(max(5 * period_ns // 2, _MIN_PAUSE_NS), _MAX_PERIOD_NS)
    ends_ns = np.append(times_ns[1:], state.times_ns[-1])
    added_ns, added, lost = [], [], []
    for row in np.flatnonzero(ends_ns - times_ns > pause_ns).tolist():
        begin_ns, end_ns = int(times_ns[row]), int(ends_ns[row])
        during = measured.slice_time(begin_ns, end_ns + 1).values
        if not _has_kept_moving(commanded, row, during):
            is_last = row + 1 == len(times_ns)
            added_ns.append(end_ns if is_last else end_ns - min(period_ns, pause_ns // 2))
            added.append(commands.values[row])
        elif end_ns - begin_ns > get_gap_threshold_ns(period_ns):
            lost.append((begin_ns, end_ns))
    before = measured.slice_time(0, int(times_ns[0]))
    moved = np.flatnonzero(np.linalg.norm(before.values - before.values[:1], axis=1) > _TOLERANCE)
    rest = _find_initial_rest(commanded, measured)
    if len(moved) and not rest and times_ns[0] - before.times_ns[moved[0]] > _TAKEOVER_NS:
        lost.insert(0, (int(before.times_ns[moved[0]]), int(times_ns[0])))
    if rest:
        rest_ns, last_row, at_first_command = rest
        target = commands.values[0] if at_first_command else state.values[last_row]
        added_ns += [rest_ns, int(times_ns[0]) - _STEP_NS]
        added += [target, target]
    all_ns = np.append(times_ns, np.array(added_ns, dtype=np.int64))
    order = np.argsort(all_ns, kind="stable")
    signal = Signal(all_ns[order], np.vstack([commands.values, *added])[order])
    return signal, np.array(lost, dtype=np.int64).reshape(-1, 2)


def _has_kept_moving(commanded: Signal, row: int, during: Floats) -> bool:
    """Return whether the states `during` the gap after command `row` show more than settling."""
    if len(during) < 2:
        return False
    target, time_ns = commanded.values[row], int(commanded.times_ns[row])
    # An arm that lags still retraces the latest commands, which may have led away and back.
    recent = commanded.slice_time(time_ns - _LAG_NS, time_ns + 1).values
    overshoot = 0.5 * _compute_norm(during[0] - target)
    max_divergence = _MAX_DEFLECTION + overshoot + _compute_divergence(recent, target)
    if _compute_divergence(during, target) > max_divergence:
        return True
    if row + 1 == len(commanded.values):
        return False
    # After a pause commands resume unchanged. After a loss they jump to the arm's position.
    jump = commanded.values[row + 1] - target
    steps = np.linalg.norm(np.diff(commanded.values[max(row - 1, 0) : row + 3], axis=0), axis=1)
    neighbours = np.delete(steps, min(row, 1))
    if _compute_norm(jump) <= max(3 * float(neighbours.max(initial=0)), _TOLERANCE):
        return False
    direction = jump / _compute_norm(jump)
    moved, progress = (during[-1] - during[0]) @ direction, (during[-1] - target) @ direction
    return bool(moved > _NOISE and progress > 0.25 * _compute_norm(jump))


def _find_initial_rest(commanded: Signal, measured: Signal) -> tuple[int, int, bool] | None:
    """Return (start_ns, last row, is at the first command) of a rest before the first command."""
    last = int(np.searchsorted(measured.times_ns, commanded.times_ns[0], side="right")) - 1
    if last < 0:
        return None
    position = measured.values[last]
    moved = np.flatnonzero(np.linalg.norm(measured.values[:last] - position, axis=1) > _TOLERANCE)
    rest_ns = int(measured.times_ns[moved[-1] + 1 if len(moved) else 0])
    if commanded.times_ns[0] - rest_ns < _MIN_REST_NS:
        return None
    return rest_ns, last, _compute_norm(commanded.values[0] - position) < _MAX_DEFLECTION


def find_stalls(commands: Signal, state: Signal, *, poses: bool) -> Ints:
    """Return the [N, 2] intervals in ns in which the arm is still while its commands move far."""
    measured, commanded = to_metric_coordinates(state, commands, poses=poses)
    begin_ns = max(commanded.times_ns[0], measured.times_ns[0])
    grid_ns = np.arange(begin_ns, min(commanded.times_ns[-1], measured.times_ns[-1]), _GRID_NS)
    window = SECOND // _GRID_NS + 1
    if len(grid_ns) < window:
        return NO_INTERVALS
    states, targets = measured.interpolate(grid_ns), commanded.interpolate(grid_ns)
    spans = maximum_filter1d(states, window, axis=0) - minimum_filter1d(states, window, axis=0)
    still = maximum_filter1d(np.linalg.norm(spans, axis=1) < _NOISE, window)
    edges = np.flatnonzero(np.diff(still, prepend=False, append=False)).reshape(-1, 2)
    # Commands within the arm's lag have not taken effect yet.
    errors = [np.abs(states[k:] - targets[: len(targets) - k]).mean() for k in range(window)]
    pending_count = int(np.argmin(errors)) + _LAG_NS // _GRID_NS
    intervals = []
    for first, after in edges.tolist():
        effective = targets[first : max(after - pending_count, first + 1)]
        if _compute_extent(effective) > _STALL_DISTANCE + 5 * _compute_extent(states[first:after]):
            intervals.append((grid_ns[first], grid_ns[after - 1]))
    return np.array(intervals, dtype=np.int64).reshape(-1, 2)


def _compute_divergence(path: Floats, target: Floats) -> float:
    """Return the largest increase in distance from `target` along `path`."""
    distances = np.linalg.norm(path - target, axis=1)
    return float((distances - np.minimum.accumulate(distances)).max())


def _compute_extent(path: Floats) -> float:
    return _compute_norm(np.ptp(path, axis=0))


def _compute_norm(vector: Floats) -> float:
    return float(np.linalg.norm(vector))
