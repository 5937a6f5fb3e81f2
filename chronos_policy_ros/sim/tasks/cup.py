"""The Dynamic Cup task: place a cup on a saucer that is on a rotating turntable."""

import math

import mujoco
import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.messages import Outcome
from chronos_policy_ros.sim import tabletop
from chronos_policy_ros.sim.arm import FINGERS, LAG_S, MAX_WIDTH_M
from chronos_policy_ros.sim.scripted_operator import MotionVariation, clip_norm
from chronos_policy_ros.sim.tabletop import VISUAL_ONLY
from chronos_policy_ros.sim.task import SceneObject, SceneSpec, TaskSpec
from chronos_policy_ros.sim.world import World
from chronos_policy_ros.timing.units import MS, SECOND

SPEED_RAD_PER_S = (0.6, 2.0)
ORBIT_M = (0.08, 0.12)
"""The range of the distance from the turntable's axis to the saucer's centre."""
CUP_RADIUS_M = 0.03
SAUCER_RADIUS_M = 0.05
SAUCER_TOP_M = 0.04
GRIP_M = 0.04
_UPRIGHT_RAD = math.radians(10)
_TIPPED_RAD = math.radians(45)
_RELEASE_DURATION_NS = 500 * MS

_OBJECTS_XML = f"""
  <body name="turntable">
    <joint name="turntable" axis="0 0 1" armature="1e6"/>
    <geom type="cylinder" size="0.18 0.015" pos="0 0 0.015" rgba="0.07 0.07 0.08 1"/>
    <geom type="cylinder" size="0.015 0.001" pos="0 0 0.03" rgba="0.95 0.8 0.1 1" {VISUAL_ONLY}/>
    <body name="saucer">
      <geom type="cylinder" size="{SAUCER_RADIUS_M} 0.005" pos="0 0 -0.005" rgba="0.95 0.95 0.9 1"
            friction="0.6" priority="1" solref="0.008 1"/>
      <geom type="cylinder" size="{CUP_RADIUS_M} 0.0003" rgba="0.3 0.55 0.95 1" {VISUAL_ONLY}/>
    </body>
  </body>
  <body name="cup">
    <freejoint name="held"/>
    <geom name="cup" type="cylinder" size="{CUP_RADIUS_M} 0.03" pos="0 0 0.03" mass="0.12"
          rgba="0.85 0.15 0.12 1" friction="0.6"/>
    <geom type="cylinder" size="0.026 0.0003" pos="0 0 0.06" rgba="0.3 0.15 0.08 1" {VISUAL_ONLY}/>
  </body>"""
_CAMERA_XML = tabletop.make_wrist_camera_xml(0.15, 0.03, 0.5, 88)
# The tool tip is at the base of the held cup.
_SCENE_XML = tabletop.make_scene_xml(_OBJECTS_XML, _CAMERA_XML, tool_m=0.19)


class Cup(World):
    """The scene. An episode begins with the cup in the gripper."""

    starting_grip_m = GRIP_M

    def __init__(self) -> None:
        super().__init__(_SCENE_XML)

    def reset(self, seed: int) -> None:
        super().reset(seed)
        rng = np.random.default_rng(seed)
        self._orbit_m = rng.uniform(*ORBIT_M)
        self.speed_rad_per_s = rng.uniform(*SPEED_RAD_PER_S) * rng.choice((-1, 1))
        self._phase_rad = rng.uniform(0, math.tau)
        self.model.body("saucer").pos = self._orbit_m, 0, SAUCER_TOP_M
        self._turntable = self.data.joint("turntable")
        self._cup = self.data.body("cup")
        tip_m = rng.uniform((-0.06, -0.06, 0.17), (0.06, 0.06, 0.23))
        tabletop.reset_with_grasp(self, tip_m, rng.uniform(-0.05, 0.05, 3), 2 * CUP_RADIUS_M)
        self._turntable.qpos[0] = self._phase_rad
        self._turntable.qvel[0] = self.speed_rad_per_s
        mujoco.mj_forward(self.model, self.data)
        self._last_contact_ns = 0

    @property
    def cup(self) -> Floats:
        """The position of the centre of the cup's base."""
        return np.array(self._cup.xpos)

    def get_saucer_position(self, ahead_s: float = 0) -> Floats:
        """Return the position of the centre of the saucer's top, `ahead_s` from now."""
        angle_rad = self._phase_rad + self.speed_rad_per_s * (self.time_ns / SECOND + ahead_s)
        orbit_m = self._orbit_m
        return np.array(
            [orbit_m * math.cos(angle_rad), orbit_m * math.sin(angle_rad), SAUCER_TOP_M]
        )

    def step(self) -> None:
        self._turntable.qvel[0] = self.speed_rad_per_s
        super().step()

    def make_outcome(self, reason: str, *, success: bool = False) -> Outcome:
        speed_m_per_s = abs(self.speed_rad_per_s) * self._orbit_m
        return Outcome(self.seed, success, False, reason, speed_m_per_s)

    def _check_termination(self) -> str | None:
        tilt_rad = math.acos(min(self._cup.xmat[8], 1))
        if tilt_rad > _TIPPED_RAD:
            return "tipped"
        if self._is_cup_in_finger_contact():
            self._last_contact_ns = self.time_ns
        if self.time_ns - self._last_contact_ns >= _RELEASE_DURATION_NS:
            offset_m = self.cup - self.get_saucer_position()
            on_saucer = math.hypot(*offset_m[:2]) <= SAUCER_RADIUS_M - CUP_RADIUS_M
            return "placed" if on_saucer and tilt_rad < _UPRIGHT_RAD else "beside"
        return "timeout" if self.time_ns >= tabletop.TIME_LIMIT_NS else None

    def _is_cup_in_finger_contact(self) -> bool:
        cup = self.model.geom("cup").id
        finger_pairs = [{cup, self.model.geom(finger).id} for finger in FINGERS]
        return any(set(pair) in finger_pairs for pair in self.data.contact.geom.tolist())


