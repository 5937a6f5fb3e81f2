"""Generate a joint arm's `limits`, from its URDF and from the observed motion."""

import math
from collections.abc import Mapping

from chronos_policy_ros.autoconfig.context import (
    LEADER,
    CandidateStream,
    DraftContext,
    Keys,
    compute_bounds,
    pad_range,
)
from chronos_policy_ros.autoconfig.urdf import UrdfJoint, is_description_topic, parse_urdf_joints
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.geometry.angles import unwrap_positions

_MARGIN_RAD = 0.3
_OVERTRAVEL_MARGIN_RAD = 0.02
_HAND_SPEED_RAD_PER_S, _HAND_ACCELERATION_RAD_PER_S2 = 2.5, 20
# Hobby servos lag by up to 0.2 s, and sag by up to 0.1 rad.
_SERVO_LIMITS = {"distance_rad": 0.5, "following_rad": 0.15}


def find_urdf_joints(context: DraftContext, state: CandidateStream) -> dict[str, UrdfJoint]:
    """Return the joints of the URDF that describes the arm of `state`, or {} if none does."""
    texts = {
        topic: sample.messages[-1].data
        for topic, sample in context.samples.items()
        if is_description_topic(topic, sample.message_type) and not LEADER.search(topic)
    }
    if context.options.urdf:
        texts = {"--urdf": context.options.urdf}
    names = state.keys["names"]
    for source in sorted(texts, key=lambda t: -context.compute_affinity(t, state.topic, names)):
        try:
            joints = parse_urdf_joints(texts[source])
            _check_urdf_joints(joints, state)
        except ChronosError as error:
            if context.options.urdf:
                raise ChronosError(f"--urdf: {error}") from error
            context.notes.append(f"{source} is not used for {state.topic}: {error}")
            continue
        return joints
    return {}


def _check_urdf_joints(joints: Mapping[str, UrdfJoint], state: CandidateStream) -> None:
    for name, low, high in zip(
        state.keys["names"], *compute_bounds(state.signal.values), strict=True
    ):
        if name not in joints:
            raise ChronosError(f"it has no joint {name}. Pass this arm's URDF as --urdf.")
        lower, upper = joints[name].position_range or (-math.inf, math.inf)
        if low < lower - _MARGIN_RAD or high > upper + _MARGIN_RAD:
            raise ChronosError(
                f"{name} was seen from {low:.3g} to {high:.3g} rad, but its limits are {lower:.3g} "
                f"and {upper:.3g}. Check the arm's calibration, or pass its URDF as --urdf."
            )


def round_inward(low: float, high: float) -> list[float]:
    return [math.ceil(round(1000 * low, 6)) / 1000, math.floor(round(1000 * high, 6)) / 1000]


def generate_joint_ranges(
    context: DraftContext, state: CandidateStream, urdf: Mapping[str, UrdfJoint]
) -> dict[str, list[float]]:
    """Return each joint's range in radians: its URDF limits, or else the padded observed range."""
    readings = state.signal.values
    continuous, wrapped = unwrap_positions(readings)
    (lows, highs), ranges = compute_bounds(continuous), {}
    for column, name in enumerate(state.keys["names"]):
        low, high = lows[column], highs[column]
        if column in wrapped:
            # A run may start on either side of the wrap, and continues from there.
            margin = _MARGIN_RAD + high - low
            values = readings[:, column].tolist()
            ranges[name] = pad_range(min(values), max(values), margin)
            context.notes.append(f"{name} wraps around, so its range spans both sides of the wrap.")
        elif name in urdf and (limits := urdf[name].position_range):
            # An arm may rest slightly beyond its URDF limits, and must be able to start there.
            ranges[name] = round_inward(
                low - _OVERTRAVEL_MARGIN_RAD if low < limits[0] else limits[0],
                high + _OVERTRAVEL_MARGIN_RAD if high > limits[1] else limits[1],
            )
        else:
            ranges[name] = pad_range(low, high, _MARGIN_RAD)
    if urdf:
        context.notes.append(
            "`joint_range_rad` is from the URDF, which knows no table or obstacle. Narrow it to "
            "what your cell allows."
        )
    elif context.is_live:
        context.notes.append(
            f"No URDF describes {state.topic}, so `joint_range_rad` ends {_MARGIN_RAD} rad from "
            "where the arm was. Pass --urdf, or draft from a bag in which it covers the task."
        )
    return ranges


def generate_leader_limits(
    state: CandidateStream, urdf: Mapping[str, UrdfJoint], *, is_servo_arm: bool
) -> Keys:
    """Return the limits under which an arm keeps up with a hand that moves its leader."""
    speeds = {
        name: min(urdf[name].max_velocity if urdf else math.inf, _HAND_SPEED_RAD_PER_S)
        for name in state.keys["names"]
    }
    limits = {
        "speed_rad_per_s": speeds if len(set(speeds.values())) > 1 else min(speeds.values()),
        "acceleration_rad_per_s2": _HAND_ACCELERATION_RAD_PER_S2,
    }
    return limits | _SERVO_LIMITS if is_servo_arm else limits
