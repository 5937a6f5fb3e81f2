import math

import numpy as np
import pytest
from ruamel.yaml import YAML

from chronos_policy_ros import serialization
from chronos_policy_ros.autoconfig.context import PLACEHOLDER_TOPIC
from chronos_policy_ros.autoconfig.generator import (
    extract_notes,
    generate_robot_file,
)
from chronos_policy_ros.autoconfig.sampling import sample_topics
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.config.streams import TopicMessages
from chronos_policy_ros.data.rosbag.reader import find_bags, find_single_bag
from chronos_policy_ros.data.rosbag.writer import BagWriter
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.timing.units import SECOND
from fixtures.support import CONVEYOR, EPOCH_NS, get_reference_data

NAMES = ["zeta", "alpha", "mu", "beta"]
HOME = np.array([0.2, -1.4, 1.7, 0.25])
TIMES = np.arange(0, 6, 0.05)
STATES, COMMANDS = "/joint_states", "/arm_controller/commands"
KNUCKLES = ["right_outer_knuckle_joint", "finger_joint", "left_inner_finger_joint"]


def to_stamp_ns(t):
    return EPOCH_NS + round(t * SECOND)


def compute_angles(t):
    return HOME + 0.3 * np.sin(t * np.array([1.3, 0.9, 1.7, 2.1]))


def compute_tool_pose(t):
    return np.array([0.45 + 0.2 * math.sin(t), 0, 0.3, 0, 0, 0, 1])


def compute_closure(t):
    return float(2 <= t < 4)


def make_joint_states(trajectory=compute_angles, names=NAMES, lag_s=0.05):
    return [
        (
            t,
            serialization.make_joint_state_message(
                to_stamp_ns(t), names, np.array(trajectory(t - lag_s), float)
            ),
        )
        for t in TIMES
    ]


def make_array_commands(trajectory=compute_angles):
    return [
        (t, serialization.make_float_array_message(np.array(trajectory(t), float))) for t in TIMES
    ]


def make_poses(trajectory=compute_tool_pose, frame="base"):
    return [
        (t, serialization.make_pose_message(to_stamp_ns(t), frame, trajectory(t))) for t in TIMES
    ]


def make_width_commands(trajectory):
    return [(t, serialization.make_width_message(trajectory(t))) for t in (0.5, 2, 4)]


def make_images(encoding="rgb8", channels=3):
    return [
        (
            0,
            serialization.make_image_message(
                to_stamp_ns(0), "", np.full((8, 8, channels), 2, np.uint8), encoding
            ),
        )
    ]


def generate_robot(topics, silent_types=None):
    """Return the robot and its notes. `silent_types` has the types of topics without messages."""
    topic_samples = {}
    for topic, rows in {"/image": make_images(), **topics}.items():
        times, messages = zip(*sorted(rows, key=lambda row: row[0]), strict=True)
        topic_samples[topic] = TopicMessages(
            messages[0].__msgtype__, messages, [to_stamp_ns(t) for t in times]
        )
    text = generate_robot_file(
        {topic: sample.message_type for topic, sample in topic_samples.items()}
        | (silent_types or {}),
        topic_samples,
    )
    return Robot.model_validate(YAML(typ="safe").load(text)), " ".join(extract_notes(text))


def test_joint_order_follows_commands_and_limits_cover_episode():
    order = np.argsort(NAMES)
    shuffled = make_joint_states(
        lambda t: [*compute_angles(t)[order], 40 * t], [*sorted(NAMES), "passive"]
    )
    shuffled[50][1].position[0] = -12.47
    robot, notes = generate_robot({STATES: shuffled, COMMANDS: make_array_commands()})
    assert list(robot.streams["joints"].names) == NAMES
    ranges = np.array(list(robot.arms["arm"].limits.joint_range_rad.values()))
    assert np.allclose(ranges, HOME[:, None] + (-0.6, 0.6), atol=0.01)
    assert notes == ""


