"""Benchmark baselines in plain rclpy: a wrench subscriber, a timer and an image subscriber."""

import time
from typing import Any

from chronos_policy_ros import serialization
from chronos_policy_ros.allocator import disable_heap_trimming
from chronos_policy_ros.ros.bringup.processes import NodeOptions
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.core.qos import make_qos_profile
from chronos_policy_ros.ros.core.realtime import enable_realtime_scheduling
from chronos_policy_ros.ros.core.typesupport import load_interface_type
from chronos_policy_ros.serialization import POSE, WRENCH
from chronos_policy_ros.timing.units import MS

TOPIC = "/baseline"


def main(connection: NodeHandle, options: NodeOptions) -> None:
    # As in our sensor node. Otherwise page faults would dominate the image subscriber's time.
    disable_heap_trimming()
    node = connection.node
    if options.streams == "listener":
        received: list[Any] = []
        node.create_subscription(load_interface_type(WRENCH), "/wrench", received.append, 1000)
    elif options.streams == "timer":
        targets, pose = connection.create_publisher(TOPIC, POSE), load_interface_type(POSE)()

        def publish_target() -> None:
            pose.header.stamp = node.get_clock().now().to_msg()
            targets.publish(pose)

        node.create_timer(0.002, publish_target)
        enable_realtime_scheduling()
    else:
        delays = connection.create_publisher(TOPIC, serialization.WIDTH, 1000)

        def on_image(message: Any) -> None:
            delay_ms = (time.time_ns() - serialization.get_stamp_ns(message)) / MS
            delays.publish(serialization.serialize(serialization.make_width_message(delay_ms)))

        image_type = load_interface_type("sensor_msgs/msg/Image")
        qos = make_qos_profile(5, reliable=False)
        node.create_subscription(image_type, "/camera/image_raw", on_image, qos)
    connection.run_callbacks()
