import numpy as np
import pytest
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from chronos_policy_ros import serialization
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.data.calibration import estimate_actuation_lag
from chronos_policy_ros.data.decoding.decoded_bag import decode_bag
from chronos_policy_ros.data.episode_recorder import EpisodeRecorder, list_recorded_sources
from chronos_policy_ros.data.episodes.episode import split_episodes
from chronos_policy_ros.data.rosbag.reader import find_single_bag
from chronos_policy_ros.errors import ChronosError
from fixtures.episode_bags import (
    GRIPPER,
    GRIPPER_COMMANDS,
    JOINTS,
    STATES,
    TARGETS,
    ReviewedEpisode,
    get_joint_positions,
    get_tool_pose,
    make_array_commands,
    make_gripper_commands,
    make_gripper_states,
    make_images,
    make_joint_states,
    make_poses,
    make_times,
    to_epoch_ns,
    write_robot_file,
)

JOINT_STATE = "sensor_msgs/msg/JointState"
LEADER = {"topic": "/leader", "type": JOINT_STATE}


def make_trajectory(time_s, after_s, positions, names=JOINTS, stamp_s=None, topic=TARGETS):
    message = serialization.make_trajectory_message(
        names, [round(s * 1e9) for s in after_s], np.array(positions)
    )
    if stamp_s is not None:
        message.header.stamp.sec, message.header.stamp.nanosec = divmod(to_epoch_ns(stamp_s), 10**9)
    return time_s, topic, message


def make_lagging_states(path):
    return make_joint_states(lambda time_s: path(max(time_s - 0.05, 0)))


@pytest.mark.parametrize("stamp", ["zero", "ahead", "another clock"])
def test_trajectory_points_are_labels_at_their_due_times(tmp_path, stamp):
    after_s, sent = np.arange(1, 11) / 10, []
    for time_s in make_times(2):
        start_s = time_s + 0.05 if stamp == "ahead" else time_s
        stamp_s = {"zero": None, "ahead": start_s, "another clock": time_s - 10**6}[stamp]
        positions = [get_joint_positions(start_s + s)[::-1] for s in after_s]
        sent.append(make_trajectory(time_s, after_s, positions, JOINTS[::-1], stamp_s))
    episode = ReviewedEpisode(tmp_path, make_lagging_states(get_joint_positions), sent)
    assert episode.codes == [] and episode.review.usable_s > 4.7
    assert episode.get_max_error(get_joint_positions) < 0.01
    assert estimate_actuation_lag(
        find_single_bag(episode.directory), TARGETS, STATES
    ).lag_ms == pytest.approx(50, abs=3)


def test_planned_moves_are_followed_through_waits_replacements_and_stops(tmp_path):
    start = get_joint_positions(0)

    def path(time_s):
        fraction = np.clip(time_s - 0.5, 0, 1)
        eased = 0.4 * (3 * fraction**2 - 2 * fraction**3)
        return start + eased + np.array([np.interp(time_s, (2.5, 3, 4), (0, 0.1, -0.1)), 0, 0])

    eased = make_trajectory(0.5, [1], [start + 0.4])
    eased[2].points[0].velocities = np.zeros(3)
    sent = [
        eased,
        make_trajectory(2.5, [2], [start[:1] + 0.8], JOINTS[:1]),
        make_trajectory(3.0, [2], [start[:1] + 0.1], JOINTS[:1]),
        make_trajectory(4.0, [], []),
    ]
    episode = ReviewedEpisode(tmp_path, make_lagging_states(path), sent)
    assert episode.codes == [] and episode.is_usable_at(4.9)
    assert episode.get_max_error(path) < 0.002


def test_leader_arm_gives_the_labels_of_arm_and_gripper(tmp_path):
    def get_leader_positions(time_s):
        trigger = 1.0 if time_s > 2 else 0.0
        return [trigger, *(get_joint_positions(time_s) * [1, -1, 1] - [0, 0, 0.5])]

    names = ["trigger", "a", "b", "c"]
    keys = {
        "commands": {**LEADER, "names": names[1:], "scale": [1, -1, 1], "offset": [0, 0, 0.5]},
        "gripper_commands": {**LEADER, "names": names[:1], "scale": -0.08, "offset": 0.08},
        "gripper": GRIPPER,
    }
    gripper_states = make_gripper_states(lambda time_s: 0.08 if time_s < 2.1 else 0.02)
    episode = ReviewedEpisode(
        tmp_path,
        make_lagging_states(get_joint_positions),
        make_joint_states(get_leader_positions, "/leader", names),
        gripper_states,
        **keys,
    )
    assert episode.codes == [] and episode.get_max_error(get_joint_positions) < 0.001
    assert (episode.get_label(1)[3], episode.get_label(3)[3]) == (0.08, 0)
    recorded = list_recorded_sources(load_robot(tmp_path / "robot.yaml"))
    assert ("/leader", JOINT_STATE) in [source[:2] for source in recorded]


