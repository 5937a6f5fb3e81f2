"""The untrained paper-size model of the inference benchmarks."""

from pathlib import Path

import torch
from safetensors.torch import save

from chronos_policy_ros.benchmarks.eager_baseline import predict_cases
from chronos_policy_ros.config.model import EncoderShape, NetworkShape
from chronos_policy_ros.model.policy import PolicyNetwork
from chronos_policy_ros.model.vision.backbones import build_encoder
from chronos_policy_ros.runtime.bundle.bundle import REFERENCE, WEIGHTS, Bundle, ReferenceCases
from chronos_policy_ros.runtime.bundle.manifest import ACTIONS, Manifest, Normalization
from chronos_policy_ros.runtime.policy import TrainedStream
from chronos_policy_ros.sensors.camera.stream import ImageStream
from chronos_policy_ros.training.upstream.converter import make_random_cases

INFERENCE_STEPS = 8
IMAGE_SIDE_PX = 224
RANDOM_ENCODERS = {
    "landmarks": EncoderShape(kind="landmarks", keypoints=32),
    "resnet18": EncoderShape(
        kind="resnet18",
        config={"hidden_sizes": [64, 128, 256, 512], "depths": [2, 2, 2, 2], "layer_type": "basic"},
    ),
    "siglip2": EncoderShape(kind="siglip2", config={"image_size": 256, "vision_use_head": False}),
}
"""The architectures of the presets' encoders, which build with random weights and no download."""


def build_paper_model(
    encoder_shape: EncoderShape, cameras: int, forces: int
) -> tuple[PolicyNetwork, Manifest, ReferenceCases]:
    """Return a model with `cameras` cameras and `forces` force samples, and random requests."""
    torch.manual_seed(0)
    names = tuple(f"camera{index}" for index in range(cameras))
    states = {"pose": 10, "force": 6} if forces else {"pose": 10}
    shape = NetworkShape(
        action_dim=10,
        proprio_dims=states,
        cameras=names,
        observation_horizons={"force": forces or 1},
        inference_steps=INFERENCE_STEPS,
    )
    size = IMAGE_SIDE_PX, IMAGE_SIDE_PX
    encoder = build_encoder(encoder_shape, size)
    camera = TrainedStream(
        config=ImageStream(type="image", topic="/camera", size=size), max_age_s=0
    )
    manifest = Manifest(
        network=shape,
        scales={
            name: Normalization(offset=(0,) * width, scale=(1,) * width)
            for name, width in {**states, ACTIONS: 10}.items()
        },
        encoder=encoder.complete_shape(encoder_shape),
        inputs={name: (name,) for name in names},
        streams=dict.fromkeys(names, camera),
    )
    cases = make_random_cases(manifest)
    for name in names:
        cases.inputs[name].valid[:] = True
    return PolicyNetwork(shape, [encoder]).eval(), manifest, cases


def write_torch_bundle(
    policy: PolicyNetwork, manifest: Manifest, cases: ReferenceCases, directory: Path
) -> Bundle:
    """Write a bundle's weights, and its reference cases as the CPU computes them, but no graphs."""
    (directory / WEIGHTS).write_bytes(save(policy.state_dict()))
    expected = predict_cases(policy, cases, slice(None), "cpu")
    cases._replace(expected=expected.numpy()).save(directory / REFERENCE)
    return Bundle(directory, manifest)
