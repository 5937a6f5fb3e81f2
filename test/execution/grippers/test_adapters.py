"""The gripper adapters, without ROS."""

from itertools import groupby
from types import SimpleNamespace

import numpy as np
import pytest

from chronos_policy_ros import serialization
from chronos_policy_ros.autoconfig.grippers import infer_gripper_section, infer_gripper_stream
from chronos_policy_ros.config.gripper import Gripper
from chronos_policy_ros.config.teleop import CommandTopic
from chronos_policy_ros.data.decoding.command_reader import CommandReader
from chronos_policy_ros.execution.controllers.base import ControllerInfo
from chronos_policy_ros.execution.grippers.franka_hand import FrankaHand
from chronos_policy_ros.execution.grippers.registry import detect_gripper_class

FRANKA = {"state": "g", "action": "/hand/gripper_action", "width_m": [0, 0.08]}
ROBOTIQ = [
    f"robotiq_85_{joint}_joint"
    for joint in ("left_finger_tip", "left_inner_knuckle", "left_knuckle", "right_knuckle")
]
COMMAND = "control_msgs/action/GripperCommand"
PARALLEL = "control_msgs/action/ParallelGripperCommand"
FINGERS = ["fr3_finger_joint1", "fr3_finger_joint2"]


def collect_franka_actions(widths, object_m):
    """Return the action of each distinct goal."""
    hand, goals = FrankaHand(Gripper(**FRANKA, command_scale=0.5)), []
    for width in np.clip(widths, 0, 0.08):
        goals.append(goal := hand.make_goal(width))
        if goal.action == "/hand/grasp":
            assert object_m < goal.fields["width"] + goal.fields["epsilon.outer"], (
                "the object is released"
            )
        hand.on_feedback(SimpleNamespace(current_width=goal.fields["width"] or object_m))
    return [goal.action.removeprefix("/hand/") for goal, _ in groupby(goals)]


@pytest.mark.parametrize("object_m", [0.002, 0.03, 0.06])
@pytest.mark.parametrize("labels", ["commands", "measured"])
def test_franka_hand_grasps_once_and_opens_once(object_m, labels):
    closed = object_m if labels == "measured" else 0
    widths = np.interp(np.arange(500), [50, 100, 400, 450], [0.08, closed, closed, 0.08])
    widths += np.random.default_rng(0).uniform(-0.004, 0.004, len(widths))
    assert collect_franka_actions(widths[:400], object_m) == ["move", "grasp"]
    assert collect_franka_actions(widths, object_m) == ["move", "grasp", "move"]


def test_franka_hand_keeps_object_wider_than_commanded_width():
    assert collect_franka_actions([0.0, 0.045, 0.0, 0.052], object_m=0.05) == ["grasp"]


def test_franka_hand_does_not_chatter_at_intermediate_width():
    assert collect_franka_actions([0.08] + [0.05, 0.053] * 20, object_m=0) == ["move", "grasp"]


def test_franka_hand_is_detected_by_grasp_action_and_refuses_wrong_scale():
    types = {"/hand/gripper_action": "control_msgs/action/GripperCommand"}
    assert detect_gripper_class("/hand/gripper_action", types) is not FrankaHand
    types["/hand/grasp"] = "franka_msgs/action/Grasp"
    assert detect_gripper_class("/hand/gripper_action", types) is FrankaHand
    assert "command_scale: 0.5" in FrankaHand(Gripper(**FRANKA)).find_error(ControllerInfo())


@pytest.mark.parametrize("action", ["GripperCommand", "ParallelGripperCommand"])
def test_generated_robotiq_config_closes_gripper(action):
    type_name = f"control_msgs/action/{action}"
    types = {"/g/gripper_cmd/_action/feedback": f"{type_name}_FeedbackMessage"}
    assert infer_gripper_stream(ROBOTIQ) == {"names": ["robotiq_85_left_knuckle_joint"], "scale": 1}
    gripper = Gripper(state="g", **infer_gripper_section(ROBOTIQ, types))
    adapter = detect_gripper_class(gripper.action, {"/g/gripper_cmd": type_name})(gripper)
    assert np.ravel(adapter.make_goal(gripper.width_m[1]).fields["command.position"]).tolist() == [
        0.8
    ]


@pytest.mark.parametrize(
    ("type_name", "info", "expected"),
    [
        (COMMAND, ControllerInfo("position_controllers/GripperActionController"), "a position"),
        (COMMAND, ControllerInfo("effort_controllers/GripperActionController"), None),
        (COMMAND, ControllerInfo(), None),
        (PARALLEL, ControllerInfo(parameters={"max_effort_interface": ""}), "interface` is empty"),
        (PARALLEL, ControllerInfo(parameters={"max_effort_interface": "finger/effort"}), None),
        (serialization.FLOAT_ARRAY, ControllerInfo(), "carries only a position"),
        (serialization.WIDTH, ControllerInfo(), "carries only a position"),
    ],
)
def test_effort_and_speed_without_effect_are_refused(type_name, info, expected):
    cls = detect_gripper_class("/g", {"/g": type_name})
    assert cls(Gripper(**FRANKA)).find_error(info) is None
    error = cls(Gripper(**FRANKA, max_effort_n=20)).find_error(info)
    assert error is None if expected is None else expected in error
    assert "speed_m_per_s" in cls(Gripper(**FRANKA, speed_m_per_s=0.1)).find_error(info)


def test_franka_hand_config_is_generated_from_bag_without_action():
    keys = infer_gripper_section(
        FINGERS, {"/franka_gripper/joint_states": "sensor_msgs/msg/JointState"}
    )
    assert (keys["action"], keys["command_scale"]) == ("/franka_gripper/gripper_action", 0.5)


def test_array_gripper_config_is_generated_and_commands_round_trip():
    types = {
        "/arm_controller/commands": serialization.FLOAT_ARRAY,
        "/hand/commands": serialization.FLOAT_ARRAY,
    }
    gripper = Gripper(state="g", **infer_gripper_section(FINGERS, types))
    assert gripper.topic == "/hand/commands"
    sent = detect_gripper_class(gripper.topic, types)(gripper).serialize_width(0.06)
    message = serialization.deserialize(sent, gripper.recorded_type)
    assert message.data.tolist() == [0.03]
    source = CommandTopic(
        topic=gripper.topic, type=gripper.recorded_type, scale=1 / gripper.command_scale
    )
    (sample,) = CommandReader(source, ("finger",), "gripper_commands").decode_samples(message, 1)
    assert sample.value.tolist() == [0.06]
