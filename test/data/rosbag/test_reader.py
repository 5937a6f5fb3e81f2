import json
import resource
import shutil

import numpy as np
import pytest
from rosbags.rosbag2 import Reader

from chronos_policy_ros import serialization
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.data.decoding.decoded_bag import decode_bag
from chronos_policy_ros.data.decoding.episode_markers import MARKER_TOPIC, MARKER_TYPE
from chronos_policy_ros.data.episode_recorder import EpisodeRecorder
from chronos_policy_ros.data.episodes.episode import split_episodes
from chronos_policy_ros.data.rosbag.reader import find_bags, find_single_bag
from chronos_policy_ros.data.rosbag.writer import BagWriter
from chronos_policy_ros.data.validation.episode_report import review_bag
from chronos_policy_ros.data.validation.topic_statistics import inspect_bag, summarize_topic
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.timing.units import MS, SECOND
from fixtures.browser import load_page
from fixtures.support import (
    CONVEYOR,
    EPOCH_NS,
    edit_robot_file,
    get_reference_data,
    rewrite_bag,
    run_json_command,
)

PUBLIC = {
    "all-types-mcap": set(),
    "bagel-db3-zstd": set(),
    "camera-compressed": {"clock_offset"},
    "iiwa-gazebo-ros2": {"clock_offset", "undecodable"},
    "nav2-mcap-zstd": {"clock_offset"},
    "pose-bad-quaternion": {"bad_quaternion"},
    "rosbag2-empty": {"empty"},
    "rosbag2-mcap-services": set(),
    "rosbag2-mcap-split": set(),
    "rosbag2-mcap-split-no-metadata": set(),
    "rosbag2-sqlite3-talker": set(),
    "rosbag2-sqlite3-wrong-rmw": {"undecodable"},
}
CAMERA = "/camera/image_raw"


def get_finding_codes(path):
    return {finding.code for finding in inspect_bag(find_single_bag(path))[1]}


@pytest.mark.parametrize("name", PUBLIC)
def test_public_bags_are_counted_and_not_modified(name):
    directory = get_reference_data("bags") / name
    before = {path: path.stat().st_mtime_ns for path in (directory, *directory.iterdir())}
    statistics, findings = inspect_bag(find_single_bag(directory))
    counts = json.loads((directory.parent / "counts.json").read_text())[name]
    assert {entry.topic: summarize_topic([entry]).count for entry in statistics} == counts
    assert PUBLIC[name] <= {finding.code for finding in findings}
    assert not {"truncated", "missing_messages"} & {finding.code for finding in findings}
    assert {path: path.stat().st_mtime_ns for path in (directory, *directory.iterdir())} == before


def test_written_bags_are_standard_and_have_no_findings(demonstrations):
    with Reader(demonstrations / "episode_000000") as reader:
        assert sum(1 for _ in reader.messages()) == reader.message_count > 500
    result = run_json_command("inspect", demonstrations)
    assert result["findings"] == []
    assert result["topics"][CAMERA]["stamp_age_ms"] == 150
    assert result["topics"][CAMERA]["rate_hz"] == pytest.approx(30, abs=0.5)


def test_truncated_bag_yields_its_readable_messages(demonstrations, tmp_path):
    bag = shutil.copytree(demonstrations / "episode_000000", tmp_path / "cut")
    (file,) = bag.glob("*.mcap")
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    assert {"truncated", "missing_messages"} <= get_finding_codes(bag)
    assert sum(1 for _ in find_single_bag(bag).read_records()) > 100
    file.write_bytes(b"no bag")
    with pytest.raises(ChronosError, match="not a readable"):
        get_finding_codes(bag)


def is_in_fault_interval(time_ns):
    return SECOND <= time_ns - EPOCH_NS < 1700 * MS


