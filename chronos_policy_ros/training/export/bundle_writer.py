"""Write a bundle. It appears only once its graphs have matched torch on every reference case."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import torch
from safetensors.torch import save
from torch import Tensor

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.filesystem import lock_output_directory, stage_directory_entries
from chronos_policy_ros.model.policy import PolicyNetwork
from chronos_policy_ros.model.torch_backend import load_policy
from chronos_policy_ros.model.transformer import Observation
from chronos_policy_ros.runtime.backends.base import (
    FULL_PRECISION_TOLERANCE,
    compute_max_error,
    compute_rms,
    to_percent_of_range,
)
from chronos_policy_ros.runtime.backends.onnx_runtime import OnnxBackend
from chronos_policy_ros.runtime.bundle.bundle import (
    EPISODE_LIST,
    MANIFEST,
    REFERENCE,
    SCENES,
    WEIGHTS,
    Bundle,
    ReferenceCases,
    compute_sha256,
    make_damaged_file_error,
)
from chronos_policy_ros.runtime.bundle.manifest import VERSION, Manifest
from chronos_policy_ros.runtime.bundle.processing import flatten_inputs
from chronos_policy_ros.runtime.scene_check.reference import SceneReference, write_scenes
from chronos_policy_ros.training.export.onnx_graphs import Trace, export_policy_graphs
from chronos_policy_ros.training.export.quantization import select_precisions
from chronos_policy_ros.training.export.weight_packing import pack_graph_weights, pack_tensor
from chronos_policy_ros.training.run_directory import require_empty_directory


@torch.no_grad()
def export_bundle(
    policy: PolicyNetwork,
    manifest: Manifest,
    cases: ReferenceCases,
    output_directory: Path,
    scenes: Mapping[str, SceneReference] | None = None,
    episode_list: bytes = b"",
) -> Bundle:
    """Write a bundle, computing the expected actions of `cases`, whose timings should differ.

    `episode_list` is the content of `takes.json`. The caller locks `output_directory`.
    """
    policy = policy.cpu().float().eval()
    steps = manifest.network.inference_steps
    encoded = _encode_cases(policy, cases)
    expected = _predict_cases(policy, encoded, steps)
    cases = cases._replace(expected=expected)
    errors = {
        str(count): to_percent_of_range(
            compute_rms(_predict_cases(policy, encoded, count) - expected)
        )
        for count in (1, 2, 4, 8)
        if count < steps
    }
    record = {**manifest.record, "error_percent_by_steps": errors, "precision_error_percent": 0}
    manifest = manifest.model_copy(update={"version": VERSION, "reduced": {}, "record": record})
    # The manifest moves last, because it makes a directory a bundle.
    with stage_directory_entries(output_directory, last=MANIFEST) as directory:
        staged = Bundle(directory, manifest)
        for name, model in _trace_graphs(policy, manifest, cases).items():
            onnx.save(model, staged.get_graph_path(name))
        error = compute_max_error(OnnxBackend(staged, "cpu", torch.get_num_threads()), cases)
        if not error <= FULL_PRECISION_TOLERANCE:
            raise ChronosError(
                f"The exported graphs differ from torch by {error:.2g}, and "
                f"{FULL_PRECISION_TOLERANCE:g} is allowed. Upgrade torch, onnx and onnxruntime, "
                "and run the command again."
            )
        # An imported model has only random requests, which cannot validate a lower precision.
        if "imported" not in record:
            manifest = select_precisions(staged, cases, encoded._replace(expected=expected))
        for name in manifest.graphs:
            onnx.save(
                pack_graph_weights(onnx.load(staged.get_graph_path(name))),
                staged.get_graph_path(name),
            )
        weights = {name: pack_tensor(tensor) for name, tensor in policy.state_dict().items()}
        # `save_file` would report a full disk as a SafetensorError, and not as an OSError.
        (directory / WEIGHTS).write_bytes(save(weights))
        # The .npz files are zip archives, which have checksums of their own.
        checksums = {path.name: compute_sha256(path) for path in sorted(directory.iterdir())}
        manifest = manifest.model_copy(update={"sha256": checksums})
        if episode_list:
            (directory / EPISODE_LIST).write_bytes(episode_list)
        cases.save(directory / REFERENCE)
        if scenes:
            write_scenes(scenes, directory / SCENES)
        (directory / MANIFEST).write_text(manifest.model_dump_json(indent=1) + "\n")
    return Bundle(output_directory, manifest)


def export_stored_bundle(
    bundle: Bundle, output_directory: Path, steps: int | None = None
) -> Bundle:
    """Export `bundle` for this machine, with `steps` denoising steps if given."""
    shape = bundle.manifest.network
    if steps and steps > shape.num_train_timesteps:
        raise ChronosError(
            f"--steps is {steps}, but {bundle.path} was trained with num_train_timesteps="
            f"{shape.num_train_timesteps}. Use at most that."
        )
    shape = shape.model_copy(update={"inference_steps": steps or shape.inference_steps})
    modified = Bundle(bundle.path, bundle.manifest.model_copy(update={"network": shape}))
    path = bundle.path / EPISODE_LIST
    episode_list = path.read_bytes() if path.exists() else b""
    with lock_output_directory(output_directory):
        require_empty_directory(output_directory)
        load_verified_policy(bundle)
        policy = load_policy(modified)
        return export_bundle(
            policy,
            modified.manifest,
            bundle.load_cases(),
            output_directory,
            bundle.scenes,
            episode_list,
        )


@torch.no_grad()
def load_verified_policy(bundle: Bundle) -> PolicyNetwork:
    """Load the weights, and raise ChronosError unless they reproduce the reference cases.

    This detects damage in bundles of versions 1 and 2, which have no checksums.
    """
    policy, cases = load_policy(bundle), bundle.load_cases()
    actions = _predict_cases(policy, _encode_cases(policy, cases), policy.shape.inference_steps)
    if not compute_rms(actions - cases.expected) <= FULL_PRECISION_TOLERANCE:
        raise make_damaged_file_error(bundle.path / WEIGHTS)
    return policy


def _encode_cases(policy: PolicyNetwork, cases: ReferenceCases) -> ReferenceCases:
    """Return the cases with each image's features in place of its pixels."""
    if not policy.encoders:
        return cases
    inputs = dict(cases.inputs)
    for name in policy.shape.cameras:
        encoder = policy.get_encoder(name)
        observation = inputs[name]
        features = [encoder(torch.tensor(images).float()).numpy() for images in observation.values]
        inputs[name] = observation._replace(values=np.array(features))
    return cases._replace(inputs=inputs)


