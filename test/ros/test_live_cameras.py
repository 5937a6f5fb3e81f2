"""The camera node and groups, with video files as cameras."""

import importlib.util
import subprocess

import cv2
import numpy as np
import pytest

from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.messages import Samples, decode_samples
from chronos_policy_ros.ros.bringup.process_manager import ProcessManager
from chronos_policy_ros.ros.bringup.processes import (
    NodeOptions,
    list_camera_processes,
    list_sensor_processes,
)
from chronos_policy_ros.ros.core.node_handle import IMAGE_SAMPLES_TOPIC
from chronos_policy_ros.ros.core.subscriptions import TypedSubscription
from fixtures.support import edit_robot_file, wait_until


@pytest.fixture
def stereo(tmp_path):
    """Two video files as cameras, one at half the other's rate. Both are pure red."""
    changes = {}
    for name, rate_hz in (("camera", 40), ("right", 20)):
        video = cv2.VideoWriter(
            str(tmp_path / f"{name}.avi"), cv2.VideoWriter.fourcc(*"MJPG"), rate_hz, (64, 48)
        )
        for _ in range(30 * rate_hz):
            video.write(np.full((48, 64, 3), (0, 0, 255), np.uint8))
        video.release()
        changes[f"streams.{name}"] = {
            "type": "image",
            "topic": f"/{name}",
            "device": {"path": f"{name}.avi"},
        }
    return changes


def collect_capture_times(path, connection, count):
    options, robot, capture_times = (
        NodeOptions(config=path),
        load_robot(path),
        {"camera": [], "right": []},
    )
    subscription = TypedSubscription(connection, Samples, IMAGE_SAMPLES_TOPIC)

    def poll_samples():
        for samples, _ in subscription.take_messages():
            assert decode_samples(samples, robot.streams["right"])[
                0, 0, 0
            ].tolist() == pytest.approx([255, 0, 0], abs=3)
            capture_times[samples.stream] += samples.capture_ns.tolist()
        return min(map(len, capture_times.values())) >= count

    with ProcessManager(
        [*list_camera_processes(robot, options), *list_sensor_processes(robot, options)]
    ):
        wait_until(poll_samples)
    return capture_times


def test_video_file_camera_keeps_its_capture_times(stereo, tmp_path, connection):
    capture_times = collect_capture_times(
        edit_robot_file(tmp_path / "robot.yaml", stereo), connection, 20
    )
    assert np.median(np.diff(capture_times["right"])) == pytest.approx(50e6, abs=1e5)
    assert np.median(np.diff(capture_times["camera"])) == pytest.approx(25e6, abs=1e5)


def test_group_publishes_only_synchronized_sets(stereo, tmp_path, connection):
    groups = {"groups.stereo": {"streams": ["camera", "right"], "tolerance_s": 0.013}}
    path = edit_robot_file(tmp_path / "robot.yaml", stereo | groups)
    if importlib.util.find_spec("message_filters") is None:
        command = list_sensor_processes(load_robot(path), NodeOptions(config=path))[0].command
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert "`groups` needs the ROS package message_filters" in result.stderr
        return
    capture_times = collect_capture_times(path, connection, 20)
    assert (
        np.abs(np.subtract(capture_times["camera"][:20], capture_times["right"][:20])).max() <= 13e6
    )
