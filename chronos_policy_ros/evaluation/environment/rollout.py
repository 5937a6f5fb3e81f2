"""Rollouts of a policy in an environment."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from chronos_policy_ros.config.arms import Arm
from chronos_policy_ros.config.streams import Stream
from chronos_policy_ros.evaluation.environment.actions import join_commands
from chronos_policy_ros.evaluation.environment.episode import EnvironmentEpisode
from chronos_policy_ros.evaluation.simulated_stack import MAX_TICK_NS, RolloutConfig, SimulatedStack
from chronos_policy_ros.execution.command import Command
from chronos_policy_ros.messages import Outcome
from chronos_policy_ros.parallel import map_parallel
from chronos_policy_ros.runtime.factory import check_model
from chronos_policy_ros.timing.conditions import validate_timing
from chronos_policy_ros.timing.units import SIMULATED_EPOCH_NS, to_ns


def evaluate(config: RolloutConfig, seeds: range) -> Iterator[Outcome]:
    validate_timing(config.timing)
    check_model(config.model, config.robot)
    yield from map_parallel(partial(EnvironmentRollout.run_episode, config), seeds)


class EnvironmentRollout(SimulatedStack):
    """A step begins with the executor's current targets. Its observation is captured at its end."""

    def __init__(self, config: RolloutConfig, seed: int) -> None:
        self._episode = EnvironmentEpisode(config.task, config.robot, seed)
        super().__init__(config, seed)
        arms = config.robot.arms
        period_ns = min(MAX_TICK_NS, *(to_ns(arm.controller.period_s) for arm in arms.values()))
        ticks_per_step = math.ceil(self._episode.step_ns / period_ns)
        self._tick_ns = self._warm_up_tick_ns = self._episode.step_ns // ticks_per_step
        self._step_ns = ticks_per_step * self._tick_ns
        self._held = {name: self._measure_command(arm) for name, arm in arms.items()}
        """Each arm's latest command, with its gripper's latest width."""

    def _measure_command(self, arm: Arm) -> Command:
        width = float(self._episode.read_value(arm.gripper.state)[0]) if arm.gripper else None
        return Command(self._episode.read_value(arm.state), width)

    @property
    def outcome(self) -> Outcome:
        return self._episode.outcome or self._episode.make_outcome(self.executor.termination.reason)

    @property
    def _has_ended(self) -> bool:
        return self._episode.outcome is not None

    @property
    def _is_between_steps(self) -> bool:
        return (self.now_ns - SIMULATED_EPOCH_NS) % self._step_ns == 0

    def _is_capture_due(self, stream: Stream) -> bool:
        return self._is_between_steps

    def _make_message(self, name: str, stream: Stream) -> Any:
        return self._episode.make_message(name, self.now_ns)

    def _advance(self) -> None:
        for name, command in self.commands.items():
            width = self._held[name].width if command.width is None else command.width
            self._held[name] = command._replace(width=width)
        if self.is_running and self._is_between_steps:
            self._episode.step(join_commands(self._config.robot, self._held))
        self.now_ns += self._tick_ns
