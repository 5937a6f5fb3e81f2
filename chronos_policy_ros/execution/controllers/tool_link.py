"""Comparison of the link that a controller drives with the link that the state stream measures."""

import math
from collections import deque

import numpy as np

from chronos_policy_ros.array_types import Floats

# Loose enough for nominal against calibrated kinematics.
MAX_OFFSET_M = 0.01
MAX_OFFSET_RAD = math.radians(2)
_HISTORY_LENGTH = 200


class ToolLinkComparison:
    """Compares measured poses with the TF poses of `driven_link`, both as xyz and xyzw.

    Any matching pair suffices, whatever their stamps, so that neither motion nor latency nor
    simulation time looks like an offset.
    """

    def __init__(self, driven_link: str, measured_link: str | None) -> None:
        """`measured_link` is None if the state stream does not name its link."""
        self._driven_link, self._measured_link = driven_link, measured_link
        self.driven_poses: deque[Floats] = deque(maxlen=_HISTORY_LENGTH)
        self.measured_poses: deque[Floats] = deque(maxlen=_HISTORY_LENGTH)

    def has_match(self) -> bool:
        """Return whether the links have the same name, or have been seen at the same pose."""
        if self._driven_link == self._measured_link:
            return True
        if not self.driven_poses or not self.measured_poses:
            return False
        offsets_m, offsets_rad = self._compute_offsets()
        return bool(((offsets_m <= MAX_OFFSET_M) & (offsets_rad <= MAX_OFFSET_RAD)).any())

    def find_error(self) -> str | None:
        """Return why the links may differ, or None if they match or nothing identifies them."""
        if self.has_match():
            return None
        link = f"'{self._measured_link}'" if self._measured_link else "a pose"
        prefix = f"drives the link '{self._driven_link}', but the arm's `state`"
        remedy = "Make the controller and the stream use the same link."
        if not self.driven_poses:
            if self._measured_link is None:
                return None
            return f"{prefix} measures {link}, and TF does not show that they coincide. {remedy}"
        if not self.measured_poses:
            return f"{prefix} has no valid sample in `controller.frame` to compare. Check it."
        offsets_m, offsets_rad = self._compute_offsets()
        nearest = offsets_m.argmin()
        return (
            f"{prefix} measures {link} {1000 * offsets_m.flat[nearest]:.0f} mm and "
            f"{math.degrees(offsets_rad.flat[nearest]):.0f} degrees from that link in TF. {remedy}"
        )

    def _compute_offsets(self) -> tuple[Floats, Floats]:
        """Return the distance and the angle between every driven and every measured pose."""
        driven, measured = np.array(self.driven_poses), np.array(self.measured_poses)
        offsets_m = np.linalg.norm(driven[:, None, :3] - measured[:, :3], axis=-1)
        cosines = np.abs(driven[:, 3:] @ measured[:, 3:].T)
        return offsets_m, 2 * np.arccos(np.minimum(cosines, 1))
