"""Tell the measured joint states from their copies and from commands of the same message type."""

import re
from collections.abc import Sequence
from itertools import permutations
from posixpath import dirname

import numpy as np

from chronos_policy_ros.autoconfig.context import (
    COMMAND,
    CandidateStream,
    DraftContext,
    Keys,
    sample_lagged_states,
)
from chronos_policy_ros.autoconfig.controllers import infer_controller_section
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.geometry.angles import compute_wrapped_error
from chronos_policy_ros.geometry.joint_matching import match_by_distance
from chronos_policy_ros.sensors.joints import FINGER_JOINT_PATTERN, JointStream
from chronos_policy_ros.serialization import FLOAT_ARRAY, JOINT_STATE, TRAJECTORY
from chronos_policy_ros.timing.lag_estimation import Signal, estimate_tracking_lag

FOLLOWER = re.compile(r"follower|puppet|slave")
_NOT_ARM_POSITIONS = re.compile(
    r"veloc|_vel(?![a-z])|effort|torque|current|stiff|damp|gain|wrench|gpio"
    r"|grip|finger|robotiq|hand(?![a-z])"
)
_MAX_COPY_ERROR_RAD = 0.15
_MIN_MOTION_RAD = 0.3
_MIN_ARM_JOINTS = 3
# A node that republishes the driver's joint states adds less delay than this.
_MIN_LEAD_MS = 30


def is_finger(context: DraftContext, name: str) -> bool:
    if context.options.gripper_joints:
        return name in context.options.gripper_joints
    return bool(FINGER_JOINT_PATTERN.search(name))


def select_joints(keys: Keys, names: Sequence[str]) -> Keys:
    selected = {**keys, "names": list(names)}
    if "indices" in keys:
        selected["indices"] = [keys["indices"][keys["names"].index(name)] for name in names]
    return selected


def propose_all_joints(context: DraftContext, topic: str) -> Keys | None:
    """Return the keys of a stream with a JointState topic's arm joints, followed by its fingers."""
    if topic not in context.samples:
        return None
    parts = [proposal.keys for proposal in JointStream.drafts(topic, context.samples)]
    if not parts:
        return None
    lists = {
        key: [item for part in parts for item in part[key]]
        for key in ("names", "indices")
        if key in parts[0]
    }
    return parts[0] | lists


def may_carry_arm_positions(topic: str) -> bool:
    return not _NOT_ARM_POSITIONS.search(topic)


def find_command_topics(context: DraftContext) -> list[str]:
    """Return the topics on which an arm may take positions, the most likely first."""
    if context.options.command_topics:
        return list(context.options.command_topics)
    topics = context.find_topics(COMMAND, FLOAT_ARRAY, TRAJECTORY)
    if context.is_live:
        states = {stream.topic for stream in context.get_streams("joints")}
        topics += [
            topic
            for topic, subscriber in context.subscribers.items()
            if context.types.get(topic) == JOINT_STATE
            and topic not in states
            and (COMMAND.search(topic) or subscriber.published_topics & states)
        ]
    else:
        # A driver's command topic is in the namespace of its state, and a leader arm's is not.
        upstream = context.upstream_topics
        topics += [topic for topic in upstream if dirname(topic) == dirname(upstream[topic])]
        # On `joint_ctrl`, a Piper's driver reports the commands that it has received.
        named = context.find_topics(COMMAND, JOINT_STATE)
        topics += [topic for topic in named if not topic.endswith("/joint_ctrl")]
    subscribers = context.subscribers
    topics = [
        topic
        for topic in filter(may_carry_arm_positions, topics)
        if topic not in context.options.leader_topics
        and (topic not in subscribers or subscribers[topic].accepts_positions)
    ]
    return sorted(
        topics,
        key=lambda topic: (
            topic in subscribers and not subscribers[topic].is_active,
            infer_controller_section([topic], context.types) is None,
        ),
    )


