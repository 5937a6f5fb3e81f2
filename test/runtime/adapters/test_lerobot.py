"""The LeRobot adapter. Tests that load a checkpoint need CHRONOS_LEROBOT_PYTHON."""

import json
import os
import subprocess
import sys
import zlib

import numpy as np
import pytest

from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.data.convert.to_lerobot import convert_to_lerobot
from chronos_policy_ros.runtime.adapters.lerobot import LEROBOT_PYTHON_VARIABLE
from chronos_policy_ros.runtime.compatibility import find_input_errors
from chronos_policy_ros.runtime.factory import check_model, open_policy
from fixtures.policies import NAMES, POSE, get_error_message, make_request, write_policy_file
from fixtures.support import edit_robot_file, run_json_command

LEROBOT_PYTHON = os.environ.get(LEROBOT_PYTHON_VARIABLE)
SMALL_MODEL_SETTINGS = {
    "act": ["chunk_size=12", "n_action_steps=12", "dim_model=32", "dim_feedforward=32"],
    "diffusion": ["horizon=16", "n_action_steps=8", "down_dims=[16,32]", "num_inference_steps=4"],
}
# Follows LeRobot's evaluation loop: one observation and one action per step.
REFERENCE_SCRIPT = """
import sys, numpy as np, torch
from lerobot.configs.policies import PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from lerobot.policies.utils import prepare_observation_for_inference
directory, seed, case = sys.argv[1:]
config, inputs = PreTrainedConfig.from_pretrained(directory), dict(np.load(case))
policy = get_policy_class(config.type).from_pretrained(directory)
preprocess, postprocess = make_pre_post_processors(config, pretrained_path=directory)
def step(index):
    observation = {key: values[index] for key, values in inputs.items()}
    torch.manual_seed(int(seed))
    batch = preprocess(prepare_observation_for_inference(observation, torch.device("cpu")))
    return postprocess(policy.select_action(batch))[0].numpy()
if config.n_obs_steps == 2:
    step(0)
    policy._queues["action"].clear()
np.save(case + ".npy", [step(-1) for _ in range(config.n_action_steps)])
"""


@pytest.fixture(scope="module")
def dataset(demonstrations, tmp_path_factory):
    directory = tmp_path_factory.mktemp("lerobot") / "dataset"
    convert_to_lerobot(demonstrations / "episode_000000", directory, None, 20, "pick", shrink=True)
    return directory


@pytest.fixture
def checkpoint(dataset, tmp_path, monkeypatch):
    """The files that are read before loading, as LeRobot's trainer writes them."""
    monkeypatch.setenv(LEROBOT_PYTHON_VARIABLE, sys.executable)
    inputs = {
        "observation.state": {"type": "STATE", "shape": [8]},
        "observation.images.camera": {"type": "VISUAL", "shape": [3, 96, 96]},
    }
    outputs = {"action": {"type": "ACTION", "shape": [8]}}
    directory = tmp_path / "checkpoints/last/pretrained_model"
    directory.mkdir(parents=True)
    for name, content in {
        "config.json": {"type": "act", "input_features": inputs, "output_features": outputs},
        "train_config.json": {"dataset": {"repo_id": "me/cubes", "root": str(dataset)}},
        "policy_preprocessor.json": {"steps": [{"registry_name": "normalizer_processor"}]},
        "policy_postprocessor.json": {"steps": []},
        "model.safetensors": "",
    }.items():
        (directory / name).write_text(json.dumps(content))
    return directory


def test_converted_dataset_needs_no_policy_file(checkpoint, dataset, robot, tmp_path):
    check_model(tmp_path, robot)
    (checkpoint / "train_config.json").unlink()
    assert "copy that dataset's meta/chronos.yaml" in get_error_message(checkpoint, robot)
    (checkpoint / "chronos.yaml").write_text((dataset / "meta/chronos.yaml").read_text())
    check_model(checkpoint, robot)


def test_template_uses_column_names_of_training_dataset(checkpoint, robot, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path))
    (checkpoint / "train_config.json").write_text('{"dataset": {"repo_id": "me/cubes"}}')
    (tmp_path / "me/cubes/meta").mkdir(parents=True)
    action = {"shape": [2], "names": ["elbow.pos", "gripper.pos"]}
    info = {"fps": 25, "features": {"action": action}}
    (tmp_path / "me/cubes/meta/info.json").write_text(json.dumps(info))
    message = get_error_message(checkpoint, robot)
    assert "rate_hz: 25" in message
    assert "actions: [elbow, gripper]" in message


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"actions": ["y", "x", *NAMES[2:]]},
            "'y' is column 1, but the dataset's order is x, y",
        ),
        ({"inputs": {"observation.state": NAMES[:7]}}, "has 8 columns, not 7"),
        ({"cameras": {"top": "camera"}}, "requires 'observation.images.camera'"),
        ({"rate_hz": 30}, "dataset has 20 fps"),
        ({"python": "nowhere"}, "nowhere is not executable"),
    ],
)
def test_conflicting_policy_file_is_refused(checkpoint, robot, tmp_path, keys, message):
    assert message in get_error_message(write_policy_file(tmp_path, model=".", **keys), robot)


