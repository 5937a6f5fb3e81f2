"""Properties that exported graphs need in order to run on a GPU."""

from pathlib import Path

import onnx
import pytest
import torch
import transformers

from chronos_policy_ros.config.model import EncoderShape
from chronos_policy_ros.model.vision.backbones import build_encoder
from chronos_policy_ros.paths import get_package_path
from chronos_policy_ros.runtime.backends.onnx_runtime import OnnxGraph, make_engine_cache_directory
from chronos_policy_ros.training.export.onnx_graphs import OPSET, Trace, export_traces
from fixtures.support import MODEL

ENCODER_CONFIGS = {
    "siglip2": transformers.SiglipVisionConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2,
        image_size=32, vision_use_head=False,
    ),
    "resnet18": transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic"
    ),
}  # fmt: skip


def read_cuda_kernels():
    lines = Path(__file__).with_name("cuda_kernels.txt").read_text().splitlines()
    rows = (line.split() for line in lines if not line.startswith("#"))
    return {
        name: (int(version), dict(constraint.split("=") for constraint in constraints))
        for name, version, *constraints in rows
    }


def find_cpu_fallbacks(model):
    """Return the operators that would fall back to the CPU. A kernel has one operator version."""
    graph, known = onnx.shape_inference.infer_shapes(model).graph, read_cuda_kernels()
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info)}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    missing = set()
    for node in graph.node:
        schema = onnx.defs.get_schema(node.op_type, OPSET)
        version, allowed = known.get(node.op_type, (0, {}))
        if version != schema.since_version:
            missing.add(node.op_type)
        for input_name, formal in zip(node.input, schema.inputs, strict=False):
            if input_name and formal.type_str in allowed:
                name = onnx.TensorProto.DataType.Name(types[input_name]).lower()
                if name not in allowed[formal.type_str].split(","):
                    missing.add(f"{node.op_type} of {name}")
    return missing


def test_the_check_finds_operators_that_cuda_lacks():
    released = onnx.load(Path(__file__).parents[2] / "release/0.1.0/bundle/policy.onnx")
    assert "ReduceMax" in find_cpu_fallbacks(released)


@pytest.mark.parametrize("path", sorted(get_package_path("models").glob("*/*.onnx")), ids=str)
def test_every_shipped_graph_runs_wholly_on_cuda(path):
    assert not find_cpu_fallbacks(onnx.load(path))


@pytest.fixture(scope="module")
@torch.no_grad()
def exported_encoders():
    torch.manual_seed(0)
    encoders = torch.nn.ModuleDict()
    for kind, config in ENCODER_CONFIGS.items():
        shape = EncoderShape(kind=kind, config=config.to_diff_dict())
        encoders[kind] = build_encoder(shape, (40, 24)).eval()
    pixels = torch.randint(256, (1, 24, 40, 3), dtype=torch.uint8)
    traces = {
        kind: Trace(lambda frame, encoder=encoder: [encoder(frame.float())], [pixels])
        for kind, encoder in encoders.items()
    }
    return encoders, export_traces(encoders, traces), pixels


@pytest.mark.parametrize("kind", ENCODER_CONFIGS)
@torch.no_grad()
def test_a_pretrained_encoder_runs_wholly_on_cuda_and_resizes_as_torch_does(
    exported_encoders, kind, tmp_path
):
    encoders, models, pixels = exported_encoders
    encoder, model = encoders[kind], models[kind]
    assert not find_cpu_fallbacks(model)
    onnx.save(model, tmp_path / "encoder.onnx")
    (features,) = OnnxGraph(tmp_path / "encoder.onnx", "cpu", 1)(pixels.numpy())
    assert features == pytest.approx(encoder(pixels.float()).numpy(), abs=1e-4)


def test_graphs_that_differ_only_in_a_weight_get_their_own_engines(tmp_path):
    model = onnx.load(MODEL / "frame_0.onnx")
    onnx.save(model, tmp_path / "frame_0.onnx")
    before = make_engine_cache_directory(tmp_path / "frame_0.onnx")
    weights = model.graph.initializer[0]
    changed = onnx.numpy_helper.to_array(weights) + 1
    weights.CopyFrom(onnx.numpy_helper.from_array(changed, weights.name))
    onnx.save(model, tmp_path / "frame_0.onnx")
    assert make_engine_cache_directory(tmp_path / "frame_0.onnx") != before
