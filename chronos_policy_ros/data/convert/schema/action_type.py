"""Infer the action type (absolute, delta or velocity) from how well it explains the motion.

Labels are always absolute. They are the dataset's actions if the state tracks those. Deltas and
velocities depend on a controller that the dataset does not describe, so the labels are then the
measured motion.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from chronos_policy_ros.data.convert.formats.base import Column, EpisodeTable
from chronos_policy_ros.data.convert.schema.action_columns import ActionMatch
from chronos_policy_ros.data.convert.schema.column_readers import (
    FORMAT_WIDTHS,
    ColumnReader,
    LastCommandReader,
    OrientationReader,
    PoseReader,
    QuantityReader,
    WidthReader,
    make_signal_pairs,
    read_finite_rows,
    score_rotation_steps,
)
from chronos_policy_ros.data.convert.schema.state_columns import (
    MIN_SCORE_MARGIN,
    ColumnGroup,
    is_gripper,
)
from chronos_policy_ros.data.validation.tracking_check import (
    JOINT_TOLERANCE,
    POSITION_TOLERANCE,
    TrackingResult,
    check_joint_tracking,
    check_pose_tracking,
)
from chronos_policy_ros.geometry.joint_matching import compute_correlations

ActionType = Literal["absolute", "delta", "velocity"]
StateUnit = Literal["radians", "degrees", "metres", "millimetres", "raw"]
UNIT_SCALES: dict[StateUnit, float] = {
    "radians": 1.0,
    "degrees": np.pi / 180,
    "metres": 1.0,
    "millimetres": 0.001,
    "raw": 1.0,
}


class ActuatorSignals(NamedTuple):
    """The state and the labels of an arm or a gripper."""

    state: QuantityReader
    target: QuantityReader | None
    """None if the labels are the measured motion."""
    description: str

    @property
    def is_measured(self) -> bool:
        return not isinstance(self.state, LastCommandReader)


@dataclass(frozen=True)
class ArmSchema:
    name: str
    joints: tuple[str, ...]
    """Empty for a pose."""
    motion: ActuatorSignals
    action: ActionType | None
    """None if the dataset has no actions for it, or they do not explain its motion."""
    unit: StateUnit
    commands: tuple[Column, ...] = ()
    gripper: ActuatorSignals | None = None


def infer_arm_schema(
    match: ActionMatch, unit: StateUnit, override: ActionType | None, tables: Sequence[EpisodeTable]
) -> ArmSchema:
    """Build an arm's schema from its matched columns. `override` is the value of --action."""
    group, commands = match.group, match.commands
    state = ColumnReader(group.columns, UNIT_SCALES[unit])
    joints = () if group.is_pose else get_joint_names(group.columns)
    action, target, note = None, None, "The dataset has no actions for it"
    if commands:
        reader = ColumnReader(commands, state.scale)
        action, target, note = _classify_actions(reader, state, group, unit, tables)
        if override and override != action:
            action = override
            target = reader if override == "absolute" else None
            note = f"Its actions are {override}, as set by --action"
    full_state: QuantityReader = state
    full_target: QuantityReader | None = target
    if group.is_pose:
        orientation, rotations = _select_orientation(match, state, target, tables)
        full_state = PoseReader(state, orientation)
        if rotations:
            commands += rotations.reader.columns
        else:
            commands += _guess_orientation_columns(match.trailing)
        if target:
            full_target = PoseReader(target, rotations or orientation)
        if target and orientation and not rotations:
            note += ". They do not explain its orientation, whose labels are the measured one"
    if target is None:
        note += ", so its labels are the measured motion"
    if commands and action is None:
        note += ". If they are targets nevertheless, pass `--action absolute`"
    return ArmSchema(
        group.name, joints, ActuatorSignals(full_state, full_target, note), action, unit, commands
    )


def get_joint_names(columns: Sequence[Column]) -> tuple[str, ...]:
    names = tuple(column.name for column in columns)
    if all(names) and len(set(names)) == len(names):
        return names
    return tuple(f"joint_{index}" for index in range(1, len(names) + 1))


def infer_gripper_signals(
    fingers: Sequence[Column], command: Column | None, tables: Sequence[EpisodeTable]
) -> ActuatorSignals | None:
    """Build a gripper's state and labels from its finger columns and its command column."""
    state = WidthReader(tuple(fingers)) if 1 <= len(fingers) <= 2 else None
    if command is None:
        return ActuatorSignals(state, None, "Its labels are its measured width") if state else None
    reader = ColumnReader((command,))
    unmeasured = ActuatorSignals(
        LastCommandReader(reader), reader, "It is not observed; its commands are labels"
    )
    if state is None:
        return unmeasured
    commands = np.concatenate([reader.read(table)[:-1] for table in tables])
    widths = np.concatenate([state.read(table)[1:] for table in tables])
    correlation = compute_correlations(commands, widths)[0, 0]
    if abs(correlation) < 0.3:
        if np.ptp(read_finite_rows(reader, tables)) == 0:
            return unmeasured
        return ActuatorSignals(
            state, None, "Its commands do not explain its width, which is the label"
        )
    command_span = np.nanquantile(commands, (0.001, 0.999))
    width_span = np.nanquantile(widths, (0.001, 0.999))
    if correlation > 0 and np.abs(command_span - width_span).max() <= 0.6 * np.ptp(command_span):
        return ActuatorSignals(state, reader, "Its labels are its commands")
    if correlation < 0:
        width_span = width_span[::-1]
    scale = float((width_span[1] - width_span[0]) / max(np.ptp(command_span), 1e-9))
    note = (
        f"Commands of {command_span[0]:.3g} and {command_span[1]:.3g} become widths of "
        f"{width_span[0]:.3g} and {width_span[1]:.3g}"
    )
    offset = float(width_span[0] - scale * command_span[0])
    return ActuatorSignals(state, ColumnReader((command,), scale, offset), note)


