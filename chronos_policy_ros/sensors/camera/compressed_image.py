"""Decoding of a CompressedImage, according to the `format` string that image_transport writes.

That is "ENCODING; CODEC compressed STORED" or "ENCODING; compressedDepth CODEC". STORED is the
encoding that the image was converted to, and is empty if it was not converted. Other
publishers write only the codec.
"""

import io
import re
import struct
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from PIL import Image

from chronos_policy_ros.array_types import Array
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.sensors.camera.depth import decode_rvl
from chronos_policy_ros.sensors.camera.encodings import (
    PIXEL_LAYOUTS,
    DecodedImage,
    normalize_encoding,
)

_MAX_SIDE_LENGTH = 8192
JPEG_DOWNSCALES = (1, 2, 4, 8)
_JPEG_MAGIC = b"\xff\xd8"
_PNG_MAGIC = b"\x89PNG"
_JPEG_FLAGS = {
    1: cv2.IMREAD_COLOR,
    2: cv2.IMREAD_REDUCED_COLOR_2,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    8: cv2.IMREAD_REDUCED_COLOR_8,
}
_DEPTH_HEADER = struct.Struct("<iff")
_RVL_HEADER = struct.Struct("<II")
_STORED_ENCODING = re.compile(r"compressed +(\w+)")
# The encoding of OpenCV's decoder output, by dtype and channel count.
_DECODED_ENCODINGS = {
    ("uint8", 1): "mono8",
    ("uint8", 3): "bgr8",
    ("uint8", 4): "bgra8",
    ("uint16", 1): "16uc1",
    ("uint16", 3): "bgr16",
    ("uint16", 4): "bgra16",
    ("float32", 1): "32fc1",
}


def is_image_file(data: Array) -> bool:
    """Return whether `data` starts with a whole JPEG or PNG header, as no raw pixels do."""
    if not bytes(data[:4]).startswith((_JPEG_MAGIC, _PNG_MAGIC)):
        return False
    try:
        Image.open(io.BytesIO(data.data), formats=["JPEG", "PNG"])
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
    return True


def decode_compressed_image(
    message: Any, channel_order: str, get_downscale: Callable[[tuple[int, int]], int]
) -> DecodedImage:
    """Decode `message`. `get_downscale` maps a JPEG's (width, height) to a downscale factor."""
    data = np.asarray(message.data)
    original, _, compression = message.format.lower().partition(";")
    encoding = normalize_encoding(original, channel_order)
    if "compresseddepth" in compression or bytes(data[_DEPTH_HEADER.size :][:4]) == _PNG_MAGIC:
        return _decode_depth(message, encoding, rvl="rvl" in compression)
    if stored := _STORED_ENCODING.search(compression):
        encoding = _get_stored_encoding(encoding, normalize_encoding(stored[1], channel_order))
    elif original.startswith(("rgb", "bgr")) and "tiff" not in compression:
        # image_transport names STORED for every colour JPEG or PNG, so this is a standard file.
        encoding = ""
    if bytes(data[:2]) == _JPEG_MAGIC:
        return _decode_jpeg(message, encoding, get_downscale)
    _read_header(message, data)
    pixels = _decode_pixels(message, data, cv2.IMREAD_UNCHANGED)
    return DecodedImage(*_resolve_encoding(message, pixels, encoding), pixels.shape[1::-1])


def _get_stored_encoding(original: str, stored: str) -> str:
    """Return the stored encoding. Depth keeps its original one, so that 8-bit depth is rejected."""
    return original if original in ("16uc1", "32fc1") else stored


def _decode_jpeg(
    message: Any, encoding: str, get_downscale: Callable[[tuple[int, int]], int]
) -> DecodedImage:
    header = _read_header(message, message.data)
    if header is None:
        raise _make_decode_error(message)
    is_bayer = encoding.startswith("bayer")
    downscale = 1 if is_bayer else get_downscale(header.size)
    flags = _JPEG_FLAGS[downscale] | cv2.IMREAD_IGNORE_ORIENTATION
    if header.mode == "L":
        flags &= ~cv2.IMREAD_COLOR
    pixels = _decode_pixels(message, message.data, flags)
    return DecodedImage(*_resolve_encoding(message, pixels, encoding), header.size, downscale)


