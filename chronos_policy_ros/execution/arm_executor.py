"""One arm across runs: its measurements, and the first target of each run."""

from typing import NamedTuple

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.execution.arm_run import ArmRun, Setpoint
from chronos_policy_ros.execution.command import Command
from chronos_policy_ros.execution.command_sources.teleop_device import (
    TeleopDevice,
    make_bad_command,
)
from chronos_policy_ros.execution.command_sources.teleop_gripper import TeleopGripper
from chronos_policy_ros.execution.grippers.state import GripperState
from chronos_policy_ros.execution.safety.force_monitor import ForceMonitor
from chronos_policy_ros.execution.safety.target_history import TargetHistory
from chronos_policy_ros.execution.safety.tracking_monitor import make_distance_limit
from chronos_policy_ros.execution.state_estimator import StateEstimator
from chronos_policy_ros.execution.termination import Termination, TerminationReason
from chronos_policy_ros.execution.trajectory.target_limiter import TargetLimiter
from chronos_policy_ros.geometry.distance import JointSpace, PoseSpace, StateSpace
from chronos_policy_ros.timing.history import Sample
from chronos_policy_ros.timing.units import to_ns

_SETTLED_S = 0.3


class _ParkedRun(NamedTuple):
    """A terminated run, for as long as nothing else has moved the arm."""

    run: ArmRun
    settled_reading: Floats | None = None


class _SuspectReading(NamedTuple):
    """The reading may not be the arm's true state, so a start could step the arm to it."""

    cause: str
    expected_states: list[Floats]
    """The reading is valid again once it is near one of these."""


