"""Quantized graphs, kept only where they are faster and the actions stay within 1%."""

import logging
import math
import timeit
import warnings
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import get_args

import numpy as np
import onnx
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.transformers.float16 import convert_float_to_float16

from chronos_policy_ros.array_types import Array, Floats
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.runtime.backends.base import (
    REDUCED_PRECISION_TOLERANCE,
    compute_max_error,
    compute_rms,
    to_percent_of_range,
)
from chronos_policy_ros.runtime.backends.io_binding import to_array
from chronos_policy_ros.runtime.backends.onnx_runtime import (
    OnnxBackend,
    OnnxGraph,
    supports_precision,
)
from chronos_policy_ros.runtime.bundle.bundle import Bundle, ReferenceCases
from chronos_policy_ros.runtime.bundle.manifest import Manifest, Precision

# Below this, converting the activations costs more than the faster product saves.
_MIN_WEIGHTS = 256 * 256
# A few requests cannot validate a model whose image features have a larger relative error.
_MAX_DISTORTION = 0.1
# A smaller speedup may be measurement noise.
_MAX_TIME_RATIO = 0.9


def select_precisions(bundle: Bundle, cases: ReferenceCases, encoded: ReferenceCases) -> Manifest:
    """Select each graph's fastest precision that passes together with the earlier selections.

    `encoded` are the same cases with full-precision features in place of pixels.
    """
    manifest = bundle.manifest
    threads = torch.get_num_threads()
    backend = OnnxBackend(bundle, "auto", threads)
    precisions = [
        option for option in get_args(Precision) if supports_precision(option, backend.name)
    ]
    exact = _encode_images(backend, manifest, encoded)
    for name, precision in product(manifest.graphs, precisions):
        model = onnx.load(bundle.get_graph_path(name))
        inputs = _make_dummy_inputs(model)
        if not quantize_graph(model, precision, bundle.get_graph_path(name, precision)):
            continue
        best = backend.graphs[name]
        reduced = {**manifest.reduced, name: precision}
        test_cases = cases if reduced.keys() & manifest.encoder_graphs.values() else encoded
        # A variant that cannot be loaded on this machine is skipped.
        with suppress(ChronosError):
            candidate = OnnxGraph(bundle.get_graph_path(name, precision), backend.name, threads)
            backend.graphs[name] = candidate
            distortion = compute_rms(_encode_images(backend, manifest, test_cases) - exact)
            if (
                distortion <= _MAX_DISTORTION * compute_rms(exact)
                and _time_graph(candidate, inputs) < _MAX_TIME_RATIO * _time_graph(best, inputs)
                and (error := compute_max_error(backend, test_cases)) <= REDUCED_PRECISION_TOLERANCE
            ):
                record = {**manifest.record, "precision_error_percent": to_percent_of_range(error)}
                manifest = manifest.model_copy(update={"reduced": reduced, "record": record})
                best = candidate
        backend.graphs[name] = best
    for name, precision in product(manifest.graphs, precisions):
        if manifest.reduced.get(name) != precision:
            bundle.get_graph_path(name, precision).unlink(missing_ok=True)
    return manifest


def quantize_graph(model: onnx.ModelProto, precision: Precision, output_path: Path) -> bool:
    """Write `model` in `precision`. Return False, and write nothing, if it is too small to gain."""
    graph = model.graph
    sizes = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
    large = {name: size for name, size in sizes.items() if size >= _MIN_WEIGHTS}
    nodes = [
        node.name for node in graph.node if node.op_type == "MatMul" and node.input[1] in large
    ]
    if not nodes or 2 * sum(large.values()) < sum(sizes.values()):
        return False
    # Both converters warn of every tensor that they clip or skip. The caller checks the result.
    logging.disable(logging.WARNING)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if precision == "fp16":
            onnx.save(convert_float_to_float16(model, keep_io_types=True), output_path)
        else:
            # Without VNNI, full-range products overflow, and a bundle must run on any machine.
            settings = {"per_channel": True, "reduce_range": True, "weight_type": QuantType.QInt8}
            quantize_dynamic(model, output_path, nodes_to_quantize=nodes, **settings)
    logging.disable(logging.NOTSET)
    return True


def _encode_images(backend: OnnxBackend, manifest: Manifest, cases: ReferenceCases) -> Floats:
    """Return the attention inputs that one image from each camera produces."""
    encodings = (
        backend.encode(name, cases.inputs[name].values[0, -1]) for name in manifest.network.cameras
    )
    return np.concatenate([to_array(part).ravel() for parts in encodings for part in parts])


def _make_dummy_inputs(model: onnx.ModelProto) -> list[Array]:
    inputs = []
    for graph_input in model.graph.input:
        tensor_type = graph_input.type.tensor_type
        shape = [dim.dim_value for dim in tensor_type.shape.dim]
        inputs.append(np.ones(shape, onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)))
    return inputs


def _time_graph(graph: OnnxGraph, inputs: list[Array]) -> float:
    return min(timeit.repeat(lambda: graph(*inputs), number=1, repeat=4))
