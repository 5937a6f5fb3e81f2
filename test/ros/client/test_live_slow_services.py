"""Clients tolerate slow check and start services, as with a real controller on a busy host."""

import time

import numpy as np
import pytest

from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.messages import ServerStatus
from chronos_policy_ros.ros.bringup.process_manager import ProcessManager
from chronos_policy_ros.ros.client.startup import wait_until_ready
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.core.subscriptions import TypedSubscription
from chronos_policy_ros.timing.lag_estimation import Signal
from chronos_policy_ros.tools.episode_replay import Demonstration, DemonstrationPlayer
from fixtures.support import edit_robot_file, wait_until


def test_slow_check_service_is_awaited(connection):
    responses = []

    def check():
        time.sleep(0.4)
        responses.append(True)
        return "Ready to start."

    with NodeHandle("executor") as executor:
        executor.create_service("~/check", check)
        wait_until_ready(connection, lambda: None, timeout_s=10)
        assert responses


def test_replay_publishes_server_status_while_start_blocks(connection, tmp_path):
    robot = load_robot(edit_robot_file(tmp_path / "robot.yaml", {}))
    demonstration = Demonstration(Signal(np.arange(2), np.zeros((2, 8))), {})
    with NodeHandle("executor") as executor:
        statuses = TypedSubscription(executor, ServerStatus)

        def start():
            start_ns = time.monotonic_ns()
            wait_until(
                lambda: any(status.sent_ns > start_ns for status, _ in statuses.take_messages())
            )
            raise ChronosError("A server status was received.")

        executor.create_service("~/check", lambda: "Ready to start.")
        executor.create_service("~/start", start)
        executor.create_service("~/stop", lambda: "Stopped.")
        with pytest.raises(ChronosError, match="A server status was received"):
            DemonstrationPlayer(connection, ProcessManager(), robot).play(demonstration)
