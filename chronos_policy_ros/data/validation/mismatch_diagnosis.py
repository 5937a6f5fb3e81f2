"""Hypotheses for a mismatch between commands and measured states, each fitted to both."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from chronos_policy_ros.array_types import Bools, Floats
from chronos_policy_ros.geometry.joint_matching import (
    compute_correlations,
    match_by_correlation,
    match_by_distance,
)

Cause = Literal[
    "order", "unit", "frame", "sign", "delta", "velocity", "wrapped", "delay", "unexplained"
]
# A compliant arm may cover half of a commanded motion, so only a larger factor indicates a unit.
_MIN_UNIT_FACTOR = 2.5
# One joint may cover far less, if it stops at its limit.
_MIN_JOINT_FACTOR = 15
_UNIT_DESCRIPTIONS = {
    np.pi / 180: "the commands are in degrees and the state in radians",
    180 / np.pi: "the commands are in radians and the state in degrees",
    0.001: "the commands are in millimetres and the state in metres",
    1000.0: "the commands are in metres and the state in millimetres",
}
_SPIKE_FRACTION = 0.05
_MIN_ROTATION_DEG = 5


class MismatchHypothesis(NamedTuple):
    cause: Cause
    description: str
    expected: Floats
    """The states that the commands would give if this were the cause."""
    gain: Floats | None = None
    order: tuple[int, ...] | None = None


HypothesisFitter = Callable[[Floats, Floats, Sequence[str]], MismatchHypothesis | None]
"""Its arguments are time-aligned commands and states, both [N, D], and the D column names."""


def compute_trimmed_magnitude(values: Floats) -> Floats:
    """Return each column's mean absolute value, without the largest 5%, which may be spikes."""
    count = max(round(len(values) * (1 - _SPIKE_FRACTION)), 1)
    size: Floats = np.partition(np.abs(values), count - 1, axis=0)[:count].mean(axis=0)
    return size


def subtract_median(values: Floats) -> Floats:
    result: Floats = values - np.median(values, axis=0)
    return result


