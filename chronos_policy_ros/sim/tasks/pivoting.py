"""The Pivoting task: press on a flat book's free end and swing it upright against a bookend."""

import math

import mujoco
import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.sim.arm import make_actuators_xml, make_arm_body_xml
from chronos_policy_ros.sim.task import Area, SceneObject, SceneSpec, TaskSpec
from chronos_policy_ros.sim.world import LIGHT_XML, SETTINGS_XML, STEP_NS, TIME_LIMIT_NS, World
from chronos_policy_ros.timing.units import MS, SECOND


def _make_quat_wxyz(axes: str, *angles_rad: float) -> Floats:
    """Return the quaternion of intrinsic Euler angles. Importing SciPy would slow the start."""
    quat = np.zeros(4)
    mujoco.mju_euler2Quat(quat, np.array(angles_rad, float), axes)
    return quat


def _make_rotation_matrix(yaw_rad: float, pitch_rad: float = 0) -> Floats:
    matrix = np.zeros(9)
    mujoco.mju_quat2Mat(matrix, _make_quat_wxyz("zyx", yaw_rad, pitch_rad, 0))
    return matrix.reshape(3, 3)


CORNER = np.array([0.543, 0.041, 0.2])
"""The point where the bookend's floor meets its wall. The book extends toward -x."""
YAW_RAD = math.radians(1)
THICKNESS_M = 0.025
TIP_RADIUS_M = 0.008
STIFFNESS_N_PER_M = 4000.0
_DAMPING = 2 * 1.05 * math.sqrt(STIFFNESS_N_PER_M * 1.2)
_HEADING_RAD = math.atan2(CORNER[1], CORNER[0] + 0.3)
TOOL_XYZW: Floats = np.roll(_make_quat_wxyz("zyz", _HEADING_RAD, math.radians(120), math.pi), -1)
_INITIAL_JOINTS = (3.2, -1.2, 2.1, -3.5, -1.57, 0)
_UPRIGHT_RAD = math.radians(75)
_SUCCESS_DELAY_NS = 100 * MS
_FILTER_ALPHA = 1 - math.exp(-2 * math.pi * 30 * STEP_NS / SECOND)
_BOOK_COLORS = np.array(
    [
        (0.75, 0.15, 0.15),
        (0.85, 0.45, 0.10),
        (0.85, 0.75, 0.15),
        (0.20, 0.50, 0.25),
        (0.15, 0.55, 0.60),
        (0.20, 0.30, 0.70),
        (0.50, 0.25, 0.60),
        (0.80, 0.45, 0.55),
    ]
)
_CAMERA_TARGET_M = CORNER + (-0.10, 0, 0.08)
_FORWARD, _LEFT, _UP = _make_rotation_matrix(math.radians(-30), math.radians(25)).T
_CAMERA_POSITION_M = _CAMERA_TARGET_M - 0.75 * _FORWARD


def _format_vectors(*vectors: Floats) -> str:
    return " ".join(str(number) for vector in vectors for number in vector.tolist())