def test_joints_of_several_publishers_are_all_listed():
    messages = make_joint_states(lambda t: compute_angles(t)[:1], NAMES[:1]) + make_joint_states(
        lambda t: compute_angles(t)[1:], NAMES[1:]
    )
    robot, _ = generate_robot({STATES: messages, COMMANDS: make_array_commands()})
    assert list(robot.streams["joints"].names) == NAMES


def test_joint_names_come_from_trajectory():
    trajectories = [
        (t, serialization.make_trajectory_message(NAMES[:0:-1], [1], [compute_angles(t)[:0:-1]]))
        for t in TIMES
    ]
    robot, _ = generate_robot({STATES: make_joint_states(), "/arm/joint_trajectory": trajectories})
    assert list(robot.streams["joints"].names) == NAMES[:0:-1]
    assert robot.arms["arm"].controller.preset == "joint_trajectory"


def test_ambiguous_joint_order_adds_note():
    stationary = {
        STATES: make_joint_states(lambda t: np.zeros(4)),
        COMMANDS: make_array_commands(lambda t: np.zeros(4)),
    }
    robot, notes = generate_robot(stationary)
    assert list(robot.streams["joints"].names) == NAMES
    assert "parameter `joints`" in notes


def test_joints_are_sorted_base_to_tool_without_commands():
    names = ["elbow_joint", "shoulder_lift_joint", "shoulder_pan_joint", "wrist_1_joint"]
    silent_types = {
        "/forward_velocity_controller/commands": serialization.FLOAT_ARRAY,
        COMMANDS: serialization.FLOAT_ARRAY,
    }
    robot, notes = generate_robot({STATES: make_joint_states(names=names)}, silent_types)
    assert list(robot.streams["joints"].names) == [names[i] for i in (2, 1, 0, 3)]
    assert (robot.arms["arm"].controller.topic, robot.arms["arm"].labels) == (COMMANDS, "commands")
    assert "parameter `joints`" in notes


@pytest.mark.parametrize(
    ("topic", "command"),
    [
        (COMMANDS, lambda t: compute_angles(t) * (1, -1, 1, 1)),
        (COMMANDS, lambda t: compute_angles(t + 1) - compute_angles(t)),
        ("/effort_controller/commands", compute_angles),
    ],
    ids=["sign", "velocity", "effort"],
)
def test_non_position_controller_is_not_selected(topic, command):
    robot, notes = generate_robot(
        {STATES: make_joint_states(), topic: make_array_commands(command)}
    )
    assert (robot.arms["arm"].controller.topic, robot.arms["arm"].labels) == (
        PLACEHOLDER_TOPIC,
        "measured",
    )
    assert f"Replace {PLACEHOLDER_TOPIC}" in notes


@pytest.mark.parametrize(
    ("state_unit", "command_unit"), [("deg", "deg"), ("deg", "rad"), ("rad", "deg")]
)
def test_degrees_are_found_in_states_and_in_commands(state_unit, command_unit):
    trajectory = {"rad": compute_angles, "deg": lambda t: np.degrees(compute_angles(t))}
    robot, notes = generate_robot(
        {
            STATES: make_joint_states(trajectory[state_unit]),
            COMMANDS: make_array_commands(trajectory[command_unit]),
        }
    )
    stream = robot.streams["joints"]
    assert (stream.unit, stream.command_unit or stream.unit) == (state_unit, command_unit)
    assert robot.arms["arm"].limits.joint_range_rad["mu"] == pytest.approx((1.1, 2.3), abs=0.01)
    assert ("takes degrees" in notes) == (command_unit == "deg")


def test_a_wrapped_joint_may_start_on_either_side():
    def compute_shifted_angles(t):
        return compute_angles(t) + (0, 0, math.pi - HOME[2], 0)

    wrapped = make_joint_states(
        lambda t: (compute_shifted_angles(t) + math.pi) % math.tau - math.pi
    )
    robot, _ = generate_robot(
        {STATES: wrapped, COMMANDS: make_array_commands(compute_shifted_angles)}
    )
    low, high = robot.arms["arm"].limits.joint_range_rad["mu"]
    assert min(-low, high) > math.pi + 0.3


