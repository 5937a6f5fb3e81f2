"""The openpi adapter, and through it the policy file's mapping."""

import socket
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
from scipy.spatial.transform import Rotation

from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.errors import PolicyFailedError
from chronos_policy_ros.runtime.factory import check_model, open_policy
from chronos_policy_ros.runtime.policy_runner import PolicyRunner
from fixtures.policies import (
    CROP,
    NAMES,
    POSE,
    can_predict,
    get_error_message,
    make_request,
    run_openpi_server,
    write_policy_file,
)
from fixtures.support import ROOT, wait_until

MAPPING = {
    "rate_hz": 20,
    "cameras": {"image": {"stream": "camera", "crop": CROP}},
    "inputs": {"state": NAMES},
    "actions": NAMES,
}
OBSERVED_STATE = np.array([*POSE, 0.05]) + (0.0026, 0, 0, 0, 0, 0, 0, 0)


def repeat_state(observation):
    return np.tile(observation["state"], (10, 1))


@pytest.mark.parametrize("rotation", [["rx", "ry", "rz"], ["roll", "pitch", "yaw"]])
def test_names_order_and_units_are_mapped_both_ways(tmp_path, robot, rotation):
    observations = []
    names = ["gripper", "z", "y", "x", *rotation]
    units = {"x": "mm", rotation[1]: "deg", "gripper": {"scale": -10, "offset": 1}}
    camera = {"stream": "camera", "crop": CROP, "within": "images", "channels_first": True}
    keys = {"cameras": {"top": camera}, "inputs": {"state": names}, "actions": names}
    with run_openpi_server(
        lambda observation: observations.append(observation) or repeat_state(observation)
    ) as address:
        model = write_policy_file(
            tmp_path, model=address, rate_hz=20, prompt="go", units=units, **keys
        )
        policy = open_policy(model, robot)
        request = make_request(policy, robot)
        assert policy.predict(request) == pytest.approx(np.tile(OBSERVED_STATE, (10, 1)), abs=1e-6)
    angle_deg = np.degrees(Rotation.from_quat(POSE[3:]).magnitude())
    assert observations[-1]["state"] == pytest.approx([0.5, 0.4, 0.2, 302.6, 0, angle_deg, 0])
    image = request.windows["camera"].values[-1]
    assert np.array_equal(observations[-1]["images"]["top"], image.transpose(2, 0, 1))
    assert observations[-1]["prompt"] == "go"
    assert request.first_action_ns == request.windows["camera"].capture_ns[-1]
    assert (policy.spec.horizon, policy.spec.action_period_ns) == (10, 50_000_000)


def test_measured_labels_are_delayed_one_step_and_declared(tmp_path, robot):
    offsets = np.outer(np.arange(1, 11), [0.001, 0, 0, 0, 0, 0, 0, 0])
    with run_openpi_server(lambda observation: repeat_state(observation) + offsets) as address:
        model = write_policy_file(tmp_path, model=address, labels="measured", **MAPPING)
        policy = open_policy(model, robot)
        actions = policy.predict(make_request(policy, robot))
    assert actions[1:] == pytest.approx(OBSERVED_STATE + offsets[:-1], abs=1e-6)
    assert policy.spec.arms["arm"].measured_labels == (True, False)


def test_each_failure_is_reported_and_policy_recovers(tmp_path, robot):
    rows, pending_faults, released = np.tile(OBSERVED_STATE, (10, 1)), [], threading.Event()
    with run_openpi_server(
        lambda observation: pending_faults.pop()() if pending_faults else rows
    ) as address:
        policy = open_policy(write_policy_file(tmp_path, model=address, **MAPPING), robot)
        request = make_request(policy, robot)
        for message, infer in {
            "NaN": lambda: rows * np.nan,
            r"shape \(9, 8\)": lambda: rows[1:],
            "raised KeyError: 'wrist'": lambda: "Traceback:\n  ...\nKeyError: 'wrist'\n",
            "no array `actions`": lambda: b"\x80",
            "connection to the server was lost": lambda: 1 / 0,
            "'x' reaches 303": lambda: rows * (1000, 1, 1, 1, 1, 1, 1, 1),
            "'gripper' reaches 1 ": lambda: rows * (1, 1, 1, 1, 1, 1, 1, 20),
            "0.54 m from the state of 'arm'": lambda: rows * (0, 0, 0, 1, 1, 1, 1, 1),
            "3.14 rad from the state": lambda: rows[:, [0, 1, 2, 6, 3, 4, 5, 7]],
            "far from unit length": lambda: rows * (1, 1, 1, 0, 0, 0, 0, 1),
            "not answered within": lambda: released.wait() and rows,
        }.items():
            pending_faults.append(infer)
            with pytest.raises(PolicyFailedError, match=message):
                policy.predict(request)
            if message.startswith("not answered"):
                released.set()
            wait_until(lambda: can_predict(policy, request))


