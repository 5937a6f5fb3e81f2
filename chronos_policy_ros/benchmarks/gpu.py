"""Times each GPU back end against eager float32 torch on the same GPU, and each preset's training.

Both sides do the same work: from the same pixels and states in host memory, they encode every frame
of the request, take the same denoising steps, and copy the chunk back to the host.
"""

import gc
import os
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import onnxruntime
import torch

from chronos_policy_ros.benchmarks.eager_baseline import make_eager_baseline
from chronos_policy_ros.benchmarks.paper_model import (
    RANDOM_ENCODERS,
    build_paper_model,
    write_torch_bundle,
)
from chronos_policy_ros.benchmarks.result import BenchmarkResult, measure_alternately
from chronos_policy_ros.benchmarks.training import create_trainer, measure_steps
from chronos_policy_ros.console import stderr_console
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.model.torch_backend import TorchBackend
from chronos_policy_ros.runtime.backends.base import Backend, compute_max_error, run_case
from chronos_policy_ros.runtime.backends.onnx_runtime import OnnxBackend
from chronos_policy_ros.runtime.bundle.bundle import Bundle, ReferenceCases
from chronos_policy_ros.training.config import PRESETS, make_training_config
from chronos_policy_ros.training.export.bundle_writer import export_bundle

_PROVIDERS = {"cuda": "CUDAExecutionProvider", "tensorrt": "TensorrtExecutionProvider"}
_ROUNDS = 50
_TIMED_STEPS = range(20, 320)


class BackendReport(NamedTuple):
    """The result for one back end. It is timed only if it passes the reference cases."""

    state: Literal["passed", "wrong", "cannot start", "not installed"]
    detail: str = ""
    error: float | None = None
    """The largest RMS error over the reference cases, in normalized units."""
    ms: float | None = None
    baseline_ms: float | None = None
    loading_s: float | None = None


def benchmark_gpu(
    model: Path | None, cameras: int, forces: int
) -> tuple[BenchmarkResult, dict[str, BackendReport]]:
    """Time inference with `model`, or with a paper-size model and then the presets' training."""
    if not torch.cuda.is_available():
        raise ChronosError(
            f"torch {torch.__version__} sees no CUDA GPU. Check `nvidia-smi` and install a CUDA "
            "build of torch, or time the CPU with `chronos bench inference`."
        )
    with tempfile.TemporaryDirectory() as directory:
        bundle = (
            Bundle.open(model)
            if model
            else _write_paper_bundle(cameras, forces, Path(directory, "model"))
        )
        reports = measure_backends(bundle)
    result = summarize_reports(bundle, reports)
    if not model:
        result.details["training"] = {preset: measure_training(preset) for preset in PRESETS}
    return result, reports


def _write_paper_bundle(cameras: int, forces: int, directory: Path) -> Bundle:
    """Write a bundle with random weights. Its graphs take minutes, so only if they can be run."""
    stderr_console.print("Building a paper-size model with random weights.")
    policy, manifest, cases = build_paper_model(RANDOM_ENCODERS["siglip2"], cameras, forces)
    write_bundle = export_bundle if any(map(_is_installed, _PROVIDERS)) else write_torch_bundle
    directory.mkdir()
    return write_bundle(policy, manifest, cases, directory)


def _is_installed(backend: str) -> bool:
    return backend == "torch" or _PROVIDERS[backend] in onnxruntime.get_available_providers()


def measure_training(preset: str, assignments: Sequence[str] = ()) -> dict[str, object]:
    """Train `preset` with the `key=value` `assignments`, and return a TrainingReport's fields."""
    stderr_console.print(f"Training the {preset} preset.")
    # The previous model's memory is still held by reference cycles and compiled graphs.
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    # The run is left before its end, whose checkpoint is not part of a step.
    settings = make_training_config(preset, [f"steps={2 * _TIMED_STEPS.stop}", *assignments])
    with tempfile.TemporaryDirectory() as directory:
        try:
            steps = create_trainer(settings, Path(directory)).run_steps()
            report = measure_steps(steps, settings.batch, _TIMED_STEPS, torch.cuda.utilization)
        except torch.OutOfMemoryError:
            return {"error": f"batch={settings.batch} does not fit in this GPU's memory."}
    return report._asdict()


def measure_backends(bundle: Bundle) -> dict[str, BackendReport]:
    """Check and time each GPU back end. The keys are their names in `policy.backend`."""
    threads = len(os.sched_getaffinity(0))
    cases = bundle.load_cases()
    baseline = make_eager_baseline(bundle, cases, "cuda")
    reports = {}
    for name in ("torch", *_PROVIDERS):
        if not _is_installed(name):
            reports[name] = BackendReport("not installed", "Install the `gpu` extra, not `cpu`.")
            continue
        stderr_console.print(f"Checking and timing the {name} back end.")
        start_s = time.monotonic()
        try:
            backend: Backend
            if name == "torch":
                backend = TorchBackend(bundle, threads)
            else:
                backend = OnnxBackend(bundle, name, threads)
            run_case(backend, cases, 0)
        except ChronosError as error:
            reports[name] = BackendReport("cannot start", str(error))
            continue
        loading_s = round(time.monotonic() - start_s, 1)
        reports[name] = evaluate_backend(backend, cases, baseline)._replace(loading_s=loading_s)
    return reports


def evaluate_backend(
    backend: Backend, cases: ReferenceCases, baseline: Callable[[], object], rounds: int = _ROUNDS
) -> BackendReport:
    """Check `backend` on every reference case, then time it alternately with `baseline`."""
    error = compute_max_error(backend, cases)
    if not error <= backend.tolerance:
        detail = f"It misses a reference case by {error:.2g} RMS (tolerance {backend.tolerance:g})."
        return BackendReport("wrong", detail)
    ms, baseline_ms = measure_alternately(lambda: run_case(backend, cases, 0), baseline, rounds)
    return BackendReport("passed", _describe_arithmetic(backend), error, ms, baseline_ms)


def summarize_reports(bundle: Bundle, reports: Mapping[str, BackendReport]) -> BenchmarkResult:
    """Return the result of the fastest back end that passed, with all reports as its details."""
    timed = [
        (report.ms, report.baseline_ms, name)
        for name, report in reports.items()
        if report.ms and report.baseline_ms
    ]
    if not timed:
        reasons = " ".join(f"{name}: {report.detail}" for name, report in reports.items())
        raise ChronosError(f"No GPU back end passed. {reasons}")
    ms, baseline_ms, fastest = min(timed)
    details: dict[str, object] = {
        "gpu": torch.cuda.get_device_name(),
        "backend": fastest,
        "steps": bundle.manifest.network.inference_steps,
    }
    for name, report in reports.items():
        details[name] = {key: value for key, value in report._asdict().items() if value is not None}
    return BenchmarkResult(ms, baseline_ms, "ms", details)


def raise_if_incorrect(reports: Mapping[str, BackendReport]) -> None:
    for name, report in reports.items():
        if report.state == "wrong":
            raise ChronosError(
                f"Do not use the {name} back end on this machine. {report.detail} "
                "Run `chronos export` here, or choose another `policy.backend`."
            )


def _describe_arithmetic(backend: Backend) -> str:
    """Describe how the back end's arithmetic differs from the baseline's."""
    if not isinstance(backend, TorchBackend):
        return "ONNX Runtime"
    precision = "float16" if backend.half else "float32"
    return f"{precision}, compiled" if backend.compiled else precision
