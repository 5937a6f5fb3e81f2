"""A torque-controlled arm with a UR5e's kinematics and masses, and a parallel gripper."""

import math
from collections.abc import Sequence

import mujoco
import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.geometry.poses import compute_rotation_vector

JOINTS = ("shoulder_pan", "shoulder_lift", "elbow", "wrist_1", "wrist_2", "wrist_3")
FINGERS = ("finger_left", "finger_right")
MAX_WIDTH_M = 0.108
LAG_S = 0.08
"""Damping divided by stiffness: the time by which the arm lags a constant-velocity target."""
STIFFNESS_N_PER_M = 3000.0
_ROTATION_STIFFNESS = 120.0
_JOINT_STIFFNESS = np.array([2500.0, 2500, 1500, 200, 200, 100])

# Denavit-Hartenberg a (m), d (m) and alpha (rad), mass (kg), radius (m) and torque limit (N m).
_LINKS = (
    (0, 0.1625, math.pi / 2, 3.761, 0.06, 150),
    (-0.425, 0, 0, 8.058, 0.05, 150),
    (-0.3922, 0, 0, 2.846, 0.04, 150),
    (0, 0.1333, math.pi / 2, 1.37, 0.038, 28),
    (0, 0.0997, -math.pi / 2, 1.3, 0.038, 28),
    (0, 0.0996, 0, 0.365, 0.036, 28),
)
_COLLISION_BITS = 'contype="2" conaffinity="1"'
_PAD_GEOM = """type="box" size="0.012 0.005 0.05" pos="0 0 0.05" friction="2 0.02" condim="4"
           priority="1" solref="0.008 1" """


def make_arm_body_xml(
    base: str, finger_geom: str = _PAD_GEOM, hand_xml: str = "", tool_m: float = 0.158
) -> str:
    """Return the arm's MJCF at position `base`. Only the hand and the fingers collide.

    `hand_xml` is extra MJCF for the hand body. `tool_m` is the flange-to-tool-tip distance.
    """
    finger_template = """
      <body name="{name}" pos="0 {y} 0.07" gravcomp="1">
        <joint name="{name}" type="slide" axis="0 {side} 0" range="0 {travel}" damping="20"
               armature="0.2"/>
        <geom name="{name}" mass="0.05" rgba="0.1 0.8 0.3 1" {shape}/>
      </body>"""
    fingers = "".join(
        finger_template.format(
            name=name,
            side=side,
            y=0.005 * side,
            travel=MAX_WIDTH_M / 2,
            shape=f"{finger_geom} {_COLLISION_BITS}",
        )
        for name, side in zip(FINGERS, (1, -1), strict=True)
    )
    links_xml = ""
    link_pose = f'pos="{base}"'
    for name, (a, d, alpha, mass, radius, _) in zip(JOINTS, _LINKS, strict=True):
        links_xml += f"""
          <body name="{name}" {link_pose}>
            <joint name="{name}" armature="0.1"/>
            <geom type="capsule" fromto="0 0 0 {a} 0 {d * 0.7}" size="{radius}" mass="{mass}"
                  rgba="0.6 0.65 0.72 1" contype="0" conaffinity="0"/>"""
        link_pose = f'pos="{a} 0 {d}" euler="{alpha} 0 0"'
    return f"""{links_xml}
      <body name="hand" {link_pose}>
        <geom type="box" size="0.025 0.073 0.035" pos="0 0 0.035" mass="1.1"
              rgba="0.15 0.3 0.85 1" {_COLLISION_BITS}/>
        <site name="tool" pos="0 0 {tool_m}" size="0.001" rgba="0 0 0 0"/>
        {hand_xml}{fingers}
      </body>{"</body>" * len(JOINTS)}"""


def make_actuators_xml() -> str:
    """Return top-level MJCF for the joint motors and the servo that drives both fingers."""
    motors = "".join(
        f'<motor joint="{name}" ctrlrange="-{torque_nm} {torque_nm}"/>'
        for name, (*_, torque_nm) in zip(JOINTS, _LINKS, strict=True)
    )
    left, right = FINGERS
    return f"""
      <tendon><fixed name="width">
        <joint joint="{left}" coef="1"/><joint joint="{right}" coef="1"/>
      </fixed></tendon>
      <equality><joint joint1="{left}" joint2="{right}" solref="0.005 1"/></equality>
      <actuator>{motors}
        <position tendon="width" kp="400" ctrlrange="0 {MAX_WIDTH_M}" forcerange="-80 80"/>
      </actuator>"""


