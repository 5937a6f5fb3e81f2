"""Determine which joint each command column controls, and which is a gripper, from the motion."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter1d, minimum_filter1d

from chronos_policy_ros.array_types import Bools, Floats
from chronos_policy_ros.autoconfig.context import (
    CandidateStream,
    DraftContext,
    get_mismatch_message,
    sample_lagged_states,
)
from chronos_policy_ros.autoconfig.joint_topics import is_finger
from chronos_policy_ros.data.validation.tracking_check import check_joint_tracking
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.geometry.angles import compute_wrapped_error
from chronos_policy_ros.geometry.joint_matching import compute_correlations, match_by_distance
from chronos_policy_ros.sensors.joints import RADIANS_PER
from chronos_policy_ros.timing.lag_estimation import Signal
from chronos_policy_ros.timing.units import MS

MAX_ERROR_RAD = 0.3
_MIN_SWAP_MARGIN_RAD = 0.005
"""An order is certain if exchanging any two joints adds this much to the mean error."""
_ERROR_MARGIN_RAD = 0.02
"""Two arms whose errors differ by less than this track a topic equally well."""
_STALL_STEP_NS, _STALL_STEP_COUNT = 50 * MS, 21
_MIN_STALL_RAD = 0.15
"""More than an arm joint sags."""
_WIDTH_RANGE_M = (-0.01, 0.15)
_BASE_TO_TOOL = ("shoulder_pan", "waist", "shoulder", "elbow", "forearm", "wrist", "hand")


class JointMatch(NamedTuple):
    """How the joints of a state topic relate to the columns of a command or of a leader."""

    state: CandidateStream
    names: list[str]
    """The state's joint for each column."""
    grippers: list[str]
    """Those of `names` that are no arm joints."""
    unit: str = "rad"
    error_rad: float = 0.0
    """The largest mean error of an arm joint."""
    is_order_certain: bool = True
    is_tracked: bool | None = None
    """None if the motion neither confirms nor contradicts the match."""

    @property
    def arm_joints(self) -> list[str]:
        return [name for name in self.names if name not in self.grippers]

    @property
    def is_consistent(self) -> bool:
        return self.error_rad <= MAX_ERROR_RAD and self.is_tracked is not False


def sort_base_to_tool(names: Sequence[str]) -> list[str]:
    """Sort joints from base to tool if their names allow it. Broadcasters use other orders."""
    if len({re.sub(r"\d+", "", name) for name in names}) == 1:
        return sorted(names, key=lambda name: [int(token) for token in re.findall(r"\d+", name)])
    ranks = {
        name: min((i for i, token in enumerate(_BASE_TO_TOOL) if token in name), default=-1)
        for name in names
    }
    return list(names) if -1 in ranks.values() else sorted(names, key=ranks.__getitem__)


def select_columns(signal: Signal, columns: Sequence[int]) -> Signal:
    return Signal(signal.times_ns, signal.values[:, list(columns)])


