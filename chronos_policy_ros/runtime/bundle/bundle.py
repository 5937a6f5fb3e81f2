"""A model directory: its files, and its specification as a policy."""

import hashlib
import json
import zipfile
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import ValidationError

from chronos_policy_ros.array_types import Array, Floats
from chronos_policy_ros.config.base import format_validation_error
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.runtime.bundle.manifest import Manifest, Precision
from chronos_policy_ros.runtime.bundle.processing import NetworkInput
from chronos_policy_ros.runtime.compatibility import check_compatibility
from chronos_policy_ros.runtime.policy import PolicySpec
from chronos_policy_ros.runtime.scene_check.reference import SceneReference, read_scenes
from chronos_policy_ros.timing.units import to_ns

MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"
REFERENCE = "reference.npz"
SCENES = "scenes.npz"
EPISODE_LIST = "takes.json"
_MAX_MANIFEST_BYTES = 2**20
_READ_ERRORS = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error)


class ReferenceCases(NamedTuple):
    """Requests along the first axis, and the network's expected actions, in normalized units."""

    inputs: dict[str, NetworkInput]
    action_times_s: Floats
    noise: Floats
    expected: Floats

    def get_inputs(self, index: int) -> dict[str, NetworkInput]:
        """Return the inputs of the request at `index`."""
        return {
            name: NetworkInput(*(part[index] for part in observation))
            for name, observation in self.inputs.items()
        }

    def save(self, path: Path) -> None:
        arrays: dict[str, Array] = {
            "action_times_s": self.action_times_s,
            "noise": self.noise,
            "expected": self.expected,
        }
        for index, observation in enumerate(self.inputs.values()):
            arrays |= {f"{index}.{part}": array for part, array in observation._asdict().items()}
        np.savez_compressed(path, **arrays)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, bundle_path: Path) -> "Bundle":
        """Read the manifest and verify its checksums. Raise ChronosError if that fails."""
        path = bundle_path / MANIFEST
        try:
            with path.open("rb") as file:
                data = json.loads(file.read(_MAX_MANIFEST_BYTES))
            manifest = Manifest.model_validate(data)
        except OSError as error:
            raise ChronosError(
                f"No model at {bundle_path}: cannot read {MANIFEST} there ({error.strerror}). "
                "Name a directory made by `chronos train` or `chronos import`."
            ) from error
        except ValidationError as error:
            raise ChronosError(f"{path}: {format_validation_error(error, data)}") from error
        except (ValueError, RecursionError) as error:
            raise make_damaged_file_error(path) from error
        for name, expected in manifest.sha256.items():
            # A missing file is reported where it is needed: ONNX Runtime needs no weights file.
            if (bundle_path / name).is_file() and compute_sha256(bundle_path / name) != expected:
                raise make_damaged_file_error(bundle_path / name)
        return cls(bundle_path, manifest)

    def get_graph_path(self, name: str, precision: Precision | None = None) -> Path:
        return self.path / (f"{name}.{precision}.onnx" if precision else f"{name}.onnx")

    def load_cases(self) -> ReferenceCases:
        try:
            with np.load(self.path / REFERENCE) as arrays:
                inputs = {
                    name: NetworkInput(
                        *(arrays[f"{index}.{part}"] for part in NetworkInput._fields)
                    )
                    for index, name in enumerate(self.manifest.network.inputs)
                }
                return ReferenceCases(
                    inputs, arrays["action_times_s"], arrays["noise"], arrays["expected"]
                )
        except _READ_ERRORS as error:
            raise make_damaged_file_error(self.path / REFERENCE) from error

    @cached_property
    def scenes(self) -> dict[str, SceneReference]:
        """Each camera's reference scene. Empty for imported and version 1 bundles."""
        path = self.path / SCENES
        if not path.exists():
            return {}
        try:
            scenes = read_scenes(path)
        except _READ_ERRORS as error:
            raise make_damaged_file_error(path) from error
        if scenes.keys() != self.manifest.cameras.keys():
            raise make_damaged_file_error(path)
        return scenes

    @property
    def spec(self) -> PolicySpec:
        manifest = self.manifest
        if not manifest.streams:
            raise ChronosError(
                f"{self.path} names no streams: it was imported without a robot file. "
                "Import it again with --config."
            )
        return PolicySpec(
            name=str(self.path),
            streams=manifest.streams,
            sampling=manifest.sampling,
            arms=manifest.arms,
            action_period_ns=to_ns(manifest.action_period_s),
            horizon=manifest.network.horizon,
            schedule=manifest.schedule,
            max_start_delay_ns=to_ns(manifest.max_start_delay_s),
            noise_width=manifest.network.action_dim,
            scenes=self.scenes,
            failed_validation=manifest.failed_validation,
        )

    def check_matches(self, robot: Robot) -> None:
        check_compatibility(self.spec, robot)


def compute_sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def make_damaged_file_error(path: Path) -> ChronosError:
    return ChronosError(f"{path} is missing or damaged. Copy the whole model directory again.")
