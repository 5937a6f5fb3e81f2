import struct

import cv2
import numpy as np
import pytest

from chronos_policy_ros import serialization
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.runtime.bundle.bundle import Bundle
from chronos_policy_ros.runtime.bundle.manifest import Manifest
from chronos_policy_ros.runtime.compatibility import find_input_errors
from chronos_policy_ros.sensors.camera.stream import ImageStream
from chronos_policy_ros.sensors.reader import StreamReader
from chronos_policy_ros.timing.units import MS, SECOND
from fixtures.support import EPOCH_NS, MODEL, ROOT

COLOURS = np.array([[(30, 200, 30), (30, 30, 220)], [(220, 30, 30), (110, 110, 110)]], np.uint8)
RGB = COLOURS.repeat(32, axis=0).repeat(48, axis=1)
BGR = RGB[..., ::-1]
GREY = cv2.cvtColor(RGB, cv2.COLOR_RGB2GRAY)
MILLIMETRES = np.array([[550, 750], [0, 3000]], np.uint16).repeat(32, axis=0).repeat(48, axis=1)
METRES = np.where(MILLIMETRES > 0, MILLIMETRES / 1000, np.nan).astype(np.float32)
HEADER = serialization.make_image_message(EPOCH_NS, "lens", RGB).header


def make_raw(pixels, encoding, padding=0, *, big_endian=False, size=None, step=None):
    rows = np.ascontiguousarray(pixels.byteswap() if big_endian else pixels).view(np.uint8)
    rows = np.pad(rows.reshape(len(pixels), -1), ((0, 0), (0, padding)), constant_values=255)
    step = rows.shape[1] if step is None else step
    fields = *(size or pixels.shape[:2]), encoding, int(big_endian), step, rows.ravel()
    return serialization.TYPESTORE.types["sensor_msgs/msg/Image"](HEADER, *fields)


def make_compressed(image_format, data):
    data = np.frombuffer(data, np.uint8)
    return serialization.TYPESTORE.types["sensor_msgs/msg/CompressedImage"](
        HEADER, image_format, data
    )


def encode_image(codec, pixels):
    return cv2.imencode(f".{codec}", pixels)[1].tobytes()


def make_bayer(pattern):
    pixels = np.empty(RGB.shape[:2], np.uint8)
    for index, letter in enumerate(pattern):
        row, column = divmod(index, 2)
        pixels[row::2, column::2] = RGB[row::2, column::2, "rgb".index(letter)]
    return pixels


def to_uint16(pixels):
    return pixels.astype(np.uint16) * 256 + 128


def with_alpha(pixels):
    return np.dstack([pixels, np.full(pixels.shape[:2], 255, np.uint8)])


def make_yuv():
    """Convert `RGB` to limited-range BT.601."""
    matrix = [[65.481, 128.553, 24.966], [-37.797, -74.203, 112], [112, -93.786, -18.214]]
    return (RGB / 255 @ np.transpose(matrix) + (16, 128, 128)).round().astype(np.uint8)


def make_yuv422(order):
    y, u, v = np.moveaxis(make_yuv(), 2, 0)
    parts = {"Y": y[:, ::2], "y": y[:, 1::2], "u": u[:, ::2], "v": v[:, ::2]}
    return np.dstack([parts[letter] for letter in order]).reshape(64, 96, 2)


def make_semi_planar(encoding, padding=0, step=None):
    subsampling = 1 if encoding == "nv24" else 2
    chroma = make_yuv()[::subsampling, ::subsampling, [2, 1] if encoding == "nv21" else [1, 2]]
    rows = np.vstack([make_yuv()[..., 0], chroma.reshape(-1, 96)])
    return make_raw(rows, encoding, padding, size=(64, 96), step=step)


