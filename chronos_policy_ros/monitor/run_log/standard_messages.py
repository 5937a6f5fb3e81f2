"""Conversion of a run log's motion and images to standard messages, for third-party viewers.

All their topics begin with /flight, so that playing a run log commands no arm.
"""

import math
from collections.abc import Iterator
from typing import Any

from chronos_policy_ros import serialization
from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.messages import ModelInput, MotionTrace, decode_samples, unpack
from chronos_policy_ros.timing.units import SECOND

# A time that goes back further than this indicates a clock step.
_CLOCK_STEP_NS = 3 * SECOND
_Record = tuple[str, int, Any]
"""A topic, a time and a message."""


def get_wrench_topic(stream: str) -> str:
    return f"/flight/{stream}/wrench"


class StandardMessageConverter:
    def __init__(self, robot: Robot) -> None:
        self._robot = robot
        self._last_capture_ns: dict[str, int] = {}

    def convert(self, cls: type[Any], data: bytes) -> Iterator[_Record]:
        if cls is MotionTrace:
            yield from self._convert_trace(unpack(MotionTrace, data))
        elif cls is ModelInput:
            yield from self._convert_images(unpack(ModelInput, data))

    def _convert_trace(self, trace: MotionTrace) -> Iterator[_Record]:
        name = trace.arm
        row_count = len(trace.sent_ns)
        if name not in self._robot.arms or not row_count:
            return
        targets = trace.targets.reshape(row_count, -1)
        measured = trace.measured.reshape(row_count, -1)
        for row, sent_ns in enumerate(trace.sent_ns.tolist()):
            yield (
                f"/flight/{name}/target",
                sent_ns,
                self._make_state_message(name, sent_ns, targets[row]),
            )
            capture_ns = int(trace.capture_ns[row])
            topic = f"/flight/{name}/measured"
            if self._is_new(topic, capture_ns):
                yield topic, capture_ns, self._make_state_message(name, capture_ns, measured[row])
        width = float(trace.widths[-1])
        if not math.isnan(width):
            sent_ns = int(trace.sent_ns[-1])
            yield f"/flight/{name}/gripper_target", sent_ns, serialization.make_width_message(width)

    def _make_state_message(self, name: str, time_ns: int, values: Floats) -> Any:
        arm = self._robot.arms[name]
        if arm.action == "joints":
            return serialization.make_joint_state_message(
                time_ns, self._robot.get_joint_names(arm), values
            )
        return serialization.make_pose_message(time_ns, arm.controller.frame or "", values)

    def _convert_images(self, model_input: ModelInput) -> Iterator[_Record]:
        for samples in model_input.samples:
            stream = self._robot.streams.get(samples.stream)
            if stream is None or not stream.is_camera or not len(samples.capture_ns):
                continue
            topic = f"/flight/{samples.stream}/image"
            newest = int(samples.capture_ns.argmax())
            capture_ns = int(samples.capture_ns[newest])
            if self._is_new(topic, capture_ns):
                pixels = decode_samples(samples, stream)[newest]
                frame_id = stream.frame or samples.stream
                yield (
                    topic,
                    capture_ns,
                    serialization.make_image_message(capture_ns, frame_id, pixels),
                )

    def _is_new(self, topic: str, capture_ns: int) -> bool:
        """Return False for a repeat: traces and model inputs both contain earlier samples again."""
        last_ns = self._last_capture_ns.get(topic, 0)
        if 0 <= last_ns - capture_ns < _CLOCK_STEP_NS:
            return False
        self._last_capture_ns[topic] = capture_ns
        return True
