"""One episode of a Gymnasium environment, whose observations become driver messages."""

import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import cv2
import numpy as np

from chronos_policy_ros import serialization
from chronos_policy_ros.array_types import Array, Floats
from chronos_policy_ros.config.base import suggest_choice
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.messages import Outcome
from chronos_policy_ros.sensors.array import ArrayStream
from chronos_policy_ros.timing.units import SECOND, to_ns

_MAX_DURATION_S = 600
_RATE_RANGE_HZ = (5, 1000)
_SUCCESS_KEYS = ("success", "is_success")
_STREAM_TYPES = ("image", "compressed_image", "pose", "joints", "wrench", "array")


def load_function(reference: str) -> Callable[..., Any]:
    """Return the callable that `MODULE:NAME` or `FILE.py:NAME` names."""
    module, _, name = reference.rpartition(":")
    if not module or not name.isidentifier():
        raise ChronosError(f"'{reference}' is not MODULE:NAME or FILE.py:NAME. Correct it.")
    path = Path(module)
    directory, module = (path.parent, path.stem) if path.suffix == ".py" else (Path(), module)
    if (entry := str(directory.resolve())) not in sys.path:
        sys.path.insert(0, entry)
    try:
        function: Callable[..., Any] = resolve_name(f"{module}:{name}")
    except (ImportError, AttributeError, ValueError) as error:
        raise ChronosError(
            f"Cannot load {reference}: {error}. Check the name, and install what it imports."
        ) from error
    if not callable(function):
        raise ChronosError(f"{reference} is not callable. Name a function or a class.")
    return function


@cache
def _get_environment(reference: str) -> Any:
    """Return this process's instance of the environment."""
    return load_function(reference)()


class EnvironmentEpisode:
    """The environment's prints go to standard error, since standard output is for `--json`."""

    def __init__(self, reference: str, robot: Robot, seed: int) -> None:
        for name, stream in robot.streams.items():
            if stream.type not in _STREAM_TYPES:
                raise ChronosError(
                    f"streams.{name}: an environment cannot provide type {stream.type}. Choose "
                    f"from {', '.join(_STREAM_TYPES)}."
                )
        self._reference, self._robot, self._seed = reference, robot, seed
        self._frames = {arm.state: arm.controller.frame for arm in robot.arms.values()}
        self._step_count = 0
        self.outcome: Outcome | None = None
        with redirect_stdout(sys.stderr):
            self.environment = _get_environment(reference)
            self.observation, _ = self.environment.reset(seed=seed)
        rate_hz = self.environment.metadata.get("render_fps")
        low_hz, high_hz = _RATE_RANGE_HZ
        if rate_hz is None or not low_hz <= rate_hz <= high_hz:
            raise ChronosError(
                f"{reference}: `metadata['render_fps']` is {rate_hz}. Set it to the number of "
                f"steps in a simulated second, from {low_hz} to {high_hz}."
            )
        self.step_ns: int = round(SECOND / rate_hz)

    def step(self, action: Floats) -> None:
        """Take one step, and set `outcome` at the first success or at the episode's end."""
        with redirect_stdout(sys.stderr):
            self.observation, _, terminated, truncated, info = self.environment.step(action)
        self._step_count += 1
        results = [info[key] for key in _SUCCESS_KEYS if key in info]
        if any(results):
            self.outcome = self.make_outcome("success", success=True)
        elif terminated or truncated or self._step_count * self.step_ns >= _MAX_DURATION_S * SECOND:
            if not results:
                raise ChronosError(
                    f"{self._reference}: an episode has ended with no `success` or `is_success` "
                    "in its `info`. Return one of them from `step`."
                )
            self.outcome = self.make_outcome("terminated" if terminated else "timeout")

    def make_outcome(self, reason: str, *, success: bool = False) -> Outcome:
        duration_s = self._step_count * self.step_ns / SECOND
        return Outcome(self._seed, success, False, reason, duration_s=duration_s)

    def read_value(self, name: str) -> Array:
        """Return stream `name`'s observation: an RGB image [H, W, 3], or a row of numbers."""
        observation, stream = self.observation, self._robot.streams[name]
        if not isinstance(observation, Mapping):
            raise ChronosError(
                f"{self._reference}: an observation is a {type(observation).__name__}. Return a "
                f"dict with the keys {', '.join(self._robot.streams)}."
            )
        if name not in observation:
            raise ChronosError(
                f"{self._reference}: an observation has no '{name}', which is a stream of the "
                f"robot file. {suggest_choice(name, list(map(str, observation)))}"
            )
        entry = observation[name]
        value = np.asarray(entry() if callable(entry) else entry)
        try:
            if not stream.is_camera:
                return stream.validate_value(value)
            if value.dtype != np.uint8 or value.shape[2:] != (3,):
                raise ChronosError(f"give uint8 RGB [H, W, 3], not {value.dtype} {value.shape}.")
        except ChronosError as error:
            raise ChronosError(f"{self._reference}: '{name}': {error}") from error
        return np.ascontiguousarray(value)

    def make_message(self, name: str, time_ns: int) -> Any:
        """Return the message in which a driver would publish stream `name`'s observation."""
        stream, value = self._robot.streams[name], self.read_value(name)
        frame = stream.frame or self._frames.get(name) or name
        time_ns += to_ns(stream.stamp_bias_s)
        match stream.type:
            case "image":
                return serialization.make_image_message(time_ns, frame, value)
            case "compressed_image":
                _, jpeg = cv2.imencode(".jpg", cv2.cvtColor(value, cv2.COLOR_RGB2BGR))
                return serialization.make_jpeg_message(time_ns, frame, jpeg.ravel())
            case "pose":
                return serialization.make_pose_message(time_ns, frame, value)
            case "joints":
                return serialization.make_joint_state_message(time_ns, stream.joint_names, value)
            case "wrench":
                return serialization.make_wrench_message(time_ns, frame, value)
        layout = serialization.make_float_array_message(value).layout
        assert isinstance(stream, ArrayStream)
        message_class = serialization.TYPESTORE.types[stream.message_type]
        return message_class(layout, value.astype(stream.element))
