"""Camera streams: Image, CompressedImage, and video in FFMPEGPacket or CompressedVideo.

OpenCV is imported with the first decoder, so a process that only reads the robot file skips it.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from chronos_policy_ros import serialization
from chronos_policy_ros.array_types import Array, Floats
from chronos_policy_ros.config.base import Count, Positive, Section, validate_range
from chronos_policy_ros.config.streams import (
    Decoder,
    Index,
    Reading,
    Seconds,
    Stream,
    StreamProposal,
    TopicMessages,
)
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.sensors.camera.image_format import (
    ImageFormat,
    ImageKind,
    parse_image_format,
)

if TYPE_CHECKING:
    from chronos_policy_ros.sensors.camera.encodings import DecodedImage, StampedImage

_MESSAGE_TYPES = {
    "image": "sensor_msgs/msg/Image",
    "compressed_image": "sensor_msgs/msg/CompressedImage",
    "ffmpeg_packet": serialization.FFMPEG_PACKET,
    "compressed_video": serialization.COMPRESSED_VIDEO,
}
CAMERA_TYPE_NAMES = {message_type: name for name, message_type in _MESSAGE_TYPES.items()}
"""A camera stream's `type`, by message type."""
_TRANSPORT_SUFFIX = re.compile(r"/(compressed|compressedDepth|zstd|ffmpeg|foxglove)$")
SideLength = Annotated[Count, Field(ge=8, le=8192)]


class CameraDevice(Section):
    """A camera that this stack opens and publishes itself."""

    path: str
    size: tuple[SideLength, SideLength] | None = None
    rate_hz: Annotated[Positive, Field(le=500)] | None = None


class ImageStream(Stream):
    type: Literal["image", "compressed_image", "ffmpeg_packet", "compressed_video"]
    size: tuple[SideLength, SideLength] = (96, 96)
    crop: tuple[Index, Index, SideLength, SideLength] | None = None
    resolution: tuple[Annotated[Count, Field(ge=1)], Annotated[Count, Field(ge=1)]] | None = None
    kind: ImageKind | None = None
    channel_order: Literal["bgr", "rgb"] = "bgr"
    bits: Annotated[Count, Field(ge=8, le=16)] | None = None
    depth_m: Annotated[tuple[Positive, Positive], AfterValidator(validate_range)] = (0.05, 10.0)
    depth_unit_m: Positive | None = None
    device: CameraDevice | None = None
    spacing_s: Seconds = 0.3
    max_age_s: Seconds = 0.5

    message_types = (_MESSAGE_TYPES["image"], _MESSAGE_TYPES["compressed_image"])
    measures = "image"
    modality = "image"
    compatibility_keys = ("size", "crop", "depth_m")
    decoding_keys = (
        *compatibility_keys,
        "resolution",
        "kind",
        "channel_order",
        "bits",
        "depth_unit_m",
    )

    @model_validator(mode="after")
    def _validate_device(self) -> "ImageStream":
        if self.device and self.type != "image":
            raise ValueError("a device publishes raw images. Set `type: image`.")
        return self

    @property
    def message_type(self) -> str:
        return _MESSAGE_TYPES[self.type]

    @property
    def value_shape(self) -> tuple[int, ...]:
        width, height = self.size
        return height, width, 3

    @property
    def opens_device(self) -> bool:
        return self.device is not None

    def decoder(self) -> Decoder:
        return _CameraDecoder(self)

    def validate_value(self, value: Array) -> Array:
        from chronos_policy_ros.sensors.camera.encodings import DecodedImage
        from chronos_policy_ros.sensors.camera.preprocessing import preprocess_image

        if self.kind == "depth":
            if value.ndim != 2 or not (value.dtype == np.uint16 or value.dtype.kind == "f"):
                raise ChronosError("give a full-size uint16 or float depth image, height x width.")
            image = DecodedImage(value[..., None], "16uc1", value.shape[::-1])
        elif value.dtype == np.uint8 and value.shape[2:] == (3,):
            image = DecodedImage(value, "rgb8", value.shape[1::-1])
        else:
            raise ChronosError("give a full-size RGB image of uint8, height x width x 3.")
        if value.size == 0:
            raise ChronosError("the image is empty. Give a full-size one.")
        if error := self._get_format_error(ImageFormat(*image.resolution, self.kind or "colour")):
            raise ChronosError(error)
        return preprocess_image(image, self)

    def as_trained(
        self, frame: str = "", values: Floats | None = None, wrapped: Collection[int] = ()
    ) -> Stream:
        parsed = parse_image_format(frame)
        if parsed is None:
            return self
        return self.model_copy(update={"resolution": parsed[:2], "kind": parsed.kind})

    def get_mixed_frames_error(self, frames: Sequence[str]) -> str:
        formats = sorted(
            {image_format for frame in frames if (image_format := parse_image_format(frame))}
        )
        if all(self.is_same_format(formats[0], image_format) for image_format in formats):
            return ""
        first = formats[0]
        return (
            f"its resolution or kind changes between episodes ({', '.join(map(str, formats))}). "
            f"Choose one, as with `resolution: [{first.width}, {first.height}]` and `kind: "
            f"{first.kind}`, and episodes with any other are excluded."
        )

    def get_frame_error(self, trained_frame: str, frame: str) -> str:
        image_format = parse_image_format(frame)
        if image_format is None:
            return ""
        if image_format.kind == "depth" and self.kind is None:
            return "it gives depth, but training had colour or grey. Name that camera, or retrain."
        return self._get_format_error(image_format)

    def is_same_format(self, first: ImageFormat, other: ImageFormat) -> bool:
        return first.matches(other, cropped=self.crop is not None)

    def get_expected_format(self, actual: ImageFormat) -> ImageFormat:
        """Return the format that `resolution` and `kind` specify, defaulting to `actual`."""
        width, height = self.resolution or (actual.width, actual.height)
        return ImageFormat(width, height, self.kind or actual.kind)

    def _get_format_error(self, image_format: ImageFormat) -> str:
        trained = self.get_expected_format(image_format)
        if self.is_same_format(trained, image_format):
            return ""
        return (
            f"its images are {image_format}, but training had {trained}. Restore the camera's "
            "resolution and format, or retrain."
        )

    @classmethod
    def drafts(cls, topic: str, topics: Mapping[str, TopicMessages]) -> Iterator[StreamProposal]:
        """Yield one stream per camera, from the first of its transports that can be decoded."""
        camera = _TRANSPORT_SUFFIX.sub("", topic)
        for other in sorted(name for name in topics if _TRANSPORT_SUFFIX.sub("", name) == camera):
            if other < topic and _propose_stream(other, topics[other]).keys:
                return
        yield _propose_stream(topic, topics[topic])


