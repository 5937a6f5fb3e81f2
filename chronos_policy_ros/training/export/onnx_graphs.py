"""Export a policy as fixed-shape ONNX graphs, with the whole denoising loop in one of them."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import onnx
import onnxscript.optimizer
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from chronos_policy_ros.model import diffusion
from chronos_policy_ros.model.policy import PolicyNetwork

OPSET = 20


class Trace(NamedTuple):
    """A function to export, for inputs shaped like `example`."""

    function: Callable[..., Sequence[Tensor]]
    example: Sequence[Tensor]


class _TracesModule(nn.Module):
    """Runs the functions side by side, each on its inputs. `owner` holds their weights."""

    def __init__(self, owner: nn.Module, traces: Sequence[Trace]) -> None:
        super().__init__()
        self.owner = owner
        self._functions = [trace.function for trace in traces]

    def forward(self, *inputs: Sequence[Tensor]) -> list[list[Tensor]]:
        pairs = zip(self._functions, inputs, strict=True)
        return [list(function(*tensors)) for function, tensors in pairs]


def export_traces(owner: nn.Module, traces: Mapping[str, Trace]) -> dict[str, onnx.ModelProto]:
    """Export each of `traces`, which use the weights of `owner`, as a graph of its own.

    They are traced together and then split, because each call of the exporter has seconds of setup.
    """
    # The exporter reports on packages and operators that these graphs do not use.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)
    torch.fx.config.do_not_emit_stack_traces = True
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # Copies, since one tensor given twice would be traced as one input.
        inputs = tuple([tensor.clone() for tensor in trace.example] for trace in traces.values())
        module = _TracesModule(owner, list(traces.values())).eval()
        # Optimized together, weights that two graphs share would not be constant-folded.
        program: Any = torch.onnx.export(
            module, inputs, opset_version=OPSET, optimize=False, verbose=False
        )
        model: onnx.ModelProto = program.model_proto
        graph_inputs, graph_outputs = iter(model.graph.input), iter(model.graph.output)
        models = {}
        for name, tensors, results in zip(traces, inputs, module(*inputs), strict=True):
            part = _extract_model(
                model, [*islice(graph_inputs, len(tensors))], [*islice(graph_outputs, len(results))]
            )
            models[name] = _remove_metadata(onnxscript.optimizer.optimize(part))
    return models


def _extract_model(
    model: onnx.ModelProto,
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
) -> onnx.ModelProto:
    """Return the part of `model` that computes `outputs` from `inputs`."""
    required, nodes = {output.name for output in outputs}, []
    for node in reversed(model.graph.node):
        if required.intersection(node.output):
            required.update(filter(None, node.input))
            nodes.append(node)
    initializers = [tensor for tensor in model.graph.initializer if tensor.name in required]
    value_info = [info for info in model.graph.value_info if info.name in required]
    graph = onnx.helper.make_graph(
        nodes[::-1], model.graph.name, inputs, outputs, initializers, value_info=value_info
    )
    return onnx.helper.make_model(
        graph,
        ir_version=model.ir_version,
        opset_imports=model.opset_import,
        functions=model.functions,
    )


def _remove_metadata(model: onnx.ModelProto) -> onnx.ModelProto:
    """Remove the exporter's metadata, which holds the paths of this machine's source files."""
    graph = model.graph
    items: list[Any] = [model, graph, *graph.node, *graph.initializer]
    for item in (*items, *graph.value_info, *graph.input, *graph.output):
        del item.metadata_props[:]
    return model


def export_policy_graphs(
    policy: PolicyNetwork, example: Sequence[Tensor], frame_traces: Mapping[str, Trace]
) -> dict[str, onnx.ModelProto]:
    """Export `frame_traces`, and `policy`, which denoises flattened inputs like `example`.

    One denoising step is traced and then copied, because tracing them all takes minutes.
    """
    *observed, noise, committed, weights = example
    leaves, layout = pytree.tree_flatten(policy.build_flat_context(observed))
    present = [leaf for leaf in leaves if leaf is not None]

    def compute_context(*tensors: Tensor) -> list[Tensor]:
        flat = pytree.tree_leaves(policy.build_flat_context(tensors))
        return [leaf.clone() for leaf in flat if leaf is not None]

    def denoise_step(
        noisy: Tensor,
        actions: Tensor,
        prefix_weights: Tensor,
        index: Tensor,
        mix: Tensor,
        *context_tensors: Tensor,
    ) -> list[Tensor]:
        remaining = iter(context_tensors)
        full_context = pytree.tree_unflatten(
            [None if leaf is None else next(remaining) for leaf in leaves], layout
        )
        prefix = diffusion.PrefixTensors(actions, prefix_weights)
        return [diffusion.denoise(policy.network, full_context, noisy, (index, mix), prefix)]

    steps = diffusion.build_sampling_schedule(policy.shape)
    traces = {
        **frame_traces,
        "policy": Trace(compute_context, observed),
        "step": Trace(denoise_step, [noise, committed, weights, *steps[0], *present]),
    }
    models = export_traces(policy, traces)
    _append_steps(models["policy"].graph, models.pop("step").graph, steps)
    return models


def _append_steps(
    graph: onnx.GraphProto, body: onnx.GraphProto, steps: Sequence[Sequence[Tensor]]
) -> None:
    """Append a copy of `body` for each step. Every copy reads the outputs of `graph`."""
    shared = [output.name for output in graph.output]
    for name, source in zip(("noise", "prefix", "prefix_weights"), body.input, strict=False):
        graph.input.append(onnx.helper.make_value_info(name, source.type))
    constants = {tensor.name: f"step.{tensor.name}" for tensor in body.initializer}
    for tensor in body.initializer:
        graph.initializer.append(tensor)
        graph.initializer[-1].name = constants[tensor.name]
    noisy = "noise"
    for step_index, row in enumerate(steps):
        step_inputs = [f"{step_index}.index", f"{step_index}.mix"]
        for name, tensor in zip(step_inputs, row, strict=True):
            graph.initializer.append(onnx.numpy_helper.from_array(tensor.numpy(), name))
        input_names = [noisy, "prefix", "prefix_weights", *step_inputs, *shared]
        # An empty name is an optional input that was left out, and must stay empty.
        names = {"": "", **constants}
        for source, name in zip(body.input, input_names, strict=True):
            names[source.name] = name
        for node in body.node:
            graph.node.append(node)
            copy = graph.node[-1]
            copy.name = f"{step_index}.{node.name}"
            for edges in (copy.input, copy.output):
                edges[:] = [names.get(edge, f"{step_index}.{edge}") for edge in edges]
        noisy = f"{step_index}.{body.output[0].name}"
    del graph.output[:]
    graph.output.append(onnx.helper.make_value_info(noisy, body.output[0].type))
