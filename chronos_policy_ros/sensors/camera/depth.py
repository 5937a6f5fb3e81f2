"""Depth images: RVL decompression and conversion to RGB.

The scale is fixed, so a colour means the same distance in every image. It goes from red through
yellow to white as log depth decreases, since depth cameras are most precise at short range. Only
invalid pixels are black.

RVL repeats a count of invalid pixels, a count of valid pixels, and the valid pixels' deltas.
Each integer has 3 bits per nibble, lowest first, and a nibble's top bit is a continuation flag.
"""

from collections.abc import Callable

import numpy as np

from chronos_policy_ros.array_types import Array, Ints
from chronos_policy_ros.errors import ChronosError

_MAX_NIBBLES = 10


def decode_rvl(data: Array, pixel_count: int) -> Array:
    """Decode `pixel_count` uint16 pixels, with 0 for an invalid one."""
    integers = _decode_integers(data)
    is_delta, valid = np.zeros(len(integers), bool), np.zeros(pixel_count, bool)
    offset = filled = 0
    while filled < pixel_count:
        if offset + 2 > len(integers):
            raise _make_corruption_error()
        invalid_count, valid_count = integers[offset : offset + 2].tolist()
        is_delta[offset + 2 : offset + 2 + valid_count] = True
        valid[filled + invalid_count : filled + invalid_count + valid_count] = True
        offset += 2 + valid_count
        filled += invalid_count + valid_count
    if filled > pixel_count or offset > len(integers):
        raise _make_corruption_error()
    # Deltas are zigzag-encoded: the lowest bit is the sign.
    deltas = integers[is_delta]
    pixels = np.zeros(pixel_count, np.uint16)
    pixels[valid] = np.cumsum((deltas >> 1) ^ -(deltas & 1))
    return pixels


def _decode_integers(data: Array) -> Ints:
    # Nibbles fill little-endian 32-bit words from the top.
    octets = data[: len(data) // 4 * 4].reshape(-1, 4)[:, ::-1].ravel()
    nibbles = np.stack([octets >> 4, octets & 15], axis=1).ravel()
    ends = np.flatnonzero(nibbles < 8)
    lengths = np.diff(ends, prepend=-1)
    if len(ends) == 0 or lengths.max() > _MAX_NIBBLES:
        raise _make_corruption_error()
    integers: Ints = nibbles[ends].astype(np.int64)
    for shift in range(1, lengths.max()):
        longer = np.flatnonzero(lengths > shift)
        integers[longer] = integers[longer] << 3 | nibbles[ends[longer] - shift] & 7
    return integers


def _make_corruption_error() -> ChronosError:
    return ChronosError("an RVL depth image is damaged. Check the driver, or publish PNG.")


_FAR_LEVEL, _NEAR_LEVEL = 48, 3 * 255
_CHANNEL_STARTS = np.array([0, 255, 510])


def convert_depth_to_rgb(
    depth_m: Array, range_m: tuple[float, float], resize: Callable[[Array], Array]
) -> Array:
    """Resize `depth_m` [H, W] and map `range_m` (near, far) to uint8 colours.

    Pixels that are 0, negative, NaN or infinite are invalid, and excluded from the resize average.
    """
    valid = np.isfinite(depth_m) & (depth_m > 0)
    valid_fraction = resize(valid.astype(np.float32))
    total = resize(np.where(valid, depth_m, 0).astype(np.float32))
    measured = valid_fraction >= 0.5
    mean_m = total[measured] / valid_fraction[measured]
    near_m, far_m = range_m
    if len(mean_m) and (mean_m.min() > far_m or mean_m.max() < near_m):
        raise ChronosError(
            f"an image's depths are {mean_m.min():.3g} to {mean_m.max():.3g} m, all outside "
            f"`depth_m` ({near_m:g} to {far_m:g}). Correct that, or `depth_unit_m`."
        )
    levels = np.zeros(valid_fraction.shape)
    levels[measured] = np.interp(np.log(mean_m), np.log(range_m), (_NEAR_LEVEL, _FAR_LEVEL))
    pixels: Array = np.clip(levels.round()[..., None] - _CHANNEL_STARTS, 0, 255).astype(np.uint8)
    return pixels
