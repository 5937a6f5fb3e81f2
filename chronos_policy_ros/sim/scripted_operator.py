"""Scripted operators that turn a task's expert into one demonstration episode."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from chronos_policy_ros import serialization
from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.execution.trajectory.target_limiter import TargetLimiter
from chronos_policy_ros.sim import drivers
from chronos_policy_ros.sim.tasks.registry import load_task
from chronos_policy_ros.sim.world import World
from chronos_policy_ros.timing.units import MS, SECOND, to_ns

_SPEED_SCALE_RANGE = (0.85, 1.15)
_DRIFT_RANGE_HZ = (0.2, 1.0)
_SINUSOID_COUNT = 4
_PAUSE_PROBABILITY = 0.3
# Separates these random draws from the task's, which use the same seed.
_RNG_STREAM = 0x4A2D


class MotionVariation:
    """A random speed scale, a drifting aim offset and, in some episodes, one pause."""

    def __init__(self, seed: int) -> None:
        rng = np.random.default_rng([seed, _RNG_STREAM])
        self.speed_scale = rng.uniform(*_SPEED_SCALE_RANGE)
        """The factor applied to the expert's nominal speeds."""
        self._drift_hz = rng.uniform(*_DRIFT_RANGE_HZ, (_SINUSOID_COUNT, 3))
        self._phases = rng.random((_SINUSOID_COUNT, 3))
        self._pause_s = rng.uniform(0.3, 1.0)
        self._resume_s = self._pause_s
        if rng.random() < _PAUSE_PROBABILITY:
            self._resume_s += rng.uniform(0.2, 0.5)
        self._time_s = 0.0

    def advance(self, step_s: float) -> None:
        self._time_s += step_s

    @property
    def is_paused(self) -> bool:
        return self._pause_s <= self._time_s < self._resume_s

    @property
    def drift(self) -> Floats:
        """Three smoothly varying values, each with zero mean and unit standard deviation."""
        sinusoids = np.sin(math.tau * (self._drift_hz * self._time_s + self._phases))
        drift: Floats = sinusoids.sum(axis=0) * math.sqrt(2 / _SINUSOID_COUNT)
        return drift


def clip_norm(vector: Floats, limit: float) -> Floats:
    """Return `vector`, scaled down to a norm of `limit` if its norm is larger."""
    length = float(np.linalg.norm(vector))
    return vector if length <= limit else vector * (limit / length)


PERIOD_NS = 10 * MS
# Keeps demonstration seeds disjoint from evaluation seeds, which count up from small numbers.
FIRST_SEED = 10**9
_STEP_S = PERIOD_NS / SECOND
_DISTURBANCE_DURATION_NS = 150 * MS
# The smallest change that an input device sends, in metres or quaternion components.
_DEADBAND = 1e-4

MessageBatch = list[tuple[str, Any]]
"""Pairs of topic and message."""


class _BaseOperator(ABC):
    """Resets `world` on construction. Call `compute_commands` every `PERIOD_NS` afterwards."""

    _max_duration_ns = 8 * SECOND

    def __init__(self, task: str, world: World, robot: Robot, seed: int, attempt: int) -> None:
        self._task = load_task(task)
        self._world = world
        (self._arm,) = robot.arms.values()
        world.reset(FIRST_SEED + seed + attempt * 10**7)
        self._expert = self._task.expert(world)
        self._motion = TargetLimiter(robot, self._arm, world.arm.pose)
        self._rng = np.random.default_rng([seed, attempt])

    @property
    def done(self) -> bool:
        return self._world.outcome is not None or self._world.time_ns >= self._max_duration_ns

    @abstractmethod
    def compute_commands(self, stamp_ns: int) -> MessageBatch:
        """Command the arm within the executor's limits, and return the messages to record."""

    def _sample_duration_ns(self, low_s: float, high_s: float) -> int:
        return to_ns(self._rng.uniform(low_s, high_s))

    def _make_target_command(self, stamp_ns: int) -> tuple[str, Any]:
        return drivers.TARGET_POSE, serialization.make_pose_message(
            stamp_ns, drivers.FRAME_ID, self._motion.target
        )


