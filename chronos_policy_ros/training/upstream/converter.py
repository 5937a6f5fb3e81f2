"""Convert one of the authors' checkpoints to a bundle."""

import zipfile
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError

from chronos_policy_ros.config.base import format_validation_error
from chronos_policy_ros.config.model import EncoderShape, NetworkShape
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.filesystem import lock_output_directory
from chronos_policy_ros.model.policy import PolicyNetwork
from chronos_policy_ros.model.vision.backbones import build_encoder
from chronos_policy_ros.model.vision.base import ImageEncoder
from chronos_policy_ros.runtime.backends.base import run_case
from chronos_policy_ros.runtime.bundle.bundle import Bundle, ReferenceCases
from chronos_policy_ros.runtime.bundle.manifest import ACTIONS, Manifest
from chronos_policy_ros.runtime.bundle.processing import NetworkInput
from chronos_policy_ros.runtime.factory import load_backend
from chronos_policy_ros.runtime.policy import TrainedStream
from chronos_policy_ros.training.export.bundle_writer import export_bundle
from chronos_policy_ros.training.manifest_builder import build_trained_arms
from chronos_policy_ros.training.run_directory import require_empty_directory
from chronos_policy_ros.training.upstream.checkpoint_reader import (
    UpstreamCheckpoint,
    read_checkpoint,
)

# The sample timing of the authors' simulation.
_SPACING_S = {"image": 0.05, "state": 0.05, "force": 0.01}
_MAX_AGE_S = 0.05
_CASE_COUNT = 4


def import_checkpoint(path: Path, output_directory: Path, robot: Robot | None) -> Bundle:
    """Write the bundle. Without `robot` it has no streams, and can only be verified."""
    with lock_output_directory(output_directory):
        require_empty_directory(output_directory)
        policy, manifest = _convert_checkpoint(path, robot)
        return export_bundle(policy, manifest, make_random_cases(manifest), output_directory)


def _convert_checkpoint(path: Path, robot: Robot | None) -> tuple[PolicyNetwork, Manifest]:
    checkpoint = read_checkpoint(path)
    shape = checkpoint.shape
    fields: dict[str, Any] = {
        "network": shape,
        "scales": checkpoint.scales,
        "record": {"imported": path.name},
    }
    fields["schedule"] = "timed" if shape.positional_encoding == "time" else "request"
    encoders = []
    if robot:
        inputs = _match_streams(shape, robot)
        fields |= {
            "inputs": inputs,
            "streams": _build_trained_streams(robot, inputs),
            "arms": build_trained_arms(robot),
        }
        encoder_shape = EncoderShape(kind="siglip2", pretrained=checkpoint.encoder)
        encoders.append(_load_encoder(checkpoint, encoder_shape))
        fields["encoder"] = encoders[0].complete_shape(encoder_shape)
    _check_tensors(path, checkpoint)
    policy = PolicyNetwork(shape, encoders)
    policy.network.load_state_dict(checkpoint.weights)
    try:
        return policy, Manifest(**fields)
    except ValidationError as error:
        raise ChronosError(f"{path}: {format_validation_error(error, {})}") from error


def _check_tensors(path: Path, checkpoint: UpstreamCheckpoint) -> None:
    """Check the configured sizes against the tensors, before any memory is allocated."""
    with torch.device("meta"):
        network = PolicyNetwork(checkpoint.shape, []).network
    expected = {name: tensor.shape for name, tensor in network.state_dict().items()}
    actual = {name: getattr(tensor, "shape", None) for name, tensor in checkpoint.weights.items()}
    for name in expected | actual:
        if expected.get(name) != actual.get(name):
            raise ChronosError(
                f"{path}: the tensor {name} does not fit its configuration. Copy it again."
            )


def _sum_widths(robot: Robot, streams: list[str], *, camera: bool) -> int:
    """Return the total width of `streams`: the camera count, or else the number of values."""
    if camera:
        return len(streams)
    return sum(robot.streams[name].model_width for name in streams)


def _match_streams(shape: NetworkShape, robot: Robot) -> dict[str, tuple[str, ...]]:
    """Assign each input the stream of its name, then the next ones in order until it is full."""
    unused = {
        name: stream for name, stream in robot.observed_streams.items() if name not in shape.inputs
    }
    inputs = {}
    for name in shape.inputs:
        camera = name in shape.cameras
        width = shape.proprio_dims.get(name, 1)
        assigned = [name] if name in robot.observed_streams else []
        for other, stream in list(unused.items()):
            if stream.is_camera == camera and _sum_widths(robot, assigned, camera=camera) < width:
                assigned.append(other)
                del unused[other]
        if _sum_widths(robot, assigned, camera=camera) != width:
            requirement = "a camera" if camera else f"{width} numbers (a pose has 9, a wrench 6)"
            raise ChronosError(
                f"The checkpoint's '{name}' needs {requirement}, and the robot file's next "
                f"streams are {', '.join(assigned) or 'none'}. List observed streams in the order "
                f"{', '.join(shape.inputs)}."
            )
        inputs[name] = tuple(assigned)
    if robot.action_space.model_width != shape.action_dim:
        raise ChronosError(
            f"The checkpoint's actions have {shape.action_dim} numbers and the robot file's "
            f"{robot.action_space.model_width}. Correct each arm's `action` and `gripper`."
        )
    return inputs