def test_unnamed_joints_use_indices_and_zero_stamps_use_arrival():
    unstamped = [
        (t, serialization.make_joint_state_message(0, [], compute_angles(t)[::-1].copy()))
        for t in TIMES
    ]
    robot, notes = generate_robot({STATES: unstamped, COMMANDS: make_array_commands()})
    stream = robot.streams["joints"]
    assert (stream.indices, stream.stamp) == ((3, 2, 1, 0), "arrival")
    assert "stamps are zero" in notes


@pytest.mark.parametrize("names", [NAMES, ["j1", "j2", "j3", "j4"]])
def test_leader_provides_labels_and_is_not_observed(names):
    robot, _ = generate_robot(
        {
            STATES: make_joint_states(),
            "/gello/joint_states": make_joint_states(names=names, lag_s=0),
        }
    )
    arm = robot.arms["arm"]
    assert [stream.topic for stream in robot.streams.values()] == ["/image", STATES]
    assert (arm.commands.topic, arm.controller.topic) == ("/gello/joint_states", PLACEHOLDER_TOPIC)
    assert list(arm.commands.names or NAMES) == names


def test_leader_joints_on_follower_topic_are_not_observed():
    combined = make_joint_states(
        lambda t: [*compute_angles(t), *compute_angles(t)], NAMES + [f"leader_{n}" for n in NAMES]
    )
    robot, _ = generate_robot({STATES: combined})
    assert list(robot.streams["joints"].names) == NAMES


def test_observing_label_source_is_refused():
    robot, _ = generate_robot(
        {STATES: make_joint_states(), "/gello/joint_states": make_joint_states(lag_s=0)}
    )
    data = robot.model_dump(exclude_unset=True)
    data["streams"]["leader"] = {**data["streams"]["joints"], "topic": "/gello/joint_states"}
    with pytest.raises(ValueError, match="absent when the policy runs"):
        Robot.model_validate(data)


def test_tf_is_preferred_to_solver_pose():
    edge = ("base_link", "tool0")
    topics = {
        "/cartesian_motion_controller/current_pose": make_poses(),
        "/cartesian_motion_controller/target_frame": make_poses(),
        "/tf": [
            (
                t,
                serialization.make_transforms_message(
                    to_stamp_ns(t), {edge: compute_tool_pose(t - 0.05)}
                ),
            )
            for t in TIMES
        ],
    }
    robot, _ = generate_robot(topics)
    arm = robot.arms["arm"]
    assert (robot.streams[arm.state].type, arm.controller.preset) == ("tf", "fzi")


def test_duplicate_joint_topic_is_excluded():
    robot, notes = generate_robot(
        {
            STATES: make_joint_states(),
            "/a/joints": make_joint_states(lag_s=0),
            COMMANDS: make_array_commands(),
        }
    )
    assert [stream.topic for stream in robot.streams.values()] == ["/image", STATES]
    assert "/a/joints is left out" in notes


def test_two_arms_each_get_their_controller_and_gripper():
    topics = {}
    for side, trajectory in (("left", compute_angles), ("right", lambda t: compute_angles(t + 2))):
        combined = make_joint_states(
            lambda t, trajectory=trajectory: [*trajectory(t), 0.08 - 0.06 * compute_closure(t)],
            [*NAMES, "finger"],
        )
        topics[f"/{side}/joint_states"] = combined
        topics[f"/{side}/arm/commands"] = make_array_commands(trajectory)
        topics[f"/{side}/gripper/command"] = make_width_commands(
            lambda t: 0.08 - 0.08 * compute_closure(t)
        )
    robot, _ = generate_robot(topics)
    assert list(robot.arms) == ["left", "right"]
    for side, arm in robot.arms.items():
        arm_topics = [robot.streams[name].topic for name in (arm.state, arm.gripper.state)]
        arm_topics += [arm.controller.topic, arm.gripper.topic]
        assert all(topic.startswith(f"/{side}/") for topic in arm_topics)


