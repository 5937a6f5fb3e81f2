"""The interface that a simulated task's module implements."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.sim.world import World


class Expert(Protocol):
    """A scripted policy with access to the simulator's ground truth."""

    aim_error_m: Floats
    """An offset (3, m) added to the expert's goal position, to produce mistakes."""

    def compute_action(self, step_s: float) -> tuple[Floats, float]:
        """Advance by `step_s`, and return the desired pose (x, y, z, quat_xyzw) and width (m)."""


class Area(NamedTuple):
    """A horizontal rectangle on a surface. `x_m` and `y_m` are (minimum, maximum)."""

    x_m: tuple[float, float]
    y_m: tuple[float, float]
    top_m: float


class SceneObject(NamedTuple):
    """The size and colour of one of the task's objects."""

    length_m: float
    """The length of its longest side."""
    rgb: tuple[float, float, float]


class SceneSpec(NamedTuple):
    """The constraints on a task's distractors."""

    free_areas: tuple[Area, ...]
    """Areas where distractors may be: unoccupied, and outside the task's motion."""
    objects: tuple[SceneObject, ...]
    """The task's objects, which no distractor may resemble."""


class TaskSpec(NamedTuple):
    world: Callable[[], World]
    expert: Callable[[Any], Expert]
    force_std_n: tuple[float, float, float]
    """The standard deviation of the disturbance forces in demonstrations, per axis."""
    aim_error_std_m: tuple[float, float, float]
    """The standard deviation of the aim error that some demonstrations start with, per axis."""
    scene_spec: SceneSpec
    torque_std_nm: float = 0
    """The standard deviation of the disturbance torque about each axis."""
    aim_error_range_s: tuple[float, float] = (0.6, 1.5)
    """The minimum and maximum duration of the aim error."""
    allows_pauses: bool = True
    """Whether the task can still succeed if the operator pauses at any time."""
