"""Read joint limits from a URDF."""

import math
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from chronos_policy_ros.errors import ChronosError

_MAX_POSITION = 8 * math.pi
"""A larger limit stands for no limit."""
_MAX_BYTES = 16 * 2**20


class UrdfJoint(NamedTuple):
    """A joint's limits, in radians or metres and seconds."""

    position_range: tuple[float, float] | None
    max_velocity: float


def is_description_topic(topic: str, message_type: str) -> bool:
    return message_type == "std_msgs/msg/String" and "robot_description" in topic


def read_urdf(path: Path) -> str:
    """Return the text of the URDF file at `path`. Raise ChronosError if it is none."""
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_BYTES).decode("utf-8-sig", errors="replace")
        parse_urdf_joints(text)
    except OSError as error:
        raise ChronosError(f"Cannot read the URDF {path}: {error.strerror}.") from error
    except ChronosError as error:
        raise ChronosError(f"{path}: {error}") from error
    return text


def parse_urdf_joints(text: str) -> dict[str, UrdfJoint]:
    """Return the limits by joint name. Raise ChronosError if `text` is no URDF."""
    joints = {}
    try:
        root = ElementTree.fromstring(text.strip())
        if root.tag != "robot":
            raise ValueError(f"its root element is <{root.tag:.80}>, not <robot>")
        # Only direct children: <transmission> and <ros2_control> have <joint> elements too.
        for joint in root.findall("joint"):
            limit = joint.find("limit")
            values = {} if limit is None else limit.attrib
            low, high, velocity = (float(values.get(k, 0)) for k in ("lower", "upper", "velocity"))
            is_bounded = joint.get("type") != "continuous" and low < high
            joints[joint.get("name", "")] = UrdfJoint(
                (low, high) if is_bounded and max(-low, high) <= _MAX_POSITION else None,
                velocity if velocity > 0 else math.inf,
            )
    except (ElementTree.ParseError, ValueError) as error:
        raise ChronosError(f"it is no valid URDF ({error}). Expand a xacro file first.") from error
    return joints