class VideoStream(ImageStream):
    message_types = serialization.VIDEO_TYPES
    # By default, x264 and x265 send a key frame every 250 frames.
    autoconfig_message_count = 270


def _propose_stream(topic: str, topic_messages: TopicMessages) -> StreamProposal:
    """Propose a stream that decodes the topic's first image, or give the reason for skipping it."""
    from chronos_policy_ros.sensors.camera.preprocessing import get_image_format, preprocess_image

    if topic_messages.message_type not in CAMERA_TYPE_NAMES:
        return StreamProposal("camera", {})
    type_name, note = CAMERA_TYPE_NAMES[topic_messages.message_type], ""
    keys: dict[str, Any] = {"type": type_name, "topic": topic, "size": [96, 96]}
    try:
        message, image = _decode_first_image(topic_messages.messages, ImageStream(**keys))
        kind = get_image_format(image, ImageStream(**keys)).kind
        if kind == "depth":
            keys["kind"] = kind
        elif image.pixels.dtype == np.uint16:
            used_bits = int(image.pixels[..., :3].max()).bit_length()
            keys["bits"] = next(bits for bits in (10, 12, 16) if bits >= used_bits)
            note = f"{topic}: `bits` is inferred from one image. Set it to the sensor's depth."
        elif getattr(message, "encoding", "").upper() in ("8UC3", "8UC4"):
            keys["channel_order"] = "bgr"
            note = f"{topic} names no channel order. Set `channel_order: rgb` if red is blue."
        preprocess_image(image, ImageStream(**keys))
    except ChronosError as error:
        return StreamProposal("camera", {}, f"{topic} is left out: {error}")
    return StreamProposal("depth" if kind == "depth" else "camera", keys, note)


def _decode_first_image(messages: Sequence[Any], stream: ImageStream) -> "StampedImage":
    from chronos_policy_ros.sensors.camera.preprocessing import ImageDecoder

    decoder, error_message = ImageDecoder(), ""
    for message in messages:
        try:
            if stamped := decoder.decode(message, stream):
                return stamped
        except ChronosError as error:
            error_message = str(error)
    raise ChronosError(error_message or decoder.missing_input)


class _CameraDecoder(Decoder):
    """Rejects formats other than its first image's, so that an episode or a run has only one."""

    def __init__(self, stream: ImageStream) -> None:
        from chronos_policy_ros.sensors.camera import preprocessing

        self._stream, self._images = stream, preprocessing
        self._decoder = preprocessing.ImageDecoder()
        self._first_format: ImageFormat | None = None

    @property
    def missing_input(self) -> str:
        return self._decoder.missing_input

    @property
    def format_label(self) -> str:
        return self._first_format.label if self._first_format else ""

    def reset_image_format(self) -> None:
        self._first_format = None

    def decode(self, message: Any, arrival_ns: int, topic: str) -> Reading | None:
        stamped = self._decoder.decode(message, self._stream)
        if stamped is None:
            return None
        use_header = self._stream.stamp == "header"
        stamp_ns = serialization.get_stamp_ns(stamped.message) if use_header else arrival_ns
        frame_id = serialization.get_header(stamped.message).frame_id
        return stamp_ns, frame_id, self._preprocess_image(stamped.image)

    def _preprocess_image(self, image: "DecodedImage") -> Array:
        stream = self._stream
        image_format = self._images.get_image_format(image, stream)
        if not stream.is_same_format(stream.get_expected_format(image_format), image_format):
            raise ChronosError(
                f"its images are {image_format}, not {stream.get_expected_format(image_format)}. "
                "Correct `resolution` and `kind`, or the camera."
            )
        if self._first_format and not stream.is_same_format(self._first_format, image_format):
            raise ChronosError(
                f"its images changed from {self._first_format} to {image_format}. Use one "
                "resolution and format, and look for a second publisher."
            )
        pixels = self._images.preprocess_image(image, stream)
        self._first_format = self._first_format or image_format
        return pixels
