"""The Peg Insertion task: locate a tilted hole by contact force, and insert a held peg."""

import math

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.geometry.poses import (
    compute_rotation_vector,
    rotate_quaternion,
    to_rotation_matrix,
)
from chronos_policy_ros.sim import tabletop
from chronos_policy_ros.sim.arm import FINGERS, LAG_S, STIFFNESS_N_PER_M
from chronos_policy_ros.sim.scripted_operator import MotionVariation, clip_norm
from chronos_policy_ros.sim.tabletop import DOWN_XYZW, VISUAL_ONLY
from chronos_policy_ros.sim.task import SceneObject, SceneSpec, TaskSpec
from chronos_policy_ros.sim.world import World
from chronos_policy_ros.timing.units import MS

PEG_RADIUS_M = 0.01
CLEARANCE_M = 0.00025
"""The radial clearance between the peg and the hole."""
_TILT_RAD = math.radians(15)
_HOLE_OFFSET_RANGE_M = (0.004, 0.008)
"""The range of the hidden hole's offset from the centre of the socket's visible dark face."""
INSERTED_M = 0.015
GRIP_M = 0.0
_HEAD_M = 0.05
_SOCKET_HEIGHT_M = 0.08
_INSERTED_NS = 200 * MS
_DROPPED_M = 0.02

# The face slopes toward the hole, so a peg beside it makes contact at the far side of its rim. Both
# slopes are below the friction angle, so axial force alone does not slide the peg in.
_SLOPE_RAD = math.radians(10)
_CHAMFER_RAD = math.radians(25)
_CHAMFER_M = 0.0015
_FACE_RADIUS_M = 0.035
_PLATE_M = 0.004
_SECTORS = 12


def _make_sector_mesh_xml() -> str:
    """Return MJCF for one convex sector of the plate around the hole."""
    inner_m = PEG_RADIUS_M + CLEARANCE_M
    chamfer_m, chamfer_rise_m = inner_m + _CHAMFER_M, _CHAMFER_M * math.tan(_CHAMFER_RAD)
    rise_m = chamfer_rise_m + (_FACE_RADIUS_M - chamfer_m) * math.tan(_SLOPE_RAD)
    outline = (
        (_FACE_RADIUS_M, rise_m),
        (chamfer_m, chamfer_rise_m),
        (inner_m, 0),
        (inner_m, -_PLATE_M),
        (_FACE_RADIUS_M, -0.02),
    )
    corners = " ".join(f"{x} {y} {z}" for x, z in outline for y in (-0.012, 0.012))
    return f'<mesh name="sector" vertex="{corners}"/>'


_CONTACT = 'group="3" friction="0.7" priority="1" solref="0.01 1" solimp="0.95 0.95 0.001"'
_PLATE = "".join(
    f'<geom type="mesh" mesh="sector" euler="0 0 {math.tau * index / _SECTORS}" {_CONTACT}/>'
    for index in range(_SECTORS)
)
_BOLTS = "".join(
    f'<geom type="box" size="0.008 0.008 0.003" pos="{x} {y} 0.01" rgba="{rgb} 1"/>'
    for x in (-0.06, 0.06)
    for y, rgb in ((-0.06, "0.95 0.8 0.1"), (0.06, "0.2 0.5 0.95"))
)
_OBJECTS_XML = f"""
  <body name="stand" mocap="true">
    <geom type="box" size="0.075 0.075 0.005" pos="0 0 0.005" rgba="0.55 0.55 0.58 1"/>{_BOLTS}
    <geom type="box" size="0.025 0.025 0.025" pos="0 0 0.025" rgba="0.55 0.55 0.58 1"/>
    <body name="socket" pos="0 0 {_SOCKET_HEIGHT_M}" euler="{_TILT_RAD} 0 0">
      <geom type="box" size="0.035 0.035 0.005" pos="0 0 -0.025" {_CONTACT}/>
      <geom type="box" size="0.035 0.035 0.016" pos="0 0 -0.014" rgba="0.95 0.95 0.9 1"
            {VISUAL_ONLY}/>
      <geom type="cylinder" size="0.02 0.0003" pos="0 0 0.002" rgba="0.02 0.02 0.02 1"
            {VISUAL_ONLY}/>
      <body name="hole">{_PLATE}</body>
    </body>
  </body>
  <body name="peg">
    <freejoint name="held"/>
    <geom type="cylinder" size="{PEG_RADIUS_M} 0.025" pos="0 0 0.025" mass="0.04"
          rgba="0.9 0.45 0.1 1"/>
    <geom type="box" size="{_HEAD_M / 2} 0.011 0.02" pos="0 0 0.07" mass="0.08"
          rgba="0.85 0.15 0.12 1"/>
  </body>"""
