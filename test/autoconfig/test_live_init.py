"""`chronos init` on two idle leader-follower pairs, one for each way of taking commands."""

import threading
import time

import numpy as np
from rclpy.parameter_service import ParameterService
from rclpy.qos import DurabilityPolicy, QoSProfile

from chronos_policy_ros import serialization
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.core.typesupport import load_interface_type, require_ros
from chronos_policy_ros.serialization import FLOAT_ARRAY, JOINT_STATE
from fixtures.support import run_chronos

JOINTS = ["first", "second", "gripper"]
CONTROLLER_JOINTS = ["second", "gripper", "first"]
COMMAND_TYPES = {"/left/arm/commands": FLOAT_ARRAY, "/right/joint_states": JOINT_STATE}
STATE_TOPICS = ["/left/joint_states", "/right/feedback", "/left/leader", "/right/leader"]
JOINT_XML = '<joint name="{}" type="revolute"><limit lower="-1" upper="2" velocity="5"/></joint>'


def run_drivers(connection):
    node = connection.node
    node.declare_parameter("joints", CONTROLLER_JOINTS)
    ParameterService(node)
    for topic, message_type in COMMAND_TYPES.items():
        node.create_subscription(load_interface_type(message_type), topic, lambda _: None, 1)
    string_class = load_interface_type("std_msgs/msg/String")
    latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    urdf = f"<robot>{''.join(map(JOINT_XML.format, JOINTS))}</robot>"
    node.create_publisher(string_class, "/robot_description", latched).publish(
        string_class(data=urdf)
    )
    states = [connection.create_publisher(topic, JOINT_STATE) for topic in STATE_TOPICS]
    camera = connection.create_publisher("/top/image_raw", "sensor_msgs/msg/Image")
    connection.spin()
    while not connection.stopping.wait(0.1):
        for index, publisher in enumerate(states):
            positions = np.full(3, 0.01 * index)
            message = serialization.make_joint_state_message(time.time_ns(), JOINTS, positions)
            publisher.publish(serialization.serialize(message))
        image = serialization.make_image_message(time.time_ns(), "", np.ones((8, 8, 3), np.uint8))
        camera.publish(serialization.serialize(image))


def test_idle_pairs_get_their_controllers_leaders_and_urdf_ranges(tmp_path):
    require_ros()
    with NodeHandle("drivers") as connection:
        thread = threading.Thread(target=run_drivers, args=(connection,))
        thread.start()
        try:
            result = run_chronos("init", "--out", tmp_path / "robot.yaml")
        finally:
            connection.stopping.set()
            thread.join()
    assert result.returncode == 0, result.stderr
    robot = load_robot(tmp_path / "robot.yaml")
    assert [arm.controller.topic for arm in robot.arms.values()] == list(COMMAND_TYPES)
    orders = [list(robot.get_command_joint_names(arm)) for arm in robot.arms.values()]
    assert orders == [CONTROLLER_JOINTS, JOINTS]
    for side, arm in robot.arms.items():
        assert (arm.operator.commands.topic, arm.operator.mode) == (f"/{side}/leader", "absolute")
        assert {arm.gripper.width_m, *arm.limits.joint_range_rad.values()} == {(-1, 2)}
    assert robot.streams["top"].is_camera