def test_leader_with_other_names_is_refused_with_the_key_to_set(tmp_path):
    get_leader_positions = make_joint_states(get_joint_positions, "/leader", ["a", "b", "c"])
    episode = ReviewedEpisode(
        tmp_path, make_lagging_states(get_joint_positions), get_leader_positions, commands=LEADER
    )
    assert episode.codes == ["unusable"] and "`commands.names`" in episode.messages


def test_partial_and_wrapped_joint_commands_are_merged(tmp_path):
    def path(time_s):
        return get_joint_positions(time_s) + np.array([0, 0, np.pi - 1.7])

    def get_wrapped(time_s):
        return (path(time_s) + np.pi) % (2 * np.pi) - np.pi

    first = make_joint_states(lambda time_s: get_wrapped(time_s)[:2], TARGETS, JOINTS[:2])
    second = make_joint_states(lambda time_s: get_wrapped(time_s)[2:], TARGETS, JOINTS[2:])
    second = [(time_s + 0.001, topic, message) for time_s, topic, message in second]
    episode = ReviewedEpisode(tmp_path, make_lagging_states(get_wrapped), first, second)
    assert episode.codes == [] and episode.get_max_error(path) < 0.015


def test_one_array_may_hold_arm_and_gripper(tmp_path):
    source = {"topic": "/all", "type": serialization.FLOAT_ARRAY}
    keys = {
        "commands": {**source, "indices": [0, 1, 2]},
        "gripper_commands": {**source, "indices": [3]},
        "gripper": GRIPPER,
    }
    sent = make_array_commands(lambda time_s: [*get_joint_positions(time_s), 0.05], topic="/all")
    episode = ReviewedEpisode(
        tmp_path,
        make_lagging_states(get_joint_positions),
        sent,
        make_gripper_states(lambda _: 0.05),
        **keys,
    )
    assert (
        episode.codes == []
        and episode.get_max_error(lambda time_s: [*get_joint_positions(time_s), 0.05]) < 0.001
    )


def test_twist_commands_give_measured_labels_advanced_by_the_lag(tmp_path):
    types = serialization.TYPESTORE.types
    zero = types["geometry_msgs/msg/Vector3"](0.0, 0.0, 0.0)
    sent = [(t, TARGETS, types["geometry_msgs/msg/Twist"](zero, zero)) for t in make_times(10)]
    controller = {"preset": "pose_topic", "topic": TARGETS, "frame": "b", "actuation_lag_s": 0.1}
    state = make_poses(lambda time_s: get_tool_pose(time_s - 0.1), "/pose")
    episode = ReviewedEpisode(tmp_path, state, sent, pose=True, controller=controller)
    assert episode.codes == ["velocity_commands"] and episode.get_max_error(get_tool_pose) < 0.001


def test_controller_state_reference_gives_labels(tmp_path):
    name = "control_msgs/msg/JointTrajectoryControllerState"
    store = get_typestore(Stores.ROS2_HUMBLE)
    fields = "string[] joint_names\ntrajectory_msgs/JointTrajectoryPoint reference"
    store.register(get_types_from_msg(fields, name))
    reports = [
        (
            t,
            "/report",
            store.types[name](
                JOINTS, make_trajectory(t, [0], [get_joint_positions(t)])[2].points[0]
            ),
        )
        for t in make_times(25)
    ]
    rows = sorted(
        reports + make_lagging_states(get_joint_positions) + make_images(), key=lambda row: row[0]
    )
    with Writer(tmp_path / "bag", version=8, storage_plugin=StoragePlugin.MCAP) as bag:
        types = {topic: message.__msgtype__ for _, topic, message in rows}
        channels = {
            t: bag.add_connection(t, message_type, typestore=store)
            for t, message_type in types.items()
        }
        for time_s, topic, message in rows:
            bag.write(
                channels[topic], to_epoch_ns(time_s), store.serialize_cdr(message, types[topic])
            )
    robot = load_robot(write_robot_file(tmp_path, commands={"topic": "/report", "type": name}))
    (episode,) = split_episodes(decode_bag(robot, find_single_bag(tmp_path / "bag")))
    targets = episode.load_tracks(robot)["arm.target"].to_signal()
    assert targets.interpolate(np.array([to_epoch_ns(2)]))[0] == pytest.approx(
        get_joint_positions(2)
    )
    with pytest.raises(ChronosError, match="ros2 bag record"):
        list_recorded_sources(robot)


