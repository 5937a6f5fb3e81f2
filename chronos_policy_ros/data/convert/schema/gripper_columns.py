"""Find the grippers that no column name identifies, and the arms that they delimit."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.data.convert.formats.base import Column, EpisodeTable
from chronos_policy_ros.data.convert.schema.column_readers import ColumnReader, read_finite_rows
from chronos_policy_ros.data.convert.schema.state_columns import (
    ColumnsByKey,
    get_base_name,
    get_side,
    has_unit_quaternion,
    is_gripper,
    is_hand,
)
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.geometry.joint_matching import compute_correlations

_GENERIC_NAME = re.compile(r"((?!wrist).)*\d|")
_MIN_ARM_JOINTS = 4
_MIN_TRAVEL = 0.01
_LAGS_IN_ROWS = (1, 5, 15)


def assign_column_roles(
    columns: ColumnsByKey,
    vectors: Sequence[Sequence[Column]],
    actions: Sequence[Column],
    tables: Sequence[EpisodeTable],
    selection: Sequence[str],
) -> dict[str, list[Column]]:
    """Return `columns` with the `role` of each unnamed gripper, and of the arms of several.

    `vectors` are the state arrays, in which a gripper has the same index as in `actions`.
    `selection` is the value of --gripper, and replaces the inference.
    """
    roles: dict[Column, str] = {}
    vectors = [vector for vector in vectors if not has_unit_quaternion(vector, tables)]
    indices = _parse_indices(selection, actions) if selection else _find_grippers(actions, tables)
    for index in indices:
        states: list[Column] = []
        for vector in vectors:
            if len(vector) >= len(actions) and not any(map(is_gripper, vector)):
                # A state can end with two fingers.
                is_last = index == len(actions) - 1 and len(vector) == len(actions) + 1
                states += vector[index:] if is_last else [vector[index]]
        if not selection:
            states = [state for state in states if _may_track(state, actions[index], tables)]
        if states or selection:
            roles |= dict.fromkeys([actions[index], *states], "gripper")
    if len({column.key for column in actions}) == 1 and _number_arms(actions, roles):
        for vector in (actions, *vectors):
            roles |= _number_arms(vector, roles)
    return {key: [c._replace(role=roles.get(c, "")) for c in columns[key]] for key in columns}


def _parse_indices(selection: Sequence[str], actions: Sequence[Column]) -> list[int]:
    if list(selection) == ["none"]:
        return []
    for text in selection:
        if text not in map(str, range(len(actions))):
            raise ChronosError(
                f"--gripper is '{text:.40}', and the action has {len(actions)} columns. Give the "
                "index of one, from 0, or `none`."
            )
    return [int(text) for text in selection]


def _find_grippers(actions: Sequence[Column], tables: Sequence[EpisodeTable]) -> list[int]:
    """Return the indices of at most two actions that alternate between two positions."""
    if len(actions) <= _MIN_ARM_JOINTS or any(map(is_gripper, actions)):
        return []
    values = read_finite_rows(ColumnReader(tuple(actions)), tables)
    indices = []
    for index, column in enumerate(actions if len(values) else ()):
        # A joint can rest at two positions too, so only binary commands overrule a joint's name.
        may_ramp = index >= _MIN_ARM_JOINTS and _GENERIC_NAME.fullmatch(get_base_name(column))
        fraction = _compute_end_fraction(values[:, index], 0.1 if may_ramp else 0.0)
        if fraction >= (0.8 if may_ramp else 1.0) and not is_hand(column):
            indices.append(index)
    ends = [len(actions) // 2 - 1, len(actions) - 1]
    if len(indices) == 1 and indices[0] in ends and len(actions) in (12, 14, 16):
        # The second of two arms may never use its gripper.
        indices += [index for index in ends if np.ptp(values[:, index]) < _MIN_TRAVEL]
    return indices if len(indices) <= 2 else []


def _compute_end_fraction(values: Floats, margin: float) -> float:
    """Return the fraction of `values` within `margin` of their range from either end of it."""
    low, high = np.quantile(values, (0.01, 0.99))
    if high - low < _MIN_TRAVEL:
        return 0.0
    tolerance = margin * (high - low)
    return float(np.mean((values <= low + tolerance) | (values >= high - tolerance)))


def _may_track(state: Column, command: Column, tables: Sequence[EpisodeTable]) -> bool:
    """Return whether `state` follows `command` with either sign, or is a constant placeholder."""
    pairs = [ColumnReader((state, command)).read(table) for table in tables]
    for lag in _LAGS_IN_ROWS:
        states = np.concatenate([rows[lag:, :1] for rows in pairs])
        commands = np.concatenate([rows[:-lag, 1:] for rows in pairs])
        is_constant = len(states) > 0 and np.ptp(states) < _MIN_TRAVEL
        if is_constant or abs(compute_correlations(states, commands)[0, 0]) > 0.7:
            return True
    return False


def _number_arms(vector: Sequence[Column], roles: Mapping[Column, str]) -> dict[Column, str]:
    """Return the roles in a `vector` that names no sides, if two grippers each end an arm."""
    ends = [i for i, column in enumerate(vector) if column in roles or is_gripper(column)]
    if len(ends) != 2 or min(ends[0], ends[1] - ends[0] - 1) < 2 or any(map(get_side, vector)):
        return {}
    return {
        column: f"arm{np.searchsorted(ends, index) + 1} {roles.get(column, '')}"
        for index, column in enumerate(vector)
    }
