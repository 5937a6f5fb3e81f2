"""Estimation of how fast a bag's stamps advance relative to its arrival times."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from chronos_policy_ros.data.rosbag.storage import BagRecord
from chronos_policy_ros.serialization import JOINT_STATE, POSE
from chronos_policy_ros.timing.units import MS, SECOND

_CLOCK = "rosgraph_msgs/msg/Clock"
_SPACING_NS = 250 * MS
_WINDOW_SAMPLES = 4
_MIN_WINDOWS = 3
_MAX_RATIO = 1.1


class RealTimeFactorEstimator:
    """Uses /clock if the bag has it, and otherwise the stamps of joint states and poses."""

    def __init__(self) -> None:
        self._samples: dict[tuple[str, str], list[tuple[int, int]]] = {}

    def add_record(self, record: BagRecord, deserialize: Callable[[BagRecord], Any]) -> None:
        channel = record.channel
        if channel.type not in (_CLOCK, JOINT_STATE, POSE):
            return
        samples = self._samples.setdefault((channel.topic, channel.type), [])
        if samples and record.arrival_ns < samples[-1][0] + _SPACING_NS:
            return
        message = deserialize(record)
        stamp = message.clock if channel.type == _CLOCK else message.header.stamp
        samples.append((record.arrival_ns, int(stamp.sec) * SECOND + int(stamp.nanosec)))

    def estimate_factor(self) -> float:
        """Return stamp seconds per arrival second, or 1 if that is unknown."""
        factors = []
        for (_, message_type), samples in self._samples.items():
            times_ns = np.array([row for row in samples if row[1]], np.int64).reshape(-1, 2)
            arrival_ns, stamp_ns = (times_ns[_WINDOW_SAMPLES:] - times_ns[:-_WINDOW_SAMPLES]).T
            # The median ignores a simulator's resets. While it is paused, no stamp advances.
            ratios = (stamp_ns / arrival_ns)[stamp_ns > 0]
            if len(ratios) >= _MIN_WINDOWS:
                factors.append((message_type == _CLOCK, float(np.median(ratios))))
        if not factors:
            return 1.0
        return max(factors, key=lambda item: (item[0], abs(math.log(item[1]))))[1]


def describe_real_time_factor(factor: float) -> str:
    """Return the consequence and the remedy if `factor` is far from 1, or else ""."""
    if 1 / _MAX_RATIO <= factor <= _MAX_RATIO:
        return ""
    return (
        f"The simulation ran at a real-time factor of {factor:.2g}, but was recorded on the wall "
        f"clock, so a policy would learn the motion at {factor:.2g} times its speed. Record with "
        "`ros2 bag record --use-sim-time`, unless the policy will run in that same simulation."
    )
