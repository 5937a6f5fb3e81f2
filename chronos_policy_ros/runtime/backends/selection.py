"""The `auto` back end: the fastest one that passes a bundle's reference cases."""

import ctypes
import timeit
from collections.abc import Callable
from functools import partial
from importlib.metadata import distributions

from chronos_policy_ros.console import stderr_console
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.runtime.backends.base import Backend, compute_max_error, run_case
from chronos_policy_ros.runtime.bundle.bundle import ReferenceCases

# TensorRT takes minutes to build its engines, so it runs only by name.
_GPU_BACKENDS = ("cuda", "torch")
_TIMING_ROUNDS = 3


def has_cuda_device() -> bool:
    """Return whether the CUDA driver sees a GPU. Importing torch to ask would take seconds."""
    try:
        return bool(ctypes.CDLL("libcuda.so.1").cuInit(0) == 0)
    except OSError:
        return False


def select_backend(load: Callable[[str], Backend], cases: ReferenceCases) -> Backend:
    """Return the fastest back end that passes `cases`. `load` loads a back end by its name.

    If that is the CPU on a machine that is set up for a GPU, print the reasons.
    """
    if not has_cuda_device():
        if any(distributions(name="onnxruntime-gpu")):
            stderr_console.print("The model runs on the CPU: CUDA sees no GPU. Check `nvidia-smi`.")
        return load("cpu")
    timed: list[tuple[float, Backend]] = []
    reasons = []
    for name in _GPU_BACKENDS:
        try:
            backend = load(name)
            _validate_gpu_backend(backend, cases)
        except Exception as error:  # ONNX Runtime's and CUDA's errors share no base class.
            reasons.append(f"{name}: {' '.join(str(error).split()):.500}")
            continue
        duration_s = _time_request(backend, cases)
        timed.append((duration_s, backend))
        reasons.append(f"{name}: {1000 * duration_s:.1f} ms a request, which is slower.")
    try:
        cpu_backend = load("cpu")
    except ModuleNotFoundError:
        if not timed:
            raise
    else:
        if not timed or _time_request(cpu_backend, cases) < min(seconds for seconds, _ in timed):
            stderr_console.print("\n  ".join(["The model runs on the CPU, not the GPU.", *reasons]))
            return cpu_backend
    return min(timed, key=lambda item: item[0])[1]


def _validate_gpu_backend(backend: Backend, cases: ReferenceCases) -> None:
    if backend.name == "torch-cpu":
        raise ChronosError("torch cannot use this GPU. Install a build for its CUDA driver.")
    error = compute_max_error(backend, cases)
    if not error <= backend.tolerance:
        raise ChronosError(
            f"It misses a reference case by {error:.2g} RMS (tolerance {backend.tolerance:g})."
        )


def _time_request(backend: Backend, cases: ReferenceCases) -> float:
    """Return the shortest duration of the first reference case, in seconds."""
    request = partial(run_case, backend, cases, 0)
    return min(timeit.repeat(request, number=1, repeat=_TIMING_ROUNDS))
