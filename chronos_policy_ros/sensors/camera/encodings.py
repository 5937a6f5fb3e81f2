"""The pixel layouts of image encodings, and decoding of a raw Image message."""

from typing import Any, NamedTuple

import cv2
import numpy as np

from chronos_policy_ros.array_types import Array
from chronos_policy_ros.errors import ChronosError


class PixelLayout(NamedTuple):
    dtype: str
    channels: int
    to_rgb: int | None = None
    """OpenCV's conversion code. None for RGB and for single-channel images that are not Bayer."""


# OpenCV names a Bayer pattern by its second row.
_COLOURS = {
    "rgb": (3, None),
    "bgr": (3, cv2.COLOR_BGR2RGB),
    "rgba": (4, cv2.COLOR_RGBA2RGB),
    "bgra": (4, cv2.COLOR_BGRA2RGB),
    "mono": (1, None),
    "bayer_rggb": (1, cv2.COLOR_BayerBG2RGB),
    "bayer_bggr": (1, cv2.COLOR_BayerRG2RGB),
    "bayer_gbrg": (1, cv2.COLOR_BayerGR2RGB),
    "bayer_grbg": (1, cv2.COLOR_BayerGB2RGB),
}
PIXEL_LAYOUTS = {
    **{f"{name}8": PixelLayout("u1", *colour) for name, colour in _COLOURS.items()},
    **{f"{name}16": PixelLayout("u2", *colour) for name, colour in _COLOURS.items()},
    "yuv422": PixelLayout("u1", 2, cv2.COLOR_YUV2RGB_UYVY),
    "uyvy": PixelLayout("u1", 2, cv2.COLOR_YUV2RGB_UYVY),
    "yuv422_yuy2": PixelLayout("u1", 2, cv2.COLOR_YUV2RGB_YUY2),
    "yuyv": PixelLayout("u1", 2, cv2.COLOR_YUV2RGB_YUY2),
    "16uc1": PixelLayout("u2", 1),
    "32fc1": PixelLayout("f4", 1),
    "64fc1": PixelLayout("f8", 1),
}
# A luma plane followed by an interleaved chroma plane: the chroma subsampling and conversion code.
_SEMI_PLANAR = {
    "nv12": (2, cv2.COLOR_YUV2RGB_NV12),
    "nv21": (2, cv2.COLOR_YUV2RGB_NV21),
    "nv24": (1, cv2.COLOR_YUV2RGB_NV12),
}
# cv_bridge's default names, which give only the type of an OpenCV matrix.
_GENERIC_ENCODINGS = {
    "8uc1": "mono8",
    "8uc3": "{order}8",
    "8uc4": "{order}a8",
    "16uc3": "{order}16",
    "16uc4": "{order}a16",
}


class DecodedImage(NamedTuple):
    pixels: Array
    """Height x width x channels."""
    encoding: str
    """A key of `PIXEL_LAYOUTS`."""
    resolution: tuple[int, int]
    """The camera's width and height."""
    downscale: int = 1
    """The factor by which `pixels` is smaller than `resolution`."""


class StampedImage(NamedTuple):
    message: Any
    """The message that holds the image's stamp and frame_id."""
    image: DecodedImage


def normalize_encoding(encoding: str, channel_order: str) -> str:
    name = encoding.strip().lower()
    return _GENERIC_ENCODINGS.get(name, name).replace("{order}", channel_order)


def decode_raw_image(message: Any, channel_order: str) -> DecodedImage:
    encoding = normalize_encoding(message.encoding, channel_order)
    height, width = message.height, message.width
    if encoding in _SEMI_PLANAR:
        return DecodedImage(_decode_semi_planar(message, encoding), "rgb8", (width, height))
    if encoding not in PIXEL_LAYOUTS:
        raise ChronosError(
            f"images are encoded as '{message.encoding:.80}', which cannot be read. Set the driver "
            "to rgb8, bgr8, mono8, a Bayer pattern, yuyv, uyvy or nv12, or depth to 16UC1 or 32FC1."
        )
    layout = PIXEL_LAYOUTS[encoding]
    dtype = np.dtype(layout.dtype).newbyteorder(">" if message.is_bigendian else "<")
    row_bytes, step = width * layout.channels * dtype.itemsize, message.step
    # Custom publishers often leave `step` at 0, or give it in pixels.
    if step < row_bytes and len(message.data) == height * row_bytes:
        step = row_bytes
    if not 0 < height * row_bytes <= height * step <= len(message.data):
        raise _make_size_error(message)
    rows = message.data[: height * step].reshape(height, step)[:, :row_bytes]
    if dtype.itemsize > 1:
        rows = np.ascontiguousarray(rows).view(dtype).astype(layout.dtype)
    return DecodedImage(rows.reshape(height, width, layout.channels), encoding, (width, height))


def _decode_semi_planar(message: Any, encoding: str) -> Array:
    subsampling, conversion = _SEMI_PLANAR[encoding]
    height, width, data = message.height, message.width, message.data
    if height == 0 or width == 0 or height % 2 or width % 2:
        raise _make_size_error(message)
    # Drivers set `step` to the luma row's bytes, to the total bytes per image row, or to 0.
    stride, remainder = divmod(len(data), height + 2 * height // subsampling**2)
    if remainder or stride < width or message.step not in (0, stride, len(data) / height):
        raise _make_size_error(message)
    luma = data[: height * stride].reshape(height, stride)[:, :width]
    rows = data[height * stride :].reshape(height // subsampling, -1)
    chroma = rows[:, : 2 * width // subsampling].reshape(len(rows), width // subsampling, 2)
    # OpenCV converts only chroma that is subsampled by 2 on both axes.
    chroma = cv2.resize(chroma, (width // 2, height // 2), interpolation=cv2.INTER_AREA)
    return cv2.cvtColor(np.vstack([luma, chroma.reshape(-1, width)]), conversion)


def _make_size_error(message: Any) -> ChronosError:
    return ChronosError(
        f"a {message.width} x {message.height} image of {message.encoding} holds "
        f"{len(message.data)} bytes, in rows of {message.step}. Check the driver."
    )
