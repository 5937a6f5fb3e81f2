"""Latency of one LeRobot checkpoint on Conveyor, through this stack and through LeRobot's."""

import shlex
import tempfile
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from chronos_policy_ros.benchmarks.lerobot_latency import entry_points, peer
from chronos_policy_ros.benchmarks.lerobot_latency.bridge import LeRobotBridge
from chronos_policy_ros.benchmarks.result import BenchmarkResult
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.evaluation.simulated_stack import summarize_outcomes
from chronos_policy_ros.messages import ActionChunk, ChunkReport, MotionTrace, Outcome
from chronos_policy_ros.monitor.telemetry import Telemetry
from chronos_policy_ros.ros.bringup.process_manager import ProcessManager
from chronos_policy_ros.ros.client.startup import make_poller
from chronos_policy_ros.ros.core.namespaces import ROS_ARGS
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.runtime.adapters.factory import resolve_model_argument
from chronos_policy_ros.runtime.adapters.feature_mapping import RobotMapping
from chronos_policy_ros.runtime.adapters.lerobot import find_lerobot_python, resolve_policy_file
from chronos_policy_ros.runtime.adapters.lerobot_config import LerobotCheckpoint, find_checkpoint
from chronos_policy_ros.runtime.adapters.worker import bootstrap
from chronos_policy_ros.runtime.threads import choose_thread_count
from chronos_policy_ros.sim.config import get_task_robot_file
from chronos_policy_ros.sim.nodes.episodes import EpisodeRunner
from chronos_policy_ros.sim.processes import make_sim_options, make_sim_process, make_sim_processes
from chronos_policy_ros.timing.conditions import (
    NO_INJECTION,
    parse_timing_condition,
    validate_timing,
)
from chronos_policy_ros.timing.units import MS

_TASK = "conveyor"
_QUIET_ROS_ARGS = [ROS_ARGS, "--log-level", "warn"]
# Offsets the camera rate from the control rate, so images arrive at every phase of the loop.
_CAMERA_RATE_OFFSET_HZ = 0.5


class _LatencyRun(NamedTuple):
    outcomes: list[Outcome]
    followed_ns: Sequence[Sequence[int]]
    """For each executed chunk: the capture time, request time and first command time."""


def benchmark_loop_latency(
    model: Path | None, config: Path | None, timing: str, episodes: int
) -> BenchmarkResult:
    """Measure the time from image capture to the first resulting command, minus inference."""
    config = config or get_task_robot_file(_TASK)
    with tempfile.TemporaryDirectory() as path:
        comparison = _LatencyComparison(
            model, config, validate_timing(timing), episodes, Path(path)
        )
        ours = comparison.compute_metrics(comparison.run_chronos())
        modes = {"lerobot": False}
        # Injected timing has fewer images than actions, so waiting would slow LeRobot's loop.
        if timing == NO_INJECTION:
            modes["lerobot_waiting_for_frames"] = True
        baselines = {
            name: comparison.compute_metrics(comparison.run_lerobot(waits_for_frames=waits))
            for name, waits in modes.items()
        }
    p50_ms, p99_ms = (min(run[key] for run in baselines.values()) for key in ("p50_ms", "p99_ms"))
    details = {"ratio_p99": round(p99_ms / ours["p99_ms"], 2), "chronos": ours, **baselines}
    return BenchmarkResult(ours["p50_ms"], p50_ms, "ms, median", details)


