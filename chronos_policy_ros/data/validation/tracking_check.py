"""Checks that the measured state tracks the commands after a lag, and diagnoses a mismatch.

`check_joint_tracking` and `check_pose_tracking` evaluate one `(commands, states)` pair of signals
per episode jointly. Times increase, at any rates. A command holds until the next one; pass a
trajectory as its timed points. States outside the commands' time range and non-finite rows are
ignored.

An arm may lag by up to 1 s, sag, press on a surface, stop at a joint limit, keep joints still and
report spikes. A cause is named only if it explains the motion far better than the unmodified
commands. With too little motion, `follows` is None, which is not a finding.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from chronos_policy_ros.array_types import Bools, Floats, Ints
from chronos_policy_ros.data.episodes.outliers import estimate_radian_scale
from chronos_policy_ros.data.validation import mismatch_diagnosis
from chronos_policy_ros.data.validation.mismatch_diagnosis import (
    Cause,
    HypothesisFitter,
    MismatchHypothesis,
    clip_outliers,
    compute_spread,
    compute_trimmed_magnitude,
    fit_slopes,
    join_names,
    subtract_median,
)
from chronos_policy_ros.timing.lag_estimation import Signal
from chronos_policy_ros.timing.units import MS, SECOND

Pairs = Sequence[tuple[Signal, Signal]]
_LAGS_NS = range(0, 1001 * MS, 25 * MS)
_DELAYS_NS = range(-3 * SECOND, 3 * SECOND + 1, 100 * MS)
_RATE_WINDOW_NS = 400 * MS
_RATE_UNITS = {1.0: "", np.pi / 180: " in degrees", 0.001: " in millimetres"}
_MIN_SAMPLES = 10
_MAX_SAMPLES = 1500


class TrackingTolerance(NamedTuple):
    """The tracking errors of a healthy arm, in the state's unit."""

    min_motion: float
    """The least motion from which tracking can be judged."""
    slack: float
    """The error that friction and noise cause, regardless of the motion."""
    sag: float
    """The steady-state error, under a load or against a surface."""

    def scale(self, factor: float) -> "TrackingTolerance":
        return TrackingTolerance(*(factor * limit for limit in self))


JOINT_TOLERANCE = TrackingTolerance(min_motion=0.01, slack=0.02, sag=0.3)
POSITION_TOLERANCE = TrackingTolerance(min_motion=0.003, slack=0.008, sag=0.08)


class TrackingResult(NamedTuple):
    follows: bool | None
    """None if there is too little motion to decide."""
    cause: Cause | None = None
    message: str = ""
    """A sentence for the user that names the cause. The caller adds the remedy."""
    lag_s: float = 0.0
    gain: Floats | None = None
    """State per command, for each column. For `delta` and `velocity`, state per second."""
    order: tuple[int, ...] | None = None
    """For `order`: the column of the commands that each column of the state follows."""


def check_joint_tracking(
    pairs: Pairs, names: Sequence[str], tolerance: TrackingTolerance | None = None
) -> TrackingResult:
    """Check signals with one column per entry of `names`.

    `tolerance` defaults to JOINT_TOLERANCE, scaled to the magnitude of the states.
    """
    fitters = (
        mismatch_diagnosis.fit_wrapping,
        mismatch_diagnosis.fit_order,
        mismatch_diagnosis.fit_scale,
        mismatch_diagnosis.fit_order_and_scale,
    )
    samples = _Samples(pairs)
    return _evaluate(samples, names, tolerance or _scale_tolerance(samples.states), fitters)


def check_pose_tracking(pairs: Pairs) -> TrackingResult:
    """Check signals of 7 columns: a position in metres and an xyzw quaternion."""
    positions = [(_get_positions(commands), _get_positions(states)) for commands, states in pairs]
    fitters = (
        mismatch_diagnosis.fit_scale,
        mismatch_diagnosis.fit_rotation,
        mismatch_diagnosis.fit_order_and_scale,
    )
    result = _evaluate(_Samples(positions), "xyz", POSITION_TOLERANCE, fitters)
    samples = _Samples(pairs)
    if result.follows is False or len(samples.states) < _MIN_SAMPLES:
        return result
    return _check_orientations(samples, result)


