"""Read robomimic HDF5 files, which MimicGen, DexMimicGen and LIBERO also write.

Each `data/demo_N` has `actions`, and its observations in `obs`. There are no timestamps.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py

from chronos_policy_ros.array_types import Array, Ints
from chronos_policy_ros.data.convert.formats.base import (
    SourceDataset,
    SourceEpisode,
    classify_arrays,
    iter_array_images,
    parse_episode_indices,
)
from chronos_policy_ros.errors import ChronosError

_ROBOSUITE_HZ = 20.0


@dataclass(frozen=True)
class _RobomimicEpisode(SourceEpisode):
    path: Path

    def read_arrays(self, keys: Sequence[str]) -> tuple[Array | None, Mapping[str, Array]]:
        with _open_file(self.path) as file:
            return None, {key: self._get_array(file, key)[()] for key in keys}

    def read_images(self, camera: str, times_ns: Ints) -> Iterator[Array]:
        with _open_file(self.path) as file:
            array = self._get_array(file, camera)
            yield from iter_array_images(array, 0, min(len(array), len(times_ns)))

    def _get_array(self, file: Any, key: str) -> Any:
        demo = file["data"][self.name]
        return demo["obs"][key] if key in demo["obs"] else demo[key]


def open_robomimic(path: Path) -> SourceDataset:
    with _open_file(path) as file:
        data = file["data"]
        # Sort by length first, so that demo_2 comes before demo_10.
        names = sorted(data, key=lambda name: (len(name), name))
        demos_with_observations = (data[name] for name in names if "obs" in data[name])
        if (demo := next(demos_with_observations, None)) is None:
            raise ChronosError(
                f"{path} has no observations. Render them from its simulator states with "
                "robomimic's dataset_states_to_obs.py and --camera_names."
            )
        arrays = {key: demo[key] for key in demo if key.startswith("action")} | dict(demo["obs"])
        columns, cameras = classify_arrays(
            {key: array for key, array in arrays.items() if isinstance(array, h5py.Dataset)}
        )
        settings = json.loads(data.attrs.get("env_args", "{}")).get("env_kwargs", {})
        # LIBERO stores the task of the whole file.
        prompt = str(
            json.loads(data.attrs.get("problem_info", "{}")).get("language_instruction", "")
        )
    indices = zip(names, parse_episode_indices(names), strict=True)
    return SourceDataset(
        "robomimic HDF5",
        [_RobomimicEpisode(name, index, prompt, path) for name, index in indices],
        columns,
        cameras,
        float(settings.get("control_freq", _ROBOSUITE_HZ)),
        rate_is_assumed="control_freq" not in settings,
    )


def _open_file(path: Path) -> Any:
    return h5py.File(path, "r", locking=False)
