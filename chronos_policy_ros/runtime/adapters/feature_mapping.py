"""Convert samples to a policy's inputs, and its outputs to robot actions, by the policy file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from chronos_policy_ros.array_types import Array, Floats
from chronos_policy_ros.config.base import suggest_choice
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.runtime.adapters.action_validation import PlausibilityChecker
from chronos_policy_ros.runtime.adapters.feature_names import (
    ColumnMapping,
    get_action_names,
    get_stream_columns,
    with_rotations,
)
from chronos_policy_ros.runtime.adapters.policy_config import (
    CameraMapping,
    PolicyFile,
    add_error_context,
)
from chronos_policy_ros.runtime.adapters.supervisor import validate_actions
from chronos_policy_ros.runtime.policy import PolicySpec, TrainedArm, TrainedStream
from chronos_policy_ros.sensors.camera.stream import ImageStream
from chronos_policy_ros.timing.history import SampleWindow, SamplingRule
from chronos_policy_ros.timing.units import to_ns

MAX_HORIZON = 1000


def build_fixed_rate_spec(
    name: str, robot: Robot, history_lengths: Mapping[str, int], period_s: float, horizon: int
) -> PolicySpec:
    """Return a spec whose samples are `period_s` apart and end at the newest image.

    The chunk of `horizon` actions starts at that image. `history_lengths` is keyed by stream.
    """
    streams = {}
    for stream in history_lengths:
        check_observed(robot, stream)
        config = robot.streams[stream]
        streams[stream] = TrainedStream(config=config, max_age_s=config.max_age_s)
    period_ns = to_ns(period_s)
    return PolicySpec(
        name=name,
        streams=streams,
        sampling={
            stream: SamplingRule(
                count, period_ns, ends_at_frame=not streams[stream].config.is_camera
            )
            for stream, count in history_lengths.items()
        },
        arms={
            name: TrainedArm(actions=robot.get_arm_actions(arm), measured_labels=(False, False))
            for name, arm in robot.arms.items()
        },
        action_period_ns=period_ns,
        horizon=horizon,
        schedule="capture",
    )


def check_observed(robot: Robot, stream: str) -> None:
    if stream not in robot.streams:
        hint = suggest_choice(stream, list(robot.observed_streams))
        raise ChronosError(f"the robot file has no stream '{stream:.80}'. {hint}")
    if stream not in robot.observed_streams:
        raise ChronosError(f"the policy needs stream '{stream}'. Remove its `observe: false`.")


Ranges = Mapping[str, Sequence[Sequence[float]]]
"""The minimum and maximum of each column in training, by the policy's key."""
ACTION = "action"
_NO_BOUND = 1e9


