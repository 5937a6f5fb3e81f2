"""Running an ONNX session on tensors that stay on its device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime

from chronos_policy_ros.array_types import Array

Value = Any
"""A NumPy array, or an `onnxruntime.OrtValue` on any device."""
_ELEMENT_TYPES = {
    "tensor(float)": (1, np.float32),
    "tensor(uint8)": (2, np.uint8),
    "tensor(bool)": (9, np.bool_),
}
"""Each tensor type's number in onnx.proto, and its dtype."""


def to_array(value: Value) -> Array:
    """Return `value` on the host, which copies it if it is on a GPU."""
    array: Array = value if isinstance(value, np.ndarray) else value.numpy()
    return array


class BoundSession:
    """Runs a session on fixed buffers on `device`, as a CUDA graph requires.

    Inputs may be on the host or the device. Outputs are on the device, and stay valid after later
    calls.
    """

    def __init__(self, session: Any, device: str) -> None:
        self._session = session
        self._device = device
        inputs, outputs = session.get_inputs(), session.get_outputs()
        self._input_buffers = [self._allocate_buffer(node) for node in inputs]
        self._output_buffers = [self._allocate_buffer(node) for node in outputs]
        self._binding = self._bind_values(session, self._input_buffers, self._output_buffers)
        self._input_copier = self._create_copier(inputs)
        self._output_copier = self._create_copier(outputs)

    def run(self, inputs: Sequence[Value]) -> list[Value]:
        self._copy_values(self._input_copier, inputs, self._input_buffers)
        self._session.run_with_iobinding(self._binding)
        buffers = self._output_buffers
        return self._copy_values(self._output_copier, buffers, [None] * len(buffers))

    def _allocate_buffer(self, node: Any) -> Value:
        _, dtype = _ELEMENT_TYPES[node.type]
        return onnxruntime.OrtValue.ortvalue_from_shape_and_type(node.shape, dtype, self._device)

    def _create_copier(self, nodes: Sequence[Any]) -> Any:
        """Return a session that copies tensors of the types of `nodes`.

        ONNX Runtime's own copy between two GPU tensors needs 1.26, which Python 3.10 lacks.
        """
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        model = _serialize_identity_model([_ELEMENT_TYPES[node.type][0] for node in nodes])
        return onnxruntime.InferenceSession(
            model, options, [f"{self._device.upper()}ExecutionProvider"]
        )

    def _copy_values(
        self, copier: Any, sources: Sequence[Value], destinations: Sequence[Value | None]
    ) -> list[Value]:
        binding = self._bind_values(copier, sources, destinations)
        binding.synchronize_inputs()
        copier.run_with_iobinding(binding)
        return list(binding.get_outputs())

    def _bind_values(
        self, session: Any, inputs: Sequence[Value], outputs: Sequence[Value | None]
    ) -> Any:
        """Return an IO binding. The session allocates each output that is None."""
        binding = session.io_binding()
        for node, value in zip(session.get_inputs(), inputs, strict=True):
            if isinstance(value, np.ndarray):
                binding.bind_cpu_input(node.name, value)
            else:
                binding.bind_ortvalue_input(node.name, value)
        for node, value in zip(session.get_outputs(), outputs, strict=True):
            if value is None:
                binding.bind_output(node.name, self._device)
            else:
                binding.bind_ortvalue_output(node.name, value)
        return binding


def _serialize_identity_model(element_types: Sequence[int]) -> bytes:
    """Return a model with one Identity node per element type. A robot has no `onnx` package."""
    graph = _encode_fields((2, b"copy"))
    for index, element_type in enumerate(element_types):
        source, destination = b"source_%d" % index, b"destination_%d" % index
        tensor_type = _encode_fields((1, _encode_fields((1, element_type))))
        # GraphProto's `node`, `input` and `output`.
        graph += _encode_fields(
            (1, _encode_fields((1, source), (2, destination), (4, b"Identity"))),
            (11, _encode_fields((1, source), (2, tensor_type))),
            (12, _encode_fields((1, destination), (2, tensor_type))),
        )
    # ModelProto's `ir_version`, `graph` and `opset_import`.
    return _encode_fields((1, 8), (7, graph), (8, _encode_fields((2, 14))))


def _encode_fields(*fields: tuple[int, int | bytes]) -> bytes:
    """Encode (field number, value) pairs in protobuf's wire format."""
    encoded = b""
    for number, value in fields:
        if isinstance(value, int):
            encoded += _encode_varint(number << 3) + _encode_varint(value)
        else:
            encoded += _encode_varint(number << 3 | 2) + _encode_varint(len(value)) + value
    return encoded


def _encode_varint(value: int) -> bytes:
    if value < 0x80:
        return bytes([value])
    return bytes([value & 0x7F | 0x80]) + _encode_varint(value >> 7)
