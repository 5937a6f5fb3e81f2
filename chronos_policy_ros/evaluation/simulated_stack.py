"""The server and executor cores of a real robot, stepped together on a simulated clock."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.config.streams import Stream
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.evaluation.paper_protocol import PaperProtocolServer
from chronos_policy_ros.execution.command import Command
from chronos_policy_ros.execution.executor import Executor
from chronos_policy_ros.messages import ActionChunk, ExecutorState, Outcome
from chronos_policy_ros.runtime.factory import open_policy
from chronos_policy_ros.runtime.policy import ChunkPolicy
from chronos_policy_ros.runtime.server import Server
from chronos_policy_ros.sensors.reader import StreamReader
from chronos_policy_ros.timing.units import MS, SECOND, SIMULATED_EPOCH_NS

MAX_TICK_NS = 10 * MS
_COMPUTE_NS = 5 * MS
"""The simulated duration of inference and transport, before any injected delay."""
_STATUS_PERIOD_NS = 100 * MS
_WARMUP_TIMEOUT_NS = 10 * SECOND
_policy_cache: dict[Path, ChunkPolicy] = {}


class RolloutConfig(NamedTuple):
    """The policy to evaluate, with its task and timing condition."""

    task: str
    """The name of a simulated task, or the `MODULE:FACTORY` of an environment."""
    robot: Robot
    model: Path
    timing: str = "nominal"
    paper: bool = False
    mask_force: bool = False
    """Whether every force input of the model is replaced by zeros."""
    look: str = "usual"
    speed: float = 1


def summarize_outcomes(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    return {
        "episodes": len(outcomes),
        "successes": sum(outcome.success for outcome in outcomes),
        "reasons": dict(Counter(outcome.reason for outcome in outcomes).most_common()),
    }


def _get_cached_policy(model: Path, robot: Robot) -> ChunkPolicy:
    """Return the reset policy, opened once per process, with one thread for parallel rollouts."""
    if model not in _policy_cache:
        section = robot.policy.model_copy(update={"backend": "cpu", "threads": 1})
        _policy_cache[model] = open_policy(model, robot.model_copy(update={"policy": section}))
    _policy_cache[model].reset()
    return _policy_cache[model]


class SimulatedStack(ABC):
    """One episode. A subclass connects it to a simulator."""

    _warm_up_tick_ns = MAX_TICK_NS

    def __init__(self, config: RolloutConfig, seed: int) -> None:
        # A simulator has no enabling switch, and no hardware that a wrong model could damage.
        section = config.robot.policy.model_copy(update={"allow_failed_validation": True})
        robot = config.robot.model_copy(
            update={"enable": None, "from_dataset": False, "policy": section}
        )
        server_class = PaperProtocolServer if config.paper else Server
        policy = _get_cached_policy(config.model, robot)
        self.server = server_class(robot, policy, config.timing, seed)
        self.executor = Executor(robot)
        self.now_ns = self._status_due_ns = SIMULATED_EPOCH_NS
        self.commands: dict[str, Command] = {}
        """The latest tick's command for each arm."""
        self._config = config
        self._readers = [StreamReader(name, stream) for name, stream in robot.streams.items()]
        self._direct = robot.direct_stream_names
        self._in_flight: list[ActionChunk] = []

    @classmethod
    def run_episode(cls, config: RolloutConfig, seed: int) -> Outcome:
        episode = cls(config, seed)
        for _ in episode.iter_ticks():
            pass
        return episode.outcome

    @property
    @abstractmethod
    def outcome(self) -> Outcome:
        """The episode's outcome. An executor hold counts as a failure."""

    @property
    @abstractmethod
    def _has_ended(self) -> bool:
        """Whether the simulator has ended the episode."""

    @abstractmethod
    def _is_capture_due(self, stream: Stream) -> bool:
        """Return whether the stream's sensor captures at `now_ns`."""

    @abstractmethod
    def _make_message(self, name: str, stream: Stream) -> Any:
        """Return the message that the stream's driver would publish at `now_ns`."""

    @abstractmethod
    def _advance(self) -> None:
        """Apply `commands`, and advance `now_ns` by one tick."""

    @property
    def is_running(self) -> bool:
        return not self._has_ended and self.executor.state == ExecutorState.RUNNING

    def iter_ticks(self) -> Iterator[None]:
        """Run the episode, and yield after each executor tick."""
        executor = self.executor
        self._warm_up()
        self.server.clear_history(self.now_ns)
        executor.start(self.now_ns, speed=self._config.speed)
        self.server.on_executor_status(executor.get_status(self.now_ns))
        while self.is_running:
            self._exchange_messages()
            self.commands = executor.tick(self.now_ns)
            self._advance()
            yield

    def _warm_up(self) -> None:
        """Run in shadow mode, with the physics paused, until the executor has no start error."""
        while True:
            if self.now_ns >= self._status_due_ns:
                start_errors = self.executor.get_start_errors(self.now_ns, self._config.speed)
                if not start_errors:
                    return
                if self.now_ns >= SIMULATED_EPOCH_NS + _WARMUP_TIMEOUT_NS:
                    raise ChronosError(next(iter(start_errors.values())))
            self._exchange_messages()
            self.now_ns += self._warm_up_tick_ns

    def _exchange_messages(self) -> None:
        """Deliver the messages that the nodes would exchange at `now_ns`."""
        now_ns = self.now_ns
        server, executor = self.server, self.executor
        self._read_due_sensors()
        while self._in_flight and self._in_flight[0].answered_ns <= now_ns:
            chunk = self._in_flight.pop(0)
            server.on_chunk_report(executor.on_chunk(chunk, chunk.answered_ns, chunk.answered_ns))
        is_status_due = now_ns >= self._status_due_ns
        if is_status_due:
            self._status_due_ns += _STATUS_PERIOD_NS
            server.on_executor_status(executor.get_status(now_ns))
        if response := server.process_request(now_ns):
            self._in_flight.append(server.stamp_response(response.chunk, now_ns + _COMPUTE_NS))
        if is_status_due:
            frames = {reader.name: reader.health.frame for reader in self._readers}
            executor.on_server_status(server.get_status(now_ns, frames), now_ns)

    def _read_due_sensors(self) -> None:
        for reader in self._readers:
            if self._is_capture_due(reader.stream):
                self._read_sensor(reader)

    def _read_sensor(self, reader: StreamReader) -> None:
        now_ns = self.now_ns
        name, stream = reader.name, reader.stream
        is_policy_input = self.server.needs_sample(name, now_ns)
        is_monitored = name in self._direct or now_ns - reader.health.newest_ns >= _STATUS_PERIOD_NS
        # Skip a capture that neither the policy nor a watchdog would use.
        if not is_policy_input and not is_monitored:
            return
        sample = reader.read(self._make_message(name, stream), now_ns)
        if name in self._direct:
            self.executor.on_sample(reader.health, sample)
        self.executor.on_stream_health(reader.health)
        if sample and is_policy_input:
            masked = self._config.mask_force and stream.modality == "force"
            value = np.zeros_like(sample.value) if masked else sample.value
            self.server.add_sample(name, sample.capture_ns, value, now_ns)