def encode_rvl(pixels):
    numbers, flat, previous = [], pixels.ravel().tolist(), 0
    while flat:
        holes = next((i for i, value in enumerate(flat) if value), len(flat))
        depths = [*flat[holes:], 0].index(0)
        numbers += [holes, depths]
        for value in flat[holes : holes + depths]:
            step, previous = value - previous, value
            numbers.append(2 * step if step >= 0 else -2 * step - 1)
        flat = flat[holes + depths :]
    digits = ""
    for number in numbers:
        *more, last = f"{number:o}"[::-1]
        digits += "".join(f"{int(digit) + 8:x}" for digit in more) + last
    expected_error = [int(digits[i : i + 8].ljust(8, "0"), 16) for i in range(0, len(digits), 8)]
    return struct.pack(f"<II{len(expected_error)}I", *pixels.shape[::-1], *expected_error)


def make_compressed_depth(encoding, codec):
    numerator = 100 * 101
    offset, pixels = 1 - numerator / 10, MILLIMETRES
    if encoding == "32FC1":
        pixels = np.nan_to_num(numerator / METRES + offset).astype(np.uint16)
    body = encode_rvl(pixels) if codec == "rvl" else encode_image("png", pixels)
    header = struct.pack("<iff", 0, numerator, offset)
    return make_compressed(f"{encoding}; compressedDepth {codec}".strip(), header + body)


def make_reader(message, **keys):
    stream_type = "image" if hasattr(message, "encoding") else "compressed_image"
    keys = {"type": stream_type, "topic": "/camera", "size": (12, 8), "stamp": "arrival", **keys}
    return StreamReader("camera", ImageStream(**keys))


def read_quadrants(message, **keys):
    reader = make_reader(message, **keys)
    sample = reader.read_serialized(serialization.serialize(message), EPOCH_NS)
    assert sample, reader.health.problem
    assert (sample.value.shape, sample.value.dtype) == ((8, 12, 3), np.uint8)
    return sample.value[[[1], [6]], [2, 9]].astype(int)


def get_test_id(message):
    return getattr(message, "encoding", None) or getattr(message, "format", None) or ""


PATTERNS = ("rggb", "bggr", "gbrg", "grbg")
COLOUR_MESSAGES = [
    make_raw(RGB, "rgb8", 5),
    make_raw(RGB, "RGB8", step=96),
    make_raw(BGR, "8UC3"),
    make_raw(with_alpha(BGR), "8UC4", 4),
    make_raw(with_alpha(RGB), "rgba8"),
    make_raw(to_uint16(RGB), "rgb16", 3),
    make_raw(to_uint16(with_alpha(BGR)), "bgra16", big_endian=True),
    make_raw(to_uint16(BGR), "16UC3"),
    *(make_raw(make_bayer(pattern), f"bayer_{pattern}8", 1) for pattern in PATTERNS),
    *(
        make_raw(to_uint16(make_bayer(pattern)), f"bayer_{pattern}16", big_endian=True)
        for pattern in PATTERNS
    ),
    make_raw(make_yuv422("uYvy"), "yuv422", 8),
    make_raw(make_yuv422("Yuyv"), "yuv422_yuy2"),
    make_semi_planar("nv12", 32),
    make_semi_planar("nv12", step=144),
    make_semi_planar("nv21", step=0),
    make_semi_planar("nv24"),
    *(
        make_compressed(
            f"bayer_{pattern}8; jpeg compressed ", encode_image("jpg", make_bayer(pattern))
        )
        for pattern in PATTERNS
    ),
    make_compressed(
        "bayer_grbg8; jpeg compressed ", encode_image("jpg", np.dstack([make_bayer("grbg")] * 3))
    ),
    make_compressed(
        "bayer_rggb16; png compressed ", encode_image("png", to_uint16(make_bayer("rggb")))
    ),
    make_compressed("bayer_rggb8; jpeg compressed bgr8", encode_image("jpg", BGR)),
    make_compressed("rgb8; jpeg compressed bgr8", encode_image("jpg", BGR)),
    make_compressed("bgr8; jpeg compressed rgb8", encode_image("jpg", RGB)),
    make_compressed("rgb16; png compressed bgr16", encode_image("png", to_uint16(BGR))),
    make_compressed("rgb8; tiff compressed ", encode_image("tiff", RGB)),
    make_compressed("8UC4; jpeg compressed ", encode_image("jpg", BGR)),
    make_compressed("rgb8; jpeg", encode_image("jpg", BGR)),
    make_compressed("png", encode_image("png", with_alpha(BGR))),
    make_compressed("", encode_image("jpg", BGR)),
]
GREY_MESSAGES = [
    make_raw(GREY, "8UC1", 3),
    make_raw(to_uint16(GREY), "mono16", big_endian=True),
    make_compressed("mono16; png compressed ", encode_image("png", to_uint16(GREY))),
    make_compressed("mono16; jpeg compressed mono8", encode_image("jpg", GREY)),
    make_compressed("bayer_rggb8; jpeg compressed mono8", encode_image("jpg", GREY)),
]
DEPTH_MESSAGES = [
    make_raw(MILLIMETRES, "16UC1", 6, big_endian=True),
    make_raw(METRES, "32FC1", 1),
    make_raw(np.nan_to_num(METRES, nan=np.inf), "32FC1", big_endian=True),
    make_raw(METRES.astype(np.float64), "64FC1"),
    make_compressed("16UC1; png compressed ", encode_image("png", MILLIMETRES)),
    make_compressed("png", encode_image("png", MILLIMETRES)),
    make_compressed("32FC1; tiff compressed ", encode_image("tiff", METRES)),
    *(make_compressed_depth(e, codec) for e in ("16UC1", "32FC1") for codec in ("png", "rvl", "")),
    make_compressed_depth("mono16", "png"),
]


