"""Runs live simulated episodes: stop, reset, clear the history, start, wait for the outcome."""

from collections.abc import Callable, Iterator
from itertools import count, islice

from chronos_policy_ros.console import stderr_console
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.messages import ExecutorStatus, Outcome
from chronos_policy_ros.ros.bringup.processes import NodeOptions
from chronos_policy_ros.ros.client.startup import clear_history_and_start, wait_until_ready
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.core.subscriptions import TypedSubscription
from chronos_policy_ros.timing.units import MS

_POLL_NS = 25 * MS


class EpisodeRunner:
    def __init__(self, connection: NodeHandle, on_poll: Callable[[], None] = lambda: None) -> None:
        self._connection, self._on_poll = connection, on_poll
        self._outcomes = TypedSubscription(connection, Outcome)
        self._statuses = TypedSubscription(connection, ExecutorStatus)
        connection.get_client("sim/reset", "chronos_msgs/srv/Reset")
        for name in ("executor/start", "executor/stop", "policy_server/clear_history"):
            connection.get_client(name)

    def run_episodes(self, first_seed: int) -> Iterator[Outcome]:
        wait_until_ready(self._connection, self._on_poll)
        for seed in count(first_seed):
            if self._connection.stopping.is_set():
                return
            outcome = self._run_episode(seed)
            self._connection.call("executor/stop")
            yield outcome

    def _start_episode(self, seed: int) -> int:
        self._connection.call("sim/reset", seed=seed)
        return clear_history_and_start(self._connection)

    def _run_episode(self, seed: int) -> Outcome:
        """Run one episode and return its outcome. An executor hold counts as a failure."""
        connection = self._connection
        try:
            start_ns = self._start_episode(seed)
        except ChronosError:
            # The executor's checks may predate the reset. Wait until they pass, then retry once.
            wait_until_ready(connection, self._on_poll, 5)
            start_ns = self._start_episode(seed)
        while not connection.stopping.is_set():
            connection.wait([self._outcomes], _POLL_NS)
            self._on_poll()
            for outcome, arrival_ns in self._outcomes.take_messages():
                if outcome.seed == seed and arrival_ns > start_ns:
                    return outcome
            for status, _ in self._statuses.take_messages():
                if status.run_start_ns > start_ns and not status.is_moving:
                    return Outcome(seed, False, False, status.reason)
        return Outcome(seed, False, False, "stopped")


def main(connection: NodeHandle, options: NodeOptions) -> None:
    successes = 0
    outcomes = islice(
        EpisodeRunner(connection).run_episodes(options.seed), options.episodes or None
    )
    for number, outcome in enumerate(outcomes, 1):
        successes += outcome.success
        stderr_console.print(
            f"Episode {number}: {outcome.reason}. {successes} of {number} succeeded."
        )