class _Samples:
    """At most `_MAX_SAMPLES` states, drawn evenly from all pairs, and the preceding commands."""

    def __init__(self, pairs: Pairs) -> None:
        usable = []
        for commands, states in pairs:
            commands, states = _drop_non_finite(commands), _drop_non_finite(states)
            if len(commands.times_ns) > 1:
                states = states.slice_time(commands.times_ns[0], commands.times_ns[-1] + 1)
                usable.append((commands, states))
        step = sum(len(states.times_ns) for _, states in usable) // _MAX_SAMPLES + 1
        self._pairs = [pair for pair in usable if len(pair[1].times_ns)]
        self._times_ns = [states.times_ns[::step] for _, states in self._pairs]
        subsampled = [states.values[::step] for _, states in self._pairs]
        self.states: Floats = np.concatenate(subsampled) if subsampled else np.zeros((0, 0))

    def get_commands(self, lag_ns: int) -> Floats:
        """Return the command that was active `lag_ns` before each state."""
        parts = []
        for (commands, _), times_ns in zip(self._pairs, self._times_ns, strict=True):
            parts.append(commands.sample_held(times_ns - lag_ns))
        return np.concatenate(parts)

    def get_period_s(self) -> float:
        intervals_ns = [np.diff(commands.times_ns) for commands, _ in self._pairs]
        return float(np.median(np.concatenate(intervals_ns))) / SECOND

    def compute_changes(self) -> Floats:
        """Return the state's change over the `_RATE_WINDOW_NS` before each sample."""
        signals = [states for _, states in self._pairs]
        return self._compute_differences(signals, 0)

    def integrate_commands(self) -> Iterator[tuple[int, Floats]]:
        """Yield each candidate lag with the commands' integral over the same window."""
        sums = []
        for commands, _ in self._pairs:
            steps = commands.values[:-1] * np.diff(commands.times_ns)[:, None] / SECOND
            total = np.cumsum(np.pad(steps, ((1, 0), (0, 0))), axis=0)
            sums.append(Signal(commands.times_ns, total))
        for lag_ns in (-100 * MS, -50 * MS, *_LAGS_NS[::2]):
            yield lag_ns, self._compute_differences(sums, lag_ns)

    def _compute_differences(self, signals: Sequence[Signal], lag_ns: int) -> Floats:
        parts = []
        for signal, times_ns in zip(signals, self._times_ns, strict=True):
            ends_ns: Ints = times_ns - lag_ns
            parts.append(
                signal.interpolate(ends_ns) - signal.interpolate(ends_ns - _RATE_WINDOW_NS)
            )
        return np.concatenate(parts)


def _get_positions(poses: Signal) -> Signal:
    return Signal(poses.times_ns, poses.values[:, :3])


def _drop_non_finite(signal: Signal) -> Signal:
    is_finite = np.isfinite(signal.values).all(axis=1)
    return Signal(signal.times_ns[is_finite], signal.values[is_finite].astype(float))


def _scale_tolerance(states: Floats) -> TrackingTolerance:
    return JOINT_TOLERANCE.scale(estimate_radian_scale(states)) if len(states) else JOINT_TOLERANCE


