"""Generate a robot file from the topics of a bag or of the live ROS graph.

Whatever the topics do not determine is listed in notes at the end of the file.
"""

import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any

from pydantic import ValidationError

from chronos_policy_ros.autoconfig import cartesian_arms
from chronos_policy_ros.autoconfig.context import (
    COMMAND,
    PLACEHOLDER_TOPIC,
    ArmDraft,
    CandidateStream,
    DraftContext,
    Keys,
)
from chronos_policy_ros.autoconfig.grippers import generate_gripper
from chronos_policy_ros.autoconfig.inputs import CommandSubscriber, DraftOptions
from chronos_policy_ros.autoconfig.joint_arms import JointArmDrafter
from chronos_policy_ros.autoconfig.joint_topics import drop_duplicate_streams
from chronos_policy_ros.config.base import format_validation_error, suggest_choice
from chronos_policy_ros.config.file import format_yaml
from chronos_policy_ros.config.robot import VERSION, Robot
from chronos_policy_ros.config.streams import TopicMessages
from chronos_policy_ros.data.decoding.command_reader import create_command_readers
from chronos_policy_ros.data.decoding.command_types import COMMAND_TYPES
from chronos_policy_ros.data.decoding.unknown_topics import describe_unknown_topics
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.serialization import (
    FLOAT_ARRAY,
    JOINT_GROUP_COMMAND,
    JOINT_STATE,
    TRAJECTORY,
)

_HEADER = """\
# A draft. Check every line against docs/robot-file.md, then run `chronos doctor`.
# The ranges are the URDF's, or a little beyond where the arm was seen: fit them to your task.
"""
_NOTE_PREFIX, _CONTINUATION_PREFIX = "# - ", "#   "
_IMAGE_TOPIC_SEGMENT = re.compile(
    r"(rgb_?|colou?r_?)?(image)?(_(raw|rect|colou?r|compressed))*|camera|compressed|ffmpeg|foxglove"
)


def generate_robot_file(
    types: Mapping[str, str],
    topic_samples: Mapping[str, TopicMessages],
    subscribers: Mapping[str, CommandSubscriber] | None = None,
    options: DraftOptions | None = None,
    notes: Sequence[str] = (),
) -> str:
    """Return the robot file's text, from all topics' `types` and the sampled messages.

    `subscribers` describes the live graph by topic, and is None for a bag. `notes` are appended.
    """
    options = options or DraftOptions()
    _check_topic_options(options, types, topic_samples)
    context = DraftContext(types, topic_samples, subscribers, options)
    context.notes += notes
    _check_required_sensors(context)
    _check_joint_options(context)
    _drop_redundant_depth(context)
    drop_duplicate_streams(context)
    drafter = JointArmDrafter(context)
    arms = _assign_arm_names(_generate_arms(context, drafter))
    # With several arms, a gripper or force sensor belongs to the arm named in its topic.
    sides = {name: name if len(arms) > 1 else "" for name in arms}
    grippers = {
        name: arm.gripper or _generate_gripper(context, sides[name]) for name, arm in arms.items()
    }
    for name, arm in arms.items():
        if arm.keys["action"] == "joints":
            arm.keys.update(drafter.generate_leader_keys(arm, grippers[name]))
    owners = {id(arm.state): sides[name] for name, arm in arms.items()}
    owners |= {id(keys["state"]): sides[name] for name, keys in grippers.items() if keys}
    streams = _assign_stream_names(context, owners)
    sections = {
        name: _build_arm_section(context, arm, streams, grippers[name], sides[name])
        for name, arm in arms.items()
    }
    keys = {
        name: {key: value for key, value in stream.keys.items() if (key, value) != ("scale", 1)}
        for name, stream in streams.items()
    }
    data = {"version": VERSION, "streams": keys, "arms": sections}
    try:
        robot = Robot.model_validate(data)
    except ValidationError as error:
        raise ChronosError(
            f"These topics give an invalid robot file ({format_validation_error(error, data)}) "
            "Record fewer topics, or start from a file in config/."
        ) from error
    notes = [*context.notes, *robot.motion_errors.values()]
    notes += _describe_unused_commands(context, robot, " ".join(notes))
    return _format_with_notes(data, notes)


def extract_notes(text: str) -> list[str]:
    """Return the notes of a generated robot file: what the user must check or fill in."""
    lines = text.replace(f"\n{_CONTINUATION_PREFIX}", " ").splitlines()
    return [line.removeprefix(_NOTE_PREFIX) for line in lines if line.startswith(_NOTE_PREFIX)]


