"""Benchmark of a bundle's back end against the same weights in eager torch."""

import os
import shutil
from pathlib import Path
from typing import Any

import torch

from chronos_policy_ros.benchmarks.eager_baseline import make_eager_baseline
from chronos_policy_ros.benchmarks.paper_model import (
    IMAGE_SIDE_PX,
    INFERENCE_STEPS,
    build_paper_model,
)
from chronos_policy_ros.benchmarks.result import BenchmarkResult, measure_alternately
from chronos_policy_ros.config.model import EncoderShape
from chronos_policy_ros.console import stderr_console
from chronos_policy_ros.paths import get_cache_directory
from chronos_policy_ros.runtime.bundle.bundle import MANIFEST, Bundle
from chronos_policy_ros.runtime.factory import load_backend
from chronos_policy_ros.sim.config import SimConfig
from chronos_policy_ros.sim.tasks.registry import get_simulator
from chronos_policy_ros.training.config import PRESETS
from chronos_policy_ros.training.export.bundle_writer import export_bundle


def make_paper_bundle(cameras: int, forces: int) -> Bundle:
    """Return a paper-size bundle: SigLIP2 weights, an untrained transformer, rendered images."""
    directory = get_cache_directory("bench", f"paper_{cameras}_{forces}_{INFERENCE_STEPS}")
    if (directory / MANIFEST).exists():
        return Bundle.open(directory)
    stderr_console.print(f"Exporting the paper-size model into {directory}. This happens once.")
    shutil.rmtree(directory, ignore_errors=True)
    encoder_shape = EncoderShape(kind="siglip2", pretrained=PRESETS["paper"]["pretrained"])
    policy, manifest, cases = build_paper_model(encoder_shape, cameras, forces)
    world, drivers = get_simulator("conveyor", SimConfig(image_side=IMAGE_SIDE_PX))
    for name in manifest.network.cameras:
        frames = cases.inputs[name].values.reshape(-1, IMAGE_SIDE_PX, IMAGE_SIDE_PX, 3)
        for seed, frame in enumerate(frames):
            world.reset(seed)
            frame[:] = drivers.camera.render(world.data)
    return export_bundle(policy, manifest, cases, directory)


def benchmark_inference(
    model: Path | None, cameras: int, forces: int, *, steady: bool
) -> BenchmarkResult:
    """Time one request, with the same number of denoising steps for ours and the baseline.

    With `steady`, all but each camera's newest image are already encoded, as during a run.
    """
    bundle = Bundle.open(model) if model else make_paper_bundle(cameras, forces)
    shape = bundle.manifest.network
    threads = len(os.sched_getaffinity(0))
    backend = load_backend(bundle, "auto", threads)
    cases = bundle.load_cases()
    torch.set_num_threads(threads)
    baseline = make_eager_baseline(bundle, cases, "cpu" if backend.name == "cpu" else "cuda")
    case_inputs = cases.get_inputs(0)
    features: dict[str, list[Any]] = {name: [] for name in shape.cameras}
    if steady:
        for name in shape.cameras:
            features[name] = [
                backend.encode(name, frame) for frame in case_inputs[name].values[:-1]
            ]

    def run_request() -> object:
        inputs = dict(case_inputs)
        for name, encoded in features.items():
            new_frames = case_inputs[name].values[len(encoded) :]
            frames = encoded + [backend.encode(name, frame) for frame in new_frames]
            inputs[name] = case_inputs[name]._replace(values=frames)  # type: ignore[arg-type]
        return backend.predict(inputs, cases.action_times_s[0], cases.noise[0])

    details = {
        "backend": backend.name,
        "steps": shape.inference_steps,
        "reduced": bundle.manifest.reduced,
        "precision_error_percent": bundle.manifest.record.get("precision_error_percent"),
    }
    ours_ms, baseline_ms = measure_alternately(run_request, baseline, 50 if model else 5)
    return BenchmarkResult(ours_ms, baseline_ms, "ms", details)
