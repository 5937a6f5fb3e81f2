"""Synthetic drivers for benchmarks: high-rate sensors, and an arm whose pose is its target."""

import time

import numpy as np

from chronos_policy_ros import serialization
from chronos_policy_ros.allocator import disable_heap_trimming
from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.ros.bringup.processes import NodeOptions
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.core.qos import make_qos_profile
from chronos_policy_ros.ros.core.subscriptions import PollingSubscription
from chronos_policy_ros.sensors.decoding import decode_pose
from chronos_policy_ros.serialization import POSE
from chronos_policy_ros.timing.units import MS, SECOND

SEQUENCE_MODULUS = 1000
"""A stamp modulo this is its topic's sequence number, so that lost messages can be counted."""
_FOLLOW_NS = 10 * MS
_RATES_HZ = {"image": 30, "joints": 100, "pose": 1000, "wrench": 1000}


def main(connection: NodeHandle, options: NodeOptions) -> None:
    # Otherwise this driver's page faults would dominate the measured image latency.
    disable_heap_trimming()
    robot = connection.load_robot(options.config)
    streams = [robot.streams[name] for name in options.streams.split(",")]
    publishers = [
        connection.create_publisher(stream.topic, stream.message_type, 100) for stream in streams
    ]
    targets = PollingSubscription(
        connection, "target_pose", POSE, make_qos_profile(1, reliable=False)
    )
    PollingSubscription(
        connection, "target_gripper", serialization.WIDTH, make_qos_profile(1, reliable=False)
    )
    pose: Floats = np.array([0.3, 0.24, 0.5, -0.7071, -0.7071, 0, 0])
    frames = np.random.default_rng(0).integers(256, size=(2, 480, 640, 3), dtype=np.uint8)
    sent_counts, start_ns = [0] * len(streams), time.monotonic_ns()
    follow_ns = start_ns
    while not connection.stopping.is_set():
        time.sleep((MS - (time.monotonic_ns() - start_ns) % MS) / SECOND)
        if time.monotonic_ns() >= follow_ns:
            follow_ns = time.monotonic_ns() + _FOLLOW_NS
            for data, _ in targets.take():
                pose = decode_pose(serialization.deserialize(data, POSE))
        for index, stream in enumerate(streams):
            rate_hz = _RATES_HZ[stream.type]
            while sent_counts[index] * SECOND < (time.monotonic_ns() - start_ns) * rate_hz:
                stamp_ns = (
                    time.time_ns() // SEQUENCE_MODULUS * SEQUENCE_MODULUS
                    + sent_counts[index] % SEQUENCE_MODULUS
                )
                if stream.joint_names:
                    message = serialization.make_joint_state_message(
                        stamp_ns, stream.joint_names, np.array([0.05])
                    )
                elif stream.type == "image":
                    message = serialization.make_image_message(
                        stamp_ns, "", frames[sent_counts[index] % 2]
                    )
                elif stream.type == "pose":
                    message = serialization.make_pose_message(stamp_ns, "world", pose)
                else:
                    message = serialization.make_wrench_message(stamp_ns, "tool", np.zeros(6))
                publishers[index].publish(serialization.serialize(message))
                sent_counts[index] += 1
