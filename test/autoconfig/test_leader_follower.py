"""Robot files for leader-follower rigs, from a bag and from a description of the live graph."""

import numpy as np
import pytest
from ruamel.yaml import YAML

from chronos_policy_ros import serialization
from chronos_policy_ros.autoconfig.context import PLACEHOLDER_TOPIC
from chronos_policy_ros.autoconfig.generator import extract_notes, generate_robot_file
from chronos_policy_ros.autoconfig.inputs import CommandSubscriber, DraftOptions
from chronos_policy_ros.autoconfig.urdf import read_urdf
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.config.streams import TopicMessages
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.serialization import FLOAT_ARRAY, JOINT_STATE, TRAJECTORY
from chronos_policy_ros.timing.units import SECOND
from fixtures.support import EPOCH_NS

JOINTS = ["yaw", "lift", "bend", "gripper"]
TIMES_S = np.arange(0, 6, 0.05)
STAMPS_NS = (EPOCH_NS + np.round(TIMES_S * SECOND).astype(np.int64)).tolist()
LEADER, FOLLOWER = "/leader/joint_states", "/follower/joint_states"
COMMANDS = "/follower/position_controller/commands"
REST = np.tile([0.0, 0.0, 0.5, 0.2], (len(TIMES_S), 1))
URDF = """<robot name="arm">
<joint name="yaw" type="continuous"/>
<joint name="lift" type="revolute"><limit lower="-1.7453" upper="1.7453" velocity="1.5"/></joint>
<joint name="bend" type="revolute"><limit lower="-2" upper="0.45" velocity="9"/></joint>
<joint name="gripper" type="revolute"><limit lower="-0.2" upper="1.8" velocity="9"/></joint>
<ros2_control><joint name="lift"/></ros2_control>
</robot>"""


def compute_motion(lag_s=0.0, phase=0.0, min_width=0.0):
    """Return three joints and a gripper, which an object stops at `min_width` from 2 s to 5 s."""
    times_s = TIMES_S - lag_s
    joints = [0.1, -0.9, 1.2] + 0.4 * np.sin(np.outer(times_s, [1.2, 0.8, 1.6]) + phase)
    widths = np.interp(times_s, [1.8, 2.1, 5, 5.3], [1.5, 0, 0, 1.5])
    return np.column_stack([joints, np.maximum(widths, min_width)])


def make_sample(messages):
    return TopicMessages(messages[0].__msgtype__, messages, STAMPS_NS[: len(messages)])


def make_states(positions, names=JOINTS, *, is_sorted=True):
    order = np.argsort(names) if is_sorted else np.arange(len(names))
    return make_sample(
        [
            serialization.make_joint_state_message(t, [names[i] for i in order], row[order])
            for t, row in zip(STAMPS_NS, positions, strict=True)
        ]
    )


def make_commands(message_type, positions, names=JOINTS):
    if message_type == JOINT_STATE:
        return make_states(positions, names, is_sorted=False)
    if message_type == TRAJECTORY:
        return make_sample(
            [serialization.make_trajectory_message(names, [1], [row]) for row in positions]
        )
    return make_sample([serialization.make_float_array_message(row) for row in positions])


def generate_robot(samples, subscribers=None, idle_types=None, cameras=("/image",), **options):
    image = serialization.make_image_message(EPOCH_NS, "", np.full((8, 8, 3), 9, np.uint8))
    samples = dict.fromkeys(cameras, make_sample([image])) | samples
    types = {topic: sample.message_type for topic, sample in samples.items()} | (idle_types or {})
    text = generate_robot_file(types, samples, subscribers, DraftOptions(**options))
    robot = Robot.model_validate(YAML(typ="safe").load(text))
    assert not robot.motion_errors
    return robot, " ".join(extract_notes(text))


def generate_idle_pair(subscriber, **options):
    samples = {
        FOLLOWER: make_states(REST),
        LEADER: make_states(compute_motion()),
        "/follower/robot_description": make_sample([serialization.make_string_message(URDF)]),
    }
    subscribers = {
        "/follower/a_controller/commands": CommandSubscriber(
            tuple(JOINTS), accepts_positions=False
        ),
        "/follower/b_controller/commands": CommandSubscriber(tuple(JOINTS), is_active=False),
        "/leader/position_controller/commands": CommandSubscriber(tuple(JOINTS)),
        COMMANDS: subscriber,
    }
    return generate_robot(samples, subscribers, dict.fromkeys(subscribers, FLOAT_ARRAY), **options)


