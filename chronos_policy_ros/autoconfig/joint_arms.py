"""Generate the sections of arms that are commanded by joint positions."""

import re
from collections.abc import Sequence

import numpy as np

from chronos_policy_ros.autoconfig import leaders
from chronos_policy_ros.autoconfig.command_gripper import (
    generate_command_gripper,
    get_joint_keys,
    read_joint,
)
from chronos_policy_ros.autoconfig.context import (
    LEADER,
    PLACEHOLDER_TOPIC,
    ArmDraft,
    CandidateStream,
    DraftContext,
    Keys,
)
from chronos_policy_ros.autoconfig.grippers import infer_gripper_section
from chronos_policy_ros.autoconfig.joint_limits import (
    find_urdf_joints,
    generate_joint_ranges,
    generate_leader_limits,
)
from chronos_policy_ros.autoconfig.joint_order import (
    JointMatch,
    match_joints,
    select_columns,
    select_match,
    sort_base_to_tool,
)
from chronos_policy_ros.autoconfig.joint_topics import (
    FOLLOWER,
    find_command_topics,
    is_finger,
    propose_all_joints,
    select_joints,
)
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.sensors.joints import FINGER_JOINT_PATTERN, JointStream
from chronos_policy_ros.serialization import FLOAT_ARRAY, JOINT_STATE, TRAJECTORY
from chronos_policy_ros.timing.lag_estimation import Signal
from chronos_policy_ros.timing.units import SECOND

_PRESETS = {TRAJECTORY: "joint_trajectory", JOINT_STATE: "joint_state"}
# Small arms, whose command includes the gripper, are on a serial bus that is no faster.
_SERVO_RATE_HZ = 100


def _split_sides(match: JointMatch) -> list[JointMatch]:
    """Return one match per arm if the joints are those of a left and a right arm."""
    sides = [
        [name for name in match.names if re.search(side, name, re.I)] for side in ("left", "right")
    ]
    parts = [
        match._replace(names=names, grippers=[name for name in match.grippers if name in names])
        for names in sides
    ]
    is_partition = sorted(parts[0].arm_joints + parts[1].arm_joints) == sorted(match.arm_joints)
    return parts if is_partition and all(part.arm_joints for part in parts) else [match]


def _describe_missing_gripper(state: CandidateStream) -> str:
    return f"If one of the joints on {state.topic} is a gripper, pass --gripper JOINT."


