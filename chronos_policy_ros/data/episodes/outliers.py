"""Detection of spikes: a few samples that jump further than is physically possible, and return."""

import numpy as np

from chronos_policy_ros.array_types import Bools, Floats
from chronos_policy_ros.data.episodes.time_series import compute_median_period_ns
from chronos_policy_ros.geometry.poses import align_quaternion_signs
from chronos_policy_ros.timing.lag_estimation import Signal
from chronos_policy_ros.timing.units import MS, SECOND

MAX_SPAN_RAD = 13.0
"""Joints that move further than this, a little over two revolutions, are not in radians."""
_MAX_SPIKE_NS = 250 * MS
_STEP_FACTOR = 8
_EDGE_SAMPLES = 3


def _compute_robust_range(values: Floats) -> Floats:
    low, high = np.quantile(values, (0.02, 0.98), axis=0)
    span: Floats = high - low
    return span


def estimate_radian_scale(positions: Floats) -> float:
    """Return the equivalent of one radian in joint positions [N, D], judged by their magnitude.

    One joint may make many revolutions. If several seem to, they are in degrees, pixels or counts.
    """
    peaks = np.quantile(np.abs(positions), 0.9, axis=0)
    if (peaks > 4 * np.pi).sum() >= min(2, len(peaks)):
        return float(peaks.max()) / np.pi
    return 1.0


def find_joint_spikes(signal: Signal) -> Bools:
    threshold = (0.1 + 3 * _get_period_s(signal)) * estimate_radian_scale(signal.values)
    span = _compute_robust_range(signal.values)
    # A joint that has many spikes has a wide range too, but then most of its values lie close.
    low, high = np.quantile(signal.values, (0.1, 0.9), axis=0)
    is_wide = (high - low > MAX_SPAN_RAD) | (_get_period_s(signal) > 0.025)
    other_unit = (span > MAX_SPAN_RAD) & is_wide
    return _find_spikes(signal, np.where(other_unit, np.maximum(1.5 * span, threshold), threshold))


def find_pose_spikes(signal: Signal) -> Bools:
    period_s = _get_period_s(signal)
    values = np.hstack([signal.values[:, :3], align_quaternion_signs(signal.values[:, 3:])])
    thresholds = [0.03 + period_s] * 3 + [0.1 + 2 * period_s] * 4
    return _find_spikes(Signal(signal.times_ns, values), np.array(thresholds))


def find_width_spikes(signal: Signal, travel: float, *, commanded: bool) -> Bools:
    """Return a spike mask. A command may cross `travel` at once, and a measured width in 0.1 s."""
    fraction = 1.5 if commanded else min(0.3 + 10 * _get_period_s(signal), 1.5)
    return _find_spikes(signal, fraction * np.maximum(_compute_robust_range(signal.values), travel))


def find_extreme_spikes(signal: Signal, min_scale: float) -> Bools:
    """Return a spike mask for a quantity that can really jump, as a force does on impact."""
    scale = max(float(np.quantile(np.abs(signal.values), 0.98, axis=0).max()), min_scale)
    return _find_spikes(signal, np.full(signal.values.shape[1], 10 * scale))


def _get_period_s(signal: Signal) -> float:
    return compute_median_period_ns(signal.times_ns) / SECOND


def _find_spikes(signal: Signal, min_threshold: Floats) -> Bools:
    times_ns, values = signal
    is_spike = np.zeros(len(values), dtype=bool)
    if len(values) <= 2 * _EDGE_SAMPLES:
        return is_spike
    steps = np.abs(np.diff(values, axis=0))
    threshold = np.maximum(min_threshold, _STEP_FACTOR * np.quantile(steps, 0.8, axis=0))
    jump_rows = np.flatnonzero((steps > threshold).any(axis=1)) + 1
    return_row = 0
    for index, first in enumerate(jump_rows.tolist()):
        if first <= return_row:
            continue
        columns = steps[first - 1] > threshold
        before, size = values[first - 1, columns], steps[first - 1, columns]
        for later in jump_rows[index + 1 :]:
            if times_ns[later] - times_ns[first] > _MAX_SPIKE_NS:
                break
            if (np.abs(values[later, columns] - before) < size / 2).all():
                is_spike[first:later], return_row = True, int(later)
                break
        if return_row > first:
            continue
        # At either end there is only one jump.
        if first <= _EDGE_SAMPLES and times_ns[first] - times_ns[0] < _MAX_SPIKE_NS:
            is_spike[:first] = True
        is_at_end = len(values) - first <= _EDGE_SAMPLES
        if is_at_end and times_ns[-1] - times_ns[first - 1] < _MAX_SPIKE_NS:
            is_spike[first:] = True
    return is_spike
