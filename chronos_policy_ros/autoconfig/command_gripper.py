"""Generate the section of a gripper that is one number of the arm's command."""

import math
from collections.abc import Mapping

import numpy as np

from chronos_policy_ros.autoconfig.context import (
    DraftContext,
    Keys,
    compute_bounds,
    pad_range,
    sample_lagged_states,
)
from chronos_policy_ros.autoconfig.joint_limits import round_inward
from chronos_policy_ros.autoconfig.joint_order import MAX_ERROR_RAD
from chronos_policy_ros.autoconfig.joint_topics import select_joints
from chronos_policy_ros.autoconfig.urdf import UrdfJoint
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.geometry.joint_matching import compute_correlations
from chronos_policy_ros.timing.lag_estimation import Signal

_MIN_MOTION = 0.01
_TOLERANCE_FRACTION = 0.15
"""Positions that differ by less than this fraction of the range count as equal."""
_MIN_TRAVEL_FRACTION = 0.25
"""A gripper that covers less of its commanded range may have another unit."""
_ZERO_FRACTION = 0.03
_DEADBAND_FRACTION = 0.005


def get_joint_keys(keys: Keys, name: str) -> Keys:
    """Return the keys of a stream with the joint `name` of `keys`, in the driver's own unit."""
    selected = select_joints(keys, [name])
    return {key: value for key, value in selected.items() if key not in ("unit", "command_unit")}


def read_joint(context: DraftContext, keys: Keys, name: str) -> Signal:
    return context.read("gripper", get_joint_keys(keys, name) | {"stamp": "arrival"}).signal


def has_gripper_motion(signal: Signal) -> bool:
    (low,), (high,) = compute_bounds(signal.values)
    return bool(high - low > max(_MIN_MOTION, 0.02 * max(-low, high)))


def fit_gripper_mapping(
    source: Signal, reference: Signal, *, may_stall: bool
) -> tuple[float, float] | None:
    """Return the scale and offset from `source` [N, 1] to `reference`, or None if unrelated.

    With `may_stall`, `reference` is a measured position, which an object stops short of `source`.
    """
    reached = sample_lagged_states(source, reference)
    correlation = float(compute_correlations(source.values, reached)[0, 0])
    source_ends = np.concatenate(compute_bounds(source.values))
    ends = np.concatenate(compute_bounds(reached))
    if np.ptp(ends) == 0 or np.ptp(source_ends) == 0:
        return None

    def is_explained(scale: float) -> bool:
        expected = scale * source_ends
        tolerance = _TOLERANCE_FRACTION * np.ptp(expected)
        is_reached = np.abs(ends - expected) <= tolerance
        # A scale that is fitted at one end needs the other end as evidence, unless that is zero.
        has_zero_end = np.abs(source_ends).min() < _ZERO_FRACTION * np.ptp(source_ends)
        if not may_stall or (scale != 1 and not has_zero_end):
            return bool(is_reached.all())
        is_inside = expected[0] - tolerance <= ends[0] and ends[1] <= expected[1] + tolerance
        # Zero is the same in every unit.
        has_same_unit = (is_reached & (np.abs(ends) > 2 * tolerance)).any()
        has_same_unit |= np.ptp(ends) >= _MIN_TRAVEL_FRACTION * np.ptp(expected)
        return bool(is_inside and has_same_unit)

    for scale in (1, _round_factor(np.abs(ends).max() / np.abs(source_ends).max())):
        if correlation > 0 and is_explained(scale):
            return scale, 0
    if abs(correlation) < 0.7:
        return None
    ends = ends if correlation > 0 else ends[::-1]
    scale = float(np.diff(ends)[0] / np.diff(source_ends)[0])
    return _round_factor(scale), _round_factor(ends[0] - scale * source_ends[0])


def _round_factor(value: float) -> float:
    return float(f"{value:.4g}")


def generate_command_gripper(
    context: DraftContext,
    keys: Keys,
    index: int,
    urdf: Mapping[str, UrdfJoint],
    *,
    commands: Signal | None,
    trigger: Signal | None,
) -> Keys:
    """Return the section for the joint of the stream `keys`, at `index` in the arm's command.

    `commands` [N, 1] are the controller's, and `trigger` [N, 1] is the leader's gripper. The
    section has the stream under `state`, and may have `commands` in the stream's unit.
    """
    state = context.read("gripper", keys | {"scale": 1})
    (name,) = keys["names"]
    section: Keys = {"state": state, "command_index": index}
    observed = [state.signal]
    if commands and has_gripper_motion(commands) and has_gripper_motion(state.signal):
        mapping = fit_gripper_mapping(commands, state.signal, may_stall=True)
        if mapping is None or mapping[0] < 0 or mapping[1] != 0:
            raise ChronosError(
                f"The position of {name} on {state.topic} is not proportional to its commands. "
                "Make the driver report it in their unit. If another joint is the gripper, pass "
                "--gripper."
            )
        if mapping[0] != 1:
            section["command_scale"] = _round_factor(1 / mapping[0])
            context.notes.append(f"{name} is commanded in another unit. Check `command_scale`.")
        section["commands"] = Signal(commands.times_ns, commands.values * mapping[0])
        observed.append(section["commands"])
    elif commands and not _is_near(commands, state.signal):
        raise ChronosError(
            f"{name} on {state.topic} reads {np.median(state.signal.values):.3g} while it is "
            f"commanded to {np.median(commands.values):.3g}, so their units may differ. Open and "
            "close the gripper meanwhile, or draft from a bag in which it opens and closes."
        )
    elif trigger and fit_gripper_mapping(trigger, state.signal, may_stall=True) == (1, 0):
        observed.append(trigger)
    bounds = np.array([compute_bounds(signal.values) for signal in observed])
    low, high = float(bounds.min()), float(bounds.max())
    limits = urdf[name].position_range if name in urdf else None
    # The driver may report the gripper in another unit than the URDF's.
    if limits and _is_within(state.signal, limits):
        width_range = round_inward(*limits)
    else:
        width_range = pad_range(low, high, 0 if high - low > _MIN_MOTION else _MIN_MOTION / 2)
        context.notes.append(
            f"{name} was seen only from {low:.3g} to {high:.3g}. If that is not its whole stroke, "
            "pass --urdf or widen `width_m`."
        )
    deadband = float(f"{_DEADBAND_FRACTION * (width_range[1] - width_range[0]):.1g}")
    context.streams.append(state)
    return section | {"width_m": width_range, "deadband_m": deadband}


def _is_near(commands: Signal, states: Signal) -> bool:
    """Return whether the typical error is no more than a servo's, in rad or in a larger unit."""
    command, state = float(np.median(commands.values)), float(np.median(states.values))
    return math.isclose(command, state, rel_tol=_TOLERANCE_FRACTION, abs_tol=MAX_ERROR_RAD)


def _is_within(signal: Signal, limits: tuple[float, float]) -> bool:
    (low,), (high,) = compute_bounds(signal.values)
    tolerance = _TOLERANCE_FRACTION * (limits[1] - limits[0])
    return bool(limits[0] - tolerance <= low and high <= limits[1] + tolerance)
