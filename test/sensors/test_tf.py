import numpy as np
import pytest
from rosbags.rosbag2 import Reader
from scipy.spatial.transform import Rotation

from chronos_policy_ros import serialization
from chronos_policy_ros.autoconfig.generator import generate_robot_file
from chronos_policy_ros.autoconfig.sampling import sample_topics
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.config.streams import parse_stream
from chronos_policy_ros.data.calibration import estimate_actuation_lag
from chronos_policy_ros.data.decoding.decoded_bag import decode_bag
from chronos_policy_ros.data.episode_recorder import EpisodeRecorder, list_recorded_sources
from chronos_policy_ros.data.rosbag.reader import find_single_bag
from chronos_policy_ros.sensors.reader import StreamReader
from chronos_policy_ros.timing.units import MS, SECOND
from fixtures.support import EPOCH_NS, edit_robot_file

IDENTITY = np.array([0, 0, 0, 0, 0, 0, 1.0])


def make_reader(frame="base_link", child_frame="tool0"):
    keys = {"type": "tf", "frame": frame, "child_frame": child_frame}
    return StreamReader("pose", parse_stream(keys))


def send_transforms(reader, time_ms, poses, topic="/tf"):
    time_ns = EPOCH_NS + time_ms * MS
    data = serialization.serialize(serialization.make_transforms_message(time_ns, poses))
    return reader.read_serialized(data, time_ns + MS, topic)


def to_matrix(pose):
    result = np.eye(4)
    result[:3, :3] = Rotation.from_quat(pose[3:]).as_matrix()
    result[:3, 3] = pose[:3]
    return result


@pytest.mark.parametrize("seed", range(10))
def test_lookup_matches_the_product_of_transform_matrices(seed):
    rng = np.random.default_rng(seed)
    world, poses = {"f0": np.eye(4)}, {}
    for index in range(1, 9):
        parent, quat = f"f{rng.integers(index)}", rng.normal(size=4)
        pose = np.r_[rng.normal(size=3), quat / np.linalg.norm(quat)]
        poses[parent, f"f{index}"] = pose
        world[f"f{index}"] = world[parent] @ to_matrix(pose)
    frame, child = rng.choice(list(world), 2, replace=False).tolist()
    sample = send_transforms(make_reader(frame, child), 0, poses)
    assert np.allclose(to_matrix(sample.value), np.linalg.inv(world[frame]) @ world[child])


