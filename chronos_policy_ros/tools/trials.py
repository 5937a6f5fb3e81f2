"""Runs blind trials from the keyboard. Each trial reloads its model and has its own run log."""

from pathlib import Path

from chronos_policy_ros.console import stderr_console
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.keys import KeyReader
from chronos_policy_ros.messages import ExecutorState, ExecutorStatus, Figures
from chronos_policy_ros.monitor.trials import POLICY_HOLDS, Grade, Trials
from chronos_policy_ros.polling import wait_until
from chronos_policy_ros.ros.bringup.process_manager import ProcessManager
from chronos_policy_ros.ros.bringup.processes import (
    NodeOptions,
    NodeProcess,
    list_deployment_processes,
)
from chronos_policy_ros.ros.client.service_client import ServiceClient
from chronos_policy_ros.ros.client.startup import (
    clear_history_and_start,
    wait_for_service,
    wait_until_ready,
)
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.core.subscriptions import TypedSubscription

_OBSERVER_TIMEOUT_S = 10
_GRADES: dict[str, Grade] = {"f": "full", "p": "partial", "x": "failed"}


class TrialRunner:
    def __init__(
        self,
        connection: NodeHandle,
        stack: ProcessManager,
        keys: KeyReader,
        robot_file: Path,
        output_directory: Path,
        *,
        home: bool = False,
    ) -> None:
        self._connection, self._stack, self._keys = connection, stack, keys
        self._robot_file, self._output_directory = robot_file, output_directory
        self._metrics = TypedSubscription(connection, Figures)
        self._home = home
        self._client = ServiceClient(connection)
        self._statuses = TypedSubscription(connection, ExecutorStatus)
        for process in list_deployment_processes(NodeOptions(config=robot_file), "robot"):
            if process.name != "observer":
                stack.start(process)

    def run(self, trials: Trials) -> Trials:
        """Run until every trial is graded or the operator quits, and return the updated trials."""
        while trials.graded_count < len(trials.order):
            self._prepare_trial(trials)
            if self._home:
                self._move_home()
            stderr_console.print(
                f"Trial {trials.graded_count + 1} of {len(trials.order)}. Set the scene. Space "
                "starts, q quits."
            )
            if not self._wait_for_start() or not (result := self._wait_for_grade()):
                break
            trials = trials.record_result(self._output_directory, *result)
            self._stack.stop("observer")
        return trials

    def _prepare_trial(self, trials: Trials) -> None:
        (model, timing), number = trials.order[trials.graded_count], len(trials.results) + 1
        bag = self._output_directory / f"trial_{number:04d}"
        while bag.exists():
            bag = bag.with_name(f"{bag.name}_again")
        models = ",".join(sorted({str(path) for path, _ in trials.order}))
        options = NodeOptions(
            config=self._robot_file,
            model=model,
            allow_policy=models,
            timing=timing,
            seed=number,
            out=bag,
        )
        for name in ("policy_server", "observer"):
            if name not in self._stack.running:
                self._stack.start(NodeProcess(name, options))
        # Reload even the current model: a shorter wait would reveal that the model is the same.
        for service in ("executor/start", "policy_server/clear_history"):
            wait_for_service(self._connection, self._stack, service)
        self._client.call("swap", model=str(model), timing=timing, seed=number)
        # The observer publishes metrics once it receives from both nodes, so it is recording.
        list(self._metrics.take())
        wait_until(lambda: list(self._metrics.take()), _OBSERVER_TIMEOUT_S)

    def _move_home(self) -> None:
        self._keys.discard_pending()
        stderr_console.print("Homing. Any key stops the arm.")
        homing = self._client.call_async(stderr_console.print, "home")
        while homing.is_alive():
            if self._read_key():
                self._client.call("stop")

    def _read_key(self) -> str:
        self._stack.check()
        return "q" if self._keys.at_eof else self._keys.read_key(0.05)

    def _wait_for_start(self) -> bool:
        self._keys.discard_pending()
        while (key := self._read_key()) != "q":
            if key == " ":
                try:
                    wait_until_ready(self._connection, self._stack.check, 10)
                    self._start_ns = clear_history_and_start(self._connection)
                    return True
                except ChronosError as error:
                    self._stack.check()
                    stderr_console.print(f"{error} Space tries again.")
        return False

    def _wait_for_grade(self) -> tuple[Grade, str] | None:
        stderr_console.print("Running. Any key stops the arm; f is full, p partial and x failed.")
        reason = ""
        while True:
            if key := self._read_key():
                self._connection.call("executor/stop")
            for status, _ in self._statuses.take_messages():
                if (
                    status.state == ExecutorState.HOLD
                    and status.run_start_ns > self._start_ns
                    and not reason
                ):
                    reason = status.reason
            if reason and reason not in POLICY_HOLDS:
                stderr_console.print("That was a fault of the stack. The trial will be repeated.")
                return "fault", reason
            if key in _GRADES or key == "q":
                return (_GRADES[key], reason) if key in _GRADES else None
