"""Replays a recorded demonstration through the executor, acting as its policy server."""

import threading
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from chronos_policy_ros.array_types import Ints
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.data.decoding.decoded_bag import decode_bag
from chronos_policy_ros.data.episodes.action_labels import compute_action_labels
from chronos_policy_ros.data.episodes.episode import (
    describe_missing_series,
    find_motion_start_ns,
    split_episodes,
)
from chronos_policy_ros.data.rosbag.reader import find_single_bag
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.messages import (
    ActionChunk,
    ExecutorState,
    ExecutorStatus,
    MotionTrace,
    ServerStatus,
)
from chronos_policy_ros.monitor.telemetry import Telemetry
from chronos_policy_ros.polling import wait_until
from chronos_policy_ros.ros.bringup.process_manager import ProcessManager
from chronos_policy_ros.ros.client.startup import make_poller, wait_for_service, wait_until_ready
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.timing.lag_estimation import Signal
from chronos_policy_ros.timing.units import MS, SECOND, to_ns

_PERIOD_NS, _HORIZON = 20 * MS, 25
_SETTLE_NS = SECOND // 2
_STATUS_PERIOD_S = 0.1


class Demonstration(NamedTuple):
    actions: Signal
    measured: dict[str, Signal]

    @classmethod
    def load(cls, robot: Robot, path: Path) -> "Demonstration":
        """Load the first episode of the bag at `path` that has a motion command."""
        for episode in split_episodes(decode_bag(robot, find_single_bag(path))):
            tracks = episode.load_tracks(robot)
            if error_message := describe_missing_series(robot, episode, tracks):
                raise ChronosError(f"{path}: {error_message}")
            if (start_ns := find_motion_start_ns(robot, tracks)) is not None:
                measured = {}
                for name, arm in robot.arms.items():
                    track = tracks[arm.state]
                    measured[name] = Signal(track.capture_ns, track.read_values())
                return cls(compute_action_labels(robot, tracks, start_ns), measured)
        raise ChronosError(f"{path} has no episode with a motion command. Name another bag.")


def compute_leads_ns(robot: Robot) -> Ints:
    """Return the lead time of each arm's targets and of its gripper's, as for a policy's chunk."""
    leads_s = [
        lead for arm in robot.arms.values() for lead in arm.get_command_leads_s(arm.measured_labels)
    ]
    return np.array([to_ns(lead_s) for lead_s in leads_s], np.int64)


class DemonstrationPlayer:
    def __init__(self, connection: NodeHandle, stack: ProcessManager, robot: Robot) -> None:
        self._connection, self._stack, self._robot = connection, stack, robot
        self._telemetry = Telemetry(max_length=None)
        self._poll = make_poller(connection, stack, self._telemetry, (ExecutorStatus, MotionTrace))
        connection.create_typed_publisher(ActionChunk)
        connection.create_typed_publisher(ServerStatus)

    def play(self, demonstration: Demonstration) -> float:
        """Move to the start, replay, and return the RMS error against the recorded motion."""
        done = threading.Event()
        # A start blocks on the controller's responses, and the executor needs server statuses
        # during that time.
        statuses = threading.Thread(target=self._send_statuses, args=[done], daemon=True)
        statuses.start()
        try:
            return self._play(demonstration)
        finally:
            done.set()
            statuses.join()

    def _send_statuses(self, done: threading.Event) -> None:
        while not done.wait(_STATUS_PERIOD_S):
            self._connection.publish(ServerStatus(time.monotonic_ns(), "demonstration", "none"))

    def _play(self, demonstration: Demonstration) -> float:
        actions = demonstration.actions
        first_ns, last_ns = int(actions.times_ns[0]), int(actions.times_ns[-1])
        wait_for_service(self._connection, self._stack, "executor/check")
        wait_until_ready(self._connection, self._poll, 10)
        # The status topic may connect later than the services, and lag behind the start response.
        wait_until(lambda: self._get_latest_status() is not None, 10)
        self._connection.call("executor/start")
        wait_until(self._has_run_started)
        moved_ns = time.time_ns()
        while time.time_ns() - moved_ns < _SETTLE_NS:
            self._send_chunk(actions, None)
            latest = [traces[-1] for traces in self._telemetry.traces.values()]
            rows = (trace.targets.reshape(len(trace.sent_ns), -1) for trace in latest)
            is_moving = any(np.ptp(targets, axis=0).max() > 1e-3 for targets in rows)
            if not latest or is_moving or self._get_lag_ns() > _PERIOD_NS:
                moved_ns = time.time_ns()
        shift_ns = time.time_ns() + _SETTLE_NS - first_ns
        while time.time_ns() - self._get_lag_ns() - shift_ns < last_ns + _SETTLE_NS:
            self._send_chunk(actions, shift_ns)
        self._connection.call("executor/stop")
        errors = []
        for name, recorded in demonstration.measured.items():
            motion = self._telemetry.get_motions(name)[-1][1]
            times_ns, values = motion.slice_time(first_ns + shift_ns, last_ns + shift_ns)
            expected = recorded.interpolate(times_ns - shift_ns)[:, : values.shape[1]]
            errors.append(np.square(expected - values).sum(axis=1).mean())
        return float(np.sqrt(max(errors)))

    def _get_latest_status(self) -> ExecutorStatus | None:
        self._poll()
        return self._telemetry.executor

    def _get_lag_ns(self) -> int:
        status = self._get_latest_status()
        return to_ns(status.lag_ms / 1000) if status else 0

    def _has_run_started(self) -> bool:
        status = self._get_latest_status()
        return status is not None and status.run_start_ns > 0

    def _send_chunk(self, actions: Signal, shift_ns: int | None) -> None:
        """Send a chunk of `actions` delayed by `shift_ns`. If None, hold the first action."""
        time.sleep(0.1)
        status, now_ns = self._get_latest_status(), time.time_ns()
        if status is None or status.state != ExecutorState.RUNNING:
            raise ChronosError(f"The replay has ended early. {self._telemetry.format_headline()}")
        leads = compute_leads_ns(self._robot)
        horizon = _HORIZON + int(leads.max()) // _PERIOD_NS
        times_ns = now_ns + _PERIOD_NS * np.arange(horizon)
        first_times_ns = np.full(horizon, actions.times_ns[0])
        values = actions.interpolate(
            first_times_ns if shift_ns is None else times_ns - shift_ns
        ).ravel()
        chunk = ActionChunk(status.run, now_ns, now_ns, now_ns, _PERIOD_NS, horizon, values, leads)
        self._connection.publish(chunk)
