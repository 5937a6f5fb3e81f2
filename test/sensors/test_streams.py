import re

import cv2
import numpy as np
import pytest

from chronos_policy_ros import messages, serialization
from chronos_policy_ros.sensors.camera.preprocessing import crop_and_resize
from chronos_policy_ros.sensors.camera.stream import ImageStream
from chronos_policy_ros.sensors.joints import JointStream
from chronos_policy_ros.sensors.pose import PoseStream
from chronos_policy_ros.sensors.reader import StreamReader
from chronos_policy_ros.timing.units import MS, SECOND
from fixtures.support import EPOCH_NS, ROOT

POSE = np.array([0, 0, 0, 0, 0, 0, 1.0])


def read_message(reader, message, arrival_ns=EPOCH_NS):
    return reader.read_serialized(serialization.serialize(message), arrival_ns)


def test_every_encoding_gives_the_same_rgb():
    rgb = cv2.resize(
        np.random.default_rng(0).integers(256, size=(4, 4, 3), dtype=np.uint8), (64, 48)
    )
    png = cv2.imencode(".png", rgb[..., ::-1])[1].ravel()
    header = serialization.make_image_message(EPOCH_NS, "", rgb).header
    cases = [
        ("image", serialization.make_image_message(EPOCH_NS, "", rgb)),
        ("image", serialization.make_image_message(EPOCH_NS, "", rgb[..., ::-1].copy(), "bgr8")),
        (
            "image",
            serialization.make_image_message(
                EPOCH_NS, "", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGRA), "bgra8"
            ),
        ),
        (
            "compressed_image",
            serialization.TYPESTORE.types["sensor_msgs/msg/CompressedImage"](
                header, "rgb8; png compressed bgr8", png
            ),
        ),
    ]
    for stream_type, message in cases:
        stream = ImageStream(type=stream_type, topic="/a", crop=(8, 0, 48, 48), size=(48, 48))
        assert np.array_equal(read_message(StreamReader("a", stream), message).value, rgb[:, 8:56])


@pytest.mark.parametrize(
    ("stamp_ns", "expected"),
    [
        (0, "zero"),
        (12 * SECOND, "simulation time"),
        (EPOCH_NS + 203_600 * MS, "203.600 s ahead"),
        (EPOCH_NS - 5 * SECOND, "5.000 s behind"),
        (EPOCH_NS - 10 * MS, "repeat"),
        (EPOCH_NS - 20 * MS, "run backwards"),
    ],
)
def test_invalid_stamps_are_rejected_with_their_cause(stamp_ns, expected):
    reader = StreamReader("a", PoseStream(type="pose", topic="/a"))
    assert read_message(reader, serialization.make_pose_message(EPOCH_NS - 10 * MS, "", POSE))
    assert read_message(reader, serialization.make_pose_message(stamp_ns, "", POSE)) is None
    assert expected in reader.health.problem


@pytest.mark.parametrize("crop", [None, (80, 0, 480, 480), (81, 3, 400, 400)])
def test_downscaled_jpeg_decode_matches_the_raw_image(crop):
    rgb = cv2.resize(
        np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint8), (640, 480)
    )
    raw = serialization.make_image_message(EPOCH_NS, "", rgb)
    jpeg = serialization.TYPESTORE.types["sensor_msgs/msg/CompressedImage"](
        raw.header, "jpg", cv2.imencode(".jpg", rgb[..., ::-1])[1].ravel()
    )
    from_raw, from_jpeg = (
        read_message(
            StreamReader("a", ImageStream(type=stream_type, topic="/a", crop=crop)), message
        ).value
        for stream_type, message in (("image", raw), ("compressed_image", jpeg))
    )
    assert cv2.absdiff(from_raw, from_jpeg).mean() < 2


@pytest.mark.parametrize("size", [(640, 480), (1920, 1080), (1001, 777)])
def test_halving_before_resize_matches_direct_resize(size):
    pixels = cv2.resize(
        np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8), size
    )
    small = crop_and_resize(pixels, ImageStream(type="image", topic="/camera"))
    direct = cv2.resize(pixels, (96, 96), interpolation=cv2.INTER_AREA)
    assert cv2.absdiff(small, direct).max() <= 3


def test_capture_time_is_the_stamp_or_arrival_minus_the_bias():
    for stamp, expected_ms in (("header", -130), ("arrival", -100)):
        reader = StreamReader(
            "a", PoseStream(type="pose", topic="/a", stamp=stamp, stamp_bias_s=0.1)
        )
        assert (
            read_message(
                reader, serialization.make_pose_message(EPOCH_NS - 30 * MS, "", POSE)
            ).capture_ns
            == EPOCH_NS + expected_ms * MS
        )


@pytest.mark.parametrize("pose", [POSE * 13, POSE * 0, POSE + (np.nan, 0, 0, 0, 0, 0, 0)])
def test_invalid_pose_is_rejected(pose):
    reader = StreamReader("a", PoseStream(type="pose", topic="/a"))
    assert read_message(reader, serialization.make_pose_message(EPOCH_NS, "", pose)) is None


def test_joints_are_chosen_by_name_and_each_must_be_fresh():
    reader = StreamReader("a", JointStream(type="joints", topic="/a", names=("a", "b", "c")))
    assert (
        read_message(
            reader,
            serialization.make_joint_state_message(
                EPOCH_NS - 9 * MS, "cxa", np.array([3, np.nan, 1])
            ),
        )
        is None
    )
    sample = read_message(
        reader, serialization.make_joint_state_message(EPOCH_NS - 5 * MS, "b", np.array([2.0]))
    )
    assert (sample.capture_ns, sample.value.tolist()) == (EPOCH_NS - 9 * MS, [1, 2, 3])
    assert (
        read_message(reader, serialization.make_joint_state_message(EPOCH_NS, "ca", np.ones(2)))
        is None
    )
    assert "no position for b" in reader.health.problem


def test_unnamed_joints_need_indices():
    message, stream = (
        serialization.make_joint_state_message(EPOCH_NS, [], np.arange(3.0)),
        {"type": "joints", "topic": "/a", "names": ("a", "b")},
    )
    assert read_message(StreamReader("a", JointStream(**stream)), message) is None
    assert read_message(
        StreamReader("a", JointStream(**stream, indices=(2, 0))), message
    ).value.tolist() == [2, 0]


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("chronos_msgs/msg/*.msg")), ids=lambda path: path.stem
)
def test_message_tuples_have_the_fields_of_chronos_msgs(path):
    assert getattr(messages, path.stem)._fields == tuple(
        re.findall(r"^\w\S* (\w+)$", path.read_text(), re.MULTILINE)
    )
