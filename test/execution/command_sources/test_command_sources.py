"""Homing, takeover and hand-back, and the effects of a policy's failure or speed."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chronos_policy_ros.config.teleop import Takeover
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.execution.safety.switches import TakeoverInput
from chronos_policy_ros.geometry.poses import compute_rotation_vector, rotate_quaternion
from chronos_policy_ros.messages import NO_SOURCE, OPERATOR, POLICY
from fixtures.executor.arm import (
    GRIPPER,
    HOME,
    JOINT_HOME,
    TRIGGER,
    ExecutorFixture,
    add_second_arm,
    make_enable_message,
    make_robot,
    make_teleop_robot,
    translate,
)
from fixtures.executor.paths import make_polyline

HOME_POSE = {"position_m": [0.6, 0.1, 0.3], "quat_xyzw": [0, 0, math.sin(0.2), math.cos(0.2)]}
DEVICE = np.array([-3, 2, 1, 0.5, 0.5, 0.5, 0.5])
"""A device far from the arm."""


def start_takeover(robot):
    """Return a rig whose operator has takeover_index over from the policy."""
    return ExecutorFixture(robot).start().take_over()


@pytest.mark.parametrize("action", ["pose", "compliance"])
def test_homing_moves_straight_at_half_the_limit_and_grips_last(action):
    rig = ExecutorFixture(
        make_robot(action, arm={"home": HOME_POSE | {"width_m": 0.08}, "gripper": GRIPPER})
    )
    rig.silent.add("camera")
    rig.server = rig.server._replace(problems=["The scene is another."], failure="It crashed.")
    assert rig.home() == ("shadow", "finished")
    assert rig.arm.position == pytest.approx(
        [*HOME_POSE["position_m"], *HOME_POSE["quat_xyzw"]], abs=1e-4
    )
    moves = rig.targets[:, :3] - HOME[:3]
    assert np.abs(np.cross(moves, [0.2, 0.1, 0])).max() < 1e-9
    assert 0.12 < np.linalg.norm(np.diff(moves, axis=0), axis=1).max() / 0.01 < 0.126
    (gripped,) = (command for command in rig.commands if command.width is not None)
    assert gripped.width == 0.08 and gripped.target[:3] == pytest.approx(HOME_POSE["position_m"])


def test_home_is_the_requested_one_or_the_robot_files_or_the_models():
    trained, requested = JOINT_HOME + 0.1, JOINT_HOME + 0.2
    in_file = {"joints_rad": {"c": 1.3, "a": 0.3, "b": -0.7}}
    for arm, home, expected in (
        ({}, None, trained),
        ({"home": in_file}, None, JOINT_HOME + 0.3),
        ({"home": in_file}, requested, requested),
    ):
        rig = ExecutorFixture(make_robot("joints", arm=arm))
        rig.server = rig.server._replace(home=trained)
        rig.home(home)
        assert rig.targets[-1] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("home", "message"),
    [
        (None, "No home is known"),
        (translate(HOME, x=2), "outside its `limits`"),
        (HOME[:6], "needs 7 finite numbers"),
        (HOME * np.nan, "needs 7 finite numbers"),
        (HOME * 0.5, "quaternion has length 0.5"),
    ],
)
def test_invalid_home_is_refused(home, message):
    rig = ExecutorFixture(make_robot())
    with pytest.raises(ChronosError, match=message):
        rig.home(home)
    assert not rig.executor.is_moving


@pytest.mark.parametrize(
    ("wall_m", "stiffness", "reason"),
    [(0.45, 3000, "force"), (0.45, 1000, "not_following"), (0.58, 1000, "not_following")],
)
def test_blocked_arm_does_not_finish_homing(wall_m, stiffness, reason):
    rig = ExecutorFixture(
        make_robot(arm={"home": HOME_POSE | {"width_m": 0.08}, "gripper": GRIPPER})
    )
    rig.arm.wall, rig.arm.stiffness = wall_m, stiffness * np.eye(3)
    assert rig.home() == ("hold", reason)
    assert not rig.widths


@given(st.integers(0, 2**32), st.sampled_from([1, 3]))
def test_target_moves_relative_to_the_device(seed, every_ticks):
    rng = np.random.default_rng(seed)
    device = np.array([*rng.normal(0, 1, 3), *rotate_quaternion(HOME[3:], rng.normal(0, 2, 3))])
    move, rotation = rng.uniform(-0.03, 0.03, 3), rng.uniform(-0.1, 0.1, 3)
    rig = start_takeover(make_teleop_robot())
    rig.teleoperate(lambda _: device, 0.05)
    assert np.abs(rig.targets - HOME).max() < 1e-12

    def path(t):
        return np.array(
            [*device[:3] + move * t / 0.3, *rotate_quaternion(device[3:], rotation * t / 0.3)]
        )

    rig.teleoperate(path, 0.3, every_ticks)
    rig.tick(30)
    assert rig.targets[-1, :3] == pytest.approx(HOME[:3] + move)
    assert compute_rotation_vector(HOME[3:], rig.targets[-1, 3:]) == pytest.approx(rotation)


def test_moving_target_brakes_at_a_takeover_without_reversing():
    rig = ExecutorFixture(make_teleop_robot()).start()
    rig.play(lambda t: translate(HOME, x=0.2 * t), 0.5)
    rig.executor.take_over(rig.now_ns)
    takeover_index = len(rig.commands)
    rig.teleoperate(lambda _: DEVICE, 0.5)
    x_m = rig.targets[takeover_index - 1 :, 0]
    assert x_m[-1] - x_m[0] == pytest.approx(0.2**2 / (2 * 2), abs=0.001)
    assert np.diff(x_m).min() > -1e-4
    assert {command.command_source for command in rig.commands[takeover_index:]} == {NO_SOURCE}
    rig.teleoperate(lambda t: translate(DEVICE, y=0.1 * t), 0.1)
    assert (rig.commands[0].command_source, rig.commands[-1].command_source) == (POLICY, OPERATOR)


def test_absolute_offset_shrinks_only_while_the_device_moves():
    rig = start_takeover(make_teleop_robot("joints", {"mode": "absolute"}))
    # The first joint is reported one revolution away.
    device = JOINT_HOME + (math.tau, 0.2, 0)
    rig.teleoperate(lambda _: device, 0.5)
    assert np.abs(rig.targets - JOINT_HOME).max() == 0
    rig.teleoperate(lambda t: device + (0, 0, 0.15 * math.sin(math.pi * t)), 2)
    rig.tick(30)
    assert rig.targets[-1] == pytest.approx(JOINT_HOME + (0, 0.2, 0))


def test_hand_back_accepts_only_later_chunks():
    rig = start_takeover(make_teleop_robot())
    during = rig.executor.run
    assert not rig.send(translate(HOME, x=0.1)).followed
    rig.teleoperate(lambda t: translate(DEVICE, y=0.05 * t), 2)
    rig.executor.hand_back(rig.now_ns)
    assert not rig.send(translate(HOME, x=0.1), run=during).followed
    rig.teleoperate(lambda t: translate(DEVICE, y=t), 0.2)
    assert rig.targets[-1, :3] == pytest.approx(translate(HOME, y=0.1)[:3], abs=0.002)
    rig.play(translate(HOME, x=0.1), 1.5)
    assert rig.targets[-1] == pytest.approx(translate(HOME, x=0.1))


def test_hand_back_never_starts_a_policy():
    rig = ExecutorFixture(make_teleop_robot()).take_over()
    with pytest.raises(ChronosError, match="Hand back"):
        rig.executor.start(rig.now_ns)
    rig.executor.hand_back(rig.now_ns)
    rig.wait_until_stopped()
    assert rig.outcome == ("shadow", "stopped")
    with pytest.raises(ChronosError, match="nothing to hand back"):
        rig.executor.hand_back(rig.now_ns)
    with pytest.raises(ChronosError, match="No arm has an `operator`"):
        start_takeover(make_robot())


def test_device_moved_during_a_pause_is_no_fault():
    rig = start_takeover(make_teleop_robot())
    rig.move_device(DEVICE)
    rig.tick(500)
    rig.teleoperate(lambda t: translate(DEVICE, x=1 + 0.1 * t), 0.2)
    rig.tick(30)
    assert rig.executor.is_commanded_by(OPERATOR)
    assert rig.targets[-1] == pytest.approx(translate(HOME, x=0.02))


def test_silence_beyond_max_age_causes_a_hold():
    rig = start_takeover(make_teleop_robot(operator={"max_age_s": 0.2}))
    rig.teleoperate(lambda _: DEVICE, 1, every_ticks=15)
    assert rig.executor.is_commanded_by(OPERATOR)
    rig.tick(25)
    assert rig.outcome == ("hold", "operator_lost")


@pytest.mark.parametrize("off_m", [0.2, 1e300, math.nan])
def test_invalid_command_causes_a_hold_without_motion(off_m):
    rig = start_takeover(make_teleop_robot())
    rig.teleoperate(lambda _: DEVICE, 0.1)
    rig.teleoperate(lambda _: translate(DEVICE, x=off_m), 0.1)
    assert rig.outcome == ("hold", "bad_command")
    assert np.abs(rig.targets - HOME).max() < 1e-12


def test_force_limit_applies_to_the_operator():
    rig = start_takeover(make_teleop_robot())
    rig.arm.wall = HOME[0] + 0.02
    rig.teleoperate(lambda t: translate(DEVICE, x=0.1 * t), 1)
    rig.wait_until_stopped()
    assert rig.outcome == ("hold", "force")


def test_takeover_in_contact_changes_the_force_slowly():
    rig = ExecutorFixture(make_teleop_robot("compliance")).start()
    rig.arm.wall = HOME[0]
    rig.play(np.array([*HOME, *translate(HOME, x=0.02), 300]), 1)
    assert rig.arm.force_n == pytest.approx(6, abs=0.1)
    rig.executor.take_over(rig.now_ns)
    rig.teleoperate(lambda _: DEVICE, 0.2)
    assert 6 < rig.arm.force_n < 7.5


def test_policy_failure_causes_a_hold_only_after_the_hand_back():
    rig = start_takeover(make_teleop_robot())
    rig.server = rig.server._replace(failure="It crashed.")
    rig.silent.add("camera")
    rig.tick(150)
    assert rig.executor.is_commanded_by(OPERATOR)
    rig.silent.clear()
    rig.tick()
    rig.executor.hand_back(rig.now_ns)
    rig.wait_until_stopped()
    assert (rig.executor.state, *rig.executor.termination) == (
        "hold",
        "policy_failed",
        "It crashed.",
    )
    with pytest.raises(ChronosError, match="It crashed"):
        rig.start()
    rig.server = rig.server._replace(failure="")
    assert rig.start().executor.is_commanded_by(POLICY)


@pytest.mark.parametrize(
    ("speed", "top_speed", "message"),
    [
        (0, 2, "Choose from 0.25 to 2"),
        (math.nan, 2, "Choose from 0.25 to 2"),
        (2, 1.5, "1.5 at most"),
        (0.5, 0, "only as demonstrated"),
    ],
)
def test_unsupported_speed_is_refused(speed, top_speed, message):
    rig = ExecutorFixture(make_robot())
    rig.server = rig.server._replace(top_speed=top_speed)
    rig.tick()
    with pytest.raises(ChronosError, match=message):
        rig.executor.start(rig.now_ns, speed=speed)


@pytest.mark.parametrize(
    ("mode", "running", "requests"),
    [
        ("hold", False, [None, None, False, True, None, False]),
        ("hold", True, [True, None, False, True, None, False]),
        ("toggle", True, [True, None, None, False, None, None]),
    ],
)
def test_pedal_acts_on_changes_and_a_stuck_one_starts_nothing(mode, running, requests):
    pedal, active = TakeoverInput(Takeover(topic="/pedal", mode=mode)), False
    for pressed, request in zip((True, True, False, True, True, False), requests, strict=True):
        assert (
            pedal.on_message(
                make_enable_message(pressed), is_running=running, is_teleoperating=active
            )
            is request
        )
        active = active if request is None else request


def test_arm_without_a_device_or_a_home_holds_its_position():
    robot = add_second_arm(make_teleop_robot(arm={"home": HOME_POSE}), make_robot(force=False))
    rig = ExecutorFixture(robot).take_over()
    rig.teleoperate(lambda t: translate(DEVICE, x=0.02 * t), 0.3)
    rig.stop()
    assert rig.home() == ("shadow", "finished")
    assert (rig.arms["second"].targets == HOME).all()
    assert rig.targets[-1, :3] == pytest.approx(HOME_POSE["position_m"])


def test_homing_without_a_force_stream_presses_lightly():
    rig = ExecutorFixture(make_robot(force=False, arm={"home": HOME_POSE}))
    rig.arm.wall, rig.arm.has_friction = 0.45, True
    assert rig.home() == ("hold", "not_following")
    assert rig.peak_n < 21


@pytest.mark.parametrize(("sag_m", "lag_s"), [(0.03, 0.06), (0, 0.3)])
def test_sagging_or_slow_arm_is_homed(sag_m, lag_s):
    rig = ExecutorFixture(make_robot(arm={"home": HOME_POSE}))
    rig.arm.sag, rig.arm.lag_s = sag_m, lag_s
    assert rig.home() == ("shadow", "finished")


@pytest.mark.parametrize("excess_m", [0.002, 0.2])
def test_arm_outside_the_workspace_moves_only_inward(excess_m):
    start = translate(HOME, 0.6 + excess_m)
    rig = ExecutorFixture(make_teleop_robot(), start).take_over()
    rig.teleoperate(
        make_polyline([0, 0.2, 0.4, 0.6], [translate(DEVICE, x) for x in (0, 0.02, -0.01, 0.02)]),
        0.9,
    )
    assert rig.targets[:, 0].max() == start[0]
    assert rig.targets[-1, 0] == pytest.approx(max(start[0] - 0.01, 1), abs=0.002)
    rig = ExecutorFixture(make_teleop_robot(), start)
    assert rig.home(translate(HOME, 0.55)) == ("shadow", "finished")
    assert np.abs(np.diff(rig.targets[:, 0])).max() < 0.0013


def test_encoder_noise_on_an_absolute_leader_causes_no_drift():
    rig = start_takeover(make_teleop_robot("joints", {"mode": "absolute"}))
    count_rad = math.tau / 4096
    rig.teleoperate(lambda _: JOINT_HOME + 0.8 + count_rad * rig.rng.integers(-1, 2, 3), 5)
    assert np.abs(rig.targets - JOINT_HOME).max() <= 2 * count_rad


@pytest.mark.parametrize("policy_width", [None, 0.0, 0.035])
def test_closing_trigger_never_opens_a_gripper_that_holds_an_object(policy_width):
    rig = ExecutorFixture(make_teleop_robot(operator=TRIGGER, arm={"gripper": GRIPPER}))
    rig.arm.width = rig.arm.object_width = held = 0.04
    if policy_width is not None:
        held = policy_width
        rig.start().play([*HOME, policy_width], 0.2)
    rig.take_over()
    for trigger in np.linspace(0.1, 0, 51):
        rig.move_trigger(trigger)
        rig.tick()
    rig.tick(25)
    assert (np.diff([held, *rig.widths]) <= 0).all()
    assert rig.widths[-1] == pytest.approx(0, abs=1e-6)
    rig.move_trigger(0.1)
    rig.tick(3)
    assert rig.widths[-1] == pytest.approx(0.1)
    rig.move_trigger(255)
    assert rig.executor.termination.reason == "bad_command"


def test_open_trigger_does_not_match_an_opening_goal_that_was_cancelled():
    rig = ExecutorFixture(make_teleop_robot(operator=TRIGGER, arm={"gripper": GRIPPER})).start()
    rig.arm.object_width = 0.04
    rig.play([*HOME, 0], 0.2)
    # The opening goal is queued, so the gripper does not receive it.
    rig.apply = lambda name, command: rig.arm.apply(command._replace(width=None))
    rig.play([*HOME, 0.1], 0.2)
    rig.stop()
    rig.executor.arms["arm"].on_gripper_commands_cancelled(0)
    del rig.apply
    rig.take_over()
    for trigger in (0.1, 0.095):
        rig.move_trigger(trigger)
        rig.tick(3)
    assert rig.arm.width == 0.04


def test_squeezed_trigger_does_not_close_an_open_gripper_at_a_takeover():
    rig = ExecutorFixture(make_teleop_robot(operator=TRIGGER, arm={"gripper": GRIPPER})).start()
    rig.play([*HOME, 0], 0.2)
    rig.stop()
    # Another node opens the gripper.
    rig.arm.width = 0.1
    rig.take_over()
    for trigger, expected in ((0, [0]), (0.05, [0]), (0.1, [0]), (0.05, [0, 0.05])):
        rig.move_trigger(trigger)
        rig.tick(3)
        assert rig.widths == pytest.approx(expected)
