"""init, doctor, record, replay and trials, against the simulated robot."""

import json
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from chronos_policy_ros import serialization
from chronos_policy_ros.autoconfig.generator import extract_notes
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.data.decoding.decoded_bag import decode_bag
from chronos_policy_ros.data.rosbag.reader import find_single_bag
from chronos_policy_ros.messages import Outcome, Samples, decode_samples
from chronos_policy_ros.ros.bringup.process_manager import ProcessManager
from chronos_policy_ros.ros.bringup.processes import NodeOptions, list_sensor_processes
from chronos_policy_ros.ros.client.startup import wait_until_ready
from chronos_policy_ros.ros.core.namespaces import make_namespace_args
from chronos_policy_ros.ros.core.node_handle import IMAGE_SAMPLES_TOPIC, NodeHandle
from chronos_policy_ros.ros.core.qos import make_qos_profile
from chronos_policy_ros.ros.core.subscriptions import PollingSubscription, TypedSubscription
from chronos_policy_ros.ros.introspection.topic_sampling import sample_live_topics
from chronos_policy_ros.sim.processes import make_sim_options, make_sim_process
from fixtures.cli import invoke, invoke_json
from fixtures.live import (
    LOW_RATE_SIM_CONFIG,
    QUICK_SEED,
    SLOW_SEED,
    write_hover_config,
    write_long_timeout_config,
)
from fixtures.relay import Relay
from fixtures.support import (
    CONVEYOR,
    MODEL,
    ROOT,
    run_chronos,
    run_json_command,
    start_interactive,
    wait_until,
)

IMAGE = "sensor_msgs/msg/Image"


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return write_long_timeout_config(tmp_path_factory.mktemp("tools") / "robot.yaml")


@pytest.fixture(scope="module")
def sim():
    process = make_sim_process("sim", make_sim_options("conveyor", rig=LOW_RATE_SIM_CONFIG))
    with ProcessManager([process]) as stack, NodeHandle("_sim_test") as connection:
        connection.get_client("/sim/reset", "chronos_msgs/srv/Reset")
        connection.call("/sim/reset", 60, seed=SLOW_SEED)
        yield stack.running["sim"]


# This test comes before the `sim` fixture starts: a second simulator's load can cause frame gaps.
def test_recorded_samples_equal_live_samples(tmp_path, connection, robot):
    """The nodes run in a namespace, which the recorded topic names do not include."""
    topics = ("/cell/chronos/samples", f"/cell/{IMAGE_SAMPLES_TOPIC}")
    subscriptions, live = [TypedSubscription(connection, Samples, topic) for topic in topics], {}

    def collect_samples():
        for subscription in subscriptions:
            for samples, _ in subscription.take_messages():
                values = decode_samples(samples, robot.streams[samples.stream])
                for capture_ns, value in zip(samples.capture_ns.tolist(), values, strict=True):
                    live[samples.stream, capture_ns] = value

    demonstrator = make_sim_process(
        "sim", make_sim_options("conveyor", rig=LOW_RATE_SIM_CONFIG, episodes=1)
    )
    with ProcessManager(
        [demonstrator, *list_sensor_processes(robot, NodeOptions(config=CONVEYOR))],
        make_namespace_args("cell"),
    ):
        wait_until(lambda: collect_samples() or len({name for name, _ in live}) == 3)
        with start_interactive(
            "record", "--config", CONVEYOR, "--out", tmp_path, "--namespace", "cell"
        ) as recorder:
            (metadata,) = wait_until(
                lambda: collect_samples() or list(tmp_path.glob("*/metadata.yaml")), 60
            )
            recorder.wait_for_output("good.")
        collect_samples()
    recording = decode_bag(robot, find_single_bag(metadata.parent))
    assert recording.spans[0].success
    for name in robot.observed_streams:
        series = recording.series[name]
        assert series.count > 20
        for capture_ns, value in zip(
            series.read_times()[0].tolist(), series.read_values(), strict=True
        ):
            assert np.array_equal(live[name, capture_ns], value)