def _classify_actions(
    reader: ColumnReader,
    state: ColumnReader,
    group: ColumnGroup,
    unit: StateUnit,
    tables: Sequence[EpisodeTable],
) -> tuple[ActionType | None, ColumnReader | None, str]:
    """Return the action type, the reader of absolute labels (or None) and a description."""
    names = "xyz" if group.is_pose else get_joint_names(group.columns)
    tolerance = POSITION_TOLERANCE if group.is_pose else None

    def check_tracking(commands: ColumnReader) -> TrackingResult:
        return check_joint_tracking(make_signal_pairs(commands, state, tables), names, tolerance)

    result = check_tracking(reader)
    if result.follows:
        return "absolute", reader, f"Its actions are absolute, followed after {result.lag_s:.2f} s"
    if result.follows is None:
        errors = np.vstack([reader.read(table) - state.read(table) for table in tables])
        if np.nanmedian(np.abs(errors), axis=0).max() <= (tolerance or JOINT_TOLERANCE).slack:
            return "absolute", reader, "It barely moves, and stays at its actions"
        return None, None, "It moves too little to determine its action type"
    if result.cause in ("delta", "velocity") and result.gain is not None:
        action_type: ActionType = "delta" if result.cause == "delta" else "velocity"
        diagnosis = result.message.rpartition("they are ")[2][:-1]
        return action_type, None, f"Its actions are {diagnosis}"
    reordered = reader
    if result.order:
        reordered = replace(reader, columns=tuple(reader.columns[i] for i in result.order))
    units: list[StateUnit] = ["metres", "millimetres"] if group.is_pose else ["radians", "degrees"]
    if result.cause in ("order", "unit"):
        for candidate in units:
            corrected = replace(reordered, scale=UNIT_SCALES[candidate])
            if check_tracking(corrected).follows:
                note = f"in {candidate}" if candidate != unit else "in the same unit"
                if result.order:
                    note += " and another order"
                return "absolute", corrected, f"Its actions are absolute, {note}"
    return None, None, result.message.replace("The measured state", "It")[:-1]


def _select_orientation(
    match: ActionMatch,
    positions: ColumnReader,
    targets: ColumnReader | None,
    tables: Sequence[EpisodeTable],
) -> tuple[OrientationReader | None, OrientationReader | None]:
    """Return the state's orientation in the format that the actions explain, and its labels.

    `targets` are the absolute position commands, if any. Without evidence, the names decide.
    """
    candidates = match.group.orientations
    if not candidates:
        return None, None
    steps = _guess_orientation_columns(match.trailing)
    if targets:
        for candidate in candidates:
            state = PoseReader(positions, candidate)
            if commands := _find_orientation_commands(targets, state, match, tables):
                return candidate, commands
    elif len(steps) == 3:
        scores, baseline = score_rotation_steps(candidates, ColumnReader(steps), tables)
        if max(scores) > max(baseline, scores[0] + MIN_SCORE_MARGIN):
            return candidates[int(np.argmax(scores))], None
    return candidates[0], None


def _find_orientation_commands(
    positions: ColumnReader, state: PoseReader, match: ActionMatch, tables: Sequence[EpisodeTable]
) -> OrientationReader | None:
    """Return the interpretation of the trailing columns that the measured orientation tracks."""
    if state.orientations is None:
        return None
    trailing = [column for column in match.trailing if not is_gripper(column)]
    best, best_error = None, np.inf
    for rotation_format, width in FORMAT_WIDTHS.items():
        for scale in (1.0, np.pi / 180) if width == 3 else (1.0,):
            if len(trailing) < width:
                continue
            candidate = OrientationReader(
                ColumnReader(tuple(trailing[:width]), scale), rotation_format
            )
            products = [candidate.read(table) * state.orientations.read(table) for table in tables]
            error = np.nan_to_num(1 - np.abs(np.concatenate(products).sum(axis=1)), nan=1).mean()
            if error < best_error:
                best, best_error = candidate, error
    if best is None or best_error >= 0.1:
        return None
    pairs = make_signal_pairs(PoseReader(positions, best), state, tables)
    return best if check_pose_tracking(pairs).follows else None


def _guess_orientation_columns(trailing: Sequence[Column]) -> tuple[Column, ...]:
    """Select the rotation columns by count: one column beyond a rotation is a gripper."""
    unnamed = tuple(column for column in trailing if not is_gripper(column))
    if len(unnamed) < len(trailing) and len(unnamed) in FORMAT_WIDTHS.values():
        return unnamed
    if len(unnamed) - 1 in FORMAT_WIDTHS.values():
        return unnamed[:-1]
    return unnamed[:3] if len(unnamed) >= 3 else ()
