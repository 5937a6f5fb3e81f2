"""Files that version 0.2.0 wrote must open completely. Never regenerate them.

The expected values are that version's results. Its `train` said not to run the bundle. In the run
log, the bundle's absolute path was replaced by `bundle`.
"""

from pathlib import Path

import numpy as np
import pytest

from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.data.episodes.selection import load_episodes
from chronos_policy_ros.data.rosbag.reader import find_single_bag
from chronos_policy_ros.data.validation.episode_report import review_episodes
from chronos_policy_ros.messages import OPERATOR, POLICY
from chronos_policy_ros.monitor.reports.run_report import RunReport
from chronos_policy_ros.monitor.run_log.replay import replay_run_log
from chronos_policy_ros.paths import get_package_path
from chronos_policy_ros.runtime.adapters.policy_config import load_policy_file
from chronos_policy_ros.runtime.bundle.bundle import Bundle
from chronos_policy_ros.runtime.bundle.manifest import Manifest
from chronos_policy_ros.runtime.factory import open_policy
from chronos_policy_ros.runtime.server import Server
from chronos_policy_ros.training.provenance import load_trained_episodes
from fixtures.releases import predict_first_and_last_action
from fixtures.support import EPOCH_NS, edit_robot_file

FILES = Path(__file__).parent / "0.2.0"
FIRST_AND_LAST_ACTION = np.array(
    [
        [0.34155, 0.32421, 0.38153, 0.7085, 0.7056, -0.00747, 0.01002, 0.03528],
        [0.3691, 0.36257, 0.38199, 0.70883, 0.7049, -0.01836, 0.01806, 0.0466],
    ]
)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_bundle_predicts_the_same_actions(backend):
    actions = predict_first_and_last_action(FILES / "bundle", backend)
    assert actions == pytest.approx(FIRST_AND_LAST_ACTION, abs=1e-4)


def test_bundle_keeps_its_metadata():
    bundle = Bundle.open(FILES / "bundle")
    manifest = bundle.manifest
    assert (manifest.version, manifest.network.num_train_timesteps) == (2, 24)
    assert manifest.home[:3] == pytest.approx((0.309, 0.24, 0.532))
    assert bundle.scenes["camera"].references.shape == (30, 32, 32, 3)
    assert [episode.usable_s for episode in load_trained_episodes(bundle)] == [1.75, 2.6, 2.52]


@pytest.mark.parametrize("allowed", [False, True])
def test_bundle_that_failed_validation_starts_only_with_the_override(tmp_path, allowed):
    changes = {"policy.allow_failed_validation": True} if allowed else {}
    robot = load_robot(edit_robot_file(tmp_path / "robot.yaml", changes, FILES / "robot.yaml"))
    errors = Server(robot, open_policy(FILES / "bundle", robot)).get_status(EPOCH_NS, {}).problems
    assert ("`policy.allow_failed_validation: true`" in errors[0]) != allowed


def test_failed_validation_survives_an_upgrade_of_the_manifest():
    manifest = Bundle.open(FILES / "bundle").manifest.model_copy(update={"version": 3})
    assert Manifest.model_validate_json(manifest.model_dump_json()).failed_validation


def test_shipped_and_version_1_bundles_did_not_fail_validation():
    paths = [FILES.parent / "0.1.0/bundle", *get_package_path("models").iterdir()]
    assert [path for path in paths if Bundle.open(path).manifest.failed_validation] == []


def test_policy_file_keeps_its_meaning():
    file = load_policy_file(FILES / "policy.yaml")
    camera = file.cameras["observation.images.camera"]
    assert (camera.stream, camera.crop, camera.size) == ("camera", (12, 12, 48, 48), (32, 32))
    assert (file.rate_hz, file.labels) == (25, "commands")
    assert file.actions == ("x", "y", "z", "qx", "qy", "qz", "qw", "gripper")
    assert file.inputs == {
        "observation.state": file.actions,
        "observation.sensors.wrench": tuple(f"wrench_{index}" for index in range(6)),
    }


def test_episode_keeps_its_samples_and_its_correction():
    robot = load_robot(FILES / "robot.yaml")
    (episode,) = load_episodes(robot, [FILES / "take_0001"])
    series = episode.recording.series
    counts = {name: series[name].count for name in robot.streams}
    assert counts == {"camera": 28, "pose": 280, "gripper": 280, "wrench": 280}
    last_position = series["pose"].read_values(279, 280)[0, :3]
    assert last_position == pytest.approx([0.49215, 0.486, 0.38988], abs=1e-5)
    (review,) = review_episodes(robot, [episode])
    assert episode.succeeded and not review.findings
    assert (review.usable_s, review.corrections_s) == pytest.approx((0.52, 0.52))


def test_run_log_replays():
    assert sum(1 for _ in find_single_bag(FILES / "flight").read_records()) == 1703
    difference = replay_run_log(FILES / "flight", FILES / "bundle")
    assert difference.requests == 28
    assert difference.max_error < 1e-4


def test_run_log_reports_the_takeover():
    report = RunReport(FILES / "flight")
    assert report.source_durations_s == pytest.approx({POLICY: 0.902, OPERATOR: 1.841}, abs=1e-3)
    assert (report.summary.requests, report.summary.stale_actions) == (8, 4)
    assert report.summary.latency_ms == {"p50": 7.69, "p99": 19.04}
    assert report.render_html().count("<figcaption>camera, ") == 8
