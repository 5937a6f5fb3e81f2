"""Determine which action columns command which group of state columns."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.data.convert.formats.base import Column, EpisodeTable
from chronos_policy_ros.data.convert.schema.column_readers import ColumnReader
from chronos_policy_ros.data.convert.schema.state_columns import (
    ColumnGroup,
    get_base_name,
    get_side,
    is_gripper,
)
from chronos_policy_ros.geometry.joint_matching import (
    compute_correlations,
    match_contiguous_columns,
)


class ActionMatch(NamedTuple):
    group: ColumnGroup
    commands: tuple[Column, ...]
    """One action column for each of the group's columns, or none."""
    certain: bool = True
    """Whether names or widths determine the match, and not only the correlation."""
    trailing: tuple[Column, ...] = ()
    """The unclaimed action columns after `commands`, where a pose has its orientation."""


def match_action_columns(
    groups: Sequence[ColumnGroup], actions: Sequence[Column], tables: Sequence[EpisodeTable]
) -> list[ActionMatch]:
    """Match each of `groups` to columns of `actions`, by name or else by correlation."""
    arm_actions = [column for column in actions if not is_gripper(column)]
    if not arm_actions:
        return [ActionMatch(group, ()) for group in groups]
    matched = _match_by_name(groups, arm_actions) or _match_by_motion(groups, arm_actions, tables)
    claimed = {column for match in matched for column in match.commands}
    result = []
    for match in matched:
        trailing: list[Column] = []
        if match.commands:
            for column in actions[actions.index(match.commands[-1]) + 1 :]:
                if column in claimed:
                    break
                trailing.append(column)
        result.append(match._replace(trailing=tuple(trailing)))
    return result


def assign_gripper_columns(
    matched: Sequence[ActionMatch], extras: Sequence[Column]
) -> list[tuple[Column, ...]]:
    """Distribute the unclaimed action columns `extras` to the grippers or hands of the groups."""
    assigned: list[list[Column]] = [[] for _ in matched]
    by_side = all(get_side(column) for column in extras) and len(matched) > 1
    for column in extras:
        if by_side:
            side = get_side(column)
            owners = [i for i, match in enumerate(matched) if match.group.side.endswith(side)]
        else:
            owners = [i for i, match in enumerate(matched) if column in match.trailing]
        assigned[owners[0] if owners else 0].append(column)
    # Both hands may come after both arms, in the arms' order.
    if not by_side and sum(map(bool, assigned)) == 1 and len(extras) % len(matched) == 0:
        size = len(extras) // len(matched)
        for rank, i in enumerate(sorted(range(len(matched)), key=lambda i: matched[i].commands)):
            assigned[i] = list(extras[rank * size : (rank + 1) * size])
    return [tuple(gripper_columns) for gripper_columns in assigned]


def _match_by_name(groups: Sequence[ColumnGroup], actions: Sequence[Column]) -> list[ActionMatch]:
    """Match by column name. Joints without an action are dropped, and so are not observed."""
    by_name = {(get_side(column), get_base_name(column)): column for column in actions}
    if len(by_name) < len(actions) or not all(name for _, name in by_name):
        return []
    matched = []
    for group in groups:
        columns = tuple(c for c in group.columns if (get_side(c), get_base_name(c)) in by_name)
        if columns == group.columns or (columns and not group.is_pose):
            commands = tuple(by_name[get_side(column), get_base_name(column)] for column in columns)
            matched.append(ActionMatch(group._replace(columns=columns), commands))
    return matched


def _match_by_motion(
    groups: Sequence[ColumnGroup], actions: Sequence[Column], tables: Sequence[EpisodeTable]
) -> list[ActionMatch]:
    """Give each group the contiguous action columns that correlate best with it."""
    widths = [len(group.columns) for group in groups]
    if sum(widths) == len(actions) and not any(group.is_pose for group in groups):
        ends = np.cumsum(widths).tolist()
        return [
            ActionMatch(group, tuple(actions[end - width : end]))
            for group, width, end in zip(groups, widths, ends, strict=True)
        ]
    matched, used = [], np.zeros(len(actions), dtype=bool)
    for group, width in zip(groups, widths, strict=True):
        similarity = _compute_similarity(group.columns, actions, tables)
        if width > len(actions) and len(groups) == 1 and not group.is_pose:
            return [_match_within_state(group, actions, similarity)]
        starts = [i for i in range(len(actions) - width + 1) if not used[i : i + width].any()]
        if not starts:
            matched.append(ActionMatch(group, (), certain=False))
            continue
        start = match_contiguous_columns(similarity, starts)
        used[start : start + width] = True
        certain = group.is_pose or bool(group.columns[0].name) or len(actions) == width + 1
        matched.append(ActionMatch(group, tuple(actions[start : start + width]), certain=certain))
    return matched


def _match_within_state(
    group: ColumnGroup, actions: Sequence[Column], similarity: Floats
) -> ActionMatch:
    """Locate the robot's columns in a state that is wider than the action."""
    extra_count = len(group.columns) - len(actions)
    start = match_contiguous_columns(similarity.T, range(extra_count + 1))
    width = len(actions)
    if width > 3 and np.diagonal(similarity, -start)[-1] < 0.5:
        width -= 1  # a gripper, which the state lacks
    narrowed = group._replace(columns=group.columns[start : start + width])
    return ActionMatch(narrowed, tuple(actions[:width]), certain=False)


def _compute_similarity(
    states: Sequence[Column], actions: Sequence[Column], tables: Sequence[EpisodeTable]
) -> Floats:
    """Return [states, actions]: the higher correlation, with the next state or its change."""
    commands = np.concatenate([ColumnReader(tuple(actions)).read(table)[:-1] for table in tables])
    state_values = [ColumnReader(tuple(states)).read(table) for table in tables]
    values = np.concatenate([rows[1:] for rows in state_values])
    changes = np.concatenate([np.diff(rows, axis=0) for rows in state_values])
    similarity = compute_correlations(values, commands)
    return np.asarray(np.maximum(similarity, compute_correlations(changes, commands)))
