"""The paper's methods and protocol, and the tables made from them."""

import json
import shutil
from itertools import accumulate

import pytest

from chronos_policy_ros.evaluation.paper import reproduce as reproducing
from chronos_policy_ros.evaluation.paper.experiments import (
    DEMONSTRATIONS,
    MODELS,
    TABLES,
    DatasetSpec,
    ExperimentRow,
)
from chronos_policy_ros.evaluation.paper.reproduce import evaluate_tables, get_cell_path
from chronos_policy_ros.evaluation.paper.tables import write_results
from chronos_policy_ros.evaluation.rollout import Rollout
from chronos_policy_ros.evaluation.simulated_stack import RolloutConfig
from chronos_policy_ros.training.config import make_training_config
from fixtures.support import MODEL, ROOT

INDEX = ROOT / "models/conveyor-index"


def test_every_cell_has_a_unique_file_and_a_trainable_model(tmp_path):
    rows = [row for rows in TABLES.values() for row in rows]
    files = [get_cell_path(tmp_path, row, timing) for row in rows for timing in row.episodes]
    assert len(set(files)) == len(files)
    assert {row.model for row in rows} == set(MODELS) - {"conveyor-encoder"}
    distinct = {
        model._replace(settings=make_training_config("small", model.settings.split()))
        for model in MODELS.values()
    }
    assert {name for model in MODELS.values() for name in (model.encoder, model.parent)} <= {
        "",
        *MODELS,
    }
    assert len(distinct) == len(MODELS)


def test_rerun_evaluates_only_missing_cells(tmp_path, monkeypatch):
    row = ExperimentRow("Index", "conveyor-index", {"nominal": 2, "wide": 2})
    monkeypatch.setitem(TABLES, next(iter(TABLES)), [row])
    monkeypatch.setattr(reproducing, "TABLES", {"": [row]})
    shutil.copytree(INDEX, tmp_path / "models/conveyor-index")
    existing = get_cell_path(tmp_path, row, "wide")
    existing.parent.mkdir()
    existing.write_text(json.dumps({"episodes": 20, "successes": 0}))
    evaluate_tables(tmp_path)
    results = write_results(tmp_path)
    assert "| Index | 2 | 100 (34-100) | 0 (0-16) |" in results
    (time_entry,) = map(
        json.loads, (tmp_path / reproducing.CPU_TIMES_FILE).read_text().splitlines()
    )
    assert time_entry["name"] == "conveyor-index.2.nominal"
    assert "evaluating." in results


@pytest.mark.slow
def test_model_is_finetuned_on_corrections_of_its_parent(tmp_path, monkeypatch):
    monkeypatch.setitem(DEMONSTRATIONS, "conveyor", DatasetSpec(2, camera_hz=20))
    monkeypatch.setitem(MODELS, "conveyor", MODELS["conveyor"]._replace(settings="steps=1"))
    monkeypatch.setattr(reproducing, "CORRECTED_S", 1)
    monkeypatch.setattr(
        reproducing, "TABLES", {"": [ExperimentRow("Chronos", "conveyor", {"nominal": 1})]}
    )
    parent = shutil.copytree(MODEL, tmp_path / "models" / MODELS["conveyor"].parent)
    evaluate_tables(tmp_path)
    model = tmp_path / "models/conveyor"
    assert json.loads((model / "manifest.json").read_text())["record"]["from"] == str(parent)
    episodes = json.loads((model / "takes.json").read_text())
    assert any(episode["corrections_s"] for episode in episodes)


@pytest.mark.parametrize("schedule", ["request", "arrival", "rtc"])
def test_index_model_succeeds_under_paper_protocol(robot, schedule):
    trial = RolloutConfig("conveyor", robot.with_schedule(schedule), INDEX, "delay100", paper=True)
    successes = (Rollout.run_episode(trial, seed).success for seed in range(7000, 7008))
    assert any(success_count >= 4 for success_count in accumulate(successes))
