"""Find the robot's state among a dataset's columns, by their names.

Only columns recognized as an arm, a hand or a gripper are used. Others, such as an object's
ground-truth pose, would be unavailable when the policy runs.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from chronos_policy_ros.data.convert.formats.base import Column, EpisodeTable
from chronos_policy_ros.data.convert.schema.column_readers import (
    FORMAT_WIDTHS,
    ColumnReader,
    OrientationReader,
    RotationFormat,
    compute_peak,
    compute_rotation_deltas,
    read_finite_rows,
    score_rotation_steps,
)
from chronos_policy_ros.geometry.joint_matching import compute_correlations

ColumnsByKey = Mapping[str, Sequence[Column]]
_PoseColumns = tuple[Sequence[Column], Sequence[Column]]
_TOOL = r"(eef|ee|tcp|tool|end_effector|cartesian)"
_POSITION_KEY = re.compile(rf"(?P<stem>(.*_)?{_TOOL})_(pos|position|pose|xyz|states?)")
_ORIENTATION = r"_(quat|quaternion|rot|rotation|rotvec|ori|orientation|axis_angle|euler|rpy)(_.*)?"
_JOINTS_KEY = re.compile(
    r"(.*_)?(state|agent_pos|qpos|joints?|joint_(pos|positions?|states?|angles))"
)
_GRIPPER_KEY = re.compile(r"(.*_)?gripper(_(qpos|width|pos|position|states?))?")
_NON_ROBOT_NAME = re.compile(
    r"(^|_)(action|actions|objects?|obj|block|cube|box|drawer|door|goal|target|desired|command|"
    r"environment|env|sim|next|to|demo|effort|torque|current|cos|sin)\d*(_|$)"
)
_VELOCITY_OR_BASE_NAME = re.compile(
    r"((^|_)(q?vel|velocity|speed|v[xyz]|omega|(linear|angular)_[xyz]|wheel|chassis|odom|mobile)|"
    r"^base_([xyz]|theta|linear|angular))\d*(_|$)"
)
_JOINT_NAME = re.compile(r"shoulder|elbow|joint")
_SIDE = re.compile(r"(?:^|_)(left|right|(?:robot|arm)\d(?:_left|_right)?)(?=_|$)")
_ROLE_TOKENS = {"pos", "position", "vel", "velocity", "delta", "target", "cmd", "action", "state"}
MIN_SCORE_MARGIN = 0.1
"""By how much the motion must favour a rotation format to overrule the alternative."""
_ORIENTATION_NAME = re.compile(r"(.*_)?([rq][xyzw]|[xyzw]|roll|pitch|yaw|(angle|quat|rot)_?\d)")


class ColumnGroup(NamedTuple):
    """The state columns of one arm or hand."""

    name: str
    side: str
    columns: tuple[Column, ...]
    """Its joint columns, or its tool position's."""
    is_pose: bool = False
    orientations: tuple[OrientationReader, ...] = ()
    """The possible interpretations of its orientation columns, the most likely first."""
    fingers: tuple[Column, ...] = ()


def to_snake_case(text: str) -> str:
    separated = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", text)
    return re.sub(r"[^a-z0-9]+", "_", separated.lower()).strip("_")


def _get_full_name(column: Column) -> str:
    return to_snake_case(f"{column.key} {column.role} {column.name}")


def get_base_name(column: Column) -> str:
    """Return the name without tokens that mark commands or states: `elbow.vel` gives `elbow`."""
    return "_".join(
        token for token in to_snake_case(column.name).split("_") if token not in _ROLE_TOKENS
    )


def get_side(column: Column) -> str:
    match = _SIDE.search(_get_full_name(column))
    return match[1] if match else ""


def is_gripper(column: Column) -> bool:
    return re.search(r"grip|jaw|claw|finger_joint", _get_full_name(column)) is not None


def is_hand(column: Column) -> bool:
    return re.search(r"hand|finger|thumb", _get_full_name(column)) is not None


def is_velocity_or_base(name: str) -> bool:
    """Return whether `name` is a velocity's or a mobile base's, and so no joint position's."""
    return _VELOCITY_OR_BASE_NAME.search(to_snake_case(name)) is not None


def find_state_vectors(columns: ColumnsByKey, selection: Sequence[Column]) -> list[list[Column]]:
    """Return the arrays that may hold joints, or only `selection`, the value of --state."""
    if selection:
        return [list(selection)]
    keys = [key for key in columns if _JOINTS_KEY.fullmatch(to_snake_case(key))]
    return [
        [c for c in columns[key] if _is_robot_state(c.name)]
        for key in filter(_is_robot_state, keys)
    ]