def test_generated_robot_file_passes_doctor(sim, tmp_path):
    generated = tmp_path / "robot.yaml"
    result = run_chronos("init", "--out", generated)
    assert result.returncode == 0, result.stderr
    notes = extract_notes(generated.read_text())
    assert notes and all(note in result.stdout for note in notes)
    assert load_robot(generated).arms["arm"].controller.target_topic == "/target_pose"
    config = write_long_timeout_config(generated, source=generated)
    assert invoke_json("doctor", "--config", config, "--seconds", 1)["ok"]


def test_late_discovered_topic_is_sampled(sim, connection):
    with ThreadPoolExecutor() as pool:
        future = pool.submit(sample_live_topics, connection)
        wait_until(lambda: "/wrench" in {s.topic_name for s in connection.node.subscriptions})
        with Relay("/wrench", "/late_wrench", serialization.WRENCH):
            types, samples = future.result()
    assert types["/late_wrench"] == serialization.WRENCH and "/late_wrench" in samples


def test_doctor_reports_streams_model_and_enable_switch(sim, tmp_path):
    def make_released_message(_):
        return serialization.serialize(serialization.TYPESTORE.types["std_msgs/msg/Bool"](False))

    config = write_long_timeout_config(
        tmp_path / "robot.yaml", {"enable": {"topic": "pedal", "max_age_s": 1}}
    )
    with Relay(
        "/current_pose", "/pedal", serialization.POSE, 0, "std_msgs/msg/Bool", make_released_message
    ):
        result = run_chronos("doctor", "--config", config, "--model", MODEL, "--json")
    rows = {row["subject"]: row for row in json.loads(result.stdout)["rows"]}
    assert [name for name, row in rows.items() if row["problem"]] == ["enable"]
    assert "/pedal does not allow motion" in rows["enable"]["problem"]
    # A lagging simulation skips camera frames, but never a pose.
    assert rows["pose"]["rate_hz"] == pytest.approx(100, rel=0.2)
    assert (rows["pose"]["frame"], rows["pose"]["qos"]) == ("world", "reliable")
    assert "ms a request" in rows["model"]["topic"]


def test_doctor_rejects_another_scene_and_writes_comparison_image(sim, tmp_path):
    def flip_image(data):
        message = serialization.deserialize(data, IMAGE)
        message.data = message.data.reshape(message.height, -1)[::-1].ravel()
        return serialization.serialize(message)

    config = write_long_timeout_config(
        tmp_path / "robot.yaml", {"streams.camera.topic": "/flipped"}
    )
    with Relay("/camera/image_raw", "/flipped", IMAGE, change=flip_image):
        result = invoke("doctor", "--config", config, "--model", MODEL, "--json")
    (error,) = filter(None, (row["problem"] for row in json.loads(result.stdout)["rows"]))
    assert result.exit_code == 1 and error.startswith("camera: ")
    assert cv2.imread(re.search(r"/\S+\.png", error)[0]) is not None


def test_doctor_distinguishes_causes_of_missing_messages(sim, tmp_path, connection):
    connection.create_publisher("/silent", "geometry_msgs/msg/WrenchStamped")
    overrides = {
        "streams.camera.topic": "/camera/image",
        "streams.gripper.topic": "/wrench",
        "streams.wrench.topic": "/silent",
        "streams.pose.stamp_age_s": 0.2,
        "enable": {"topic": "/pedal"},
        "arms.arm.operator": {"commands": {"topic": "/leader", "type": serialization.POSE}},
    }
    config = write_long_timeout_config(tmp_path / "robot.yaml", overrides)
    result = invoke("doctor", "--config", config, "--seconds", 1, "--json")
    errors = {row["subject"]: row["problem"] for row in json.loads(result.stdout)["rows"]}
    assert result.exit_code == 1
    assert "nothing publishes" in errors["camera"] and "/camera/image_raw" in errors["camera"]
    assert "carries geometry_msgs/msg/WrenchStamped" in errors["gripper"]
    assert "sends nothing" in errors["wrench"]
    assert "200 ms at calibration" in errors["pose"]
    assert "nothing publishes /pedal" in errors["enable"]
    assert "nothing publishes /leader" in errors["arm.operator.commands"]