def generate_with_gripper(names, position, commands):
    measured = make_joint_states(lambda t: [*compute_angles(t), *position(t)], NAMES + names)
    return generate_robot({STATES: measured, COMMANDS: make_array_commands(), **commands})


@pytest.mark.parametrize("names", [KNUCKLES, ["passive", "gripper_joint", "gripper_mimic"]])
@pytest.mark.parametrize("reached", [0.7, 0.3])
def test_revolute_gripper_range_covers_commands_when_blocked(names, reached):
    commands = {"/gripper/command": make_width_commands(lambda t: 0.7 * compute_closure(t))}
    robot, _ = generate_with_gripper(
        names, lambda t: reached * compute_closure(t) * np.array([-1, 1, -1]), commands
    )
    stream, gripper = robot.streams["gripper"], robot.arms["arm"].gripper
    assert (stream.names, stream.scale, gripper.command_scale) == ((names[1],), 1, 1)
    assert gripper.width_m[0] == 0
    assert 0.7 <= gripper.width_m[1] <= 0.8


@pytest.mark.parametrize(("max_command", "scale"), [(0.14, 1), (140, 1000), (0.07, 0.5)])
def test_gripper_stroke_is_independent_of_command_unit(max_command, scale):
    commands = {
        "/gripper/command": make_width_commands(lambda t: max_command * (1 - compute_closure(t)))
    }
    robot, _ = generate_with_gripper(
        ["finger_a", "finger_b"], lambda t: [0.07 - 0.05 * compute_closure(t)] * 2, commands
    )
    gripper = robot.arms["arm"].gripper
    assert (gripper.width_m, gripper.command_scale) == ((0, 0.14), scale)


@pytest.mark.parametrize(
    "commands",
    [{}, {"/gripper/command": make_width_commands(compute_closure)}],
    ids=["none", "inverse"],
)
def test_gripper_without_usable_commands_uses_measured_labels(commands):
    robot, notes = generate_with_gripper(
        ["finger"], lambda t: [0.08 - 0.06 * compute_closure(t)], commands
    )
    gripper = robot.arms["arm"].gripper
    assert gripper.topic is None
    assert f"Replace {gripper.action}" in notes


def test_pose_that_tracks_targets_is_arm_state():
    topics = {
        "/a_mug/pose": make_poses(lambda t: compute_tool_pose(0) + 0.5 * np.eye(7)[1]),
        "/robot/pose": make_poses(lambda t: compute_tool_pose(t - 0.05)),
        "/target_pose": make_poses(),
    }
    robot, _ = generate_robot(topics)
    arm = robot.arms["arm"]
    assert (robot.streams[arm.state].topic, arm.controller.topic) == ("/robot/pose", "/target_pose")
    assert arm.limits.workspace_m.x == pytest.approx((0.15, 0.75), abs=0.01)


def test_targets_in_different_frame_are_excluded_with_note():
    rotated = make_poses(lambda t: compute_tool_pose(t) * (-1, -1, 1, 1, 1, 1, 1), "base_link")
    robot, notes = generate_robot({"/pose": make_poses(), "/target_pose": rotated})
    assert robot.arms["arm"].controller.topic == PLACEHOLDER_TOPIC
    assert "/target_pose (frame 'base_link') is not used" in notes


def test_twist_topic_selects_servo_and_measured_labels():
    silent_types = {"/servo_node/delta_twist_cmds": "geometry_msgs/msg/TwistStamped"}
    robot, _ = generate_robot({"/pose": make_poses(), STATES: make_joint_states()}, silent_types)
    arm = robot.arms["arm"]
    assert (arm.labels, arm.controller.preset) == ("measured", "servo")
    assert arm.controller.topic == "/servo_node/pose_target_cmds"


