"""Pair leader arms with their followers, and generate `operator` and `commands` from them."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from chronos_policy_ros.autoconfig.command_gripper import (
    fit_gripper_mapping,
    has_gripper_motion,
    read_joint,
)
from chronos_policy_ros.autoconfig.context import (
    COMMAND,
    LEADER,
    ArmDraft,
    CandidateStream,
    DraftContext,
    Keys,
)
from chronos_policy_ros.autoconfig.joint_order import (
    JointMatch,
    match_joints,
    select_columns,
    select_match,
)
from chronos_policy_ros.autoconfig.joint_topics import (
    FOLLOWER,
    is_finger,
    may_carry_arm_positions,
    propose_all_joints,
    select_joints,
)
from chronos_policy_ros.sensors.joints import RADIANS_PER
from chronos_policy_ros.serialization import JOINT_STATE

_ROLE = re.compile(f"(?:{LEADER.pattern}|{FOLLOWER.pattern})|[_/]")


class LeaderPair(NamedTuple):
    leader: CandidateStream
    """All of the leader's joints."""
    leader_names: list[str]
    """The leader's joint for each of `match.names`."""
    match: JointMatch
    is_device: bool
    """Whether a hand moves it. Another topic may echo the commands, so it only gives labels."""

    def get_leader_name(self, joint: str) -> str | None:
        return dict(zip(self.match.names, self.leader_names, strict=True)).get(joint)

    def covers(self, topic: str, joints: Sequence[str]) -> bool:
        return topic == self.match.state.topic and set(joints) <= set(self.match.names)


def find_leader_pairs(
    context: DraftContext, followers: Sequence[CandidateStream], used_topics: Sequence[str]
) -> list[LeaderPair]:
    """Return at most one leader per joint. `used_topics` are the controllers' topics."""
    candidates = []
    for leader, is_device in _read_leaders(context, used_topics):
        pairs = [_pair_joints(context, leader, follower, is_device) for follower in followers]
        pairs_by_topic = {pair.match.state.topic: pair for pair in pairs if pair}
        if not pairs_by_topic:
            if is_device:
                context.notes.append(_describe_mismatch(leader.topic))
            continue
        match = select_match(context, leader.topic, [p.match for p in pairs_by_topic.values()])
        if match is None or match.is_tracked is False:
            context.notes.append(_describe_mismatch(leader.topic))
        elif is_device or match.is_tracked:
            candidates.append(pairs_by_topic[match.state.topic])
    candidates.sort(
        key=lambda pair: (
            not pair.is_device,
            not pair.match.is_tracked,
            -context.compute_affinity(pair.leader.topic, pair.match.state.topic),
        )
    )
    selected: list[LeaderPair] = []
    for pair in candidates:
        topic, joint = pair.match.state.topic, pair.match.arm_joints[0]
        if not any(other.covers(topic, [joint]) for other in selected):
            selected.append(pair)
        elif pair.is_device:
            context.notes.append(
                f"{topic} has another leader. For this, pass --leader {pair.leader.topic}."
            )
    return selected


def _describe_mismatch(topic: str) -> str:
    return (
        f"No arm tracks {topic}, so it is no `operator`. If it has other signs or zeros, name it "
        "in `operator.commands` or `commands` with a `scale` and an `offset`."
    )


def _read_leaders(
    context: DraftContext, used_topics: Sequence[str]
) -> Iterator[tuple[CandidateStream, bool]]:
    """Yield each JointState that may lead an arm, and whether it is a teleoperation device."""
    flagged = context.options.leader_topics
    commands = [*context.upstream_topics, *context.find_topics(COMMAND, JOINT_STATE)]
    # A device's state comes before a command to the device.
    for topic in sorted(context.samples, key=lambda topic: topic in commands):
        if context.samples[topic].message_type != JOINT_STATE:
            continue
        keys = propose_all_joints(context, topic)
        if keys is None or not (topic in flagged or may_carry_arm_positions(topic)):
            continue
        is_device = topic in flagged if flagged else bool(LEADER.search(topic))
        if leader_joints := list(filter(LEADER.search, keys["names"])):
            keys, is_device = select_joints(keys, leader_joints), is_device or not flagged
        if topic in context.options.state_topics and topic not in flagged:
            continue
        is_candidate = is_device or (topic in commands and topic not in used_topics)
        if is_candidate and (leader := context.read_commands("joints", keys)):
            yield leader, is_device


