"""Decoding of H.264 and H.265 packets, from FFMPEGPacket or CompressedVideo messages.

A frame is predicted from earlier ones, so after a lost packet nothing is output until the next key
frame. The codec is read from the bitstream, since publishers label H.265 as "h264" or "libx264".
"""

from collections import deque
from itertools import pairwise
from statistics import median_low
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from chronos_policy_ros import serialization
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.sensors.camera import annex_b
from chronos_policy_ros.sensors.camera.encodings import PIXEL_LAYOUTS, DecodedImage, StampedImage
from chronos_policy_ros.timing.units import MS

_MAX_PIXELS = 8192**2
_MAX_PREFIX_BYTES = 2**16
_MAX_REORDERED_FRAMES = 32
_MIN_FRAME_NUMBER_MODULUS = 16
_INITIAL_PERIOD_NS = 200 * MS
"""The frame period that is assumed until two intervals have been seen."""
_LUMA_FIRST_FORMATS = ("yuv420p", "nv12")
_LOSS_ERROR = (
    "a video packet is lost or damaged, so images are missing until the next key frame. Publish "
    "with reliable QoS, and reduce the encoder's `gop_size`."
)


class VideoDecoder:
    """Decodes one topic's packets, all of which it must be given in order."""

    def __init__(self) -> None:
        self._codec = ""
        self._context: Any = None
        self._reformatter = VideoReformatter()
        self._frame_numbers = annex_b.FrameNumberCheck()
        self._timeline = _Timeline()
        self._prefix = b""
        """Parameter sets that came in a packet of their own."""
        self._packet_count = 0
        self._messages: dict[int, Any] = {}
        """The messages whose frames the codec has not output yet, by packet index."""
        self._frames: deque[tuple[Any, Any]] = deque()
        self._entry_ns: int | None = None
        """The stamp of the packet at which decoding began, or None while waiting for one."""
        self.has_image = False
        """Whether an image has been output since the start or the last loss."""

    def decode(self, message: Any) -> StampedImage | None:
        """Return the next image with its own message, or None if none is ready.

        With B-frames, that is an earlier message. Raise ChronosError once for each loss.
        """
        data = message.data.tobytes()
        if not data.lstrip(b"\0").startswith(b"\1") or not data.startswith(b"\0\0"):
            self._reset()
            label = getattr(message, "encoding", None) or getattr(message, "format", "")
            raise ChronosError(
                f"packets of '{label:.80}' are not H.264 or H.265 in Annex B format. Set the "
                "encoder to libx264 or libx265, or use the raw topic."
            )
        try:
            self._decode_packet(message, data)
        except (av.FFmpegError, ValueError) as error:
            self._reset()
            raise ChronosError(_LOSS_ERROR) from error
        if not self._frames:
            return None
        source, frame = self._frames.popleft()
        image = self._convert_frame(frame, getattr(source, "encoding", ""))
        self.has_image = True
        return StampedImage(source, image)

    def _reset(self) -> None:
        self._entry_ns, self.has_image = None, False
        self._messages.clear()
        self._frames.clear()
        self._timeline.reset()
        if self._context:
            self._context.flush_buffers()

    def _decode_packet(self, message: Any, data: bytes) -> None:
        """Queue the frames that `data` completes. Raise ValueError if a packet is missing."""
        own_units = annex_b.split_nal_units(data)
        if (codec := annex_b.detect_codec(own_units)) and codec != self._codec:
            self._reset()
            self._codec, self._context = codec, av.CodecContext.create(codec, "r")
            self._context.options = {"max_pixels": str(_MAX_PIXELS), "threads": "1"}
            if codec == annex_b.H265:
                # The H.264 decoder marks a damaged frame as corrupt, but this one does not.
                self._context.options["err_detect"] = "explode"
        first_slice = annex_b.find_first_slice(own_units, self._codec) if self._codec else None
        if self._codec and first_slice is None:
            self._prefix = data if codec else self._prefix[:_MAX_PREFIX_BYTES] + data
            return
        self._timeline.add_packet(message)
        if first_slice is None:
            return
        data, self._prefix = self._prefix + data, b""
        units = annex_b.split_nal_units(data)
        is_key_frame = annex_b.is_key_frame(first_slice, self._codec)
        # FFmpeg itself reports a missing H.265 reference frame.
        is_consecutive = self._codec == annex_b.H265 or self._frame_numbers.update(
            units, first_slice
        )
        if self._entry_ns is not None and not (is_consecutive or is_key_frame):
            raise ValueError("frame_num is not consecutive")
        stamp_ns = serialization.get_stamp_ns(message)
        # Parameter sets also precede a recovery point, after which FFmpeg withholds partial frames.
        if self._entry_ns is None and (is_key_frame or annex_b.detect_codec(units)):
            self._entry_ns = stamp_ns
        # An open GOP's leading B-frames are predicted from frames before its key frame.
        if self._entry_ns is None or (stamp_ns < self._entry_ns and not self.has_image):
            return
        packet = av.Packet(data)
        packet.pts = self._packet_count = self._packet_count + 1
        self._messages[packet.pts] = message
        self._messages.pop(packet.pts - _MAX_REORDERED_FRAMES, None)
        for frame in self._context.decode(packet):
            source = self._messages.pop(frame.pts, None)
            if source is None or frame.is_corrupt:
                raise ValueError("a frame is corrupt")
            if not self._timeline.add_frame(source, is_key_frame=frame.key_frame):
                raise ValueError("a gap in the stamps may hide a key frame")
            self._frames.append((source, frame))

    def _convert_frame(self, frame: Any, encoding: str) -> DecodedImage:
        """`encoding` may be "CODEC;PIXEL_FORMAT;STORED;ORIGINAL", the last two as ROS encodings."""
        resolution = frame.width, frame.height
        _, pixel_format, stored, original = [*encoding.lower().split(";"), "", "", ""][:4]
        if original in ("16uc1", "32fc1"):
            raise ChronosError(
                f"a video codec has reduced images of {original.upper()} to 8 bits. Use the raw "
                "topic, or for depth the compressedDepth topic."
            )
        layout = PIXEL_LAYOUTS.get(stored)
        if layout and layout[:2] == ("u1", 1) and pixel_format in _LUMA_FIRST_FORMATS:
            # ffmpeg_image_transport copies a grey or Bayer image to the luma plane, unconverted.
            luma = frame.planes[0]
            rows = np.frombuffer(luma, np.uint8).reshape(frame.height, luma.line_size)
            return DecodedImage(rows[:, : frame.width, None], stored, resolution)
        pixels = self._reformatter.reformat(frame, format="rgb24").to_ndarray()
        return DecodedImage(pixels, "rgb8", resolution)


