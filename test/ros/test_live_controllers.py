"""`ControllerOutput` against fake third-party controllers and grippers.

The slow tests build the service and action types that the ROS wheels lack.
"""

import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
from rclpy.action import ActionServer, GoalResponse
from rclpy.parameter_service import ParameterService
from rclpy.qos import DurabilityPolicy, QoSProfile, qos_profile_sensor_data

from chronos_policy_ros import serialization
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.config.gripper import Gripper
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.execution.command import Command
from chronos_policy_ros.execution.controllers.base import ServiceCall
from chronos_policy_ros.execution.grippers.action_grippers import GripperCommand
from chronos_policy_ros.execution.grippers.topic_grippers import WidthTopic
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.core.typesupport import load_interface_type
from chronos_policy_ros.ros.executor.controller_output import (
    ControllerOutput,
    find_controller_faults,
)
from chronos_policy_ros.ros.executor.gripper_output import ActionSender, TopicSender
from chronos_policy_ros.ros.introspection.service_calls import send_request
from chronos_policy_ros.serialization import FLOAT_ARRAY, POSE
from fixtures.driver_types import PACKAGE, require_driver_types
from fixtures.support import edit_robot_file, wait_until

TARGET = np.array([0.3, 0.2, 0.4, 0, 0, 0, 1.0])


class FakeDrivers:
    def __init__(self, connection, nodes, path):
        self.connection, self._nodes, self._path = connection, nodes, path
        self.controller, self.targets = self.add_node("impedance", "/robot"), []
        self.subscribe(self.controller, "/target_pose", POSE, self.targets)

    def add_node(self, name, namespace="/"):
        peer = NodeHandle(name, ["--ros-args", "-r", f"__ns:={namespace}"])
        self._nodes.enter_context(peer).spin()
        return peer

    def subscribe(self, peer, topic, type_name, received, qos=1):
        peer.node.create_subscription(load_interface_type(type_name), topic, received.append, qos)
        wait_until(lambda: self.connection.node.count_subscribers(topic))

    def declare_parameters(self, values):
        self.controller.node.declare_parameters("", list(values.items()))
        ParameterService(self.controller.node)
        self._wait_for_service(self.controller, "/get_parameters")

    def add_service(self, peer, name, interface, respond):
        require_driver_types()
        peer.node.create_service(
            load_interface_type(f"{PACKAGE}/srv/{interface}"), f"~/{name}", respond
        )
        self._wait_for_service(peer, f"/{name}")

    def _wait_for_service(self, peer, suffix):
        node = peer.node.get_name(), peer.node.get_namespace()
        local_node = self.connection.node
        wait_until(lambda: node in local_node.get_node_names_and_namespaces())
        services = local_node.get_service_names_and_types_by_node
        wait_until(lambda: any(name.endswith(suffix) for name, _ in services(*node)))

    def add_manager(self, states):
        """Serve the current content of `states`. Return an event that enables the responses."""
        responding = threading.Event()
        responding.set()
        self._nodes.push(lambda *_: responding.set())

        def respond(_, response):
            responding.wait(5)
            entry = load_interface_type(f"{PACKAGE}/msg/Entry")
            response.controller = [entry(name=n, state=s, type="t") for n, s in states.items()]
            return response

        manager = self.add_node("controller_manager", "/robot")
        self.add_service(manager, "list_controllers", "ListControllers", respond)
        return responding

    def add_action(self, peer, name, interface, execute, **options):
        require_driver_types()
        interface = load_interface_type(f"{PACKAGE}/action/{interface}")

        def execute_goal(handle):
            execute(handle, interface)
            return interface.Result()

        ActionServer(
            peer.node, interface, name, execute_goal, callback_group=peer.callback_group, **options
        )
        wait_until(lambda: self.connection.node.count_publishers(f"{name}/_action/feedback"))

    def make_output(self, action="pose", gripper=None, limits=None, state=None, **keys):
        changes = {
            "arms.arm.action": action,
            "arms.arm.home": None,
            "arms.arm.controller": {"preset": "crisp", "frame": "world", **keys},
            "arms.arm.gripper": gripper and {"state": "gripper", "width_m": [0, 0.08], **gripper},
        }
        changes |= {f"arms.arm.limits.{key}": value for key, value in (limits or {}).items()}
        if state:
            changes["streams.pose"] = state
        self.robot = load_robot(edit_robot_file(self._path, changes))
        return ControllerOutput(self.connection, self.robot, "arm")

    def find_faults(self):
        return list(find_controller_faults(self.connection, self.robot, "arm"))


