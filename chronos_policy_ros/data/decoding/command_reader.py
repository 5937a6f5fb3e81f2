"""Decoding of command messages into samples, for any supported type on the command topic."""

from typing import Any

import numpy as np
from rosbags.serde import SerdeError

from chronos_policy_ros import serialization
from chronos_policy_ros.array_types import Floats, Ints
from chronos_policy_ros.config.arms import Arm
from chronos_policy_ros.config.base import suggest_choice
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.config.teleop import CommandTopic
from chronos_policy_ros.data.decoding.command_types import (
    COMMAND_TYPES,
    POSE_TYPES,
    VELOCITY_TYPES,
    SetpointCommand,
    TrajectoryCommand,
)
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.timing.history import Sample

SETPOINTS, TRAJECTORIES, VELOCITIES = "setpoints", "trajectories", "velocities"
_NOT_FINITE_MESSAGE = "a command holds NaN or infinity. Fix its publisher."


def get_target_series_name(arm: str) -> str:
    return f"{arm}.target"


def get_width_series_name(arm: str) -> str:
    return f"{arm}.width"


class CommandReader:
    """Decodes pose commands, or position commands for `joints`.

    A setpoint gives one sample at its arrival time. A trajectory gives one sample per point, at the
    point's time, with the positions followed by the velocities. NaN marks an omitted value.
    """

    def __init__(
        self,
        source: CommandTopic,
        joints: tuple[str, ...],
        section: str,
        layout: tuple[str, ...] = (),
    ) -> None:
        """`section` is the robot file key of `source`, for error messages.

        `layout` names the values of a message without names, if it holds more than `joints`.
        """
        self.source, self._section = source, section
        self.form = SETPOINTS
        self.waiting_for = ""
        """Why no message has produced a sample yet, and the remedy."""
        self._names = source.names or joints
        self._layout = () if source.names else layout
        self._latest = np.full(len(joints), np.nan)
        self._newest_ns = 0
        _validate_source(source, joints, section)

    @property
    def key(self) -> tuple[str, tuple[str, ...]]:
        """All settings on which the samples depend."""
        return self.source.model_dump_json(), (*self._names, *self._layout)

    def decode_samples(self, message: Any, arrival_ns: int) -> list[Sample]:
        message_type = message.__msgtype__
        if message_type in VELOCITY_TYPES:
            self.form = VELOCITIES
            return []
        if message_type not in COMMAND_TYPES:
            raise ChronosError(
                f"{self.source.topic} carries {message_type}, which gives no labels. Name another "
                f"topic under `{self._section}`, or set `labels: measured`."
            )
        command = COMMAND_TYPES[message_type](message, arrival_ns)
        if isinstance(command, TrajectoryCommand):
            self.form = TRAJECTORIES
            samples = self._decode_trajectory(command, arrival_ns)
        else:
            samples = self._decode_setpoint(command, arrival_ns)
        if not samples or arrival_ns <= self._newest_ns:
            return []
        self._newest_ns = arrival_ns
        return samples

    def decode_serialized(self, data: bytes, arrival_ns: int) -> list[Sample]:
        try:
            message = serialization.deserialize(data, self.source.type)
        except SerdeError as error:
            raise ChronosError(
                f"{self.source.topic} does not carry {self.source.type}. Correct "
                f"`{self._section}.type`."
            ) from error
        return self.decode_samples(message, arrival_ns)

    def _decode_setpoint(self, command: SetpointCommand, arrival_ns: int) -> list[Sample]:
        if command.is_pose == bool(self._names):
            actual, required = ("poses", "joints") if command.is_pose else ("joints", "poses")
            raise ChronosError(
                f"{self.source.topic} gives {actual}, but the action needs {required}. Name "
                f"another topic under `{self._section}`, or set `labels: measured`."
            )
        if command.is_pose:
            return [Sample(arrival_ns, arrival_ns, command.values)]
        indices, columns = self._match_columns(command.names, command.values)
        if not np.isfinite(command.values[columns]).all():
            raise ChronosError(_NOT_FINITE_MESSAGE)
        # A message may command only some of the joints. The others keep their setpoints.
        self._latest[indices] = command.values[columns]
        if not len(indices) or np.isnan(self._latest).any():
            return []
        return [Sample(arrival_ns, arrival_ns, self._scale(self._latest) + self.source.offset)]

    def _decode_trajectory(self, command: TrajectoryCommand, arrival_ns: int) -> list[Sample]:
        if not self._names:
            raise ChronosError(
                f"{self.source.topic} gives joints, but the action needs poses. Set "
                "`labels: measured`."
            )
        count = len(self._names)
        if not len(command.times_ns):
            return [Sample(arrival_ns, arrival_ns, np.full(2 * count, np.nan))]
        indices, columns = self._match_columns(command.names, command.positions[0])
        if not len(indices):
            return []
        if not np.isfinite(command.positions[:, columns]).all():
            raise ChronosError(_NOT_FINITE_MESSAGE)
        positions, velocities = np.full((2, len(command.times_ns), count), np.nan)
        positions[:, indices] = command.positions[:, columns]
        velocities[:, indices] = command.velocities[:, columns]
        rows = np.hstack([self._scale(positions) + self.source.offset, self._scale(velocities)])
        times_ns = command.times_ns.tolist()
        return [Sample(t, arrival_ns, row) for t, row in zip(times_ns, rows, strict=True)]

    def _scale(self, values: Floats) -> Floats:
        scaled: Floats = values * np.asarray(self.source.scale)
        return scaled

    def _match_columns(self, names: Any, values: Floats) -> tuple[Ints, Ints]:
        """Return the indices of the joints that a message commands, and their columns in it."""
        all_indices = np.arange(len(self._names))
        if self.source.indices is not None:
            if max(self.source.indices) >= len(values):
                raise ChronosError(
                    f"a command has only {len(values)} numbers. Correct `{self._section}.indices`."
                )
            return all_indices, np.array(self.source.indices)
        if not names and self._layout and len(values) != len(self._names):
            if len(values) != len(self._layout):
                raise ChronosError(
                    f"a command has {len(values)} numbers for {', '.join(self._layout)}. Choose "
                    f"among them with `{self._section}.indices`."
                )
            names = self._layout
        if not names:
            return all_indices, self._get_ordered_columns(values)
        columns = {name: column for column, name in enumerate(names[: len(values)])}
        indices = [index for index, name in enumerate(self._names) if name in columns]
        if len(indices) < len(self._names):
            self.waiting_for = (
                f"{self.source.topic} names {', '.join(names)}, not {', '.join(self._names)}. "
                f"List its names for these joints, in this order, as `{self._section}.names`."
            )
        matches = [columns[self._names[index]] for index in indices]
        return np.array(indices, dtype=np.int64), np.array(matches, dtype=np.int64)

    def _get_ordered_columns(self, values: Floats) -> Ints:
        # A gripper's controller may expect one value per finger, all of equal magnitude.
        is_per_finger = len(self._names) == 1 and len(set(np.abs(values).tolist())) == 1
        if len(values) != len(self._names) and not is_per_finger:
            raise ChronosError(
                f"a command has {len(values)} numbers for {', '.join(self._names)}. Choose among "
                f"them with `{self._section}.indices`."
            )
        return np.arange(len(self._names))