def test_issues_are_found_and_episodes_are_sorted_by_severity(demonstrations, tmp_path, robot):
    images = []

    def freeze_camera(topic, time_ns, message):
        if topic == CAMERA:
            images.append(message.data)
            message.data = images[0]
        return message

    def make_stamp_setter(value):
        def change(topic, time_ns, message):
            if topic == "/current_pose" and is_in_fault_interval(time_ns):
                message.header.stamp.sec = value
                message.header.stamp.nanosec *= bool(value)
            return message

        return change

    source = demonstrations / "episode_000000"
    gap = rewrite_bag(
        source,
        tmp_path / "<b>gap",
        lambda topic, t, m: None if topic == CAMERA and is_in_fault_interval(t) else m,
    )
    assert get_finding_codes(gap) == {"gap"}
    assert get_finding_codes(
        rewrite_bag(source, tmp_path / ".aside/zero", make_stamp_setter(0))
    ) == {"zero_stamps"}
    assert "backwards_stamps" in get_finding_codes(
        rewrite_bag(source, tmp_path / ".aside/back", make_stamp_setter(5))
    )
    rewrite_bag(source, tmp_path / "frozen", freeze_camera)
    rewrite_bag(
        source,
        tmp_path / "mute",
        lambda topic, _, message: None if topic == "/target_pose" else message,
    )
    shutil.copytree(source, tmp_path / "good")
    episodes = run_json_command(
        "inspect", tmp_path, "--config", CONVEYOR, "--html", tmp_path / "page.html"
    )["episodes"]
    assert [[f["code"] for f in episode["findings"]] for episode in episodes] == [
        ["unusable"],
        ["frozen"],
        ["gap"],
        [],
    ]
    page = (tmp_path / "page.html").read_text()
    assert "&lt;b&gt;gap" in page and "<b>" not in page and page.count("<figure>") == 32
    assert "Drop 2 of the 4." in page and "training can use nothing of it: mute, frozen." in page
    assert load_page(tmp_path / "page.html") == ([], 36)


def test_one_long_bag_splits_at_its_markers(tmp_path, robot):
    markers = {1: "start", 2: "stop", 3: "start", 4: "discard", 5: "start", 6: "success", 7: "stop"}
    with BagWriter(tmp_path / "long", CONVEYOR) as bag:
        for second, marker in markers.items():
            bag.write(
                MARKER_TOPIC,
                MARKER_TYPE,
                second * SECOND,
                serialization.serialize(serialization.make_string_message(marker)),
            )
    spans = [
        episode.span
        for episode in split_episodes(decode_bag(robot, find_single_bag(tmp_path / "long")))
    ]
    assert spans == [(SECOND, 2 * SECOND, False), (5 * SECOND, 7 * SECOND, True)]


def test_episode_uses_its_recorded_stamp_bias(demonstrations, tmp_path, robot):
    bag = shutil.copytree(demonstrations / "episode_000000", tmp_path / "episode")
    edit_robot_file(bag / "robot.yaml", {"streams.camera.stamp_bias_s": 0.04})
    capture_ns, arrival_ns = decode_bag(robot, find_single_bag(bag)).series["camera"].read_times()
    assert set(arrival_ns - capture_ns) == {190 * MS}


def test_full_disk_is_one_error_and_earlier_episodes_stay_intact(tmp_path):
    recorder, noise = (
        EpisodeRecorder(tmp_path, CONVEYOR),
        np.random.default_rng(0).integers(256, size=(300, 300, 3), dtype=np.uint8),
    )
    image_record = (
        CAMERA,
        "sensor_msgs/msg/Image",
        EPOCH_NS,
        serialization.serialize(serialization.make_image_message(EPOCH_NS, "", noise)),
    )
    recorder.mark("start", EPOCH_NS)
    recorder.write(*image_record)
    first = recorder.mark("stop", EPOCH_NS)
    recorder.mark("start", EPOCH_NS)
    original_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, original_limit[1]))
    try:
        with pytest.raises(ChronosError, match="Free some space"):
            for _ in range(10):
                recorder.write(*image_record)
                recorder.writer.flush()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limit)
    assert get_finding_codes(first) == set()
    assert sum(1 for _ in find_single_bag(tmp_path / "episode_0002").read_records()) >= 3


def test_numbering_and_order_continue_after_episodes_of_earlier_releases(tmp_path):
    (tmp_path / ".discarded/take_0004").mkdir(parents=True)
    for name in ("take_0001", "take_0003"):
        BagWriter(tmp_path / name, CONVEYOR).close()
    recorder = EpisodeRecorder(tmp_path, CONVEYOR)
    for marker in ("start", "discard", "start", "start", "stop"):
        recorder.mark(marker, EPOCH_NS)
    names = [bag.path.name for bag in find_bags([tmp_path])]
    assert names == ["take_0001", "take_0003", "episode_0006", "episode_0007"]


def test_robot_file_is_generated_from_a_bag(demonstrations, tmp_path):
    run_json_command("init", demonstrations, "--out", tmp_path / "robot.yaml")
    robot = load_robot(tmp_path / "robot.yaml")
    assert robot.arms["arm"].gripper.topic == "/target_gripper"
    assert review_bag(robot, find_bags([demonstrations])[0])[0].findings == []