_METAL = 'type="box" rgba="0.55 0.55 0.58 1" friction="0.15"'
_BOOK_FRICTION = {"floor": 0.8, "wall": 0.8, "floor_corner": 0.1, "wall_corner": 0.1}
_BOOKEND_PAIRS = "".join(
    f'<pair geom1="book" geom2="{name}" friction="{value} {value} 0.005 0.0001 0.0001"/>'
    for name, value in _BOOK_FRICTION.items()
)
_FINGER_PAIRS = "".join(
    f'<pair geom1="book" geom2="finger_{side}" friction="1.2 1.2 0.005 0.0001 0.0001" '
    'solref="0.02 2"/>'
    for side in ("left", "right")
)
_FINGER = f'type="capsule" size="{TIP_RADIUS_M}" fromto="0 0 0 0 0 0.088" friction="0.15"'
_SCENE_XML = f"""
<mujoco>{SETTINGS_XML}
  <worldbody>
    {LIGHT_XML}
    <camera pos="{_format_vectors(_CAMERA_POSITION_M)}" xyaxes="{_format_vectors(-_LEFT, _UP)}"/>
    <geom type="box" size="1 1.2 0.02" pos="0.3 0.2 0.168" rgba="0.3 0.33 0.35 1" friction="0.15"/>
    {make_arm_body_xml("-0.3 -0.15 0.20", _FINGER)}
    <body pos="{_format_vectors(CORNER)}" euler="0 0 {YAW_RAD}">
      <geom name="floor" {_METAL} size="0.08 0.075 0.006" pos="-0.12 0 -0.006"/>
      <geom name="floor_corner" {_METAL} size="0.026 0.075 0.006" pos="-0.014 0 -0.006"/>
      <geom name="wall_corner" {_METAL} size="0.006 0.075 0.02" pos="0.006 0 0.02"/>
      <geom name="wall" {_METAL} size="0.006 0.075 0.06" pos="0.006 0 0.10"/>
    </body>
    <body name="book">
      <freejoint name="book"/>
      <geom name="book" type="box" size="0.09 0.06 {THICKNESS_M / 2}" mass="1.375" friction="0.12"/>
    </body>
  </worldbody>
  <contact>{_BOOKEND_PAIRS}{_FINGER_PAIRS}</contact>
  {make_actuators_xml()}
</mujoco>"""
AXES: Floats = _make_rotation_matrix(YAW_RAD)
"""The bookend's axes, as columns."""


