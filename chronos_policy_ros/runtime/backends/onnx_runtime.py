"""The ONNX Runtime back end."""

import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path

import onnxruntime

from chronos_policy_ros.array_types import Array, Floats
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.paths import get_cache_directory
from chronos_policy_ros.runtime.backends.base import (
    FULL_PRECISION_TOLERANCE,
    REDUCED_PRECISION_TOLERANCE,
)
from chronos_policy_ros.runtime.backends.io_binding import BoundSession, Value, to_array
from chronos_policy_ros.runtime.bundle.bundle import Bundle, compute_sha256, make_damaged_file_error
from chronos_policy_ros.runtime.bundle.manifest import Precision
from chronos_policy_ros.runtime.bundle.processing import NetworkInput, flatten_inputs
from chronos_policy_ros.runtime.policy import Prefix

_CPU = "CPUExecutionProvider"
_CUDA = "CUDAExecutionProvider"
_TENSORRT = "TensorrtExecutionProvider"
_PROVIDERS = {"cpu": [_CPU], "cuda": [_CUDA, _CPU], "tensorrt": [_TENSORRT, _CUDA, _CPU]}
# A smaller graph finishes before a second thread wakes up.
_MIN_THREADED_BYTES = 8 * 2**20


class OnnxGraph:
    """An ONNX session with positional inputs. Its outputs stay on the back end's device."""

    def __init__(self, path: Path, backend: str, threads: int) -> None:
        if not path.is_file():
            raise make_damaged_file_error(path)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads if path.stat().st_size > _MIN_THREADED_BYTES else 1
        options.log_severity_level = 3
        # Spinning idle threads would occupy the executor's core.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        providers = _prepare_providers(path, backend)
        try:
            self._session = onnxruntime.InferenceSession(path, options, providers)
        except Exception as error:  # ONNX Runtime's errors share no base class.
            if backend == "cpu":
                raise make_damaged_file_error(path) from error
            raise _make_gpu_error(backend, str(error)) from error
        if self._session.get_providers()[0] != _PROVIDERS[backend][0]:
            raise _make_gpu_error(backend)
        self._session.disable_fallback()
        self._input_names = [node.name for node in self._session.get_inputs()]
        self._bound = None if backend == "cpu" else BoundSession(self._session, "cuda")

    def __call__(self, *inputs: Value) -> list[Value]:
        if self._bound:
            return self._bound.run(inputs)
        # On the CPU, arrays are passed without a copy, and binding would only add calls.
        return list(self._session.run(None, dict(zip(self._input_names, inputs, strict=True))))


def _prepare_providers(path: Path, backend: str) -> list[tuple[str, dict[str, object]]]:
    """Load the back end's libraries, and return its execution providers with their options."""
    if backend != "cpu":
        _load_cuda_libraries()
    options: dict[str, dict[str, object]] = {_CUDA: {"enable_cuda_graph": backend == "cuda"}}
    if backend == "tensorrt":
        options[_TENSORRT] = {
            "trt_engine_cache_enable": True,
            "trt_engine_cache_path": str(make_engine_cache_directory(path)),
        }
    return [(provider, options.get(provider, {})) for provider in _PROVIDERS[backend]]


@cache
def _load_cuda_libraries() -> None:
    """Load the libraries of the `gpu` extra, which are not on the dynamic loader's path."""
    with redirect_stdout(sys.stderr):
        onnxruntime.preload_dlls()


def make_engine_cache_directory(path: Path) -> Path:
    """Create and return a graph's TensorRT cache directory, keyed by the file's hash.

    TensorRT's own key is the names in a graph, which models with different weights share.
    """
    directory = get_cache_directory("engines", compute_sha256(path)[:24])
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def _make_gpu_error(backend: str, cause: str = "") -> ChronosError:
    detail = f" ({' '.join(cause.split()):.300})" if cause else ""
    return ChronosError(
        f"The {backend} back end is unavailable: ONNX Runtime cannot use it{detail}. Install the "
        "`gpu` extra in place of `cpu`, check `nvidia-smi` and run `chronos export` here, or set "
        "`policy.backend: cpu`."
    )


def supports_precision(precision: Precision, backend: str) -> bool:
    """Return whether the back end runs `precision`. For any other, it runs the float32 graph."""
    return precision == ("int8" if backend == "cpu" else "fp16")


class OnnxBackend:
    """Runs a bundle's graphs, in reduced precision where the manifest lists a variant."""

    def __init__(self, bundle: Bundle, backend: str, threads: int) -> None:
        self._shape = bundle.manifest.network
        available = onnxruntime.get_available_providers()
        if backend == "auto":
            try:
                self._load_graphs(bundle, "cuda" if _CUDA in available else "cpu", threads)
            except ChronosError:
                self._load_graphs(bundle, "cpu", threads)
        elif _PROVIDERS[backend][0] in available:
            self._load_graphs(bundle, backend, threads)
        else:
            raise _make_gpu_error(backend)

    def _load_graphs(self, bundle: Bundle, backend: str, threads: int) -> None:
        self.name = backend
        reduced = {
            name: precision
            for name, precision in bundle.manifest.reduced.items()
            if supports_precision(precision, backend)
        }
        self.tolerance = (
            REDUCED_PRECISION_TOLERANCE if reduced or backend != "cpu" else FULL_PRECISION_TOLERANCE
        )
        self.graphs = {
            name: OnnxGraph(bundle.get_graph_path(name, reduced.get(name)), backend, threads)
            for name in bundle.manifest.graphs
        }
        self._encoder_graphs = bundle.manifest.encoder_graphs

    def encode(self, camera: str, frame: Array) -> list[Value]:
        features = frame[None]
        is_pixels = frame.ndim == 3
        if is_pixels:
            (features,) = self.graphs[self._encoder_graphs[camera]](features)
        return self.graphs[f"frame_{self._shape.cameras.index(camera)}"](features)

    def predict(
        self,
        inputs: Mapping[str, NetworkInput],
        action_times_s: Floats,
        noise: Floats,
        prefix: Prefix | None = None,
    ) -> Floats:
        arrays = flatten_inputs(self._shape, inputs, action_times_s, noise, prefix)
        chunk: Floats = to_array(self.graphs["policy"](*arrays)[0])[0]
        return chunk