def compute_spread(values: Floats) -> Floats:
    """Return each column's trimmed magnitude about its median."""
    # Sorting contiguous columns is vectorized, and several times faster than `np.median`.
    columns = np.sort(np.ascontiguousarray(values.T))
    count = len(values)
    medians = (columns[..., (count - 1) // 2] + columns[..., count // 2]) / 2
    return compute_trimmed_magnitude(columns.T - medians)


def clip_outliers(values: Floats) -> Floats:
    low, high = np.quantile(values, (_SPIKE_FRACTION / 2, 1 - _SPIKE_FRACTION / 2), axis=0)
    clipped: Floats = np.clip(values, low, high)
    return clipped


def fit_slopes(inputs: Floats, outputs: Floats) -> Floats:
    """Return each column's least-squares slope through the origin."""
    factors: Floats = (inputs * outputs).sum(axis=0) / np.maximum((inputs**2).sum(axis=0), 1e-300)
    return factors


def join_names(names: Sequence[str], mask: Bools) -> str:
    return ", ".join(name for name, is_selected in zip(names, mask, strict=True) if is_selected)


def fit_wrapping(
    commands: Floats, states: Floats, names: Sequence[str]
) -> MismatchHypothesis | None:
    # One side of a wrapping joint stays within a revolution. Otherwise the unit is not radians.
    extents = np.quantile(np.abs([states, commands]), 1 - _SPIKE_FRACTION, axis=1).min(axis=0)
    revolutions = np.where(extents <= 2 * np.pi, np.round((states - commands) / (2 * np.pi)), 0)
    is_wrapped = (revolutions != 0).mean(axis=0) > _SPIKE_FRACTION / 2
    if not is_wrapped.any() or np.median(np.abs(revolutions), axis=0).max() > 4:
        return None
    description = f"commands and state differ by multiples of 2π in {join_names(names, is_wrapped)}"
    return MismatchHypothesis("wrapped", description, commands + 2 * np.pi * revolutions)


def fit_order(commands: Floats, states: Floats, names: Sequence[str]) -> MismatchHypothesis | None:
    return _apply_order(
        match_by_distance(states, commands, compute_trimmed_magnitude).indices, commands, names
    )


def fit_order_and_scale(
    commands: Floats, states: Floats, names: Sequence[str]
) -> MismatchHypothesis | None:
    assignment = match_by_correlation(clip_outliers(states), clip_outliers(commands))
    first = _apply_order(assignment.indices, commands, names)
    second = fit_scale(first.expected, states, names) if first else None
    if first is None or second is None:
        return None
    # Any order leaves a small offset, which is not a second cause.
    if (
        compute_trimmed_magnitude(second.expected - first.expected)
        < 0.2 * compute_spread(states).max()
    ).all():
        return None
    description = f"{first.description}, and {second.description}"
    return MismatchHypothesis("order", description, second.expected, second.gain, first.order)


def fit_scale(commands: Floats, states: Floats, names: Sequence[str]) -> MismatchHypothesis | None:
    """Fit a sign, a unit and an offset to each column."""
    commanded = subtract_median(clip_outliers(commands))
    measured = subtract_median(clip_outliers(states))
    gain = fit_slopes(commanded, measured)
    correlated = np.abs(np.diag(compute_correlations(commanded, measured))) > 0.7
    if not correlated.any():
        return None
    gain = np.where(correlated, gain, np.median(np.abs(gain[correlated])))
    factors = np.maximum(np.abs(gain), 1 / np.abs(gain))
    min_factor = _MIN_UNIT_FACTOR if (factors > _MIN_UNIT_FACTOR).all() else _MIN_JOINT_FACTOR
    scaled = factors > min_factor
    gain = np.where(scaled, gain, np.sign(gain))
    offset = np.median(states - gain * commands, axis=0)
    expected = gain * commands + offset
    if scaled.any():
        factor = float(np.median(np.abs(gain[scaled])))
        known = (text for unit, text in _UNIT_DESCRIPTIONS.items() if 0.7 < factor / unit < 1.3)
        description = next(known, f"the state moves {factor:.3g} times as far as commanded")
        return MismatchHypothesis(
            "unit", f"{description} in {join_names(names, scaled)}", expected, gain
        )
    if (gain < 0).any():
        description = f"the state moves against the commands in {join_names(names, gain < 0)}"
        return MismatchHypothesis("sign", description, expected, gain)
    worst = int(np.abs(offset).argmax())
    description = f"the state is offset from the commands by {offset[worst]:+.3g} in {names[worst]}"
    return MismatchHypothesis("frame", description, expected, gain)


def fit_rotation(commands: Floats, states: Floats, _: Sequence[str]) -> MismatchHypothesis | None:
    """Fit a rotation between the commands' frame and the state's."""
    commanded = subtract_median(clip_outliers(commands))
    measured = subtract_median(clip_outliers(states))
    left, _singular_values, right = np.linalg.svd(commanded.T @ measured)
    left[:, -1] *= np.linalg.det(left @ right)
    rotated = commands @ left @ right
    angle_deg = np.degrees(np.arccos(np.clip((np.trace(left @ right) - 1) / 2, -1, 1)))
    if angle_deg < _MIN_ROTATION_DEG:
        return None
    description = f"the commands are in a frame that is rotated by about {angle_deg:.0f} degrees"
    return MismatchHypothesis("frame", description, rotated + np.median(states - rotated, axis=0))


def _apply_order(
    order: Sequence[int], commands: Floats, names: Sequence[str]
) -> MismatchHypothesis | None:
    if list(order) == list(range(len(names))):
        return None
    command_order = ", ".join(names[joint] for joint in np.argsort(order).tolist())
    description = f"the commands are in another order, which is {command_order}"
    return MismatchHypothesis(
        "order", description, commands[:, order], order=tuple(map(int, order))
    )