def _decode_depth(message: Any, encoding: str, *, rvl: bool) -> DecodedImage:
    data = np.asarray(message.data)
    if len(data) < _DEPTH_HEADER.size + _RVL_HEADER.size:
        raise _make_decode_error(message)
    _, numerator, offset = _DEPTH_HEADER.unpack_from(data.data)
    payload = data[_DEPTH_HEADER.size :]
    if rvl:
        width, height = _RVL_HEADER.unpack_from(payload.data)
        _check_size(width, height)
        pixels = decode_rvl(payload[_RVL_HEADER.size :], width * height).reshape(height, width, 1)
    else:
        _read_header(message, payload)
        pixels = _decode_pixels(message, payload, cv2.IMREAD_UNCHANGED)
    resolution = pixels.shape[1::-1]
    if pixels.dtype != np.uint16 or pixels.shape[2] != 1:
        raise _make_decode_error(message)
    if encoding in ("16uc1", "mono16"):
        return DecodedImage(pixels, "16uc1", resolution)
    if encoding != "32fc1":
        raise _make_decode_error(message)
    # Floats are stored as quantized inverse depth, with 0 for an invalid pixel.
    depth_m = np.zeros(pixels.shape, np.float32)
    inverse = pixels.astype(np.float32) - offset
    np.divide(numerator, inverse, out=depth_m, where=(pixels > 0) & (inverse > 0))
    return DecodedImage(depth_m, encoding, resolution)


def _resolve_encoding(message: Any, pixels: Array, encoding: str) -> tuple[Array, str]:
    """Return the pixels and their encoding. Some codecs store Bayer data as 3 equal channels."""
    if encoding.startswith("bayer") and pixels.shape[2] > 1 and (pixels == pixels[..., :1]).all():
        pixels = pixels[..., :1]
    return pixels, _infer_encoding(message, pixels, encoding)


def _infer_encoding(message: Any, pixels: Array, declared: str) -> str:
    """Return `declared` if `pixels` match that encoding, and otherwise the codec's encoding."""
    decoded = _DECODED_ENCODINGS.get((pixels.dtype.name, pixels.shape[2]))
    if decoded is None:
        raise _make_decode_error(message)
    if declared not in PIXEL_LAYOUTS:
        return decoded
    layout = PIXEL_LAYOUTS[declared]
    if layout.channels == 1 and pixels.shape[2] > 1:
        # The driver demosaiced or colourized the image before compressing it.
        return decoded
    if np.dtype(layout.dtype).itemsize > pixels.itemsize:
        raise ChronosError(
            f"images of format '{message.format:.80}' were truncated to {8 * pixels.itemsize} "
            "bits. Use the raw topic, PNG, or for depth the compressedDepth topic."
        )
    if layout.channels == pixels.shape[2] and layout.dtype == pixels.dtype:
        return declared
    if layout.channels == 4 and decoded.startswith("bgr"):
        return declared.replace("a", "")
    if declared.startswith("bayer"):
        raise _make_decode_error(message)
    return decoded


def _read_header(message: Any, data: Array) -> Image.Image | None:
    """Read a JPEG's or PNG's size and mode. Reject an oversized image before it is allocated."""
    try:
        header = Image.open(io.BytesIO(data.data), formats=["JPEG", "PNG"])
    except Image.DecompressionBombError as error:
        raise _make_decode_error(message) from error
    except OSError:
        return None
    _check_size(*header.size)
    return header


def _decode_pixels(message: Any, data: Array, flags: int) -> Array:
    pixels = cv2.imdecode(data, flags) if data.size else None
    if pixels is None:
        raise _make_decode_error(message)
    return np.atleast_3d(pixels)


def _check_size(width: int, height: int) -> None:
    if min(width, height) < 1 or max(width, height) > _MAX_SIDE_LENGTH:
        raise ChronosError(
            f"an image is {width} x {height}, and a side must have 1 to {_MAX_SIDE_LENGTH} "
            "pixels. Check the driver."
        )


def _make_decode_error(message: Any) -> ChronosError:
    return ChronosError(
        f"an image of format '{message.format:.80}' does not decode. Use the raw topic, or "
        "publish JPEG, PNG or compressedDepth."
    )
