"""The scripted operator's corrections, made through the executor on a simulated clock."""

import json
import shutil

import pytest

from chronos_policy_ros.data.rosbag.reader import find_bags
from chronos_policy_ros.data.validation.episode_report import review_bag
from chronos_policy_ros.evaluation.scripted_interventions import collect_corrections
from chronos_policy_ros.sim.config import SimConfig
from fixtures.support import MODEL


def test_biased_model_is_corrected_and_corrections_are_recorded(robot, tmp_path):
    model = shutil.copytree(MODEL, tmp_path / "model")
    manifest = json.loads((model / "manifest.json").read_text())
    manifest["scales"]["actions"]["offset"][0] += 0.05
    (model / "manifest.json").write_text(json.dumps(manifest))
    runs = collect_corrections(model, 3, tmp_path / "episodes", SimConfig(camera_hz=20))
    corrected = [run for run in runs if run.duration_s and run.success]
    assert corrected
    for run, bag in zip(corrected, find_bags([tmp_path / "episodes"]), strict=True):
        (review,) = review_bag(robot, bag)
        assert review.episode.succeeded and not review.findings
        assert review.corrections_s == pytest.approx(run.duration_s, abs=0.1)
        assert review.duration_s > review.corrections_s + 0.15