@pytest.mark.parametrize("message", COLOUR_MESSAGES, ids=get_test_id)
def test_every_colour_encoding_gives_the_same_colours(message):
    assert np.abs(read_quadrants(message, kind="colour") - COLOURS).max() <= 4


@pytest.mark.parametrize("message", GREY_MESSAGES, ids=get_test_id)
def test_every_grey_encoding_gives_the_same_greys(message):
    assert np.abs(read_quadrants(message, kind="grey") - GREY[::32, ::48, None]).max() <= 2


@pytest.mark.parametrize("message", DEPTH_MESSAGES, ids=get_test_id)
def test_every_depth_encoding_gives_one_fixed_scale_with_black_holes(message):
    expected = [[(255, 186, 0), (255, 144, 0)], [(0, 0, 0), (211, 0, 0)]]
    assert np.abs(read_quadrants(message) - expected).max() <= 1


def test_stream_keys_and_topic_resolve_ambiguous_encodings():
    depth = read_quadrants(make_raw(MILLIMETRES, "16UC1"))
    assert np.array_equal(read_quadrants(make_raw(RGB, "8UC3"), channel_order="rgb"), COLOURS)
    assert np.array_equal(read_quadrants(make_raw(MILLIMETRES, "mono16"), kind="depth"), depth)
    assert np.array_equal(
        read_quadrants(make_raw(MILLIMETRES, "mono16"), topic="/depth/image"), depth
    )
    assert np.array_equal(
        read_quadrants(make_raw(MILLIMETRES * 10, "16UC1"), depth_unit_m=1e-4), depth
    )
    grey = read_quadrants(make_raw(GREY, "mono8"))
    assert (
        np.abs(read_quadrants(make_raw(to_uint16(GREY) >> 4, "mono16"), bits=12) - grey).max() <= 1
    )
    assert (
        np.abs(
            read_quadrants(make_raw(to_uint16(GREY), "16UC1"), topic="/depth_cam/ir/raw") - grey
        ).max()
        <= 1
    )


def test_invalid_depth_pixels_are_excluded_from_the_average():
    holes = np.random.default_rng(0).random(MILLIMETRES.shape) < 0.2
    speckled = make_raw(np.where(holes, 0, MILLIMETRES), "16UC1")
    assert np.array_equal(read_quadrants(speckled), read_quadrants(make_raw(MILLIMETRES, "16UC1")))


