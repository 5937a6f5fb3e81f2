"""The image that shows a rejected camera's frame beside its most similar reference frame."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from chronos_policy_ros.array_types import Array
from chronos_policy_ros.paths import get_cache_directory

_WIDTH = 320
_CAPTION_HEIGHT = 24
_GAP = 4
_WHITE = (255, 255, 255)
_MAX_FILES = 20


class ImagePair(NamedTuple):
    camera: str
    current: Array
    reference: Array


def draw_comparison(pairs: Sequence[ImagePair]) -> Array:
    """Return an RGB image with one row per camera."""
    rows = []
    for camera, current, reference in pairs:
        size = _WIDTH, round(_WIDTH * current.shape[0] / current.shape[1])
        left = _draw_panel(current, size, f"{camera}: now")
        rows.append(np.hstack([left, _draw_panel(reference, size, "nearest in training")]))
    return np.vstack(rows)


def _draw_panel(frame: Array, size: tuple[int, int], caption: str) -> Array:
    borders = _CAPTION_HEIGHT, _GAP, _GAP, _GAP
    panel = cv2.copyMakeBorder(cv2.resize(frame, size), *borders, cv2.BORDER_CONSTANT, value=_WHITE)
    cv2.putText(
        panel, caption, (_GAP, 17), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (0, 0, 0), 1, cv2.LINE_AA
    )
    return panel


def save_comparison(image: Array) -> Path:
    """Replace this process's image file. Its name does not reveal the model of a blind trial."""
    directory = get_cache_directory("scenes")
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f"refused_{os.getpid()}.png"
    temporary_path = path.with_suffix(".tmp")
    temporary_path.write_bytes(cv2.imencode(".png", image[..., ::-1])[1].tobytes())
    temporary_path.replace(path)
    # Another server may be removing the same files.
    with suppress(OSError):
        for old_path in sorted(directory.glob("*.png"), key=os.path.getmtime)[:-_MAX_FILES]:
            old_path.unlink()
    return path
