"""A scripted operator that monitors a policy on Conveyor, and takes over when it fails."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from chronos_policy_ros import serialization
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.config.teleop import CommandTopic, TeleopConfig
from chronos_policy_ros.data.rosbag.writer import BagWriter
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.evaluation.rollout import Rollout
from chronos_policy_ros.evaluation.simulated_stack import RolloutConfig
from chronos_policy_ros.execution.motion_trace import MotionTraceBuffer
from chronos_policy_ros.execution.trajectory.target_limiter import TargetLimiter
from chronos_policy_ros.messages import TOPICS, MotionTrace, get_type_name, pack
from chronos_policy_ros.sim.collect import SUCCESS_MARKERS, write_messages, write_sensors
from chronos_policy_ros.sim.config import SimConfig, get_task_robot_file
from chronos_policy_ros.sim.scripted_operator import FIRST_SEED, PERIOD_NS
from chronos_policy_ros.sim.tasks.conveyor import Conveyor, ConveyorExpert
from chronos_policy_ros.timing.units import SECOND, to_ns

TASK = "conveyor"
# Disjoint from the demonstration seeds and the evaluation seeds.
_FIRST_SEED = 3 * FIRST_SEED
_STEP_S = PERIOD_NS / SECOND
_GRASP_TIMEOUT_NS = 2 * SECOND
_MAX_CORRECTION_NS = 8 * SECOND
# The teleoperation device's pose minus the arm's target.
_DEVICE_OFFSET = np.array([1.5, -1, 0.5, 0, 0, 0, 0])
_MAX_UNCORRECTED_RUNS = 100


class CorrectionResult(NamedTuple):
    duration_s: float
    """How long the operator commanded the arm."""
    success: bool


class InterventionConfig(NamedTuple):
    timing: str
    """The timing condition that the policy runs under."""
    reaction_s: tuple[float, float]
    """The range of the delay from a mistake to the takeover, sampled once per run."""


_NOMINAL = InterventionConfig("nominal", (0.15, 0.15))
DEGRADED_TIMING_INTERVENTIONS = InterventionConfig("combined", (0.05, 0.5))
"""A delayed policy observes its mistakes late, so these episodes include late recoveries."""


def collect_corrections(
    model: Path,
    seconds: float,
    output_directory: Path,
    sim_config: SimConfig,
    config: InterventionConfig = _NOMINAL,
) -> list[CorrectionResult]:
    """Run the policy until corrections total `seconds`. Write each successful one as an episode."""
    robot_file = get_task_robot_file(TASK)
    rollout_config = RolloutConfig(
        TASK, _add_teleop_device(load_robot(robot_file)), model, config.timing
    )
    runs: list[CorrectionResult] = []
    while sum(run.duration_s for run in runs) < seconds:
        recent = runs[-_MAX_UNCORRECTED_RUNS:]
        if len(recent) == _MAX_UNCORRECTED_RUNS and not any(run.duration_s for run in recent):
            raise ChronosError(f"{model} had no takeover in {len(recent)} runs. Use a weaker one.")
        seed = _FIRST_SEED + len(runs)
        reaction_ns = to_ns(np.random.default_rng([seed, 1]).uniform(*config.reaction_s))
        # Simulate without recording first, which is cheap compared with rendering every image.
        runs.append(_SupervisedRun(rollout_config, seed, reaction_ns).run())
        if runs[-1].duration_s and runs[-1].success:
            with BagWriter(output_directory / f"episode_{len(runs):04d}", robot_file) as bag:
                _SupervisedRun(rollout_config, seed, reaction_ns).record(bag, sim_config)
    return runs


def _add_teleop_device(robot: Robot) -> Robot:
    operator = TeleopConfig(
        commands=CommandTopic(topic="leader/pose", type=serialization.POSE),
        gripper_commands=CommandTopic(topic="leader/width", type=serialization.WIDTH),
    )
    arms = {name: arm.model_copy(update={"operator": operator}) for name, arm in robot.arms.items()}
    return robot.model_copy(update={"arms": arms})


def _is_failing(world: Conveyor) -> bool:
    """Return whether the gripper closes or descends beside the cube, or has timed out."""
    tool, cube, width_m = world.arm.pose[:3], world.cube, world.arm.width
    if world.is_cube_grasped or math.dist(cube[:2], world.bin[:2]) < 0.1:
        return False
    is_misaligned = math.dist(tool[:2], cube[:2]) > 0.025
    is_lowered = tool[2] - cube[2] < 0.04
    is_empty_grasp = width_m < 0.08 and math.dist(tool, cube) > 0.025
    return (is_misaligned and is_lowered) or is_empty_grasp or world.time_ns > _GRASP_TIMEOUT_NS


class _SupervisedRun:
    """One run. The operator uses only the current state, and finishes the task after a takeover."""

    def __init__(self, rollout_config: RolloutConfig, seed: int, reaction_ns: int) -> None:
        self._reaction_ns = reaction_ns
        self._episode = Rollout(rollout_config, seed)
        assert isinstance(self._episode.world, Conveyor)
        self._world = self._episode.world
        self._robot = rollout_config.robot
        (self._arm,) = self._episode.executor.arms.values()
        self._width_m = self._world.arm.width
        self._correction_ns = 0

    def run(self) -> CorrectionResult:
        for _ in self._iter_ticks():
            pass
        return CorrectionResult(self._correction_ns / SECOND, self._episode.outcome.success)

    def record(self, bag: BagWriter, sim_config: SimConfig) -> None:
        """Run the episode, and write the messages that the recorder node would to `bag`."""
        episode, name = self._episode, self._arm.name
        tracer = MotionTraceBuffer(name, cartesian=True)
        for _ in self._iter_ticks():
            now_ns = episode.now_ns
            write_sensors(bag, episode.drivers, sim_config, self._world.time_ns, now_ns)
            tracer.add(now_ns - PERIOD_NS, episode.commands[name], self._arm.state)
            if trace := tracer.drain(episode.executor.start_ns):
                bag.write(TOPICS[MotionTrace], get_type_name(MotionTrace), now_ns, pack(trace))
        write_messages(bag, episode.now_ns, SUCCESS_MARKERS)

    def _iter_ticks(self) -> Iterator[None]:
        ticks, last_ok_ns = self._episode.iter_ticks(), 0
        for _ in ticks:
            yield
            if (width_m := self._episode.commands[self._arm.name].width) is not None:
                self._width_m = width_m
            if not _is_failing(self._world):
                last_ok_ns = self._world.time_ns
            elif self._world.time_ns - last_ok_ns >= self._reaction_ns and self._episode.is_running:
                yield from self._run_takeover(ticks)
                return

    def _run_takeover(self, ticks: Iterator[None]) -> Iterator[None]:
        episode, arm = self._episode, self._arm
        assert arm.run
        episode.executor.take_over(episode.now_ns)
        expert = ConveyorExpert(self._world)
        device_motion = TargetLimiter(
            self._robot, arm.config, arm.run.target_limiter.stopping_target
        )
        arm.on_device_width(self._width_m)
        arm.on_device_state(device_motion.target + _DEVICE_OFFSET, episode.now_ns - PERIOD_NS)
        while episode.is_running and self._correction_ns < _MAX_CORRECTION_NS:
            desired_pose, width_m = expert.compute_action(_STEP_S)
            device_motion.track(desired_pose, self._world.arm.pose, _STEP_S)
            device_pose = device_motion.target + _DEVICE_OFFSET
            episode.executor.on_teleop_fault(arm.on_device_state(device_pose, episode.now_ns))
            episode.executor.on_teleop_fault(arm.on_device_width(width_m))
            self._correction_ns += PERIOD_NS
            if not episode.is_running:
                return
            next(ticks)
            yield
