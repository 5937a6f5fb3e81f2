"""The demo: runs episodes on a live simulated stack, and records and displays the camera."""

import os
import time
from itertools import islice
from pathlib import Path
from statistics import median

import cv2

from chronos_policy_ros import serialization
from chronos_policy_ros.console import stderr_console
from chronos_policy_ros.messages import ActionChunk, ChunkReport, Outcome
from chronos_policy_ros.monitor.telemetry import Telemetry
from chronos_policy_ros.ros.bringup.process_manager import ProcessManager
from chronos_policy_ros.ros.client.startup import make_poller
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.core.qos import make_qos_profile
from chronos_policy_ros.ros.core.subscriptions import PollingSubscription
from chronos_policy_ros.sensors.camera.preprocessing import decode_raw_rgb
from chronos_policy_ros.sim.config import CAMERA_TOPIC
from chronos_policy_ros.sim.nodes.episodes import EpisodeRunner
from chronos_policy_ros.sim.viewer import ImageViewer

_IMAGE_TYPE = "sensor_msgs/msg/Image"
_VIDEO_HZ = 20
_FONT = cv2.FONT_HERSHEY_SIMPLEX


class _CameraDisplay:
    """Writes captioned camera images to a video and, if there is a display, to a window."""

    def __init__(self, connection: NodeHandle, video: Path) -> None:
        qos = make_qos_profile(1, reliable=False)
        self._images = PollingSubscription(
            connection, connection.resolve_name(CAMERA_TOPIC), _IMAGE_TYPE, qos
        )
        self._path, self._video = video, cv2.VideoWriter()
        has_display = {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
        self._window = ImageViewer.open("Chronos") if has_display else None
        self._due_s = 0.0

    def show(self, caption: str) -> None:
        if time.monotonic() < self._due_s:
            return
        for data, _ in self._images.take():
            self._due_s = max(self._due_s + 1 / _VIDEO_HZ, time.monotonic() - 1 / _VIDEO_HZ)
            pixels = decode_raw_rgb(serialization.deserialize(data, _IMAGE_TYPE)).copy()
            cv2.putText(pixels, caption, (6, 16), _FONT, 0.4, (255,) * 3, 1, cv2.LINE_AA)
            if not self._video.isOpened():
                codec = cv2.VideoWriter.fourcc(*"mp4v")
                self._video.open(str(self._path), codec, _VIDEO_HZ, pixels.shape[1::-1])
            self._video.write(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))
            if self._window and not self._window.show(pixels):
                self._window = None

    def close(self) -> None:
        self._video.release()


def run_demo(stack: ProcessManager, seed: int, episodes: int, video: Path) -> list[Outcome]:
    outcomes: list[Outcome] = []
    with NodeHandle("demo") as connection:
        telemetry, display = Telemetry(max_length=400), _CameraDisplay(connection, video)
        poll_stack = make_poller(connection, stack, telemetry, (ActionChunk, ChunkReport))
        success_count = 0

        def poll() -> None:
            poll_stack()
            if any(request.report.followed for request in telemetry.requests) or outcomes:
                display.show(f"{success_count} of {len(outcomes)} succeeded")

        try:
            for outcome in islice(EpisodeRunner(connection, poll).run_episodes(seed), episodes):
                outcomes.append(outcome)
                success_count += outcome.success
                followed = [request for request in telemetry.requests if request.report.followed]
                latency_ms = median([request.latency_ms for request in followed] or [0])
                stderr_console.print(
                    f"Episode {len(outcomes)} of {episodes}: {outcome.reason}. "
                    f"Successes {success_count}, latency {latency_ms:.1f} ms, "
                    f"dropped actions {sum(request.report.dropped for request in followed)}."
                )
                telemetry.requests.clear()
        finally:
            display.close()
    return outcomes
