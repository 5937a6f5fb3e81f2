"""ONNX Runtime's IO binding, on the CPU device, and the choice of the `auto` back end."""

from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.runtime.backends import selection
from chronos_policy_ros.runtime.backends.base import run_case
from chronos_policy_ros.runtime.backends.io_binding import BoundSession
from chronos_policy_ros.runtime.backends.onnx_runtime import OnnxBackend
from chronos_policy_ros.runtime.bundle.bundle import Bundle, ReferenceCases
from chronos_policy_ros.runtime.factory import load_backend
from fixtures.support import MODEL

CASES = ReferenceCases({}, np.zeros((2, 1)), np.arange(2.0)[:, None], np.zeros((2, 1)))


def test_bound_sessions_keep_encoded_frames_as_device_values_and_give_the_same_chunks():
    bundle = Bundle.open(MODEL)
    cases, backend = bundle.load_cases(), OnnxBackend(bundle, "cpu", 1)
    expected = [run_case(backend, cases, index) for index in range(3)]
    for graph in backend.graphs.values():
        graph._bound = BoundSession(graph._session, "cpu")
    # Each case encodes three frames into the same buffers before it uses them.
    np.testing.assert_array_equal([run_case(backend, cases, index) for index in range(3)], expected)
    frame = cases.inputs["camera"].values[0, 0]
    parts = backend.encode("camera", frame)
    assert all(isinstance(part, onnxruntime.OrtValue) for part in parts)
    strided_parts = backend.encode("camera", frame[::-1].copy()[::-1])
    np.testing.assert_array_equal(strided_parts[0].numpy(), parts[0].numpy())


def select_among(monkeypatch, **outcomes):
    """Select among back ends, each given as its duration in seconds, an error or a back end."""

    def load(name):
        if isinstance(outcomes[name], Exception):
            raise outcomes[name]
        return make_backend(name, outcomes[name]) if np.isscalar(outcomes[name]) else outcomes[name]

    monkeypatch.setattr(selection, "has_cuda_device", lambda: True)
    monkeypatch.setattr(selection, "_time_request", lambda backend, _: backend.duration_s)
    return selection.select_backend(load, CASES).name


def make_backend(name, duration_s, last_case_error=0.0):
    def predict(inputs, action_times_s, noise):
        return noise * last_case_error

    return SimpleNamespace(name=name, duration_s=duration_s, tolerance=0.02, predict=predict)


@pytest.mark.parametrize(
    ("outcomes", "expected"),
    [
        ({"cuda": 2, "torch": 1, "cpu": 3}, "torch"),
        ({"cuda": 1, "torch": 2, "cpu": 3}, "cuda"),
        ({"cuda": make_backend("cuda", 1, 0.03), "torch": 2, "cpu": 3}, "torch"),
        ({"cuda": make_backend("cuda", 1, np.nan), "torch": 2, "cpu": 3}, "torch"),
        ({"cuda": 2, "torch": RuntimeError("out of memory"), "cpu": 3}, "cuda"),
        ({"cuda": ModuleNotFoundError(), "torch": 1, "cpu": ModuleNotFoundError()}, "torch"),
    ],
)
def test_auto_selects_the_fastest_backend_that_passes(monkeypatch, capsys, outcomes, expected):
    assert select_among(monkeypatch, **outcomes) == expected
    assert not capsys.readouterr().err


def test_auto_prints_why_it_falls_back_to_the_cpu(monkeypatch, capsys):
    assert (
        select_among(monkeypatch, cuda=ChronosError("No cuDNN."), torch=0.004, cpu=0.003) == "cpu"
    )
    assert capsys.readouterr().err.splitlines() == [
        "The model runs on the CPU, not the GPU.",
        "  cuda: No cuDNN.",
        "  torch: 4.0 ms a request, which is slower.",
    ]
    torch_backend = make_backend("torch-cpu", 1)
    assert select_among(monkeypatch, cuda=OSError(), torch=torch_backend, cpu=2) == "cpu"
    assert "torch cannot use this GPU" in capsys.readouterr().err


@pytest.mark.parametrize("has_gpu_extra", [False, True])
def test_auto_without_a_gpu_warns_only_with_the_gpu_extra(monkeypatch, capsys, has_gpu_extra):
    monkeypatch.setattr(selection, "has_cuda_device", lambda: False)
    monkeypatch.setattr(selection, "distributions", lambda name: [name] * has_gpu_extra)
    assert load_backend(Bundle.open(MODEL), threads=1).name == "cpu"
    assert ("CUDA sees no GPU" in capsys.readouterr().err) == has_gpu_extra
