"""Gripper labels. A gripper is often commanded only on change, so each command holds."""

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.timing.lag_estimation import Signal
from chronos_policy_ros.timing.units import MS, SECOND

# Widths that differ by less than this fraction of the gripper's travel count as the same.
_TOLERANCE_FRACTION = 0.15
_RESPONSE_NS = 300 * MS
# A latched command reaches a new recorder within this time.
_LATCH_NS = SECOND
_WINDOW_NS = SECOND


def compute_gripper_labels(
    commands: Signal, state: Signal, width_range: tuple[float, float]
) -> Signal:
    """Return the commands [N, 1], preceded by the measured widths before the first active one."""
    tolerance = _TOLERANCE_FRACTION * (width_range[1] - width_range[0])
    if not len(commands.times_ns):
        return state if np.ptp(state.values) < tolerance else commands
    # A latched command may come more than once.
    is_early = commands.times_ns < commands.times_ns[0] + _RESPONSE_NS
    copy_count = int(np.cumprod(is_early & (commands.values[:, 0] == commands.values[0, 0])).sum())
    if _is_first_stale(_slice_from(commands, copy_count - 1), state, width_range, tolerance):
        commands = _slice_from(commands, copy_count)
    if not len(commands.times_ns):
        return state
    before = state.slice_time(0, int(commands.times_ns[0]))
    widths = before.values
    if (np.abs(widths - commands.values[0]) < tolerance).all():
        widths = np.broadcast_to(commands.values[0], widths.shape)
    return Signal(
        np.append(before.times_ns, commands.times_ns), np.vstack([widths, commands.values])
    )


def _slice_from(signal: Signal, row: int) -> Signal:
    return Signal(signal.times_ns[row:], signal.values[row:])


def _is_first_stale(
    commands: Signal, state: Signal, width_range: tuple[float, float], tolerance: float
) -> bool:
    """Return whether the first command predates a reset that has since moved the gripper.

    A gripper that holds an object also stays short of its command, but that command is active.
    """
    times_ns, targets = commands.times_ns, commands.values[:, 0]
    end_ns = int(state.times_ns[-1]) + 1
    next_ns, after_next_ns = [*times_ns[1:3].tolist(), end_ns, end_ns][:2]
    if times_ns[0] > state.times_ns[0] + _LATCH_NS or next_ns - times_ns[0] < _RESPONSE_NS:
        return False
    widths = state.slice_time(int(times_ns[0]), next_ns).values[:, 0]
    if not len(widths):
        widths = state.values[:1, 0]
    errors = np.abs(widths - targets[0])
    if errors.min() < tolerance or errors[0] - errors.min() > tolerance:
        return False
    # A held object cannot keep the gripper at the opposite end of its travel.
    ends: Floats = np.array([*width_range, targets.min(), targets.max()])
    if np.abs(ends - widths[-1]).min() < tolerance / 2:
        return True
    # A held object also does not yield when the next command is in the same direction.
    later = state.slice_time(next_ns, after_next_ns + _RESPONSE_NS).values[:, 0]
    same_direction = len(targets) > 1 and (targets[1] - widths[-1]) * (targets[0] - widths[-1]) > 0
    if not same_direction or not len(later):
        return False
    return bool(errors.min() - np.abs(later - targets[0]).min() > tolerance)


def check_gripper_labels(
    labels: Signal, state: Signal, width_range: tuple[float, float]
) -> str | None:
    """Return an error message if `labels` are outside `width_range` or oppose the motion."""
    low, high = width_range
    lowest, highest = float(labels.values.min()), float(labels.values.max())
    if lowest < low - (high - low) / 2 or highest > high + (high - low) / 2:
        return (
            f"The gripper's commands run from {lowest:.3g} to {highest:.3g}, and a run would clip "
            f"them to its `width_m` of {low:.3g} to {high:.3g}. Correct it, or their scale."
        )
    tolerance = _TOLERANCE_FRACTION * (high - low)
    times_ns = state.times_ns
    commanded = labels.sample_held(times_ns) - labels.sample_held(times_ns - _WINDOW_NS)
    measured = state.sample_held(times_ns) - state.sample_held(times_ns - _WINDOW_NS)
    is_opposed = np.vdot(commanded, measured) < -0.3 * np.vdot(commanded, commanded)
    if np.abs(commanded).max() > tolerance and is_opposed:
        return (
            "The gripper moves against its commands. Give `gripper_commands` a negative `scale` "
            "and an `offset`."
        )
    return None
