"""Files that version 0.1.0 wrote must open completely. Never regenerate them.

The expected values are that version's results. The run log and the trials file name the bundle by
the absolute path that it had then.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.data.decoding.decoded_bag import decode_bag
from chronos_policy_ros.data.rosbag.reader import find_single_bag
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.filesystem import TEMPORARY_PREFIX
from chronos_policy_ros.monitor.reports.run_report import RunReport
from chronos_policy_ros.monitor.run_log.replay import replay_run_log
from chronos_policy_ros.monitor.trials import Trials
from chronos_policy_ros.runtime.bundle.bundle import Bundle
from chronos_policy_ros.training.config import make_training_config
from chronos_policy_ros.training.export.bundle_writer import export_stored_bundle
from chronos_policy_ros.training.train import train_policy
from fixtures.releases import flip_middle_bit, predict_first_and_last_action

FILES = Path(__file__).parent / "0.1.0"
ORIGINAL_BUNDLE_PATH = Path("/tmp/lab/bundle")
FIRST_AND_LAST_ACTION = np.array(
    [
        [0.49821, 0.49055, 0.39075, 0.70529, 0.7089, 0.00151, 0.00575, 0.09456],
        [0.50051, 0.49385, 0.39118, 0.70272, 0.71142, -0.00157, 0.00768, 0.09645],
    ]
)


@pytest.fixture(scope="module")
def robot():
    return load_robot(FILES / "robot.yaml")


def test_the_robot_file_keeps_its_meaning(robot):
    assert list(robot.observed_streams) == ["camera", "pose", "gripper", "wrench"]
    assert robot.streams["camera"].value_shape == (32, 32, 3)
    arm = robot.arms["arm"]
    assert (arm.controller.target_topic, arm.controller.period_s) == ("/target_pose", 0.01)
    assert (arm.limits.speed_m_per_s, arm.limits.force_n) == (0.9, 150)
    Bundle.open(FILES / "bundle").check_matches(robot)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_the_bundle_gives_the_same_actions(backend):
    actions = predict_first_and_last_action(FILES / "bundle", backend)
    assert actions == pytest.approx(FIRST_AND_LAST_ACTION, abs=1e-4)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The bundle, exported into a directory in which an earlier export was killed."""
    directory = tmp_path_factory.mktemp("exported")
    (directory / f"{TEMPORARY_PREFIX}killed").mkdir()
    (directory / f"{TEMPORARY_PREFIX}killed/policy.onnx").touch()
    export_stored_bundle(Bundle.open(FILES / "bundle"), directory)
    return directory


def test_bundle_exports_after_a_killed_export(exported):
    assert predict_first_and_last_action(exported) == pytest.approx(FIRST_AND_LAST_ACTION, abs=1e-4)
    assert not list(exported.glob(".*"))


@pytest.mark.parametrize("name", ["encoder_0.onnx", "policy.onnx", "weights.safetensors"])
def test_exported_checksums_detect_one_flipped_bit(exported, tmp_path, name):
    directory = shutil.copytree(exported, tmp_path / "bundle")
    flip_middle_bit(directory / name)
    with pytest.raises(ChronosError, match=f"{name} is missing or damaged"):
        Bundle.open(directory)


def test_every_sample_of_the_episode_is_read(robot, tmp_path):
    recording = decode_bag(robot, find_single_bag(FILES / "take"), tmp_path)
    counts = {name: recording.series[name].count for name in robot.streams}
    assert counts == {"camera": 32, "pose": 158, "gripper": 158, "wrench": 158}


def test_episode_trains(robot, tmp_path):
    changes = ["steps=4", "batch=2", "layers=1", "dim=16", "heads=1", "inference_steps=1"]
    bundle = train_policy(robot, [FILES / "take"], tmp_path, make_training_config("small", changes))
    assert bundle.manifest.record["episodes"] == 1
    assert np.isfinite(predict_first_and_last_action(tmp_path)).all()


def test_run_log_replays():
    difference = replay_run_log(FILES / "flight", FILES / "bundle")
    assert difference.requests == 32
    assert difference.max_error < 1e-4


def test_run_log_reports():
    report = RunReport(FILES / "flight")
    assert (report.summary.requests, report.summary.stale_actions) == (32, 29)
    assert report.summary.latency_ms == {"p50": 2.1, "p99": 8.55}
    html = report.render_html()
    assert "The run had no fault" in html and 'alt="Signals over time"' in html
    assert html.count("<figcaption>camera, ") == 8


def test_the_trials_resume_and_are_scored(tmp_path):
    directory = shutil.copytree(FILES / "trials", tmp_path / "trials")

    def open_trials():
        return Trials.open(directory, [ORIGINAL_BUNDLE_PATH], ["none", "perturbed"], 2)

    assert open_trials().graded_count == 3
    open_trials().record_result(directory, "partial", "")
    scores = [
        (row.timing, row.trials, row.score, row.stack_faults)
        for row in open_trials().compute_scores()
    ]
    assert scores == [("none", 2, 75.0, 0), ("perturbed", 2, 25.0, 1)]