def drop_duplicate_streams(context: DraftContext) -> None:
    """Of topics with the same joint positions, keep the one that measures the arm."""
    streams = context.get_streams("joints")
    edges = {(a.topic, b.topic) for a, b in permutations(streams, 2) if _precedes(context, a, b)}
    sources = {source for source, _ in edges}
    controllers = context.find_topics(COMMAND, FLOAT_ARRAY, TRAJECTORY)
    # With a controller of another type, a later JointState is a filtered copy of /joint_states.
    has_controller = any(
        topic in context.samples or topic in context.subscribers
        for topic in filter(may_carry_arm_positions, controllers)
    )
    streams.sort(
        key=lambda stream: (
            stream.topic not in context.options.state_topics,
            not FOLLOWER.search(stream.topic),
            stream.topic in sources and not has_controller,
            stream.topic != "/joint_states",
            not stream.topic.endswith("/joint_states"),
            stream.topic in sources,
        )
    )
    originals: list[CandidateStream] = []
    for stream in streams:
        topic = stream.topic
        copies = (
            other
            for other in originals
            if (topic, other.topic) in edges or _is_copy(context, stream, other)
        )
        original = None if topic in context.options.state_topics else next(copies, None)
        if original is None:
            originals.append(stream)
            continue
        context.drop(stream)
        for gripper in context.get_streams("gripper"):
            if gripper.topic == topic and len(context.get_streams("gripper")) > 1:
                context.drop(gripper)
        relation = "duplicates"
        if (topic, original.topic) in edges:
            context.upstream_topics[topic], relation = original.topic, "precedes"
        context.notes.append(
            f"{topic} is left out of the model's inputs: it {relation} {original.topic}. If it "
            f"measures the arm, pass --state {topic}, and any command topic as --command."
        )


def _precedes(context: DraftContext, stream: CandidateStream, other: CandidateStream) -> bool:
    """Return whether `other` results from `stream`, by their lag or else by the ROS graph."""
    if _is_leading(stream, other):
        return True
    if not _feeds(context, stream, other) or _is_leading(other, stream):
        return False
    if _feeds(context, other, stream) and not context.options.state_topics:
        raise ChronosError(
            f"{stream.topic} and {other.topic} each go to a node that publishes the other, so "
            "either may be the command. Move the arm meanwhile, or pass --state and --command."
        )
    return True


def _feeds(context: DraftContext, stream: CandidateStream, other: CandidateStream) -> bool:
    subscriber = context.subscribers.get(stream.topic)
    has_common_joints = not set(stream.keys["names"]).isdisjoint(other.keys["names"])
    return (
        subscriber is not None and other.topic in subscriber.published_topics and has_common_joints
    )


def _is_leading(stream: CandidateStream, other: CandidateStream) -> bool:
    pair = _align_joints(stream, other, 2 * _MAX_COPY_ERROR_RAD)
    lag = estimate_tracking_lag([pair]) if pair else None
    return lag is not None and lag.lag_ms >= _MIN_LEAD_MS


def _align_joints(
    stream: CandidateStream, other: CandidateStream, max_error_rad: float
) -> tuple[Signal, Signal] | None:
    """Return the matching columns of both signals, or None unless they may be one arm's."""
    topics = stream.topic, other.topic
    sides = {side for topic in topics for side in re.findall("left|right", topic)}
    are_followers = all(map(FOLLOWER.search, topics)) and len(set(map(dirname, topics))) == 2
    if len(sides) == 2 or are_followers:
        return None
    values = [stream.signal.values, sample_lagged_states(stream.signal, other.signal)]
    narrow, wide = (0, 1) if values[0].shape[1] <= values[1].shape[1] else (1, 0)
    indices = match_by_distance(values[narrow], values[wide], compute_wrapped_error).indices
    is_close = compute_wrapped_error(values[narrow] - values[wide][:, indices]) <= max_error_rad
    # One joint may be an unnamed gripper, which stalls.
    if is_close.sum() < max(len(is_close) - 1, min(len(is_close), _MIN_ARM_JOINTS)):
        return None
    columns = {narrow: np.flatnonzero(is_close), wide: np.array(indices)[is_close]}
    first, second = (
        Signal(signal.times_ns, signal.values[:, columns[index]])
        for index, signal in enumerate((stream.signal, other.signal))
    )
    return first, second


def _is_copy(context: DraftContext, stream: CandidateStream, other: CandidateStream) -> bool:
    names, other_names = set(stream.keys["names"]), set(other.keys["names"])
    if len(names) > len(other_names):
        return False
    pair = _align_joints(stream, other, _MAX_COPY_ERROR_RAD)
    pair = pair or _align_joints(other, stream, _MAX_COPY_ERROR_RAD)
    if pair is None:
        return False
    if np.ptp(pair[1].values, axis=0).max() > _MIN_MOTION_RAD:
        return True
    # Two arms at rest in one posture also have equal positions.
    has_same_source = other.topic == "/joint_states" or any(
        {stream.topic, other.topic} <= subscriber.published_topics
        and dirname(stream.topic) == dirname(other.topic)
        and np.array_equal(stream.signal.values[-1], other.signal.values[-1])
        for subscriber in context.subscribers.values()
    )
    return has_same_source and names <= other_names
