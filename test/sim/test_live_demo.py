import os
import signal
import subprocess
from pathlib import Path

import cv2
import psutil
import pytest

from chronos_policy_ros.messages import ActionChunk, ModelInput, decode_samples
from chronos_policy_ros.monitor.run_log.reader import RunLog
from fixtures.cli import invoke_json
from fixtures.live import LOW_RATE_SIM_CONFIG, find_shm_segments, write_long_timeout_config
from fixtures.support import CHRONOS, ROOT, run_json_command, wait_until


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    arguments = [
        "--config",
        write_long_timeout_config(directory / "robot.yaml"),
        "--rig",
        LOW_RATE_SIM_CONFIG,
        "--out",
        directory,
    ]
    return run_json_command("demo", "--episodes", 3, "--timing", "delay100", *arguments)


def test_conveyor_demo_succeeds_and_writes_video_and_report(demo):
    assert demo["episodes"] == 3
    assert demo["successes"] >= 2
    assert 5 < demo["latency_ms"]["p50"] <= demo["latency_ms"]["p99"]
    assert demo["stale_actions"] > 0
    assert cv2.VideoCapture(demo["video"]).get(cv2.CAP_PROP_FRAME_COUNT) > 50
    assert "Signals over time" in Path(demo["report"]).read_text()


def test_pivoting_demo_succeeds(tmp_path):
    config = write_long_timeout_config(
        tmp_path / "robot.yaml", source=ROOT / "config/pivoting.yaml"
    )
    arguments = ["--config", config, "--rig", LOW_RATE_SIM_CONFIG, "--out", tmp_path]
    assert (
        run_json_command("demo", "--task", "pivoting", "--episodes", 3, *arguments)["successes"]
        >= 2
    )


def test_replay_reproduces_every_chunk(demo):
    result = invoke_json("replay", demo["recording"])
    run_log = RunLog(Path(demo["recording"]))
    last_chunk_ns = max(chunk.request_ns for chunk in run_log.read_messages([ActionChunk]))
    # The demo can end while the last request's chunk is being delayed.
    inputs = run_log.read_messages([ModelInput])
    input_count = sum(message.request_ns <= last_chunk_ns for message in inputs)
    assert result["requests"] == input_count > 30
    assert result["max_error"] <= 1e-5


def test_replay_differs_with_another_delay_or_bundle(demo):
    assert invoke_json("replay", demo["recording"], "--delay-ms", 100)["max_error"] > 1e-3
    other = invoke_json("replay", demo["recording"], "--model", ROOT / "models/conveyor-index")
    assert other["max_error"] > 1e-3


def test_run_log_contains_model_input_images(demo):
    run_log = RunLog(Path(demo["recording"]))
    first = next(run_log.read_messages([ModelInput]))
    (frames,) = (samples for samples in first.samples if samples.stream == "camera")
    assert decode_samples(frames, run_log.robot.streams["camera"]).shape[1:] == (96, 96, 3)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_demo_leaves_no_process_or_shared_memory(tmp_path, signal_number):
    command = [*CHRONOS, "demo", "--rig", LOW_RATE_SIM_CONFIG, "--out", tmp_path]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as demo:
        assert any(line.startswith("Episode 1") for line in demo.stderr)
        children = psutil.Process(demo.pid).children(recursive=True)
        assert {"policy_server", "executor"} <= {
            argument for child in children for argument in child.cmdline()
        }
        segments = [segment for child in children for segment in find_shm_segments(child.pid)]
        assert segments
        os.killpg(demo.pid, signal_number)
        assert "Traceback" not in demo.stderr.read()
    wait_until(
        lambda: all(
            not child.is_running() or child.status() == psutil.STATUS_ZOMBIE for child in children
        )
    )
    assert not any(segment.exists() for segment in segments)
