"""Read the authors' `.pt` and `.ckpt` files, never with code execution allowed."""

import pickle
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from torch import Tensor

from chronos_policy_ros.config.base import format_validation_error
from chronos_policy_ros.config.model import NetworkShape
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.runtime.bundle.manifest import ACTIONS, Normalization

_TRAINING_KEYS = ("seed", "prefix_length", "prefix_weight", "loss_per_sample")
_STATE_PREFIX = "local_cond_encoder.encoder_dict."
_VISION_PREFIX = "shared_model_manager.vit_models."
_TENSOR_PREFIXES = {
    "factorized_role_embedding": "role",
    "factorized_arm_embedding": "arm",
    "factorized_proprio_source_embedding": "proprio_source",
    "factorized_image_source_embedding": "camera_source",
    "factorized_image_spatial_embedding": "spatial",
    "input_pos_embedding": "input_position",
    "global_cond_pos_embedding": "image_position",
    "diffusion_step_encoder.": "diffusion_step.",
    "action_projector.model.": "action_projector.",
    "global_cond_projector.model.": "image_projector.",
    "local_cond_projector.model.": "proprio_projector.",
    "action_final_layer.norm.": "final_norm.",
    "action_final_layer.linear.": "final.",
}
# Any other value describes a network that `Transformer` does not implement.
_REQUIRED = {
    "projector_type": "mlp3x_gelu",
    "relative_value": False,
    "action_latency_conditioning": False,
    "feature_aggregation": "patches",
    "apply_image_norm": True,
}
_REQUIRED_ROPE = {
    "input_unit": "seconds",
    "position_mode": "factorized",
    "frequency_mode": "physical_periods",
    "time_scale": 1,
    "min_period_seconds": 0.1,
    "max_period_seconds": 2,
}


class UpstreamCheckpoint(NamedTuple):
    shape: NetworkShape
    weights: dict[str, Tensor]
    """Named as in `Transformer`."""
    scales: dict[str, Normalization]
    encoder: str = "google/siglip2-base-patch16-256"
    vision: dict[str, Tensor] | None = None
    """Fine-tuned weights of the encoder."""


def is_intact(path: Path) -> bool:
    """Return whether a `torch.save` archive matches its CRC-32s, which `torch.load` ignores."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                # `torch.serialization.set_crc32_options(False)` writes zeros.
                has_checksums = any(entry.CRC for entry in archive.infolist())
                return not has_checksums or archive.testzip() is None
        # A damaged header may also name another offset, encoding, compression or encryption.
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError):
            return False


def read_checkpoint(path: Path) -> UpstreamCheckpoint:
    invalid = ChronosError(f"{path} is no PyTorch checkpoint, or is damaged. Copy it again.")
    try:
        if not is_intact(path):
            raise invalid
        data = torch.load(path, "cpu", weights_only=True, mmap=True)
    except OSError as error:
        raise ChronosError(f"Cannot read {path}: {error.strerror}.") from error
    except pickle.UnpicklingError as error:
        raise ChronosError(
            f"{path} holds more than tensors and plain values, and loading it could run code. "
            "Ask its author to save only the weights, the normalizers and the configuration."
        ) from error
    except (RuntimeError, EOFError) as error:
        raise invalid from error
    try:
        if "cfg_str_unresolved" in data:
            return _parse_workspace_checkpoint(data)
        return _parse_trainer_checkpoint(data)
    except ValidationError as error:
        raise ChronosError(f"{path}: {format_validation_error(error, {})}") from error
    except (
        KeyError,
        TypeError,
        ValueError,
        AttributeError,
        IndexError,
        RuntimeError,
        YAMLError,
    ) as error:
        raise ChronosError(
            f"{path} is not in a layout of the Chronos Policy authors ({type(error).__name__}: "
            f"{str(error)[:200]}). Name their best.pt, last.pt or .ckpt."
        ) from error


def _make_scale(offset: Tensor, scale: Tensor) -> Normalization:
    return Normalization(
        offset=tuple(offset.flatten().tolist()), scale=tuple(scale.flatten().tolist())
    )


def _parse_trainer_checkpoint(data: Any) -> UpstreamCheckpoint:
    """Parse the layout of `best.pt` and `last.pt`."""
    config = {
        key: value
        for key, value in data["config"].items()
        if key not in _TRAINING_KEYS and value is not None
    }
    shape = NetworkShape.model_validate(config)
    weights = {}
    for name, tensor in data["state_dict"].items():
        if name.startswith("proprio."):
            stream, _, part = name.removeprefix("proprio.").rpartition(".")
            name = f"proprio.{list(shape.proprio_dims).index(stream)}.{part}"
        weights[name.removeprefix("model.")] = tensor
    scales = {
        name: _make_scale(pair["offset"], pair["scale"])
        for name, pair in data["normalizers"].items()
    }
    return UpstreamCheckpoint(shape, weights, scales)


def _require_values(tree: Any, required: dict[str, Any]) -> None:
    """Raise ValueError if a key of `required`, at any depth of `tree`, has another value."""
    if not isinstance(tree, dict):
        return
    for key, value in tree.items():
        if key in required and (value or False) != required[key]:
            raise ValueError(f"{key} is {value}, and only {required[key]} is supported")
        _require_values(value, required)


def _parse_workspace_checkpoint(data: Any) -> UpstreamCheckpoint:
    """Parse the layout of a `.ckpt`, which holds its configuration as YAML."""
    text = data["cfg_str_unresolved"]
    if "${" in text:
        raise ValueError("its configuration still has placeholders")
    workspace = YAML(typ="safe").load(text)["workspace"]
    model, dataset = workspace["model"], workspace["train_dataset"]
    rope = model["denoising_network_partial"].get("rope") or {}
    _require_values(model, _REQUIRED)
    if rope.get("enabled"):
        _require_values(rope, _REQUIRED_ROPE)
    tensors = data.get("ema_model_state_dict") or data["model_state_dict"]
    weights, vision = _rename_tensors(tensors, list(dataset["proprio_keys"]))
    shape = _infer_network_shape(model, dataset, weights)
    scales = {name: _concatenate_scales(data, dataset, [name]) for name in dataset["proprio_keys"]}
    scales[ACTIONS] = _concatenate_scales(data, dataset, dataset["action_keys"])
    encoder = model["global_cond_encoder"]["image_encoder_partial"]["model_name"]
    return UpstreamCheckpoint(shape, weights, scales, encoder, vision)


def _rename_tensors(
    tensors: dict[str, Tensor], states: list[str]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the transformer's tensors with our names, and the image encoder's unchanged."""
    weights = {}
    vision = {}
    for name, tensor in tensors.items():
        if name.startswith(_VISION_PREFIX):
            vision[name] = tensor
        elif name.startswith(_STATE_PREFIX):
            stream, _, suffix = name.removeprefix(_STATE_PREFIX).partition(".model.model.")
            weights[f"proprio.{states.index(stream)}.{suffix}"] = tensor
        elif name.endswith((".img_mean", ".img_std")):
            if not (tensor == 0.5).all():
                raise ValueError(f"{name} is not 0.5")
        else:
            weights[_translate_tensor_name(name.removeprefix("denoising_network."))] = tensor
    return weights, vision