@pytest.mark.parametrize(
    ("message", "expected_error"),
    [
        (make_raw(RGB.astype(np.float32), "32FC3"), "'32FC3'"),
        (make_raw(make_yuv422("Yuyv"), "8UC2"), "'8UC2'"),
        (make_raw(MILLIMETRES, "16SC1"), "'16SC1'"),
        (make_raw(GREY, "rgb8"), "holds 6144 bytes"),
        (make_raw(GREY, "nv12"), "holds 6144 bytes"),
        (make_raw(GREY[:0].reshape(1, 0), "mono8"), "holds 0 bytes"),
        (make_raw(make_yuv422("Yuyv")[:, :95], "yuyv"), "odd width"),
        (make_raw(to_uint16(GREY) >> 6, "mono16"), "Set `bits`"),
        (make_raw(METRES * 1000, "32FC1"), "`depth_unit_m`"),
        (
            make_compressed("16UC1; jpeg compressed mono8", encode_image("jpg", GREY)),
            "truncated to 8 bits",
        ),
        (make_compressed("16UC1; jpeg compressed mono8", b""), "does not decode"),
        (
            make_compressed("bayer_rggb16; jpeg compressed ", encode_image("jpg", GREY)),
            "truncated to 8 bits",
        ),
        (make_compressed("h264", b"\0\0\0\1gB"), "'h264'"),
        (make_compressed("jpeg", encode_image("jpg", BGR)[:-150]), "does not decode"),
        (make_compressed("png", encode_image("png", np.zeros((1, 9000), np.uint8))), "9000 x 1"),
        (
            make_compressed(
                "16UC1; compressedDepth rvl", bytes(12) + encode_rvl(MILLIMETRES)[:-99]
            ),
            "damaged",
        ),
    ],
    ids=get_test_id,
)
def test_undecodable_image_is_rejected_with_its_cause(message, expected_error):
    reader = make_reader(message)
    assert reader.read(message, EPOCH_NS) is None
    assert expected_error in reader.health.problem