def _predict_cases(policy: PolicyNetwork, cases: ReferenceCases, steps: int) -> Floats:
    def predict_rows(rows: slice) -> Tensor:
        observed = {
            name: Observation(*(torch.tensor(part[rows]) for part in observation))
            for name, observation in cases.inputs.items()
        }
        times_s, noise = torch.tensor(cases.action_times_s[rows]), torch.tensor(cases.noise[rows])
        return policy.predict(observed, times_s, noise, steps)

    return np.concatenate([predict_rows(slice(i, i + 4)) for i in range(0, len(cases.noise), 4)])


def _trace_graphs(
    policy: PolicyNetwork, manifest: Manifest, cases: ReferenceCases
) -> dict[str, onnx.ModelProto]:
    shape, network = manifest.network, policy.network
    inputs = cases.get_inputs(0)
    # Cameras that share an encoder share its graph, so only one of them is traced.
    cameras = {graph: camera for camera, graph in manifest.encoder_graphs.items()}
    traces = {}
    for name, camera in cameras.items():
        encoder = policy.get_encoder(camera)
        pixels = torch.tensor(inputs[camera].values[:1])
        traces[name] = Trace(lambda image, encode=encoder: [encode(image.float())], [pixels])
    for index, camera in enumerate(shape.cameras):

        def project_features(features: Tensor, camera: str = camera) -> list[Tensor]:
            return network.project_frames(camera, features[None])

        features = torch.zeros(1, *shape.get_value_shape(camera))
        traces[f"frame_{index}"] = Trace(project_features, [features])
        encoded = [project_features(features)] * shape.get_slot_count(camera)
        inputs[camera] = inputs[camera]._replace(values=encoded)  # type: ignore[arg-type]
    example = flatten_inputs(shape, inputs, cases.action_times_s[0], cases.noise[0], None)
    return export_policy_graphs(policy, [torch.as_tensor(array) for array in example], traces)
