"""Video topics: each image has its own stamp, and no loss lets a corrupted image through."""

import av
import cv2
import numpy as np
import pytest

from chronos_policy_ros import serialization
from chronos_policy_ros.autoconfig.sampling import sample_topics
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.config.streams import parse_stream
from chronos_policy_ros.data.calibration import estimate_camera_bias
from chronos_policy_ros.data.convert.resampling import (
    ResamplingSettings,
    group_streams,
    resample_bag,
)
from chronos_policy_ros.data.decoding.decoded_bag import decode_bag
from chronos_policy_ros.data.episode_recorder import EpisodeRecorder
from chronos_policy_ros.data.episodes.episode import split_episodes
from chronos_policy_ros.data.rosbag.reader import find_single_bag
from chronos_policy_ros.data.validation.topic_statistics import inspect_bag, summarize_topic
from chronos_policy_ros.sensors.camera.stream import CAMERA_TYPE_NAMES, VideoStream
from chronos_policy_ros.sensors.reader import StreamReader
from chronos_policy_ros.serialization import COMPRESSED_VIDEO, FFMPEG_PACKET, VIDEO_TYPES
from chronos_policy_ros.timing.units import MS
from fixtures import episode_bags as bags
from fixtures.support import EPOCH_NS
from fixtures.video import SIDE, encode_frames, encode_texture, make_video_message, render_image

PERIOD_NS = 100 * MS
X264, X265 = ("libx264", "keyint=10:bframes=0"), ("libx265", "keyint=10:bframes=0")
X264_B_FRAMES = ("libx264", "keyint=10:bframes=2:b-adapt=0")
ENCODERS = [
    X264,
    X265,
    X264_B_FRAMES,
    ("libx264", "keyint=17:bframes=0:slices=2:cqm=jvt"),
    ("libx264", "keyint=10:bframes=2:b-adapt=0:open-gop=1"),
    ("libx264", "keyint=10:bframes=0:intra-refresh=1:ref=1"),
    ("libx265", "keyint=10:bframes=2:open-gop=0"),
]


def make_reader(message_type):
    keys = {"type": CAMERA_TYPE_NAMES[message_type], "topic": "/video", "size": [SIDE, SIDE]}
    return StreamReader("camera", parse_stream(keys))