class RobotMapping:
    """Construction raises ChronosError if the policy file does not match the robot file."""

    def __init__(self, file: PolicyFile, robot: Robot, step_count: int = 1) -> None:
        """`step_count` is the number of samples of each stream that the policy observes."""
        if file.rate_hz is None or file.actions is None or not (file.inputs or file.cameras):
            raise ChronosError("the policy file needs `rate_hz`, `inputs` and `actions`. Add them.")
        self.file, self._robot, self._step_count = file, robot, step_count
        self._period_s = 1 / file.rate_hz
        for key, camera in file.cameras.items():
            with add_error_context(f"cameras.{key}"):
                _check_camera(robot, camera)
        names = get_stream_columns(robot)
        input_names = {name for columns in file.inputs.values() for name in columns}
        self._stream_columns = {
            stream: columns
            for stream, columns in names.items()
            if input_names.intersection(with_rotations(columns))
        }
        all_columns = [name for columns in names.values() for name in columns]
        used_columns = [name for columns in self._stream_columns.values() for name in columns]
        self._inputs = {}
        for key, columns in file.inputs.items():
            with add_error_context(f"inputs.{key}"):
                # Validate against all columns first, so that the error can suggest any of them.
                ColumnMapping(all_columns, columns, {})
                self._inputs[key] = ColumnMapping(used_columns, columns, file.units)
        with add_error_context("actions"):
            units = file.units | file.action_units
            self._actions = ColumnMapping(get_action_names(robot), file.actions, units)
            self._actions.check_complete()
        _check_names_listed("units", list(file.units), [*input_names, *file.actions])
        _check_names_listed("action_units", list(file.action_units), list(file.actions))
        # The first action is checked against the arm's state, even if that is no input.
        states = [arm.state for arm in robot.arms.values() if arm.state in robot.observed_streams]
        cameras = [camera.stream for camera in file.cameras.values()]
        self._streams = list(dict.fromkeys([*cameras, *self._stream_columns, *states]))
        for stream in self._streams:
            check_observed(robot, stream)
        self._plausibility = PlausibilityChecker(robot)

    def build_spec(self, name: str, response: Array, ranges: Ranges) -> PolicySpec:
        """Build the spec from the policy's [horizon, columns] `response` to `make_blank_inputs`."""
        width = len(self._actions.policy_names)
        if response.shape[1:] != (width,) or not 2 <= len(response) <= MAX_HORIZON:
            raise ChronosError(
                f"the actions have shape {response.shape}, expected 2 to {MAX_HORIZON} rows of "
                f"{width} columns. Correct `actions`, or make the policy return whole chunks."
            )
        if ACTION in ranges:
            training_range = self._actions.to_robot_range(ranges[ACTION])
            self._plausibility.check_magnitudes(training_range, "in training, action column")
        counts = dict.fromkeys(self._streams, self._step_count)
        spec = build_fixed_rate_spec(name, self._robot, counts, self._period_s, len(response))
        arms = {}
        for arm_name, arm in self._robot.arms.items():
            measured_labels = arm.model_copy(update={"labels": self.file.labels}).measured_labels
            actions = spec.arms[arm_name].actions
            arms[arm_name] = TrainedArm(actions=actions, measured_labels=measured_labels)
        return replace(spec, arms=arms, streams=self._with_ranges(spec.streams, ranges))

    def make_inputs(self, windows: Mapping[str, SampleWindow]) -> dict[str, Array]:
        """Return [steps, ...] arrays by the policy's keys."""
        return self._to_policy_inputs({name: window.values for name, window in windows.items()})

    def make_blank_inputs(self) -> dict[str, Array]:
        """Return black images and zeros, for the warm-up request that reveals the output shape."""
        values = {}
        for name in self._streams:
            stream = self._robot.streams[name]
            dtype = np.uint8 if stream.is_camera else np.float64
            values[name] = np.zeros((self._step_count, *stream.value_shape), dtype)
            if stream.measures == "pose":
                values[name][:, -1] = 1
        return self._to_policy_inputs(values)

    def to_robot_actions(
        self, response: Array, horizon: int, windows: Mapping[str, SampleWindow]
    ) -> Floats:
        """Convert `response` to robot actions. Raise PolicyFailedError if it is invalid."""
        rows = validate_actions(response, (horizon, len(self._actions.policy_names)))
        actions = self._plausibility.validate_actions(self._actions.to_robot(rows), windows)
        if self.file.labels == "measured":
            # A measured label is the arm's state one step later.
            for layout, values in self._robot.action_space.split(actions):
                values[1:, : layout.motion_width] = values[:-1, : layout.motion_width].copy()
        return actions

    def _to_policy_inputs(self, values: Mapping[str, Array]) -> dict[str, Array]:
        inputs = {key: values[camera.stream] for key, camera in self.file.cameras.items()}
        for key, columns in self._inputs.items():
            rows = np.hstack([values[stream] for stream in self._stream_columns])
            inputs[key] = columns.to_policy(rows).astype(np.float32)
        return inputs

    def _with_ranges(
        self, streams: Mapping[str, TrainedStream], ranges: Ranges
    ) -> dict[str, TrainedStream]:
        """Add the training ranges, so that a run starts only from a state within them."""
        streams = dict(streams)
        limits = [
            self._inputs[key].to_robot_range(ranges[key]) for key in self._inputs.keys() & ranges
        ]
        if not limits:
            return streams
        low, high = np.fmin.reduce(limits)[0], np.fmax.reduce(limits)[1]
        bounds = np.array([np.nan_to_num(low, nan=-_NO_BOUND), np.nan_to_num(high, nan=_NO_BOUND)])
        for name, columns in self._stream_columns.items():
            stream_bounds, bounds = np.split(bounds, [len(columns)], axis=1)
            # A force is checked by its resting value, which the ranges do not give.
            if streams[name].config.modality != "force":
                stream_bounds = streams[name].config.get_bounded_values(stream_bounds)
                low, high = map(tuple, stream_bounds.tolist())
                streams[name] = streams[name].model_copy(update={"low": low, "high": high})
        return streams


def _check_camera(robot: Robot, camera: CameraMapping) -> None:
    check_observed(robot, camera.stream)
    stream = robot.streams[camera.stream]
    if not isinstance(stream, ImageStream):
        raise ChronosError(f"'{camera.stream}' has type {stream.type}. Name a camera.")
    if (camera.size or stream.size, camera.crop) != (stream.size, stream.crop):
        crop = f"`crop: {list(camera.crop)}`" if camera.crop else "no `crop`"
        raise ChronosError(
            f"the policy was trained on images with `size: {list(camera.size or stream.size)}` and "
            f"{crop}. Set these for streams.{camera.stream} in the robot file."
        )


def _check_names_listed(location: str, names: list[str], listed_names: list[str]) -> None:
    for name in names:
        if name not in listed_names:
            hint = suggest_choice(name, list(dict.fromkeys(listed_names)))
            raise ChronosError(f"{location}: the policy has no column '{name:.80}'. {hint}")
