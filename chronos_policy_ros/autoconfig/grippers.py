"""Generation of the robot file's gripper sections."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from chronos_policy_ros.autoconfig.context import (
    CandidateStream,
    DraftContext,
    Keys,
    compute_bounds,
)
from chronos_policy_ros.execution.grippers.registry import detect_gripper_class, find_action_types
from chronos_policy_ros.serialization import FLOAT_ARRAY
from chronos_policy_ros.timing.lag_estimation import Signal
from chronos_policy_ros.timing.units import MS

# Robotiq's one driven joint, in its two-finger models. The other five mimic it.
_KNUCKLE = re.compile(r"left_knuckle_joint$|(^|_)(?<!inner_)(?<!outer_)(?<!left_)finger_joint$")
_COMMAND = re.compile(r"target|command|cmd|goal")
_GRIPPER = re.compile(r"grip|hand|finger|robotiq")
_FRANKA = re.compile(r"(.*/(franka|panda|fr3)_gripper)/joint_states")


def infer_gripper_stream(joint_names: Sequence[str]) -> dict[str, Any]:
    """Return `names` and `scale` of the state stream, from the gripper's joint names."""
    if _is_revolute(joint_names):
        driven = [name for name in joint_names if _KNUCKLE.search(name)] or joint_names
        return {"names": [driven[0]], "scale": 1}
    return {"names": list(joint_names[:1]), "scale": min(len(joint_names), 2)}


def infer_gripper_section(
    joint_names: Sequence[str], types: Mapping[str, str]
) -> dict[str, Any] | None:
    """Return the section without `state`, or None if no action or topic in `types` commands it."""
    scale = infer_gripper_stream(joint_names)["scale"]
    keys: dict[str, Any] = {"width_m": [0, 0.08]}
    if _is_revolute(joint_names):
        keys = {"width_m": [0, 0.8], "deadband_m": 0.02}
    actions = find_action_types(types)
    names = [name for name in sorted(actions) if detect_gripper_class(name, {name: actions[name]})]
    # A bag rarely contains an action's topics.
    names += [f"{match[1]}/gripper_action" for match in map(_FRANKA.fullmatch, types) if match]
    names = [name for name in names if not name.endswith("/grasp")]
    if names:
        return {"action": names[0], "command_scale": 1 / scale, **keys}
    for topic in sorted(types, key=lambda topic: (not _GRIPPER.search(topic), topic)):
        gripper_class = detect_gripper_class(topic, types)
        if gripper_class is None or not _COMMAND.search(topic):
            continue
        if not gripper_class.uses_joint_position:
            return {"topic": topic, **keys}
        if types[topic] == FLOAT_ARRAY and _GRIPPER.search(topic):
            return {"topic": topic, "topic_type": "array", "command_scale": 1 / scale, **keys}
    return None


def _is_revolute(joint_names: Sequence[str]) -> bool:
    return any("knuckle" in name or name == "finger_joint" for name in joint_names)


_PLACEHOLDER_ACTION = "/name_the_gripper_action"
_MAX_WIDTH_M = 0.25
"""A larger reading is an angle or a fraction, not a width."""
_MAX_ANGLE_RAD = math.pi / 2
_MIN_MOTION = 0.002
_SAME_UNIT_RATIO = 1.5


def generate_gripper(
    context: DraftContext, fingers: CandidateStream, names: list[str], types: Mapping[str, str]
) -> tuple[CandidateStream, Keys | None]:
    """Return the stream of the finger joints `names`, and the section without `state`.

    The section is None if the gripper has no known commands and did not move.
    """
    keys = {**fingers.keys, **infer_gripper_stream(names)}
    if "indices" in keys:
        keys["indices"] = [fingers.keys["indices"][fingers.keys["names"].index(keys["names"][0])]]
    state = context.read("gripper", keys)
    section = infer_gripper_section(names, types)
    # Two fingers' positions add up to a width, but two angles do not.
    if keys["scale"] != 1 and np.abs(compute_bounds(state.signal.values)).max() > _MAX_WIDTH_M:
        state = context.read("gripper", {**keys, "scale": 1})
        section = section and {**section, "command_scale": 1}
    low, high = (float(bound[0]) for bound in compute_bounds(state.signal.values))
    if section and (commands := context.read_numbers(section.get("topic", ""))):
        section = _infer_scale(context, section, commands, state.signal)
        if section:
            commanded = commands.values / section.get("command_scale", 1)
            low, high = min(low, float(commanded.min())), max(high, float(commanded.max()))
    if section is None and high - low < _MIN_MOTION:
        context.notes.append(
            "The gripper has no known commands and did not move. Add its `gripper`."
        )
        return state, None
    if section is None:
        section = {"action": _PLACEHOLDER_ACTION, "width_m": [0, 0.08]}
        context.notes.append(
            f"Replace {_PLACEHOLDER_ACTION} by the gripper's `action` or `topic`. Until then "
            "its labels are its measured position."
        )
    default_low, default_high = section["width_m"]
    if low < default_low - _MIN_MOTION or high > default_high + _MIN_MOTION:
        section["width_m"] = [min(round(low, 3), 0), max(round(high, 3), 0)]
    context.notes.append(
        f"The gripper was seen from {low:.3g} to {high:.3g}. Make `width_m` its whole stroke, in "
        "that unit."
    )
    return state, section


def _infer_scale(
    context: DraftContext, section: Keys, commands: Signal, states: Signal
) -> Keys | None:
    """Return `section` with the observed `command_scale`, or None if the commands are unusable."""
    topic = section["topic"]
    if commands.values.shape[1] != 1:
        context.notes.append(f"{topic} is not used: a gripper's command must be one number.")
        return None
    # A command holds until the next, and is compared with the state just before that.
    settled_ns = np.append(commands.times_ns[1:], states.times_ns[-1] + MS)
    commanded, reached = commands.values[:, 0], states.interpolate(settled_ns)[:, 0]
    if np.ptp(commanded) == 0 or np.ptp(reached) < _MIN_MOTION:
        return section
    # The first command may be left over from the previous episode.
    if (commanded[1:] - commanded[1:].mean()) @ reached[1:] < -_MIN_MOTION * np.ptp(commanded) / 4:
        context.notes.append(
            f"{topic} is not used: it increases as the gripper's position decreases. Make it "
            "command that position."
        )
        return None
    scale = float(np.abs(commanded).max() / np.abs(reached).max())
    assumed = section.get("command_scale", 1)
    # A joint that closes on an object stops short of its command.
    max_position = float(section["width_m"][1])
    if np.abs(reached).max() > _MAX_WIDTH_M:
        max_position = _MAX_ANGLE_RAD
    stopped_short = scale > assumed and np.abs(commanded).max() <= assumed * max_position
    if stopped_short or abs(math.log(scale / assumed)) < math.log(_SAME_UNIT_RATIO):
        return section
    context.notes.append(
        f"{topic} is in another unit than the gripper's state. Check `command_scale`."
    )
    return {**section, "command_scale": float(f"{scale:.3g}")}