def test_idle_pair_gets_the_active_controllers_order_and_the_urdf_ranges():
    order = ("bend", "gripper", "yaw", "lift")
    robot, _ = generate_idle_pair(CommandSubscriber(order))
    arm = robot.arms["arm"]
    assert (arm.controller.topic, robot.get_command_joint_names(arm)) == (COMMANDS, order)
    assert (arm.labels, arm.commands, arm.operator.mode) == ("commands", None, "absolute")
    assert {source.topic for source in arm.operator_sources.values()} == {LEADER}
    assert list(arm.operator_sources) == ["commands", "gripper_commands"]
    assert arm.gripper.width_m == (-0.2, 1.8)
    assert arm.limits.joint_range_rad == {
        "bend": (-2, 0.52),
        "yaw": (-0.3, 0.3),
        "lift": (-1.745, 1.745),
    }
    assert arm.limits.speed_rad_per_s == {"bend": 2.5, "yaw": 2.5, "lift": 1.5}


def test_joint_order_that_nothing_can_check_is_refused_until_the_flag_gives_it():
    with pytest.raises(ChronosError, match="--joints"):
        generate_idle_pair(CommandSubscriber())
    robot, _ = generate_idle_pair(CommandSubscriber(), joint_orders=[JOINTS])
    assert list(robot.get_command_joint_names(robot.arms["arm"])) == JOINTS
    with pytest.raises(ChronosError, match="--joints: no joint 'yew'"):
        generate_idle_pair(CommandSubscriber(), joint_orders=[["yew"]])
    with pytest.raises(ChronosError, match="--leader: /lead has no JointState"):
        generate_idle_pair(CommandSubscriber(), leader_topics=["/lead"])


def test_urdf_of_another_arm_is_refused(tmp_path):
    with pytest.raises(ChronosError, match="--urdf: bend was seen"):
        generate_robot({FOLLOWER: make_states(compute_motion())}, urdf=URDF)
    (tmp_path / "arm.urdf").write_text(URDF.replace("-0.2", "${closed}"))
    with pytest.raises(ChronosError, match="no valid URDF"):
        read_urdf(tmp_path / "arm.urdf")


@pytest.mark.parametrize(
    ("message_type", "last_joint", "unit"),
    [(FLOAT_ARRAY, "gripper", 60), (FLOAT_ARRAY, "m4", 1), (TRAJECTORY, "m4", 0.05)],
)
def test_stalled_gripper_in_the_command_has_its_own_range(message_type, last_joint, unit):
    names, scale = [*JOINTS[:3], last_joint], [1, 1, 1, unit]
    robot, _ = generate_robot(
        {
            FOLLOWER: make_states(compute_motion(0.1, min_width=0.9) * scale, names),
            COMMANDS: make_commands(message_type, compute_motion() * scale, names),
        }
    )
    arm = robot.arms["arm"]
    assert list(robot.get_command_joint_names(arm)) == names
    assert (arm.gripper.command_index, arm.gripper.command_scale) == (3, 1)
    assert arm.gripper.width_m == pytest.approx((0, 1.5 * unit))


def test_wrist_at_its_limit_is_no_gripper():
    commands, states = compute_motion()[:, :3], compute_motion(0.1)[:, :3]
    states[:, 2] = np.minimum(states[:, 2], 1.35)
    robot, _ = generate_robot(
        {
            FOLLOWER: make_states(states, JOINTS[:3]),
            COMMANDS: make_commands(FLOAT_ARRAY, commands),
        }
    )
    assert (robot.arms["arm"].gripper, robot.arms["arm"].controller.topic) == (None, COMMANDS)


def test_leader_gripper_with_another_range_is_mapped_to_the_commands():
    robot, _ = generate_robot(
        {
            LEADER: make_states(compute_motion() * [1, 1, 1, -2] + [0, 0, 0, 1]),
            FOLLOWER: make_states(compute_motion(0.1, min_width=0.9)),
            COMMANDS: make_commands(FLOAT_ARRAY, compute_motion()),
        }
    )
    source = robot.arms["arm"].operator.gripper_commands
    assert (source.scale, source.offset) == (-0.5, 0.5)


def test_leader_gripper_with_another_zero_is_mapped_to_the_measured_range():
    robot, _ = generate_robot(
        {
            LEADER: make_states(compute_motion() * [1, 1, 1, 0.5] - [0, 0, 0, 0.1]),
            FOLLOWER: make_states(compute_motion(0.1) + [0, 0, 0, 0.6]),
        }
    )
    arm = robot.arms["arm"]
    assert (arm.gripper_commands.scale, arm.gripper_commands.offset) == (2, 0.8)
    assert arm.gripper.width_m == (0.6, 2.1)


