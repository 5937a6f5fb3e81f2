"""Readers that extract positions, poses and gripper widths from a table's columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.spatial.transform import Rotation

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.data.convert.formats.base import Column, EpisodeTable
from chronos_policy_ros.timing.lag_estimation import Signal

RotationFormat = Literal["axis-angle", "euler", "xyzw", "wxyz", "matrix-rows"]
FORMAT_WIDTHS: dict[RotationFormat, int] = {
    "axis-angle": 3,
    "euler": 3,
    "xyzw": 4,
    "wxyz": 4,
    "matrix-rows": 6,
}
_MIN_STEP_COSINE = 0.4


@dataclass(frozen=True)
class ColumnReader:
    columns: tuple[Column, ...]
    scale: float = 1.0
    offset: float = 0.0

    def read(self, table: EpisodeTable) -> Floats:
        values = np.stack([table.arrays[c.key][:, c.column_index] for c in self.columns], 1)
        scaled: Floats = values * self.scale + self.offset
        return scaled


@dataclass(frozen=True)
class WidthReader(ColumnReader):
    """A gripper's width. Two fingers are measured from the centre, with either sign."""

    def read(self, table: EpisodeTable) -> Floats:
        values = super().read(table)
        if len(self.columns) == 1:
            return values
        width: Floats = np.abs(values).sum(axis=1, keepdims=True)
        return width


@dataclass(frozen=True)
class OrientationReader:
    reader: ColumnReader
    format: RotationFormat

    def read(self, table: EpisodeTable) -> Floats:
        """Return xyzw quaternions, with NaN for a row that is not a valid rotation."""
        values = self.reader.read(table)
        if self.format == "matrix-rows":
            first, second = values[:, :3], values[:, 3:]
            values = np.stack([first, second, np.cross(first, second)], axis=1)
            valid = np.abs(np.linalg.norm(values[:, 2], axis=1) - 1) < 0.1
        elif FORMAT_WIDTHS[self.format] == 4:
            valid = np.abs(np.linalg.norm(values, axis=1) - 1) < 0.1
        else:
            valid = np.isfinite(values).all(axis=1)
        quat_xyzw = np.full((len(values), 4), np.nan)
        if valid.any():
            quat_xyzw[valid] = self._to_rotations(values[valid]).as_quat()
        return quat_xyzw

    def _to_rotations(self, values: Floats) -> Rotation:
        if self.format == "axis-angle":
            return Rotation.from_rotvec(values)
        if self.format == "euler":
            return Rotation.from_euler("xyz", values)
        if self.format == "matrix-rows":
            return Rotation.from_matrix(values)
        return Rotation.from_quat(np.roll(values, -1, axis=1) if self.format == "wxyz" else values)


@dataclass(frozen=True)
class PoseReader:
    positions: ColumnReader
    orientations: OrientationReader | None

    @property
    def columns(self) -> tuple[Column, ...]:
        orientation_columns = self.orientations.reader.columns if self.orientations else ()
        return self.positions.columns + orientation_columns

    def read(self, table: EpisodeTable) -> Floats:
        positions = self.positions.read(table)
        if self.orientations:
            return np.hstack([positions, self.orientations.read(table)])
        return np.hstack([positions, np.tile([0.0, 0.0, 0.0, 1.0], (len(positions), 1))])


@dataclass(frozen=True)
class LastCommandReader:
    """The previous command, as the state of something that is commanded but not measured."""

    commands: ColumnReader

    @property
    def columns(self) -> tuple[Column, ...]:
        return self.commands.columns

    def read(self, table: EpisodeTable) -> Floats:
        values = self.commands.read(table)
        return np.vstack([values[:1], values[:-1]])


QuantityReader = ColumnReader | PoseReader | LastCommandReader


def read_finite_rows(quantity: QuantityReader, tables: Sequence[EpisodeTable]) -> Floats:
    """Return the finite rows of all `tables`, concatenated."""
    values = np.concatenate([quantity.read(table) for table in tables])
    finite: Floats = values[np.isfinite(values).all(axis=1)]
    return finite


def compute_peak(reader: ColumnReader, tables: Sequence[EpisodeTable]) -> float:
    """Return the largest magnitude, ignoring rare outliers."""
    values = read_finite_rows(reader, tables)
    return float(np.quantile(np.abs(values), 0.995, axis=0).max()) if len(values) else 0.0


def make_signal_pairs(
    commands: QuantityReader, states: QuantityReader, tables: Sequence[EpisodeTable]
) -> list[tuple[Signal, Signal]]:
    return [
        (Signal(table.times_ns, commands.read(table)), Signal(table.times_ns, states.read(table)))
        for table in tables
    ]


def compute_rotation_deltas(
    orientations: OrientationReader, table: EpisodeTable, *, in_tool_frame: bool = False
) -> Floats:
    """Return the rotation vector from each row to the next, by default in the base frame."""
    quat_xyzw = orientations.read(table)
    quat_xyzw[~np.isfinite(quat_xyzw).all(axis=1)] = (0, 0, 0, 1)
    rotations = Rotation.from_quat(quat_xyzw)
    inverses, following = rotations[:-1].inv(), rotations[1:]
    steps: Floats = (inverses * following if in_tool_frame else following * inverses).as_rotvec()
    return steps


def score_rotation_steps(
    candidates: Sequence[OrientationReader], steps: ColumnReader, tables: Sequence[EpisodeTable]
) -> tuple[list[float], float]:
    """Return the cosine of the 3 action columns `steps` with each candidate's rotation steps.

    Also return the cosine that a candidate must exceed to count as evidence, which is at least
    that of the columns' plain differences: those suit any format, and joints too.
    """
    commands = np.nan_to_num(np.concatenate([steps.read(table)[:-1] for table in tables]))

    def compute_cosine(changes: Sequence[Floats]) -> float:
        values = np.nan_to_num(np.concatenate(changes))
        norm = float(np.linalg.norm(values) * np.linalg.norm(commands))
        return float((values * commands).sum()) / max(norm, 1e-12)

    reader, baseline = candidates[0].reader, 0.0
    if len(reader.columns) == 3:
        # A difference across a wrap would outweigh all others.
        differences = [np.diff(reader.read(table), axis=0) for table in tables]
        baseline = abs(compute_cosine([rows * (np.abs(rows) < 1) for rows in differences]))
    cosines = [
        max(
            compute_cosine([compute_rotation_deltas(c, t, in_tool_frame=is_tool) for t in tables])
            for is_tool in (False, True)
        )
        for c in candidates
    ]
    return cosines, max(baseline, _MIN_STEP_COSINE)
