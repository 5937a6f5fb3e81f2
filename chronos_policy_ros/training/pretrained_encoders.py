"""The image encoders that a new model starts from."""

from pathlib import Path

from chronos_policy_ros.config.model import EncoderShape
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.model.policy import build_encoders
from chronos_policy_ros.model.vision.base import ImageEncoder
from chronos_policy_ros.model.vision.spatial_softmax import SpatialSoftmaxEncoder
from chronos_policy_ros.runtime.bundle.bundle import MANIFEST, Bundle
from chronos_policy_ros.sensors.camera.stream import ImageStream
from chronos_policy_ros.training.config import TrainingConfig
from chronos_policy_ros.training.export.bundle_writer import load_verified_policy


def load_initial_encoders(
    robot: Robot, settings: TrainingConfig
) -> tuple[EncoderShape, list[ImageEncoder]]:
    """Build encoders with pretrained weights, or load those of a `settings.pretrained` bundle."""
    sizes = {
        name: stream.size
        for name, stream in robot.observed_streams.items()
        if isinstance(stream, ImageStream)
    }
    if Path(settings.pretrained, MANIFEST).exists():
        return _load_bundle_encoders(Bundle.open(Path(settings.pretrained)), settings, sizes)
    if settings.hues and settings.encoder != "landmarks":
        raise ChronosError("--set: `hues` needs the `landmarks` encoder. Leave it or --preset out.")
    fields = settings.model_dump(include={"pretrained", "keypoints", "hues"})
    shape = EncoderShape(kind=settings.encoder, **fields)
    encoders = build_encoders(shape, list(sizes.values()))
    for encoder in encoders:
        if isinstance(encoder, SpatialSoftmaxEncoder):
            encoder.stages.load_pretrained(settings.pretrained)
    return shape, encoders


def _load_bundle_encoders(
    bundle: Bundle, settings: TrainingConfig, sizes: dict[str, tuple[int, int]]
) -> tuple[EncoderShape, list[ImageEncoder]]:
    manifest = bundle.manifest
    if manifest.encoder is None or manifest.encoder.kind != settings.encoder:
        raise ChronosError(
            f"{bundle.path} has no `{settings.encoder}` encoder. Name a bundle that this "
            "release trained with the same preset, or leave `pretrained` out."
        )
    for key in ("hues", "keypoints"):
        bundle_value = getattr(manifest.encoder, key)
        if key in settings.model_fields_set and getattr(settings, key) != bundle_value:
            raise ChronosError(
                f"--set: the encoder of {bundle.path} has {key}={bundle_value}, which cannot "
                f"change. Leave `{key}` or `pretrained` out."
            )
    bundle_sizes = dict(zip(manifest.network.cameras, manifest.image_sizes, strict=True))
    if list(bundle_sizes.items()) != list(sizes.items()):
        raise ChronosError(
            f"The cameras of {bundle.path} are {bundle_sizes}, and the robot file's are "
            f"{sizes}. Give them the same names, order and sizes, or leave `pretrained` out."
        )
    modules = load_verified_policy(bundle).encoders
    return manifest.encoder, [module for module in modules if isinstance(module, ImageEncoder)]
