"""The executor node: a control loop on absolute deadlines, with its services on other threads."""

import threading
import time
from collections.abc import Callable

from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.execution.executor import STALL_NS
from chronos_policy_ros.execution.motion_trace import MotionTraceBuffer
from chronos_policy_ros.execution.termination import Termination, TerminationReason
from chronos_policy_ros.messages import ExecutorState, MotionTrace
from chronos_policy_ros.ros.bringup.processes import NodeOptions
from chronos_policy_ros.ros.client.service_client import SERVICES
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.core.realtime import (
    enable_realtime_scheduling,
    sleep_precisely_until,
    sleep_until,
)
from chronos_policy_ros.ros.executor.controller_output import ControllerOutput
from chronos_policy_ros.ros.executor.run_manager import STOPPED, RunManager
from chronos_policy_ros.ros.executor.run_policy_action import RunPolicyServer
from chronos_policy_ros.ros.executor.shared_executor import SharedExecutor
from chronos_policy_ros.ros.stop_socket import serve_stop_socket
from chronos_policy_ros.timing.units import MS, to_ns

_PERIODIC_TASKS_NS = 50 * MS
_PERIODIC_TASKS_SLACK_NS = 10 * MS
# Periodic tasks are deferred this close to a tick, so that they cannot delay it.
_TASK_MARGIN_NS = 14 * MS // 10
# A wait for a chunk ends this long before a tick is computed, since it is not precise.
_WAIT_MARGIN_NS = MS // 5
# A shorter wait for a chunk is not worth its CPU time.
_MIN_WAIT_NS = MS
# A target is computed this long before its deadline, so that the computation adds no jitter.
_PREPARE_NS = 6 * MS // 10
# With a shorter period, the wait for the next tick is not worth uneven intervals.
_MIN_MOVABLE_PERIOD_NS = 5 * MS


