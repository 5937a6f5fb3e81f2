import functools
import os
import re

import numpy as np
import pytest
import torch

from chronos_policy_ros.config.model import NetworkShape
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.model.transformer import Transformer
from chronos_policy_ros.runtime.api import Policy
from chronos_policy_ros.runtime.bundle.bundle import Bundle
from chronos_policy_ros.training.upstream.checkpoint_reader import read_checkpoint
from chronos_policy_ros.training.upstream.converter import import_checkpoint, verify_bundle
from fixtures.cli import invoke_json
from fixtures.support import get_reference_data

PUBLISHED_NAMES = {
    r"^proprio\.(.*)\.(\w+)$": r"local_cond_encoder.encoder_dict.\1.model.model.\2",
    r"^model\.(role|arm|proprio_source)$": r"model.factorized_\1_embedding",
    r"^model\.camera_source": "model.factorized_image_source_embedding",
    r"^model\.spatial": "model.factorized_image_spatial_embedding",
    r"^model\.diffusion_step\.": "model.diffusion_step_encoder.",
    r"^model\.action_projector\.": "model.action_projector.model.",
    r"^model\.image_projector\.": "model.global_cond_projector.model.",
    r"^model\.proprio_projector\.": "model.local_cond_projector.model.",
    r"^model\.final_norm\.": "model.action_final_layer.norm.",
    r"^model\.final\.": "model.action_final_layer.linear.",
    r"^model\.": "denoising_network.",
}


@pytest.fixture(scope="module")
def import_reference(tmp_path_factory):
    """Import and verify each of the authors' checkpoints at most once."""

    @functools.cache
    def run_import(name):
        path, directory = get_reference_data("checkpoints") / name, tmp_path_factory.mktemp(name)
        result = invoke_json("import", f"{path}.pt", "--out", directory, "--verify", f"{path}.npz")
        return Bundle.open(directory), result

    return run_import


@pytest.mark.parametrize("name", ["time_one_camera", "time_force", "index_baseline"])
def test_the_graphs_match_the_authors_outputs(import_reference, name):
    _, result = import_reference(name)
    assert result["max_error"] <= 1e-4


def convert_to_published_layout(path):
    """Convert a trainer checkpoint to the layout of the published ones."""
    data, shape = torch.load(path, weights_only=True), read_checkpoint(path).shape
    weights = {}
    for name, tensor in data["state_dict"].items():
        for old, new in PUBLISHED_NAMES.items():
            name = re.sub(old, new, name)
        weights[name] = tensor
    widths = {**dict.fromkeys(shape.cameras, 3), **shape.proprio_dims, "actions": shape.action_dim}
    network = {"hidden_dim": shape.dim, "layer_num": shape.layers, "head_num": shape.heads}
    workspace = {
        "model": {
            "denoising_network_partial": {
                **network,
                "rope": {"enabled": True, "rotary_pair_num": shape.rotary_pairs},
            },
            "action_length": shape.horizon,
            "noise_scheduler": {
                "train_step_num": shape.num_train_timesteps,
                "inference_step_num": shape.inference_steps,
            },
            "global_cond_encoder": {"image_encoder_partial": {"model_name": "unused"}},
        },
        "train_dataset": {
            "image_keys": list(shape.cameras),
            "proprio_keys": list(shape.proprio_dims),
            "action_keys": ["actions"],
            "output_data_meta": {
                n: {"shape": [w], "length": shape.get_slot_count(n), "normalizer": "range"}
                for n, w in widths.items()
            },
        },
    }
    return {
        "cfg_str_unresolved": str({"workspace": workspace}),
        "ema_model_state_dict": weights,
        "model_state_dict": {name: tensor * 0 for name, tensor in weights.items()},
        "normalizer_state_dict": {
            f"normalizers.{n}.{k}": v
            for n, pair in data["normalizers"].items()
            for k, v in pair.items()
        },
    }


def test_the_published_layout_defines_the_same_network(import_reference, tmp_path):
    directory = get_reference_data("checkpoints")
    data = convert_to_published_layout(directory / "time_force.pt")
    torch.save(data, tmp_path / "paper.ckpt")
    published, expected = map(
        read_checkpoint, (tmp_path / "paper.ckpt", directory / "time_force.pt")
    )
    assert (published.shape, published.scales) == (expected.shape, expected.scales)
    torch.testing.assert_close(published.weights, expected.weights, rtol=0, atol=0)
    bundle, _ = import_reference("time_force")
    with pytest.raises(ChronosError, match="no requests for this checkpoint"):
        verify_bundle(bundle, directory / "index_baseline.pt")
    data["cfg_str_unresolved"] = data["cfg_str_unresolved"].replace(
        "'enabled'", "'time_scale': 2, 'enabled'"
    )
    torch.save(data, tmp_path / "paper.ckpt")
    with pytest.raises(ChronosError, match="time_scale"):
        read_checkpoint(tmp_path / "paper.ckpt")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_robot_file_supplies_what_the_checkpoint_lacks(tmp_path, robot):
    config = {
        "action_dim": 10,
        "proprio_dims": {"robot0_10d": 10},
        "cameras": ["third_person"],
        "dim": 64,
        "layers": 1,
        "heads": 2,
    }
    weights = Transformer(NetworkShape(**config)).state_dict()
    names = {
        name: f"model.{name}".replace("model.proprio.0", "proprio.robot0_10d") for name in weights
    }
    identity = {"offset": torch.zeros(10), "scale": torch.ones(10)}
    data = {
        "config": config,
        "state_dict": {names[name]: tensor for name, tensor in weights.items()},
    }
    torch.save(
        data | {"normalizers": {"robot0_10d": identity, "actions": identity}}, tmp_path / "best.pt"
    )
    bundle = import_checkpoint(tmp_path / "best.pt", tmp_path / "out", robot)
    bundle.check_matches(robot)
    assert bundle.manifest.inputs == {
        "third_person": ("camera",),
        "robot0_10d": ("pose", "gripper"),
    }
    policy = Policy(bundle.path)
    policy.observe("camera", 0, np.zeros((256, 256, 3), np.uint8))
    policy.observe("pose", 0, [0, 0, 0, 0, 0, 0, 1])
    policy.observe("gripper", 5, [0.1])
    assert np.isfinite(policy.predict(0).actions).all()


def test_a_checkpoint_that_would_run_code_is_refused(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"config": Maker()}, tmp_path / "best.pt")
    with pytest.raises(ChronosError, match="could run code"):
        read_checkpoint(tmp_path / "best.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 cut", b"text"])
def test_other_files_are_refused(tmp_path, content):
    (tmp_path / "best.pt").write_bytes(content)
    with pytest.raises(ChronosError, match="no PyTorch checkpoint"):
        read_checkpoint(tmp_path / "best.pt")
