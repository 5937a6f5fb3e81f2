"""A video topic through DDS and a sensor node."""

import itertools
import time

import numpy as np

from chronos_policy_ros import serialization
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.messages import Samples, decode_samples
from chronos_policy_ros.ros.bringup.process_manager import ProcessManager
from chronos_policy_ros.ros.bringup.processes import NodeOptions, list_sensor_processes
from chronos_policy_ros.ros.core.node_handle import IMAGE_SAMPLES_TOPIC
from chronos_policy_ros.ros.core.subscriptions import TypedSubscription
from chronos_policy_ros.serialization import FFMPEG_PACKET
from fixtures.support import edit_robot_file, wait_until
from fixtures.video import SIDE, encode_texture, make_video_message, render_image


def test_sensor_node_joins_a_lossy_video_and_publishes_only_intact_images(tmp_path, connection):
    camera = {"type": "ffmpeg_packet", "topic": "/video", "size": [SIDE, SIDE]}
    path = edit_robot_file(tmp_path / "robot.yaml", {"streams.camera": camera})
    robot = load_robot(path)
    publisher = connection.create_publisher("/video", FFMPEG_PACKET)
    subscription = TypedSubscription(connection, Samples, IMAGE_SAMPLES_TOPIC)
    packets = itertools.cycle(packet for packet in encode_texture()[:20] if packet[0] != 4)
    indices_by_stamp, received = {}, set()

    def exchange_messages():
        packet, stamp_ns = next(packets), time.time_ns()
        indices_by_stamp[stamp_ns] = packet[0]
        message = make_video_message(FFMPEG_PACKET, stamp_ns, packet)
        publisher.publish(serialization.serialize(message))
        for samples, _ in subscription.take_messages():
            images = decode_samples(samples, robot.streams["camera"])
            for capture_ns, pixels in zip(samples.capture_ns, images, strict=True):
                index = indices_by_stamp[capture_ns]
                assert np.abs(pixels.astype(int) - render_image(index)).mean() < 6
                received.add(index)
        return len(received) >= 14

    processes = list_sensor_processes(robot, NodeOptions(config=path))
    with ProcessManager([process for process in processes if process.options.streams == "camera"]):
        wait_until(exchange_messages)
    assert received == {*range(4), *range(10, 20)}
