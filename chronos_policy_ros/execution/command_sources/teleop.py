"""The operator's devices as a command source."""

from collections.abc import Mapping

import numpy as np

from chronos_policy_ros.execution.arm_run import ArmRun
from chronos_policy_ros.execution.command_sources.base import PathSource
from chronos_policy_ros.execution.command_sources.teleop_device import TeleopDevice
from chronos_policy_ros.execution.termination import Termination, TerminationReason
from chronos_policy_ros.execution.trajectory.path import SEGMENT_S
from chronos_policy_ros.execution.trajectory.path_clock import TimeLoss

MAX_LAG_S = 1.0


class TeleopSource(PathSource):
    """Samples the devices every `SEGMENT_S`. An arm without a device holds its position."""

    max_rate = 2.0

    def __init__(
        self,
        runs: Mapping[str, ArmRun],
        now_ns: int,
        time_loss: TimeLoss,
        devices: Mapping[str, TeleopDevice],
    ) -> None:
        super().__init__(runs, now_ns, time_loss)
        self._devices = devices

    def get_termination(self, now_ns: int) -> Termination | None:
        for device in self._devices.values():
            if termination := device.check_timeout(now_ns):
                return termination
        if self.lag_s <= MAX_LAG_S:
            return None
        return Termination(
            TerminationReason.OPERATOR_AHEAD,
            f"The operator is over {MAX_LAG_S:g} s ahead of the arm, which is slowed by "
            f"`{self._clock.binding_limit}`. Move the device more slowly, or raise that limit.",
        )

    def _extend_path(self) -> None:
        path = self._clock.path
        if self._now_s < path.end_s + self._tick_period_s / 2:
            return
        end_s = self._now_s + max(SEGMENT_S - self._tick_period_s, 0)
        samples = {name: one.sample(end_s - path.end_s) for name, one in self._devices.items()}
        count = max(len(states) for states, _ in samples.values())
        values = np.repeat(path.values[-1:], count, axis=0)
        for arm in self._layout.arms:
            if arm.name in samples:
                states, width = samples[arm.name]
                values[:, arm.motion] = states[(np.arange(1, count + 1) * len(states) - 1) // count]
                if arm.gripper is not None:
                    values[-1, arm.gripper] = width
        self._layout.constrain(values)
        times_s = end_s - (end_s - path.end_s) / count * np.arange(count - 1, -1, -1)
        self._clock.set_path(path.join(times_s, values))
