"""`train`, `export` and `import` lose no data, and produce no bundle from damaged files."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.filesystem import lock_output_directory
from chronos_policy_ros.runtime.bundle.bundle import Bundle
from chronos_policy_ros.training.config import make_training_config
from chronos_policy_ros.training.export.bundle_writer import export_stored_bundle
from chronos_policy_ros.training.parent_bundle import make_finetuning_config
from chronos_policy_ros.training.run_directory import prepare_run_directory, remove_run_directory
from chronos_policy_ros.training.train import train_policy
from chronos_policy_ros.training.trainer import Trainer
from chronos_policy_ros.training.upstream.checkpoint_reader import read_checkpoint
from chronos_policy_ros.training.upstream.converter import import_checkpoint
from fixtures.releases import flip_middle_bit
from fixtures.support import ROOT, edit_robot_file

RELEASE = ROOT / "test/release/0.1.0"


def run_training(output_directory, bundle=RELEASE / "bundle"):
    parent, robot = Bundle.open(bundle), load_robot(RELEASE / "robot.yaml")
    settings = make_finetuning_config(parent, ["steps=1", "batch=2"])
    return train_policy(robot, [RELEASE / "take"], output_directory, settings, parent)


def run_export(output_directory, bundle=RELEASE / "bundle"):
    return export_stored_bundle(Bundle.open(bundle), output_directory)


def run_import(output_directory):
    return import_checkpoint(output_directory / "best.pt", output_directory, None)


@pytest.mark.parametrize("command", [run_training, run_export, run_import])
def test_a_locked_output_directory_is_refused(tmp_path, command):
    with lock_output_directory(tmp_path), pytest.raises(ChronosError, match="Another command"):
        command(tmp_path)


@pytest.mark.parametrize("command", [run_training, run_export, run_import])
@pytest.mark.parametrize("name", ["notes.txt", "run.json", "checkpoint.pt"])
def test_a_users_directory_named_unfinished_is_left_alone(tmp_path, command, name):
    path = tmp_path / "unfinished" / name
    path.parent.mkdir()
    path.write_text("{}")
    with pytest.raises(ChronosError, match="is not empty"):
        command(tmp_path)
    assert sorted(tmp_path.rglob("*")) == [path.parent, path] and path.read_text() == "{}"


def test_cleanup_keeps_files_that_training_did_not_write(robot, tmp_path):
    directory = tmp_path / "unfinished"
    prepare_run_directory(directory, robot, [], make_training_config("small"), None)
    (directory / "tables_0").mkdir()
    for name in ("checkpoint.pt", "notes.txt"):
        (directory / name).touch()
    remove_run_directory(directory)
    assert [path.name for path in directory.iterdir()] == ["notes.txt"]


def test_a_run_resumes_after_an_upgrade_and_with_raised_limits(robot, tmp_path):
    directory, settings = tmp_path / "unfinished", make_training_config("small")
    directory.mkdir()
    (directory / "checkpoint.pt").touch()
    stored_settings = settings.model_dump(mode="json")
    stored_settings["train_steps"] = stored_settings.pop("num_train_timesteps")
    stored_robot = robot.model_dump(mode="json", include={"streams", "arms"})
    stored = {"settings": stored_settings, "robot file": stored_robot, "bags": [], "--from": None}
    (directory / "run.json").write_text(json.dumps(stored))
    faster = load_robot(
        edit_robot_file(tmp_path / "robot.yaml", {"arms.arm.limits.speed_m_per_s": 2})
    )
    prepare_run_directory(directory, faster, [], settings, None)
    changed = make_training_config("small", ["num_train_timesteps=50"])
    with pytest.raises(ChronosError, match="with other settings"):
        prepare_run_directory(directory, robot, [], changed, None)


def test_a_damaged_checkpoint_is_neither_resumed_nor_imported(tmp_path, monkeypatch):
    def interrupt(trainer):
        trainer._save_checkpoint()
        raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "run_steps", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_training(tmp_path)
    path = tmp_path / "unfinished/checkpoint.pt"
    torch.save(torch.load(path, weights_only=True) | {"padding": torch.zeros(2**18)}, path)
    flip_middle_bit(path)
    with pytest.raises(ChronosError, match="damaged, so training cannot resume"):
        run_training(tmp_path)
    with pytest.raises(ChronosError, match="or is damaged"):
        read_checkpoint(path)


@pytest.mark.parametrize("command", [run_training, run_export])
def test_damaged_weights_without_a_checksum_are_refused(tmp_path, command):
    bundle = shutil.copytree(RELEASE / "bundle", tmp_path / "bundle")
    weights = load_file(bundle / "weights.safetensors")
    weights[min(name for name in weights if name.startswith("network.final"))][0] += 0.1
    save_file(weights, bundle / "weights.safetensors")
    with pytest.raises(ChronosError, match=r"weights\.safetensors is missing or damaged"):
        command(tmp_path / "out", bundle)
    assert not (tmp_path / "out/manifest.json").exists()
