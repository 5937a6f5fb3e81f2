"""An arm's `home` section: its start pose or joint positions."""

import math

from pydantic import model_validator

from chronos_policy_ros.config.base import Number, Section

_QUATERNION_TOLERANCE = 0.01


class Home(Section):
    position_m: tuple[Number, Number, Number] | None = None
    quat_xyzw: tuple[Number, Number, Number, Number] | None = None
    joints_rad: dict[str, Number] | None = None
    width_m: Number | None = None
    """The gripper's width. With None, homing does not move the gripper."""

    def get_target(self, joints: tuple[str, ...]) -> list[float]:
        """Return the positions of `joints`, or the pose if there are none. Raise if unset."""
        if joints:
            if self.position_m or self.quat_xyzw or set(self.joints_rad or ()) != set(joints):
                raise ValueError(f"give `joints_rad` for each of {', '.join(joints)}, and no pose.")
            assert self.joints_rad
            return [self.joints_rad[name] for name in joints]
        if self.joints_rad or not self.position_m or not self.quat_xyzw:
            raise ValueError("give `position_m` and `quat_xyzw`, and no joints.")
        return [*self.position_m, *self.quat_xyzw]

    @model_validator(mode="after")
    def _validate_quaternion(self) -> "Home":
        norm = math.hypot(*self.quat_xyzw or (1,))
        if abs(norm - 1) > _QUATERNION_TOLERANCE:
            raise ValueError(f"`quat_xyzw` has length {norm:.3g}, not 1. Copy it from the arm.")
        return self
