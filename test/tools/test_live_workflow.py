"""The daily workflow on one live stack, without restarting any process.

The `workflow` fixture runs the steps once, in order, and records what the tests assert on.
"""

import copy
import json
import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from chronos_policy_ros import serialization
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.messages import HOME, OPERATOR, POLICY
from chronos_policy_ros.monitor.reports.run_report import RunReport
from chronos_policy_ros.monitor.run_log.replay import replay_run_log
from chronos_policy_ros.ros.client.service_client import ServiceClient
from chronos_policy_ros.ros.client.startup import wait_until_ready
from chronos_policy_ros.runtime.bundle.bundle import Bundle
from fixtures.executor.arm import make_enable_message
from fixtures.live import LiveStack, start_live_stack, write_hover_config
from fixtures.support import ROOT, run_json_command, wait_until
from fixtures.teleop_device import MOVE_M

RELEASE = ROOT / "test/release/0.1.0"
MODEL = RELEASE / "bundle"
"""The smallest available bundle, and so the fastest to fine-tune."""
OLD_EPISODE = RELEASE / "take"
TELEOP_OVERRIDES = {
    "arms.arm.home": {"position_m": [0.31, 0.2, 0.5], "quat_xyzw": [-0.686, -0.712, 0.055, 0.138]},
    "arms.arm.operator": {"commands": {"topic": "leader/pose", "type": serialization.POSE}},
    "takeover": {"topic": "pedal"},
    # The model that is trained here has too little data to pass the scene check.
    "policy.check_scene": False,
    "policy.allow_failed_validation": True,
}


class Workflow:
    """The steps of the workflow. Each stores its observations in `result`."""

    def __init__(self, live: LiveStack, leader, result):
        self.live, self.leader, self.result = live, leader, result
        self.controls = ServiceClient(live.connection)
        self.pedal = live.connection.create_publisher("pedal", "std_msgs/msg/Bool")

    def send_to_leader(self, command):
        self.leader.stdin.write(f"{command}\n".encode())
        self.leader.stdin.flush()
        assert self.leader.stdout.readline()

    def is_commanded_by(self, source):
        status = self.live.statuses[-1]
        return status.state == "running" and status.driver == source

    def get_followed_runs(self):
        return {chunk.run for chunk, report in self.live.telemetry.requests if report.followed}

    def get_error(self, service, **fields):
        """Call `service`, and return its error message, or "" if it succeeds."""
        try:
            self.controls.call(service, **fields)
        except ChronosError as error:
            return str(error)
        return ""

    def save_targets(self, phase):
        """Store the targets received so far for the limit checks, and clear them."""
        snapshot = self.result.snapshots[phase] = copy.copy(self.live)
        snapshot.targets = list(self.live.targets)
        self.live.targets.clear()

    def take_over_from_rest(self):
        self.live.reset()
        self.send_to_leader("wake")
        wait_until(self.pedal.get_subscription_count)
        wait_until_ready(self.live.connection, self.live.poll, node="recorder")
        # The takeover is rejected until the executor has discovered the device.
        wait_until(lambda: self.controls.try_call("take_over") == "The operator is driving.")
        self.result.hand_back_message = self.controls.call("hand_back")
        self.live.wait_for_statuses(2)
        self.live.targets.clear()

    def move_home(self):
        self.result.home_message = self.controls.call("home")
        self.result.home_position_m = self.live.read_position()
        self.live.poll()
        self.result.home_source = self.live.statuses[-1].driver
        self.save_targets("homing")

    def start_at_half_speed(self):
        self.live.wait_until_ready()
        self.pedal.publish(make_enable_message(False))
        self.controls.call("start_at_speed", speed=0.5)
        self.live.wait_until(lambda: self.live.get_travel_m() > 0.02)
        self.result.swap_in_run_error = self.get_error("swap", model=str(MODEL))

    def take_over_from_policy(self):
        """The device is metres away from the arm, and is idle before and after its move."""
        self.pedal.publish(make_enable_message(True))
        self.live.wait_until(lambda: self.is_commanded_by(OPERATOR))
        self.live.wait_for_statuses(12)
        rest_target = self.live.targets[-1][1]
        self.send_to_leader("move")
        self.live.wait_for_statuses(30)
        self.result.is_teleoperated_after_pause = self.is_commanded_by(OPERATOR)
        self.result.teleop_displacement = self.live.targets[-1][1] - rest_target

    def resume_policy_and_stop(self):
        self.pedal.publish(make_enable_message(False))
        self.live.wait_until(lambda: self.is_commanded_by(POLICY))
        statuses = self.live.statuses
        self.result.teleop_runs = {status.run for status in statuses if status.driver == OPERATOR}
        run = statuses[-1].run
        self.live.wait_until(lambda: run in self.get_followed_runs())
        self.result.followed_runs = self.get_followed_runs()
        self.result.stop_message = run_json_command("stop")["message"]
        self.live.wait_until(lambda: not self.live.statuses[-1].is_moving)
        self.save_targets("correction")

    def train_on_correction(self):
        result = self.result
        result.correction = result.episodes / "episode_0002"
        wait_until((result.correction / "metadata.yaml").exists)
        self.controls.call("success")
        wait_until((result.correction / "success").exists)
        arguments = ["--config", result.config, OLD_EPISODE, result.episodes, "--out", result.model]
        arguments += ["--from", MODEL, "--successes", "--set", "steps=2", "--set", "batch=4"]
        run_json_command("train", *arguments, env=os.environ | {"OMP_NUM_THREADS": "1"})

    def swap_models(self):
        damaged = shutil.copytree(self.result.model, self.result.model.with_name("damaged"))
        (damaged / "reference.npz").write_bytes(b"")
        self.result.damaged_swap_error = self.get_error("swap", model=str(damaged))
        self.live.wait_for_statuses(3)
        self.result.model_after_damaged_swap = self.live.telemetry.server.model
        run_json_command("swap", "--model", self.result.model)
        self.live.start_moving()
        self.result.model_after_swap = self.live.telemetry.server.model

    def fail_leader(self):
        failures = {"nan": lambda: self.send_to_leader("nonsense"), "killed": self.leader.kill}
        for failure, fail in failures.items():
            self.controls.call("take_over")
            self.live.wait_until(lambda: self.is_commanded_by(OPERATOR))
            fail()
            self.live.wait_until(lambda: not self.live.statuses[-1].is_moving)
            self.result.failure_statuses[failure] = self.live.statuses[-1]
            self.save_targets(failure)
        self.result.no_device_error = self.get_error("take_over")