def has_unit_quaternion(columns: Sequence[Column], tables: Sequence[EpisodeTable]) -> bool:
    """Return whether `columns` begin with a position and a quaternion."""
    if len(columns) < 7:
        return False
    norms = np.linalg.norm(read_finite_rows(ColumnReader(tuple(columns[3:7])), tables), axis=1)
    return bool(len(norms) and np.abs(norms - 1).max() < 0.001)


def find_state_groups(
    columns: ColumnsByKey,
    tables: Sequence[EpisodeTable],
    rotation_format: RotationFormat | None,
    selection: Sequence[Column],
) -> list[list[ColumnGroup]]:
    """Return the alternative descriptions of the robot: by tool poses, and by joints.

    `rotation_format` and `selection` are the values of --rotation and --state, if given.
    """
    arrays = {key: list(array) for key, array in columns.items() if _is_robot_state(key)}
    vectors = find_state_vectors(columns, selection)
    fingers = [
        c for key in arrays if _GRIPPER_KEY.fullmatch(to_snake_case(key)) for c in arrays[key]
    ]
    fingers = fingers or [c for vector in vectors for c in vector if is_gripper(c)]
    vectors = [[c for c in vector if not is_gripper(c)] for vector in vectors]
    pose_pairs = [] if selection else list(_find_pose_arrays(arrays))
    pose_pairs = pose_pairs or [pose for vector in vectors for pose in _find_pose_columns(vector)]
    poses = [_build_pose(*pair, tables, rotation_format) for pair in pose_pairs]
    pose_columns = {column for pair in pose_pairs for column in chain(*pair)}
    layouts = [list({pose.side: pose for pose in reversed(poses)}.values())[::-1]]
    vectors = [[c for c in vector if c not in pose_columns] for vector in vectors]
    layouts += _group_joint_columns([vector for vector in vectors if vector])
    return [_assign_fingers(groups, fingers) for groups in layouts if groups]


def as_pose(
    group: ColumnGroup,
    actions: Sequence[Column],
    tables: Sequence[EpisodeTable],
    rotation_format: RotationFormat | None,
) -> ColumnGroup | None:
    """Reinterpret state columns as a pose and fingers, if their values support that."""
    columns = group.columns
    if len(columns) < 6:
        return None
    if rotation_format is None and has_unit_quaternion(columns, tables):
        return _split_pose(group, 4, tables, None)
    if rotation_format is None and len(actions) >= 6:
        if not _are_position_steps(actions[:3], columns[:3], tables):
            return None
        steps = ColumnReader(tuple(actions[3:6]))
        # Tool deltas compose as rotations, whereas joint deltas are differences.
        candidates = _list_orientations(ColumnReader(columns[3:6]))
        scores, baseline = score_rotation_steps(candidates, steps, tables)
        if max(scores) > baseline + MIN_SCORE_MARGIN:
            rotation_format = candidates[int(np.argmax(scores))].format
    if rotation_format is None or len(columns) < 3 + FORMAT_WIDTHS[rotation_format]:
        return None
    return _split_pose(group, FORMAT_WIDTHS[rotation_format], tables, rotation_format)


def _are_position_steps(
    actions: Sequence[Column], states: Sequence[Column], tables: Sequence[EpisodeTable]
) -> bool:
    """Return whether `actions` explain the changes of `states`, and better than their values."""
    commands = np.concatenate([ColumnReader(tuple(actions)).read(table)[:-1] for table in tables])
    positions = [ColumnReader(tuple(states)).read(table) for table in tables]
    changes = np.concatenate([np.diff(rows, axis=0) for rows in positions])
    values = np.concatenate([rows[1:] for rows in positions])
    as_steps, as_targets = (
        float(np.diag(compute_correlations(commands, signal)).mean())
        for signal in (changes, values)
    )
    return as_steps > max(as_targets, 0.4)


def _split_pose(
    group: ColumnGroup,
    width: int,
    tables: Sequence[EpisodeTable],
    rotation_format: RotationFormat | None,
) -> ColumnGroup:
    pose = _build_pose(group.columns[:3], group.columns[3 : 3 + width], tables, rotation_format)
    remaining = group.columns[3 + width :]
    return pose._replace(fingers=group.fingers or (remaining if len(remaining) <= 2 else ()))


def _is_robot_state(name: str) -> bool:
    return not (_NON_ROBOT_NAME.search(to_snake_case(name)) or is_velocity_or_base(name))


def _find_pose_arrays(arrays: ColumnsByKey) -> Iterator[_PoseColumns]:
    """Yield (position, orientation) columns of poses stored in one array or a pair of arrays."""
    for key, columns in arrays.items():
        match = _POSITION_KEY.fullmatch(to_snake_case(key))
        if match and len(columns) in (6, 7, 9):
            yield columns[:3], columns[3:]
        elif match and len(columns) == 3:
            pattern = re.escape(match["stem"]) + _ORIENTATION
            rotations = [
                arrays[other] for other in arrays if re.fullmatch(pattern, to_snake_case(other))
            ]
            yield columns, next((array for array in rotations if len(array) in (3, 4, 6)), ())