_CAMERA_XML = tabletop.make_wrist_camera_xml(0.11, 0.07, 0.58, 60)
# The tool tip is the tip of the held peg.
_SCENE_XML = tabletop.make_scene_xml(_OBJECTS_XML, _CAMERA_XML, 0.215, _make_sector_mesh_xml())


class Peg(World):
    """The scene. An episode begins with the peg in the gripper and the finger sensors tared."""

    _success_reason = "inserted"
    has_finger_sensors = True
    starting_grip_m = GRIP_M

    def __init__(self) -> None:
        super().__init__(_SCENE_XML)

    def reset(self, seed: int) -> None:
        super().reset(seed)
        rng = np.random.default_rng(seed)
        backward = rng.random() < 0.5
        self.lean_rad = -_TILT_RAD if backward else _TILT_RAD
        """The socket's tilt about the x axis."""
        self.data.mocap_pos[0, :2] = rng.uniform(-0.02, 0.02, 2)
        self.data.mocap_quat[0] = (0, 0, 0, 1) if backward else (1, 0, 0, 0)
        radius_m, angle = rng.uniform(*_HOLE_OFFSET_RANGE_M), rng.uniform(0, math.tau)
        self.model.body("hole").pos = radius_m * math.cos(angle), radius_m * math.sin(angle), 0
        tip_m = rng.uniform((-0.025, -0.025, 0.13), (0.025, 0.025, 0.16))
        tabletop.reset_with_grasp(self, tip_m, rng.uniform(-0.07, 0.07, 3), _HEAD_M)
        self.face = np.array(self.data.body("socket").xpos)
        """The centre of the socket's face."""
        self.axes = np.array(self.data.body("socket").xmat).reshape(3, 3)
        """The socket's axes, as columns. The last points out of the hole."""
        self._hole = np.array(self.data.body("hole").xpos)
        self._peg = self.data.body("peg")
        self._wrench_biases = {finger: self.arm.get_finger_wrench(finger) for finger in FINGERS}
        self._outside_ns = 0

    @property
    def depth_m(self) -> float:
        """The peg's insertion depth, or zero if it is outside the hole."""
        x, y, z = ((self._peg.xpos - self._hole) @ self.axes).tolist()
        return max(-z, 0) if math.hypot(x, y) < PEG_RADIUS_M else 0.0

    def get_finger_wrench(self, finger: str) -> Floats:
        return self.arm.get_finger_wrench(finger) - self._wrench_biases[finger]

    def _check_termination(self) -> str | None:
        if self.depth_m < INSERTED_M:
            self._outside_ns = self.time_ns
        if self.time_ns - self._outside_ns >= _INSERTED_NS:
            return "inserted"
        if math.dist(self._peg.xpos, self.arm.pose[:3]) > _DROPPED_M:
            return "dropped"
        return "timeout" if self.time_ns >= tabletop.TIME_LIMIT_NS else None


_PRESS_N = 8.0
_SLIDE_M = 0.0023
_APPROACH_M_PER_S = 0.07
_ROTATION_RAD_PER_S = 0.35
_FILTER_TIME_CONSTANT_S = 0.12