def _evaluate(
    samples: _Samples,
    names: Sequence[str],
    tolerance: TrackingTolerance,
    fitters: Sequence[HypothesisFitter],
) -> TrackingResult:
    states = samples.states
    if len(states) < _MIN_SAMPLES or compute_spread(states).max() < tolerance.min_motion:
        return TrackingResult(None)
    lag_ns = min(
        _LAGS_NS, key=lambda lag_ns: compute_spread(states - samples.get_commands(lag_ns)).sum()
    )
    commands = samples.get_commands(lag_ns)
    mismatched = _find_mismatches(commands, states, tolerance)
    if not mismatched.any():
        return TrackingResult(True, lag_s=lag_ns / SECOND)

    # Errors are relative to the mismatched columns' motion, so that all causes are comparable.
    motion = max(float(compute_spread(states)[mismatched].sum()), tolerance.min_motion)
    limit = min(
        float(compute_trimmed_magnitude(states - commands)[mismatched].sum()) / motion / 3, 0.5
    )
    candidates: list[tuple[float, TrackingResult]] = []
    for fit_lag_ns, hypothesis in _fit_hypotheses(samples, names, fitters):
        error = (
            float(compute_trimmed_magnitude(states - hypothesis.expected)[mismatched].sum())
            / motion
        )
        if error < limit and not _find_mismatches(hypothesis.expected, states, tolerance).any():
            cause, detail, _, gain, order = hypothesis
            candidates.append((error, _make_failure(cause, detail, fit_lag_ns, gain, order)))
    loose = TrackingTolerance(tolerance.min_motion, 5 * tolerance.slack, 2 * tolerance.sag)
    saturated = _find_saturated(commands, states, tolerance)
    untracked = _find_mismatches(commands, states, loose) & ~saturated
    candidates += _fit_as_rates(samples, tolerance)
    if candidates:
        # The simplest cause comes first, and wins unless a later one is clearly better.
        min_error = min(error for error, _ in candidates)
        simplest = next(failure for error, failure in candidates if error <= 1.5 * min_error + 0.03)
        same_cause = [pair for pair in candidates if pair[1].cause == simplest.cause]
        return min(same_cause, key=lambda pair: pair[0])[1]
    if not untracked.any():
        return TrackingResult(True, lag_s=lag_ns / SECOND)
    detail = f"no order, unit, frame or sign explains {join_names(names, untracked)}"
    return _make_failure("unexplained", detail, lag_ns)


def _find_mismatches(expected: Floats, states: Floats, tolerance: TrackingTolerance) -> Bools:
    """Return which columns of `states` differ from `expected` by more than `tolerance`."""
    error = states - expected
    motion = np.maximum(compute_spread(states), compute_spread(expected))
    is_varying = compute_trimmed_magnitude(subtract_median(error)) > 0.5 * motion + tolerance.slack
    mismatched: Bools = is_varying | (np.abs(np.median(error, axis=0)) > tolerance.sag)
    return mismatched


def _find_saturated(commands: Floats, states: Floats, tolerance: TrackingTolerance) -> Bools:
    """Return which columns track the commands until they saturate at a limit or a surface."""
    saturated = np.zeros(states.shape[1], dtype=bool)
    low, high = np.quantile(states, (0.02, 0.98), axis=0)
    for reachable in (np.maximum(commands, low), np.minimum(commands, high)):
        often_free = (np.abs(commands - states) < 2 * tolerance.slack).mean(axis=0) > 0.1
        saturated |= often_free & ~_find_mismatches(reachable, states, tolerance)
    return saturated


def _fit_hypotheses(
    samples: _Samples, names: Sequence[str], fitters: Sequence[HypothesisFitter]
) -> Iterator[tuple[int, MismatchHypothesis]]:
    lagged = {lag_ns: samples.get_commands(lag_ns) for lag_ns in _LAGS_NS[::2]}
    for fit in fitters:
        for lag_ns, commands in lagged.items():
            if hypothesis := fit(commands, samples.states, names):
                yield lag_ns, hypothesis
    for delay_ns in _DELAYS_NS:
        if not 0 <= delay_ns <= _LAGS_NS[-1]:
            side = "after" if delay_ns > 0 else "before"
            detail = f"it moves {abs(delay_ns) / SECOND:.1f} s {side} them, as if two clocks differ"
            yield delay_ns, MismatchHypothesis("delay", detail, samples.get_commands(delay_ns))


def _fit_as_rates(
    samples: _Samples, tolerance: TrackingTolerance
) -> list[tuple[float, TrackingResult]]:
    """Return (error, result) for each lag at which the commands fit as deltas or velocities."""
    changes = clip_outliers(samples.compute_changes())
    moving = compute_spread(samples.states) >= tolerance.min_motion
    candidates = []
    for lag_ns, integrals in samples.integrate_commands():
        integrals = clip_outliers(integrals)
        gain = fit_slopes(integrals, changes)
        error = float(np.abs(changes - gain * integrals)[:, moving].sum())
        error /= max(float(np.abs(changes)[:, moving].sum()), 1e-300)
        if error < 0.6:
            cause, detail = _classify_rate(float(np.median(gain[moving])), samples.get_period_s())
            candidates.append((error, _make_failure(cause, detail, lag_ns, gain)))
    return candidates


