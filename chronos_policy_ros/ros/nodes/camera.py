"""A camera node for V4L2 devices and video files."""

import time
from pathlib import Path

import cv2

from chronos_policy_ros import serialization
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.ros.bringup.processes import NodeOptions, parse_stream_names
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.sensors.camera.stream import CameraDevice, ImageStream
from chronos_policy_ros.timing.units import MS, SECOND


def _open_capture(name: str, device: CameraDevice, path: Path) -> cv2.VideoCapture:
    is_device = path.is_char_device()
    capture = cv2.VideoCapture(str(path), cv2.CAP_V4L2 if is_device else cv2.CAP_FFMPEG)
    if not capture.isOpened():
        raise ChronosError(
            f"{name}: cannot open {path}. Check `device.path`, its permissions, and that no other "
            "program has it open."
        )
    if is_device and device.size:
        capture.set(cv2.CAP_PROP_FRAME_WIDTH, device.size[0])
        capture.set(cv2.CAP_PROP_FRAME_HEIGHT, device.size[1])
    if is_device and device.rate_hz:
        capture.set(cv2.CAP_PROP_FPS, device.rate_hz)
    return capture


def main(connection: NodeHandle, options: NodeOptions) -> None:
    robot = connection.load_robot(options.config)
    name, *others = parse_stream_names(robot, options)
    stream = robot.streams[name]
    if others or not isinstance(stream, ImageStream) or not stream.device:
        raise ChronosError("Parameter streams: name one camera that has a `device`.")
    path = options.config.parent / Path(stream.device.path).expanduser()
    capture = _open_capture(name, stream.device, path)
    is_device = path.is_char_device()
    publisher = connection.create_publisher(stream.topic, stream.message_type)
    # V4L2 gives a buffer's capture time on the monotonic clock; a file gives its own from zero.
    origin_ns = 0 if is_device else time.monotonic_ns()
    while not connection.stopping.is_set():
        has_image, pixels = capture.read()
        if not has_image:
            # Staying alive without publishing lets the watchdog name this stream.
            connection.stopping.wait(0.1)
            continue
        capture_ns = origin_ns + round(capture.get(cv2.CAP_PROP_POS_MSEC) * MS)
        if not is_device:
            connection.stopping.wait(max(capture_ns - time.monotonic_ns(), 0) / SECOND)
        stamp_ns = capture_ns + time.time_ns() - time.monotonic_ns()
        message = serialization.make_image_message(stamp_ns, stream.frame or name, pixels, "bgr8")
        publisher.publish(serialization.serialize(message))
