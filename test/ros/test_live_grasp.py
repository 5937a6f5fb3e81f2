"""A firm grasp by mock arms whose gripper is part of the arm's command, one for each message."""

import json
import threading
import time

import numpy as np
import pytest

from chronos_policy_ros import serialization
from chronos_policy_ros.messages import ActionChunk, ExecutorStatus, ServerStatus
from chronos_policy_ros.ros.bringup.process_manager import ProcessManager
from chronos_policy_ros.ros.bringup.processes import NodeOptions, NodeProcess
from chronos_policy_ros.ros.client.startup import wait_until_ready
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.core.subscriptions import TypedSubscription
from chronos_policy_ros.ros.core.typesupport import load_interface_type, require_ros
from fixtures.support import wait_until

JOINTS = ["shoulder", "elbow"]
OPEN_WIDTH, OBJECT_WIDTH, SQUEEZE_WIDTH = 1.5, 0.8, 0.1
TIMEOUT_S = 2
ARMS = {
    "forward_position": (serialization.FLOAT_ARRAY, 2),
    "joint_trajectory": (serialization.TRAJECTORY, 0),
    "joint_state": (serialization.JOINT_STATE, 1),
}
"""By preset, which is also the arm's name: the command's type, and the gripper's index in it."""


class MockArm:
    """It is at its last command, except that an object stops the gripper."""

    def __init__(self, connection, preset):
        self._type, self._gripper_index = ARMS[preset]
        self._names = np.insert(JOINTS, self._gripper_index, "gripper").tolist()
        self.positions = {"shoulder": 0.0, "elbow": 0.5, "gripper": OPEN_WIDTH}
        self.widths = []
        self.is_blocked = False
        connection.node.create_subscription(
            load_interface_type(self._type), f"/{preset}/command", self._on_command, 10
        )
        self._publisher = connection.create_publisher(f"/{preset}/state", serialization.JOINT_STATE)

    def _on_command(self, message):
        if self._type == serialization.FLOAT_ARRAY:
            names, values = self._names, message.data
        elif self._type == serialization.TRAJECTORY:
            names, values = message.joint_names, message.points[-1].positions
        else:
            names, values = message.name, message.position
        self.widths.append(values[self._gripper_index])
        command = dict(zip(names, values, strict=True))
        if not self.is_blocked:
            self.positions = command | {"gripper": max(command["gripper"], OBJECT_WIDTH)}

    def publish_state(self, now_ns):
        names, values = zip(*self.positions.items(), strict=True)
        message = serialization.make_joint_state_message(now_ns, names, np.array(values))
        self._publisher.publish(serialization.serialize(message))


class MockRobot:
    """The arms, and a policy server that repeats `action` for each."""

    def __init__(self, connection):
        self._connection = connection
        self.arms = [MockArm(connection, preset) for preset in ARMS]
        self.status = self.action = None
        self._statuses = TypedSubscription(connection, ExecutorStatus)
        connection.create_typed_publisher(ActionChunk)
        connection.create_typed_publisher(ServerStatus)
        connection.spin()

    def run(self):
        while not self._connection.stopping.wait(0.04):
            now_ns = time.time_ns()
            for arm in self.arms:
                arm.publish_state(now_ns)
            for status, _ in self._statuses.take_messages():
                self.status = status
            self._connection.publish(ServerStatus(0, "test", "none"))
            if self.status and (action := self.action):
                rows, leads_ns = np.tile(action, 10 * len(ARMS)), np.zeros(2 * len(ARMS), int)
                times_ns = now_ns, now_ns, now_ns, 50_000_000
                chunk = ActionChunk(self.status.run, *times_ns, 10, rows, leads_ns)
                self._connection.publish(chunk)

    def wait_for_commands(self, count):
        expected_counts = {arm: len(arm.widths) + count for arm in self.arms}
        wait_until(lambda: all(len(arm.widths) >= expected_counts[arm] for arm in self.arms))


@pytest.fixture
def mock_robot():
    require_ros()
    with NodeHandle("driver") as connection:
        robot = MockRobot(connection)
        thread = threading.Thread(target=robot.run)
        thread.start()
        yield robot
        connection.stopping.set()
        thread.join()


def write_robot_file(path):
    streams, arms = {"camera": {"type": "image", "topic": "/camera"}}, {}
    for preset, (_, index) in ARMS.items():
        stream = {"type": "joints", "topic": f"/{preset}/state", "max_age_s": TIMEOUT_S}
        streams[preset] = stream | {"names": JOINTS}
        streams[f"{preset}_gripper"] = stream | {"names": ["gripper"]}
        arms[preset] = {
            "action": "joints",
            "state": preset,
            "controller": {"preset": preset, "topic": f"/{preset}/command", "rate_hz": 50},
            "gripper": {"state": f"{preset}_gripper", "command_index": index, "width_m": [0, 1.7]},
            "limits": {"joint_range_rad": dict.fromkeys(JOINTS, (-1, 1))},
        }
    policy = {"server_timeout_s": TIMEOUT_S}
    path.write_text(json.dumps({"version": 1, "streams": streams, "arms": arms, "policy": policy}))
    return path


def test_grasp_causes_no_hold_and_survives_one(mock_robot, connection, tmp_path):
    options = NodeOptions(config=write_robot_file(tmp_path / "robot.yaml"), with_model=False)
    with ProcessManager([NodeProcess("executor", options)]) as stack:
        wait_until_ready(connection, stack.check)
        connection.call("/executor/start")
        mock_robot.wait_for_commands(1)
        assert [arm.widths[0] for arm in mock_robot.arms] == [OPEN_WIDTH] * len(ARMS)

        mock_robot.action = [0.1, 0.5, SQUEEZE_WIDTH]
        wait_until(lambda: all(arm.widths[-1] == SQUEEZE_WIDTH for arm in mock_robot.arms))
        for arm in mock_robot.arms:
            arm.widths.clear()
        # At 50 Hz, these last longer than any stall of an arm joint may.
        mock_robot.wait_for_commands(110)
        assert mock_robot.status.state == "running"

        mock_robot.arms[0].is_blocked = True
        mock_robot.action = [0.1, 0.65, SQUEEZE_WIDTH]
        wait_until(lambda: mock_robot.status.state == "hold")
        assert mock_robot.status.reason == "not_following"
        assert "at elbow" in mock_robot.status.message

        mock_robot.action, mock_robot.arms[0].is_blocked = None, False
        connection.call("/executor/stop")
        connection.call("/executor/start")
        mock_robot.wait_for_commands(5)
        connection.call("/executor/stop")
    for arm in mock_robot.arms:
        assert set(arm.widths) == {SQUEEZE_WIDTH}
