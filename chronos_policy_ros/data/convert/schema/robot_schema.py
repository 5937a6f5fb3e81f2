"""Infer a dataset's robot: its arms, grippers and other sensors, with the decisions made."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from chronos_policy_ros.config.base import suggest_choice
from chronos_policy_ros.data.convert.formats.base import Column, EpisodeTable
from chronos_policy_ros.data.convert.schema.action_columns import (
    ActionMatch,
    assign_gripper_columns,
    match_action_columns,
)
from chronos_policy_ros.data.convert.schema.action_type import (
    ActionType,
    ActuatorSignals,
    ArmSchema,
    StateUnit,
    get_joint_names,
    infer_arm_schema,
    infer_gripper_signals,
)
from chronos_policy_ros.data.convert.schema.column_readers import (
    ColumnReader,
    LastCommandReader,
    PoseReader,
    RotationFormat,
    compute_peak,
)
from chronos_policy_ros.data.convert.schema.gripper_columns import assign_column_roles
from chronos_policy_ros.data.convert.schema.state_columns import (
    ColumnGroup,
    ColumnsByKey,
    as_pose,
    find_state_groups,
    find_state_vectors,
    is_gripper,
    is_velocity_or_base,
    to_snake_case,
)
from chronos_policy_ros.errors import ChronosError

_SENSOR_KEY = re.compile(r"wrench|force_?torque|ft_sensor|eef?_force|tactile")
_ACTION_KEY = re.compile(r"actions?(_.*)?")


@dataclass(frozen=True)
class ConversionOptions:
    """User overrides of what would otherwise be inferred from the dataset."""

    action: ActionType | None = None
    unit: StateUnit | None = None
    rotation: RotationFormat | None = None
    state: str | None = None
    action_key: str | None = None
    observe: Sequence[str] = ()
    cameras: Sequence[str] = ()
    rate_hz: float | None = None
    height: int | None = None
    grippers: Sequence[str] = ()
    tasks: Sequence[str] = ()


@dataclass(frozen=True)
class RobotSchema:
    arms: Sequence[ArmSchema]
    sensors: Mapping[str, ColumnReader]
    """The observations other than arms and cameras."""
    actions: ColumnReader | None
    """The dataset's unmodified actions."""
    decisions: Sequence[str]

    @property
    def keys(self) -> list[str]:
        """The keys of the arrays that a converted episode needs."""
        actions = self.actions.columns if self.actions else ()
        states = _iter_state_columns(self.arms, self.sensors)
        return sorted({column.key for column in (*states, *actions)})