_APPROACH_M_PER_S = 0.3
_FINGER_SPEED_M_PER_S = 0.6
_RETREAT_M = 0.1


class CupExpert:
    """Tracks the saucer, lowers the cup while moving with it, opens the gripper and retracts."""

    def __init__(self, world: Cup) -> None:
        self._world = world
        self._variation = MotionVariation(world.seed)
        self._width = GRIP_M
        self._quat_xyzw = world.arm.pose[3:]
        self.aim_error_m: Floats = np.zeros(3)
        """Added to the saucer's position."""

    def compute_action(self, step_s: float) -> tuple[Floats, float]:
        world, variation = self._world, self._variation
        variation.advance(step_s)
        tip_m, saucer_m = world.arm.pose[:3], world.get_saucer_position()
        height_m = tip_m[2] - SAUCER_TOP_M
        is_down = height_m < 0.003 and math.dist(tip_m[:2], saucer_m[:2]) < 0.008
        if is_down or self._width > GRIP_M:
            self._width = min(self._width + _FINGER_SPEED_M_PER_S * step_s, MAX_WIDTH_M)

        # The drift decreases with the cup's height.
        drift_m = variation.drift * np.interp(height_m, (0, 0.1), (0.0015, 0.005))
        offset_m = (saucer_m + self.aim_error_m + drift_m - tip_m)[:2]
        approach_m = clip_norm(offset_m, variation.speed_scale * _APPROACH_M_PER_S * LAG_S)
        x, y = (tip_m + world.get_saucer_position(LAG_S) - saucer_m)[:2] + approach_m
        z = SAUCER_TOP_M + self._compute_target_height_m(height_m, math.hypot(*offset_m))
        return np.array([x, y, z, *self._quat_xyzw]), self._width

    def _compute_target_height_m(self, height_m: float, offset_m: float) -> float:
        if self._world.arm.width > 2 * CUP_RADIUS_M + 0.015:
            return min(height_m + 0.2 * LAG_S, _RETREAT_M)
        if self._width > GRIP_M:
            return 0
        if self._variation.is_paused:
            return height_m
        # The minimum height falls with the offset, and the descent slows near the saucer.
        min_height_m = float(np.interp(offset_m, (0.008, 0.02, 0.1), (-0.002, 0.02, 0.09)))
        speed_m_per_s = self._variation.speed_scale * float(
            np.interp(height_m, (0, 0.08), (0.04, 0.16))
        )
        return max(min_height_m, height_m - speed_m_per_s * LAG_S)


CUP = TaskSpec(
    Cup,
    CupExpert,
    force_std_n=(22, 22, 8),
    aim_error_std_m=(0.025, 0.025, 0),
    aim_error_range_s=(0.4, 1.0),
    allows_pauses=False,
    scene_spec=SceneSpec(
        free_areas=tabletop.make_free_areas(0.19),
        objects=(
            SceneObject(0.06, (0.85, 0.15, 0.12)),
            SceneObject(0.1, (0.95, 0.95, 0.9)),
            SceneObject(0.06, (0.3, 0.55, 0.95)),
            SceneObject(0.03, (0.95, 0.8, 0.1)),
        ),
    ),
)