class ArmExecutor:
    def __init__(self, robot: Robot, name: str) -> None:
        self.name = name
        self.config = config = robot.arms[name]
        self._robot = robot
        joints = robot.get_joint_names(config)
        self._space: StateSpace = JointSpace(joints) if joints else PoseSpace()
        self._max_age_ns = to_ns(robot.streams[config.state].max_age_s)
        self.state = StateEstimator(config, self._space)
        self._force_monitors = {
            stream: ForceMonitor(stream, config.limits, tared=robot.streams[stream].tared)
            for stream in config.force
        }
        self.run: ArmRun | None = None
        self.teleop: TeleopDevice | None = None
        """Set while the operator commands this arm."""
        self._gripper: GripperState | None = None
        self._teleop_gripper: TeleopGripper | None = None
        if config.gripper:
            self._gripper = GripperState(config.gripper)
            self._teleop_gripper = TeleopGripper(config.gripper, self._gripper)
        self._parked: _ParkedRun | None = None
        self._suspect: _SuspectReading | None = None
        self._has_nonzero_reading = False

    def on_sample(self, stream: str, frame_id: str, sample: Sample) -> Termination | None:
        if stream == self.config.state:
            return self._on_state(frame_id, sample)
        if self._gripper and self.config.gripper and stream == self.config.gripper.state:
            self._gripper.on_measurement(float(sample.value[0]), is_running=self.run is not None)
        monitor = self._force_monitors.get(stream)
        if monitor is None:
            return None
        monitor.add(sample)
        return monitor.check_limits(monitor.tare, monitor.bias) if self.run else None

    def get_force_errors(self) -> dict[str, str]:
        """Return by stream why a force sensor prevents a start."""
        errors = {}
        for stream, monitor in self._force_monitors.items():
            if not monitor.history:
                errors[stream] = f"{stream}: it has no sample yet. Wait a moment."
            elif overload := monitor.check_limits([0.0] * 6, monitor.bias):
                errors[stream] = overload.message
        return errors

    def get_start_error(self, frame_id: str, *, for_policy: bool) -> str | None:
        """Return what prevents a start, given fresh readings in `frame_id`."""
        config = self.config
        if self._is_wrong_frame(frame_id):
            return (
                f"{self.name}: '{config.state}' is in the frame '{frame_id}', and targets would be "
                f"in '{config.controller.frame}'. Use a pose in the controller's frame, or correct "
                "`frame`."
            )
        if self._suspect:
            return (
                f"{self.name}: '{config.state}' {self._suspect.cause} and has not come back. Check "
                "its driver and its tool frame. If the arm really is where it is reported to be, "
                "run `chronos confirm-pose`."
            )
        if error := self._get_gripper_error():
            return error
        # Outside its bounds a target only moves inward. A tracking error explains a small excess.
        motion = TargetLimiter(self._robot, config, self.start_target)
        if for_policy and motion.bounds_violation > 1:
            position = np.round(motion.primary.position, 3).tolist()
            return (
                f"{self.name}: it is at {position}, outside its `limits`. Check the reading, and "
                "then run `chronos home`."
            )
        return None

    def confirm_reading(self) -> None:
        self._suspect = None

    def start(self, now_ns: int, *, stiffness_in_tool_axes: bool) -> ArmRun:
        start = self.start_target
        previous_run = self._get_resumable_run()
        # An arm that nothing has moved may still be in the contact of the previous run.
        if self._parked is None:
            for monitor in self._force_monitors.values():
                monitor.update_tare(now_ns)
        self.run = ArmRun(
            self._robot,
            self.config,
            self.state,
            list(self._force_monitors.values()),
            previous_run.history if previous_run else TargetHistory(self._space, start),
            start,
            now_ns,
            stiffness_in_tool_axes=stiffness_in_tool_axes,
        )
        self._parked = None
        return self.run

    def tick(self, now_ns: int, setpoint: Setpoint | None) -> Command:
        assert self.run
        command = self.run.tick(now_ns, setpoint)
        if self._gripper is None:
            return command
        if command.width is None and self.config.has_gripper_in_command:
            command = command._replace(width=self._gripper.held_width)
        if command.width is not None:
            self._gripper.on_command_sent(command.width)
        return command

    def on_gripper_commands_cancelled(self, delivered_width: float) -> None:
        """Forget the widths after `delivered_width`, so that a takeover does not match them."""
        assert self._gripper
        self._gripper.on_command_sent(delivered_width)

    def start_teleop(self, now_ns: int) -> TeleopDevice:
        assert self.run
        if self._teleop_gripper:
            self._teleop_gripper.reset()
        self.teleop = TeleopDevice(self.name, self.run, now_ns, self._teleop_gripper)
        return self.teleop

    def on_device_state(self, state: Floats, arrival_ns: int) -> Termination | None:
        """Process the pose [7] or the joint positions of the operator's device."""
        return self.teleop.on_state(state, arrival_ns) if self.teleop else None

    def on_device_width(self, width: float) -> Termination | None:
        """Process the width that the operator's trigger commands."""
        assert self._gripper and self._teleop_gripper
        if not self._gripper.is_plausible(width):
            cause = f"a width of {width:.3g} is far outside `width_m`. Correct its `scale`."
            return make_bad_command(self.name, cause)
        self._teleop_gripper.on_trigger(width)
        return None

    def finish(self) -> None:
        run, self.run, self.teleop = self.run, None, None
        assert run
        target = run.target_limiter.target
        if self._suspect:
            self._suspect.expected_states.append(target)
        elif run.tracking_error and run.monitor.is_at_distance_limit(target):
            self._suspect = _SuspectReading("left the target in the last run", [target])
        elif run.is_state_trusted and not run.is_controller_lost:
            self._parked = _ParkedRun(run)

    def shift_clock(self, step_ns: int) -> None:
        self.state.capture_ns += step_ns
        for monitor in self._force_monitors.values():
            monitor.history.clear()
        if self.run:
            self.run.shift_clock(step_ns)

    @property
    def start_target(self) -> Floats:
        """The first target of a run that would start now."""
        previous_run = self._get_resumable_run()
        return previous_run.target_limiter.target if previous_run else self.state.reading

    def _get_resumable_run(self) -> ArmRun | None:
        """Return the previous run, if the controller holds its target and the arm only sags.

        Starting from the reading would lower the target by that sag at every start.
        """
        if self._parked is None:
            return None
        run, settled_reading = self._parked
        if settled_reading is not None:
            displacement = self._space.measure(self.state.reading, settled_reading)
            if displacement.exceeds(self.state.noise.scale(2)):
                return None
        target = run.target_limiter.target
        is_far = run.monitor.distance_limit.is_exceeded(self.state.reading, target)
        if is_far or run.monitor.is_lagging(target):
            return None
        return run

    def _get_gripper_error(self) -> str | None:
        """Return why the measured width cannot be the first one in the arm's command."""
        gripper, state = self.config.gripper, self._gripper
        if not (gripper and state and gripper.is_in_arm_command):
            return None
        if state.measured_width is None or state.is_plausible(state.measured_width):
            return None
        return (
            f"{self.name}: '{gripper.state}' reads {state.measured_width:.3g}, far outside "
            f"`gripper.width_m` of {list(gripper.width_m)}. Give that range in the stream's unit."
        )

    def _is_wrong_frame(self, frame_id: str) -> bool:
        return self.config.action != "joints" and frame_id != self.config.controller.frame

    def _on_state(self, frame_id: str, sample: Sample) -> Termination | None:
        state = self.state
        previous_reading = state.reading
        was_interrupted = sample.capture_ns - state.capture_ns > self._max_age_ns
        jump = state.add(sample, self._is_catching_up, was_interrupted=was_interrupted)
        # A driver that starts up may report zeros before its first measurement.
        if jump and self._suspect is None and (self.run or self._has_nonzero_reading):
            self._suspect = _SuspectReading(f"jumped by {jump}", [previous_reading])
        elif self._suspect and self.run is None and self._has_reading_returned(self._suspect):
            self._suspect = None
        if not self._has_nonzero_reading:
            is_pose = self.config.action != "joints"
            self._has_nonzero_reading = bool((sample.value[:3] if is_pose else sample.value).any())
        if self.run is None:
            if jump or was_interrupted:
                self._parked = None
            self._update_parked()
            return None
        if jump:
            event = f"jumped by {jump}, farther than the arm can have moved"
        elif self._is_wrong_frame(frame_id):
            event = f"changed to the frame '{frame_id}'"
        else:
            return None
        self.run.is_state_trusted = False
        text = f"{self.name}: '{self.config.state}' {event}. Check its driver and its tool frame."
        return Termination(TerminationReason.POSE_JUMP, text)

    def _is_catching_up(self, reading: Floats) -> bool:
        if self.run is None or not self.run.is_state_trusted:
            return False
        return self.run.monitor.is_catching_up(reading, self.run.target_limiter.target)

    def _has_reading_returned(self, suspect: _SuspectReading) -> bool:
        tolerance = make_distance_limit(self.config, self._space, "following")
        return any(
            not tolerance.is_exceeded(self.state.reading, expected)
            for expected in suspect.expected_states
        )

    def _update_parked(self) -> None:
        if self._parked is None:
            return
        state, settled_reading = self.state, self._parked.settled_reading
        if settled_reading is None:
            if state.stationary_s >= _SETTLED_S:
                self._parked = self._parked._replace(settled_reading=state.smoothed)
        elif self._space.measure(state.smoothed, settled_reading).exceeds(state.noise.scale(1.5)):
            self._parked = None