class _Timeline:
    """Detects by their stamps the losses that the bitstream's frame counters cannot show.

    Those counters restart at a key frame and wrap, so they are consecutive again after a loss that
    ends at the count at which it began. Any other gap is a frame that the camera itself dropped.
    """

    def __init__(self) -> None:
        self._stamps_ns: deque[int] = deque(maxlen=_MAX_REORDERED_FRAMES)
        self._previous: Any = None
        self._index = 0
        """The number of frames since the last key frame."""

    def reset(self) -> None:
        self._previous = None

    def add_packet(self, message: Any) -> None:
        self._stamps_ns.append(serialization.get_stamp_ns(message))

    def add_frame(self, message: Any, *, is_key_frame: bool) -> bool:
        """Return False if the gap before this frame can hide a key frame or a counter's wrap."""
        previous, self._previous = self._previous, message
        self._index = 0 if is_key_frame or previous is None else self._index + 1
        # ffmpeg_image_transport numbers its frames in `pts`.
        if self._index == 0 or getattr(message, "pts", 0) == getattr(previous, "pts", 0) + 1:
            return True
        intervals_ns = [later - earlier for earlier, later in pairwise(sorted(self._stamps_ns))]
        period_ns = median_low(intervals_ns) if len(intervals_ns) > 1 else _INITIAL_PERIOD_NS
        gap_ns = serialization.get_stamp_ns(message) - serialization.get_stamp_ns(previous)
        missing_count = round(gap_ns / period_ns) - 1 if period_ns else 0
        return missing_count <= (self._index - 1) % _MIN_FRAME_NUMBER_MODULUS