def test_corrupted_images_do_not_raise():
    rng = np.random.default_rng(0)
    for message in (
        candidate for candidate in COLOUR_MESSAGES + DEPTH_MESSAGES if hasattr(candidate, "format")
    ):
        for _ in range(8):
            data = message.data[: rng.integers(len(message.data) // 2, len(message.data) + 99)]
            data = data.copy()
            data[rng.integers(40, size=2)] = rng.integers(256, size=2)
            reader = make_reader(message)
            assert (
                reader.read(make_compressed(message.format, data), EPOCH_NS)
                or reader.health.problem
            )


LARGER = make_raw(cv2.resize(RGB, (192, 128)), "rgb8")
WIDER = make_raw(cv2.resize(RGB, (192, 64)), "rgb8")
CROP = (16, 0, 64, 64)
CHANGES = [
    (None, LARGER, ""),
    (CROP, LARGER, "192 x 128 colour"),
    (None, WIDER, "192 x 64 colour"),
    (None, make_raw(GREY, "mono8"), "96 x 64 grey"),
    (None, make_raw(MILLIMETRES, "16UC1"), "96 x 64 depth"),
]


def read_frame_id(message, **keys):
    reader = make_reader(message, **keys)
    assert reader.read(message, EPOCH_NS)
    return reader.health.frame


@pytest.mark.parametrize(("crop", "changed", "expected_error"), CHANGES)
def test_format_change_is_reported_within_and_between_episodes_and_at_start(
    crop, changed, expected_error
):
    original = make_raw(RGB, "rgb8")
    reader = make_reader(original, crop=crop)
    frame_ids = [read_frame_id(original, crop=crop), read_frame_id(changed, crop=crop)]
    assert reader.read(original, EPOCH_NS)
    reader.read(changed, EPOCH_NS + 30 * MS)
    manifest = Bundle.open(MODEL).manifest.model_dump()
    trained = reader.stream.as_trained(frame_ids[0])
    manifest["streams"]["camera"]["config"] = trained.model_dump()
    spec = Bundle(MODEL, Manifest(**manifest)).spec
    at_start = find_input_errors(spec, {"camera": RGB}, {"camera": frame_ids[1]})
    errors = [
        reader.health.problem,
        reader.stream.get_mixed_frames_error(frame_ids),
        "".join(error for error in at_start if error.startswith("camera")),
    ]
    assert [bool(error) for error in errors] == [bool(expected_error)] * 3
    assert all(expected_error in error for error in errors)
    assert trained.get_frame_error(frame_ids[0], frame_ids[0]) == ""


def test_new_format_is_accepted_after_the_stream_has_timed_out():
    reader = make_reader(WIDER)
    assert reader.read(WIDER, EPOCH_NS)
    times_ns = range(100 * MS, 2 * SECOND, 100 * MS)
    accepted_ns = [time_ns for time_ns in times_ns if reader.read(LARGER, EPOCH_NS + time_ns)]
    assert accepted_ns == list(times_ns[16:])
    assert reader.health.frame == "lens [192 x 128 colour]"


def test_resolution_key_rejects_other_formats():
    reader = make_reader(WIDER, resolution=(96, 64))
    assert reader.read(WIDER, EPOCH_NS) is None
    assert "192 x 64 colour, not 96 x 64 colour" in reader.health.problem


def test_bundle_without_a_format_accepts_colour_and_rejects_depth():
    trained = Bundle.open(ROOT / "test/release/0.1.0/bundle").manifest.streams["camera"]
    assert trained.config.get_frame_error(trained.frame, read_frame_id(WIDER)) == ""
    assert "depth" in trained.config.get_frame_error(
        trained.frame, read_frame_id(DEPTH_MESSAGES[0])
    )


def test_python_arrays_are_preprocessed_like_messages():
    colour = make_reader(LARGER, crop=CROP).stream.as_trained(read_frame_id(make_raw(RGB, "rgb8")))
    assert colour.validate_value(RGB).shape == (8, 12, 3)
    with pytest.raises(ChronosError, match="192 x 128 colour, but training had 96 x 64"):
        colour.validate_value(cv2.resize(RGB, (192, 128)))
    reader = make_reader(DEPTH_MESSAGES[0])
    expected = reader.read(DEPTH_MESSAGES[0], EPOCH_NS).value
    depth = reader.stream.as_trained(reader.health.frame)
    assert np.array_equal(depth.validate_value(MILLIMETRES), expected)
    assert np.array_equal(depth.validate_value(METRES), expected)


@pytest.mark.parametrize("codec", ["jpg", "png"])
@pytest.mark.parametrize(
    ("encoding", "size"), [("yuv422", 64 * 96 * 2), ("rgb8", 64 * 96 * 3), ("mjpeg", 0)]
)
def test_image_file_that_is_labelled_as_raw_is_decoded(codec, encoding, size):
    data = np.frombuffer(encode_image(codec, BGR).ljust(size, b"\0"), np.uint8)
    message = make_raw(data[None], encoding, size=(64, 96), step=size // 64)
    stream = ImageStream(type="image", topic="/camera", size=(96, 64))
    pixels = StreamReader("camera", stream).read(message, EPOCH_NS).value
    assert np.abs(pixels.astype(int) - RGB).mean() < 3


def test_raw_pixels_that_begin_like_a_jpeg_stay_raw():
    pixels = RGB.copy()
    pixels[0, :2] = (255, 216, 255), (224, 0, 16)
    stream = ImageStream(type="image", topic="/camera", size=(96, 64))
    sample = StreamReader("camera", stream).read(make_raw(pixels, "rgb8"), EPOCH_NS)
    assert np.array_equal(sample.value, pixels)