def _find_pose_columns(vector: Sequence[Column]) -> Iterator[_PoseColumns]:
    """Yield (position, orientation) columns of poses in `vector`, found by the names x, y, z."""
    names, start = [get_base_name(column) for column in vector], 0
    while start + 3 <= len(names):
        axes = [name.rpartition("_")[2] for name in names[start : start + 3]]
        if axes != ["x", "y", "z"] or _JOINT_NAME.search(names[start]):
            start += 1
            continue
        end = start + 3
        while end < min(len(names), start + 7) and _ORIENTATION_NAME.fullmatch(names[end]):
            end += 1
        # The next arm's x is not part of a quaternion.
        is_quaternion = any(re.search(r"(w|\d)$", name) for name in names[start + 3 : end])
        if end == start + 7 and not is_quaternion:
            end -= 1
        if end < start + 6:
            end = start + 3
        yield vector[start : start + 3], vector[start + 3 : end]
        start = end


def _build_pose(
    position: Sequence[Column],
    rotation: Sequence[Column],
    tables: Sequence[EpisodeTable],
    rotation_format: RotationFormat | None,
) -> ColumnGroup:
    side = get_side(position[0])
    group = ColumnGroup(side or "arm", side, tuple(position), is_pose=True)
    if not rotation:
        return group
    reader = ColumnReader(tuple(rotation))
    if len(rotation) == 3 and compute_peak(reader, tables) > 2.1 * np.pi:
        reader = ColumnReader(tuple(rotation), np.pi / 180)
    if rotation_format and FORMAT_WIDTHS[rotation_format] == len(rotation):
        return group._replace(orientations=(OrientationReader(reader, rotation_format),))
    named_format = _infer_format_from_names(rotation)
    named, *others = sorted(_list_orientations(reader), key=lambda c: c.format != named_format)
    # A glitch is a jump in every format, so only a clear majority overrules the names.
    if others and 2 * _count_jumps(others[0], tables) < _count_jumps(named, tables):
        return group._replace(orientations=(*others, named))
    return group._replace(orientations=(named, *others))


def _list_orientations(reader: ColumnReader) -> list[OrientationReader]:
    formats = [name for name, width in FORMAT_WIDTHS.items() if width == len(reader.columns)]
    return [OrientationReader(reader, name) for name in formats]


def _count_jumps(orientations: OrientationReader, tables: Sequence[EpisodeTable]) -> int:
    """Count discontinuities. The wrong format has one wherever its values wrap."""
    steps = np.concatenate([compute_rotation_deltas(orientations, table) for table in tables])
    return int((np.linalg.norm(steps, axis=1) > 0.5).sum())


def _infer_format_from_names(rotation: Sequence[Column]) -> RotationFormat:
    first = _get_full_name(rotation[0])
    if len(rotation) == 4:
        return "wxyz" if re.search(r"wxyz|(_|q|r)w$", first) else "xyzw"
    return "euler" if re.search(r"roll|euler|rpy", first) else "axis-angle"


def _group_joint_columns(vectors: Sequence[Sequence[Column]]) -> list[list[ColumnGroup]]:
    """Arrays that each name a side form one robot. Any other array is a whole robot."""
    sided = [vector for vector in vectors if _SIDE.search(to_snake_case(vector[0].key))]
    robot_vectors = [vector for vector in vectors if vector not in sided] + [list(chain(*sided))]
    layouts = []
    for columns in robot_vectors:
        joints_by_side: dict[tuple[str, bool], list[Column]] = {}
        for column in columns:
            joints_by_side.setdefault((get_side(column), is_hand(column)), []).append(column)
        groups = []
        for (side, in_hand), joints in joints_by_side.items():
            name = f"{side}_hand".lstrip("_") if in_hand else side or "arm"
            groups.append(ColumnGroup(name, side, tuple(joints)))
        layouts.append(groups)
    return layouts


def _assign_fingers(groups: Sequence[ColumnGroup], fingers: Sequence[Column]) -> list[ColumnGroup]:
    result, unassigned = [], list(fingers)
    for group in groups:
        assigned = tuple(c for c in unassigned if len(groups) == 1 or get_side(c) == group.side)
        # Two arrays may measure the same gripper.
        assigned = tuple(column for column in assigned if column.key == assigned[0].key)
        unassigned = [column for column in unassigned if column not in assigned]
        result.append(group._replace(fingers=assigned))
    return result
