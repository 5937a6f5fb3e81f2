"""Each fault, injected against the simulated arm over DDS.

Deadlines are checked against the executor's timestamps, so machine load does not affect them.
"""

import math
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import psutil
import pytest
from rclpy.action import ActionClient

from chronos_policy_ros import serialization
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.messages import ActionChunk, get_type_name, pack, unpack
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.core.qos import make_qos_profile
from chronos_policy_ros.ros.core.subscriptions import PollingSubscription
from chronos_policy_ros.ros.core.typesupport import load_interface_type
from chronos_policy_ros.serialization import POSE, WRENCH
from chronos_policy_ros.timing.units import MS, to_ns
from fixtures.live import WATCHDOG_TIMEOUT_S, make_remap_args, start_live_stack, write_hover_config
from fixtures.relay import Relay
from fixtures.support import ROOT, make_shifted_clock

IMAGE = "sensor_msgs/msg/Image"
TIMEOUT_NS = to_ns(WATCHDOG_TIMEOUT_S)
# A status is stamped after the tick whose state it reports, by at most the length of a stall.
MAX_STAMP_DELAY_NS = 250 * MS


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    """Images, forces, chunks and gripper commands pass through relays that a test can modify.

    A fifth relay is the pedal. It publishes true for each pose.
    """
    extra = {
        "sim": [
            *make_remap_args("/camera/image_raw", "/a"),
            *make_remap_args("/wrench", "/b"),
            *make_remap_args("/target_gripper", "/c"),
        ],
        "policy_server": make_remap_args("/chronos/chunks", "/d"),
    }
    enable = {"enable": {"topic": "/pedal", "max_age_s": WATCHDOG_TIMEOUT_S}}
    config = write_hover_config(tmp_path_factory.mktemp("faults") / "robot.yaml", enable)
    with ExitStack() as relays, start_live_stack(extra, config=config) as live:
        live.extra = extra
        live.camera = relays.enter_context(Relay("/a", "/camera/image_raw", IMAGE))
        live.wrench = relays.enter_context(Relay("/b", "/wrench", WRENCH))
        live.chunks = relays.enter_context(
            Relay("/d", "/chronos/chunks", get_type_name(ActionChunk))
        )
        live.pedal = relays.enter_context(
            Relay(
                "/current_pose",
                "/pedal",
                POSE,
                target_type="std_msgs/msg/Bool",
                change=make_pedal_message,
            )
        )
        live.gripper = ExitStack()
        live.gripper.enter_context(Relay("/target_gripper", "/c", serialization.WIDTH))
        relays.callback(live.gripper.close)
        live.wait_until_ready()
        yield live


def make_pedal_message(_, down=True):
    return serialization.serialize(serialization.TYPESTORE.types["std_msgs/msg/Bool"](down))


@contextmanager
def modify_messages(relay, change):
    previous, relay.change = relay.change, change
    try:
        yield
    finally:
        relay.change = previous


def signal_when_idle(live, process, signal_number):
    """A process that stops while holding Fast DDS's shared memory lock blocks senders for 1 s."""

    def is_idle():
        with suppress(psutil.NoSuchProcess):
            threads = [psutil.Process(t.id) for t in psutil.Process(process.pid).threads()]
            return all(thread.status() == psutil.STATUS_SLEEPING for thread in threads)

    live.wait_until(is_idle)
    process.send_signal(signal_number)


@contextmanager
def pause_process(live, name):
    """The caller restarts the process once it has checked its behaviour on resuming.

    After a pause of over 1 s, Fast DDS recreates the process's shared memory port. About one time
    in ten the new port is unlinked, and the process receives nothing again.
    """
    signal_when_idle(live, live.stack.running[name], signal.SIGSTOP)
    try:
        yield
    finally:
        live.stack.running[name].send_signal(signal.SIGCONT)


def assert_hold(live, reason, deadline_ns=None):
    """For a timeout fault, `deadline_ns` is called after the hold and returns its deadline."""
    running, holding = live.wait_for_run_end()
    assert holding.reason == reason, holding.message
    if deadline_ns:
        assert running.time_ns - MAX_STAMP_DELAY_NS < deadline_ns() <= holding.time_ns