def read_packets(packets, message_type=COMPRESSED_VIDEO, get_slot=lambda pts: pts):
    """Return the images by the index of the period in which they were captured."""
    reader, images, arrival_ns = make_reader(message_type), {}, 0
    for packet in packets:
        stamp_ns = EPOCH_NS + get_slot(packet[0]) * PERIOD_NS
        arrival_ns = max(arrival_ns, stamp_ns) + MS
        data = serialization.serialize(make_video_message(message_type, stamp_ns, packet))
        if sample := reader.read_serialized(data, arrival_ns):
            images[(sample.capture_ns - EPOCH_NS) // PERIOD_NS] = sample.value
    return images


def assert_shows_frame(pixels, index):
    assert np.abs(pixels.astype(int) - render_image(index)).mean() < 6


@pytest.mark.parametrize("message_type", VIDEO_TYPES)
@pytest.mark.parametrize(("encoder", "delay"), [(X264, 0), (X265, 0), (X264_B_FRAMES, 2)])
def test_each_image_has_its_own_stamp(message_type, encoder, delay):
    images = read_packets(encode_texture(*encoder), message_type)
    assert list(images) == list(range(50 - delay))
    for index, pixels in images.items():
        assert_shows_frame(pixels, index)


@pytest.mark.parametrize("encoder", ENCODERS, ids=str)
def test_loss_never_yields_a_corrupted_image(encoder):
    """Losing 10, 16 or 17 packets can leave the bitstream's frame counter consecutive."""
    packets = encode_texture(*encoder)
    expected = read_packets(packets)
    for start, count in [(0, 3), (1, 10), (4, 1), (4, 10), (5, 16), (3, 17), (10, 1), (17, 1)]:
        images = read_packets(packets[:start] + packets[start + count :])
        assert 45 in images, (start, count)
        for index, pixels in images.items():
            assert np.array_equal(pixels, expected[index]), (start, count, index)


@pytest.mark.parametrize(("message_type", "dropped"), [(FFMPEG_PACKET, 12), (COMPRESSED_VIDEO, 2)])
def test_frames_that_the_camera_drops_are_not_a_loss(message_type, dropped):
    images = read_packets(encode_texture(), message_type, lambda pts: pts + dropped * (pts > 14))
    assert len(images) == 50


def test_parameter_sets_may_come_once_in_their_own_message():
    packets = []
    for pts, is_key_frame, data in encode_texture():
        parameter_sets, start_code, picture = data.rpartition(b"\0\0\1")
        if pts == 0:
            packets.append((pts, False, parameter_sets))
        packets.append((pts, is_key_frame, start_code + picture))
    assert list(read_packets(packets[:5] + packets[6:])) == [*range(4), *range(10, 50)]


@pytest.mark.parametrize("encoder", [X264, X265])
def test_parameter_sets_before_a_predicted_frame_do_not_resume_decoding(encoder):
    packets = encode_texture(*encoder)
    parameter_sets = packets[10][2].rpartition(b"\0\0\1")[0]
    packets = [(pts, is_key_frame, parameter_sets + data) for pts, is_key_frame, data in packets]
    assert list(read_packets(packets[3:14] + packets[15:])) == [*range(10, 14), *range(20, 50)]


def test_grey_image_in_the_luma_plane_is_not_green():
    grey = cv2.cvtColor(render_image(0), cv2.COLOR_RGB2GRAY)
    frame = av.VideoFrame.from_ndarray(np.pad(grey, ((0, SIDE // 2), (0, 0))), "yuv420p")
    (packet,) = encode_frames([frame], *X264)
    message = make_video_message(FFMPEG_PACKET, EPOCH_NS, packet, "h264;yuv420p;mono8;mono8")
    pixels = make_reader(FFMPEG_PACKET).read(message, EPOCH_NS).value
    assert np.abs(pixels.astype(int) - grey[..., None]).mean() < 2


@pytest.mark.parametrize(
    ("encoding", "select_data", "expected"),
    [
        ("av1", lambda packets: b"\x12\0\x0a\x0b", "'av1' are not H.264 or H.265"),
        ("h264", lambda packets: b"", "not H.264 or H.265"),
        ("h264", lambda packets: packets[1][2], "key frame"),
        ("h264", lambda packets: packets[0][2][:-100], "lost or damaged"),
        ("hevc;yuv420p;bgr8;16UC1", lambda packets: packets[0][2], "compressedDepth"),
    ],
)
def test_unusable_packet_names_its_cause(encoding, select_data, expected):
    reader, packet = make_reader(FFMPEG_PACKET), (0, True, select_data(encode_texture()))
    message = make_video_message(FFMPEG_PACKET, EPOCH_NS, packet, encoding)
    assert reader.read(message, EPOCH_NS) is None
    assert expected in reader.health.problem


def make_camera_rows(message_type, packets):
    return [
        (
            0.25 + index / 10,
            bags.CAMERA,
            make_video_message(message_type, EPOCH_NS + packet[0] * PERIOD_NS, packet),
        )
        for index, packet in enumerate(packets)
    ]


def write_video_robot_file(directory, message_type):
    camera = {"type": CAMERA_TYPE_NAMES[message_type], "size": [SIDE, SIDE]}
    return bags.write_robot_file(directory, camera=camera)


@pytest.mark.parametrize("message_type", VIDEO_TYPES)
def test_bag_that_begins_between_key_frames_is_drafted_inspected_and_exported(
    tmp_path, message_type
):
    config = write_video_robot_file(tmp_path, message_type)
    rows = make_camera_rows(message_type, encode_texture(*X264_B_FRAMES))[3:]
    motion = (bags.make_joint_states, bags.make_array_commands)
    parts = [make_part(bags.get_joint_positions) for make_part in motion]
    bag = find_single_bag(bags.write_episode(tmp_path / "bag", config, rows, *parts))

    _, topics = sample_topics(bag)
    (proposal,) = VideoStream.drafts(bags.CAMERA, topics)
    assert proposal.keys["type"] == CAMERA_TYPE_NAMES[message_type]

    statistics, findings = inspect_bag(bag)
    assert findings == []
    assert summarize_topic([s for s in statistics if s.topic == bags.CAMERA]).stamp_age_ms > 0

    # At half the camera's rate, every other image is skipped.
    robot = load_robot(config)
    settings = ResamplingSettings(robot, group_streams(robot, ()), 5, False, tmp_path)
    (episode,) = resample_bag(settings, (0, bag)).values()
    with av.open(str(episode.videos["camera"].path)) as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode()]
    assert len(frames) > 15
    for row, pixels in enumerate(frames[:15]):
        errors = [np.abs(pixels.astype(int) - render_image(i)).mean() for i in range(50)]
        assert np.argmin(errors) == 10 + 2 * row


def test_episode_that_starts_between_key_frames_has_images_from_its_start(tmp_path):
    config = write_video_robot_file(tmp_path, FFMPEG_PACKET)
    recorder = EpisodeRecorder(tmp_path / "episodes", config)
    for index, (time_s, topic, message) in enumerate(
        make_camera_rows(FFMPEG_PACKET, encode_texture())
    ):
        if index == 14:
            recorder.mark("start", bags.to_epoch_ns(time_s) - MS)
        data = serialization.serialize(message)
        recorder.write(topic, FFMPEG_PACKET, bags.to_epoch_ns(time_s), data)
    bag = find_single_bag(recorder.finish())
    (episode,) = split_episodes(decode_bag(load_robot(config), bag))
    track = episode.load_raw_track("camera")
    assert bag.counts[bags.CAMERA] == 40
    assert track.capture_ns.tolist() == [EPOCH_NS + index * PERIOD_NS for index in range(14, 50)]
    assert_shows_frame(track.read_values()[0], 14)


def test_camera_bias_is_calibrated_from_a_video_topic(tmp_path):
    def get_offset(time_s):
        return np.sin(5 * time_s) * np.sin(0.9 * time_s) ** 2

    times_s, scene = bags.make_times(40), cv2.GaussianBlur(render_image(0), (0, 0), 2)
    shifts = [np.array([[1, 0, 8 * get_offset(time_s)], [0, 1, 0]]) for time_s in times_s]
    frames = [av.VideoFrame.from_ndarray(cv2.warpAffine(scene, m, (SIDE, SIDE))) for m in shifts]
    rows = [
        (
            times_s[index] + 0.2,
            bags.CAMERA,
            make_video_message(COMPRESSED_VIDEO, bags.to_epoch_ns(times_s[p[0]] + 0.06), p),
        )
        for index, p in enumerate(encode_frames(frames, *X264_B_FRAMES))
    ]
    states = bags.make_joint_states(lambda time_s: [0.3 * get_offset(time_s)], names=["pan"])
    config = write_video_robot_file(tmp_path, COMPRESSED_VIDEO)
    bag = find_single_bag(bags.write_episode(tmp_path / "bag", config, rows[3:], states))
    lag, _ = estimate_camera_bias(bag, bags.CAMERA, bags.STATES)
    assert lag.lag_ms == pytest.approx(60, abs=10)
