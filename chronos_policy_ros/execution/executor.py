"""The executor without ROS: the only code that decides what a controller is sent.

    shadow or hold --start--> running --stop or fault--> stopping --at rest--> shadow or hold

While running, one command source writes the commanded path: the policy, teleoperation or homing.
Targets are published only while running or stopping. A measurement may slow or stop a target and
never pulls it: a target moves only along the commanded path, or back along its own past path.
"""

from collections.abc import Collection, Iterator

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.execution.arm_executor import ArmExecutor
from chronos_policy_ros.execution.arm_run import ArmRun
from chronos_policy_ros.execution.command import Command
from chronos_policy_ros.execution.command_sources.base import PathSource
from chronos_policy_ros.execution.command_sources.homing import HomingSource, resolve_homes
from chronos_policy_ros.execution.command_sources.policy import PolicySource
from chronos_policy_ros.execution.command_sources.teleop import TeleopSource
from chronos_policy_ros.execution.safety.chunk_validation import validate_chunk
from chronos_policy_ros.execution.safety.sensor_watchdog import SensorWatchdog
from chronos_policy_ros.execution.safety.server_watchdog import ServerWatchdog
from chronos_policy_ros.execution.safety.switches import EnableInput
from chronos_policy_ros.execution.safety.tracking_monitor import make_not_following
from chronos_policy_ros.execution.termination import NORMAL_REASONS, Termination, TerminationReason
from chronos_policy_ros.execution.trajectory.path_clock import TimeLoss
from chronos_policy_ros.messages import (
    HOME,
    NO_SOURCE,
    OPERATOR,
    POLICY,
    ActionChunk,
    ChunkReport,
    ExecutorState,
    ExecutorStatus,
    ServerStatus,
    StreamHealth,
)
from chronos_policy_ros.timing.clock import MIN_STEP_NS
from chronos_policy_ros.timing.history import Sample
from chronos_policy_ros.timing.time_scaling import validate_speed
from chronos_policy_ros.timing.units import MS, SECOND

STALL_NS = 250 * MS
"""After this long without a target the arm has stopped, and must not be set in motion again."""
# Faults that override the termination reason of a requested stop.
_OVERRIDING_REASONS = (
    TerminationReason.FORCE,
    TerminationReason.POSE_JUMP,
    TerminationReason.EXECUTOR_STALLED,
)


