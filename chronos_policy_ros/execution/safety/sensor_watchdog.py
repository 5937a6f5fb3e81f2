"""Detects streams that are stale, off their calibration or frozen."""

import numpy as np

from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.execution.termination import Termination, TerminationReason
from chronos_policy_ros.messages import StreamHealth
from chronos_policy_ros.sensors.camera.freeze_detection import FrozenCameraDetector
from chronos_policy_ros.timing.history import Sample
from chronos_policy_ros.timing.units import MS, to_ns

STAMP_AGE_TOLERANCE_NS = 20 * MS


class SensorWatchdog:
    """A stream is *direct* if the executor reads it itself, and *relayed* if the model sees it."""

    def __init__(self, robot: Robot) -> None:
        self._robot = robot
        names = dict.fromkeys([*robot.direct_stream_names, *robot.observed_streams])
        self.health = {name: StreamHealth(name) for name in names}
        self._direct = {name: StreamHealth(name) for name in robot.direct_stream_names}
        self._max_age_ns = {name: to_ns(robot.streams[name].max_age_s) for name in names}
        self._samples: dict[str, Sample] = {}
        self._frozen_detectors: dict[str, FrozenCameraDetector] = {}
        self._relayed = set(robot.observed_streams)

    def on_sample(self, health: StreamHealth, sample: Sample | None) -> None:
        """Process one message of a direct stream."""
        name = health.stream
        self._direct[name] = health
        if name not in self._relayed:
            self.health[name] = health
        if sample is not None:
            self._samples[name] = sample

    def on_health(self, health: StreamHealth) -> Termination | None:
        """Process a sensor node's report on a relayed stream."""
        name = health.stream
        if name not in self._relayed:
            return None
        self.health[name] = health
        return self._check_frozen(health) if self._robot.streams[name].is_camera else None

    def ignore_relayed_streams(self) -> None:
        self._relayed = set()
        self.health = dict(self._direct)

    def reset(self) -> None:
        self._frozen_detectors.clear()

    def get_frame_id(self, name: str) -> str:
        return self._direct[name].frame

    def is_fresh(self, name: str, now_ns: int) -> bool:
        """For a direct stream."""
        return not self._is_stale(self._direct[name], now_ns)

    def check_staleness(self, now_ns: int, *, for_policy: bool) -> Termination | None:
        """Relayed streams count only `for_policy`."""
        for health in (*self._direct.values(), *(self.health.values() if for_policy else ())):
            if self._is_stale(health, now_ns):
                return Termination(
                    TerminationReason.STALE_SENSOR, self._describe_staleness(health, now_ns)
                )
        return None

    def get_start_errors(self, now_ns: int, *, for_policy: bool) -> dict[str, str]:
        """Return by stream what prevents a start."""
        errors = {}
        for health in (*(self.health.values() if for_policy else ()), *self._direct.values()):
            if self._is_stale(health, now_ns):
                errors[health.stream] = self._describe_staleness(health, now_ns)
            elif error := self._check_calibration(health):
                errors[health.stream] = error
        return errors

    def _check_calibration(self, health: StreamHealth) -> str | None:
        stream = self._robot.streams[health.stream]
        if stream.stamp_age_s is None:
            return None
        stamp_age_ns = health.delay_ns - to_ns(stream.stamp_bias_s)
        calibrated_ns = to_ns(stream.stamp_age_s)
        if abs(stamp_age_ns - calibrated_ns) <= STAMP_AGE_TOLERANCE_NS:
            return None
        return (
            f"{health.stream}: stamps are {stamp_age_ns / MS:.0f} ms old on arrival, and were "
            f"{calibrated_ns / MS:.0f} ms at calibration. Run `chronos calibrate camera` again."
        )

    def _is_stale(self, health: StreamHealth, now_ns: int) -> bool:
        return abs(now_ns - health.newest_ns) > self._max_age_ns[health.stream]

    def _describe_staleness(self, health: StreamHealth, now_ns: int) -> str:
        name = health.stream
        stream = self._robot.streams[name]
        if health.problem:
            return f"{name}: {health.problem}"
        if not health.newest_ns:
            return f"{name}: nothing has come on {stream.topic}. Check its driver."
        return (
            f"{name}: its newest sample is {(now_ns - health.newest_ns) / MS:.0f} ms old, and "
            f"`max_age_s` allows {1000 * stream.max_age_s:.0f} ms. Check its driver."
        )

    def _check_frozen(self, health: StreamHealth) -> Termination | None:
        name = health.stream
        streams = [arm.state for arm in self._robot.arms.values()]
        if any(stream not in self._samples for stream in streams):
            return None
        if name not in self._frozen_detectors:
            self._frozen_detectors[name] = FrozenCameraDetector(self._max_age_ns[name])
        state = np.concatenate([self._samples[stream].value for stream in streams])
        if self._frozen_detectors[name].update(health, state, self._samples[streams[0]].capture_ns):
            text = f"{name}: its frames stay identical while the arm moves. Restart its driver."
            return Termination(TerminationReason.FROZEN_SENSOR, text)
        return None
