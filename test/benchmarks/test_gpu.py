"""`chronos bench gpu`. Its checks and its choice of the fastest back end need no GPU."""

import numpy as np
import pytest
import torch

from chronos_policy_ros.benchmarks import gpu
from chronos_policy_ros.benchmarks.eager_baseline import make_eager_baseline
from chronos_policy_ros.cli.benchmark import bench
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.paths import get_cache_directory
from chronos_policy_ros.runtime.backends.base import FULL_PRECISION_TOLERANCE, compute_rms
from chronos_policy_ros.runtime.bundle.bundle import Bundle
from chronos_policy_ros.runtime.factory import load_backend
from fixtures.support import MODEL


@pytest.fixture(scope="module")
def bundle():
    return Bundle.open(MODEL)


def test_missing_gpu_raises_before_a_model_is_exported(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(ChronosError, match=r"sees no CUDA GPU.*bench inference"):
        bench("gpu", as_json=True)
    assert capsys.readouterr() == ("", "")
    assert not get_cache_directory().exists()


def test_baseline_reproduces_the_first_reference_case(bundle):
    cases = bundle.load_cases()
    chunks = make_eager_baseline(bundle, cases, "cpu")()
    assert compute_rms(chunks[0].numpy() - cases.expected[0]) <= FULL_PRECISION_TOLERANCE


@pytest.fixture(scope="module")
def backend(bundle):
    return load_backend(bundle, "cpu", threads=1)


@pytest.mark.parametrize("offset", [0.01, np.nan])
def test_backend_that_fails_a_case_is_reported_and_not_timed(bundle, backend, offset):
    cases = bundle.load_cases()
    passed = gpu.evaluate_backend(backend, cases, lambda: None, rounds=1)
    cases.expected[-1] += offset
    failed = gpu.evaluate_backend(backend, cases, lambda: None, rounds=1)
    assert (passed.state, failed.state, failed.ms) == ("passed", "wrong", None)
    gpu.raise_if_incorrect({"torch": passed})
    with pytest.raises(ChronosError, match="Do not use the cuda back end"):
        gpu.raise_if_incorrect({"torch": passed, "cuda": failed})
    with pytest.raises(ChronosError, match=r"No GPU back end passed\. cuda: It misses"):
        gpu.summarize_reports(bundle, {"cuda": failed})


def test_summary_uses_the_fastest_backend_and_its_baseline(bundle, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a GPU")
    reports = {
        "torch": gpu.BackendReport("passed", ms=3, baseline_ms=30),
        "cuda": gpu.BackendReport("passed", ms=2, baseline_ms=28),
        "tensorrt": gpu.BackendReport("not installed"),
    }
    result = gpu.summarize_reports(bundle, reports)
    assert (result.ours, result.baseline, result.details["backend"]) == (2, 28, "cuda")
    assert result.details["tensorrt"]["state"] == "not installed"