@pytest.fixture
def drivers(connection, tmp_path):
    with ExitStack() as nodes:
        yield FakeDrivers(connection, nodes, tmp_path / "robot.yaml")


def send_command(output, target=TARGET, **fields):
    command, now_ns = Command(target, **fields), time.time_ns()
    output.send(output.serialize_command(command, now_ns), command, now_ns)


def test_publisher_exists_only_during_run_and_last_target_arrives(drivers):
    output, publishers = drivers.make_output(), drivers.controller.node.count_publishers
    drivers.connection.spin()
    assert output.find_fault(thorough=True) is None
    assert drivers.connection.node.count_publishers("/target_pose") == 0
    for x in (0.1, 0.2):
        output.open()
        send_command(output, np.array([x, *TARGET[1:]]))
        output.close()
        assert output.find_fault(thorough=True) is None
        wait_until(lambda: publishers("/target_pose") == 0)
        wait_until(lambda x=x: drivers.targets and drivers.targets[-1].pose.position.x == x)


def test_no_serializer_is_generated_during_a_run(drivers, monkeypatch):
    drivers.subscribe(drivers.controller, "/target_stiffness", FLOAT_ARRAY, [])
    drivers.subscribe(drivers.controller, "/width", serialization.WIDTH, [])
    output = drivers.make_output("compliance", gripper={"topic": "/width"})
    monkeypatch.setattr(serialization.TYPESTORE, "cache", {})
    output.open()
    generated = set(serialization.TYPESTORE.cache)
    send_command(output, stiffness=500 * np.eye(3), width=0.04)
    output.close()
    assert set(serialization.TYPESTORE.cache) == generated


def test_second_publisher_refuses_start_and_ends_run_despite_check(drivers):
    output = drivers.make_output()
    output.open()
    assert output.find_fault() is None
    drivers.controller.create_publisher("/target_pose", POSE)
    assert wait_until(lambda: output.find_fault(thorough=True)).reason == "second_publisher"
    assert output.find_fault().reason == "second_publisher"
    output.close()
    assert output.find_fault(thorough=True).reason == "second_publisher"
    with pytest.raises(ChronosError, match="also publishes"):
        output.open()


def test_crisp_parameters_determine_stiffness_axes_and_value(drivers):
    stiffness_messages = []
    drivers.subscribe(drivers.controller, "/target_stiffness", FLOAT_ARRAY, stiffness_messages)
    drivers.declare_parameters(
        {"use_local_jacobian": True} | {f"task.k_pos_{a}": 700.0 for a in "xyz"}
    )
    with pytest.raises(ChronosError, match=r"\[700.0, 700.0, 700.0\] N/m"):
        drivers.make_output(fixed_stiffness_n_per_m=[300] * 3).open()
    assert "Make them agree" in drivers.find_faults()[0].message
    output = drivers.make_output("compliance")
    output.open()
    assert output.stiffness_in_tool_axes
    quarter_turn_about_z = np.array([*TARGET[:3], 0, 0, 0.5**0.5, 0.5**0.5])
    send_command(output, quarter_turn_about_z, stiffness=np.diag([100.0, 200, 300]))
    output.close()
    assert list(wait_until(lambda: stiffness_messages)[0].data) == pytest.approx(
        [200, 100, 300, 30, 30, 30]
    )


def test_pose_action_stiffness_limit_requires_fixed_stiffness(drivers):
    drivers.declare_parameters({f"task.k_pos_{axis}": 3000.0 for axis in "xyz"})
    limits = {"stiffness_n_per_m": [50, 200]}
    with pytest.raises(ChronosError, match="over the 200 of"):
        drivers.make_output(limits=limits).open()
    assert drivers.make_output().find_fault(thorough=True) is None
    stated = drivers.make_output(limits=limits, fixed_stiffness_n_per_m=[3000] * 3)
    assert stated.find_fault(thorough=True) is None
    assert (
        "takes a stiffness" in drivers.make_output("compliance").find_fault(thorough=True).message
    )


