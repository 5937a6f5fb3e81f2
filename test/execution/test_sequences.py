"""Random sequences of starts, stops, paths, takeovers, homing, stalls, clock steps and faults.

CHRONOS_SEQUENCES sets the number of sequences.
"""

import os
from functools import partial

import numpy as np
from hypothesis import HealthCheck, event, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from chronos_policy_ros.execution.termination import Termination, TerminationReason
from chronos_policy_ros.geometry.poses import rotate_quaternion
from chronos_policy_ros.messages import OPERATOR, POLICY
from chronos_policy_ros.timing.units import MS
from fixtures.executor.arm import (
    GRIPPER,
    GRIPPER_IN_COMMAND,
    LIMITS_BY_JOINT,
    STOP,
    TRIGGER,
    add_second_arm,
    make_teleop_robot,
    translate,
)
from fixtures.executor.checked_arm import CheckedFixture, make_random_path, make_random_rows

ENABLE = {"topic": "/pedal"}
FIXED = {"fixed_stiffness_n_per_m": [1000] * 3}
WITH_GRIPPER = {"operator": TRIGGER, "arm": {"gripper": GRIPPER}}
ROBOTS = {
    "pose": make_teleop_robot(enable=ENABLE, **WITH_GRIPPER),
    "pose without force": make_teleop_robot(force=False),
    "joints": make_teleop_robot("joints", enable=ENABLE, **WITH_GRIPPER),
    "joints with their own limits and the gripper": make_teleop_robot(
        "joints", arm={"gripper": GRIPPER_IN_COMMAND}, limits=LIMITS_BY_JOINT
    ),
    "compliance": make_teleop_robot("compliance"),
    "compliance on a fixed spring": make_teleop_robot("compliance", controller=FIXED),
    "two poses": add_second_arm(make_teleop_robot(**WITH_GRIPPER), make_teleop_robot(force=False)),
    "pose and joints": add_second_arm(
        make_teleop_robot(force=False, **WITH_GRIPPER), make_teleop_robot("joints", force=False)
    ),
}
SENSOR_FAULTS = ("jump", "turn", "drift", "frozen", "noisy", "late", "silent", "force", "frame")
seeds = st.integers(0, 2**32)