class JointArmDrafter:
    """Finds each arm's measured joints, its controller and its leader."""

    def __init__(self, context: DraftContext) -> None:
        self._context = context
        self._followers = [
            self._read_follower(stream)
            for stream in context.get_streams("joints")
            if stream.topic in (context.options.state_topics or [stream.topic])
        ]
        self._topics = find_command_topics(context)
        self._arms: list[ArmDraft] = []
        self._pairs: list[leaders.LeaderPair] = []

    def add_commanded_arms(self) -> bool:
        """Add an arm for each topic whose commands some joints track. Return whether any is."""
        context = self._context
        for topic in self._topics:
            if topic not in context.samples:
                continue
            commands, names = self._read_commands(topic)
            matches = [
                match_joints(context, commands, f, names) for f in self._followers if commands
            ]
            candidates = [match for match in matches if match and match.is_consistent]
            if not commands or not candidates:
                context.notes.append(
                    f"{topic} is not used: no joints track it, in any order, in radians or in "
                    "degrees. Check its signs and offsets, and that it holds positions. Name any "
                    "gripper in it with --gripper."
                )
                continue
            match = select_match(context, topic, candidates)
            if match is None or (not match.is_tracked and self._has_closer_topic(topic, match)):
                context.notes.append(
                    f"{topic} is not used: by its name it commands another arm, and no motion "
                    "shows otherwise. To use it, pass it as --command, with its --state."
                )
            elif self._is_assigned(match):
                context.notes.append(
                    f"{topic} commands the same joints as the arm's controller. To use it "
                    f"instead, pass --command {topic}."
                )
            else:
                self._add_arm(match, topic, commands)
        return bool(self._arms)

    def finish_arms(self) -> list[ArmDraft]:
        """Add the arms whose controllers were idle, and return all arms."""
        context = self._context
        used_topics = [arm.keys["controller"]["topic"] for arm in self._arms]
        self._pairs = leaders.find_leader_pairs(context, self._followers, used_topics)
        for pair in self._pairs:
            for match in _split_sides(pair.match):
                if not self._is_assigned(match):
                    self._add_idle_arm(match, pair)
        ranked = sorted(
            self._followers,
            key=lambda stream: (
                not (FOLLOWER.search(stream.topic) or stream.topic == "/joint_states")
            ),
        )
        for follower in ranked:
            joints = [name for name in follower.keys["names"] if not is_finger(context, name)]
            match = JointMatch(follower, joints, [])
            is_required = not self._arms or follower.topic in context.options.state_topics
            if is_required and not self._is_assigned(match):
                self._add_idle_arm(match, None)
        for arm in self._arms:
            self._replace_streams(arm.state)
        return self._arms

    def generate_leader_keys(self, arm: ArmDraft, gripper: Keys) -> Keys:
        """Return the keys that depend on the arm's leader: labels, operator and limits."""
        context, topic = self._context, arm.keys["controller"]["topic"]
        has_commands = not topic.startswith(PLACEHOLDER_TOPIC) and topic not in context.silent
        pairs = (p for p in self._pairs if p.covers(arm.state.topic, arm.state.keys["names"]))
        pair = next(pairs, None)
        if pair is None:
            return {} if has_commands else {"labels": "measured"}
        leader_topic = pair.leader.topic
        if leader_topic == topic:
            context.notes.append(
                f"The arm takes its commands directly from {topic}. To teleoperate through the "
                "executor, remap the arm's subscription to another topic, and run `init` again."
            )
            return {}
        if has_commands and not pair.is_device:
            context.notes.append(f"If a hand moves {leader_topic}, pass --leader {leader_topic}.")
            return {}
        sources = leaders.generate_leader_sources(context, pair, arm, gripper)
        keys = {} if has_commands else {key: dict(value) for key, value in sources.items()}
        # An arm that takes degrees cannot be driven.
        if not pair.is_device or JointStream(**arm.state.keys).radians_per_command != 1:
            return keys
        self._describe_operator(arm, pair, has_gripper=bool(gripper))
        urdf = find_urdf_joints(context, arm.state)
        limits = generate_leader_limits(arm.state, urdf, is_servo_arm=arm.gripper is not None)
        return keys | {
            "operator": {**sources, "mode": "absolute"},
            "limits": arm.keys["limits"] | limits,
        }

    def _describe_operator(
        self, arm: ArmDraft, pair: leaders.LeaderPair, *, has_gripper: bool
    ) -> None:
        notes = self._context.notes
        notes.append(
            "The speed limits suit a hand on the leader arm. Lower them if your cell requires it."
        )
        if arm.keys["controller"]["topic"] in self._context.samples:
            notes.append(
                "The executor follows the leader itself (press t in `chronos record`), so stop "
                "the node that relays it to the controller."
            )
        if not pair.match.is_tracked:
            notes.append(
                f"{pair.leader.topic} was paired with {arm.state.topic} by joint names alone. "
                "Check that both report the same positions in the same posture."
            )
        if not has_gripper:
            notes.append(_describe_missing_gripper(arm.state))

    def _read_follower(self, stream: CandidateStream) -> CandidateStream:
        """Return `stream` with the fingers on its topic, which its controller may also command."""
        context, keys = self._context, stream.keys
        names = sort_base_to_tool(keys["names"])
        for gripper in context.get_streams("gripper"):
            if gripper.topic == stream.topic:
                names += gripper.keys["names"]
        return context.read("joints", select_joints(keys, names))

    def _read_commands(self, topic: str) -> tuple[Signal | None, Sequence[str]]:
        """Return a topic's commands, and the joints of its columns if they are known."""
        context = self._context
        sample = context.samples[topic]
        if sample.message_type == FLOAT_ARRAY:
            commands = context.read_numbers(topic)
            return commands, self._get_known_joints(topic, self._followers, commands)
        if sample.message_type == JOINT_STATE:
            keys = propose_all_joints(context, topic)
            if keys is None:
                return None, ()
            # A driver may read the joints by index, so the message's order is kept.
            order = max((message.name for message in sample.messages), key=len)
            names = sorted(
                keys["names"], key=lambda n: order.index(n) if n in order else len(order)
            )
            keys = select_joints(keys, names)
            stream = context.read_commands("joints", keys | {"unit": "rad"})
            return stream.signal if stream else None, () if "indices" in keys else names
        names = list(max(reversed(sample.messages), key=lambda m: len(m.joint_names)).joint_names)
        points: dict[int, Sequence[float]] = {}
        for message, arrival_ns in zip(sample.messages, sample.arrivals_ns, strict=False):
            if list(message.joint_names) != names:
                continue
            while points and next(reversed(points)) > arrival_ns:
                points.popitem()
            for point in message.points:
                offset = point.time_from_start
                if len(point.positions) == len(names) and np.isfinite(point.positions).all():
                    points[arrival_ns + offset.sec * SECOND + offset.nanosec] = point.positions
        if not points or not names:
            return None, ()
        return Signal(np.array(list(points)), np.array(list(points.values()))), names

    def _get_known_joints(
        self, topic: str, followers: Sequence[CandidateStream], commands: Signal | None = None
    ) -> Sequence[str]:
        """Return the joints of `topic` according to its controller or to --joints, or ()."""
        context = self._context
        if topic in context.subscribers and context.subscribers[topic].joints:
            return context.subscribers[topic].joints
        orders = [
            order
            for order in context.options.joint_orders
            if any(set(order) <= set(follower.keys["names"]) for follower in followers)
            and (commands is None or len(order) == commands.values.shape[1])
        ]
        index = context.options.get_arm_index(topic)
        if index is not None and len(orders) == len(context.options.command_topics):
            return orders[index]
        return max(orders, key=lambda order: context.compute_affinity(topic, "", order), default=())

    def _has_closer_topic(self, topic: str, match: JointMatch) -> bool:
        """Return whether another active controller is named more like the arm of `match`."""
        context = self._context
        scores = {
            other: context.compute_affinity(other, match.state.topic, match.arm_joints)
            for other in self._topics
            if other not in context.subscribers or context.subscribers[other].is_active
        }
        return topic in scores and scores[topic] < max(scores.values())

    def _is_assigned(self, match: JointMatch) -> bool:
        return any(
            arm.state.topic == match.state.topic
            and not set(arm.state.keys["names"]).isdisjoint(match.arm_joints)
            for arm in self._arms
        )

    def _add_idle_arm(self, match: JointMatch, pair: leaders.LeaderPair | None) -> None:
        """Add the arm with the joints of `match`, whose controller received no usable commands."""
        context, follower = self._context, match.state
        topic = context.select_idle_topic(self._find_idle_topics(match))
        message_type = context.types.get(topic)
        names = list(self._get_known_joints(topic, [follower]))
        if names:
            match = JointMatch(
                follower, names, [name for name in names if is_finger(context, name)]
            )
        else:
            state_names = follower.keys["names"]
            joints = sort_base_to_tool(
                [
                    n
                    for n in state_names
                    if n in match.arm_joints and not FINGER_JOINT_PATTERN.search(n)
                ]
            )
            grippers = context.sort_fingers(
                match.grippers or [name for name in state_names if is_finger(context, name)], joints
            )
            has_own_controller = infer_gripper_section(grippers, context.types) is not None
            if has_own_controller or not (pair or message_type == JOINT_STATE):
                grippers = []
            is_order_certain = message_type in _PRESETS
            match = JointMatch(follower, joints + grippers[:1], grippers[:1])
            match = match._replace(is_order_certain=is_order_certain)
        if topic == PLACEHOLDER_TOPIC and self._arms:
            topic += f"_{len(self._arms) + 1}"
        self._add_arm(match, topic, None, self._read_trigger(match, pair))

    def _read_trigger(self, match: JointMatch, pair: leaders.LeaderPair | None) -> Signal | None:
        if pair is None or len(match.grippers) != 1:
            return None
        name = leaders.get_leader_gripper(self._context, pair, match.grippers[0], match.arm_joints)
        return read_joint(self._context, pair.leader.keys, name) if name else None

    def _find_idle_topics(self, match: JointMatch) -> list[str]:
        """Return the unused topics without messages that may command the joints of `match`."""
        context, topics = self._context, []
        used_topics = [arm.keys["controller"]["topic"] for arm in self._arms]
        for topic in self._topics:
            is_leaders = LEADER.search(topic) and topic not in context.options.command_topics
            if topic in context.samples or topic in used_topics or is_leaders:
                continue
            joints = set(self._get_known_joints(topic, [match.state]) or match.arm_joints)
            owners = [
                match._replace(state=follower, is_tracked=None)
                for follower in self._followers
                if joints <= set(follower.keys["names"])
            ]
            if not owners or joints.isdisjoint(match.arm_joints):
                continue
            owner = select_match(context, topic, owners)
            if owner and owner.state is match.state:
                topics.append(topic)
        subscribers = context.subscribers
        return sorted(
            topics,
            key=lambda topic: (
                not (topic in subscribers and subscribers[topic].is_active),
                -context.compute_affinity(topic, match.state.topic, match.arm_joints),
            ),
        )

    def _add_arm(
        self, match: JointMatch, topic: str, commands: Signal | None, trigger: Signal | None = None
    ) -> None:
        context = self._context
        if not match.is_order_certain:
            self._report_unknown_order(match, topic)
        if len(match.grippers) > 1:
            context.notes.append(
                f"{topic} commands {', '.join(match.grippers)}, but an arm has one gripper, so "
                "all are drafted as arm joints. Choose one with --gripper."
            )
            match = match._replace(grippers=[])
        keys = select_joints(match.state.keys, match.arm_joints)
        if commands and match.unit != keys.get("unit", "rad"):
            keys["command_unit"] = match.unit
        state = context.read("joints", keys)
        urdf = find_urdf_joints(context, state)
        gripper = None
        for name in match.grippers:
            index = match.names.index(name)
            gripper = generate_command_gripper(
                context,
                get_joint_keys(match.state.keys, name),
                index,
                urdf,
                commands=select_columns(commands, [index]) if commands else None,
                trigger=trigger,
            )
            if not is_finger(context, name):
                context.notes.append(f"{name} is drafted as the gripper, since it stalls like one.")
        preset = _PRESETS.get(context.types.get(topic, ""), "forward_position")
        controller = context.generate_controller(topic, preset)
        if gripper and preset == "forward_position":
            controller["rate_hz"] = _SERVO_RATE_HZ
        elif preset == "joint_state" and not gripper:
            context.notes.append(_describe_missing_gripper(state))
        section = {
            "action": "joints",
            "controller": controller,
            "limits": {"joint_range_rad": generate_joint_ranges(context, state, urdf)},
        }
        self._arms.append(ArmDraft(state, section, gripper))

    def _report_unknown_order(self, match: JointMatch, topic: str) -> None:
        """Raise unless a start will compare the order with the controller's parameter `joints`."""
        cause = f"No command shows the order of the joints of {match.state.topic}."
        may_have_parameter = topic.endswith("/commands") and topic not in self._context.subscribers
        if not may_have_parameter and not topic.startswith(PLACEHOLDER_TOPIC):
            raise ChronosError(
                f"{cause} A wrong order on {topic} would move the wrong joints. Pass the "
                f"controller's, as in --joints {','.join(match.names)}."
            )
        self._context.notes.append(f"{cause} Pass the controller's parameter `joints` as --joints.")

    def _replace_streams(self, state: CandidateStream) -> None:
        """Replace the streams that hold any of the joints of `state` by `state`."""
        context = self._context
        for stream in [*context.get_streams("joints"), *context.get_streams("gripper")]:
            if stream.topic == state.topic and set(stream.keys["names"]) & set(state.keys["names"]):
                context.drop(stream)
        context.streams.append(state)
