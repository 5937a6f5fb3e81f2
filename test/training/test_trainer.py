"""The training step compiles whole, and a diverged run never reaches a checkpoint."""

import math

import pytest
import torch
import transformers
from accelerate import Accelerator

from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.training import trainer as trainer_module
from chronos_policy_ros.training.config import make_training_config
from chronos_policy_ros.training.train import create_policy
from chronos_policy_ros.training.trainer import Trainer

TINY = ["steps=3", "batch=4", "layers=1", "dim=32", "heads=2", "rotary_pairs=4"]


def make_trainer(dataset, directory, preset, *changes):
    settings = make_training_config(preset, [*TINY, *changes])
    policy, manifest = create_policy(dataset, settings)
    return policy, Trainer(Accelerator(cpu=True), policy, dataset, manifest, settings, directory)


@pytest.mark.parametrize("preset", ["small", "paper"])
def test_the_step_compiles_once_with_static_shapes_and_no_graph_break(
    dataset, tmp_path, monkeypatch, preset
):
    changes = ["hues=2"]
    if preset == "paper":
        config = transformers.SiglipVisionConfig(
            hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2,
            image_size=32,
        )  # fmt: skip
        transformers.SiglipVisionModel(config).save_pretrained(tmp_path / "encoder")
        changes = [f"pretrained={tmp_path / 'encoder'}"]
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    def compile_whole(function, device, mode=None):
        return torch.compile(function, backend=record_graph, fullgraph=True, dynamic=False)

    _, eager = make_trainer(dataset, tmp_path, preset, *changes)
    expected = [progress.loss for progress in eager.run_steps()]
    (tmp_path / "checkpoint.pt").unlink()
    torch.compiler.reset()
    monkeypatch.setattr(trainer_module, "compile_for_device", compile_whole)
    _, compiled = make_trainer(dataset, tmp_path, preset, *changes)
    assert [progress.loss for progress in compiled.run_steps()] == pytest.approx(expected, rel=1e-3)
    assert len(graphs) == 2, "one graph for preprocessing and one for the loss"
    # A scalar that is read on the host, or a shape that depends on values, is symbolic.
    for node in (node for graph in graphs for node in graph.graph.nodes):
        value = node.meta.get("example_value")
        assert not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
        assert all(isinstance(size, int) for size in getattr(value, "shape", ()))


@pytest.mark.parametrize("save_interval_s", [0, 3600])
@pytest.mark.parametrize("source", ["loss", "gradient"])
def test_nan_is_caught_before_a_checkpoint_is_written(
    dataset, tmp_path, monkeypatch, source, save_interval_s
):
    monkeypatch.setattr(trainer_module, "_MIN_SAVE_INTERVAL_S", save_interval_s)
    policy, trainer = make_trainer(dataset, tmp_path, "small")
    if source == "loss":
        policy.register_forward_hook(lambda module, inputs, loss: loss + math.nan)
    else:
        policy.network.mask_token.register_hook(lambda gradient: gradient + math.nan)
    with pytest.raises(ChronosError, match="Loss is nan at step 1 with learning_rate"):
        list(trainer.run_steps())
    assert not (tmp_path / "checkpoint.pt").exists()