def match_joints(
    context: DraftContext,
    commands: Signal,
    state: CandidateStream,
    names: Sequence[str] = (),
    units: Sequence[str] = tuple(RADIANS_PER),
) -> JointMatch | None:
    """Compare `commands` [N, columns] with the joints of `state`, in radians.

    `names` are the columns' joints, or empty to find them from the positions. `units` are the
    candidates for the commands' unit. Returns None if the columns cannot be an arm of `state`.
    """
    state_names, column_count = state.keys["names"], commands.values.shape[1]
    if column_count > len(state_names) or not set(names) <= set(state_names):
        return None
    if names and len(names) != column_count:
        return None
    reached = sample_lagged_states(commands, state.signal)
    is_gripper = np.array([is_finger(context, name) for name in state_names])
    # A gripper stalls and has its own unit, so its error is capped, below that of other joints.
    max_costs = np.where(is_gripper, 1.1, 1.2) * MAX_ERROR_RAD
    candidates = []
    for unit in units:
        values_rad, is_certain = commands.values * RADIANS_PER[unit], True
        columns = [state_names.index(name) for name in names]
        if not names:
            assignment = match_by_distance(
                values_rad,
                reached,
                lambda offsets: np.minimum(compute_wrapped_error(offsets), max_costs),
            )
            columns, is_certain = assignment.indices, assignment.swap_margin >= _MIN_SWAP_MARGIN_RAD
        errors_rad = compute_wrapped_error(values_rad - reached[:, columns])
        cost = float(np.minimum(errors_rad, max_costs[columns]).sum())
        candidates.append((cost, unit, columns, errors_rad, is_certain))
    _, unit, columns, errors_rad, is_certain = min(candidates, key=lambda entry: entry[0])
    if not names and not np.delete(is_gripper, columns).all():
        # The capped cost lets a finger take the column of an arm joint that does not follow.
        for index in np.flatnonzero(is_gripper[columns]):
            values = commands.values[:, [index]]
            if np.ptp(values) < _MIN_SWAP_MARGIN_RAD:
                is_certain = False
            elif compute_correlations(values, reached[:, [columns[index]]])[0, 0] < 0.5:
                return None
    joints = [state_names[column] for column in columns]
    commands = Signal(commands.times_ns, commands.values * RADIANS_PER[unit])
    states, is_arm = select_columns(state.signal, columns), ~is_gripper[columns]
    if not is_gripper.any() and _find_stalling_columns(commands, states)[-1]:
        is_arm[-1] = False
    arm_columns = np.flatnonzero(is_arm).tolist()
    if not arm_columns:
        return None
    grippers = [name for column, name in enumerate(joints) if not is_arm[column]]
    match = JointMatch(state, joints, grippers, unit, float(errors_rad[is_arm].max()), is_certain)
    pair = select_columns(commands, arm_columns), select_columns(states, arm_columns)
    tracking = check_joint_tracking([pair], match.arm_joints)
    if tracking.follows is None:
        return match
    if match.error_rad > MAX_ERROR_RAD or get_mismatch_message(tracking):
        return match._replace(is_tracked=False)
    return match._replace(is_tracked=None if tracking.cause == "unexplained" else True)


def _find_stalling_columns(commands: Signal, states: Signal) -> Bools:
    """Return which columns behave as a gripper that carries an object.

    Such a joint is commanded mostly to the ends of its range, and reaches one of them. Short of the
    other it stands still for a second, under a constant command, while the arm moves.
    """
    times_ns = np.arange(commands.times_ns[0], commands.times_ns[-1] + 1, _STALL_STEP_NS)
    targets, positions = commands.sample_held(times_ns), states.interpolate(times_ns)
    low, high = targets.min(axis=0), targets.max(axis=0)
    span, errors = high - low, np.abs(targets - positions)
    is_width = (low > _WIDTH_RANGE_M[0]) & (high < _WIDTH_RANGE_M[1])
    min_error = np.maximum(0.15 * span, np.where(is_width, 0.01, _MIN_STALL_RAD))
    motion = _compute_moving_range(positions)
    is_stalled = (
        (motion < 0.03 * span)
        & (_compute_moving_range(targets) < 0.05 * span)
        & (errors > min_error)
        & (motion.max(axis=1, keepdims=True) > 0.05)
    )
    is_at_end = np.minimum(targets - low, high - targets) < 0.2 * span
    is_stalling: Bools = (
        is_stalled.any(axis=0)
        & (is_at_end.mean(axis=0) > 0.7)
        & ((errors < 0.05 * span).mean(axis=0) > 0.1)
    )
    return is_stalling


def _compute_moving_range(values: Floats) -> Floats:
    highs = maximum_filter1d(values, _STALL_STEP_COUNT, axis=0)
    spans: Floats = highs - minimum_filter1d(values, _STALL_STEP_COUNT, axis=0)
    return spans


def select_match(
    context: DraftContext, topic: str, matches: Sequence[JointMatch]
) -> JointMatch | None:
    """Return the match of the arm that `topic` belongs to, by motion and then by name.

    Return None if no arm tracks it, and all are named for the opposite side.
    """
    if tracked := [match for match in matches if match.is_tracked]:
        max_error_rad = min(match.error_rad for match in tracked) + _ERROR_MARGIN_RAD
        matches = [match for match in tracked if match.error_rad <= max_error_rad]
    else:
        matches = [
            match
            for match in matches
            if not context.is_on_opposite_side(topic, match.state.topic, match.arm_joints)
        ]
    scores = [context.compute_affinity(topic, m.state.topic, m.arm_joints) for m in matches]
    best = [match for match, score in zip(matches, scores, strict=True) if score == max(scores)]
    if len(best) > 1:
        raise ChronosError(
            f"Neither motion nor names show whether {topic} belongs to {best[0].state.topic} or "
            f"to {best[1].state.topic}. Pass --state for each arm, and --command and --leader in "
            "the same order."
        )
    return best[0] if best else None