def assert_hold_persists(live, robot, reason):
    """Assert that no target is published after the cause has been removed."""
    live.wait_until_ready()
    live.check_limits(robot.arms["arm"].limits)
    run_start_ns = live.statuses[-1].run_start_ns
    hold = next(s for s in live.statuses if (s.state, s.run_start_ns) == ("hold", run_start_ns))
    assert live.targets[-1][0] <= hold.time_ns + MS
    assert (live.statuses[-1].state, live.statuses[-1].reason) == ("hold", reason)


def restart_process(live, name, **options):
    live.stack.stop(name)
    live.stack.start(live.processes[name], live.extra.get(name, ()), **options)


def is_at_rest(live):
    return np.linalg.norm((live.targets[-1][1] - live.targets[-2][1])[:3]) < 1e-4


def test_shadow_mode_publishes_plan_and_no_target(live):
    live.reset()
    plans = PollingSubscription(
        live.connection, "/chronos/plan/arm", "nav_msgs/msg/Path", make_qos_profile(5)
    )
    diagnostics = PollingSubscription(
        live.connection, "/diagnostics", "diagnostic_msgs/msg/DiagnosticArray", make_qos_profile(5)
    )
    (data, _), *_ = live.wait_until(lambda: list(plans.take()))
    assert len(serialization.deserialize(data, "nav_msgs/msg/Path").poses) == 16
    assert live.wait_until(lambda: list(diagnostics.take()))
    assert not live.targets
    assert not live.connection.node.count_publishers("/target_pose")


def test_executor_threads_have_realtime_priority(live):
    executor = psutil.Process(live.stack.running["executor"].pid)
    if os.sched_getscheduler(executor.pid) != os.SCHED_FIFO:
        pytest.skip("real-time priority is not allowed here")
    policies = [os.sched_getscheduler(thread.id) for thread in executor.threads()]
    # The log's writer, the thread that waits for requests, and one that has answered a check.
    assert policies.count(os.SCHED_RR) >= 3


def test_paused_server_causes_server_lost_hold(live, robot):
    live.start_moving()
    with pause_process(live, "policy_server"):
        assert_hold(
            live, "server_lost", lambda: live.telemetry.requests[-1].report.usable_ns + TIMEOUT_NS
        )
    live.wait_for_statuses(5)
    restart_process(live, "policy_server")
    assert_hold_persists(live, robot, "server_lost")
    live.wait_until(lambda: not live.connection.node.count_publishers("/target_pose"))


def test_paused_camera_causes_hold_and_rosout_error(live, robot):
    log = PollingSubscription(
        live.connection, "/rosout", "rcl_interfaces/msg/Log", make_qos_profile(100)
    )
    live.start_moving()
    with modify_messages(live.camera, lambda _: None):
        assert_hold(
            live,
            "stale_sensor",
            lambda: live.telemetry.health["camera"][-1].newest_ns + TIMEOUT_NS,
        )
    assert_hold_persists(live, robot, "stale_sensor")

    def take_hold_logs():
        lines = [
            serialization.deserialize(data, "rcl_interfaces/msg/Log") for data, _ in log.take()
        ]
        return [line for line in lines if "Holding (stale_sensor). camera" in line.msg]

    (line,) = live.wait_until(take_hold_logs)
    assert (line.name, line.level) == ("executor", line.ERROR)


def test_paused_sensor_node_causes_stale_sensor_hold(live, robot):
    def get_deadline_ns():
        health = live.telemetry.health
        return min(health[name][-1].newest_ns for name in ("pose", "gripper")) + TIMEOUT_NS

    live.start_moving()
    with pause_process(live, "sensors__pose"):
        assert_hold(live, "stale_sensor", get_deadline_ns)
    live.wait_for_statuses(5)
    restart_process(live, "sensors__pose")
    assert_hold_persists(live, robot, "stale_sensor")


def test_frozen_camera_causes_hold(live, robot):
    live.start_moving()
    first = []

    def freeze_image(data):
        message = serialization.deserialize(data, IMAGE)
        first.append(message.data)
        message.data = first[0]
        return serialization.serialize(message)

    with modify_messages(live.camera, freeze_image):
        assert_hold(live, "frozen_sensor")
    assert_hold_persists(live, robot, "frozen_sensor")


