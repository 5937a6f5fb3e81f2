"""Two stacks for two simulated arms in one domain, set up as a ROS engineer would.

The left one has a remapped topic and a parameter file. The right one has its pose only in TF.
"""

import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
from rclpy.parameter import Parameter, parameter_value_to_python
from rclpy.qos import DurabilityPolicy

from chronos_policy_ros import serialization
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.data.rosbag.reader import find_single_bag
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.geometry.poses import to_rotation_matrix
from chronos_policy_ros.messages import Samples, decode_samples
from chronos_policy_ros.monitor.run_log.recorder import get_run_log_directory
from chronos_policy_ros.ros.bringup.processes import NodeOptions, NodeProcess
from chronos_policy_ros.ros.client.service_client import ServiceClient
from chronos_policy_ros.ros.core.namespaces import make_namespace_args
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.core.qos import make_qos_profile
from chronos_policy_ros.ros.core.robot_names import load_namespaced_robot
from chronos_policy_ros.ros.core.subscriptions import PollingSubscription, TypedSubscription
from chronos_policy_ros.ros.core.typesupport import load_interface_type
from chronos_policy_ros.sensors.decoding import decode_pose
from chronos_policy_ros.serialization import POSE, TRANSFORMS, WRENCH
from fixtures.live import (
    WATCHDOG_TIMEOUT_S,
    find_shm_segments,
    make_remap_args,
    start_live_stack,
    write_hover_config,
)
from fixtures.relay import Relay
from fixtures.support import CONVEYOR, ROOT, run_json_command, wait_until

TOOL_ON_FLANGE = np.array([0, 0, 0.1, 0, 0, 0, 1])
CIRCLE = str(ROOT / "examples/circle.py:Circle")
PARAMETERS = """
/left/policy_server:
  ros__parameters: {seed: 7, timing: nominal}
"""


def convert_to_flange_transform(data, offset_m=0):
    message = serialization.deserialize(data, POSE)
    pose = decode_pose(message)
    pose[:3] -= to_rotation_matrix(pose[3:]) @ TOOL_ON_FLANGE[:3]
    pose[1] += offset_m
    poses = {("world", "flange"): pose}
    return serialization.serialize(
        serialization.make_transforms_message(serialization.get_stamp_ns(message), poses)
    )


def publish_static_transform(connection):
    latched = make_qos_profile(1)
    latched.durability = DurabilityPolicy.TRANSIENT_LOCAL
    publisher = connection.node.create_publisher(
        load_interface_type(TRANSFORMS), "/tf_static", latched
    )
    poses = {("flange", "tool0"): TOOL_ON_FLANGE}
    publisher.publish(serialization.serialize(serialization.make_transforms_message(0, poses)))


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cell")
    (directory / "parameters.yaml").write_text(PARAMETERS)
    from_tf = {
        "type": "tf",
        "frame": "world",
        "child_frame": "tool0",
        "max_age_s": WATCHDOG_TIMEOUT_S,
    }
    left_args = [
        *make_namespace_args("left"),
        *make_remap_args("target_pose", "impedance/reference"),
        *("--params-file", str(directory / "parameters.yaml")),
    ]
    # Two stacks at the default request rate would saturate two cores.
    low_rate = {"policy.request_rate_hz": 5}
    left_file = write_hover_config(directory / "left.yaml", low_rate)
    right_file = write_hover_config(directory / "right.yaml", low_rate | {"streams.pose": from_tf})
    with ExitStack() as stack:
        publish_static_transform(stack.enter_context(NodeHandle("_state_publisher")))
        tf_relay = stack.enter_context(
            Relay("/right/current_pose", "/tf", POSE, 0, TRANSFORMS, convert_to_flange_transform)
        )
        left = stack.enter_context(start_live_stack(None, left_args, config=left_file))
        right = stack.enter_context(
            start_live_stack(None, make_namespace_args("right"), config=right_file)
        )
        left.wait_until_ready()
        right.wait_until_ready()
        yield SimpleNamespace(left=left, right=right, right_file=right_file, tf_relay=tf_relay)


