"""The Conveyor task: pick a cube from a moving belt and place it in a bin."""

import math
from functools import partial

import mujoco
import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.messages import Outcome
from chronos_policy_ros.sim.arm import (
    LAG_S,
    MAX_WIDTH_M,
    STIFFNESS_N_PER_M,
    make_actuators_xml,
    make_arm_body_xml,
)
from chronos_policy_ros.sim.tabletop import DOWN_XYZW, INITIAL_JOINTS
from chronos_policy_ros.sim.task import Area, SceneObject, SceneSpec, TaskSpec
from chronos_policy_ros.sim.world import LIGHT_XML, SETTINGS_XML, TIME_LIMIT_NS, World
from chronos_policy_ros.timing.units import MS, SECOND

SPEED_M_PER_S = (0.0125, 0.375)
BELT_TOP_M = 0.23
_OPEN_M = 0.10
_BELT_POSITION_M = np.array([0.20, 0.24, BELT_TOP_M])
_BELT_HALF_SIZE_M = (0.18, 0.60)
_BIN_POSITION_M = np.array([0.50, 0.50, 0.24])
_BIN_HALF_SIZE_M = (0.09, 0.07)
_TOOL_START = np.array([0.309, 0.24, 0.532, -0.686, -0.712, 0.055, 0.138])
_TOOL_START[3:] /= np.linalg.norm(_TOOL_START[3:])
_VARYING_M_PER_S = (0.1, 0.22)
_SUCCESS_DELAY_NS = 500 * MS

_RAIL = 'type="box" size="0.008 0.6 0.04" rgba="0.45 0.45 0.47 1"'
_WALL = 'type="box" rgba="0.5 0.25 0.6 1"'
_SCENE_XML = f"""
<mujoco>{SETTINGS_XML}
  <worldbody>
    {LIGHT_XML}
    <camera pos="-0.185 1.342 1.116" xyaxes="-0.76 -0.39 0 0.2067 -0.4028 0.7297"/>
    <geom name="table" type="box" size="1 1.2 0.02" pos="0.3 0.2 0.16" rgba="0.3 0.33 0.35 1"/>
    {make_arm_body_xml("0.62 0.10 0.20")}
    <body name="belt">
      <joint name="belt" type="slide" axis="0 1 0" armature="1e6"/>
      <geom type="box" size="0.18 0.6 0.02" pos="0 0 -0.02" rgba="0.06 0.06 0.06 1"/>
    </body>
    <body name="rails" mocap="true">
      <geom {_RAIL} pos="0.189 0 0.01"/><geom {_RAIL} pos="-0.189 0 0.01"/>
    </body>
    <body name="bin" mocap="true">
      <geom {_WALL} size="0.1 0.08 0.03" pos="0 0 -0.03"/>
      <geom {_WALL} size="0.005 0.08 0.03" pos="0.095 0 0.03"/>
      <geom {_WALL} size="0.005 0.08 0.03" pos="-0.095 0 0.03"/>
      <geom {_WALL} size="0.1 0.005 0.03" pos="0 0.075 0.03"/>
      <geom {_WALL} size="0.1 0.005 0.03" pos="0 -0.075 0.03"/>
    </body>
    <body name="cube">
      <freejoint name="cube"/>
      <geom type="box" size="0.025 0.025 0.025" mass="0.1" rgba="0.87 0.68 0.4 1"/>
      <geom type="box" size="0.008 0.008 0.0005" pos="0 0 0.025" mass="0" rgba="0.8 0.1 0.1 1"
            contype="0" conaffinity="0"/>
    </body>
  </worldbody>
  <contact><exclude body1="belt" body2="rails"/><exclude body1="belt" body2="bin"/></contact>
  {make_actuators_xml()}
</mujoco>"""


