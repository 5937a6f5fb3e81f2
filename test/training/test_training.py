import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.model.policy import PolicyNetwork
from chronos_policy_ros.model.torch_backend import load_policy
from chronos_policy_ros.runtime.backends.base import compute_max_error, compute_rms, run_case
from chronos_policy_ros.runtime.bundle.bundle import Bundle
from chronos_policy_ros.runtime.factory import load_backend
from chronos_policy_ros.training import train
from chronos_policy_ros.training.export.bundle_writer import export_bundle, export_stored_bundle
from chronos_policy_ros.training.export.quantization import quantize_graph, select_precisions
from fixtures.browser import load_page
from fixtures.cli import invoke, invoke_json
from fixtures.support import CHRONOS, CONVEYOR, MODEL, edit_robot_file, wait_until

ONE_THREAD = {"OMP_NUM_THREADS": "1"}
SHORT_RUN = ("steps=30", "precision=no")
SAVE_FIRST_STEP = """
from chronos_policy_ros.cli.main import main
from chronos_policy_ros.training import trainer
trainer._MIN_SAVE_INTERVAL_S = 0
main()
"""


def make_train_argv(config, bags, output_directory, *changes):
    small = ("batch=8", "layers=1", "dim=32", "heads=2", "warmup_steps=10", "learning_rate=0.01")
    changes = ("steps=300", *small, *changes)
    return [
        "train",
        "--config",
        config,
        bags,
        "--out",
        output_directory,
        *(argument for change in changes for argument in ("--set", change)),
    ]


def read_losses(directory):
    return np.array(
        [
            event.value
            for event in EventAccumulator(str(directory / "logs")).Reload().Scalars("loss")
        ]
    )


def get_error_message(*argv):
    with pytest.raises(ChronosError) as error:
        invoke(*argv)
    (line,) = str(error.value).splitlines()
    return line