def test_wrong_joint_order_is_detected_from_first_action(tmp_path):
    robot = load_robot(ROOT / "config/conveyor-joints.yaml")
    (arm,) = robot.arms.values()
    names = [*robot.get_joint_names(arm), "gripper"]
    keys = {"rate_hz": 20, "inputs": {"state": names}, "actions": [*names[5::-1], "gripper"]}
    with run_openpi_server(repeat_state) as address:
        policy = open_policy(write_policy_file(tmp_path, model=address, **keys), robot)
        runner = PolicyRunner(policy)
        runner.histories[arm.state].add(0, np.array([0, -1.57, 1.57, -1.57, -1.57, 0]))
        runner.histories["gripper"].add(0, np.array([0.05]))
        with pytest.raises(PolicyFailedError, match=r"3\.14 rad from the state"):
            runner.predict_actions(runner.make_request(runner.histories.select_windows(), 0))


def test_deleted_policy_closes_connection(tmp_path, robot):
    initial_threads = set(threading.enumerate())
    with run_openpi_server(repeat_state) as address:
        server_thread_count = len(set(threading.enumerate()) - initial_threads)
        policy = open_policy(write_policy_file(tmp_path, model=address, **MAPPING), robot)
        assert len(set(threading.enumerate()) - initial_threads) > server_thread_count
        del policy
        wait_until(lambda: len(set(threading.enumerate()) - initial_threads) == server_thread_count)


def test_absent_server_or_wrong_action_shape_is_refused(tmp_path, robot):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        model = write_policy_file(
            tmp_path, model=f"ws://127.0.0.1:{unused.getsockname()[1]}", **MAPPING
        )
        assert "cannot connect to an openpi server" in get_error_message(model, robot, open_policy)
    with run_openpi_server(lambda observation: np.zeros((10, 7))) as address:
        model = write_policy_file(tmp_path, model=address, **MAPPING)
        assert "shape (10, 7)" in get_error_message(model, robot, open_policy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": NAMES[:-1]}, "'gripper' is listed 0 times"),
        ({"actions": [*NAMES, "x"]}, "'x' is listed 2 times"),
        ({"actions": [*NAMES, "rx", "ry", "rz"]}, "'qx' is listed 2 times"),
        ({"actions": ["x", "y", "z", "yaw", "gripper"]}, "each of roll, pitch, yaw"),
        ({"inputs": {"state": ["griper"]}}, "inputs.state: the robot has no column 'griper'. Did"),
        ({"units": {"elbow": "deg"}}, "units: the policy has no column 'elbow'"),
        ({"units": {"x": "inch"}}, "unknown unit 'inch'"),
        ({"cameras": {"image": "camera"}}, "`size: [96, 96]` and no `crop`"),
        ({"cameras": {"image": "pose"}}, "Name a camera"),
        ({"cameras": {"image": "wrist"}}, "no stream 'wrist'"),
        ({"rate_hz": None}, "needs `rate_hz`"),
        ({"rate": 20}, "Did you mean 'rate_hz'?"),
        ({"python": "python3"}, "`python` does not apply to an openpi server"),
        ({"version": 2}, "version 2 policy file"),
        ({"model": "gpu:8000"}, "`ws://host:port`"),
    ],
)
def test_invalid_mapping_is_refused_without_connecting(tmp_path, robot, change, message):
    model = write_policy_file(tmp_path, **{"model": "ws://127.0.0.1:1", **MAPPING, **change})
    assert message in get_error_message(model, robot)


def test_address_without_policy_file_yields_valid_template(tmp_path, robot):
    template = get_error_message(Path("ws://127.0.0.1:1").resolve(), robot).partition("\n\n")[2]
    assert "model: ws://127.0.0.1:1\n" in template
    (tmp_path / "policy.yaml").write_text(template)
    uncropped = robot.streams["camera"].model_copy(update={"crop": None})
    robot = robot.model_copy(update={"streams": robot.streams | {"camera": uncropped}})
    check_model(tmp_path / "policy.yaml", robot)


def test_adapter_works_with_upstream_openpi_server(tmp_path, robot):
    serving = pytest.importorskip("openpi.serving.websocket_policy_server")

    class RepeatStatePolicy:
        def infer(self, observation):
            assert observation["image"].shape == (96, 96, 3)
            return {
                "actions": repeat_state(observation),
                "policy_timing": {"infer_ms": np.float32(1)},
            }

    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        port = free_socket.getsockname()[1]
    server = serving.WebsocketPolicyServer(RepeatStatePolicy(), "127.0.0.1", port)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    wait_until(lambda: any(c.laddr.port == port for c in psutil.Process().net_connections()))
    address = f"ws://127.0.0.1:{port}"
    policy = open_policy(write_policy_file(tmp_path, model=address, **MAPPING), robot)
    assert policy.predict(make_request(policy, robot))[-1] == pytest.approx(OBSERVED_STATE)
    model = write_policy_file(tmp_path, model=address, **{**MAPPING, "cameras": {}})
    assert "the server raised KeyError: 'image'" in get_error_message(model, robot, open_policy)
