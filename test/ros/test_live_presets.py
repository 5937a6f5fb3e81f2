"""Each preset against a fake controller that accepts only what the real one accepts."""

import threading
import time
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import pytest
from rclpy.action import ActionServer
from rclpy.qos import QoSProfile, qos_profile_sensor_data, qos_profile_system_default

from chronos_policy_ros import serialization
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.messages import ActionChunk, ExecutorStatus, MotionTrace, ServerStatus
from chronos_policy_ros.ros.bringup.process_manager import ProcessManager
from chronos_policy_ros.ros.bringup.processes import NodeOptions, NodeProcess
from chronos_policy_ros.ros.client.startup import wait_until_ready
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.core.subscriptions import TypedSubscription
from chronos_policy_ros.ros.core.typesupport import load_interface_type
from chronos_policy_ros.ros.executor import run_manager
from chronos_policy_ros.ros.executor.controller_output import ControllerOutput
from chronos_policy_ros.ros.executor.shared_executor import SharedExecutor
from chronos_policy_ros.ros.nodes.executor import ExecutorNode
from chronos_policy_ros.serialization import FLOAT_ARRAY, POSE, STIFFNESS, TRAJECTORY, WRENCH
from fixtures.driver_types import PACKAGE, require_driver_types
from fixtures.live import write_long_timeout_config
from fixtures.support import edit_robot_file, wait_until

START = np.array([0.3, 0.2, 0.4, 0, 0, 0, 1.0])
JOINTS = ["shoulder", "elbow", "wrist"]
DEFAULT = qos_profile_system_default


class ControllerSpec(NamedTuple):
    keys: dict
    topic: str
    type: str
    qos: object
    frame: str | None = None
    """Targets in any other frame are dropped."""
    stiffness: tuple | None = None


CONTROLLERS = {
    "crisp": ControllerSpec(
        {}, "/target_pose", POSE, QoSProfile(depth=1), None, ("/target_stiffness", FLOAT_ARRAY)
    ),
    "fzi": ControllerSpec(
        {"name": "motion", "fixed_stiffness_n_per_m": [500, 500, 500]},
        "/motion/target_frame",
        POSE,
        QoSProfile(depth=3),
        "base",
    ),
    "mayr": ControllerSpec(
        {"name": "spring"},
        "/spring/reference_pose",
        POSE,
        DEFAULT,
        "base",
        ("/spring/set_cartesian_stiffness", WRENCH),
    ),
    "pose_topic": ControllerSpec(
        {"topic": "/servo/pose_target_cmds", "stiffness_topic": "/matrix"},
        "/servo/pose_target_cmds",
        POSE,
        DEFAULT,
        "base",
        ("/matrix", STIFFNESS),
    ),
    "forward_position": ControllerSpec(
        {"name": "forward"}, "/forward/commands", FLOAT_ARRAY, DEFAULT
    ),
    "joint_trajectory": ControllerSpec(
        {"name": "path"}, "/path/joint_trajectory", TRAJECTORY, DEFAULT
    ),
}