def _translate_tensor_name(name: str) -> str:
    for upstream_prefix, prefix in _TENSOR_PREFIXES.items():
        if name.startswith(upstream_prefix):
            return prefix + name.removeprefix(upstream_prefix)
    return name


def _infer_network_shape(model: Any, dataset: Any, weights: dict[str, Tensor]) -> NetworkShape:
    network = model["denoising_network_partial"]
    rope = network.get("rope") or {}
    uses_time_encoding = bool(rope.get("enabled"))
    streams = dataset["output_data_meta"]
    states = dataset["proprio_keys"]
    slots = {name: streams[name]["length"] for name in (*dataset["image_keys"], *states)}
    if uses_time_encoding:
        patches = weights["spatial"].shape[1]
    else:
        frames = sum(slots[name] for name in dataset["image_keys"])
        patches = weights["image_position"].shape[1] // frames
    conditioning = network.get("diffusion_conditioning")
    if not conditioning:
        conditioning = "additive" if uses_time_encoding else "token"
    masks = model.get("use_temporal_validity_masks")
    return NetworkShape(
        action_dim=sum(streams[name]["shape"][0] for name in dataset["action_keys"]),
        proprio_dims={name: streams[name]["shape"][0] for name in states},
        cameras=dataset["image_keys"],
        observation_horizons=slots,
        feature_dim=weights["image_projector.0.weight"].shape[1],
        patch_grid=round(patches**0.5),
        horizon=model["action_length"],
        dim=network["hidden_dim"],
        layers=network["layer_num"],
        heads=network["head_num"],
        rotary_pairs=rope.get("rotary_pair_num") or 16,
        num_train_timesteps=model["noise_scheduler"]["train_step_num"],
        inference_steps=model["noise_scheduler"]["inference_step_num"],
        positional_encoding="time" if uses_time_encoding else "index",
        diffusion_conditioning=conditioning,
        use_validity_masks=uses_time_encoding if masks is None else masks,
        mask_self_attention=uses_time_encoding,
    )


def _concatenate_scales(data: Any, dataset: Any, streams: list[str]) -> Normalization:
    """Return the concatenated normalization of `streams`."""
    offsets = []
    scales = []
    for name in streams:
        metadata = dataset["output_data_meta"][name]
        if metadata["normalizer"] == "identity":
            offsets.append(torch.zeros(metadata["shape"][0]))
            scales.append(torch.ones(metadata["shape"][0]))
        else:
            stored = data["normalizer_state_dict"]
            offsets.append(stored[f"normalizers.{name}.offset"].flatten())
            scales.append(stored[f"normalizers.{name}.scale"].flatten())
    return _make_scale(torch.cat(offsets), torch.cat(scales))
