"""Read Zarr replay buffers of Diffusion Policy and UMI, from a directory or a zip file.

The arrays in `data` concatenate all episodes, and `meta/episode_ends` delimits them. Diffusion
Policy's recorder stores videos next to the store, as `videos/EPISODE/CAMERA.mp4`.
"""

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import imagecodecs
import numcodecs
import zarr
from numcodecs.abc import Codec

from chronos_policy_ros.array_types import Array, Ints
from chronos_policy_ros.data.convert.formats.base import (
    BadEpisodeError,
    SourceDataset,
    SourceEpisode,
    classify_arrays,
    iter_array_images,
)
from chronos_policy_ros.data.convert.formats.video import VideoSegment, iter_video_images
from chronos_policy_ros.errors import ChronosError

# Neither project stores its rate. UMI keeps every frame of a GoPro.
_UMI_HZ = 60_000 / 1001
_DIFFUSION_POLICY_HZ = 10.0
_IMAGE_CODECS = ("jpegxl", "jpeg2k", "jpeg", "png", "webp", "avif")


class _DecodingCodec(Codec):  # type: ignore[misc]
    """Decodes only. Stored settings are those of older encoders, and decoding needs none."""

    def __init__(self, **_settings: Any) -> None:
        pass

    def encode(self, buf: Any) -> Any:
        raise NotImplementedError("a source is never written")

    def decode(self, buf: Any, out: Any = None) -> Any:
        decode = getattr(imagecodecs, self.codec_id.removeprefix("imagecodecs_") + "_decode")
        return numcodecs.compat.ndarray_copy(decode(buf), out)


class _RefusedPickle(_DecodingCodec):
    """Replaces the pickle codec, which would execute code from a downloaded store."""

    codec_id = "pickle"

    def decode(self, buf: Any, out: Any = None) -> Any:
        raise BadEpisodeError("an array is pickled. Store it as plain numbers")


@dataclass(frozen=True)
class _ZarrEpisode(SourceEpisode):
    store: Path
    start: int
    stop: int
    videos: Path

    def read_arrays(self, keys: Sequence[str]) -> tuple[Array | None, Mapping[str, Array]]:
        arrays = _open_arrays(self.store)
        stamps = self._read_rows("timestamp") if "timestamp" in arrays else None
        return stamps, {key: self._read_rows(key) for key in keys}

    def read_images(self, camera: str, times_ns: Ints) -> Iterator[Array]:
        arrays = _open_arrays(self.store)
        if camera in arrays:
            return iter_array_images(arrays[camera], self.start, self.stop)
        segment = VideoSegment(self.videos / f"{camera.removeprefix('camera_')}.mp4")
        return iter_video_images(segment, times_ns - times_ns[0])

    def _read_rows(self, key: str) -> Array:
        array = _open_arrays(self.store)[key]
        if self.store.is_dir() and (self.store / array.path / ".zarray").is_file():
            self._require_chunks(array)
        rows: Array = array[self.start : self.stop]
        if len(rows) != self.stop - self.start:
            raise BadEpisodeError(f"{key} ends before the episode does")
        return rows

    def _require_chunks(self, array: Any) -> None:
        """Raise if a chunk is missing: Zarr would read it as zeros, which resemble a valid pose."""
        directory, suffix = self.store / array.path, ".0" * (array.ndim - 1)
        for chunk in range(self.start // array.chunks[0], (self.stop - 1) // array.chunks[0] + 1):
            absent = not any((directory / f"{chunk}{ending}").exists() for ending in (suffix, ""))
            # A writer may omit an all-zero chunk, which is plausible for a gripper column.
            if absent and array.ndim > 1 and array.shape[1] > 1:
                raise BadEpisodeError(f"chunk {chunk} of {directory} is missing")


def open_replay_buffer(store: Path) -> SourceDataset:
    _open_arrays.cache_clear()
    columns, cameras = classify_arrays(_open_arrays(store))
    has_timestamps = columns.pop("timestamp", None) is not None
    videos = store.parent / "videos"
    if not cameras:
        cameras = sorted({f"camera_{path.stem}" for path in videos.glob("*/*.mp4")})
    ends = [0, *_open_root(store)["meta/episode_ends"][:].tolist()]
    if ends != sorted(ends):
        raise ChronosError(f"{store}: meta/episode_ends does not increase. Write the store again.")
    episodes = [
        _ZarrEpisode(f"episode {index}", index, "", store, start, stop, videos / str(index))
        for index, (start, stop) in enumerate(pairwise(ends))
    ]
    is_umi = "robot0_eef_rot_axis_angle" in columns
    return SourceDataset(
        "UMI Zarr" if is_umi else "Diffusion Policy Zarr",
        episodes,
        columns,
        cameras,
        _UMI_HZ if is_umi else _DIFFUSION_POLICY_HZ,
        rate_is_assumed=not has_timestamps,
        handheld=is_umi,
    )


def _open_root(store: Path) -> Any:
    numcodecs.register_codec(_RefusedPickle)
    for name in _IMAGE_CODECS:
        numcodecs.register_codec(type(name, (_DecodingCodec,), {"codec_id": f"imagecodecs_{name}"}))
    if store.is_dir():
        return zarr.open_group(store, mode="r")
    # A zipped directory has the store one level down.
    with zipfile.ZipFile(store) as archive:
        groups = [name for name in archive.namelist() if name.endswith((".zgroup", "zarr.json"))]
    root_path = min(groups, key=lambda name: name.count("/")).rpartition("/")[0]
    return zarr.open_group(zarr.storage.ZipStore(store, mode="r"), path=root_path, mode="r")


@lru_cache(maxsize=1)
def _open_arrays(store: Path) -> dict[str, Any]:
    def walk_group(group: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        for name, array in group.arrays():
            yield prefix + name, array
        for name, child in group.groups():
            yield from walk_group(child, f"{prefix}{name}.")

    return dict(sorted(walk_group(_open_root(store)["data"], ""), key=lambda pair: pair[0]))