def test_non_finite_action_causes_hold(live, robot):
    live.start_moving()
    corrupted_ns = []

    def corrupt_chunk(data):
        chunk = unpack(ActionChunk, data)
        corrupted_ns.append(chunk.request_ns)
        return pack(chunk._replace(actions=chunk.actions * np.nan))

    with modify_messages(live.chunks, corrupt_chunk):
        assert_hold(live, "bad_action")
    assert_hold_persists(live, robot, "bad_action")
    (first,) = (r.report for r in live.telemetry.requests if r.chunk.request_ns == corrupted_ns[0])
    assert live.wait_for_run_end()[0].time_ns <= first.usable_ns


def test_excessive_force_causes_hold(live, robot):
    def add_force(data):
        message = serialization.deserialize(data, WRENCH)
        message.wrench.force.z += 200
        return serialization.serialize(message)

    live.start_moving()
    with modify_messages(live.wrench, add_force):
        assert_hold(live, "force")
    assert_hold_persists(live, robot, "force")


def test_released_pedal_causes_hold_and_silent_pedal_refuses_start(live, robot):
    live.start_moving()
    with modify_messages(live.pedal, lambda data: make_pedal_message(data, down=False)):
        assert_hold(live, "not_enabled")
    assert_hold_persists(live, robot, "not_enabled")
    live.reset()
    with modify_messages(live.pedal, lambda _: None):
        live.wait_until(lambda: "/pedal" in live.get_start_error())
        with pytest.raises(ChronosError, match="/pedal"):
            live.connection.call("executor/start")


def test_second_publisher_causes_hold_during_concurrent_checks(live, robot):
    done = threading.Event()

    def check_repeatedly():
        while not done.is_set():
            live.get_start_error()

    live.start_moving()
    checker = threading.Thread(target=check_repeatedly)
    checker.start()
    with NodeHandle("teleop") as other:
        try:
            other.create_publisher("/target_pose", POSE)
            assert_hold(live, "second_publisher")
        finally:
            done.set()
            checker.join()
        live.connection.call("sim/reset")
        live.wait_until(lambda: "teleop also publishes on /target_pose" in live.get_start_error())
        with pytest.raises(ChronosError):
            live.connection.call("executor/start")
    assert_hold_persists(live, robot, "second_publisher")


def test_lost_controller_causes_hold(live, robot):
    live.start_moving()
    live.gripper.close()
    try:
        assert_hold(live, "controller_lost")
        live.wait_until(
            lambda: "no controller listens on /target_gripper" in live.get_start_error()
        )
    finally:
        live.gripper.enter_context(Relay("/target_gripper", "/c", serialization.WIDTH))
    assert_hold_persists(live, robot, "controller_lost")


def test_stalled_executor_publishes_no_further_target(live):
    live.start_moving()
    with pause_process(live, "executor"):
        time.sleep(0.5)
        live.wait_until(lambda: math.dist(live.read_position(), live.targets[-1][1][:3]) < 0.001)
        rest = live.read_position()
        resumed_ns = time.time_ns()
    assert_hold(live, "executor_stalled")
    live.wait_for_statuses(10)
    assert live.targets[-1][0] < resumed_ns
    assert np.linalg.norm(live.read_position() - rest) < 0.002
    restart_process(live, "executor")


def test_action_result_reports_termination_reason(live):
    action_type = load_interface_type("chronos_msgs/action/RunPolicy")
    client = ActionClient(
        live.connection.node,
        action_type,
        "/executor/run_policy",
        callback_group=live.connection.callback_group,
    )
    assert client.wait_for_server(30)
    feedback = []

    def wait_for_result(future):
        live.wait_until(future.done)
        return future.result()

    def send_goal(duration_s=0.0, **fields):
        return wait_for_result(
            client.send_goal_async(
                action_type.Goal(duration_s=duration_s, **fields), feedback.append
            )
        )

    live.reset()
    assert (
        "Choose from 0.25"
        in wait_for_result(send_goal(speed=3.0).get_result_async()).result.message
    )
    assert wait_for_result(send_goal(0.3, speed=0.5).get_result_async()).result.reason == "finished"
    live.wait_until(lambda: live.statuses and live.statuses[-1].speed == 0.5)
    live.reset()
    running = send_goal()
    live.wait_until(lambda: live.targets and feedback)
    assert wait_for_result(send_goal().get_result_async()).result.reason == "refused"
    wait_for_result(running.cancel_goal_async())
    assert wait_for_result(running.get_result_async()).result.reason == "cancelled"
    live.reset()
    result_future = send_goal().get_result_async()
    live.wait_until(lambda: live.targets or result_future.done())
    assert not result_future.done(), result_future.result().result.message
    with modify_messages(live.pedal, lambda data: make_pedal_message(data, down=False)):
        result = wait_for_result(result_future).result
    assert result.reason == "not_enabled"
    assert "/pedal" in result.message


