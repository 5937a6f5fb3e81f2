"""The base class of the simulated scenes: the arm, a clock and an outcome."""

from abc import ABC, abstractmethod

import mujoco

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.messages import Outcome
from chronos_policy_ros.sim.arm import SimArm
from chronos_policy_ros.timing.units import MS, SECOND

STEP_NS = 2 * MS
TIME_LIMIT_NS = 30 * SECOND
SETTINGS_XML = f"""
  <compiler angle="radian"/>
  <option timestep="{STEP_NS / SECOND}" integrator="implicitfast" cone="elliptic" impratio="10"/>
  <visual>
    <quality numslices="8" numstacks="4" numquads="1" offsamples="0" shadowsize="0"/>
    <headlight ambient="0.45 0.45 0.45" diffuse="0.3 0.3 0.3" specular="0 0 0"/>
  </visual>"""
LIGHT_XML = '<light directional="true" dir="0.2 -0.3 -1" diffuse="0.4 0.4 0.4" specular="0 0 0"/>'


class World(ABC):
    """A MuJoCo scene. A task's subclass positions its objects and decides the outcome."""

    _success_reason = "placed"
    _outcome_check_period_ns = 10 * MS
    has_finger_sensors = False
    starting_grip_m: float | None = None
    """The gripper command after a reset, if episodes begin with an object grasped."""

    def __init__(self, scene: str) -> None:
        self.model = mujoco.MjModel.from_xml_string(scene)
        self.data = mujoco.MjData(self.model)
        self.arm = SimArm(self.model, self.data)
        self.reset(0)

    def reset(self, seed: int) -> None:
        mujoco.mj_resetData(self.model, self.data)
        self.seed = seed
        self.time_ns = 0
        self.outcome: Outcome | None = None

    def step(self) -> None:
        self.arm.apply_control()
        mujoco.mj_step(self.model, self.data)
        self.time_ns += STEP_NS
        is_check_due = self.outcome is None and self.time_ns % self._outcome_check_period_ns == 0
        if is_check_due and (reason := self._check_termination()):
            self.outcome = self.make_outcome(reason, success=reason == self._success_reason)

    @abstractmethod
    def _check_termination(self) -> str | None:
        """Update the task's progress. Return why the episode has ended, or None if it continues."""

    @property
    def wrench(self) -> Floats:
        """The wrist force sensor's reading."""
        return self.arm.wrench

    def get_finger_wrench(self, finger: str) -> Floats:
        """Return the reading of the force sensor in `finger`, if the task has finger sensors."""
        return self.arm.get_finger_wrench(finger)

    def make_outcome(self, reason: str, *, success: bool = False) -> Outcome:
        return Outcome(self.seed, success, False, reason)
