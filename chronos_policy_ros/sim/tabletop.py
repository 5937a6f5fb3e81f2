"""The scene that the wrist camera tasks share: a table with its top at z = 0, and the arm."""

import math

import mujoco
import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.geometry.poses import rotate_quaternion
from chronos_policy_ros.sim.arm import make_actuators_xml, make_arm_body_xml
from chronos_policy_ros.sim.task import Area
from chronos_policy_ros.sim.world import LIGHT_XML, SETTINGS_XML, World
from chronos_policy_ros.timing.units import SECOND

DOWN_XYZW: Floats = np.array([-math.sqrt(0.5), -math.sqrt(0.5), 0, 0])
"""The tool points down, its fingers close along x, and the camera is on its +y side."""
TIME_LIMIT_NS = 8 * SECOND
VISUAL_ONLY = 'contype="0" conaffinity="0" mass="0"'
INITIAL_JOINTS = (0, -1.57, 1.57, -1.57, -1.57, 0)
_SETTLING_STEPS = 60


def make_wrist_camera_xml(
    radial_m: float, axial_m: float, inward_rad: float, fovy_deg: float
) -> str:
    """Return MJCF for a camera at an offset from the flange, tilted toward the tool tip."""
    up = f"{math.cos(inward_rad)} 0 {math.sin(inward_rad)}"
    return f'<camera pos="{radial_m} 0 {axial_m}" xyaxes="0 1 0 {up}" fovy="{fovy_deg}"/>'


def make_scene_xml(objects: str, camera: str, tool_m: float, assets: str = "") -> str:
    """Return a scene's MJCF. `objects` must include a body with a free joint named `held`."""
    return f"""
      <mujoco>{SETTINGS_XML}
        <visual><quality numslices="16"/><map znear="0.003"/></visual>
        <asset>{assets}</asset>
        <worldbody>
          {LIGHT_XML}
          <geom type="box" size="1.5 1.5 0.02" pos="0 0 -0.02" rgba="0.3 0.33 0.35 1"/>
          {make_arm_body_xml("0.55 0.13 0", hand_xml=camera, tool_m=tool_m)}
          {objects}
        </worldbody>
        {make_actuators_xml()}
      </mujoco>"""


def reset_with_grasp(world: World, tip_m: Floats, rotation_rad: Floats, width_m: float) -> None:
    """Position the tool tip and the held body's origin at `tip_m`, and let the grasp settle.

    Both are rotated from upright by the rotation vector `rotation_rad` (3).
    """
    assert world.starting_grip_m is not None
    world.arm.reset_pose(
        np.concatenate([tip_m, rotate_quaternion(DOWN_XYZW, rotation_rad)]), INITIAL_JOINTS, width_m
    )
    world.arm.set_gripper_width(world.starting_grip_m)
    *xyz, w = rotate_quaternion(np.array([0.0, 0, 0, 1]), rotation_rad)
    world.data.joint("held").qpos = *tip_m, w, *xyz
    mujoco.mj_forward(world.model, world.data)
    for _ in range(_SETTLING_STEPS):
        world.arm.apply_control()
        mujoco.mj_step(world.model, world.data)


def make_free_areas(half_side_m: float) -> tuple[Area, ...]:
    """Return the table surface up to the arm's base, without a square centred on the origin."""
    extent_m = (-0.48, 0.48)
    sides_m = (extent_m[0], -half_side_m), (half_side_m, extent_m[1])
    return (
        *(Area(side_m, extent_m, 0) for side_m in sides_m),
        *(Area(extent_m, side_m, 0) for side_m in sides_m),
    )