def test_mirrored_leader_is_no_operator():
    robot, notes = generate_robot(
        {
            LEADER: make_states(compute_motion() * [-1, 1, 1, 1]),
            FOLLOWER: make_states(compute_motion(0.1)),
        }
    )
    assert (robot.arms["arm"].operator, robot.arms["arm"].labels) == (None, "measured")
    assert f"No arm tracks {LEADER}" in notes


@pytest.mark.parametrize(("namespace", "last_joint"), [("", "gripper"), ("/piper", "m4")])
def test_joint_states_that_precede_the_feedback_are_the_command(namespace, last_joint):
    names = [*JOINTS[:3], last_joint]
    command, state = f"{namespace}/joint_states", f"{namespace}/measured"
    robot, _ = generate_robot(
        {
            command: make_commands(JOINT_STATE, compute_motion(), names),
            f"{namespace}/joint_ctrl": make_states(compute_motion(0.01), names),
            state: make_states(compute_motion(0.08, min_width=0.9), names),
        }
    )
    arm = robot.arms["arm"]
    assert (arm.controller.preset, arm.controller.topic, arm.operator) == (
        "joint_state",
        command,
        None,
    )
    assert list(robot.get_command_joint_names(arm)) == names
    assert arm.gripper.command_index == 3
    assert {stream.topic for stream in robot.streams.values()} == {"/image", state}


def test_live_driver_that_subscribes_to_joint_states_takes_its_commands_there():
    samples = dict.fromkeys(("/feedback", "/feedback_copy"), make_states(REST))
    driver = {"/joint_states": CommandSubscriber(published_topics=frozenset(samples))}
    for commands in ({}, {"/joint_states": make_commands(JOINT_STATE, REST)}):
        robot, _ = generate_robot(samples | commands, driver, {"/joint_states": JOINT_STATE})
        arm = robot.arms["arm"]
        assert (arm.controller.topic, arm.gripper.command_index) == ("/joint_states", 3)
        assert {stream.topic for stream in robot.streams.values()} == {"/image", "/feedback"}
    cycle = driver | {"/feedback": CommandSubscriber(published_topics=frozenset(commands))}
    with pytest.raises(ChronosError, match="--state and --command"):
        generate_robot(samples | commands, cycle)


def test_two_followers_that_move_alike_are_two_arms():
    robot, _ = generate_robot(
        {
            f"/{role}_{side}/joint_states": make_states(compute_motion(lag_s))
            for role, lag_s in (("leader", 0), ("follower", 0.1))
            for side in "ab"
        }
    )
    assert {name: arm.commands.topic for name, arm in robot.arms.items()} == {
        side: f"/leader_{side}/joint_states" for side in "ab"
    }


def test_moving_pairs_are_matched_by_motion_and_not_by_name():
    robot, _ = generate_robot(
        {
            "/master_1/joint_states": make_states(compute_motion(0, 2)),
            "/master_2/joint_states": make_states(compute_motion(0, 0)),
            "/puppet_1/joint_states": make_states(compute_motion(0.1, 0)),
            "/puppet_2/joint_states": make_states(compute_motion(0.1, 2)),
        }
    )
    assert {robot.streams[arm.state].topic: arm.commands.topic for arm in robot.arms.values()} == {
        "/puppet_1/joint_states": "/master_2/joint_states",
        "/puppet_2/joint_states": "/master_1/joint_states",
    }


@pytest.mark.parametrize("has_one_leader_topic", [True, False])
def test_two_followers_on_one_topic_each_get_their_gripper(has_one_leader_topic):
    names = [f"{side}_{joint}" for side in ("left", "right") for joint in JOINTS]
    leaders = {
        "/leader_a": make_states(compute_motion(0, 0)),
        "/leader_b": make_states(compute_motion(0, 2)),
    }
    if has_one_leader_topic:
        leaders = {LEADER: make_states(np.hstack([compute_motion(), compute_motion(0, 2)]), names)}
    states = make_states(np.hstack([compute_motion(0.1, 0), compute_motion(0.1, 2)]), names)
    robot, _ = generate_robot({"/joint_states": states, **leaders})
    assert list(robot.arms) == ["left", "right"]
    for side, arm in robot.arms.items():
        assert set(robot.get_command_joint_names(arm)) == {f"{side}_{joint}" for joint in JOINTS}
        assert list(arm.operator_sources) == ["commands", "gripper_commands"]


