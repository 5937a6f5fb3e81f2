"""Validates a chunk before any of its actions is followed."""

from contextlib import suppress

import numpy as np

from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.geometry.actions import ActionSpace
from chronos_policy_ros.messages import ActionChunk
from chronos_policy_ros.sensors.decoding import QUATERNION_TOLERANCE
from chronos_policy_ros.timing.conditions import parse_timing_condition
from chronos_policy_ros.timing.units import MS, SECOND, to_ns

_MAX_AHEAD_NS = 3 * SECOND
# No position or stiffness comes near this, and products of larger numbers would overflow.
_MAX_VALUE = 1e9


def validate_chunk(chunk: ActionChunk, space: ActionSpace, now_ns: int) -> str | None:
    """Return what makes `chunk` unusable, as the object of "the policy server sent", or None."""
    sizes = len(chunk.actions), len(chunk.leads_ns)
    if chunk.horizon < 2 or sizes != (chunk.horizon * space.width, 2 * len(space.arms)):
        return "actions of another shape than the robot file's"
    if len(chunk.streams) != len(chunk.capture_ns):
        return "another number of capture times than of streams"
    if not np.abs(chunk.actions).max() < _MAX_VALUE:
        return "NaN, infinity or a huge number"
    ahead_ns = max(chunk.first_action_ns, chunk.request_ns) - now_ns
    lead_ns = max(map(abs, chunk.leads_ns.tolist()))
    if not MS <= chunk.period_ns <= SECOND or max(ahead_ns, lead_ns) > _MAX_AHEAD_NS:
        return "impossible action times"
    for arm, actions in space.split(chunk.rows):
        for columns in arm.quaternion_slices:
            norms = np.linalg.norm(actions[:, columns], axis=1)
            if np.abs(norms - 1).max() > QUATERNION_TOLERANCE:
                return "a quaternion far from unit length"
    return None


def find_stale_input(chunk: ActionChunk, robot: Robot, timing: str) -> str | None:
    """Return an error if a stream was stale at the model, allowing for the injected `timing`."""
    for name, capture_ns in zip(chunk.streams, chunk.capture_ns.tolist(), strict=True):
        stream = robot.streams.get(name)
        if stream is None:
            continue
        age_ns = chunk.request_ns - capture_ns
        if age_ns <= to_ns(stream.max_age_s):
            continue
        injected_s = 0.0
        with suppress(ChronosError):
            condition = parse_timing_condition(timing)
            injected_s = (
                1 / condition.get_rate_hz(stream.modality)[0] + condition.max_delivery_delay_s
            )
        if age_ns > to_ns(stream.max_age_s + injected_s):
            return (
                f"{name}: the newest sample that the model saw was {age_ns / MS:.0f} ms old, and "
                f"`max_age_s` allows {1000 * stream.max_age_s:.0f} ms. Check the network between "
                "the sensor nodes and the policy server."
            )
    return None