class ExecutorNode:
    def __init__(self, connection: NodeHandle, robot: Robot, *, with_model: bool = True) -> None:
        self._connection = connection
        self._executor = SharedExecutor(connection, robot)
        self._core = self._executor.core
        if not with_model:
            self._core.sensor_watchdog.ignore_relayed_streams()
        self._period_ns = min(to_ns(arm.controller.period_s) for arm in robot.arms.values())
        # A joint controller passes uneven intervals on to the motors as velocity steps.
        self._has_movable_ticks = self._period_ns >= _MIN_MOVABLE_PERIOD_NS and all(
            arm.action != "joints" for arm in robot.arms.values()
        )
        self._outputs = {name: ControllerOutput(connection, robot, name) for name in robot.arms}
        self._tracers = {
            name: MotionTraceBuffer(name, cartesian=arm.action != "joints")
            for name, arm in robot.arms.items()
        }
        connection.create_typed_publisher(MotionTrace)
        self._runs = RunManager(connection, self._executor, self._outputs)
        self._run_policy_server = RunPolicyServer(connection, self._runs)
        self._create_services()

    def _create_services(self) -> None:
        runs = self._runs

        def start(speed: float = 1) -> str:
            runs.start(speed)
            return "The run has started."

        callbacks: dict[str, Callable[..., str]] = {
            "start": start,
            "start_at_speed": start,
            "stop": lambda: runs.stop(STOPPED).message,
            "home": runs.move_home,
            "home_at": runs.move_home,
            "take_over": runs.take_over,
            "hand_back": runs.hand_back,
            "toggle_takeover": runs.toggle_takeover,
            "confirm_pose": runs.confirm_pose,
        }
        for name, callback in callbacks.items():
            # A queued request could start a run after its caller's timeout.
            can_start = name not in ("stop", "hand_back", "confirm_pose")
            self._connection.create_service(
                f"~/{name}", callback, SERVICES[name].type_name, reentrant=can_start
            )
        self._connection.create_service("~/check", runs.check)
        node_name = self._connection.node.get_fully_qualified_name()
        serve_stop_socket(node_name, lambda: runs.brake(STOPPED).message)

    def run(self) -> None:
        """Run until a signal arrives. However it ends, it first brings the targets to rest."""
        try:
            self._run_control_loop()
        except BaseException as error:
            self._abort(f"The executor has failed: {error!r}")
            raise
        finally:
            self._runs.close_outputs()

    def _run_control_loop(self) -> None:
        executor, core = self._executor, self._core
        deadline_ns = send_ns = tasks_ns = time.monotonic_ns()
        while not self._connection.stopping.is_set() or core.is_moving:
            with executor.lock:
                late_ns = time.monotonic_ns() - send_ns
                executor.max_late_ns = max(executor.max_late_ns, late_ns)
                if late_ns > self._period_ns:
                    executor.read_sensors()
                    executor.process_chunk()
                self._tick(send_ns)
                executor.read_sensors()
                has_time = deadline_ns + self._period_ns - time.monotonic_ns() > _TASK_MARGIN_NS
                is_due = deadline_ns >= tasks_ns + (0 if has_time else _PERIODIC_TASKS_SLACK_NS)
                if is_due or core.state != executor.published_state:
                    tasks_ns = deadline_ns + _PERIODIC_TASKS_NS
                    self._run_periodic_tasks()
                self._cancel_gripper_commands_on_fault()
            deadline_ns = send_ns = self._compute_next_deadline_ns(deadline_ns)
            if self._has_movable_ticks:
                send_ns = self._move_tick_to_chunk(deadline_ns)
            else:
                # A step yields to the periodic tasks, unless those run after every tick.
                force_step = not is_due or self._period_ns >= _PERIODIC_TASKS_NS
                self._process_chunks_before(deadline_ns - _PREPARE_NS, force_step=force_step)
            sleep_until(send_ns - _PREPARE_NS)

    def _move_tick_to_chunk(self, deadline_ns: int) -> int:
        """Return when to send the target of `deadline_ns`: right after a new chunk, if one comes.

        It is still the only target of its period, and the following deadlines do not move.
        """
        executor = self._executor
        end_ns = deadline_ns - _PREPARE_NS - _WAIT_MARGIN_NS
        while True:
            self._connection.wait([executor.chunks], end_ns - time.monotonic_ns())
            with executor.lock:
                report = executor.process_chunk()
                if report and report.followed:
                    return max(
                        time.monotonic_ns() + _PREPARE_NS,
                        self._core.earliest_tick_ns - executor.clock.offset_ns,
                        deadline_ns - self._period_ns // 2,
                    )
            if time.monotonic_ns() >= end_ns:
                return deadline_ns

    def _process_chunks_before(self, end_ns: int, *, force_step: bool) -> None:
        """Do the steps of chunks that fit before `end_ns`, and with `force_step` at least one."""
        executor = self._executor
        while force_step or time.monotonic_ns() + executor.next_step_ns < end_ns:
            force_step = False
            with executor.lock:
                executor.process_chunk_step()
            if not executor.has_chunk_in_progress:
                timeout_ns = end_ns - _WAIT_MARGIN_NS - time.monotonic_ns()
                if timeout_ns < _MIN_WAIT_NS:
                    return
                self._connection.wait([executor.chunks], timeout_ns)

    def _abort(self, message: str) -> None:
        """Brake with only the limiters and the outputs, since anything else may be broken."""
        self._connection.stopping.set()
        with self._executor.lock:
            if not self._core.is_moving:
                return
            self._core.abort(Termination(TerminationReason.EXECUTOR_FAILED, message))
            self._cancel_gripper_commands_on_fault()
            deadline_ns = time.monotonic_ns()
            while self._core.is_moving:
                self._tick(deadline_ns)
                deadline_ns = self._compute_next_deadline_ns(deadline_ns)
                sleep_until(deadline_ns - _PREPARE_NS)
            self._executor.publish_status()

    def _cancel_gripper_commands_on_fault(self) -> None:
        if not self._core.is_gripper_allowed(self._executor.get_time_ns()):
            for name, output in self._outputs.items():
                if (width := output.cancel_pending_gripper_commands()) is not None:
                    self._core.arms[name].on_gripper_commands_cancelled(width)

    def _compute_next_deadline_ns(self, deadline_ns: int) -> int:
        missed_count = max(time.monotonic_ns() - deadline_ns, 0) // self._period_ns
        return deadline_ns + self._period_ns * (1 + missed_count)

    def _tick(self, send_ns: int) -> None:
        core, clock = self._core, self._executor.clock
        now_ns = max(self._executor.get_time_ns(), send_ns + clock.offset_ns)
        commands = core.tick(now_ns)
        if not commands:
            return
        messages = [
            self._outputs[name].serialize_command(c, now_ns) for name, c in commands.items()
        ]
        sleep_precisely_until(send_ns)
        delay_ns = time.monotonic_ns() + clock.offset_ns - now_ns
        if delay_ns > STALL_NS:
            core.handle_stall(delay_ns)
            return
        for message, (name, command) in zip(messages, commands.items(), strict=True):
            self._outputs[name].send(message, command, now_ns)
            self._tracers[name].add(now_ns, command, core.arms[name].state)

    def _run_periodic_tasks(self) -> None:
        executor, core = self._executor, self._core
        executor.read_server_statuses()
        if self._connection.stopping.is_set():
            core.terminate(Termination(TerminationReason.STOPPED, "The executor is shutting down."))
        if core.state == ExecutorState.RUNNING:
            core.terminate(self._runs.check_graph(thorough=False))
            core.on_teleop_fault(executor.teleop_input.device_loss)
        for tracer in self._tracers.values():
            if trace := tracer.drain(core.start_ns):
                self._connection.publish(trace)
        if core.state != executor.published_state and not core.is_moving:
            threading.Thread(target=self._runs.close_outputs).start()
        executor.publish_status()


def main(connection: NodeHandle, options: NodeOptions) -> None:
    node = ExecutorNode(
        connection, connection.load_robot(options.config), with_model=options.with_model
    )
    enable_realtime_scheduling()
    node.run()