class Conveyor(World):
    """The scene. With `varying`, the belt speed oscillates with a period of 1 to 2 s."""

    def __init__(
        self, *, varying: bool = False, stiffness: float = STIFFNESS_N_PER_M, lag_s: float = LAG_S
    ) -> None:
        self._varying = varying
        self._stiffness = stiffness
        self.lag_s = lag_s
        super().__init__(_SCENE_XML)

    def reset(self, seed: int) -> None:
        super().reset(seed)
        self._belt = self.data.joint("belt")
        self._cube = self.data.joint("cube")
        rng = np.random.default_rng(seed)
        self._mean_m_per_s = rng.uniform(*(_VARYING_M_PER_S if self._varying else SPEED_M_PER_S))
        shift = rng.uniform(-1, 1, 3) * (0.02, 0.01, 0)
        yaw = rng.uniform(-0.25, 0.25)
        self.belt = _BELT_POSITION_M + shift
        self.bin = _BIN_POSITION_M + shift
        self.model.body("belt").pos = self.belt
        self.data.mocap_pos[:] = self.belt, self.bin
        self._cube.qpos[:3] = shift + (rng.uniform(0.12, 0.28), -0.304, BELT_TOP_M + 0.025)
        self._cube.qpos[3:] = math.cos(yaw / 2), 0, 0, math.sin(yaw / 2)
        amplitude = rng.uniform(0.5, 0.9)
        self._speed_amplitude = amplitude if self._varying else 0.0
        self._period_s = rng.uniform(1, 2)
        self._phase = rng.random()
        self._cube.qvel[1] = self.speed_m_per_s
        damping = self._stiffness * self.lag_s
        self.arm.reset_pose(_TOOL_START, INITIAL_JOINTS, _OPEN_M, self._stiffness, damping)
        mujoco.mj_forward(self.model, self.data)
        self._picked = False
        self._placed_ns: int | None = None

    @property
    def speed_m_per_s(self) -> float:
        cycles = self.time_ns / SECOND / self._period_s + self._phase
        return self._mean_m_per_s * (1 + self._speed_amplitude * math.sin(math.tau * cycles))

    @property
    def cube(self) -> Floats:
        return np.array(self._cube.qpos[:3])

    @property
    def is_cube_grasped(self) -> bool:
        return 0.04 < self.arm.width < 0.062 and math.dist(self.arm.pose[:3], self.cube) < 0.04

    def step(self) -> None:
        # The belt's velocity carries the cube by friction, while its position is held at zero.
        self._belt.qpos[0] = 0
        self._belt.qvel[0] = self.speed_m_per_s
        super().step()

    def make_outcome(self, reason: str, *, success: bool = False) -> Outcome:
        return Outcome(self.seed, success, self._picked, reason, self._mean_m_per_s)

    def _check_termination(self) -> str | None:
        if self._placed_ns is not None:
            return "placed" if self.time_ns - self._placed_ns >= _SUCCESS_DELAY_NS else None
        cube = self.cube
        if cube[2] > BELT_TOP_M + 0.12 and math.dist(cube, self.arm.pose[:3]) < 0.08:
            self._picked = True
        over_bin = (np.abs(cube - self.bin)[:2] <= _BIN_HALF_SIZE_M).all()
        over_belt = (np.abs(cube - self.belt)[:2] <= _BELT_HALF_SIZE_M).all()
        if self._picked and over_bin and cube[2] < 0.28:
            self._placed_ns = self.time_ns
        elif not self._picked and cube[1] > self.belt[1] + _BELT_HALF_SIZE_M[1]:
            return "missed"
        elif cube[2] < BELT_TOP_M - 0.01 and not over_belt and not over_bin:
            return "dropped"
        elif self.time_ns >= TIME_LIMIT_NS:
            return "timeout"
        return None


_GRASP_M = BELT_TOP_M + 0.027
_HOVER_M = BELT_TOP_M + 0.10
_CARRY_M = BELT_TOP_M + 0.16
_CLOSED_M = 0.015
_FINGER_SPEED_M_PER_S = 0.6