class Executor:
    def __init__(self, robot: Robot, first_run: int = 0) -> None:
        self.robot = robot
        self.run = first_run
        """Changes at every start, hand-over and stop, which invalidates the chunks in transit."""
        self.state = ExecutorState.SHADOW
        self.command_source = NO_SOURCE
        self.speed = 0.0
        """Of the policy. It is 0 in a run that started without the policy."""
        self.termination = Termination(TerminationReason.NONE, "")
        self.sensor_watchdog = SensorWatchdog(robot)
        self.arms = {name: ArmExecutor(robot, name) for name in robot.arms}
        self.start_ns = 0
        self._server_watchdog = ServerWatchdog(robot)
        self._enable = EnableInput(robot.enable) if robot.enable else None
        self._action_space = robot.action_space
        self._runs: dict[str, ArmRun] = {}
        self._source: PathSource | None = None
        self._join_steps: Iterator[None] | None = None
        self._time_loss = TimeLoss()
        self._stale_action_count = 0
        self._request_ns = 0
        self._tick_ns = 0

    @property
    def is_moving(self) -> bool:
        return self.state in (ExecutorState.RUNNING, ExecutorState.STOPPING)

    def is_commanded_by(self, driver: str) -> bool:
        return self.state == ExecutorState.RUNNING and self.command_source == driver

    def on_sample(self, health: StreamHealth, sample: Sample | None) -> None:
        """Process one message of a stream that the executor reads directly from its driver."""
        self.sensor_watchdog.on_sample(health, sample)
        if sample is not None:
            for arm in self.arms.values():
                self.terminate(arm.on_sample(health.stream, health.frame, sample))

    def on_stream_health(self, health: StreamHealth) -> None:
        self._terminate_for(POLICY, self.sensor_watchdog.on_health(health))

    def on_enable_message(self, data: bytes, arrival_ns: int) -> None:
        """Process one enable message. Any false value causes a hold, however briefly it lasts."""
        assert self._enable
        self._enable.on_message(data, arrival_ns)
        self.terminate(self._enable.check_enabled(arrival_ns))

    def on_server_status(self, status: ServerStatus, now_ns: int) -> None:
        self._server_watchdog.on_status(status, now_ns)
        self._terminate_for(POLICY, self._server_watchdog.check_status())

    def on_teleop_fault(self, fault: Termination | None) -> None:
        """A fault of the operator's device terminates a run only during teleoperation."""
        self._terminate_for(OPERATOR, fault)

    def handle_clock_step(self, step_ns: int) -> None:
        """Terminate the run, and shift the arms' tick times so that they brake evenly."""
        self._tick_ns += step_ns
        for arm in self.arms.values():
            arm.shift_clock(step_ns)
        text = f"This host's clock stepped by {step_ns / SECOND:+.3f} s. Let it slew instead."
        self.terminate(Termination(TerminationReason.CLOCK_STEP, text))

    def get_start_errors(self, now_ns: int, speed: float = 1) -> dict[str, str]:
        """Return all that prevents a start, by stream, arm, "enable" or "model".

        A `speed` of 0 stands for a run without the policy, which needs no model and no camera.
        """
        for_policy = speed > 0
        watchdog = self.sensor_watchdog
        errors = self.robot.motion_errors | watchdog.get_start_errors(now_ns, for_policy=for_policy)
        for name, arm in self.arms.items():
            for stream, overload in arm.get_force_errors().items():
                errors.setdefault(stream, overload)
            if arm.config.state not in errors:
                frame_id = watchdog.get_frame_id(arm.config.state)
                if error := arm.get_start_error(frame_id, for_policy=for_policy):
                    errors.setdefault(name, error)
        if self._enable and (fault := self._enable.check_enabled(now_ns)):
            errors["enable"] = fault.message
        if for_policy and (error := self._server_watchdog.get_start_error(now_ns, speed)):
            errors["model"] = error
        return errors

    def is_gripper_allowed(self, now_ns: int) -> bool:
        """Return whether a queued gripper command may still be sent, as after a normal stop."""
        if self._enable and self._enable.check_enabled(now_ns):
            return False
        return self.termination.reason in (TerminationReason.NONE, *NORMAL_REASONS)

    def raise_if_moving(self) -> None:
        if self.is_commanded_by(OPERATOR):
            raise ChronosError("The operator is driving. Hand back or stop first.")
        if self.is_moving:
            raise ChronosError(f"The executor is {self.state}. Stop it, and start again.")

    def confirm_pose(self) -> None:
        """Accept the arms' current readings as their true states, even after a jump."""
        self.raise_if_moving()
        for arm in self.arms.values():
            arm.confirm_reading()

    def start(
        self, now_ns: int, stiffness_in_tool_axes: Collection[str] = (), speed: float = 1
    ) -> None:
        """Start the policy. `stiffness_in_tool_axes` names the arms whose controllers need that."""
        self._start_run(now_ns, stiffness_in_tool_axes, validate_speed(speed))
        self._hand_over(POLICY, PolicySource(self._runs, now_ns, self._time_loss), now_ns)

    def start_homing(
        self, now_ns: int, stiffness_in_tool_axes: Collection[str] = (), home: Floats | None = None
    ) -> None:
        """Start a run that finishes at `home`, in the format of `Home.srv`, or at the default."""
        homes = resolve_homes(self.robot, home, self._server_watchdog.home)
        self._start_run(now_ns, stiffness_in_tool_axes, speed=0)
        self._hand_over(HOME, HomingSource(self._runs, now_ns, self._time_loss, homes), now_ns)

    def take_over(self, now_ns: int, stiffness_in_tool_axes: Collection[str] = ()) -> None:
        """Hand the run to the operator, or start one for the operator."""
        if not self.robot.has_operator:
            raise ChronosError("No arm has an `operator`. Name its device in the robot file.")
        if self.is_commanded_by(OPERATOR):
            return
        if self.state != ExecutorState.RUNNING:
            self._start_run(now_ns, stiffness_in_tool_axes, speed=0)
        devices = {
            name: arm.start_teleop(now_ns) for name, arm in self.arms.items() if arm.config.operator
        }
        source = TeleopSource(self._runs, now_ns, self._time_loss, devices)
        self._hand_over(OPERATOR, source, now_ns)

    def hand_back(self, now_ns: int) -> None:
        """Hand the run back to the policy. A run that started without the policy stops."""
        if not self.is_commanded_by(OPERATOR):
            raise ChronosError("The operator is not driving, so there is nothing to hand back.")
        if not self.speed:
            self.terminate(Termination(TerminationReason.STOPPED, "The operator has handed back."))
            return
        for arm in self.arms.values():
            arm.teleop = None
        self._hand_over(POLICY, PolicySource(self._runs, now_ns, self._time_loss), now_ns)
        self.terminate(self._server_watchdog.check_status())

    def terminate(self, termination: Termination | None) -> None:
        """Terminate a run. The first fault stays the reason until the next start."""
        if termination is None or not self.is_moving:
            return
        reason = termination.reason
        if self.state == ExecutorState.RUNNING:
            self.state = ExecutorState.STOPPING
            self.termination = termination
            self.run += 1
            self._source = self._join_steps = None
        elif self.termination.reason in NORMAL_REASONS and reason in _OVERRIDING_REASONS:
            self.termination = termination
        for run in self._runs.values():
            run.halt()
            if reason == TerminationReason.FORCE:
                run.unload()
            elif reason == TerminationReason.NOT_ENABLED:
                run.is_enabled = False
            elif reason == TerminationReason.CONTROLLER_LOST:
                run.is_controller_lost = True
            elif reason == TerminationReason.SECOND_PUBLISHER:
                run.is_state_trusted = False

    def abort(self, fault: Termination) -> None:
        """Terminate a run by braking alone, for when the code that reads the sensors has failed."""
        self.terminate(fault)
        for run in self._runs.values():
            run.abort()

    def handle_stall(self, duration_ns: int) -> None:
        """Terminate a run and send nothing more, since the arm came to rest during the stall."""
        text = (
            f"The executor did not run for {duration_ns / MS:.0f} ms. Give it real-time priority, "
            "and take load off its host."
        )
        self.terminate(Termination(TerminationReason.EXECUTOR_STALLED, text))
        if self.is_moving:
            self._finish()

    def on_chunk(self, chunk: ActionChunk, received_ns: int, now_ns: int) -> ChunkReport:
        """Accept a chunk and join it to the path, with no tick in between."""
        report = self.accept_chunk(chunk, received_ns, now_ns)
        while self.is_joining:
            self.continue_join(now_ns)
        return report

    @property
    def is_joining(self) -> bool:
        """Whether an accepted chunk is not on the path yet. The next one must wait for that."""
        return self._join_steps is not None

    def continue_join(self, now_ns: int) -> None:
        """Do one step of joining the accepted chunk, which is short enough to fit between ticks."""
        assert self._join_steps
        self._server_watchdog.chunk_ns = now_ns
        try:
            next(self._join_steps)
        except StopIteration:
            self._join_steps = None

    def accept_chunk(self, chunk: ActionChunk, received_ns: int, now_ns: int) -> ChunkReport:
        """Validate a chunk. If it is to be followed, call `continue_join` while `is_joining`."""
        report = ChunkReport(chunk.request_ns, received_ns, now_ns, 0, False)
        watchdog = self._server_watchdog
        source = self._source if chunk.run == self.run else None
        if error := validate_chunk(chunk, self._action_space, now_ns):
            if isinstance(source, PolicySource):
                text = f"The policy server sent {error}. Check the model with `chronos replay`."
                self.terminate(Termination(TerminationReason.BAD_ACTION, text))
            return report
        if chunk.from_arrival:
            chunk = chunk._replace(first_action_ns=now_ns)
        stale_count = int(np.searchsorted(chunk.times_ns - chunk.leads_ns[0], now_ns))
        report = report._replace(dropped=stale_count)
        if not isinstance(source, PolicySource):
            if not self.is_moving:
                watchdog.check_inputs(chunk, now_ns)
            return report
        if chunk.request_ns <= self._request_ns:
            return report
        self.terminate(watchdog.check_inputs(chunk, now_ns))
        if watchdog.stale_input_error:
            return report
        # Played from its arrival, a chunk of any age would look fresh.
        if chunk.from_arrival and now_ns - chunk.request_ns > watchdog.timeout_ns:
            return report
        self._request_ns = chunk.request_ns
        self._stale_action_count += stale_count
        if stale_count < chunk.horizon:
            watchdog.chunk_ns = now_ns
            self._join_steps = source.join_chunk(chunk, now_ns)
        return report._replace(followed=True)

    @property
    def earliest_tick_ns(self) -> int:
        """The time from which a tick commands the fastest arm. It is 0 outside a run."""
        runs = sorted(self._runs.values(), key=lambda run: run.config.controller.period_s)
        return runs[0].earliest_tick_ns if runs else 0

    def tick(self, now_ns: int) -> dict[str, Command]:
        """Return the commands that are due, by arm."""
        if self.is_moving:
            self._check_tick_interval(now_ns)
        if not self.is_moving:
            return {}
        if self._source:
            termination = self._source.get_termination(now_ns)
            for_policy = self.command_source == POLICY
            self.terminate(self.sensor_watchdog.check_staleness(now_ns, for_policy=for_policy))
            self._terminate_for(POLICY, self._server_watchdog.check_timeout(now_ns))
            self.terminate(termination)
        if self._enable:
            self.terminate(self._enable.check_enabled(now_ns))
        setpoints = self._source.advance(now_ns) if self._source else {}
        commands = {}
        for name, run in self._runs.items():
            arm = self.arms[name]
            if not self.sensor_watchdog.is_fresh(arm.config.state, now_ns):
                run.is_state_trusted = False
            if now_ns >= run.earliest_tick_ns:
                target, width, stiffness, _ = arm.tick(now_ns, setpoints.get(name))
                commands[name] = Command(target, width, stiffness, self._get_driver(arm))
            if run.tracking_error and self.state == ExecutorState.RUNNING:
                self.terminate(make_not_following(name, run.tracking_error))
        if self._source is None and all(run.is_at_rest for run in self._runs.values()):
            self._finish()
        return commands

    def get_status(self, now_ns: int) -> ExecutorStatus:
        source, time_loss = self._source, self._time_loss
        status = ExecutorStatus(
            now_ns,
            self.run,
            self.start_ns,
            self.state,
            *self.termination,
            limited_ms=1000 * sum(time_loss.by_limit.values()),
            starved_ms=1000 * time_loss.starved_s,
            stale_actions=self._stale_action_count,
            driver=self.command_source,
            speed=self.speed,
            lag_ms=1000 * source.lag_s if source else 0,
            limited_by=time_loss.costliest_limit,
        )
        if not isinstance(source, PolicySource):
            return status
        return status._replace(
            plan_left_ms=1000 * source.remaining_s, seam=1000 * source.discontinuity
        )

    def _start_run(
        self, now_ns: int, stiffness_in_tool_axes: Collection[str], speed: float
    ) -> None:
        self.raise_if_moving()
        if errors := self.get_start_errors(now_ns, speed):
            raise ChronosError(next(iter(errors.values())))
        self._runs = {
            name: arm.start(now_ns, stiffness_in_tool_axes=name in stiffness_in_tool_axes)
            for name, arm in self.arms.items()
        }
        self.sensor_watchdog.reset()
        self.state = ExecutorState.RUNNING
        self.speed = speed
        self.termination = Termination(TerminationReason.NONE, "")
        self.start_ns = self._tick_ns = now_ns
        self._time_loss = TimeLoss()
        self._stale_action_count = 0
        self._request_ns = 0

    def _hand_over(self, driver: str, source: PathSource, now_ns: int) -> None:
        self.command_source, self._source, self._join_steps = driver, source, None
        self.run += 1
        self._server_watchdog.reset(now_ns)

    def _terminate_for(self, driver: str, fault: Termination | None) -> None:
        if self.command_source == driver:
            self.terminate(fault)

    def _get_driver(self, arm: ArmExecutor) -> str:
        """Return the source of this arm's target. Waiting for the operator to move has none."""
        if self.state != ExecutorState.RUNNING:
            return NO_SOURCE
        if self.command_source == OPERATOR and not (arm.teleop and arm.teleop.has_moved):
            return NO_SOURCE
        return self.command_source

    def _finish(self) -> None:
        self.state = (
            ExecutorState.SHADOW
            if self.termination.reason in NORMAL_REASONS
            else ExecutorState.HOLD
        )
        self._runs = {}
        for arm in self.arms.values():
            arm.finish()

    def _check_tick_interval(self, now_ns: int) -> None:
        elapsed_ns = now_ns - self._tick_ns
        if elapsed_ns <= -MIN_STEP_NS:
            self.handle_clock_step(elapsed_ns)
        elif elapsed_ns > STALL_NS:
            self.handle_stall(elapsed_ns)
        self._tick_ns = now_ns
