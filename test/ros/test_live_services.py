"""Launch files included in a user's launch file, and services under load."""

import signal
import subprocess
import threading

from rclpy.parameter import parameter_value_to_python

from chronos_policy_ros.ros.core.node_handle import NodeHandle
from fixtures.live import make_ros2_command
from fixtures.support import CONVEYOR, ROOT, wait_until

USERS_LAUNCH_FILE = """
from launch import LaunchDescription
from launch.actions import GroupAction, IncludeLaunchDescription
from launch_ros.actions import PushRosNamespace, SetParameter, SetRemap

def generate_launch_description():
    arguments = {{"config": "{config}", "out": "{out}/given", "namespace": "left"}}
    return LaunchDescription([GroupAction([
        PushRosNamespace("cell"),
        SetRemap("wrench", "/wrist"),
        SetParameter("out", "{out}/set"),
        IncludeLaunchDescription("{root}/launch/record.launch.py",
                                 launch_arguments=arguments.items()),
    ])])
"""


def test_launch_file_respects_pushed_namespace_remapping_and_parameter(tmp_path, connection):
    path = tmp_path / "cell.launch.py"
    path.write_text(USERS_LAUNCH_FILE.format(config=CONVEYOR, out=tmp_path, root=ROOT))
    service = "/cell/left/recorder/get_parameters"
    connection.get_client(service, "rcl_interfaces/srv/GetParameters")
    with subprocess.Popen([*make_ros2_command("launch"), path]) as launch:
        try:
            wait_until(lambda: connection.node.count_subscribers("/wrist"), 60)
            wait_until(lambda: connection.node.count_subscribers("/cell/left/current_pose"))
            (value,) = connection.call(service, names=["out"]).values
        finally:
            launch.send_signal(signal.SIGINT)
    assert parameter_value_to_python(value) == str(tmp_path / "set")


def test_busy_service_does_not_block_other_services(connection):
    entered, released = threading.Event(), threading.Event()

    def block_until_released():
        entered.set()
        released.wait(60)
        return "Checked."

    with NodeHandle("busy") as busy:
        busy.create_service("~/check", block_until_released)
        busy.create_service("~/stop", lambda: "Stopped.")
        client = connection.get_client("busy/check")
        wait_until(client.service_is_ready)
        checks = [client.call_async(client.srv_type.Request()) for _ in range(10)]
        try:
            wait_until(entered.is_set)
            assert connection.call("busy/stop").message == "Stopped."
            assert not any(future.done() for future in checks)
        finally:
            released.set()
        wait_until(checks[-1].done)
