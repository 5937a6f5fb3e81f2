"""A camera's image format, and the stream settings that preprocessing reads."""

import re
from typing import Literal, NamedTuple, Protocol, cast

ImageKind = Literal["colour", "grey", "depth"]
_LABEL = re.compile(r" \[(\d+) x (\d+) (colour|grey|depth)\]$")
_ASPECT_TOLERANCE = 0.01
"""Lets 848 x 480 match 1280 x 720."""


class ImageFormat(NamedTuple):
    width: int
    height: int
    kind: ImageKind

    def __str__(self) -> str:
        return f"{self.width} x {self.height} {self.kind}"

    @property
    def label(self) -> str:
        """The suffix that carries the format in a camera's frame_id."""
        return f" [{self}]"

    def matches(self, other: "ImageFormat", *, cropped: bool) -> bool:
        """Compare aspect ratio and kind. If `cropped`, compare resolution: a crop is in pixels."""
        if cropped or self.kind != other.kind:
            return self == other
        aspect_ratio = self.width * other.height / (self.height * other.width)
        return abs(aspect_ratio - 1) <= _ASPECT_TOLERANCE


def parse_image_format(frame: str) -> ImageFormat | None:
    """Parse the format label at the end of `frame`, or return None if there is none."""
    match = _LABEL.search(frame)
    return ImageFormat(int(match[1]), int(match[2]), cast(ImageKind, match[3])) if match else None


class ImageSettings(Protocol):
    """The keys of a camera stream that decoding reads."""

    topic: str
    size: tuple[int, int]
    crop: tuple[int, int, int, int] | None
    kind: ImageKind | None
    channel_order: Literal["bgr", "rgb"]
    bits: int | None
    depth_m: tuple[float, float]
    depth_unit_m: float | None
