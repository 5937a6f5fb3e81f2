"""Weights that are stored as float16 must be restored exactly."""

import onnx
import pytest
import torch

from chronos_policy_ros.runtime.backends.onnx_runtime import OnnxGraph
from chronos_policy_ros.training.export.onnx_graphs import Trace, export_traces
from chronos_policy_ros.training.export.weight_packing import pack_graph_weights, round_to_half


@pytest.fixture(scope="module")
@torch.no_grad()
def models_by_rounding():
    torch.manual_seed(0)
    layers = torch.nn.ModuleDict({name: torch.nn.Linear(64, 64) for name in ("exact", "rounded")})
    round_to_half(layers["rounded"])
    traces = {
        name: Trace(lambda x, layer=layer: [layer(x)], [torch.zeros(1, 2, 64)])
        for name, layer in layers.items()
    }
    return export_traces(layers, traces)


@pytest.mark.parametrize("rounding", ["exact", "rounded"])
def test_graph_is_packed_only_if_that_is_lossless(models_by_rounding, rounding, tmp_path):
    model = models_by_rounding[rounding]
    inputs = torch.randn(1, 2, 64, generator=torch.Generator().manual_seed(0))
    original_path, packed_path = tmp_path / "wide.onnx", tmp_path / "narrow.onnx"
    onnx.save(model, original_path)
    onnx.save(pack_graph_weights(model), packed_path)
    outputs = [
        OnnxGraph(path, "cpu", 1)(inputs.numpy())[0] for path in (original_path, packed_path)
    ]
    assert (outputs[0] == outputs[1]).all()
    is_packed = packed_path.stat().st_size < 0.6 * original_path.stat().st_size
    assert is_packed == (rounding == "rounded")