class FakeController:
    """An arm that is at its last accepted target. It reports best effort, as Franka's does."""

    def __init__(self, connection, broadcaster, controller):
        self.connection, self.controller, self.state = connection, controller, START.copy()
        self.rejections, self.stiffness_messages = [], []
        node = connection.node
        node.create_subscription(
            load_interface_type(controller.type), controller.topic, self._on_target, controller.qos
        )
        if controller.stiffness:
            topic, type_name = controller.stiffness
            node.create_subscription(
                load_interface_type(type_name),
                topic,
                self.stiffness_messages.append,
                controller.qos,
            )
        self._pose = broadcaster.node.create_publisher(
            load_interface_type(POSE), "/current_pose", qos_profile_sensor_data
        )
        self._joints = connection.create_publisher("/joint_states", "sensor_msgs/msg/JointState")
        self._statuses = TypedSubscription(connection, ExecutorStatus)
        connection.create_typed_publisher(ActionChunk)
        connection.create_typed_publisher(ServerStatus)
        connection.spin()
        self.action = None
        self.thread = threading.Thread(target=self._publish_state)
        self.thread.start()

    def _on_target(self, message):
        if self.connection.node.count_publishers(self.controller.topic) > 1:
            self.rejections.append("two publishers")
        elif self.controller.type == FLOAT_ARRAY:
            self.state[:3] = message.data
        elif self.controller.type == TRAJECTORY:
            point = message.points[-1]
            if (
                serialization.get_stamp_ns(message)
                or not point.time_from_start.nanosec
                or any(point.velocities)
            ):
                self.rejections.append("it ends in the past, or in motion")
            else:
                self.state[:3] = [point.positions[message.joint_names.index(n)] for n in JOINTS]
        elif self.controller.frame not in (None, message.header.frame_id):
            self.rejections.append("frame")
        elif abs(time.time_ns() - serialization.get_stamp_ns(message)) > 10**9:
            self.rejections.append("stamp")
        else:
            self.state[:3] = [getattr(message.pose.position, axis) for axis in "xyz"]

    def _publish_state(self):
        cycle, status = 0, None
        while not self.connection.stopping.wait(0.01):
            now_ns, cycle = time.time_ns(), cycle + 1
            self._pose.publish(
                serialization.serialize(serialization.make_pose_message(now_ns, "base", self.state))
            )
            # In alphabetical order, as UR's driver sends them.
            joints = serialization.make_joint_state_message(
                now_ns, sorted(JOINTS), self.state[[1, 0, 2]]
            )
            self._joints.publish(serialization.serialize(joints))
            for status, _ in self._statuses.take_messages():  # noqa: B007
                pass
            if cycle % 10 == 0:
                self.connection.publish(ServerStatus(0, "test", "none"))
            if cycle % 10 == 0 and status and self.action is not None:
                rows = np.tile(self.action, 10).astype(float)
                self.connection.publish(
                    ActionChunk(
                        status.run, now_ns, now_ns, now_ns, 50_000_000, 10, rows, np.zeros(2, int)
                    )
                )


def make_executor_process(path, preset, **overrides):
    controller = CONTROLLERS[preset]
    changes = {
        "streams.wrench": None,
        "arms.arm.force": None,
        "arms.arm.gripper": None,
        "arms.arm.home": None,
        "arms.arm.action": "compliance",
        "arms.arm.controller": {
            "preset": preset,
            "frame": "base",
            "rate_hz": 50,
            **controller.keys,
        },
        "arms.arm.limits": {"workspace_m": {"x": [0, 1], "y": [0, 1], "z": [0, 1]}},
    }
    if controller.type != POSE:
        changes |= {
            "streams.joints": {"type": "joints", "topic": "/joint_states", "names": JOINTS},
            "arms.arm.action": "joints",
            "arms.arm.state": "joints",
            "arms.arm.limits": {"joint_range_rad": {name: [-1, 1] for name in JOINTS}},
        }
    config = write_long_timeout_config(path, source=edit_robot_file(path, changes | overrides))
    return NodeProcess("executor", NodeOptions(config=config, with_model=False))


@pytest.fixture
def fake_controller(request):
    with NodeHandle("controller") as connection, NodeHandle("broadcaster") as broadcaster:
        arm = FakeController(connection, broadcaster, CONTROLLERS[request.param])
        arm.preset = request.param
        yield arm
        connection.stopping.set()
        arm.thread.join()


EXPECTED_STIFFNESS = {
    "crisp": [650, 650, 900, 30, 30, 30],
    "mayr": [700, 1000, 30],
    "pose_topic": [700, -300, 0],
}


def get_latest_stiffness(fake_controller):
    message = fake_controller.stiffness_messages[-1]
    if fake_controller.preset == "mayr":
        return [message.wrench.force.x, message.wrench.force.z, message.wrench.torque.x]
    return list(
        message.data if fake_controller.preset == "crisp" else message.translation_n_per_m[:3]
    )


@pytest.mark.parametrize("fake_controller", CONTROLLERS, indirect=True)
def test_preset_drives_its_controller(fake_controller, connection, tmp_path):
    goal, cartesian = START + (0.03, 0.03, 0, 0, 0, 0, 0), fake_controller.controller.type == POSE
    fake_controller.action = [*START, *goal, 400] if cartesian else goal[:3]
    with ProcessManager(
        [make_executor_process(tmp_path / "robot.yaml", fake_controller.preset)]
    ) as stack:
        wait_until_ready(connection, stack.check)
        assert (fake_controller.state == START).all()
        connection.call("/executor/start")
        wait_until(lambda: np.abs(fake_controller.state - goal).max() < 2e-3)
        if expected := EXPECTED_STIFFNESS.get(fake_controller.preset):
            # The stiffness is blended along with the pose.
            wait_until(lambda: get_latest_stiffness(fake_controller) == pytest.approx(expected))
    assert not fake_controller.rejections


