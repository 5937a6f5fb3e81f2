"""Capture and replay of a function as a CUDA graph, which avoids per-kernel launch overhead."""

import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

TensorFunction = Callable[[Sequence[Tensor]], Tensor]


class _CapturedGraph:
    """One CUDA graph, and the buffers that it reads and writes."""

    def __init__(self, function: TensorFunction, example_inputs: Sequence[Tensor]) -> None:
        self._inputs = [tensor.to("cuda", copy=True) for tensor in example_inputs]
        # The warm-up run compiles kernels and creates library handles, which cannot be captured.
        function(self._inputs)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            self._output = function(self._inputs)

    def replay(self, inputs: Sequence[Tensor]) -> Tensor:
        for buffer, tensor in zip(self._inputs, inputs, strict=True):
            buffer.copy_(tensor, non_blocking=True)
        self._graph.replay()
        return self._output.clone()


class GraphedFunction:
    """Runs a function on the GPU, with one graph per combination of input shapes and dtypes.

    Inputs may be on any device. A result stays valid after later calls, from any thread.
    """

    def __init__(self, function: TensorFunction) -> None:
        self._function = function
        self._graphs: dict[tuple[object, ...], _CapturedGraph] = {}
        self._lock = threading.Lock()

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        signature = tuple((tensor.shape, tensor.dtype) for tensor in inputs)
        with self._lock:
            if signature not in self._graphs:
                self._graphs[signature] = _CapturedGraph(self._function, inputs)
            return self._graphs[signature].replay(inputs)
