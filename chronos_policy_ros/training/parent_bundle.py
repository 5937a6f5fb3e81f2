"""The parent bundle of a fine-tuning run, and the settings that match it."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.runtime.bundle.bundle import Bundle
from chronos_policy_ros.runtime.bundle.manifest import Manifest
from chronos_policy_ros.training.config import PRESETS, TrainingConfig, apply_overrides

_PRESET_BY_ENCODER = {"resnet18": "middle", "siglip2": "paper"}
_FIXED_BY_MANIFEST = {
    "action_period_s",
    "actions_from_state",
    "history",
    "max_start_delay_s",
    "schedule",
}
_ONLY_FOR_A_NEW_MODEL = {"encoder", "forces_per_token", "hues", "keypoints", "pretrained"}
_INHERITED = ("timing", "augment", "hide_old_frames", "hide_old_states", "check_labels")
_LEARNING_RATE_SCALE = 0.5
_WARMUP_STEPS = 30
# With up to _PIXELS pixels in a request, _STEPS steps and the export take two cores five minutes.
_STEPS, _PIXELS = 850, 3 * 96 * 96
_MIN_STEPS = 200


def open_parent(bundle_path: Path, robot: Robot) -> Bundle:
    """Open the bundle. Raise ChronosError if `robot` gives its inputs or labels another meaning."""
    bundle = Bundle.open(bundle_path)
    bundle.check_matches(robot)
    if mismatch := _find_mismatch(bundle.manifest, robot):
        raise ChronosError(f"{bundle_path} cannot be trained on: {mismatch}. Train without --from.")
    return bundle


def _find_mismatch(manifest: Manifest, robot: Robot) -> str | None:
    if manifest.encoder is None or any(s != (n,) for n, s in manifest.inputs.items()):
        return "it was imported with inputs that are not one for each stream"
    for name, arm in robot.arms.items():
        if arm.measured_labels != manifest.arms[name].measured_labels:
            return f"the labels of '{name}' are commands in one and measured in the other"
    for name, trained in manifest.streams.items():
        if robot.streams[name].needs_negation(trained.config):
            return f"it was trained on '{name}' with the opposite sign"
    return None


def select_parent_streams(parent: Bundle, robot: Robot) -> Robot:
    """Return `robot`, observing only the streams that `parent` has."""
    streams = {
        name: stream.model_copy(update={"observe": name in parent.manifest.streams})
        for name, stream in robot.streams.items()
    }
    return robot.model_copy(update={"streams": streams})


def make_finetuning_config(parent: Bundle, assignments: Sequence[str] = ()) -> TrainingConfig:
    """Return settings for a short run at a lower learning rate, with `key=value` overrides."""
    manifest = parent.manifest
    assert manifest.encoder
    fixed = manifest.network.model_dump(include=set(TrainingConfig.model_fields))
    fixed |= manifest.model_dump(include=_FIXED_BY_MANIFEST)
    if manifest.network.states_see_actions:
        fixed["draws"] = 1
    keys = [assignment.partition("=")[0] for assignment in assignments]
    for key in keys:
        if key in fixed or key in _ONLY_FOR_A_NEW_MODEL:
            raise ChronosError(
                f"--set: `{key}` is fixed by {parent.path}. Leave out either it or --from."
            )
    values: dict[str, Any] = dict(PRESETS[_PRESET_BY_ENCODER.get(manifest.encoder.kind, "small")])
    recorded = manifest.record.get("settings", {})
    values |= {key: recorded[key] for key in _INHERITED if key in recorded}
    values |= {
        "learning_rate": _LEARNING_RATE_SCALE * TrainingConfig.model_validate(values).learning_rate,
        "warmup_steps": _WARMUP_STEPS,
        "steps": None if "epochs" in keys else _compute_step_count(manifest),
    }
    return apply_overrides(values | fixed, assignments)


def _compute_step_count(manifest: Manifest) -> int:
    cameras = zip(manifest.network.cameras, manifest.image_sizes, strict=True)
    pixels = sum(manifest.network.get_slot_count(name) * math.prod(size) for name, size in cameras)
    return max(round(_STEPS * min(_PIXELS / pixels, 1)), _MIN_STEPS)