def _validate_source(source: CommandTopic, joints: tuple[str, ...], section: str) -> None:
    known = [*COMMAND_TYPES, *VELOCITY_TYPES]
    if source.type not in known:
        raise ChronosError(
            f"{section}.type: '{source.type}' carries no commands. "
            f"{suggest_choice(source.type, known)}"
        )
    for key in ("names", "indices", "scale", "offset"):
        value = getattr(source, key)
        if not joints and key in source.model_fields_set:
            raise ChronosError(f"{section}.{key}: it does not apply to poses. Remove it.")
        if isinstance(value, tuple) and len(value) != len(joints):
            raise ChronosError(f"{section}.{key}: give one for each of {', '.join(joints)}.")


def _get_layout(robot: Robot, arm: Arm) -> tuple[str, ...]:
    return robot.get_command_joint_names(arm) if arm.has_gripper_in_command else ()


def create_command_readers(robot: Robot) -> dict[str, CommandReader]:
    """Return a reader per series name. By default they read the topics that a run publishes."""
    readers = {}
    for name, arm in robot.arms.items():
        controller, gripper = arm.controller, arm.gripper
        source = arm.commands or CommandTopic(
            topic=controller.target_topic, type=controller.interface.target_type
        )
        if arm.action == "joints" and "scale" not in source.model_fields_set:
            scale = robot.streams[arm.state].radians_per_command
            source = source.model_copy(update={"scale": scale})
        layout = _get_layout(robot, arm)
        readers[get_target_series_name(name)] = CommandReader(
            source, robot.get_joint_names(arm), "commands", layout
        )
        if gripper and (gripper_source := arm.gripper_label_source):
            joints = robot.streams[gripper.state].joint_names
            readers[get_width_series_name(name)] = CommandReader(
                gripper_source, joints, "gripper_commands", layout
            )
    return readers


def create_teleop_readers(robot: Robot) -> dict[tuple[str, str], CommandReader]:
    """Return a reader per teleop device, keyed by arm name and key in `operator`."""
    readers = {}
    for name, arm in robot.arms.items():
        for key, source in arm.operator_sources.items():
            joints = robot.get_joint_names(arm)
            if key == "gripper_commands" and arm.gripper:
                joints = robot.streams[arm.gripper.state].joint_names
            section = f"arms.{name}.operator.{key}"
            valid_types = [
                message_type
                for message_type in COMMAND_TYPES
                if message_type in serialization.TYPESTORE.types
                and message_type != serialization.TRAJECTORY
                and (message_type in POSE_TYPES) != bool(joints)
            ]
            if source.type not in valid_types:
                raise ChronosError(
                    f"{section}.type: '{source.type}' gives no {'position' if joints else 'pose'} "
                    f"to follow. {suggest_choice(source.type, valid_types)}"
                )
            readers[name, key] = CommandReader(source, joints, section, _get_layout(robot, arm))
    return readers