# The tests that need no stack come before `cell` starts, since its load would slow them.
@pytest.mark.parametrize(
    ("parameter", "expected"),
    [("use_sim_time:=true", "`use_sim_time` is set"), ("streams:=nose", "has no 'nose'")],
)
def test_invalid_parameter_is_refused_by_name(parameter, expected):
    node = NodeProcess("sensors", NodeOptions(config=CONVEYOR, streams="pose"))
    command = [*node.command, "--ros-args", "-p", parameter]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert expected in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("path", sorted(ROOT.glob("config/*.yaml")), ids=lambda path: path.stem)
def test_all_topics_of_shipped_robot_file_resolve_in_namespace(path):
    def get_topics(robot):
        topics = [stream.topic for stream in robot.streams.values() if stream.type != "tf"]
        for arm in robot.arms.values():
            topics += [arm.controller.target_topic, arm.controller.resolved_stiffness_topic]
            if arm.gripper:
                topics += [arm.gripper.topic, arm.gripper.action]
        return [name for name in topics if name]

    assert get_topics(load_namespaced_robot("/left", path)) == [
        f"/left{name}" for name in get_topics(load_robot(path))
    ]


def test_two_stacks_drive_their_own_arms_concurrently(cell):
    left, right = cell.left, cell.right
    right.reset()
    rest = right.read_position()
    left.start_moving()
    assert not right.connection.node.count_publishers("/right/target_pose")
    assert left.connection.node.count_publishers("/left/impedance/reference") == 1
    assert not left.connection.node.count_publishers("/left/target_pose")
    right.connection.call("executor/start")
    right.wait_until(lambda: np.linalg.norm(right.read_position() - rest) > 0.03)
    left.wait_until(lambda: np.linalg.norm(left.read_position() - left.targets[0][1][:3]) > 0.03)
    left.wait_for_statuses(1)
    assert left.statuses[-1].state == "running"
    left.connection.call("executor/stop")
    right.wait_for_statuses(3)
    assert right.statuses[-1].state == "running"
    right.connection.call("executor/stop")


def test_tf_pose_equals_driver_pose_at_model_and_executor(cell):
    right = cell.right
    right.reset()
    poses = PollingSubscription(right.connection, "current_pose", POSE, make_qos_profile(2000))
    samples = TypedSubscription(right.connection, Samples)
    right.wait_until(lambda: list(poses.take()) and list(samples.take()))
    right.start_moving()
    right.connection.call("executor/stop")
    right.wait_for_statuses(2)
    messages = (serialization.deserialize(data, POSE) for data, _ in poses.take())
    reference = {serialization.get_stamp_ns(message): decode_pose(message) for message in messages}
    stream = load_robot(cell.right_file).streams["pose"]
    at_model = [
        (batch.capture_ns, decode_samples(batch, stream))
        for batch, _ in samples.take_messages()
        if batch.stream == "pose"
    ]
    traces = right.telemetry.traces["arm"]
    at_executor = [(trace.capture_ns, trace.measured.reshape(-1, 7)) for trace in traces]
    for batches in (at_model, at_executor):
        matches = [
            pair for batch in batches for pair in zip(*batch, strict=True) if pair[0] in reference
        ]
        assert len(matches) > 5
        for capture_ns, pose in matches:
            assert pose[:3] == pytest.approx(reference[capture_ns][:3], abs=1e-6)
            assert abs(pose[3:] @ reference[capture_ns][3:]) == pytest.approx(1, abs=1e-6)


def test_only_global_topics_are_outside_namespaces(cell):
    node = cell.left.connection.node
    names = [name for name, _ in node.get_topic_names_and_types() if node.count_publishers(name)]
    outside = {name for name in names if not name.startswith(("/left/", "/right/"))}
    assert outside == {"/rosout", "/parameter_events", "/diagnostics", "/tf", "/tf_static"}


