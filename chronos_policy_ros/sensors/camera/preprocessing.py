"""Decoding, cropping and resizing of a camera message to the model's RGB input."""

import math
import re
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from chronos_policy_ros.array_types import Array
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.sensors.camera.compressed_image import (
    JPEG_DOWNSCALES,
    decode_compressed_image,
    is_image_file,
)
from chronos_policy_ros.sensors.camera.depth import convert_depth_to_rgb
from chronos_policy_ros.sensors.camera.encodings import (
    PIXEL_LAYOUTS,
    DecodedImage,
    StampedImage,
    decode_raw_image,
)
from chronos_policy_ros.sensors.camera.image_format import ImageFormat, ImageKind, ImageSettings
from chronos_policy_ros.serialization import VIDEO_TYPES

if TYPE_CHECKING:
    from chronos_policy_ros.sensors.camera.video import VideoDecoder

_INFRARED = re.compile(r"(?<![a-z])ir(?![a-z])|infra|thermal|amplitude|intensity|confidence", re.I)
_MILLIMETRE = 0.001
_DARK_BITS = 12


class ImageDecoder:
    """Decodes one camera's messages. Each must be passed in order to `decode` or to `skip`."""

    def __init__(self) -> None:
        self._video: VideoDecoder | None = None

    @property
    def missing_input(self) -> str:
        if self._video is None or self._video.has_image:
            return ""
        return "no video key frame has come yet. Wait, or reduce the encoder's `gop_size`."

    def decode(self, message: Any, stream: ImageSettings) -> StampedImage | None:
        """Return the next image, or None if a video needs more packets. Raise if invalid."""
        if message.__msgtype__ not in VIDEO_TYPES:
            return StampedImage(message, _decode_still_image(message, stream))
        if self._video is None:
            # PyAV takes a tenth of a second to import.
            from chronos_policy_ros.sensors.camera import video

            self._video = video.VideoDecoder()
        return self._video.decode(message)

    def skip(self, message: Any, stream: ImageSettings) -> None:
        """Process a message whose image is not needed, since later ones may depend on it."""
        if message.__msgtype__ in VIDEO_TYPES:
            with suppress(ChronosError):
                self.decode(message, stream)


def decode_raw_rgb(message: Any) -> Array:
    """Decode a raw 8-bit colour or grey image to full-size RGB."""
    return _to_three_channels(_convert_colour(decode_raw_image(message, "bgr")))


def _decode_still_image(message: Any, stream: ImageSettings) -> DecodedImage:
    try:
        if hasattr(message, "encoding"):
            # Some USB camera drivers pass MJPEG through under the name of a raw encoding.
            if not is_image_file(message.data):
                return decode_raw_image(message, stream.channel_order)
            message = SimpleNamespace(format=message.encoding, data=message.data)
        return decode_compressed_image(
            message, stream.channel_order, partial(_get_downscale, stream=stream)
        )
    except cv2.error as error:
        raise ChronosError(f"an image does not decode ({error.err}). Check the driver.") from error


def get_image_format(image: DecodedImage, stream: ImageSettings) -> ImageFormat:
    return ImageFormat(*image.resolution, _infer_kind(image, stream))


def preprocess_image(image: DecodedImage, stream: ImageSettings) -> Array:
    if _infer_kind(image, stream) == "depth":
        unit_m = _MILLIMETRE if image.pixels.dtype == np.uint16 else 1.0
        depth_m = image.pixels[..., 0] * np.float32(stream.depth_unit_m or unit_m)
        return convert_depth_to_rgb(
            depth_m, stream.depth_m, partial(crop_and_resize, stream=stream)
        )
    if image.pixels.dtype.kind == "f":
        raise ChronosError(
            f"images of {image.encoding.upper()} can be read only as depth. Publish mono8 or "
            "mono16, or set `kind: depth`."
        )
    if image.pixels.dtype == np.uint16:
        image = image._replace(pixels=_to_uint8(image.pixels, stream.bits))
    return _to_three_channels(crop_and_resize(_convert_colour(image), stream, image.downscale))


def crop_and_resize(pixels: Array, stream: ImageSettings, downscale: int = 1) -> Array:
    """Apply `stream.crop` and `stream.size` to `pixels`, already reduced by `downscale`."""
    if stream.crop:
        left, top, width, height = (edge // downscale for edge in stream.crop)
        if left + width > pixels.shape[1] or top + height > pixels.shape[0]:
            raise ChronosError(
                f"`crop` reaches outside the {pixels.shape[1] * downscale} x "
                f"{pixels.shape[0] * downscale} image. Correct it, or the camera's resolution."
            )
        pixels = pixels[top : top + height, left : left + width]
    # OpenCV's area interpolation is many times faster for a factor of 2 than for any other.
    while math.gcd(*pixels.shape[:2]) % 2 == 0 and _get_reduction(pixels.shape[1::-1], stream) >= 4:
        pixels = cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return cv2.resize(pixels, stream.size, interpolation=cv2.INTER_AREA)


def _infer_kind(image: DecodedImage, stream: ImageSettings) -> ImageKind:
    """Infer the kind. Both 16UC1 and mono16 can be depth or infrared, so the topic name decides."""
    layout = PIXEL_LAYOUTS[image.encoding]
    if layout.channels > 1 or layout.to_rgb is not None:
        return "colour"
    if layout.dtype == "u1":
        return "grey"
    if stream.kind in ("grey", "depth"):
        return stream.kind
    if _INFRARED.search(stream.topic.rpartition("depth/")[2]):
        return "grey"
    return "grey" if image.encoding == "mono16" and "depth" not in stream.topic else "depth"


def _to_uint8(pixels: Array, bits: int | None) -> Array:
    """Scale a `bits`-bit image to uint8. Some drivers use 16 bits, and some the lowest 10 or 12."""
    max_value = int(pixels[..., :3].max())
    if bits is None and 0 < max_value < 2**_DARK_BITS:
        raise ChronosError(
            f"a 16-bit image reaches only {max_value}, so it would be nearly black. Set `bits` to "
            "the sensor's bit depth (10, 12 or 16), or `kind: depth` for a depth image."
        )
    white_level = 2 ** (bits or 16) - 1
    if max_value > white_level:
        raise ChronosError(f"an image reaches {max_value}, beyond {bits} bits. Raise `bits`.")
    return cv2.convertScaleAbs(pixels, alpha=255 / white_level)


def _convert_colour(image: DecodedImage) -> Array:
    """Convert to RGB, or return a grey image unchanged."""
    layout = PIXEL_LAYOUTS[image.encoding]
    if layout.channels == 2 and image.pixels.shape[1] % 2:
        raise ChronosError(f"an image of {image.encoding} has an odd width. Check the driver.")
    return image.pixels if layout.to_rgb is None else cv2.cvtColor(image.pixels, layout.to_rgb)


def _to_three_channels(pixels: Array) -> Array:
    return pixels if pixels.shape[2:] == (3,) else cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)


def _get_reduction(size: tuple[int, ...], stream: ImageSettings) -> int:
    return min(size[0] // stream.size[0], size[1] // stream.size[1])


def _get_downscale(resolution: tuple[int, int], stream: ImageSettings) -> int:
    """Return the largest usable downscale factor. It makes JPEG decoding several times faster."""
    box = stream.crop or (0, 0, *resolution)
    limit = max(_get_reduction(box[2:], stream), 1)
    return max(
        factor for factor in JPEG_DOWNSCALES if factor <= limit and math.gcd(*box) % factor == 0
    )
