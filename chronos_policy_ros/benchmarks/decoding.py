"""Benchmark of decoding a bag into the training cache, against a `rosbags` and OpenCV loop."""

import tempfile
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from rosbags.highlevel import AnyReader

from chronos_policy_ros import serialization
from chronos_policy_ros.benchmarks.fixtures import write_benchmark_robot_file
from chronos_policy_ros.benchmarks.result import BenchmarkResult, measure_alternately
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.data.decoding.decoded_bag import decode_bag
from chronos_policy_ros.data.rosbag.reader import find_single_bag
from chronos_policy_ros.data.rosbag.writer import BagWriter
from chronos_policy_ros.timing.units import MS, SIMULATED_EPOCH_NS

_FRAME_PERIOD_MS = 33


def _write_bag(directory: Path, robot_file: Path, seconds: int, *, raw: bool) -> None:
    """Write a bag of smooth images with sensor noise, which compress about like real ones."""
    rng = np.random.default_rng(0)
    streams = load_robot(robot_file).streams
    scenes = [cv2.resize(rng.uniform(20, 235, (24, 32, 3)), (640, 480)) for _ in range(8)]
    frames = [(scene + rng.normal(0, 2, scene.shape)).astype(np.uint8) for scene in scenes]
    jpegs = [cv2.imencode(".jpg", frame)[1].ravel() for frame in frames]
    with BagWriter(directory, robot_file) as bag:
        for tick in range(1000 * seconds):
            now_ns = SIMULATED_EPOCH_NS + tick * MS
            messages = {
                "/wrench": serialization.make_wrench_message(now_ns, "tool", rng.normal(size=6))
            }
            if tick % _FRAME_PERIOD_MS == 0:
                for index, name in enumerate(("camera", "second")):
                    scene = (tick + index) % len(frames)
                    message = serialization.make_image_message(now_ns, "", frames[scene])
                    if not raw:
                        message_class = serialization.TYPESTORE.types[streams[name].message_type]
                        message = message_class(message.header, "jpeg", jpegs[scene])
                    messages[streams[name].topic] = message
            for topic, message in messages.items():
                bag.write(topic, message.__msgtype__, now_ns, serialization.serialize(message))


def _decode_baseline(bag: Path, output_directory: Path) -> None:
    rows: dict[str, list[tuple[int, int, Any]]] = {}
    with AnyReader([bag]) as reader:
        for connection, arrival_ns, data in reader.messages():
            message: Any = reader.deserialize(data, connection.msgtype)
            if connection.topic == "/wrench":
                force, torque = message.wrench.force, message.wrench.torque
                value: Any = (force.x, force.y, force.z, torque.x, torque.y, torque.z)
            else:
                if hasattr(message, "format"):
                    pixels: Any = cv2.imdecode(message.data, cv2.IMREAD_COLOR)
                    pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
                else:
                    pixels = message.data.reshape(message.height, message.width, 3)
                value = cv2.resize(pixels, (96, 96), interpolation=cv2.INTER_AREA)
            row = serialization.get_stamp_ns(message), arrival_ns, value
            rows.setdefault(connection.topic, []).append(row)
    for index, samples in enumerate(rows.values()):
        np.savez(output_directory / str(index), *map(np.array, zip(*samples, strict=True)))


def benchmark_decoding(seconds: int, *, raw: bool) -> BenchmarkResult:
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        stream_type = "image" if raw else "compressed_image"
        robot_file = write_benchmark_robot_file(directory, stream_type, cropped=False)
        _write_bag(directory / "bag", robot_file, seconds, raw=raw)
        robot = load_robot(robot_file)
        bag = find_single_bag(directory / "bag")
        ours_ms, baseline_ms = measure_alternately(
            lambda: decode_bag(robot, bag, Path(tempfile.mkdtemp(dir=directory))),
            lambda: _decode_baseline(bag.path, directory),
            3,
        )
    return BenchmarkResult(ours_ms / seconds, baseline_ms / seconds, "ms per recorded second", {})
