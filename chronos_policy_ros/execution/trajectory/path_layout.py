"""The columns of a commanded path, and the limits that apply to them."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.execution.arm_run import ArmRun, Setpoint
from chronos_policy_ros.execution.trajectory.limiter import EPSILON

TOLERANCES = {"m": 0.004, "rad": 0.01}
"""By unit, the error up to which a limiter smooths the path before the clock slows down."""
# A gripper's whole range counts as this many tolerances.
_GRIPPER_TOLERANCES = 10
# A product with it is several times faster than `sum(axis=1)`.
_QUATERNION_SUM = np.ones((4, 1))


class ArmColumns(NamedTuple):
    name: str
    run: ArmRun
    motion: slice
    """The arm's part of an action, without the gripper."""
    target: slice
    """What the target follows: the joints, the pose, or a compliance action's virtual pose."""
    quaternions: list[slice]
    compliance: int | None
    """The column of a compliance action's inverse stiffness."""
    gripper: int | None


class LimitGroup(NamedTuple):
    """Columns whose Euclidean norm is limited: a position, a rotation or one joint."""

    arm: str
    unit: str
    joint: str
    """Its name, or "" for a position or a rotation."""
    speed: float
    acceleration: float
    columns: slice


class PathLayout:
    """A row is laid out as an action. A gripper's width is NaN until it is commanded.

    A stiffness is stored as its inverse, so that the force between two actions lies between theirs.
    Without `with_compliance`, an arm with compliance actions has the columns of a pose action.
    """

    def __init__(self, runs: Mapping[str, ArmRun], *, with_compliance: bool = False) -> None:
        self.arms: list[ArmColumns] = []
        self.groups: list[LimitGroup] = []
        initial: list[float] = []
        weights: list[float] = []
        for name, run in runs.items():
            first, state = len(initial), run.target_limiter.stopping_target.tolist()
            is_pose = run.config.action != "joints"
            is_compliant = with_compliance and run.config.action == "compliance"
            state_weights = [1 / TOLERANCES["rad"]] * len(state)
            if is_pose:
                # A quaternion changes by half the angle.
                state_weights = [1 / TOLERANCES["m"]] * 3 + [2 / TOLERANCES["rad"]] * 4
            quaternions = []
            for _ in range(2 if is_compliant else 1):
                target = slice(len(initial), len(initial) + len(state))
                initial += state
                weights += state_weights
                if is_pose:
                    quaternions.append(slice(target.stop - 4, target.stop))
            compliance = None
            if is_compliant:
                compliance = len(initial)
                initial.append(1 / run.config.cross_stiffness_n_per_m)
                weights.append(0)
            motion, gripper = slice(first, len(initial)), None
            if run.config.gripper:
                low, high = run.config.gripper.width_m
                gripper = len(initial)
                initial.append(np.nan)
                weights.append(_GRIPPER_TOLERANCES / (high - low))
            self.arms.append(
                ArmColumns(name, run, motion, target, quaternions, compliance, gripper)
            )
            self.groups += _list_limit_groups(name, run, target.start)
        self.initial_value: Floats = np.array(initial)
        """Where the targets come to rest if they brake now."""
        self.weights: Floats = np.array(weights)
        """Converts each column to multiples of its tolerance. It is 0 for a compliance."""
        self.accelerations: Floats = np.zeros(len(initial))
        """The acceleration limit of each column of a pose or of joints, and 0 for the others."""
        self.norm_groups: Floats = np.eye(len(initial))
        """[width, width]: 1 where two columns are of one position or quaternion, or the same."""
        for arm in self.arms:
            for start in {arm.motion.start, arm.target.start}:
                for columns, limiter, unit in arm.run.target_limiter.parts:
                    limit = limiter.bounds.acceleration / TOLERANCES[unit]
                    self.accelerations[start:][columns] = limit / self.weights[start:][columns]
                    if arm.quaternions:
                        self.norm_groups[start:, start:][columns, columns] = 1

    def measure(self, differences: Floats) -> Floats:
        """Return the norms of `differences` [..., width] in tolerances, ignoring NaN."""
        norms: Floats = np.sqrt(np.fmax(np.square(differences * self.weights), 0).sum(axis=-1))
        return norms

    def constrain(self, values: Floats) -> None:
        """Normalize the quaternions of `values` [N, width] and clamp them to the bounds, in place.

        A virtual pose is not clamped, because its offset encodes a force.
        """
        for arm in self.arms:
            for columns in arm.quaternions:
                quaternions = values[:, columns]
                quaternions /= np.sqrt(np.square(quaternions) @ _QUATERNION_SUM)
            if arm.compliance is None:
                columns, limiter, _ = arm.run.target_limiter.parts[0]
                positions = values[:, arm.target][:, columns]
                np.minimum(np.maximum(positions, limiter.low), limiter.high, out=positions)

    def split(self, value: Floats, max_stopping_s: float) -> dict[str, Setpoint]:
        """Return each arm's part of one row."""
        setpoints = {}
        for arm in self.arms:
            action = value[arm.motion]
            if arm.compliance is not None:
                action = action.copy()
                action[-1] = 1 / max(action[-1], EPSILON)
            width = math.nan if arm.gripper is None else float(value[arm.gripper])
            setpoints[arm.name] = Setpoint(
                action, None if math.isnan(width) else width, max_stopping_s
            )
        return setpoints


def _list_limit_groups(name: str, run: ArmRun, first_column: int) -> Iterator[LimitGroup]:
    joints = run.space.joints or ("",)
    for columns, limiter, unit in run.target_limiter.parts:
        size = (columns.stop - columns.start) // len(joints)
        speeds = np.broadcast_to(limiter.bounds.speed, len(joints)).tolist()
        accelerations = np.broadcast_to(limiter.bounds.acceleration, len(joints)).tolist()
        for index, joint in enumerate(joints):
            start = first_column + columns.start + index * size
            group_columns = slice(start, start + size)
            yield LimitGroup(name, unit, joint, speeds[index], accelerations[index], group_columns)
