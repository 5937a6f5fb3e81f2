"""The torch back end on the default device, and its GPU-only paths."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from chronos_policy_ros.model.cuda_graphs import GraphedFunction
from chronos_policy_ros.model.policy import PolicyNetwork, build_encoders
from chronos_policy_ros.model.torch_backend import TorchBackend
from chronos_policy_ros.model.transformer import Observation
from chronos_policy_ros.runtime.backends.base import (
    FULL_PRECISION_TOLERANCE,
    REDUCED_PRECISION_TOLERANCE,
    compute_max_error,
    compute_rms,
)
from chronos_policy_ros.runtime.bundle.bundle import REFERENCE, WEIGHTS, Bundle
from chronos_policy_ros.runtime.bundle.processing import NetworkInput
from chronos_policy_ros.runtime.factory import load_backend
from chronos_policy_ros.runtime.serving.rtc import compute_rtc_prefix
from fixtures.support import MODEL, ROOT

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(autouse=True)
def restore_thread_count():
    """Restore the thread count, which the back end sets for the whole process."""
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def run_perturbed_case(backend, cases, seed):
    """Run a reference case with random times, masks and noise. Odd seeds add an RTC prefix."""
    rng = np.random.default_rng(seed)
    index = seed % len(cases.noise)
    inputs = {}
    for name, item in cases.inputs.items():
        values = item.values[index]
        if values.ndim > 2:
            values = [backend.encode(name, frame) for frame in values]
        times_s = item.times_s[index] - np.float32(rng.uniform(0, 0.2))
        inputs[name] = NetworkInput(values, times_s, rng.random(len(times_s)) < 0.8)
    noise = rng.standard_normal(cases.noise[0].shape, np.float32)
    prefix = None
    if seed % 2:
        prefix = compute_rtc_prefix(cases.expected[index - 1], executed_steps=4, delay_steps=2)
    return backend.predict(inputs, cases.action_times_s[index], noise, prefix)


@pytest.mark.parametrize("name", ["conveyor", "conveyor-index", "pivoting"])
def test_torch_matches_onnx_on_perturbed_requests(name):
    bundle = Bundle.open(ROOT / "models" / name)
    cases = bundle.load_cases()
    backend = load_backend(bundle, "torch", threads=1)
    onnx_backend = load_backend(bundle, "cpu", threads=1)
    assert compute_max_error(backend, cases) <= FULL_PRECISION_TOLERANCE
    for seed in range(8):
        difference = run_perturbed_case(backend, cases, seed) - run_perturbed_case(
            onnx_backend, cases, seed
        )
        assert compute_rms(difference) <= FULL_PRECISION_TOLERANCE


@needs_gpu
def test_graphed_results_stay_valid_across_threads_and_shapes():
    double = GraphedFunction(lambda tensors: 2 * tensors[0])
    inputs = [torch.full((1 + number % 2,), float(number)) for number in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda tensor: double([tensor]), inputs))
    for tensor, result in zip(inputs, results, strict=True):
        assert torch.equal(result.cpu(), 2 * tensor)


def write_wide_bundle(directory, *, record=None, overflowing=False):
    """Write an untrained Conveyor model that is wide enough to be compiled, with CPU outputs."""
    torch.manual_seed(0)
    shipped = Bundle.open(MODEL)
    shape = shipped.manifest.network.model_copy(update={"dim": 256})
    manifest = shipped.manifest.model_copy(update={"network": shape, "record": record or {}})
    policy = PolicyNetwork(shape, build_encoders(manifest.encoder, manifest.image_sizes)).eval()
    policy.requires_grad_(False)
    if overflowing:
        policy.network.blocks[0].ff.fc1.weight *= 1e6
        policy.network.blocks[0].ff.fc2.weight /= 1e6
    cases = shipped.load_cases()
    observed = {name: Observation(*map(torch.tensor, item)) for name, item in cases.inputs.items()}
    expected = policy.predict(
        observed, torch.tensor(cases.action_times_s), torch.tensor(cases.noise)
    )
    directory.mkdir()
    save_file(policy.state_dict(), directory / WEIGHTS)
    cases._replace(expected=expected.numpy()).save(directory / REFERENCE)
    return Bundle(directory, manifest)


@needs_gpu
def test_wide_model_is_compiled_in_float16_and_matches_the_cpu(tmp_path, monkeypatch):
    bundle = write_wide_bundle(tmp_path / "model")
    cases = bundle.load_cases()
    backend = TorchBackend(bundle, 1)
    assert backend.half and backend.compiled
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    cpu_backend = TorchBackend(bundle, 1)
    for seed in range(8):
        difference = run_perturbed_case(backend, cases, seed) - run_perturbed_case(
            cpu_backend, cases, seed
        )
        assert compute_rms(difference) <= REDUCED_PRECISION_TOLERANCE / 10


@needs_gpu
@pytest.mark.parametrize("options", [{"overflowing": True}, {"record": {"imported": "best.pt"}}])
def test_float32_is_kept_if_the_cases_do_not_validate_float16(tmp_path, options):
    bundle = write_wide_bundle(tmp_path / "model", **options)
    cases = bundle.load_cases()
    backend = TorchBackend(bundle, 1)
    assert not backend.half
    assert backend.tolerance == FULL_PRECISION_TOLERANCE
    assert compute_max_error(backend, cases) <= FULL_PRECISION_TOLERANCE