def _describe_unused_commands(
    context: DraftContext, robot: Robot, existing_notes: str
) -> Iterator[str]:
    """If any labels are measured, yield a note for each command topic that is not used."""
    arms = robot.arms.values()
    if all(
        arm.labels == "commands" and (arm.has_gripper_command_topic or not arm.gripper)
        for arm in arms
    ):
        return
    used = {reader.source.topic for reader in create_command_readers(robot).values()}
    for topic in context.find_topics(COMMAND, *COMMAND_TYPES):
        if topic in context.samples and topic not in used and topic not in existing_notes:
            yield (
                f"{topic} is not used. If it holds the operator's targets, name it and its type, "
                f"{context.types[topic]}, under `commands` or `gripper_commands`."
            )


def _check_topic_options(
    options: DraftOptions, types: Mapping[str, str], samples: Mapping[str, TopicMessages]
) -> None:
    joint_topics = [
        topic
        for topic, sample in samples.items()
        if sample.message_type == JOINT_STATE and sample.messages
    ]
    command_topics = [t for t in types if types[t] in (FLOAT_ARRAY, TRAJECTORY, JOINT_STATE)]
    for flag, topics, choices, expected in (
        ("--state", options.state_topics, joint_topics, "JointState messages"),
        ("--leader", options.leader_topics, joint_topics, "JointState messages"),
        ("--command", options.command_topics, command_topics, "joint positions"),
    ):
        for topic in topics:
            if topic not in choices:
                raise ChronosError(
                    f"{flag}: {topic} has no {expected}. {suggest_choice(topic, choices)}"
                )
    if shared := set(options.state_topics) & set(options.command_topics):
        raise ChronosError(f"{min(shared)} is both --state and --command. Pass it as one of them.")


def _check_joint_options(context: DraftContext) -> None:
    streams = [*context.get_streams("joints"), *context.get_streams("gripper")]
    choices = list(dict.fromkeys(name for stream in streams for name in stream.keys["names"]))
    flags = [("--joints", order) for order in context.options.joint_orders]
    for flag, names in [*flags, ("--gripper", context.options.gripper_joints)]:
        for name in names:
            if name not in choices:
                raise ChronosError(f"{flag}: no joint '{name}'. {suggest_choice(name, choices)}")


def _check_required_sensors(context: DraftContext) -> None:
    required = {"camera": ("camera", "depth"), "pose or joint states": ("pose", "joints")}
    missing = [
        sensor for sensor, names in required.items() if not any(map(context.get_streams, names))
    ]
    if missing:
        topics = ", ".join(list(context.samples)[:20]) or "no sensor topics"
        exclusions = "".join(f" {note}" for note in context.notes if " is left out: " in note)
        raise ChronosError(
            f"Found {topics}, but no {' and no '.join(missing)}. A robot file needs a camera, and "
            f"a pose or joint states. Start their drivers, or name a bag with them.{exclusions}"
            f"{describe_unknown_topics(context.types)}"
        )


def _drop_redundant_depth(context: DraftContext) -> None:
    """Drop depth if there is a colour camera: it costs inference time and is rarely needed."""
    for depth in context.get_streams("depth"):
        if context.get_streams("camera"):
            context.drop(depth)
            context.notes.append(f"{depth.topic} is depth. Add it if the model needs it.")
        else:
            context.notes.append("Set `depth_m` to the nearest and farthest distance that matters.")


def _generate_arms(context: DraftContext, drafter: JointArmDrafter) -> list[ArmDraft]:
    """Choose pose or joint control by the recorded commands, or else by the available topics."""
    options = context.options
    has_joint_flags = bool(options.state_topics or options.command_topics or options.leader_topics)
    arms = [] if has_joint_flags else cartesian_arms.find_commanded_arms(context)
    if not arms and not drafter.add_commanded_arms() and not has_joint_flags:
        cartesian_topics = cartesian_arms.find_target_topics(context)
        cartesian_topics += cartesian_arms.find_twist_topics(context)
        if context.get_streams("pose") and (cartesian_topics or not context.get_streams("joints")):
            arms = [cartesian_arms.generate_uncommanded_arm(context)]
    arms = arms or drafter.finish_arms()
    if not arms:
        raise ChronosError("No topic measures an arm's joints. Pass one as --state.")
    # An arm's pose and its joint positions are redundant as model inputs.
    redundant_type = "pose" if arms[0].state.base_name == "joints" else "joints"
    for stream in context.get_streams(redundant_type)[: len(arms)]:
        context.drop(stream)
    return arms


