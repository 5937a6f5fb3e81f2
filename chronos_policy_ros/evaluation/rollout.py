"""Rollouts of the simulated tasks."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from chronos_policy_ros.config.streams import Stream
from chronos_policy_ros.evaluation.simulated_stack import MAX_TICK_NS, RolloutConfig, SimulatedStack
from chronos_policy_ros.messages import Outcome
from chronos_policy_ros.parallel import map_parallel
from chronos_policy_ros.runtime.factory import check_model
from chronos_policy_ros.sim.config import SimConfig, validate_look
from chronos_policy_ros.sim.tasks.registry import get_simulator
from chronos_policy_ros.sim.world import STEP_NS
from chronos_policy_ros.timing.conditions import validate_timing
from chronos_policy_ros.timing.units import SECOND, to_ns

_SIM_CONFIG = SimConfig()


def evaluate(config: RolloutConfig, seeds: range) -> Iterator[Outcome]:
    validate_timing(config.timing)
    validate_look(config.look)
    check_model(config.model, config.robot)
    yield from map_parallel(partial(Rollout.run_episode, config), seeds)


class Rollout(SimulatedStack):
    def __init__(self, config: RolloutConfig, seed: int) -> None:
        self.world, self.drivers = get_simulator(config.task, _SIM_CONFIG, config.look)
        self.drivers.reset(seed)
        super().__init__(config, seed)
        (arm,) = config.robot.arms.values()
        self._tick_ns = STEP_NS if to_ns(arm.controller.period_s) < MAX_TICK_NS else MAX_TICK_NS

    @property
    def outcome(self) -> Outcome:
        outcome = self.world.outcome or self.world.make_outcome(self.executor.termination.reason)
        return outcome._replace(duration_s=self.world.time_ns / SECOND)

    @property
    def _has_ended(self) -> bool:
        return self.world.outcome is not None

    def _is_capture_due(self, stream: Stream) -> bool:
        return _SIM_CONFIG.is_capture_due_on_tick(stream.topic, self.now_ns, STEP_NS)

    def _make_message(self, name: str, stream: Stream) -> Any:
        return self.drivers.make_message(stream.topic, self.now_ns)

    def _advance(self) -> None:
        arm = self.world.arm
        for command in self.commands.values():
            arm.target = command.target
            if command.width is not None:
                arm.set_gripper_width(command.width)
            if command.stiffness is not None:
                arm.stiffness = command.stiffness
        for step in range(self._tick_ns // STEP_NS):
            if step > 0:
                self._read_due_sensors()
            self.world.step()
            self.now_ns += STEP_NS