def _build_trained_streams(
    robot: Robot, inputs: dict[str, tuple[str, ...]]
) -> dict[str, TrainedStream]:
    streams = {}
    for name in chain.from_iterable(inputs.values()):
        stream = robot.streams[name]
        if stream.is_camera and "size" not in stream.model_fields_set:
            raise ChronosError(
                f"streams.{name}: add the `size` of training. The authors' is [224, 224]."
            )
        if "spacing_s" not in stream.model_fields_set:
            stream = stream.model_copy(update={"spacing_s": _SPACING_S[stream.modality]})
        streams[name] = TrainedStream(config=stream, max_age_s=_MAX_AGE_S)
    return streams


def _load_encoder(checkpoint: UpstreamCheckpoint, shape: EncoderShape) -> ImageEncoder:
    """Load the pretrained encoder, with the checkpoint's fine-tuned weights if it has any."""
    encoder = build_encoder(shape, (0, 0))
    network = checkpoint.shape
    if (encoder.feature_dim, encoder.patch_grid) != (network.feature_dim, network.patch_grid):
        raise ChronosError(
            f"The checkpoint needs another feature shape than that of {shape.pretrained}. "
            "Import it without --config."
        )
    if not checkpoint.vision:
        return encoder
    for name, tensor in encoder.state_dict().items():
        suffix = "." + name.removeprefix("vision.").removeprefix("vision_model.")
        matches = [tuned for key, tuned in checkpoint.vision.items() if key.endswith(suffix)]
        if len(matches) != 1 or matches[0].shape != tensor.shape:
            raise ChronosError(f"The checkpoint's image encoder lacks {suffix[1:]}. Copy it again.")
        tensor.copy_(matches[0])
    return encoder


def make_random_cases(manifest: Manifest) -> ReferenceCases:
    """Return random requests, each with its own timing, for a model that comes without data."""
    rng = np.random.default_rng(0)
    shape = manifest.network
    inputs = {}
    sizes = dict(zip(shape.cameras, manifest.image_sizes, strict=True)) if manifest.encoder else {}
    for name in shape.inputs:
        slots = _CASE_COUNT, shape.get_slot_count(name)
        values: Any = rng.uniform(-1, 1, (*slots, *shape.get_value_shape(name))).astype(np.float32)
        if name in sizes:
            width, height = sizes[name]
            values = rng.integers(256, size=(*slots, height, width, 3), dtype=np.uint8)
        times_s = np.sort(rng.uniform(-0.5, 0, slots)).astype(np.float32)
        inputs[name] = NetworkInput(values, times_s, rng.random(slots) < 0.8)
    times_s = np.cumsum(rng.uniform(0.04, 0.06, (_CASE_COUNT, shape.horizon)), axis=1)
    noise = rng.standard_normal((_CASE_COUNT, shape.horizon, shape.action_dim), np.float32)
    return ReferenceCases(inputs, (times_s - times_s[:, :1]).astype(np.float32), noise, noise)


def verify_bundle(bundle: Bundle, path: Path) -> float:
    """Return the graphs' largest error on the requests in `path`, in normalized units."""
    manifest = bundle.manifest
    backend = load_backend(bundle, "cpu")
    try:
        with np.load(path) as file:
            origin_s = file["action_times"][:, :1]
            inputs = {}
            for name in manifest.network.inputs:
                values = file[f"obs.{name}"].astype(np.float32)
                if name in manifest.scales:
                    values = manifest.scales[name].normalize(values)
                times_s = (file[f"times.{name}"] - origin_s).astype(np.float32)
                inputs[name] = NetworkInput(values, times_s, file[f"valid.{name}"].astype(bool))
            action_times_s = (file["action_times"] - origin_s).astype(np.float32)
            expected = manifest.scales[ACTIONS].normalize(file["actions"])
            cases = ReferenceCases(
                inputs, action_times_s, file["noise"].astype(np.float32), expected
            )
        predictions = [run_case(backend, cases, index) for index in range(len(expected))]
        return float(np.abs(predictions - expected).max())
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise ChronosError(f"{path} holds no requests for this checkpoint: {error}") from error