@pytest.mark.parametrize(
    ("sent", "measured", "labels"),
    [
        # A reset has opened it, fully or in part.
        ([(0, 0.0), (3, 0.0)], (0.08, 0.03), (0.08, 0)),
        ([(0.2, 0.0), (3, 0.0)], (0.06, 0.03), (0.06, 0)),
        ([(0, 0.0)], (0.08, 0.08), (0.08, 0.08)),
        # A reset has closed it.
        ([(0, 0.08), (3, 0.08)], (0.03, 0.08), (0.03, 0.08)),
        # It holds something, and must keep its grasp force.
        ([(0, 0.0), (3, 0.08)], (0.05, 0.08), (0, 0.08)),
        ([(0, 0.0)], (0.05, 0.05), (0, 0)),
        # It gets no commands.
        ([], (0.06, 0.06), (0.06, 0.06)),
    ],
)
def test_first_gripper_command_is_a_label_only_if_active(tmp_path, sent, measured, labels):
    gripper_states = make_gripper_states(
        lambda time_s: measured[0] if time_s < 3.1 else measured[1]
    )
    episode = ReviewedEpisode(
        tmp_path,
        make_lagging_states(get_joint_positions),
        make_array_commands(get_joint_positions),
        gripper_states,
        make_gripper_commands(*sent),
        gripper=GRIPPER,
    )
    assert episode.codes == []
    assert (episode.get_label(1.5)[3], episode.get_label(4)[3]) == pytest.approx(labels)


@pytest.mark.parametrize("sent", [((0, 0), (0.01, 0), (2, 0)), ((0, 0), (2, 0.03))])
def test_first_command_is_stale_if_the_next_one_closes_the_gripper(tmp_path, sent):
    gripper_states = make_gripper_states(lambda time_s: 0.06 if time_s < 2.1 else 0.03)
    episode = ReviewedEpisode(
        tmp_path,
        make_lagging_states(get_joint_positions),
        make_array_commands(get_joint_positions),
        gripper_states,
        make_gripper_commands(*sent),
        gripper=GRIPPER,
    )
    assert episode.codes == [] and episode.get_label(1)[3] == pytest.approx(0.06)


def test_episode_in_degrees_is_excluded(tmp_path):
    episode = ReviewedEpisode(
        tmp_path, make_joint_states(lambda t: np.degrees(get_joint_positions(t))), labels="measured"
    )
    assert episode.codes == ["unit"] and "unit: deg" in episode.messages
    assert episode.material is None and list(episode.review.left_out_s) == ["unit"]


@pytest.mark.parametrize("form", ["one finger", "both fingers", "trajectory"])
def test_ros2_control_gripper_commands_give_labels(tmp_path, form):
    if form == "trajectory":
        sent = [make_trajectory(2, [0.2], [[0.01]], ["gap"], topic=GRIPPER_COMMANDS)]
    else:
        signs = np.array([1] if form == "one finger" else [1, -1])
        sent = make_array_commands(
            lambda time_s: signs * (0.08 if time_s < 2 else 0.01), topic=GRIPPER_COMMANDS
        )
    gripper_states = make_gripper_states(lambda time_s: np.interp(time_s, (2, 2.3), (0.08, 0.01)))
    episode = ReviewedEpisode(
        tmp_path,
        make_lagging_states(get_joint_positions),
        make_array_commands(get_joint_positions),
        gripper_states,
        sent,
        gripper=GRIPPER,
    )
    assert episode.codes == []
    assert (episode.get_label(1.9)[3], episode.get_label(2.3)[3]) == pytest.approx((0.08, 0.01))


@pytest.mark.parametrize(
    ("closed", "opened", "expected_text"), [(0, 255, "width_m"), (0.08, 0, "against")]
)
def test_episode_with_misscaled_or_inverted_gripper_commands_is_excluded(
    tmp_path, closed, opened, expected_text
):
    gripper_states = make_gripper_states(lambda time_s: 0.0 if 2.1 < time_s < 4.1 else 0.08)
    sent = make_gripper_commands((0, opened), (2, closed), (4, opened))
    episode = ReviewedEpisode(
        tmp_path,
        make_lagging_states(get_joint_positions),
        make_array_commands(get_joint_positions),
        gripper_states,
        sent,
        gripper=GRIPPER,
    )
    assert episode.codes == ["gripper"] and expected_text in episode.messages
    assert episode.material is None and list(episode.review.left_out_s) == ["gripper"]


def test_episode_starts_with_the_last_gripper_command_of_any_type(tmp_path):
    config = write_robot_file(tmp_path, gripper={**GRIPPER, "topic_type": "array"})
    robot = load_robot(config)
    recorder = EpisodeRecorder(tmp_path / "episodes", config, list_recorded_sources(robot))
    recorder.write(
        GRIPPER_COMMANDS,
        serialization.FLOAT_ARRAY,
        to_epoch_ns(0),
        serialization.serialize(serialization.make_float_array_message(np.array([0.02]))),
    )
    recorder.mark("start", to_epoch_ns(5))
    episode = recorder.mark("stop", to_epoch_ns(6))
    assert decode_bag(robot, find_single_bag(episode)).series[
        "arm.width"
    ].read_values().tolist() == [[0.02]]


@pytest.mark.parametrize(
    ("source", "expected_text"),
    [
        ({"type": "sensor_msgs/JointState"}, "Did you mean 'sensor_msgs/msg/JointState'"),
        ({"scale": [1, -1]}, "one for each of waist, shoulder, elbow"),
    ],
)
def test_invalid_command_source_is_refused(tmp_path, source, expected_text):
    with pytest.raises(ChronosError, match=expected_text):
        list_recorded_sources(load_robot(write_robot_file(tmp_path, commands=LEADER | source)))