def infer_robot_schema(
    columns: ColumnsByKey, tables: Sequence[EpisodeTable], options: ConversionOptions
) -> RobotSchema:
    """Infer the schema from all `columns` and a sample of episodes in `tables`."""
    actions, selection = _select_actions_and_state(columns, options)
    vectors = find_state_vectors(columns, selection)
    columns = assign_column_roles(columns, vectors, actions, tables, options.grippers)
    actions, selection = _select_actions_and_state(columns, options)
    candidates = find_state_groups(columns, tables, options.rotation, selection)
    if not candidates:
        raise ChronosError(
            f"None of {', '.join(columns)} is named like an arm's joints or pose. Name the one "
            "that is with `--state KEY`, or some of its columns with `--state KEY:FIRST:LAST`."
        )
    attempts = []
    for groups in candidates:
        if len(groups) == 1 and not groups[0].is_pose:
            groups = [as_pose(groups[0], actions, tables, options.rotation) or groups[0]]
        matched = match_action_columns(groups, actions, tables)
        units = _infer_units([match.group for match in matched], tables, options.unit)
        arms = [
            infer_arm_schema(match, units[match.group.name], options.action, tables)
            for match in matched
        ]
        attempts.append((matched, arms))
        if all(arm.action for arm in arms):
            break
    matched, arms = max(attempts, key=lambda pair: np.mean([bool(arm.action) for arm in pair[1]]))
    for match, arm in zip(matched, arms, strict=True):
        if not (match.certain or arm.action or selection):
            raise ChronosError(
                f"The actions match no range of columns in {match.group.columns[0].key}, so it is "
                "unclear which of them are the robot's. Name those with `--state KEY:FIRST:LAST`."
            )
    arms, sensors = _assign_grippers(matched, arms, actions, tables)
    for key in columns:
        if _SENSOR_KEY.search(to_snake_case(key)) and not _ACTION_KEY.fullmatch(to_snake_case(key)):
            sensors[key] = ColumnReader(tuple(columns[key]))
    sensors |= {
        spec: ColumnReader(select_columns(columns, spec, "--observe")) for spec in options.observe
    }
    groups_by_name = {match.group.name: match.group for match in matched}
    decisions = [line for arm in arms for line in _describe_arm(arm, groups_by_name.get(arm.name))]
    if any(column.role.endswith("gripper") for column in actions) and not options.grippers:
        decisions.append("A gripper is recognized by its two positions (else pass --gripper).")
    elif actions and len(arms) == 1 and len(arms[0].joints) > 3 and not arms[0].gripper:
        decisions.append("No column is recognized as a gripper (else pass --gripper).")
    commanded = {column for arm in arms for column in arm.commands}
    for arm in arms:
        if arm.gripper and arm.gripper.target:
            commanded.update(arm.gripper.target.columns)
    if omitted := [column for column in actions if column not in commanded]:
        decisions.append(
            f"Not converted: {format_columns(omitted, columns)}. The policy commands only arms, "
            "grippers and hands, and no mobile base."
        )
    used = {*_iter_state_columns(arms, sensors), *actions}
    unused = [column for key in columns for column in columns[key] if column not in used]
    if unused:
        decisions.append(
            f"Not observed: {format_columns(unused, columns)}. Add one with `--observe` only if "
            "the robot will measure it while the policy runs."
        )
    return RobotSchema(arms, sensors, ColumnReader(tuple(actions)) if actions else None, decisions)


def select_columns(columns: ColumnsByKey, selector: str, flag: str) -> tuple[Column, ...]:
    """Parse the `selector` of option `flag`: `KEY`, or `KEY:FIRST:LAST` (inclusive, from 0)."""
    if selector in columns:
        return tuple(columns[selector])
    match = re.fullmatch(r"(.+):(\d+):(\d+)", selector)
    key = match[1] if match else selector
    if match is None or key not in columns:
        raise ChronosError(
            f"{flag}: the dataset has no '{key}'. {suggest_choice(key, list(columns))}"
        )
    first, last = int(match[2]), int(match[3])
    if not first <= last < len(columns[key]):
        raise ChronosError(f"{flag}: {key} has columns 0 to {len(columns[key]) - 1}. Name those.")
    return tuple(columns[key][first : last + 1])


def format_columns(subset: Sequence[Column], columns: ColumnsByKey | None = None) -> str:
    """Format `subset` as selectors. With `columns`, a whole array is shown as its key."""
    runs = []
    for (key, _), pairs in groupby(enumerate(subset), _get_range_key):
        indices = [column.column_index for _, column in pairs]
        is_whole_array = columns is not None and len(indices) == len(columns[key])
        runs.append(key if is_whole_array else f"{key}:{indices[0]}:{indices[-1]}")
    return ", ".join(runs)


def _get_range_key(item: tuple[int, Column]) -> tuple[str, int]:
    """Return a key that is equal for consecutive columns of one array."""
    position, column = item
    return column.key, column.column_index - position


def _iter_state_columns(
    arms: Sequence[ArmSchema], sensors: Mapping[str, ColumnReader]
) -> Iterator[Column]:
    for arm in arms:
        yield from arm.motion.state.columns
        if arm.gripper:
            yield from arm.gripper.state.columns
    for reader in sensors.values():
        yield from reader.columns


def _select_actions_and_state(
    columns: ColumnsByKey, options: ConversionOptions
) -> tuple[list[Column], tuple[Column, ...]]:
    selection = select_columns(columns, options.state, "--state") if options.state else ()
    return _find_action_columns(columns, options.action_key), selection


def _find_action_columns(columns: ColumnsByKey, selection: str | None) -> list[Column]:
    if selection:
        return list(select_columns(columns, selection, "--action-key"))
    keys = [key for key in columns if key in ("action", "actions")][:1]
    keys = keys or [key for key in columns if _ACTION_KEY.fullmatch(to_snake_case(key))]
    return [column for key in keys for column in columns[key]]