def test_undecodable_camera_is_reported():
    topics = {
        STATES: make_joint_states(),
        "/odd": make_images("8UC2", 2),
        "/target_camera": make_images("8UC3"),
    }
    robot, notes = generate_robot(topics)
    cameras = [stream.topic for stream in robot.streams.values() if stream.is_camera]
    assert cameras == ["/image", "/target_camera"]
    assert "/odd is left out: images are encoded as '8UC2'" in notes
    with pytest.raises(ChronosError, match=r"no camera.*'8UC2'"):
        generate_robot({STATES: make_joint_states(), "/image": make_images("8UC2", 2)})


def test_a_long_bag_is_sampled_to_its_end_from_every_publisher(tmp_path):
    with BagWriter(tmp_path / "episode", CONVEYOR) as bag:
        for step in range(5000):
            message = serialization.make_joint_state_message(
                to_stamp_ns(step / 100), NAMES[step % 2 :: 2], np.zeros(2)
            )
            bag.write(
                STATES,
                message.__msgtype__,
                to_stamp_ns(step / 100),
                serialization.serialize(message),
            )
    topic_samples = sample_topics(find_single_bag(tmp_path / "episode"))[1][STATES]
    assert len(topic_samples.messages) <= 4000
    assert topic_samples.arrivals_ns[-1] > to_stamp_ns(49.9)
    assert {name for message in topic_samples.messages[-3:] for name in message.name} == set(NAMES)


def test_public_bag_with_effort_controller_and_simulated_stamps():
    types, topic_samples = sample_topics(
        find_bags([get_reference_data("bags") / "iiwa-gazebo-ros2"])[0]
    )
    image = make_images()[0][1]
    topic_samples["/image"] = TopicMessages(image.__msgtype__, [image])
    robot = Robot.model_validate(YAML(typ="safe").load(generate_robot_file(types, topic_samples)))
    stream = robot.streams["joints"]
    assert (stream.stamp, list(stream.names)) == ("arrival", sorted(stream.names))
    assert (len(stream.names), robot.arms["arm"].controller.topic) == (7, PLACEHOLDER_TOPIC)


def test_leader_is_identified_by_lag():
    robot, _ = generate_robot(
        {
            "/a/joint_states": make_joint_states(lag_s=0),
            "/b/joint_states": make_joint_states(lag_s=0.1),
        }
    )
    arm = robot.arms["arm"]
    assert [stream.topic for stream in robot.observed_streams.values()] == [
        "/b/joint_states",
        "/image",
    ]
    assert (arm.labels, arm.commands.topic) == ("commands", "/a/joint_states")


def test_misinterpreted_commands_near_state_are_not_labels():
    def compute_centred_angles(t):
        return compute_angles(t) - HOME

    mirrored = make_array_commands(lambda t: compute_centred_angles(t) * (1, -1, 1, 1))
    robot, notes = generate_robot(
        {STATES: make_joint_states(compute_centred_angles), COMMANDS: mirrored}
    )
    assert robot.arms["arm"].labels == "measured" and f"{COMMANDS} is not used" in notes
    wxyz = make_poses(lambda t: np.append(compute_tool_pose(t)[:3], (1, 0, 0, 0)))
    robot, notes = generate_robot({"/current_pose": make_poses(), "/target_pose": wxyz})
    assert robot.arms["arm"].labels == "measured" and "w, x, y, z" in notes


@pytest.mark.parametrize("namespace", ["", "/left"])
def test_stacks_own_image_topic_is_not_a_camera(namespace):
    topics = {STATES: make_joint_states(), f"{namespace}/policy_server/scene": make_images()}
    robot, _ = generate_robot(topics)
    assert [stream.topic for stream in robot.streams.values() if stream.is_camera] == ["/image"]
