"""Upper bounds that every real arm satisfies, to detect values in millimetres or degrees.

They are checked before an arm is driven and not when a file is parsed, so that the robot files of
stored recordings and converted datasets still open.
"""

import math
from collections.abc import Iterator
from typing import Any

from chronos_policy_ros.config.base import Section
from chronos_policy_ros.config.gripper import Gripper
from chronos_policy_ros.config.home import Home

_MAX_POSITION_M = 50
_MAX_JOINT_RAD = 8 * math.pi
# By key: the maximum magnitude, its unit, and the unit that a larger value is probably in.
_BOUNDS = {
    "limits.workspace_m": (_MAX_POSITION_M, "m", "mm"),
    "limits.speed_m_per_s": (10, "m/s", "mm/s"),
    "limits.acceleration_m_per_s2": (1000, "m/s^2", "mm/s^2"),
    "limits.distance_m": (2, "m", "mm"),
    "limits.following_m": (0.5, "m", "mm"),
    "limits.joint_range_rad": (_MAX_JOINT_RAD, "rad", "degrees"),
    "limits.speed_rad_per_s": (4 * math.pi, "rad/s", "degrees/s"),
    "limits.acceleration_rad_per_s2": (200, "rad/s^2", "degrees/s^2"),
    "limits.distance_rad": (math.pi, "rad", "degrees"),
    "limits.following_rad": (1, "rad", "degrees"),
    "limits.stiffness_n_per_m": (1e6, "N/m", "mN/m"),
    "limits.force_n": (1e4, "N", "mN"),
    "limits.torque_nm": (2000, "Nm", "Nmm"),
    "gripper.max_effort_n": (2000, "N", "mN"),
    "gripper.speed_m_per_s": (2, "m/s", "mm/s"),
    "home.position_m": (_MAX_POSITION_M, "m", "mm"),
    "home.joints_rad": (_MAX_JOINT_RAD, "rad", "degrees"),
}
_MAX_DEADBANDS_PER_WIDTH = 1000


def find_implausible_value(
    limits: Section, gripper: Gripper | None, home: Home | None
) -> str | None:
    """Return an error for the first value that no real arm has, naming its unit, or None."""
    sections = {"limits": limits, "gripper": gripper, "home": home}
    for path, (bound, unit, likely_unit) in _BOUNDS.items():
        section_name, key = path.split(".")
        if (section := sections[section_name]) is None:
            continue
        for value in _flatten_numbers(getattr(section, key)):
            if abs(value) > bound:
                return (
                    f"`{path}` has {value:g}, but its unit is {unit} and at most {bound:.4g} is "
                    f"plausible. If the value is in {likely_unit}, convert it to {unit}."
                )
    return _find_width_error(gripper, home) if gripper else None


def _find_width_error(gripper: Gripper, home: Home | None) -> str | None:
    """Compare the widths with each other, since their unit is that of the state stream."""
    low, high = gripper.width_m
    stroke = f"`gripper.width_m` is [{low:g}, {high:g}]"
    remedy = f"Give both in the unit of the stream '{gripper.state}', usually m or rad and not mm."
    # Beyond one revolution the unit is neither m nor rad, so the deadband must be scaled too.
    max_width = max(2 * math.pi, _MAX_DEADBANDS_PER_WIDTH * gripper.deadband_m)
    if max(-low, high) > max_width or gripper.deadband_m >= high - low:
        return f"{stroke}, but `gripper.deadband_m` is {gripper.deadband_m:g}. {remedy}"
    # A measured home width may lie slightly outside the stroke, and is then clamped.
    margin = high - low
    if home and home.width_m is not None and not low - margin <= home.width_m <= high + margin:
        return f"{stroke}, but `home.width_m` is {home.width_m:g}. {remedy}"
    return None


def _flatten_numbers(value: Any) -> Iterator[float]:
    if isinstance(value, Section | dict):
        value = tuple(dict(value).values())
    if isinstance(value, tuple):
        for item in value:
            yield from _flatten_numbers(item)
    elif value is not None:
        yield value