def test_edges_at_different_rates_are_read_at_the_stalest_ones_stamp():
    def compute_pose(time_ms):
        return np.r_[time_ms / 1000, 0, 0, Rotation.from_euler("z", time_ms / 100).as_quat()]

    reader, samples = make_reader(), []
    tool = IDENTITY + (0.1, 0, 0, 0, 0, 0, 0)
    send_transforms(reader, -60_000, {("flange", "tool0"): tool}, "/tf_static")
    for time_ms in range(400):
        if time_ms % 10 == 0:
            samples.append(
                send_transforms(reader, time_ms, {("base_link", "arm"): compute_pose(time_ms)})
            )
        if time_ms in (3, 53, 103):
            samples.append(
                send_transforms(reader, time_ms, {("arm", "flange"): compute_pose(time_ms)})
            )
    samples = [sample for sample in samples if sample]
    times_ms = [(sample.capture_ns - EPOCH_NS) // MS for sample in samples]
    assert times_ms == [3, 50, 53, 100, 103]
    for time_ms, sample in zip(times_ms, samples, strict=True):
        expected = (
            to_matrix(compute_pose(time_ms)) @ to_matrix(compute_pose(time_ms)) @ to_matrix(tool)
        )
        assert np.allclose(to_matrix(sample.value), expected)
    assert "no newer transform from 'arm' to 'flange'" in reader.health.problem


@pytest.mark.parametrize(
    ("edges", "topic", "expected_error"),
    [
        ([("base_link", "tcp")], "/tf", "no frame 'tool0'. It has base_link, tcp."),
        ([("base_link", "a"), ("b", "tool0")], "/tf", "end at 'base_link' and 'b'"),
        ([("base_link", "a"), ("b", "tool0"), ("tool0", "b")], "/tf", "does not connect"),
        ([("base_link", "tool0")], "/tf_static", "only static"),
    ],
)
def test_failed_lookup_reports_its_cause(edges, topic, expected_error):
    reader = make_reader()
    assert send_transforms(reader, 0, dict.fromkeys(edges, IDENTITY), topic) is None
    assert expected_error in reader.health.problem


def test_unrelated_edges_do_not_clear_an_error():
    reader = make_reader()
    assert send_transforms(reader, 0, {("base_link", "tool0"): IDENTITY * 2}) is None
    assert send_transforms(reader, 1, {("base_link", "wheel"): IDENTITY}) is None
    assert "quaternion" in reader.health.problem


def test_later_episode_has_static_transforms_for_init_decoding_and_calibration(tmp_path):
    def compute_target(time_ns):
        time_s = (time_ns - EPOCH_NS) / SECOND
        return IDENTITY + (0.1 * np.sin(3 * time_s), 0.1 * np.sin(5 * time_s), 0, 0, 0, 0, 0)

    def write(topic, time_ns, message):
        recorder.write(topic, message.__msgtype__, time_ns, serialization.serialize(message))

    keys = {"type": "tf", "frame": "base_link", "child_frame": "tool0"}
    path = edit_robot_file(tmp_path / "robot.yaml", {"streams.pose": keys})
    robot = load_robot(path)
    recorder = EpisodeRecorder(tmp_path, path, list_recorded_sources(robot))
    for edge, height_m in [(("base_link", "a"), 9), (("b", "tool0"), 1), (("base_link", "a"), 2)]:
        raised = {edge: IDENTITY + (0, 0, height_m, 0, 0, 0, 0)}
        write("/tf_static", EPOCH_NS - SECOND, serialization.make_transforms_message(0, raised))
    recorder.mark("start", EPOCH_NS - MS)
    recorder.mark("start", EPOCH_NS)
    write(
        "/image",
        EPOCH_NS,
        serialization.make_image_message(EPOCH_NS, "", np.zeros((8, 8, 3), np.uint8)),
    )
    for time_ns in range(EPOCH_NS, EPOCH_NS + 12 * SECOND, 20 * MS):
        command = compute_target(time_ns) + (0, 0, 3, 0, 0, 0, 0)
        write(
            "/target_pose", time_ns, serialization.make_pose_message(time_ns, "base_link", command)
        )
        moved = {("a", "b"): compute_target(time_ns - 60 * MS)}
        write("/tf", time_ns + MS, serialization.make_transforms_message(time_ns, moved))
    bag = find_single_bag(recorder.finish())
    with Reader(bag.path) as reader:
        qos_profiles = {
            connection.topic: connection.ext.offered_qos_profiles
            for connection in reader.connections
        }
        assert [qos.durability.name for qos in qos_profiles["/tf_static"]] == ["TRANSIENT_LOCAL"]
        assert sum(connection.topic == "/tf_static" for connection, _, _ in reader.messages()) == 2

    series = decode_bag(robot, bag).series["pose"]
    assert (series.count, series.frame) == (600, "base_link")
    assert np.allclose(series.read_values()[:, 2], 3)
    (tmp_path / "draft.yaml").write_text(generate_robot_file(*sample_topics(bag)))
    generated = load_robot(tmp_path / "draft.yaml")
    assert generated.streams["pose"] == robot.streams["pose"]
    assert generated.arms["arm"].limits.workspace_m.z == (2.9, 3.1)
    lag = estimate_actuation_lag(bag, "/target_pose", "/tf", [robot.streams["pose"]])
    assert lag.lag_ms == pytest.approx(60, abs=12)
