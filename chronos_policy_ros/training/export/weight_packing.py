"""Store weights as float16 wherever that is lossless, which halves a small bundle."""

import onnx
import torch
from torch import Tensor, nn

_MIN_ELEMENT_COUNT = 1024


@torch.no_grad()
def round_to_half(model: nn.Module) -> None:
    """Round the weights to float16 precision, keeping their dtype float32."""
    for weights in model.parameters():
        weights.copy_(weights.half())


def pack_tensor(tensor: Tensor) -> Tensor:
    """Return a large tensor as float16 if that is lossless, and any other unchanged."""
    is_large = tensor.dtype == torch.float32 and tensor.numel() >= _MIN_ELEMENT_COUNT
    if is_large and torch.equal(tensor.half().float(), tensor):
        tensor = tensor.half()
    return tensor.contiguous()


def pack_graph_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Apply `pack_tensor` to the graph's weights. ONNX Runtime casts them back once, at load."""
    for initializer in model.graph.initializer:
        if initializer.data_type != onnx.TensorProto.FLOAT:
            continue
        tensor = pack_tensor(torch.tensor(onnx.numpy_helper.to_array(initializer)))
        if tensor.dtype == torch.float16:
            name, half_name = initializer.name, f"{initializer.name}.half"
            initializer.CopyFrom(onnx.numpy_helper.from_array(tensor.numpy(), half_name))
            cast = onnx.helper.make_node("Cast", [half_name], [name], to=onnx.TensorProto.FLOAT)
            model.graph.node.insert(0, cast)
    return model