def test_state_from_fzi_solver_is_refused(drivers):
    output = drivers.make_output(preset="fzi", topic="/target_pose")
    drivers.add_node("broadcaster").create_publisher("/current_pose", POSE)
    wait_until(lambda: drivers.connection.node.count_publishers("/current_pose") == 1)
    assert output.find_fault(thorough=True) is None
    drivers.controller.create_publisher("/current_pose", POSE)
    assert "solver's command" in wait_until(drivers.find_faults)[0].message
    with pytest.raises(ChronosError, match="solver's command"):
        output.open()


def test_tool_link_is_compared_with_tf_and_with_state_stream(drivers):
    tcp_on_flange = np.array([0, 0, 0.103, 0, 0, np.sin(np.pi / 8), np.cos(np.pi / 8)])
    static = {("flange", "tcp"): tcp_on_flange, ("tcp", "alias"): np.eye(7)[6]}
    peer = drivers.add_node("broadcaster")
    latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    tf_static = peer.node.create_publisher(
        load_interface_type(serialization.TRANSFORMS), "/tf_static", latched
    )
    tf_static.publish(serialization.serialize(serialization.make_transforms_message(0, static)))
    tf, poses = (
        peer.create_publisher("/tf", serialization.TRANSFORMS),
        peer.create_publisher("/current_pose", POSE),
    )

    def publish_flange_pose():
        now_ns = time.time_ns()
        tf.publish(
            serialization.serialize(
                serialization.make_transforms_message(now_ns, {("world", "flange"): TARGET})
            )
        )
        poses.publish(
            serialization.serialize(serialization.make_pose_message(now_ns, "world", TARGET))
        )

    timer = peer.node.create_timer(0.02, publish_flange_pose)
    drivers.declare_parameters({"end_effector_frame": "tcp"})
    wait_until(lambda: drivers.connection.node.count_publishers("/current_pose"))
    with pytest.raises(ChronosError, match=r"link 'tcp'.* a pose 103 mm and 45 degrees"):
        drivers.make_output().open()
    drivers.make_output(state={"type": "tf", "frame": "world", "child_frame": "alias"})
    assert drivers.find_faults() == []
    timer.cancel()


def test_best_effort_gripper_receives_newest_width_repeatedly(drivers):
    received = []
    drivers.subscribe(
        drivers.controller, "/hand/commands", FLOAT_ARRAY, received, qos_profile_sensor_data
    )
    output = drivers.make_output(gripper={"topic": "/hand/commands", "command_scale": 0.5})
    output.open()
    for width in (0.08, 0.02):
        send_command(output, width=width)
    output.close()
    wait_until(lambda: [list(message.data) for message in received[-2:]] == [[0.01], [0.01]])


def test_cancelled_repeats_are_not_published():
    published, repeating, resume = [], threading.Event(), threading.Event()

    def publish(data):
        published.append(data)
        if len(published) == 2:
            repeating.set()
            resume.wait(30)

    gripper = WidthTopic(Gripper(state="g", topic="/g", width_m=(0, 0.08)))
    sender = TopicSender(gripper, SimpleNamespace(publish=publish), repeat=True)
    sender.send(0.02)
    assert repeating.wait(30)
    sender.cancel_pending()
    resume.set()
    sender.close()
    assert len(published) == 2


@pytest.mark.parametrize("accepted", [True, False])
def test_cancelled_goals_and_retries_are_not_sent(accepted):
    goals, response = [], Future()
    client = SimpleNamespace(send=lambda goal, _: goals.append(goal) or response)
    gripper = GripperCommand(Gripper(state="g", action="/g", width_m=(0, 0.08)))
    sender = ActionSender(gripper, {"/g": client})
    sender.send(0.02)
    wait_until(lambda: goals)
    sender.send(0.08)
    sender.cancel_pending()
    response.set_result(SimpleNamespace(accepted=accepted))
    sender.close()
    assert [goal.fields["command.position"] for goal in goals] == [0.02]
    assert sender.error is None
    assert sender.delivered_width == (0.02 if accepted else None)


def test_missing_service_package_is_named(connection):
    call = ServiceCall(
        "/controller_manager/list_controllers", "absent_msgs/srv/ListControllers", {}
    )
    with pytest.raises(ChronosError, match="needs the ROS package absent_msgs"):
        send_request(connection, call)