class SimArm:
    """The arm's sensors and its impedance controller. Its joints come first in the model."""

    def __init__(self, model: mujoco.MjModel, data: mujoco.MjData) -> None:
        self._model = model
        self._data = data
        self._tool_site_id = model.site("tool").id
        self._hand_body_ids = [model.body(name).id for name in ("hand", *FINGERS)]
        self._jacobian = np.zeros((6, model.nv))
        self._quat_wxyz = np.zeros(4)
        self.target: Floats = np.zeros(7)
        """A pose (x, y, z, quat_xyzw) for Cartesian control, or 6 joint positions in rad."""
        self.stiffness: Floats = STIFFNESS_N_PER_M * np.eye(3)
        self.disturbance_n: Floats = np.zeros(3)
        """An external force in the world frame that the force sensor does not measure."""
        self.disturbance_nm: Floats = np.zeros(3)
        """The corresponding external torque."""

    def reset_pose(
        self,
        pose: Floats,
        initial_joints: Sequence[float],
        width: float,
        stiffness: float = STIFFNESS_N_PER_M,
        damping: float = STIFFNESS_N_PER_M * LAG_S,
    ) -> None:
        """Set the joints so that the tool is at `pose` (x, y, z, quat_xyzw), and make it the
        target.

        `initial_joints` (6, rad) selects the inverse kinematics branch. `width` is in m,
        `stiffness` in N/m and `damping` in N s/m.
        """
        data = self._data
        data.qpos[:8] = (*initial_joints, width / 2, width / 2)
        for _ in range(30):
            mujoco.mj_kinematics(self._model, data)
            mujoco.mj_comPos(self._model, data)
            data.qpos[:6] += 0.5 * np.linalg.solve(
                self._compute_tool_jacobian(), self._compute_pose_error(pose)
            )
        self.target = pose
        self.disturbance_n = np.zeros(3)
        self.disturbance_nm = np.zeros(3)
        self.stiffness = stiffness * np.eye(3)
        self._damping = damping
        self.set_gripper_width(width)

    def set_gripper_width(self, width: float) -> None:
        self._data.ctrl[6] = width

    def apply_control(self) -> None:
        """Set the motor torques for the next physics step."""
        data = self._data
        velocities = data.qvel[:6]
        jacobian = self._compute_tool_jacobian()
        if len(self.target) == len(JOINTS):
            torque = _JOINT_STIFFNESS * (self.target - data.qpos[:6] - LAG_S * velocities)
        else:
            error = self._compute_pose_error(self.target)
            twist = jacobian @ velocities
            force = self.stiffness @ error[:3] - self._damping * twist[:3]
            moment = _ROTATION_STIFFNESS * (error[3:] - LAG_S / 2 * twist[3:])
            torque = np.concatenate([force, moment]) @ jacobian
        data.ctrl[:6] = torque + data.qfrc_bias[:6]
        data.qfrc_applied[:6] = (
            self.disturbance_n @ jacobian[:3] + self.disturbance_nm @ jacobian[3:]
        )

    @property
    def pose(self) -> Floats:
        mujoco.mju_mat2Quat(self._quat_wxyz, self._data.site_xmat[self._tool_site_id])
        w, x, y, z = self._quat_wxyz.tolist()
        return np.array([*self._data.site_xpos[self._tool_site_id].tolist(), x, y, z, w])

    @property
    def joints(self) -> Floats:
        """The positions of `JOINTS` and then `FINGERS`."""
        return np.array(self._data.qpos[:8])

    @property
    def width(self) -> float:
        return float(self._data.qpos[6] + self._data.qpos[7])

    @property
    def wrench(self) -> Floats:
        """The contact wrench on the gripper, in the tool frame and about the tool tip."""
        return self._compute_contact_wrench(self._hand_body_ids)

    def get_finger_wrench(self, finger: str) -> Floats:
        """Return the contact wrench on one of `FINGERS`, including its grasp force."""
        return self._compute_contact_wrench([self._model.body(finger).id])

    def _compute_contact_wrench(self, body_ids: list[int]) -> Floats:
        data = self._data
        mujoco.mj_rnePostConstraint(self._model, data)
        center_of_mass = data.subtree_com[self._model.body_rootid[self._hand_body_ids[0]]]
        load = data.cfrc_ext[body_ids].sum(axis=0)
        local = np.zeros(6)
        tip, axes = data.site_xpos[self._tool_site_id], data.site_xmat[self._tool_site_id]
        mujoco.mju_transformSpatial(local, load, 1, tip, center_of_mass, axes)
        return np.concatenate([local[3:], local[:3]])

    def _compute_pose_error(self, target: Floats) -> Floats:
        pose = self.pose
        return np.concatenate(
            [target[:3] - pose[:3], compute_rotation_vector(pose[3:], target[3:])]
        )

    def _compute_tool_jacobian(self) -> Floats:
        jacobian = self._jacobian
        mujoco.mj_jacSite(self._model, self._data, jacobian[:3], jacobian[3:], self._tool_site_id)
        return jacobian[:, :6]