def _infer_units(
    groups: Sequence[ColumnGroup], tables: Sequence[EpisodeTable], override: StateUnit | None
) -> dict[str, StateUnit]:
    """Infer units from magnitudes. All arms share one unit; hands stay in the dataset's unit."""
    arms = [group for group in groups if not group.name.endswith("hand")]
    magnitude = max(
        (compute_peak(ColumnReader(group.columns), tables) for group in arms), default=0
    )
    unit: StateUnit
    if groups[0].is_pose:
        unit = "millimetres" if magnitude > 20 else "metres"
    elif magnitude <= 4 * np.pi:
        unit = "radians"
    elif 101 < magnitude <= 361 and all(len(group.columns) > 3 for group in arms):
        unit = "degrees"
    else:
        # Such as pixels, or servo positions from -100 to 100.
        unit = "raw"
    return {group.name: (override or unit) if group in arms else "raw" for group in groups}


def _assign_grippers(
    matched: Sequence[ActionMatch],
    arms: Sequence[ArmSchema],
    actions: Sequence[Column],
    tables: Sequence[EpisodeTable],
) -> tuple[list[ArmSchema], dict[str, ColumnReader]]:
    """Of the unassigned action columns, a single or named one is a gripper; the rest is a hand."""
    claimed = {column for arm in arms for column in arm.commands}
    extras = [column for column in actions if column not in claimed]
    # As an arm's position, a velocity would persist through a hold.
    extras = [c for c in extras if is_gripper(c) or not is_velocity_or_base(c.name)]
    if len({column.key for column in actions}) > 1 or not claimed:
        # Several action arrays often encode the same motion in different ways.
        extras = [c for c in extras if is_gripper(c) and "vel" not in to_snake_case(c.key)]
    result, sensors = [], {}
    assignments = assign_gripper_columns(matched, extras)
    for match, arm, assigned in zip(matched, arms, assignments, strict=True):
        fingers, gripper = match.group.fingers, None
        named = tuple(filter(is_gripper, assigned))
        gripper_columns = named if len(named) == 1 else assigned if len(assigned) == 1 else ()
        if gripper_columns or not assigned:
            gripper = infer_gripper_signals(fingers, next(iter(gripper_columns), None), tables)
        result.append(replace(arm, gripper=gripper))
        if columns := tuple(column for column in assigned if column not in gripper_columns):
            commands = ColumnReader(columns)
            signals = ActuatorSignals(
                LastCommandReader(commands), commands, "Its labels are these actions"
            )
            hand = ArmSchema(
                f"{arm.name}_extra", get_joint_names(columns), signals, None, "raw", columns
            )
            result.append(hand)
        if fingers and not (gripper and gripper.is_measured):
            sensors[f"{arm.name}_fingers"] = ColumnReader(fingers)
    return result, sensors


def _describe_arm(arm: ArmSchema, group: ColumnGroup | None) -> Iterator[str]:
    unit = {
        "radians": "in radians",
        "metres": "in metres",
        "degrees": "in degrees, written as radians (else pass --unit)",
        "millimetres": "in millimetres, written as metres (else pass --unit)",
        "raw": "in the dataset's own unit",
    }[arm.unit]
    if arm.unit == "raw" and group and not arm.name.endswith("hand"):
        unit += " (for degrees, pass `--unit degrees`)"
    description = f"{len(arm.joints)} joints" if arm.joints else "a pose"
    line = f"{arm.name}: {description} from {format_columns(arm.motion.state.columns)}, {unit}. "
    state = arm.motion.state
    if isinstance(state, PoseReader) and state.orientations:
        line += f"Its orientation is read as {state.orientations.format}"
        if group and state.orientations != group.orientations[0]:
            line += f", since the actions contradict {group.orientations[0].format}"
        line += " (else pass --rotation). "
    yield f"{line}{arm.motion.description}."
    if arm.gripper:
        columns = format_columns(arm.gripper.state.columns)
        yield f"{arm.name}'s gripper: from {columns}. {arm.gripper.description}."
