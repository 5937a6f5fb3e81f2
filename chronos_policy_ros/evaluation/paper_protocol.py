"""The policy server as the paper's experiments run it."""

from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.runtime.policy import ChunkPolicy
from chronos_policy_ros.runtime.policy_runner import PolicyRunner
from chronos_policy_ros.runtime.server import Server
from chronos_policy_ros.runtime.serving.request_trigger import RequestTrigger

_ACTIONS_PER_REQUEST = 8


class PaperProtocolServer(Server):
    """Requests a chunk every 8 actions, from the latest samples, with its delay known in advance.

    The start delay is not capped at the trained maximum, and chunks are not blended.
    """

    def __init__(self, robot: Robot, policy: ChunkPolicy, timing: str, seed: int) -> None:
        super().__init__(robot, policy, timing, seed)
        self.runner = PolicyRunner(policy, seed, latest=True)
        self._request_period_ns = _ACTIONS_PER_REQUEST * policy.spec.action_period_ns
        self._trigger = RequestTrigger(self._request_period_ns, on_images=False)
        self._blends_chunks = False
        self._delay_ns = 0

    @property
    def has_latency_estimate(self) -> bool:
        return True

    def _draw_injected_delay_ns(self) -> int:
        """Draw a whole number of action periods. A run's first request is not delayed."""
        self._delay_ns = 0
        if self._injector is not None and self._previous_chunk is not None:
            self._delay_ns = self._injector.sample_inference_delay_ns(self._spec.action_period_ns)
        return self._delay_ns

    def _estimate_latency_ns(self) -> tuple[int, int]:
        return self._delay_ns, self._delay_ns

    def _limit_start_delay_ns(self, delay_ns: int) -> int:
        return delay_ns
