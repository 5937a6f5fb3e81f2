"""The compliance action's spring, and its force on a controller with another stiffness."""

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.config.arms import Arm
from chronos_policy_ros.geometry.poses import to_rotation_matrix
from chronos_policy_ros.serialization import STIFFNESS

_MIN_OFFSET_M = 0.001
# How fast, in 1/s, force is built up beyond what the controller's own stiffness gives.
_STIFFENING_RATE = 3.0
# The stiffness that is sent crosses its whole range no faster than this, which avoids a force step.
_STIFFNESS_SWEEP_S = 0.2
# For teleoperation and homing it takes this long, so that a contact force changes slowly.
_POSE_SWEEP_S = 4.0
# An arm may spring back this far from a surface that it has hit.
_REBOUND_M = 0.003
MAX_EXTRA_PUSH_M = 0.01
"""How much deeper than the plan asks a reading can make a soft controller's target go."""


def make_stiffness_matrix(offset: Floats, along: float, across: float) -> Floats:
    """Return a [3, 3] matrix in N/m with `along` in the direction of `offset`, else `across`."""
    length = float(np.linalg.norm(offset))
    matrix: Floats = across * np.eye(3)
    if length >= _MIN_OFFSET_M:
        matrix += (along - across) * np.outer(offset, offset) / length**2
    return matrix


class ForceCompensator:
    """Moves a target so that the controller's spring gives the force of the intended one.

    That needs the arm's position. A reading is clamped between the arm's previous position and
    the plan, so a wrong one can hold the target back but cannot move it elsewhere.

    The reading is also late. Where the intended spring is the softer, that delay adds damping, so
    the correction is made at once. Where it is the stiffer, the delay takes damping away, so the
    extra force is built up slowly.
    """

    def __init__(self, start: Floats) -> None:
        self._previous_position = start
        self._extra_n: Floats = np.zeros(3)

    def compute_target(
        self,
        nominal: Floats,
        virtual: Floats,
        measured: Floats,
        intended: Floats,
        actual: Floats,
        step_s: float,
    ) -> Floats:
        """Positions are [3] in m. `intended` and `actual` are [3, 3] in N/m and world axes."""
        position = self._clamp_reading(measured, nominal, virtual)
        whiten = np.linalg.inv(np.linalg.cholesky(actual))
        ratios, axes = np.linalg.eigh(whiten @ intended @ whiten.T)
        shapes = whiten.T @ axes
        modes = actual @ shapes
        deflection = modes.T @ (virtual - position)
        soft_n = modes @ (np.minimum(ratios, 1) * deflection)

        stiffer = np.maximum(ratios - 1, 0)
        push_m = float(np.linalg.norm(shapes @ (stiffer * deflection)))
        planned_m = float(np.linalg.norm(shapes @ (stiffer * (modes.T @ (virtual - nominal)))))
        stiff_n = modes @ (stiffer * deflection)
        if push_m > planned_m + MAX_EXTRA_PUSH_M:
            stiff_n *= (planned_m + MAX_EXTRA_PUSH_M) / push_m
        gain = min(_STIFFENING_RATE * step_s / max(ratios[-1] - 1, 1), 1)
        self._extra_n = self._extra_n + gain * (stiff_n - self._extra_n)
        target: Floats = position + np.linalg.solve(actual, soft_n + self._extra_n)
        return target

    def _clamp_reading(self, measured: Floats, nominal: Floats, virtual: Floats) -> Floats:
        corners = np.array([self._previous_position, nominal, virtual])
        position: Floats = np.minimum(np.maximum(measured, corners.min(0)), corners.max(0))
        behind = np.minimum(np.maximum(self._previous_position - position, -_REBOUND_M), _REBOUND_M)
        self._previous_position = position + behind
        return position


def has_stiffness_cap(arm: Arm) -> bool:
    """Return whether a pose action's stiffness limit is below its controller's stiffness."""
    fixed = arm.controller.fixed_stiffness_n_per_m
    if arm.action != "pose" or not fixed or "stiffness_n_per_m" not in arm.limits.model_fields_set:
        return False
    return max(fixed) > arm.limits.stiffness_n_per_m[1]


