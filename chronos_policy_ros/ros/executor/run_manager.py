"""Starts, hands over and stops the executor's runs, on threads other than the control loop's."""

import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.execution.termination import NORMAL_REASONS, Termination, TerminationReason
from chronos_policy_ros.messages import HOME, OPERATOR, ExecutorState
from chronos_policy_ros.ros.client.service_client import SERVICES
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.executor.controller_output import ControllerOutput
from chronos_policy_ros.ros.executor.duplicate_server_check import DuplicateServerCheck
from chronos_policy_ros.ros.executor.shared_executor import SharedExecutor
from chronos_policy_ros.ros.introspection import graph
from chronos_policy_ros.timing.time_scaling import validate_speed
from chronos_policy_ros.timing.units import to_ns

STOPPED = Termination(TerminationReason.STOPPED, "Stopped on request.")
_POLL_S = 0.005
_DEVICE_PERIOD_S = 0.1
# A run must not begin after its caller has reported a timeout. The margin is for the transport.
_PREPARATION_TIMEOUT_S = SERVICES["start"].timeout_s - 1


class RunManager:
    """A run is identified by its start time, which stays the same across hand-overs."""

    def __init__(
        self,
        connection: NodeHandle,
        executor: SharedExecutor,
        outputs: Mapping[str, ControllerOutput],
    ) -> None:
        self._connection, self._executor, self._core = connection, executor, executor.core
        robot = executor.core.robot
        self._outputs = outputs
        self._duplicate_check = DuplicateServerCheck(
            executor.chunks, executor.server_statuses, to_ns(robot.policy.server_timeout_s)
        )
        self._start_lock = threading.Lock()
        self._outputs_lock = threading.Lock()
        """Serializes opening and closing the outputs. Acquire it before the executor's lock."""
        if robot.has_operator:
            threading.Thread(target=self._run_teleop_thread, daemon=True).start()

    def start(self, speed: float = 1) -> int:
        return self._start_run(partial(self._core.start, speed=speed), validate_speed(speed))

    def move_home(self, home: Sequence[float] | None = None) -> str:
        """Block until the arm is at `home`, or at the default home."""
        run = self._start_run(
            partial(self._core.start_homing, home=None if home is None else np.array(home))
        )
        while self.is_running(run) and self._core.command_source == HOME:
            time.sleep(_POLL_S)
        if self.is_running(run):
            raise ChronosError("The operator has taken over, so the arm is not home.")
        termination = self.stop(STOPPED, run)
        if termination.reason != TerminationReason.FINISHED:
            raise ChronosError(f"The arm is not home ({termination.reason}). {termination.message}")
        return termination.message

    def take_over(self) -> str:
        """During a run this never waits for a device: a missing one causes a hold."""
        with self._executor.lock:
            running = self._core.state == ExecutorState.RUNNING
            if running or not self._core.robot.has_operator:
                self._core.take_over(self._executor.get_time_ns())
                self._executor.publish_status()
        if not running:
            if device_loss := self._executor.teleop_input.device_loss:
                raise ChronosError(device_loss.message)
            self._start_run(self._core.take_over)
        return "The operator is driving."

    def hand_back(self) -> str:
        with self._executor.lock:
            self._core.hand_back(self._executor.get_time_ns())
            if self._core.state == ExecutorState.RUNNING:
                self._executor.publish_status()
                return "The policy is driving."
            run = self._core.start_ns
        termination = self.stop(STOPPED, run)
        if termination.reason not in NORMAL_REASONS:
            raise ChronosError(f"Holding ({termination.reason}). {termination.message}")
        return termination.message

    def toggle_takeover(self) -> str:
        return self.hand_back() if self._core.is_commanded_by(OPERATOR) else self.take_over()

    def confirm_pose(self) -> str:
        with self._executor.lock:
            self._executor.read_sensors()
            self._core.confirm_pose()
        return "The measured pose is accepted."

    def is_running(self, run: int) -> bool:
        return self._core.state == ExecutorState.RUNNING and self._core.start_ns == run

    def stop(self, termination: Termination, run: int | None = None) -> Termination:
        """Block until the final target has reached the controller, and return the termination."""
        termination = self.brake(termination, run)
        self.close_outputs()
        return termination

    def brake(self, termination: Termination, run: int | None = None) -> Termination:
        """Block until the final target has been published, and return the termination."""
        # A start in progress completes first, since it would otherwise follow this stop.
        with self._outputs_lock, self._executor.lock:
            if run in (None, self._core.start_ns):
                self._core.terminate(termination)
        while self._core.state == ExecutorState.STOPPING:
            time.sleep(_POLL_S)
        return self._core.termination

    def check(self) -> str:
        """Raise the error that would prevent a start, without changing any state."""
        self._raise_start_errors(speed=1)
        if fault := self.check_graph(thorough=True):
            raise ChronosError(fault.message)
        return "Ready to start."

    def check_graph(self, *, thorough: bool) -> Termination | None:
        needs_server = thorough or self._core.speed > 0
        if needs_server and (
            fault := self._duplicate_check.find_fault(running=self._core.is_moving)
        ):
            return fault
        for output in self._outputs.values():
            if fault := output.find_fault(thorough=thorough):
                return fault
        return None

    def close_outputs(self) -> None:
        with self._outputs_lock:
            # The executor's lock is held until a run's final target has been published.
            with self._executor.lock:
                moving = self._core.is_moving
            if not moving:
                for output in self._outputs.values():
                    output.close()

    def _start_run(self, begin: Callable[[int, list[str]], None], speed: float = 0) -> int:
        """Open the outputs and call `begin`. A `speed` of 0 means a run without the policy."""
        deadline_s = time.monotonic() + _PREPARATION_TIMEOUT_S
        if not self._start_lock.acquire(blocking=False):
            raise ChronosError("Another start is in progress. Wait for its result.")
        try:
            with self._outputs_lock:
                self._core.raise_if_moving()
                self._raise_start_errors(speed)
                self._duplicate_check.on_run_start()
                if speed and (fault := self._duplicate_check.find_fault(running=False)):
                    raise ChronosError(fault.message)
                for output in self._outputs.values():
                    output.open()
                return self._start_core(begin, deadline_s)
        except BaseException:
            self.close_outputs()
            raise
        finally:
            self._start_lock.release()

    def _start_core(self, begin: Callable[[int, list[str]], None], deadline_s: float) -> int:
        in_tool_axes = [name for name, o in self._outputs.items() if o.stiffness_in_tool_axes]
        with self._executor.lock:
            if self._connection.stopping.is_set():
                raise ChronosError("The executor is shutting down. Launch it again.")
            if time.monotonic() > deadline_s:
                raise ChronosError(
                    f"The start is refused: its preparation took over {_PREPARATION_TIMEOUT_S:g} "
                    "s, as when a message package is built on first use. Start again."
                )
            self._executor.read_sensors()
            begin(self._executor.get_time_ns(), in_tool_axes)
            self._executor.publish_status()
            return self._core.start_ns

    def _raise_start_errors(self, speed: float) -> None:
        with self._executor.lock:
            errors = self._core.get_start_errors(self._executor.get_time_ns(), speed)
        if errors:
            name, error = next(iter(errors.items()))
            health = self._core.sensor_watchdog.health.get(name)
            if health and not health.count and not health.problem:
                stream = self._core.robot.streams[name]
                cause = graph.diagnose_silent_topic(
                    self._connection, stream.topic, stream.message_type
                )
                error = f"{name}: {cause}"
            raise ChronosError(error)
        if self._executor.teleop_input.pedal_error:
            raise ChronosError(self._executor.teleop_input.pedal_error)

    def _run_teleop_thread(self) -> None:
        """Process the pedal's requests in order, and check the devices between them."""
        teleop_input = self._executor.teleop_input
        while not self._connection.stopping.is_set():
            try:
                teleop_input.check_devices()
                with suppress(queue.Empty):
                    self._handle_pedal(teleop_input.takeover_requests.get(timeout=_DEVICE_PERIOD_S))
            except ChronosError as error:
                self._connection.log.warning(f"The pedal is refused. {error}")
            # Without this thread no takeover is possible, so the executor must exit too.
            except Exception:
                if not self._connection.stopping.is_set():
                    self._connection.stopping.set()
                    raise

    def _handle_pedal(self, is_takeover: bool) -> None:
        if is_takeover:
            self.take_over()
        elif self._core.is_commanded_by(OPERATOR):
            self.hand_back()