def _assign_arm_names(arms: list[ArmDraft]) -> dict[str, ArmDraft]:
    """Name each of several arms by a token unique to its topics, such as `left`."""
    if len(arms) == 1:
        return {"arm": arms[0]}
    token_lists = []
    for arm in arms:
        topic = arm.keys["controller"]["topic"]
        if topic.startswith(PLACEHOLDER_TOPIC):
            topic = f"{arm.state.topic} {arm.state.keys['names'][0]}"
        token_lists.append(re.findall(r"[A-Za-z][A-Za-z0-9]*", topic))
    arms_by_name = {}
    for number, (arm, tokens) in enumerate(zip(arms, token_lists, strict=True), 1):
        unique = [token for token in tokens if sum(token in other for other in token_lists) == 1]
        arms_by_name[unique[0] if unique else f"arm_{number}"] = arm
    return arms_by_name


def _generate_gripper(context: DraftContext, side: str) -> Keys:
    """Return the `gripper` section with its stream under `state`, or {} if there is none."""
    for fingers in context.get_streams("gripper"):
        names = fingers.keys["names"]
        if side not in fingers.topic:
            names = [name for name in names if name.startswith(side)]
        if not names or "scale" in fingers.keys:
            continue
        types = {topic: context.types[topic] for topic in context.types if side in topic}
        state, section = generate_gripper(context, fingers, names, types)
        context.streams.append(state)
        return {"state": state, **section} if section else {}
    return {}


def _assign_stream_names(
    context: DraftContext, sides: Mapping[int, str]
) -> dict[str, CandidateStream]:
    """Return the streams by name, sorted by topic, without finger joints that no gripper uses.

    `sides` has the prefix of each arm's streams, by their `id`.
    """
    streams: dict[str, CandidateStream] = {}
    for stream in sorted(context.streams, key=lambda stream: stream.topic):
        if stream.base_name == "gripper" and "scale" not in stream.keys:
            continue
        stem = f"{sides.get(id(stream), '')}_{stream.base_name}".lstrip("_")
        if stream.base_name == "camera":
            stem = _get_camera_name(stream.topic)
        names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
        streams[next(name for name in names if name not in streams)] = stream
    return streams


def _get_camera_name(topic: str) -> str:
    """Return the distinctive part of `topic`, such as `wrist` for /wrist/color/image_raw."""
    segments = [part for part in topic.split("/") if not _IMAGE_TOPIC_SEGMENT.fullmatch(part)]
    words = re.findall(r"[A-Za-z0-9]+", " ".join(dict.fromkeys(segments)))
    name = "_".join(words)[:60].rstrip("_")
    return name if name[:1].isalpha() else "camera"


def _build_arm_section(
    context: DraftContext,
    arm: ArmDraft,
    streams: Mapping[str, CandidateStream],
    gripper: Keys,
    side: str,
) -> Keys:
    names = {id(stream): name for name, stream in streams.items()}
    section = {"action": arm.keys["action"], "state": names[id(arm.state)], **arm.keys}
    wrenches = (name for name, stream in streams.items() if stream.base_name == "wrench")
    if forces := [name for name in wrenches if side in streams[name].topic]:
        section["force"] = forces
    if gripper:
        section["gripper"] = {**gripper, "state": names[id(gripper["state"])]}
        section["gripper"].pop("commands", None)
    if (topic := section["controller"]["topic"]).startswith(PLACEHOLDER_TOPIC):
        context.notes.append(f"Replace {topic} by the controller's, and check its `preset`.")
        if JOINT_GROUP_COMMAND in context.types.values():
            context.notes.append(
                "For Interbotix arms, take `controller` from config/aloha.yaml, and first set the "
                "gripper's mode as that file says."
            )
    if section.get("labels") == "measured":
        context.notes.append(
            "No position commands that the arm tracks were seen, so its measured motion is used "
            "(`labels: measured`). Remove that if your episodes hold the controller's targets."
        )
    return section


def _format_with_notes(data: dict[str, Any], notes: list[str]) -> str:
    text = format_yaml(data, width=200)
    wrapper = textwrap.TextWrapper(
        100, _NOTE_PREFIX, _CONTINUATION_PREFIX, break_long_words=False, break_on_hyphens=False
    )
    # A note may quote driver strings, and YAML forbids control characters even in comments.
    printable = ("".join(filter(str.isprintable, note)) for note in dict.fromkeys(notes))
    if not notes:
        return _HEADER + text
    body = f"{_HEADER}# See the notes at the end.\n{text}"
    bullets = "".join(f"{wrapper.fill(note)}\n" for note in printable)
    return f"{body}\n# To check or fill in:\n{bullets}"