@pytest.fixture(scope="module", autouse=True)
def use_one_thread():
    """Use the subprocesses' thread count, on which floating-point sums depend."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "robot.yaml"
    return edit_robot_file(path, {"streams.camera.size": [48, 48]})


@pytest.fixture(scope="module")
def trained(config, demonstrations, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("trained")
    return output_directory, invoke_json(*make_train_argv(config, demonstrations, output_directory))


def test_training_learns_and_reports_held_out_error(trained):
    output_directory, result = trained
    assert list(Bundle.open(output_directory).scenes) == ["camera"]
    assert read_losses(output_directory)[-20:].mean() < read_losses(output_directory)[:5].mean() / 3
    held_out = result["held_out"]
    assert held_out["unit"] == "mm" and held_out["error"] < held_out["still_error"]
    assert held_out["error"] == held_out["error_by_latency_ms"]["0"] != held_out["blind_error"]
    assert Bundle.open(output_directory).manifest.version == 3
    assert not Bundle.open(output_directory).manifest.failed_validation
    assert not (output_directory / "unfinished").exists()


def test_training_report_shows_the_loss_and_a_held_out_episode(trained):
    assert load_page(trained[0] / "training.html") == ([], 2)


@pytest.fixture(scope="module")
def short_run(config, demonstrations, tmp_path_factory):
    """The losses and the final weights of an uninterrupted run, which stops before its export."""
    directory = tmp_path_factory.mktemp("short_run")

    def stop_training(*arguments):
        raise ChronosError("The weights are final.")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(ChronosError, match="are final"):
        patch.setattr(train, "compute_validation_metrics", stop_training)
        invoke(*make_train_argv(config, demonstrations, directory, *SHORT_RUN))
    checkpoint = torch.load(directory / "unfinished/checkpoint.pt", weights_only=True)
    assert checkpoint["done"] == 30
    return read_losses(directory), checkpoint["weights"]


def test_a_killed_and_resumed_run_equals_an_uninterrupted_one(
    config, demonstrations, short_run, tmp_path
):
    argv = make_train_argv(config, demonstrations, tmp_path, *SHORT_RUN)
    command = [sys.executable, "-c", SAVE_FIRST_STEP, *map(str, argv)]
    with subprocess.Popen(command, env=os.environ | ONE_THREAD) as first:
        wait_until((tmp_path / "unfinished/checkpoint.pt").exists, 240)
        first.kill()
    assert 0 < torch.load(tmp_path / "unfinished/checkpoint.pt", weights_only=True)["done"] < 30
    assert "unfinished run with other settings" in get_error_message(*argv, "--set", "seed=1")
    changes = {"arms.arm.limits.speed_m_per_s": 0.25}
    slow_config = edit_robot_file(tmp_path / "robot.yaml", changes, config)
    invoke_json(*argv, "--config", slow_config, "--write")
    assert 0.4 < load_robot(slow_config).arms["arm"].limits.speed_m_per_s < 1.3
    resumed, (_, uninterrupted) = load_file(tmp_path / "weights.safetensors"), short_run
    assert all(torch.equal(resumed[name].float(), uninterrupted[name]) for name in uninterrupted)


def test_two_processes_match_the_loss_of_one(config, demonstrations, short_run, tmp_path):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    env = os.environ | ONE_THREAD | {"GLOO_SOCKET_IFNAME": "lo"}
    argv = make_train_argv(config, demonstrations, tmp_path, *SHORT_RUN)
    subprocess.run([*launch, *CHRONOS[1:], *map(str, argv)], env=env, check=True)
    single_losses, _ = short_run
    assert read_losses(tmp_path) == pytest.approx(single_losses, rel=0.005)
    assert Bundle.open(tmp_path).manifest.record["steps"] == 30


def test_a_finished_bundle_is_never_overwritten(config, demonstrations, trained):
    assert "is not empty" in get_error_message(*make_train_argv(config, demonstrations, trained[0]))


def test_both_back_ends_agree_at_another_step_count(tmp_path):
    bundle = export_stored_bundle(Bundle.open(MODEL), tmp_path, 5)
    assert bundle.scenes.keys() == Bundle.open(MODEL).scenes.keys()
    cases, backends = bundle.load_cases(), [load_backend(bundle, name) for name in ("cpu", "torch")]
    assert len({item.tobytes() for item in cases.inputs["camera"].times_s}) == len(cases.noise)
    for index, expected in enumerate(cases.expected):
        assert (
            max(compute_rms(run_case(backend, cases, index) - expected) for backend in backends)
            < 1e-4
        )
    assert list(bundle.manifest.record["error_percent_by_steps"]) == ["1", "2", "4"]


@pytest.fixture(scope="module")
def wide_bundle(tmp_path_factory):
    """An untrained bundle that is just wide enough to quantize, with only float32 graphs."""
    source = Bundle.open(MODEL)
    shape = source.manifest.network.model_copy(update={"dim": 256, "layers": 1})
    torch.manual_seed(0)
    policy = PolicyNetwork(shape, list(load_policy(source).encoders))
    manifest = source.manifest.model_copy(update={"network": shape})
    bundle = export_bundle(policy, manifest, source.load_cases(), tmp_path_factory.mktemp("wide"))
    for name, precision in bundle.manifest.reduced.items():
        bundle.get_graph_path(name, precision).unlink()
    return Bundle(bundle.path, bundle.manifest.model_copy(update={"reduced": {}}))


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_a_graph_in_lower_precision_is_close_but_not_exact(wide_bundle, tmp_path, precision):
    assert quantize_graph(
        onnx.load(wide_bundle.get_graph_path("policy")), precision, tmp_path / "policy.onnx"
    )
    # Older optimizers for the CPU fail on float16 graphs, which only run on a GPU.
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx", options)
    names, backend = [item.name for item in session.get_inputs()], load_backend(wide_bundle, "cpu")
    backend.graphs["policy"] = lambda *inputs: session.run(
        None, dict(zip(names, inputs, strict=True))
    )
    assert 1e-5 < compute_max_error(backend, wide_bundle.load_cases()) < 0.02
    assert not quantize_graph(onnx.load(MODEL / "policy.onnx"), precision, tmp_path / "small.onnx")


def test_lower_precision_that_misses_the_actions_is_not_kept(wide_bundle):
    cases = wide_bundle.load_cases()._replace(expected=wide_bundle.load_cases().expected + 0.03)
    assert select_precisions(wide_bundle, cases, cases).reduced == {}
    assert sorted(path.stem for path in wide_bundle.path.glob("*.onnx")) == sorted(
        wide_bundle.manifest.graphs
    )


def test_a_back_end_must_reproduce_the_reference_case(tmp_path):
    bundle = Bundle.open(shutil.copytree(MODEL, tmp_path / "model"))
    cases = bundle.load_cases()
    cases._replace(expected=cases.expected + 0.03).save(bundle.path / "reference.npz")
    with pytest.raises(ChronosError, match="misses the reference case"):
        load_backend(bundle)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_a_gpu_that_is_asked_for_and_not_used_is_an_error():
    with pytest.raises(ChronosError, match="cannot use it"):
        load_backend(Bundle.open(MODEL), "cuda")


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("preset", ["middle", "paper"])
def test_pretrained_presets_train_and_export(demonstrations, tmp_path, preset):
    changes = ["steps=2", "batch=1", "warmup_steps=0", "held_out=0", "history=latest"]
    command = ["train", "--config", CONVEYOR, demonstrations, "--out", tmp_path, "--preset", preset]
    subprocess.run(
        [
            *CHRONOS,
            *map(str, command),
            *(argument for change in changes for argument in ("--set", change)),
        ],
        check=True,
    )
    bundle = Bundle.open(tmp_path)
    assert np.isfinite(read_losses(tmp_path)).sum() == 2
    load_backend(bundle, "cpu")
    from chronos_policy_ros.model.vision.backbones import build_encoder

    stock = build_encoder(
        bundle.manifest.encoder.model_copy(update={"config": None}), (96, 96)
    ).state_dict()
    tuned = load_file(tmp_path / "weights.safetensors")
    assert (
        0
        < max((tuned[f"encoders.0.{name}"] - tensor).abs().max() for name, tensor in stock.items())
        < 1e-3
    )