def _pair_joints(
    context: DraftContext, leader: CandidateStream, follower: CandidateStream, is_device: bool
) -> LeaderPair | None:
    """Match the leader's joints by name, and by position if that fails."""
    names = leader.keys["names"]
    by_stem = {_ROLE.sub("", name): name for name in follower.keys["names"]}
    same_names = {name: by_stem[s] for name in names if (s := _ROLE.sub("", name)) in by_stem}
    arm_names = [name for name in names if not is_finger(context, name)]

    def match_columns(leader_names: list[str], joints: list[str]) -> LeaderPair | None:
        signal = select_columns(leader.signal, [names.index(name) for name in leader_names])
        match = match_joints(context, signal, follower, joints, units=["rad"])
        return LeaderPair(leader, leader_names, match, is_device) if match else None

    by_name = None
    if "indices" not in leader.keys and 2 * len(same_names.keys() & arm_names) > len(arm_names):
        by_name = match_columns(list(same_names), list(same_names.values()))
    if not arm_names or (by_name and by_name.match.is_tracked is not False):
        return by_name
    by_position = match_columns(arm_names, [])
    # At rest, similar positions under other names may be a coincidence.
    if by_position and by_position.match.is_tracked and by_position.match.is_order_certain:
        return by_position
    return by_name


def get_leader_gripper(
    context: DraftContext, pair: LeaderPair, joint: str, arm_joints: Sequence[str]
) -> str | None:
    """Return the leader's joint that drives the gripper `joint` of the arm with `arm_joints`."""
    fingers = (name for name in pair.leader.keys["names"] if is_finger(context, name))
    leader_joints = list(filter(None, map(pair.get_leader_name, arm_joints)))
    candidates = iter(context.sort_fingers(fingers, leader_joints))
    return pair.get_leader_name(joint) or next(candidates, None)


def generate_leader_sources(
    context: DraftContext, pair: LeaderPair, arm: ArmDraft, gripper: Keys
) -> Keys:
    """Return `commands`, and `gripper_commands` unless `commands` implies it."""
    joints = arm.state.keys["names"]
    names = [str(pair.get_leader_name(joint)) for joint in joints]
    commands = _build_source(pair.leader, names, joints)
    if pair.leader.keys.get("unit", "rad") != "rad":
        commands["scale"] = RADIANS_PER[pair.leader.keys["unit"]]
    if not gripper:
        return {"commands": commands}
    source = _generate_gripper_source(context, pair, gripper, joints)
    is_implied = "command_index" in gripper and gripper.get("command_scale", 1) == 1
    plain = {"topic": pair.leader.topic, "type": JOINT_STATE}
    if is_implied and source == commands == plain:
        return {"commands": commands}
    if source:
        return {"commands": commands, "gripper_commands": source}
    context.notes.append(
        f"No joint of {pair.leader.topic} is known to drive the gripper. Add `gripper_commands`, "
        "or draft from a bag in which it opens and closes."
    )
    # With `names`, the source does not drive the gripper.
    return {"commands": _build_source(pair.leader, names, []) | commands}


def _build_source(leader: CandidateStream, names: list[str], joints: Sequence[str]) -> Keys:
    source: Keys = {"topic": leader.topic, "type": JOINT_STATE}
    if "indices" in leader.keys:
        source["indices"] = select_joints(leader.keys, names)["indices"]
    elif names != list(joints):
        source["names"] = names
    return source


def _generate_gripper_source(
    context: DraftContext, pair: LeaderPair, gripper: Keys, arm_joints: Sequence[str]
) -> Keys | None:
    state = gripper["state"]
    (joint,) = state.keys["names"]
    name = get_leader_gripper(context, pair, joint, arm_joints)
    if name is None:
        return None
    trigger = read_joint(context, pair.leader.keys, name)
    commands = gripper.get("commands")
    reference = commands if commands and has_gripper_motion(commands) else state.signal
    source = _build_source(pair.leader, [name], [joint])
    if not has_gripper_motion(trigger) or not has_gripper_motion(reference):
        # Without motion, only the same joint of the same model is known to have the same unit.
        low, high = gripper["width_m"]
        is_plausible = np.abs(trigger.values - (low + high) / 2).max() <= high - low
        is_same_joint = _ROLE.sub("", name) == _ROLE.sub("", joint) and state.keys["scale"] == 1
        return (
            source if is_same_joint and (is_plausible or not has_gripper_motion(trigger)) else None
        )
    mapping = fit_gripper_mapping(trigger, reference, may_stall=reference is state.signal)
    if mapping is None:
        return None
    if mapping != (1, 0):
        source |= {"scale": mapping[0], "offset": mapping[1]}
        context.notes.append(
            f"{name} on {pair.leader.topic} has another range than the gripper. Check the "
            "`scale` and `offset` of `gripper_commands`."
        )
    return source