def _classify_rate(per_second: float, period_s: float) -> tuple[Cause, str]:
    """Classify a gain as velocities or deltas, by which is nearer to a common unit."""
    per_step = per_second * period_s
    candidates: list[tuple[float, Cause, str]] = []
    for unit, name in _RATE_UNITS.items():
        candidates.append((per_second / unit, "velocity", f"they are velocities{name}"))
        candidates.append((per_step / unit, "delta", f"they are steps{name}"))
    ratio, cause, detail = min(candidates, key=lambda item: abs(item[0] - 1))
    if abs(ratio - 1) < 0.15:
        return cause, detail
    return "delta", f"they are steps or scaled velocities: a value of 1 moves it {per_step:.3g}"


def _check_orientations(samples: _Samples, position: TrackingResult) -> TrackingResult:
    """Check the orientation of an arm whose position tracks the commands or is constant."""
    lag_ns = round(position.lag_s * SECOND)
    commanded, measured = samples.get_commands(lag_ns)[:, 3:], samples.states[:, 3:]
    valid = (np.linalg.norm(commanded, axis=1) > 0.5) & (np.linalg.norm(measured, axis=1) > 0.5)
    if valid.sum() < _MIN_SAMPLES:
        return position
    commanded = commanded[valid]
    commands, states = Rotation.from_quat(commanded), Rotation.from_quat(measured[valid])

    def compute_error_rad(expected: Rotation) -> float:
        return float(compute_trimmed_magnitude((expected.inv() * states).magnitude()[:, None])[0])

    motion_rad, error_rad = compute_error_rad(states.mean()), compute_error_rad(commands)
    if position.follows is None and motion_rad < JOINT_TOLERANCE.min_motion:
        return position
    if error_rad <= JOINT_TOLERANCE.sag + 0.5 * motion_rad:
        return TrackingResult(True, lag_s=position.lag_s)
    in_base, in_tool = (states * commands.inv()).mean(), (commands.inv() * states).mean()
    wxyz = "one of the two quaternions is in the order w, x, y, z"
    candidates: list[tuple[Cause, str, Rotation]] = [
        ("order", wxyz, Rotation.from_quat(np.roll(commanded, -1, axis=1))),
        ("order", wxyz, Rotation.from_quat(np.roll(commanded, 1, axis=1))),
        ("sign", "the commanded orientation is the inverse of the measured one", commands.inv()),
        ("frame", _describe_offset("tool", in_tool), commands * in_tool),
        ("frame", _describe_offset("base", in_base), in_base * commands),
    ]
    errors_rad = [compute_error_rad(expected) for _, _, expected in candidates]
    for (cause, detail, _), residual_rad in zip(candidates, errors_rad, strict=True):
        if residual_rad < min(error_rad / 3, 1.5 * min(errors_rad) + JOINT_TOLERANCE.slack):
            return _make_failure(cause, detail, lag_ns)
    if error_rad <= 2 * JOINT_TOLERANCE.sag + 0.5 * motion_rad:
        return TrackingResult(True, lag_s=position.lag_s)
    detail = f"its orientation is {np.degrees(error_rad):.0f} degrees from theirs"
    return _make_failure("unexplained", detail, lag_ns)


def _describe_offset(frame: str, rotation: Rotation) -> str:
    return f"their {frame} frames are rotated by {np.degrees(rotation.magnitude()):.0f} degrees"


def _make_failure(
    cause: Cause,
    detail: str,
    lag_ns: int,
    gain: Floats | None = None,
    order: tuple[int, ...] | None = None,
) -> TrackingResult:
    message = f"The measured state does not follow the commands: {detail}."
    return TrackingResult(False, cause, message, lag_ns / SECOND, gain, order)
