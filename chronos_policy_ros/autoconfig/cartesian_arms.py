"""Generate the sections of arms that are commanded by tool poses."""

import re

import numpy as np

from chronos_policy_ros.autoconfig.context import (
    COMMAND,
    PLACEHOLDER_TOPIC,
    ArmDraft,
    CandidateStream,
    DraftContext,
    Keys,
    compute_bounds,
    get_mismatch_message,
    pad_range,
    sample_lagged_states,
)
from chronos_policy_ros.autoconfig.controllers import infer_controller_section
from chronos_policy_ros.data.validation.tracking_check import check_pose_tracking
from chronos_policy_ros.serialization import POSE

_TWISTS = ("geometry_msgs/msg/TwistStamped", "geometry_msgs/msg/Twist")
_TOOL = re.compile(r"current|tcp|tool|end_effector|(?<![a-z])eef?(?![a-z])|cartesian")
_NAVIGATION = re.compile(r"^/goal_pose$|move_base|/cmd_vel")
_MAX_ERROR_M = 0.1
_MARGIN_M = 0.1


def find_commanded_arms(context: DraftContext) -> list[ArmDraft]:
    """Return an arm for each recorded pose target that a measured pose tracks."""
    arms: list[ArmDraft] = []
    for topic in find_target_topics(context):
        targets = context.read_commands("pose", {"type": "pose", "topic": topic})
        if targets is None or not context.get_streams("pose"):
            continue
        errors_m = [
            (_compute_error_m(targets, state), state) for state in context.get_streams("pose")
        ]
        error_m, state = min(errors_m, key=lambda pair: pair[0])
        if error_m > _MAX_ERROR_M:
            context.notes.append(
                f"{topic} (frame '{targets.frame_id}') is not used: {state.topic} (frame "
                f"'{state.frame_id}') stays {error_m:.2f} m from it. Measure the tool in the "
                "targets' frame, as with a `tf` stream, and check that they are not increments."
            )
        elif cause := get_mismatch_message(check_pose_tracking([(targets.signal, state.signal)])):
            context.notes.append(f"{topic} is not used. {cause}")
        elif any(arm.state is state for arm in arms):
            context.notes.append(f"{topic} may be the controller's target too. Choose one.")
        else:
            arms.append(
                _build_arm(context, state, context.generate_controller(topic, "pose_topic"))
            )
    return arms


def generate_uncommanded_arm(context: DraftContext) -> ArmDraft:
    """Return the arm of a robot whose controller received no usable pose targets."""
    state = min(context.get_streams("pose"), key=lambda stream: not _TOOL.search(stream.topic))
    if len(context.get_streams("pose")) > 1:
        context.notes.append(f"{state.topic} is assumed to be the tool pose. Check `state`.")
    topic = context.select_idle_topic(find_target_topics(context))
    twists = find_twist_topics(context)
    controller = context.generate_controller(topic, "pose_topic")
    if topic == PLACEHOLDER_TOPIC and twists and twists[0].endswith("/delta_twist_cmds"):
        servo_prefix = twists[0].removesuffix("delta_twist_cmds")
        controller = {"preset": "servo", "topic": f"{servo_prefix}pose_target_cmds"}
    arm = _build_arm(context, state, controller)
    if topic == PLACEHOLDER_TOPIC or topic in context.silent:
        arm.keys["labels"] = "measured"
    return arm


def find_target_topics(context: DraftContext) -> list[str]:
    """Return the pose command topics, with those that a controller preset recognizes first."""
    topics = [
        topic for topic in context.find_topics(COMMAND, POSE) if not _NAVIGATION.search(topic)
    ]
    return sorted(
        topics, key=lambda topic: infer_controller_section([topic], context.types) is None
    )


def find_twist_topics(context: DraftContext) -> list[str]:
    return [
        topic for topic in context.find_topics(COMMAND, *_TWISTS) if not _NAVIGATION.search(topic)
    ]


def _compute_error_m(targets: CandidateStream, state: CandidateStream) -> float:
    offsets = (
        targets.signal.values[:, :3] - sample_lagged_states(targets.signal, state.signal)[:, :3]
    )
    return float(np.median(np.linalg.norm(offsets, axis=1)))


def _build_arm(context: DraftContext, state: CandidateStream, controller: Keys) -> ArmDraft:
    if not state.frame_id:
        context.notes.append(f"{state.topic} names no frame. Set `controller.frame`.")
    lows, highs = compute_bounds(state.signal.values[:, :3])
    workspace = {axis: pad_range(lows[i], highs[i], _MARGIN_M) for i, axis in enumerate("xyz")}
    controller = {**controller, "frame": state.frame_id or "base_link"}
    keys = {"action": "pose", "controller": controller, "limits": {"workspace_m": workspace}}
    return ArmDraft(state, keys)
