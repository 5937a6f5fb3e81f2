"""The public Python API for running a bundle without ROS. It applies no limits to the actions."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from chronos_policy_ros.array_types import Floats, Ints
from chronos_policy_ros.config.base import suggest_choice
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.runtime.bundle.bundle import Bundle
from chronos_policy_ros.runtime.bundle_policy import BundlePolicy
from chronos_policy_ros.runtime.factory import load_backend
from chronos_policy_ros.runtime.policy_runner import PolicyRunner

__all__ = ["ChronosError", "Chunk", "Policy"]


class Chunk(NamedTuple):
    times_ns: Ints
    actions: Floats


class Policy:
    """A bundle together with the history of its streams."""

    def __init__(self, folder: Path | str, *, backend: str = "auto", seed: int = 0) -> None:
        bundle = Bundle.open(Path(folder))
        self._spec = bundle.spec
        self._runner = PolicyRunner(BundlePolicy(bundle, load_backend(bundle, backend)), seed)

    def observe(self, stream: str, capture_ns: int, value: ArrayLike) -> None:
        """Add a sample to the history. Samples may arrive late and in any order."""
        streams = self._spec.streams
        if stream not in streams:
            raise ChronosError(f"No stream '{stream}'. {suggest_choice(stream, list(streams))}")
        try:
            sample = streams[stream].config.validate_value(np.asarray(value))
        except ChronosError as error:
            raise ChronosError(f"{stream}: {error}") from error
        self._runner.histories[stream].add(int(capture_ns), sample)

    def predict(self, first_action_ns: int) -> Chunk:
        """Return the chunk of actions that starts at `first_action_ns`.

        A bundle with the `capture` schedule starts it at the newest frame's capture time instead.
        """
        runner = self._runner
        if missing := runner.histories.missing:
            raise ChronosError(f"No sample yet of {', '.join(missing)}. Call `observe`.")
        windows = runner.select_windows()
        start_ns = int(first_action_ns)
        if self._spec.schedule == "capture":
            start_ns = runner.get_newest_frame_ns(windows)
        actions = runner.predict_actions(runner.make_request(windows, start_ns))
        return Chunk(self._spec.get_action_times_ns(start_ns), actions)

    def reset(self) -> None:
        """Clear the history."""
        self._runner.clear_history()