def test_goal_ends_only_when_its_own_client_exits(live):
    def send_line(client, line):
        print(line, file=client.stdin, flush=True)

    def start_run_from(client):
        live.reset()
        send_line(client, "goal")
        live.wait_until(lambda: live.targets)

    def count_subscribers():
        return live.connection.node.count_subscribers("/executor/run_policy/_action/feedback")

    command = [sys.executable, ROOT / "test/fixtures/goal_client.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        clients = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(4)]
        leaving, dying, exiting_owner, dying_owner = clients
        for client in clients:
            assert client.stdout.readline() == "ready\n"
        start_run_from(exiting_owner)
        signal_when_idle(live, dying, signal.SIGKILL)
        send_line(leaving, "exit")
        leaving.wait()
        # Longer than the acknowledgement timeout.
        live.wait_for_statuses(30)
        assert live.statuses[-1].state == "running"
        send_line(exiting_owner, "exit")
        assert_hold(live, "client_lost")

        start_run_from(dying_owner)
        before = count_subscribers()
        signal_when_idle(live, dying_owner, signal.SIGKILL)
        assert_hold(live, "client_lost")
        # The hold came before the DDS lease expired.
        assert count_subscribers() >= before - 1 and count_subscribers()


def test_duplicate_server_causes_hold_and_killed_server_is_replaceable(live):
    server = live.processes["policy_server"]
    live.start_moving()
    live.stack.start(server._replace(name="policy_server__second"))
    try:
        assert_hold(live, "second_publisher")
        live.connection.call("sim/reset")
        live.wait_until(lambda: "Two policy servers" in live.get_start_error())
    finally:
        live.stack.stop("policy_server__second")

    live.start_moving()
    signal_when_idle(live, live.stack.running["policy_server"], signal.SIGKILL)
    restart_process(live, "policy_server")
    assert_hold(live, "server_lost")
    live.start_moving()
    assert live.connection.node.count_publishers("/policy_server/status") == 2


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT])
def test_signal_terminates_executor_after_arm_is_at_rest(live, robot, signal_number):
    live.start_moving()
    executor = live.stack.running["executor"]
    executor.send_signal(signal_number)
    try:
        assert_hold(live, "stopped")
        assert executor.wait(30) == 0
        live.poll()
        live.check_limits(robot.arms["arm"].limits)
        assert is_at_rest(live)
    finally:
        restart_process(live, "executor")


def test_loop_exception_brakes_before_exit(live, robot):
    # Only the executor gets the broken chunks.
    live.stack.stop("executor")
    live.stack.start(live.processes["executor"], make_remap_args("/chronos/chunks", "/e"))
    try:
        with Relay("/chronos/chunks", "/e", get_type_name(ActionChunk)) as relay:
            live.start_moving()
            relay.change = lambda data: data[:40]
            assert live.stack.running["executor"].wait(30) != 0
        assert_hold(live, "executor_failed")
        live.check_limits(robot.arms["arm"].limits)
        assert is_at_rest(live)
    finally:
        restart_process(live, "executor")


def test_clock_step_causes_hold(live, robot, tmp_path):
    env, shift_ns = make_shifted_clock(tmp_path)
    restart_process(live, "executor", env=os.environ | env)
    for step_ns in (200 * MS, -200 * MS):
        live.start_moving()
        shift_ns[0] = step_ns
        assert_hold(live, "clock_step")
        live.check_limits(robot.arms["arm"].limits)
        shift_ns[0] = 0