class ConveyorExpert:
    """Targets the cube's true position, so its commands show recovery from any disturbance."""

    def __init__(self, world: Conveyor) -> None:
        self._world = world
        self._closing = False
        self._released = False
        self._width = world.arm.width
        self.aim_error_m: Floats = np.zeros(3)
        """Added to the cube's position until the cube is grasped."""

    def compute_action(self, step_s: float) -> tuple[Floats, float]:
        world = self._world
        tool = world.arm.pose[:3]
        if self._released or (self._closing and world.is_cube_grasped):
            position = self._compute_carry_target(tool)
        else:
            position = self._compute_approach_target(tool, world.arm.width)
        goal = _CLOSED_M if self._closing else MAX_WIDTH_M
        travel = _FINGER_SPEED_M_PER_S * step_s
        self._width += min(max(goal - self._width, -travel), travel)
        return np.array([*position, *DOWN_XYZW]), self._width

    def _compute_approach_target(self, tool: Floats, width: float) -> tuple[float, float, float]:
        cube = self._world.cube + self.aim_error_m
        distance_m = math.dist(tool[:2], cube[:2])
        if width < 0.04 or distance_m > 0.04:
            self._closing = False
        elif distance_m < 0.012 and tool[2] < _GRASP_M + 0.015 and width > 0.09:
            self._closing = True
        # The target height falls with the horizontal distance, provided that the gripper is open.
        height = float(np.interp(distance_m, (0.018, 0.06, 0.3), (_GRASP_M, _HOVER_M, _CARRY_M)))
        if self._closing:
            height = _GRASP_M
        elif width < 0.09:
            height = max(height, _HOVER_M)
        return cube[0], cube[1] + self._world.speed_m_per_s * self._world.lag_s, height

    def _compute_carry_target(self, tool: Floats) -> tuple[float, float, float]:
        goal = self._world.bin
        distance_m = math.dist(tool[:2], goal[:2])
        if distance_m < 0.025:
            self._closing = False
            self._released = True
        # Move straight up first, so that the cube clears the rail.
        fraction = float(np.interp(tool[2], (_GRASP_M + 0.02, _HOVER_M + 0.02), (0, 1)))
        x, y = tool[:2] + fraction * (goal - tool)[:2]
        return x, y, _CARRY_M


_WAIT_S = 0.4
_CLOSING_S = 0.15
_CLOSING_MARGIN_M = 0.008


class WaitingExpert(ConveyorExpert):
    """Waits ahead of the cube and closes as it passes, which makes the grasp timing critical."""

    _wait_y_m: float | None = None

    def _compute_approach_target(self, tool: Floats, width: float) -> tuple[float, float, float]:
        cube, speed = self._world.cube, self._world.speed_m_per_s
        if self._wait_y_m is None:
            wait_xy = cube[0], cube[1] + speed * _WAIT_S
            distance_m = math.dist(tool[:2], wait_xy)
            if distance_m > 0.02 or tool[2] > _GRASP_M + 0.02:
                height = np.interp(distance_m, (0.018, 0.06, 0.3), (_GRASP_M, _HOVER_M, _CARRY_M))
                return wait_xy[0], wait_xy[1] + speed * self._world.lag_s, float(height)
            self._wait_y_m = wait_xy[1]
        if self._wait_y_m - cube[1] < speed * _CLOSING_S + _CLOSING_MARGIN_M:
            self._closing = True
        return cube[0], self._wait_y_m, _GRASP_M


_TABLE_M = 0.18
_SCENE_SPEC = SceneSpec(
    # The table without the belt, the bin and the arm's base.
    free_areas=(
        Area((-0.7, -0.02), (-1, 1.4), _TABLE_M),
        Area((-0.7, 1.3), (-1, -0.38), _TABLE_M),
        Area((-0.7, 1.3), (0.86, 1.4), _TABLE_M),
        Area((0.42, 1.3), (-1, 0.03), _TABLE_M),
        Area((0.42, 1.3), (0.17, 0.41), _TABLE_M),
        Area((0.42, 1.3), (0.59, 1.4), _TABLE_M),
        Area((0.69, 1.3), (-1, 1.4), _TABLE_M),
    ),
    objects=(SceneObject(0.05, (0.87, 0.68, 0.4)), SceneObject(0.2, (0.5, 0.25, 0.6))),
)
CONVEYOR = TaskSpec(
    Conveyor,
    ConveyorExpert,
    force_std_n=(35, 35, 20),
    aim_error_std_m=(0.025, 0.05, 0),
    scene_spec=_SCENE_SPEC,
)
VARYING = CONVEYOR._replace(world=partial(Conveyor, varying=True))
FLAWLESS = CONVEYOR._replace(force_std_n=(0, 0, 0), aim_error_std_m=(0, 0, 0))
"""The same scene without disturbances or aim errors, so demonstrations show no recovery."""
WAITING = FLAWLESS._replace(expert=WaitingExpert)
STIFF = WAITING._replace(world=partial(Conveyor, stiffness=20_000, lag_s=0.025))