def test_leader_fingers_with_other_names_drive_the_gripper_of_their_own_arm():
    names = [f"{side}_{joint}" for side in ("left", "right") for joint in JOINTS]
    leader_names = [name.replace("gripper", "right_finger") for name in names]
    samples = {
        topic: make_states(np.hstack([compute_motion(lag_s), compute_motion(lag_s, 2)]), joints)
        for topic, lag_s, joints in ((LEADER, 0, leader_names), ("/joint_states", 0.1, names))
    }
    robot, _ = generate_robot(samples)
    assert {side: arm.operator.gripper_commands.names for side, arm in robot.arms.items()} == {
        side: (f"{side}_right_finger",) for side in ("left", "right")
    }


def test_resting_gripper_whose_commands_have_another_unit_is_refused():
    samples = {
        FOLLOWER: make_states(REST),
        COMMANDS: make_commands(FLOAT_ARRAY, REST * [1, 1, 1, 55]),
    }
    with pytest.raises(ChronosError, match=r"reads 0\.2 while it is commanded to 11"):
        generate_robot(samples, {COMMANDS: CommandSubscriber(tuple(JOINTS))})


@pytest.mark.parametrize("sides", [("left", "right"), ("1", "2")])
def test_resting_arm_does_not_get_the_controller_of_the_other_arm(sides):
    topics = [f"/follower_{side}/arm/commands" for side in sides]
    samples = dict.fromkeys(topics, make_commands(FLOAT_ARRAY, REST))
    samples[f"/follower_{sides[1]}/joint_states"] = make_states(REST)
    robot, _ = generate_robot(samples, dict.fromkeys(topics, CommandSubscriber(tuple(JOINTS))))
    assert robot.arms["arm"].controller.topic == topics[1]


def test_only_flags_pair_a_resting_arm_with_topics_of_the_opposite_side():
    state, command, leader = "/right/joint_states", "/left/arm/commands", "/leader_left/joints"
    samples = dict.fromkeys((state, leader), make_states(REST))
    graph = {command: CommandSubscriber(tuple(JOINTS))}, {command: FLOAT_ARRAY}
    arm = generate_robot(samples, *graph)[0].arms["arm"]
    assert (arm.controller.topic, arm.operator) == (PLACEHOLDER_TOPIC, None)
    flags = {"state_topics": [state], "command_topics": [command], "leader_topics": [leader]}
    arm = generate_robot(samples, *graph, **flags)[0].arms["arm"]
    assert (arm.controller.topic, arm.operator.commands.topic) == (command, leader)


def test_live_filter_of_joint_states_is_no_driver():
    samples = dict.fromkeys(("/joint_states", "/filtered"), make_states(REST))
    subscribers = {
        "/joint_states": CommandSubscriber(published_topics=frozenset(["/filtered"])),
        COMMANDS: CommandSubscriber(tuple(JOINTS)),
    }
    robot, _ = generate_robot(samples, subscribers, {COMMANDS: FLOAT_ARRAY})
    assert {stream.topic for stream in robot.streams.values()} == {"/image", "/joint_states"}
    assert robot.arms["arm"].controller.topic == COMMANDS


def test_idle_pairs_are_matched_by_name_or_by_flags():
    def generate_pairs(leaders, **options):
        samples = dict.fromkeys([*leaders, *state_topics], make_states(REST))
        subscribers = dict.fromkeys(command_topics, CommandSubscriber(tuple(JOINTS)))
        robot, _ = generate_robot(
            samples, subscribers, dict.fromkeys(subscribers, FLOAT_ARRAY), **options
        )
        return {
            name: (
                robot.streams[arm.state].topic,
                arm.controller.topic,
                arm.operator.commands.topic,
            )
            for name, arm in robot.arms.items()
        }

    state_topics = ["/left/follower/joint_states", "/right/follower/joint_states"]
    command_topics = ["/left/follower/arm/commands", "/right/follower/arm/commands"]
    named, unnamed = ["/leader_left/joints", "/leader_right/joints"], ["/gello_b", "/gello_a"]
    with pytest.raises(ChronosError, match="--leader in the same order"):
        generate_pairs(unnamed)
    flags = {"state_topics": state_topics, "leader_topics": unnamed}
    for leader_topics, options in ((named, {}), (unnamed, flags)):
        expected = zip(state_topics, command_topics, leader_topics, strict=True)
        assert generate_pairs(leader_topics, **options) == dict(
            zip(("left", "right"), expected, strict=True)
        )


def test_cameras_are_named_after_their_topics():
    names = {
        "/wrist/color/image_rect_raw": "wrist",
        "/camera/top/image_raw": "top",
        "/camera/camera/color/image_raw": "camera",
        "/rgb": "camera_2",
    }
    robot, _ = generate_robot({FOLLOWER: make_states(REST)}, cameras=names)
    assert {s.topic: name for name, s in robot.streams.items() if s.is_camera} == names