def test_killed_recorder_loses_at_most_the_last_second(sim, tmp_path, connection, robot):
    poses = PollingSubscription(
        connection, "/current_pose", serialization.POSE, make_qos_profile(100)
    )
    with start_interactive("record", "--config", CONVEYOR, "--out", tmp_path) as recorder:
        recorder.wait_for_output("/recorder/start")
        wait_until_ready(connection, lambda: None, node="recorder")
        for key, expected in (
            (" ", "episode_0001"),
            ("d", "Discarded"),
            (" ", "episode_0002"),
            (" ", "never commanded to move"),
        ):
            recorder.send_keys(key)
            recorder.wait_for_output(expected)
            # CPU load slows the simulation, so wait for a number of samples and not of seconds.
            list(poses.take())
            for _ in range(70):
                wait_until(lambda: next(poses.take(), None))
        connection.call("/recorder/start")
        time.sleep(2)
        recorder.send_signal(signal.SIGKILL)
        killed_ns = time.time_ns()
    assert (tmp_path / ".discarded/episode_0001/metadata.yaml").exists()
    complete, truncated = (
        decode_bag(robot, find_single_bag(tmp_path / name))
        for name in ("episode_0002", "episode_0003")
    )
    assert (
        complete.series["pose"].count > 30 and not complete.is_damaged and not complete.lost_count
    )
    assert killed_ns - truncated.series["camera"].read_times()[1][-1] < 10**9


def test_demonstration_replays_through_executor(sim, config, demonstrations, connection):
    outcomes = TypedSubscription(connection, Outcome)
    connection.get_client("/sim/reset", "chronos_msgs/srv/Reset")
    # Wait until the cube has left the belt, so that the gripper cannot collide with it.
    connection.call("/sim/reset", 60, seed=QUICK_SEED)
    wait_until(lambda: list(outcomes.take_messages()))
    result = run_json_command(
        "replay", "--demonstration", demonstrations / "episode_000000", "--config", config, "--yes"
    )
    # The recording had disturbance forces, which the replay does not.
    assert 0 < result["rms_error"] < 0.03


def test_trials_are_blind_count_stack_faults_separately_and_resume(sim, tmp_path, connection):
    # A paused robot must trigger the stale hold before the blocked one, which is a policy failure.
    config = write_hover_config(tmp_path / "robot.yaml", {"streams.pose.max_age_s": 0.5})
    arguments = ["trials", "--config", config, "--out", tmp_path, "--json", "--repeats", 1]
    # Both models were trained on late samples, as a simulator on a busy machine sends them.
    arguments += ["--model", MODEL, "--model", ROOT / "models/conveyor-matched"]
    arguments += ["--timing", "perturbed"]
    connection.get_client("/sim/reset", "chronos_msgs/srv/Reset")

    def start_trial(trials, number):
        trials.wait_for_output(f"Trial {number} of 2")
        connection.call("/sim/reset", seed=SLOW_SEED)
        trials.send_keys(" ")
        trials.wait_for_output("Running")
        time.sleep(0.5)

    with start_interactive(*arguments) as trials:
        start_trial(trials, 1)
        sim.send_signal(signal.SIGSTOP)
        try:
            trials.wait_for_output("fault of the stack")
        finally:
            sim.send_signal(signal.SIGCONT)
        start_trial(trials, 1)
        trials.send_keys("p")
        trials.wait_for_output("Trial 2 of 2")
        trials.send_keys("q")
        assert json.loads(trials.stdout.read()) == {"left": 1, "scores": []}
        assert "conveyor" not in trials.read_remaining_output()
    with start_interactive(*arguments, "--home") as trials:
        trials.wait_for_output("The arm is home")
        start_trial(trials, 2)
        trials.send_keys("f")
        scores = json.loads(trials.stdout.read())["scores"]
    assert sorted((row["score"], row["stack_faults"]) for row in scores) == [(50, 1), (100, 0)]
    assert len(list(tmp_path.glob("trial_*/*.mcap"))) == 3