class Pivoting(World):
    """The scene. Its force sensor has two low-pass filters of 30 Hz in series."""

    _success_reason = "upright"
    _outcome_check_period_ns = STEP_NS

    def __init__(self) -> None:
        super().__init__(_SCENE_XML)

    def reset(self, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self.length_m, width_m, mass = rng.uniform(0.8, 1.2, 3) * (0.15, 0.10, 1.375)
        size = np.array([self.length_m, width_m, THICKNESS_M])
        book = self.model.body("book")
        shape = self.model.geom("book")
        # The bounding volumes were compiled for the largest book, so they contain every other.
        shape.size = size / 2
        book.mass = mass
        book.inertia = mass * (size @ size - size**2) / 12
        shape.rgba[:3] = rng.choice(_BOOK_COLORS) * rng.uniform(0.88, 1.12)
        super().reset(seed)
        centre = CORNER + AXES @ (-0.004 - self.length_m / 2, 0, THICKNESS_M / 2)
        self.data.joint("book").qpos = *centre, math.cos(YAW_RAD / 2), 0, 0, math.sin(YAW_RAD / 2)
        normal = rng.normal(0, 0.22, 3).clip(-0.5, 0.5)
        uniform = rng.uniform(-0.5, 0.5, 3)
        offset = (normal if rng.random() < 0.7 else uniform) * (0.04, 0.06, 0.05)
        start = CORNER + AXES @ (offset + (-0.054 - self.length_m, 0, 0.04))
        pose = np.concatenate([start, TOOL_XYZW])
        self.arm.reset_pose(pose, _INITIAL_JOINTS, 0, STIFFNESS_N_PER_M, _DAMPING)
        mujoco.mj_forward(self.model, self.data)
        self._book_rotation = self.data.body("book").xmat
        self._filtered = np.zeros((2, 6))
        self._upright_ns: int | None = None

    @property
    def angle_rad(self) -> float:
        """The angle of the book's long axis above the floor."""
        return math.asin(min(abs(self._book_rotation[6]), 1))

    @property
    def wrench(self) -> Floats:
        return np.array(self._filtered[1])

    def step(self) -> None:
        super().step()
        first, second = self._filtered
        first += _FILTER_ALPHA * (self.arm.wrench - first)
        second += _FILTER_ALPHA * (first - second)

    def _check_termination(self) -> str | None:
        if self._upright_ns is not None:
            return "upright" if self.time_ns - self._upright_ns >= _SUCCESS_DELAY_NS else None
        if self.angle_rad >= _UPRIGHT_RAD:
            self._upright_ns = self.time_ns
            return None
        return "timeout" if self.time_ns >= TIME_LIMIT_NS else None


_PRESS_N = 26.0
_GRIP_N = 15.0
_LEAD_RAD = 0.035
_MAX_ANGLE_RAD = math.radians(78)
_TOUCH_LEAD_M = 0.003


class PivotingExpert:
    """Aligns with the book's end, advances until contact, then leads the book's current angle."""

    def __init__(self, world: Pivoting) -> None:
        self._world = world
        self._lead_rad = 0.0
        self.aim_error_m: Floats = np.zeros(3)

    def compute_action(self, step_s: float) -> tuple[Floats, float]:
        world = self._world
        tool = (world.arm.pose[:3] - CORNER) @ AXES
        force_n = np.linalg.norm(world.wrench[:3])
        pressing = force_n > 3 and self._is_near_book_end(tool)
        # The lead angle grows only while the contact force is high enough to prevent slipping.
        self._lead_rad += (0.2 if force_n > _GRIP_N else -0.2) * step_s
        self._lead_rad = min(max(self._lead_rad, 0), _LEAD_RAD) if pressing else 0.0
        if pressing:
            angle_rad = min(world.angle_rad + self._lead_rad, _MAX_ANGLE_RAD)
            goal = self._get_book_end(angle_rad, TIP_RADIUS_M - _PRESS_N / STIFFNESS_N_PER_M)
        else:
            goal = self._get_book_end(0, TIP_RADIUS_M - 0.004)
            lateral_m = math.hypot(tool[1], tool[2] - goal[2])
            if tool[0] > goal[0] + 0.006 and tool[2] > THICKNESS_M:
                # Above the book: retract past its end before descending.
                goal = np.array([goal[0] - 0.03, 0, max(tool[2], THICKNESS_M + 0.015)])
            else:
                standoff_x_m = goal[0] - float(np.interp(lateral_m, (0.004, 0.02), (0, 0.03)))
                lead = _TOUCH_LEAD_M + 0.2 * max(goal[0] - 0.01 - tool[0], 0)
                goal[0] = min(standoff_x_m, tool[0] + lead)
        return np.concatenate([CORNER + AXES @ goal + self.aim_error_m, TOOL_XYZW]), 0.0

    def _is_near_book_end(self, tool: Floats) -> bool:
        return math.dist(tool, self._get_book_end(self._world.angle_rad, TIP_RADIUS_M)) < 0.016

    def _get_book_end(self, angle_rad: float, extension_m: float) -> Floats:
        """Return the point `extension_m` past the end of the tilted book, in the bookend frame."""
        sine, cosine = math.sin(angle_rad), math.cos(angle_rad)
        reach_m = self._world.length_m + extension_m
        half_m = THICKNESS_M / 2
        return np.array([-half_m * sine - reach_m * cosine, 0, half_m * cosine + reach_m * sine])


_TABLE_M = 0.188
_SCENE_SPEC = SceneSpec(
    # The table on both sides of the bookend, and behind it.
    free_areas=(
        Area((-0.2, 1.3), (-1, -0.04), _TABLE_M),
        Area((-0.2, 1.3), (0.12, 1.4), _TABLE_M),
        Area((0.56, 1.3), (-1, 1.4), _TABLE_M),
    ),
    objects=tuple(SceneObject(0.15, tuple(rgb)) for rgb in _BOOK_COLORS.tolist()),
)
PIVOTING = TaskSpec(
    Pivoting,
    PivotingExpert,
    force_std_n=(5, 5, 5),
    aim_error_std_m=(0.004, 0.006, 0.008),
    scene_spec=_SCENE_SPEC,
)
