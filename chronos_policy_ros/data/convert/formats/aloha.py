"""Read ALOHA's HDF5 files, one for each episode. There are no timestamps.

Each has `action`, `observations/qpos` and `observations/images/CAMERA`, whose rows are RGB arrays
or JPEG buffers. The recorder passes RGB to OpenCV's encoder, so OpenCV's decoder returns RGB.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import h5py
import numpy as np

from chronos_policy_ros.array_types import Array, Ints
from chronos_policy_ros.data.convert.formats.base import (
    SourceDataset,
    SourceEpisode,
    classify_arrays,
    decode_image_buffer,
    iter_array_images,
    parse_episode_indices,
)

_RATE_HZ = 50.0
_STATE_KEY, _IMAGE_PREFIX = "observations/qpos", "observations/images/"
_TWO_ARM_WIDTHS = (14, 16)


@dataclass(frozen=True)
class _AlohaEpisode(SourceEpisode):
    path: Path

    def read_arrays(self, keys: Sequence[str]) -> tuple[Array | None, Mapping[str, Array]]:
        with h5py.File(self.path, "r", locking=False) as file:
            return None, {key: file[key][()] for key in keys}

    def read_images(self, camera: str, times_ns: Ints) -> Iterator[Array]:
        with h5py.File(self.path, "r", locking=False) as file:
            array = file[camera]
            row_count = min(len(array), len(times_ns))
            if array.ndim > 2:
                yield from iter_array_images(array, 0, row_count)
                return
            for row in range(row_count):
                image = decode_image_buffer(np.asarray(array[row]).tobytes())
                yield cv2.cvtColor(image, cv2.COLOR_RGB2BGR)


def open_aloha(paths: Sequence[Path]) -> SourceDataset | None:
    """Open the episode files `paths`. Return None if the first readable one has another layout."""
    for path in paths:
        with suppress(OSError), h5py.File(path, "r", locking=False) as file:
            return _build_dataset(file, paths) if _STATE_KEY in file else None
    return None


def _build_dataset(file: Any, paths: Sequence[Path]) -> SourceDataset:
    keys: list[str] = []
    file.visit(keys.append)
    arrays = {key: file[key] for key in keys if isinstance(file[key], h5py.Dataset)}
    cameras = [key for key in arrays if key.startswith(_IMAGE_PREFIX)]
    # Others, such as `compress_len`, are not time series.
    series = {
        key: array
        for key, array in arrays.items()
        if key not in cameras and ("action" in key or key.startswith("observations/"))
    }
    columns, _ = classify_arrays(series)
    if (width := len(columns[_STATE_KEY])) in _TWO_ARM_WIDTHS:
        joints = [*(f"joint_{number}" for number in range(1, width // 2)), "gripper"]
        names = [f"{side}_{joint}" for side in ("left", "right") for joint in joints]
        for key in columns.keys() & {_STATE_KEY, "action"}:
            # Mobile ALOHA's scripts append the base's velocities to the action.
            padded = names + [f"base_velocity_{i}" for i in range(len(columns[key]) - width)]
            columns[key] = [c._replace(name=padded[c.column_index]) for c in columns[key]]
    indices = parse_episode_indices([path.stem for path in paths])
    episodes = [
        _AlohaEpisode(path.name, index, "", path)
        for index, path in sorted(zip(indices, paths, strict=True))
    ]
    return SourceDataset("ALOHA HDF5", episodes, columns, cameras, _RATE_HZ, rate_is_assumed=True)
