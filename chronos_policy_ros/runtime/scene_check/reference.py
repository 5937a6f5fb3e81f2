"""The reference frames and similarity thresholds that a bundle stores for each camera."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from chronos_policy_ros.array_types import Array


class SimilarityScores(NamedTuple):
    """A frame's scores against a camera's reference frames. Lower is less similar."""

    detail: float
    """The frame's own contrast, which is near 0 for a covered camera."""
    half_detail: float
    """The lowest contrast of any half of the frame, for a partly covered camera."""
    layout: float
    """The correlation of its edges with those of the best reference, up to 1."""
    parts: float
    """The mean correlation of its patches with their best match in any reference, up to 1."""
    colours: float
    """The overlap of its colour histogram with the best reference's under any lighting, up to 1."""
    overall: float
    """A weighted mean of the last three, which rejects a frame that barely passes each."""


class SceneReference(NamedTuple):
    references: Array
    """Downscaled frames of the training episodes, [frames, height, width, 3] in uint8."""
    thresholds: SimilarityScores
    """A frame that scores below any of these is rejected."""
    swap_margins: Mapping[str, float]
    """For each other camera, by how much its layout score may exceed this camera's."""


def write_scenes(scenes: Mapping[str, SceneReference], path: Path) -> None:
    arrays = {"cameras": np.array(list(scenes))}
    for index, scene in enumerate(scenes.values()):
        arrays[f"{index}.references"] = scene.references
        arrays[f"{index}.least"] = np.array(scene.thresholds)
        arrays[f"{index}.swap_lead"] = np.array(
            [scene.swap_margins.get(name, 0) for name in scenes]
        )
    np.savez_compressed(path, **arrays)  # type: ignore[arg-type]


def read_scenes(path: Path) -> dict[str, SceneReference]:
    """Read a file of `write_scenes`. Raise a ValueError if its arrays are malformed."""
    scenes = {}
    with np.load(path) as arrays:
        cameras = arrays["cameras"].tolist()
        for index, name in enumerate(cameras):
            references, limits = arrays[f"{index}.references"], arrays[f"{index}.least"]
            if references.dtype != np.uint8 or references.shape[3:] != (3,) or not references.size:
                raise ValueError(f"{name} has no reference frames")
            if limits.shape != (len(SimilarityScores._fields),) or not np.isfinite(limits).all():
                raise ValueError(f"{name} has no thresholds")
            margins = dict(zip(cameras, arrays[f"{index}.swap_lead"].tolist(), strict=True))
            del margins[name]
            scenes[name] = SceneReference(references, SimilarityScores(*limits.tolist()), margins)
    return scenes