class _LatencyComparison:
    def __init__(
        self, model: Path | None, config: Path, timing: str, episodes: int, directory: Path
    ) -> None:
        self._episodes, self._directory = episodes, directory
        self._robot = robot = load_robot(config)
        model_path, policy_config = resolve_model_argument(model or Path())
        if not (checkpoint_path := find_checkpoint(model_path)):
            raise ChronosError("`bench loop` needs a LeRobot checkpoint. Name one with --model.")
        checkpoint = LerobotCheckpoint(checkpoint_path)
        self._policy_config = policy_config = resolve_policy_file(policy_config, checkpoint, robot)
        self._mapping = RobotMapping(policy_config, robot)
        self._python = find_lerobot_python(policy_config)
        horizon = checkpoint.config.chunk_size
        if (
            checkpoint.config.n_obs_steps > 1
            or not horizon
            or list(policy_config.inputs) != [peer.STATE]
        ):
            raise ChronosError(
                "LeRobot's server needs a policy with n_obs_steps=1, a chunk_size, and only "
                f"images and {peer.STATE} as inputs. Name a policy such as ACT."
            )
        assert policy_config.rate_hz and policy_config.actions
        self._spec = self._mapping.build_spec(
            "", np.zeros((horizon, len(policy_config.actions))), {}
        )
        self._setup = peer.PeerConfig(
            checkpoint=str(checkpoint.directory),
            policy_type=checkpoint.config.type,
            prompt=policy_config.prompt,
            rate_hz=policy_config.rate_hz,
            request_rate_hz=robot.policy.request_rate_hz,
            horizon=horizon,
            state=policy_config.inputs[peer.STATE],
            actions=policy_config.actions,
            cameras={
                key: robot.streams[camera.stream].value_shape
                for key, camera in policy_config.cameras.items()
            },
            threads=choose_thread_count(robot.policy.threads),
            timing=timing,
            model_log=str(directory / "model.log"),
        )
        camera_hz = policy_config.rate_hz - _CAMERA_RATE_OFFSET_HZ
        if timing != NO_INJECTION:
            camera_hz = parse_timing_condition(timing).image_hz[1]
        self._options = make_sim_options(
            _TASK,
            config,
            model=self._write_timed_policy_file(),
            rig=f"camera_hz={camera_hz}",
            timing=timing,
            out=directory / "run_log",
        )

    def run_chronos(self) -> _LatencyRun:
        telemetry = Telemetry(max_length=None)
        with (
            ProcessManager(make_sim_processes(self._options), _QUIET_ROS_ARGS) as stack,
            NodeHandle("_bench") as connection,
        ):
            message_types = ActionChunk, ChunkReport, MotionTrace
            poll = make_poller(connection, stack, telemetry, message_types)
            outcomes = list(islice(EpisodeRunner(connection, poll).run_episodes(0), self._episodes))
        sent_ns = np.concatenate([trace.sent_ns for trace in telemetry.traces["arm"]])
        followed_ns = []
        for chunk, report in telemetry.requests:
            if report.followed and report.usable_ns <= sent_ns[-1]:
                capture_ns = chunk.capture_ns[list(chunk.streams).index("camera")]
                command_ns = sent_ns[np.searchsorted(sent_ns, report.usable_ns)]
                followed_ns.append((capture_ns, chunk.request_ns, command_ns))
        return _LatencyRun(outcomes, followed_ns)

    def run_lerobot(self, *, waits_for_frames: bool) -> _LatencyRun:
        setup = self._setup._replace(waits_for_frames=waits_for_frames)
        with (
            ProcessManager([make_sim_process("sim", self._options)], _QUIET_ROS_ARGS),
            NodeHandle("_bench") as connection,
            LeRobotBridge(connection, self._robot, self._mapping, self._spec) as bridge,
        ):
            bridge.start(self._python, setup, self._directory)
            outcomes = [bridge.run_episode(seed) for seed in range(self._episodes)]
            return _LatencyRun(outcomes, bridge.followed_ns)

    def compute_metrics(self, run: _LatencyRun) -> dict[str, Any]:
        """Summarize the latest run. Each chunk is paired with the next logged prediction."""
        capture_ns, request_ns, command_ns = np.array(run.followed_ns).T
        start_ns, end_ns = np.loadtxt(self._setup.model_log, np.int64).T
        model_ns = (end_ns - start_ns)[np.searchsorted(start_ns, request_ns)]
        overhead_ms = (command_ns - capture_ns - model_ns) / MS
        return {
            "p50_ms": round(float(np.median(overhead_ms)), 2),
            "p99_ms": round(float(np.percentile(overhead_ms, 99)), 2),
            "model_ms": round(float(np.median(model_ns)) / MS, 2),
            "chunks": len(overhead_ms),
            **summarize_outcomes(run.outcomes),
        }

    def _write_timed_policy_file(self) -> Path:
        """Write a policy file whose `python` adds inference timing and then runs our worker."""
        setup, python = self._setup, self._directory / "python"
        function = f"{entry_points.__name__}:{entry_points.run_timed_worker.__name__}"
        argv = [self._python, bootstrap.__file__, function, setup.policy_type, setup.model_log]
        python.write_text(f'#!/bin/sh\nexec {shlex.join(argv)} "$@"\n')
        python.chmod(0o700)
        path = self._directory / "policy.yaml"
        update = {"model": setup.checkpoint, "python": str(python)}
        path.write_text(self._policy_config.model_copy(update=update).text, encoding="utf-8")
        return path