class Sequences(RuleBasedStateMachine):
    rig = None

    @initialize(robot=st.sampled_from(list(ROBOTS)), seed=seeds)
    def set_up(self, robot, seed):
        self.rig = rig = CheckedFixture(ROBOTS[robot])
        rig.rng = rng = np.random.default_rng(seed)
        for arm in rig.arms.values():
            arm.lag_s = rng.choice([0.02, 0.06, 0.15])
        rig.arm.sag = rng.choice([0, 0.008])
        rig.arm.has_friction = rng.random() < 0.5
        rig.arm.stiffness = rig.arm.stiffness * rng.choice([0.2, 1])
        if rng.random() < 0.6:
            rig.arm.wall = rig.arm.position[0] + rng.uniform(0, 0.03)
        rig.joins_in_steps = seed % 2 == 1
        if rng.random() < 0.5:
            self.follow_path(seed, by_operator=rng.random() < 0.5)
            return
        self.start(seed)
        if rng.random() < 0.35:
            self.take_over(seed, 0)

    def tick(self, count):
        was_moving = self.rig.executor.is_moving
        self.rig.tick(count)
        if was_moving and not self.rig.executor.is_moving:
            event(
                f"{self.rig.executor.command_source} ended with "
                f"{self.rig.executor.termination.reason}"
            )

    @rule(seed=seeds)
    def start(self, seed):
        speed = np.random.default_rng(seed).choice([0.25, 1, 2])
        self.tick(1)
        if self.rig.try_start(partial(self.rig.executor.start, speed=speed)):
            self.play(seed, 2)

    @rule(seed=seeds, by_operator=st.booleans())
    def follow_path(self, seed, by_operator):
        """Start a run on a path of up to four times the limits, whatever faults there are."""
        rig, rng = self.rig, np.random.default_rng(seed)
        # On a fixed spring the target leaves the path on purpose, to produce the planned force.
        if rig.config.controller.fixed_stiffness_n_per_m and not by_operator:
            return
        rig.stop()
        self.tick(1)
        if rig.try_start(rig.executor.take_over if by_operator else rig.executor.start):
            path = make_random_path(rig, rng)
            rig.follow_path(path, by_operator, every_ticks=rng.choice([1, 3, 5]))
            status = rig.executor.get_status(rig.now_ns)
            event(f"path by {status.driver} was limited by {status.limited_by or 'nothing'}")

    @rule(seed=seeds)
    def move_home(self, seed):
        rig, rng = self.rig, np.random.default_rng(seed)
        rig.stop()
        self.tick(1)
        home = []
        for arm in rig.executor.arms.values():
            home += [*translate(arm.start_target, rng.normal(0, 0.02), 0, rng.normal(0, 0.02))]
            home += [0.1] if arm.config.gripper else []
        if rig.try_start(partial(rig.executor.start_homing, home=np.array(home))):
            self.tick(int(rng.integers(1, 90)))

    @rule(seed=seeds, outlier=st.sampled_from([0, 0, 0, 0.8, 1e300, np.nan]))
    def take_over(self, seed, outlier):
        """The device is anywhere and moves in the plane. It may pause, and end with an outlier."""
        rig, executor, rng = self.rig, self.rig.executor, np.random.default_rng(seed)
        if executor.is_commanded_by(OPERATOR):
            return
        rig.has_device_published = False
        if executor.state == "running":
            executor.take_over(rig.now_ns)
        elif not rig.try_start(executor.take_over):
            return
        self.tick(int(rng.integers(4)))
        device = translate(rig.arm.target, *rng.normal(0, 0.5, 3))
        step = rng.normal(0, rng.choice([0, 0.002, 0.01]), 3)
        for _ in range(rng.integers(1, 12)):
            device = translate(device, step[0], 0, step[2])
            if len(device) == 7:
                device[3:] = rotate_quaternion(device[3:], np.array([0, 0, 3 * step[1]]))
            rig.move_device(device)
            self.tick(int(rng.choice([1, 3, 30], p=[0.8, 0.17, 0.03])))
        if outlier and executor.is_commanded_by(OPERATOR):
            rig.move_device(device)
            rig.move_device(translate(device, 0, 4 * outlier))
            assert executor.termination.reason == "bad_command"

    @rule(seed=seeds)
    def hand_back(self, seed):
        rig, executor = self.rig, self.rig.executor
        if executor.is_commanded_by(OPERATOR):
            run = executor.run
            executor.hand_back(rig.now_ns)
            assert executor.is_commanded_by(POLICY) == (executor.speed > 0)
            rows = make_random_rows(rig, np.random.default_rng(seed))
            assert not rig.send(rows, run=run).followed
            self.play(seed, 2)

    @rule(seed=seeds)
    def repair_and_start(self, seed):
        rig = self.rig
        rig.read, rig.read_force = (lambda state: state), (lambda force_n: force_n)
        rig.delay_ticks, rig.silent, rig.frame_id = 0, set(), "world"
        rig.enabled, rig.arm.stopped = True, False
        self.start(seed)

    @rule()
    def stop(self):
        self.rig.executor.terminate(STOP)
        self.tick(3)

    @rule(reason=st.sampled_from(["controller_lost", "second_publisher", "executor_failed"]))
    def fail(self, reason):
        executor = self.rig.executor
        terminate = executor.abort if reason == "executor_failed" else executor.terminate
        terminate(Termination(TerminationReason(reason), ""))

    @rule(seed=seeds, chunk_count=st.integers(1, 5))
    def play(self, seed, chunk_count):
        rig, rng = self.rig, np.random.default_rng(seed)
        for _ in range(chunk_count):
            if rig.executor.state == "running":
                rows = make_random_rows(rig, rng)
                if rng.random() < 0.02:
                    rows[3, 0] = rng.choice([np.nan, 1e300])
                first_ns = rig.now_ns + int(rng.integers(-300, 100)) * MS
                report = rig.send(rows, first_action_ns=first_ns, blend=rng.random() < 0.8)
                assert rig.executor.command_source == POLICY or not report.followed
            self.tick(int(rng.integers(1, 16)))

    @rule(seed=seeds)
    def play_with_early_ticks(self, seed):
        rig, rng = self.rig, np.random.default_rng(seed)
        for _ in range(3):
            self.tick(int(rng.integers(1, 8)))
            if rig.executor.state == "running":
                rig.send_between_ticks(make_random_rows(rig, rng), int(rng.integers(1, 10 * MS)))

    @rule(seed=seeds)
    def repeat_goal(self, seed):
        """Send one goal for long enough that a blocked arm is detected."""
        rig = self.rig
        if rig.executor.state == "running":
            rig.play(make_random_rows(rig, np.random.default_rng(seed))[-1], 1.05, every_ticks=35)

    @rule(duration_ms=st.sampled_from([13, 40, 200, 300, 2000]))
    def stall(self, duration_ms):
        self.rig.tick(1, duration_ms * MS)

    @rule(step_ms=st.sampled_from([-5000, -25, 25, 5000]))
    def step_clock(self, step_ms):
        self.rig.step_clock(step_ms * MS)

    @rule(seed=seeds)
    def stop_hardware(self, seed):
        self.rig.arm.stopped = True
        self.repeat_goal(seed)

    @rule()
    def release_pedal(self):
        self.rig.enabled = False
        self.tick(1)

    @rule(fault=st.sampled_from(SENSOR_FAULTS), seed=seeds)
    def inject_sensor_fault(self, fault, seed):
        rig, rng = self.rig, np.random.default_rng(seed)
        offset = rng.normal(0, rng.choice([0.005, 0.05, 1]), 3)
        first_tick = len(rig.commands)
        rig.has_sensor_fault = True
        if fault == "jump":
            rig.read = lambda state: translate(state, *offset)
        elif fault == "turn" and rig.config.action != "joints":
            rig.read = lambda pose: np.array([*pose[:3], *rotate_quaternion(pose[3:], offset)])
        elif fault == "drift":
            rate = np.clip(offset, -0.003, 0.003)
            rig.read = lambda state: translate(state, *rate * (len(rig.commands) - first_tick))
        elif fault == "frozen":
            rig.freeze_reading()
        elif fault == "noisy":
            rig.read = rig.make_noisy_sensor(0.003)
        elif fault == "late":
            rig.delay_ticks = 20
        elif fault == "silent":
            rig.silent.add(rng.choice(list(rig.robot.streams)))
        elif fault == "force":
            rig.read_force = lambda force_n: force_n + 400 * offset[0]
        elif fault == "frame":
            rig.frame_id = "base"
        self.play(seed, 3)

    def teardown(self):
        if self.rig is None:
            return
        rig = self.rig
        rig.stop()
        event(f"last termination {rig.executor.termination.reason}")
        command_count = len(rig.commands)
        rig.tick(3)
        assert len(rig.commands) == command_count


TestSequences = Sequences.TestCase
TestSequences.settings = settings(
    max_examples=int(os.environ.get("CHRONOS_SEQUENCES", 200)),
    stateful_step_count=12,
    suppress_health_check=list(HealthCheck),
)