class ScriptedOperator(_BaseOperator):
    """Sends a command on every tick, with perturbations that a policy must learn to recover from.

    Some episodes start late. Some start with a period of aim error whose commands are not recorded.
    All have disturbance forces, which move the arm but appear in no command. A task whose standard
    deviations are zero has neither aim errors nor disturbances.
    """

    def __init__(self, task: str, world: World, robot: Robot, seed: int, attempt: int) -> None:
        super().__init__(task, world, robot, seed, attempt)
        self._start_ns = self._sample_duration_ns(0, 0.9) if self._rng.random() < 0.7 else 0
        self._takeover_ns = self._start_ns
        if self._rng.random() < 0.4 and any(self._task.aim_error_std_m):
            self._expert.aim_error_m = self._rng.normal(0, self._task.aim_error_std_m)
            self._takeover_ns += self._sample_duration_ns(*self._task.aim_error_range_s)
        self._disturbance_ns = self._start_ns + self._sample_duration_ns(0, 1)

    def compute_commands(self, stamp_ns: int) -> MessageBatch:
        arm, time_ns = self._world.arm, self._world.time_ns
        if time_ns >= self._disturbance_ns + _DISTURBANCE_DURATION_NS:
            arm.disturbance_n, arm.disturbance_nm = np.zeros((2, 3))
            self._disturbance_ns = time_ns + self._sample_duration_ns(0.2, 1.2)
        elif time_ns >= self._disturbance_ns and not arm.disturbance_n.any():
            arm.disturbance_n = self._rng.normal(0, self._task.force_std_n)
            if self._task.torque_std_nm:
                arm.disturbance_nm = self._rng.normal(0, self._task.torque_std_nm, 3)
        if time_ns < self._start_ns:
            return self._make_grasp_commands()
        if time_ns >= self._takeover_ns:
            self._expert.aim_error_m = np.zeros(3)
        desired_pose, width = self._expert.compute_action(_STEP_S)
        self._motion.track(desired_pose, arm.pose, _STEP_S)
        arm.target = self._motion.target
        arm.set_gripper_width(width)
        if time_ns < self._takeover_ns:
            return self._make_grasp_commands()
        messages = [self._make_target_command(stamp_ns)]
        if self._arm.gripper:
            messages.append((drivers.TARGET_GRIPPER, serialization.make_width_message(width)))
        return messages

    def _make_grasp_commands(self) -> MessageBatch:
        """Repeat the initial grasp. Without it the label is the measured width: zero grip force."""
        width = self._world.starting_grip_m
        if width is None:
            return []
        return [(drivers.TARGET_GRIPPER, serialization.make_width_message(width))]


class HumanLikeOperator(_BaseOperator):
    """Imitates human teleoperation: sends only changed targets, pauses, and corrects its aim.

    It starts with an aim error. If the task's `allows_pauses` is set, it pauses at random times and
    after each gripper motion.
    """

    _max_duration_ns = 16 * SECOND

    def __init__(self, task: str, world: World, robot: Robot, seed: int, attempt: int) -> None:
        super().__init__(task, world, robot, seed, attempt)
        self._resume_ns = self._sample_duration_ns(0.3, 0.7)
        self._next_pause_ns = self._resume_ns + self._sample_duration_ns(0.4, 1.5)
        self._correct_ns = self._resume_ns + self._sample_duration_ns(0.4, 0.9)
        self._expert.aim_error_m = self._rng.normal(0, self._task.aim_error_std_m)
        self._target = self._motion.target
        self._width = world.arm.width
        self._is_gripper_moving = False

    def compute_commands(self, stamp_ns: int) -> MessageBatch:
        arm, time_ns = self._world.arm, self._world.time_ns
        if time_ns >= self._correct_ns:
            self._expert.aim_error_m = np.zeros(3)
        messages = []
        if time_ns < self._resume_ns:
            self._motion.brake(_STEP_S)
        else:
            desired_pose, width = self._expert.compute_action(_STEP_S)
            self._motion.track(desired_pose, arm.pose, _STEP_S)
            was_gripper_moving = self._is_gripper_moving
            self._is_gripper_moving = (
                self._arm.gripper is not None and abs(width - self._width) > _DEADBAND
            )
            if self._is_gripper_moving:
                self._width = width
                arm.set_gripper_width(width)
                messages.append((drivers.TARGET_GRIPPER, serialization.make_width_message(width)))
            elif self._task.allows_pauses and (
                was_gripper_moving or time_ns >= self._next_pause_ns
            ):
                self._resume_ns = time_ns + self._sample_duration_ns(0.25, 0.7)
                self._next_pause_ns = self._resume_ns + self._sample_duration_ns(1, 2)
        if np.abs(self._motion.target - self._target).max() > _DEADBAND:
            self._target = arm.target = self._motion.target
            messages.append(self._make_target_command(stamp_ns))
        return messages
