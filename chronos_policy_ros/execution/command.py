"""One arm's command for one tick."""

from typing import NamedTuple

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.config.gripper import Gripper
from chronos_policy_ros.messages import NO_SOURCE


class Command(NamedTuple):
    target: Floats
    """A pose [7] as xyz and xyzw, or joint positions."""
    width: float | None = None
    """The gripper's width. It is None if unchanged, unless the arm's command carries it."""
    stiffness: Floats | None = None
    """[3, 3] in N/m and world axes."""
    command_source: str = NO_SOURCE
    """The command source that produced the target."""

    def get_controller_values(self, gripper: Gripper | None) -> Floats:
        """Return the target, with the position of `gripper` if the arm's command carries that."""
        if gripper is None or gripper.command_index is None:
            return self.target
        assert self.width is not None
        values = self.target.tolist()
        values.insert(gripper.command_index, self.width * gripper.command_scale)
        return np.array(values)