def test_commands_accept_namespace(cell):
    cell.right.reset()
    rows = run_json_command(
        "doctor", "--config", cell.right_file, "--namespace", "right", "--seconds", 1
    )
    topics = {row["subject"]: row["topic"] for row in rows["rows"]}
    assert (topics["pose"], topics["wrench"]) == ("/tf", "/right/wrench")
    run_json_command("--namespace", "left", "start")
    cell.left.wait_until(lambda: cell.left.statuses[-1].state == "running")
    cell.left.connection.call("executor/stop")


def test_confirm_pose_lifts_start_refusal_after_jump_at_rest(cell):
    right = cell.right
    right.reset()
    cell.tf_relay.change = lambda data: convert_to_flange_transform(data, offset_m=0.3)
    try:
        right.wait_until(lambda: "jumped by" in right.get_start_error())
        for service in ("start", "home"):
            with pytest.raises(ChronosError, match="chronos confirm-pose"):
                right.connection.call(f"executor/{service}")
        run_json_command("confirm-pose", "--namespace", "right")
        right.wait_until(lambda: not right.get_start_error())
    finally:
        cell.tf_relay.change = convert_to_flange_transform


def test_run_log_has_standard_messages_without_namespace(cell):
    cell.left.start_moving()
    cell.left.connection.call("executor/stop")
    expected = {
        "/flight/camera/image": "sensor_msgs/msg/Image",
        "/flight/arm/target": POSE,
        "/flight/arm/measured": POSE,
        "/flight/wrench/wrench": WRENCH,
    }
    run_log = wait_until(lambda: max(get_run_log_directory("left").glob("flight_*"), default=None))
    wait_until((run_log / "metadata.yaml").exists)
    written = {
        record.channel.topic: record.channel.type
        for record in find_single_bag(run_log).read_records()
    }
    assert expected.items() <= written.items()


def test_parameters_are_read_only_and_cannot_allow_a_policy(cell):
    def call_parameter_service(service, service_type, **fields):
        name = f"/left/policy_server/{service}"
        cell.left.connection.get_client(name, f"rcl_interfaces/srv/{service_type}")
        return cell.left.connection.call(name, **fields)

    names = call_parameter_service("list_parameters", "ListParameters").result.names
    assert {"config", "model", "timing", "seed", "use_sim_time"} <= set(names)
    values = call_parameter_service(
        "get_parameters", "GetParameters", names=["seed", "timing"]
    ).values
    assert [parameter_value_to_python(value) for value in values] == [7, "nominal"]
    cell.left.wait_until(lambda: cell.left.telemetry.server.timing == "nominal")
    changes = [Parameter("seed", value=8), Parameter("use_sim_time", value=True)]
    messages = [change.to_parameter_msg() for change in changes]
    seed, sim_time = call_parameter_service(
        "set_parameters", "SetParameters", parameters=messages
    ).results
    assert not seed.successful and "read-only" in seed.reason
    allow = [Parameter("allow_policy", value=CIRCLE).to_parameter_msg()]
    (result,) = call_parameter_service("set_parameters", "SetParameters", parameters=allow).results
    assert not result.successful and "read-only" in result.reason
    with pytest.raises(ChronosError, match=r"--allow-policy.*old policy stays"):
        ServiceClient(cell.left.connection).call("swap", model=CIRCLE)
    assert not sim_time.successful and "`use_sim_time`" in sim_time.reason


def test_shared_memory_is_removed_only_for_killed_nodes(cell):
    running = cell.left.stack.running
    dead, alive = (
        find_shm_segments(running["observer"].pid),
        find_shm_segments(running["executor"].pid),
    )
    assert dead and all(segment.exists() for segment in dead)
    running["observer"].kill()
    running["observer"].wait()
    NodeHandle("_next").close()
    assert not any(segment.exists() for segment in dead)
    assert alive and all(segment.exists() for segment in alive)
