"""The interface between the stack and anything that predicts actions.

A policy declares its streams and its action period, gets samples with their capture times, and
returns actions. The stack keeps the history, the clock and the schedule.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from chronos_policy_ros.array_types import Floats, Ints
from chronos_policy_ros.config.base import Section
from chronos_policy_ros.config.robot import Schedule
from chronos_policy_ros.config.streams import AnyStream
from chronos_policy_ros.geometry.actions import ActionSpace, ArmActions
from chronos_policy_ros.runtime.scene_check.reference import SceneReference
from chronos_policy_ros.timing.history import SampleWindow, SamplingRule

Prefix = tuple[Floats, Floats]
"""Actions that a chunk should continue, in the policy's own units, and a weight for each step."""


class TrainedStream(Section):
    """One stream as it was in training. Empty fields are not checked before a start."""

    config: AnyStream
    frame: str = ""
    max_age_s: float
    """The maximum age of the newest sample in training."""
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    resting: tuple[float, ...] = ()


class TrainedArm(Section):
    """One arm as it was in training."""

    actions: ArmActions
    measured_labels: tuple[bool, bool]
    """For the arm and the gripper. Only measured labels need a lead for the actuation lag."""


@dataclass(frozen=True)
class PolicySpec:
    """What a policy declares. A robot file that does not match it is refused."""

    name: str
    """Shown in messages and recorded in run logs. For a bundle it is the path."""
    streams: Mapping[str, TrainedStream]
    sampling: Mapping[str, SamplingRule]
    """For each of `streams`, which samples a request holds."""
    arms: Mapping[str, TrainedArm]
    action_period_ns: int
    horizon: int
    """The number of actions in a chunk."""
    schedule: Schedule
    max_start_delay_ns: int = 0
    """The longest start delay that it can plan across under the `timed` schedule."""
    noise_width: int = 0
    """How many random numbers it needs for each action."""
    scenes: Mapping[str, SceneReference] = field(default_factory=dict)
    """Each camera's reference scene. A camera without one is not checked before a start."""
    failed_validation: bool = False
    """Whether training found it no better than holding still, which refuses a start."""

    @property
    def cameras(self) -> list[str]:
        return [name for name, stream in self.streams.items() if stream.config.is_camera]

    @property
    def action_space(self) -> ActionSpace:
        return ActionSpace([arm.actions for arm in self.arms.values()])

    @property
    def noise_shape(self) -> tuple[int, int]:
        return self.horizon, self.noise_width

    def get_action_times_ns(self, first_action_ns: int) -> Ints:
        return first_action_ns + self.action_period_ns * np.arange(self.horizon, dtype=np.int64)


class PolicyRequest(NamedTuple):
    """All that a chunk depends on. The run log records it, so that it can be replayed."""

    windows: Mapping[str, SampleWindow]
    """Each stream's chosen samples with their capture times, oldest first."""
    first_action_ns: int
    noise: Floats
    """Standard normal numbers of the spec's `noise_shape`."""
    prefix: Prefix | None = None
    """Only a `ContinuingPolicy` gets one, and only under the `rtc` schedule."""


class ChunkPolicy(Protocol):
    """Anything that predicts a chunk of actions for a request."""

    spec: PolicySpec
    backend_name: str
    """The name of the back end, as the panel shows it."""

    def predict(self, request: PolicyRequest) -> Floats:
        """Return one absolute action for each action time, laid out as in `geometry.actions`.

        Raise PolicyFailedError on a failure. It may be called again after that.
        """

    def reset(self) -> None:
        """Discard any state that was kept of earlier samples."""


PolicyOpener = Callable[[], ChunkPolicy]
"""Loads a policy that has passed every check that needs no loading."""


@runtime_checkable
class ContinuingPolicy(ChunkPolicy, Protocol):
    """A policy that can also continue its previous chunk, as Real-Time Chunking needs."""

    def normalized(self, actions: Floats, windows: Mapping[str, SampleWindow]) -> Floats:
        """Convert absolute actions to the units of a prefix, for a request with `windows`."""