@pytest.mark.parametrize("change", [{"size": [128, 96]}, {"crop": None}])
def test_different_camera_size_or_crop_is_refused(checkpoint, tmp_path, change):
    changes = {f"streams.camera.{key}": value for key, value in change.items()}
    robot = load_robot(edit_robot_file(tmp_path / "robot.yaml", changes))
    assert "`size: [96, 96]` and `crop: [48, 48, 192, 192]`" in get_error_message(checkpoint, robot)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", None, "no model.safetensors"),
        ("policy_preprocessor.json", None, "before LeRobot 0.4"),
        ("policy_postprocessor.json", '{"steps": [{"class": "my.Step"}]}', "would run 'my.Step'"),
        ("config.json", '{"type": "act"', "not a valid LeRobot file"),
    ],
)
def test_damaged_or_unsafe_checkpoint_is_refused(checkpoint, robot, name, content, message):
    (checkpoint / name).unlink()
    if content:
        (checkpoint / name).write_text(content)
    assert message in get_error_message(checkpoint, robot)


def test_missing_lerobot_interpreter_is_refused(checkpoint, robot, monkeypatch):
    monkeypatch.delenv(LEROBOT_PYTHON_VARIABLE)
    monkeypatch.setenv("PATH", str(checkpoint))
    assert LEROBOT_PYTHON_VARIABLE in get_error_message(checkpoint, robot)


def train_checkpoint(policy_type, dataset, output_directory):
    if not LEROBOT_PYTHON:
        pytest.skip(f"{LEROBOT_PYTHON_VARIABLE} names no Python with LeRobot")
    settings = [
        f"type={policy_type}",
        "device=cpu",
        "push_to_hub=false",
        *SMALL_MODEL_SETTINGS[policy_type],
    ]
    argv = [f"--policy.{setting}" for setting in [*settings, "pretrained_backbone_weights=null"]]
    argv += ["--dataset.repo_id=me/cubes", f"--dataset.root={dataset}", "--steps=2"]
    argv += ["--batch_size=2", "--num_workers=0", f"--output_dir={output_directory}"]
    subprocess.run([LEROBOT_PYTHON, "-m", "lerobot.scripts.lerobot_train", *argv], check=True)


@pytest.mark.parametrize(("policy_type", "horizon"), [("act", 12), ("diffusion", 15)])
def test_actions_match_lerobot_reference(dataset, tmp_path, policy_type, horizon):
    train_checkpoint(policy_type, dataset, tmp_path / "run")
    # An untrained policy's first action may lie anywhere.
    limits = {"arms.arm.limits.distance_m": 2, "arms.arm.limits.distance_rad": 3}
    robot = load_robot(
        edit_robot_file(tmp_path / "robot.yaml", {**limits, "policy.server_timeout_s": 10})
    )
    policy = open_policy(tmp_path / "run", robot)
    request = make_request(policy, robot)
    actions = policy.predict(request)

    values = {name: window.values for name, window in request.windows.items()}
    state = np.hstack([values["pose"], values["gripper"]]).astype(np.float32)
    case = tmp_path / "case.npz"
    np.savez(case, **{"observation.state": state, "observation.images.camera": values["camera"]})
    directory, seed = tmp_path / "run/checkpoints/last/pretrained_model", zlib.crc32(request.noise)
    subprocess.run([LEROBOT_PYTHON, "-c", REFERENCE_SCRIPT, directory, str(seed), case], check=True)
    expected = np.load(f"{case}.npy")
    expected[:, 3:7] /= np.linalg.norm(expected[:, 3:7], axis=1, keepdims=True)
    assert len(actions) == horizon
    assert actions[: len(expected)] == pytest.approx(expected, abs=1e-5)

    out_of_range = {"camera": values["camera"][-1], "pose": POSE * 3, "gripper": np.array([0.05])}
    assert (
        "pose: number 1 is 0.900, but training saw"
        in find_input_errors(policy.spec, out_of_range, {})[0]
    )
    model = write_policy_file(tmp_path, model="run", units={"gripper": "mm", "x": {"scale": 0.001}})
    assert "in training, action column 'x' reaches" in get_error_message(model, robot, open_policy)
    model = write_policy_file(tmp_path, model="run", arguments={"steps": 1})
    assert "config.json has no key 'steps'" in get_error_message(model, robot, open_policy)


def test_bench_loop_measures_latency_of_both_stacks(dataset, tmp_path):
    train_checkpoint("act", dataset, tmp_path / "run")
    result = run_json_command("bench", "loop", "--model", tmp_path / "run", "--episodes", 1)
    for stack in ("chronos", "lerobot", "lerobot_waiting_for_frames"):
        assert result[stack]["chunks"] > 10
        assert 0 < result[stack]["p50_ms"] <= result[stack]["p99_ms"]