class VirtualSpring:
    """For one run: the stiffness to send, and the target that gives the intended force."""

    def __init__(self, arm: Arm, start: Floats, *, in_tool_axes: bool) -> None:
        self._arm = arm
        self._in_tool_axes = in_tool_axes
        self._compensator = ForceCompensator(start[:3])
        self._fixed = arm.controller.fixed_stiffness_n_per_m
        self._actual: Floats | None = np.diag(self._fixed) if self._fixed else None
        self._in_controller_axes: Floats | None = None

    @property
    def sent_stiffness(self) -> Floats | None:
        """The stiffness for the controller, in world axes, if it takes one."""
        return None if self._fixed else self._actual

    def compute_force_n(self, target: Floats, measured: Floats) -> float:
        """Return the force that the controller exerts if the arm is at `measured`."""
        if self._actual is None:
            return 0.0
        return float(np.linalg.norm(self._actual @ (target[:3] - measured[:3])))

    def reset(self, target: Floats) -> None:
        """Reset the built-up force at a hand-over, since `target` includes it by then."""
        self._compensator = ForceCompensator(target[:3])

    def apply_action(
        self, action: Floats, target: Floats, measured: Floats, step_s: float
    ) -> Floats:
        """Return the reference pose [7] for a compliance action [15], within the limits."""
        highest = self._arm.limits.stiffness_n_per_m[1]
        virtual = action[7:14]
        along = min(max(float(action[14]), 0.0), highest)
        across = min(self._arm.cross_stiffness_n_per_m, highest)
        offset = virtual[:3] - action[:3]
        intended = make_stiffness_matrix(offset, along, across)
        if not self._fixed:
            sweep = step_s / _STIFFNESS_SWEEP_S
            self._actual = self._limit_stiffness(offset, along, across, target, sweep)
        assert self._actual is not None
        position = self._compensator.compute_target(
            action[:3], virtual[:3], measured[:3], intended, self._actual, step_s
        )
        return np.concatenate([position, virtual[3:]])

    def apply_pose(self, pose: Floats, target: Floats, measured: Floats, step_s: float) -> Floats:
        """Return the reference for a pose [7]. A sent stiffness nears the cross stiffness."""
        if not self._fixed:
            across, sweep = self._arm.cross_stiffness_n_per_m, step_s / _POSE_SWEEP_S
            self._actual = self._limit_stiffness(np.zeros(3), across, across, target, sweep)
            return pose
        intended = np.diag(np.minimum(self._fixed, self._arm.limits.stiffness_n_per_m[1]))
        position = self._compensator.compute_target(
            pose[:3], pose[:3], measured[:3], intended, np.diag(self._fixed), step_s
        )
        return np.concatenate([position, pose[3:]])

    def _limit_stiffness(
        self, offset: Floats, along: float, across: float, target: Floats, sweep: float
    ) -> Floats:
        """Return the nearest stiffness that the limits allow and the controller accepts.

        It differs from the last one by at most `sweep` times the highest.
        """
        interface = self._arm.controller.interface
        low, high = np.minimum(self._arm.limits.stiffness_n_per_m, interface.max_stiffness_n_per_m)
        axes = to_rotation_matrix(target[3:]) if self._in_tool_axes else np.eye(3)
        desired = make_stiffness_matrix(offset @ axes, *np.clip([along, across], low, high))
        if interface.stiffness_type != STIFFNESS:
            desired = np.diag(np.diag(desired))
        if self._in_controller_axes is not None:
            change = desired - self._in_controller_axes
            gain = high * sweep / max(float(np.linalg.norm(change)), 1e-9)
            desired = self._in_controller_axes + change * min(gain, 1.0)
        self._in_controller_axes = desired
        in_world_axes: Floats = axes @ desired @ axes.T
        return in_world_axes