@pytest.fixture(scope="module")
def workflow(tmp_path_factory):
    directory = tmp_path_factory.mktemp("workflow")
    config = write_hover_config(directory / "robot.yaml", TELEOP_OVERRIDES, RELEASE / "robot.yaml")
    result = SimpleNamespace(
        config=config,
        arm=load_robot(config).arms["arm"],
        episodes=directory / "episodes",
        run_log=directory / "run_log",
        model=directory / "model",
        snapshots={},
        failure_statuses={},
    )
    command = [sys.executable, ROOT / "test/fixtures/teleop_device.py"]
    rig = "camera_hz=25,image_side=64"
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as leader,
        start_live_stack(
            config=config, model=MODEL, rig=rig, record=result.episodes, out=result.run_log
        ) as live,
    ):
        result.initial_processes = dict(live.stack.running)
        steps = Workflow(live, leader, result)
        try:
            steps.take_over_from_rest()
            steps.move_home()
            steps.start_at_half_speed()
            steps.take_over_from_policy()
            steps.resume_policy_and_stop()
            steps.train_on_correction()
            steps.swap_models()
            steps.fail_leader()
        finally:
            leader.kill()
        live.stack.check()
        result.final_processes = dict(live.stack.running)
    return result


def test_hand_back_and_stop_are_confirmed(workflow):
    assert workflow.hand_back_message == "The operator has handed back."
    assert workflow.stop_message == "Stopped on request."


def test_homing_reaches_home_pose(workflow):
    assert workflow.home_message == "The arm is home."
    assert workflow.home_position_m == pytest.approx(workflow.arm.home.position_m, abs=0.01)
    assert workflow.home_source == HOME


@pytest.mark.parametrize("phase", ["homing", "correction", "nan", "killed"])
def test_targets_are_within_limits(workflow, phase):
    snapshot: LiveStack = workflow.snapshots[phase]
    snapshot.check_limits(workflow.arm.limits)


def test_swap_is_rejected_during_a_run(workflow):
    assert "in a run" in workflow.swap_in_run_error


def test_takeover_is_relative_and_tolerates_an_idle_device(workflow):
    assert workflow.is_teleoperated_after_pause
    assert workflow.teleop_displacement == pytest.approx([0, MOVE_M, 0, 0, 0, 0, 0], abs=0.002)


def test_chunks_requested_during_takeover_are_not_executed(workflow):
    assert workflow.teleop_runs
    assert not workflow.teleop_runs & workflow.followed_runs


def test_finetuning_uses_old_episode_and_correction(workflow):
    entries = json.loads((workflow.model / "takes.json").read_text())
    corrections_s = {entry["name"]: entry["corrections_s"] for entry in entries}
    assert corrections_s.keys() == {str(OLD_EPISODE), str(workflow.correction)}
    assert corrections_s[str(workflow.correction)] > 0.3
    home = Bundle.open(workflow.model).manifest.home
    assert home[:3] == pytest.approx(workflow.arm.home.position_m, abs=0.05)


def test_damaged_bundle_leaves_old_model_loaded(workflow):
    assert re.search(r"damaged.*old policy stays", workflow.damaged_swap_error)
    assert workflow.model_after_damaged_swap == str(MODEL)


def test_swap_loads_new_model(workflow):
    assert workflow.model_after_swap == str(workflow.model)


@pytest.mark.parametrize(
    ("failure", "reason"), [("nan", "bad_command"), ("killed", "operator_lost")]
)
def test_device_failure_triggers_hold(workflow, failure, reason):
    status = workflow.failure_statuses[failure]
    assert (status.state, status.reason) == ("hold", reason)


def test_takeover_is_rejected_without_device(workflow):
    assert "nothing publishes /leader/pose" in workflow.no_device_error


def test_no_process_is_restarted(workflow):
    assert workflow.final_processes == workflow.initial_processes


def test_report_has_every_speed_and_the_teleop_time(workflow):
    report = RunReport(workflow.run_log)
    assert {status.speed for status in report.runs.values()} == {0, 0.5, 1}
    assert report.source_durations_s[OPERATOR] > 1.5


def test_replay_reproduces_run_log_across_swap(workflow):
    assert replay_run_log(workflow.run_log).max_error < 1e-4