@pytest.mark.parametrize("fake_controller", ["fzi"], indirect=True)
@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [("frame", "base_link", "in the frame 'base'"), ("name", "other", "no controller listens")],
)
def test_wrong_frame_or_topic_refuses_start(
    fake_controller, connection, tmp_path, key, value, expected
):
    def is_refused():
        with pytest.raises(ChronosError) as error:
            connection.call("/executor/start")
        return expected in str(error.value)

    with ProcessManager(
        [
            make_executor_process(
                tmp_path / "robot.yaml", "fzi", **{f"arms.arm.controller.{key}": value}
            )
        ]
    ):
        wait_until(is_refused)
    assert (fake_controller.state == START).all()


@pytest.mark.parametrize("fake_controller", ["crisp"], indirect=True)
def test_start_is_refused_after_preparation_timeout(
    fake_controller, connection, tmp_path, monkeypatch
):
    robot = load_robot(make_executor_process(tmp_path / "robot.yaml", "crisp").options.config)
    executor = SharedExecutor(connection, robot)
    executor.core.sensor_watchdog.ignore_relayed_streams()
    outputs = {"arm": ControllerOutput(connection, robot, "arm")}
    runs = run_manager.RunManager(connection, executor, outputs)
    monkeypatch.setattr(run_manager, "_PREPARATION_TIMEOUT_S", 0)

    def is_refused():
        executor.read_sensors()
        executor.read_server_statuses()
        with pytest.raises(ChronosError) as error:
            runs.start()
        return "its preparation took over 0 s" in str(error.value)

    wait_until(is_refused)
    assert not executor.core.is_moving
    wait_until(lambda: not connection.node.count_publishers("/target_pose"))


@pytest.mark.slow
@pytest.mark.parametrize("fake_controller", ["crisp"], indirect=True)
def test_fault_drops_queued_gripper_goal(fake_controller, connection, tmp_path):
    require_driver_types()
    goals, grasp_done = [], threading.Event()

    def serve_action(hand, name, interface_name):
        interface = load_interface_type(f"{PACKAGE}/action/{interface_name}")

        def execute_goal(handle):
            goals.append(name)
            if name == "grasp":
                grasp_done.wait(30)
            handle.succeed()
            return interface.Result()

        ActionServer(
            hand.node, interface, f"/hand/{name}", execute_goal, callback_group=hand.callback_group
        )

    gripper = {
        "state": "gripper",
        "action": "/hand/gripper_action",
        "width_m": [0, 0.08],
        "command_scale": 0.5,
    }
    overrides = {"arms.arm.action": "pose", "arms.arm.gripper": gripper}
    config = make_executor_process(tmp_path / "robot.yaml", "crisp", **overrides).options.config
    traces = TypedSubscription(connection, MotionTrace)
    statuses = TypedSubscription(connection, ExecutorStatus)
    # The node runs in this process, which has the action types.
    with NodeHandle("hand") as hand, NodeHandle("local") as local, ExitStack() as cleanup:
        serve_action(hand, "grasp", "Grasp")
        serve_action(hand, "move", "Move")
        serve_action(hand, "gripper_action", "GripperCommand")
        hand.spin()
        node = ExecutorNode(local, load_robot(config), with_model=False)
        loop = threading.Thread(target=node.run)
        loop.start()
        for callback in (loop.join, local.stopping.set, grasp_done.set):
            cleanup.callback(callback)
        fake_controller.action = [*START, 0.0]
        wait_until_ready(connection, lambda: None, node="local")
        connection.call("/local/start")
        wait_until(lambda: "grasp" in goals)
        list(traces.take())
        fake_controller.action = [*START, 0.08]
        wait_until(lambda: any((trace.widths > 0.07).any() for trace, _ in traces.take_messages()))
        fake_controller.action = [np.nan] * 8
        wait_until(lambda: any(s.reason == "bad_action" for s, _ in statuses.take_messages()))
        wait_until(lambda: any(s.state == "hold" for s, _ in statuses.take_messages()))
        grasp_done.set()
        # This returns once the gripper's sender has finished.
        connection.call("/local/stop")
    assert goals[-1] == "grasp"