class PegExpert:
    """Descends to the centre of the face, slides away from the rim's contact point, and inserts.

    It does not read the hole's position. Like a policy, it infers it from the finger wrenches.
    """

    def __init__(self, world: Peg) -> None:
        self._world = world
        self._variation = MotionVariation(world.seed)
        self._filtered_wrench: Floats = np.zeros(6)
        self._gravity_wrench: Floats = np.zeros(6)
        self.aim_error_m: Floats = np.zeros(3)
        """Added to the position of the socket's face."""

    def compute_action(self, step_s: float) -> tuple[Floats, float]:
        world, variation = self._world, self._variation
        variation.advance(step_s)
        wrench = sum(world.get_finger_wrench(finger) for finger in FINGERS)
        self._filtered_wrench += (wrench - self._filtered_wrench) * step_s / _FILTER_TIME_CONSTANT_S
        pose, drift = world.arm.pose, variation.drift

        desired_xyzw = rotate_quaternion(
            DOWN_XYZW, np.array([world.lean_rad + 0.015 * drift[2], 0, 0])
        )
        rotation_rad = compute_rotation_vector(pose[3:], desired_xyzw)
        max_rotation_rad = variation.speed_scale * _ROTATION_RAD_PER_S * LAG_S / 2
        quat_xyzw = rotate_quaternion(pose[3:], clip_norm(rotation_rad, max_rotation_rad))

        to_face_m = (world.face + self.aim_error_m - pose[:3]) @ world.axes
        offset_m, height_m = to_face_m[:2] + 0.002 * drift[:2], -to_face_m[2]
        if height_m > 0.01:
            # The peg's gravity wrench on the fingers changes as the tool rotates.
            self._gravity_wrench = self._filtered_wrench.copy()
        # Close to the face, position feedback fades out unless the lateral offset is large.
        visual_weight = max(
            float(np.interp(height_m, (0.005, 0.01), (0, 1))),
            float(np.interp(math.hypot(*offset_m), (0.014, 0.018), (0, 1))),
        )
        lateral_m = visual_weight * clip_norm(
            offset_m, variation.speed_scale * _APPROACH_M_PER_S * LAG_S
        )
        error_m, error_rad = visual_weight * math.hypot(*offset_m), math.hypot(*rotation_rad)
        axial_m = self._compute_axial_lead_m(height_m, error_m, error_rad)
        slide_m = to_rotation_matrix(pose[3:]) @ self._compute_slide_lead_m()
        lead_m = world.axes @ (*lateral_m, -axial_m) + slide_m
        return np.concatenate([pose[:3] + lead_m, quat_xyzw]), GRIP_M

    def _compute_axial_lead_m(self, height_m: float, offset_m: float, rotation_rad: float) -> float:
        """Return the target's lead along the hole's axis. In contact it sets the pressing force."""
        if self._variation.is_paused:
            return 0.0
        max_lead_m = _APPROACH_M_PER_S * LAG_S
        lead_m = np.interp(height_m, (0.01, 0.03), (_PRESS_N / STIFFNESS_N_PER_M, max_lead_m))
        # The minimum height falls with the lateral offset and the orientation error.
        min_height_m = max(
            np.interp(offset_m, (0.004, 0.008, 0.03), (-0.05, 0.015, 0.035)),
            np.interp(rotation_rad, (0.06, 0.1), (-0.05, 0.02)),
        )
        return float(
            np.clip(height_m - min_height_m, -max_lead_m, self._variation.speed_scale * lead_m)
        )

    def _compute_slide_lead_m(self) -> Floats:
        """Return the target's lead parallel to the face, in the tool frame."""
        contact_wrench = self._filtered_wrench - self._gravity_wrench
        press_n = -contact_wrench[2]
        if press_n < 1 or self._world.depth_m > 0.002:
            return np.zeros(3)
        contact_point_m = np.array([contact_wrench[4], -contact_wrench[3], 0]) / press_n
        fraction = float(np.interp(press_n, (2, 5), (0, 1)))
        return -fraction * _SLIDE_M * clip_norm(2 * contact_point_m / PEG_RADIUS_M, 1)


PEG = TaskSpec(
    Peg,
    PegExpert,
    force_std_n=(6, 6, 2),
    aim_error_std_m=(0.008, 0.008, 0),
    torque_std_nm=2,
    aim_error_range_s=(0.5, 1.05),
    scene_spec=SceneSpec(
        free_areas=tabletop.make_free_areas(0.1),
        objects=(
            SceneObject(0.07, (0.95, 0.95, 0.9)),
            SceneObject(0.04, (0.02, 0.02, 0.02)),
            SceneObject(0.05, (0.9, 0.45, 0.1)),
        ),
    ),
)
