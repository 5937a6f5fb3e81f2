"""A user-defined policy class in its worker: its inputs and its failure modes."""

import gc
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

from chronos_policy_ros.errors import PolicyFailedError
from chronos_policy_ros.runtime.adapters import supervisor
from chronos_policy_ros.runtime.factory import open_policy
from chronos_policy_ros.timing.units import MS
from fixtures.policies import POSE, can_predict, get_error_message, make_request, write_policy_file
from fixtures.support import CONVEYOR, EPOCH_NS, ROOT, wait_until

MODULE_SOURCE = """
import ctypes, os, pathlib, subprocess
import numpy as np

class Recording:
    streams = {"camera": 2, "pose": 3}
    action_period_s = np.float32(0.0625)
    horizon = 4

    def __init__(self, directory):
        self.directory, self.resets = pathlib.Path(directory), 0
        child = subprocess.Popen(["sleep", "60"])
        (self.directory / "pids").write_text(f"{os.getpid()} {child.pid}")

    def reset(self):
        self.resets += 1

    def predict(self, samples, times_ns):
        np.savez(self.directory / "inputs.npz", times_ns=times_ns, resets=self.resets,
                 frames_ns=samples["camera"].capture_ns, frames=samples["camera"].values,
                 poses_ns=samples["pose"].capture_ns)
        rows = np.tile([*samples["pose"].values[-1], 0.05], (4, 1))
        return eval((self.directory / "expression").read_text())

class NoPredict:
    streams, action_period_s, horizon = ["pose"], 0.05, 4

class UnknownStream(NoPredict):
    streams, predict = ["wrist"], None

class LongPeriod(NoPredict):
    action_period_s, predict = 50, None
"""
# This call holds the GIL, so no thread of the worker could terminate the process.
HANG_EXPRESSION = "ctypes.PyDLL(None).sleep(60)"


@pytest.fixture
def model(tmp_path):
    (tmp_path / "user_policy.py").write_text(MODULE_SOURCE)
    (tmp_path / "expression").write_text("rows")
    return write_policy_file(
        tmp_path, model="user_policy:Recording", arguments={"directory": str(tmp_path)}
    )


def get_worker_processes(model):
    return [psutil.Process(int(pid)) for pid in model.with_name("pids").read_text().split()]


def is_process_tree_dead(processes):
    try:
        return all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in processes)
    except psutil.NoSuchProcess:
        return False


def test_samples_are_one_step_apart_and_chunk_starts_at_newest_image(model, robot):
    policy = open_policy(model, robot)
    request = make_request(policy, robot)
    policy.reset()
    assert policy.predict(request)[0, :7] == pytest.approx(POSE + (0.0026, 0, 0, 0, 0, 0, 0))
    policy.predict(request)
    inputs = np.load(model.with_name("inputs.npz"))
    assert ((inputs["frames_ns"] - EPOCH_NS) / MS).tolist() == [200, 260]
    assert ((inputs["poses_ns"] - EPOCH_NS) / MS).tolist() == [140, 200, 260]
    assert ((inputs["times_ns"] - EPOCH_NS) / MS).tolist() == [260, 322.5, 385, 447.5]
    assert np.array_equal(inputs["frames"], request.windows["camera"].values)
    assert inputs["resets"] == 2


def test_each_failure_is_reported_and_policy_recovers(model, robot, monkeypatch):
    policy = open_policy(model, robot)
    request = make_request(policy, robot)
    monkeypatch.setattr(supervisor, "HANG_TIMEOUT_S", 1.0)
    for expression, message in {
        "rows * np.nan": "NaN",
        "rows[:, :7]": r"shape \(4, 7\), expected \(4, 8\)",
        "None": r"shape \(\)",
        "{'actions': rows}": "returned a dict",
        "1 / 0": "ZeroDivisionError at .*, line 1",
        "os._exit(3)": "ended with status 3",
        HANG_EXPRESSION: "not answered within 0.72 s",
    }.items():
        model.with_name("expression").write_text(expression)
        with pytest.raises(PolicyFailedError, match=message):
            policy.predict(request)
        model.with_name("expression").write_text("rows")
        wait_until(lambda: can_predict(policy, request))


def test_late_response_is_not_returned_for_next_request(model, robot):
    policy = open_policy(model, robot)
    request = make_request(policy, robot)
    model.with_name("expression").write_text("ctypes.CDLL(None).sleep(1) + rows * 0")
    assert not can_predict(policy, request)
    model.with_name("expression").write_text("rows")
    wait_until(lambda: can_predict(policy, request))
    assert policy.predict(request).any()


def test_worker_outlives_opening_thread_and_exits_when_policy_is_deleted(model, robot):
    policies = []
    thread = threading.Thread(target=lambda: policies.append(open_policy(model, robot)))
    thread.start()
    thread.join()
    worker_processes = get_worker_processes(model)
    request = make_request(policies[0], robot)
    gc.collect()
    for expression in ("1 / 0", HANG_EXPRESSION):
        model.with_name("expression").write_text(expression)
        assert not can_predict(policies[0], request)
    # As in the policy server, the cyclic garbage collector is frozen.
    gc.freeze()
    policies.clear()
    try:
        wait_until(lambda: is_process_tree_dead(worker_processes))
    finally:
        gc.unfreeze()


def test_hung_worker_and_children_exit_when_parent_is_killed(model):
    model.with_name("expression").write_text(HANG_EXPRESSION)
    code = f"""
from pathlib import Path
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.runtime.factory import open_policy
from fixtures.policies import make_request
robot = load_robot(Path("{CONVEYOR}"))
make_request(open_policy(Path("{model}"), robot), robot)"""
    with subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parents[2]) as parent:
        wait_until(model.with_name("inputs.npz").exists)
        worker_processes = get_worker_processes(model)
        parent.kill()
    wait_until(lambda: is_process_tree_dead(worker_processes))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent:Recording", "no module 'absent'"),
        ("user_policy:Absent", "no attribute 'Absent'"),
        ("user_policy.py:NoPredict", "has no `predict`"),
        ("user_policy:UnknownStream", "no stream 'wrist'"),
        ("user_policy:LongPeriod", "action_period_s: Input should be less than or equal to 1"),
    ],
)
def test_invalid_class_is_refused(model, robot, name, message):
    assert message in get_error_message(model.with_name(name), robot, open_policy)


def test_the_manual_shows_the_whole_example():
    example = (ROOT / "examples/circle.py").read_text()
    assert example in (ROOT / "docs/policies.md").read_text()
    assert len(example.splitlines()) < 30