@pytest.mark.slow
def test_inactive_controller_refuses_start_and_deactivation_ends_run(drivers):
    states = {"impedance": "inactive", "hand": "inactive"}
    responding = drivers.add_manager(states)
    drivers.subscribe(drivers.add_node("hand", "/robot"), "/width", serialization.WIDTH, [])
    output = drivers.make_output(gripper={"topic": "/width"})
    for name in states:
        assert f"/robot/{name} is inactive" in drivers.find_faults()[0].message
        with pytest.raises(ChronosError, match=f"{name} is inactive"):
            output.open()
        states[name] = "active"
    for name in states:
        output.open()
        assert output.find_fault() is None
        states[name] = "inactive"
        fault = wait_until(output.find_fault)
        assert fault.reason == "controller_lost"
        assert f"{name} is now inactive" in fault.message
        output.close()
        states[name] = "active"
    output.open()
    responding.clear()
    assert "list_controllers does not answer" in wait_until(output.find_fault).message
    responding.set()
    output.close()


@pytest.mark.slow
def test_servo_is_switched_by_a_start_and_not_by_a_check(drivers):
    switched = []

    def respond(request, response):
        switched.append(request.command_type)
        response.success = len(switched) > 1
        return response

    drivers.add_service(drivers.controller, "switch_command_type", "ServoCommandType", respond)
    output = drivers.make_output(preset="pose_topic", topic="/target_pose")
    assert output.find_fault(thorough=True) is None
    assert not switched
    with pytest.raises(ChronosError, match="refuses"):
        output.open()
    output.open()
    output.close()
    assert switched == [2, 2]


@pytest.mark.slow
@pytest.mark.parametrize("interface", ["GripperCommand", "ParallelGripperCommand"])
def test_action_goals_are_rate_limited_and_newest_is_sent_last(drivers, interface):
    positions, answers = [], [GoalResponse.ACCEPT]

    def accept(goal):
        positions.extend(np.ravel(goal.command.position))
        return answers[0]

    hand = drivers.add_node("hand")
    drivers.add_action(
        hand, "/hand/cmd", interface, lambda handle, _: handle.succeed(), goal_callback=accept
    )
    output = drivers.make_output(gripper={"action": "/hand/cmd", "width_m": [0, 0.8]})
    output.open()
    for radians in np.linspace(0, 0.8, 100):
        send_command(output, width=radians)
    output.close()
    assert positions[-1] == 0.8
    assert len(positions) < 100
    answers[0] = GoalResponse.REJECT
    output.open()
    send_command(output, width=0.1)
    assert "rejects its goals" in wait_until(output.find_fault).message
    output.close()


@pytest.mark.slow
def test_franka_hand_keeps_grasp_and_receives_one_goal_at_a_time(drivers):
    events, object_m = [], 0.04

    def grasp(handle, interface):
        events.append("closing")
        handle.publish_feedback(interface.Feedback(current_width=object_m))
        time.sleep(0.3)
        holds = object_m < handle.request.width + handle.request.epsilon.outer
        events.append("holds" if holds else "releases")
        handle.succeed()

    def move(handle, _):
        events.append("opens")
        handle.succeed()

    hand = drivers.add_node("hand")
    drivers.add_action(hand, "/hand/move", "Move", move)
    drivers.add_action(hand, "/hand/grasp", "Grasp", grasp)
    drivers.add_action(
        hand, "/hand/gripper_action", "GripperCommand", lambda *_: events.append("releases")
    )
    output = drivers.make_output(gripper={"action": "/hand/gripper_action", "command_scale": 0.5})
    output.open()
    send_command(output, width=0.0)
    wait_until(lambda: events)
    send_command(output, width=0.03)
    output.close()
    assert events == ["closing", "holds"]
    output.open()
    send_command(output, width=0.0)
    wait_until(lambda: len(events) == 3)
    send_command(output, width=0.08)
    output.close()
    assert events[2:] == ["closing", "holds", "opens"]
    output.open()
    send_command(output, width=0.0)
    wait_until(lambda: len(events) == 6)
    send_command(output, width=0.08)
    output.cancel_pending_gripper_commands()
    output.close()
    assert events[5:] == ["closing", "holds"]
