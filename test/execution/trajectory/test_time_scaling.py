"""At the default limits, a limit costs time and leaves the commanded path unchanged."""

import math

import numpy as np
import pytest

from chronos_policy_ros.geometry.poses import rotate_quaternion
from chronos_policy_ros.timing.units import MS
from fixtures.executor.arm import (
    GRIPPER,
    HOME,
    JOINT_HOME,
    TRIGGER,
    ExecutorFixture,
    add_second_arm,
    make_robot,
    make_teleop_robot,
    translate,
)
from fixtures.executor.paths import (
    MAX_GRIPPER_ERROR_M,
    PathChecker,
    compute_gripper_error_m,
    make_polyline,
)

CORNERS = [HOME, translate(HOME, z=0.2), translate(HOME, 0.3, 0, 0.2), translate(HOME, 0.3)]
LIFT_AND_CROSS = make_polyline([0, 0.4, 1, 1.4], CORNERS)
TIMES_S = np.arange(0, 3, 0.001)


def assert_on_path(path, targets):
    checker = PathChecker({"arm": path(TIMES_S)})
    for target in targets:
        checker.check({"arm": target})


@pytest.mark.parametrize("every_ticks", [3, 10, 50])
def test_fast_plan_keeps_its_path(every_ticks):
    rig = ExecutorFixture(make_robot()).start()
    rig.play(LIFT_AND_CROSS, 3.5, every_ticks)
    assert_on_path(LIFT_AND_CROSS, rig.targets)
    assert rig.targets[-1] == pytest.approx(CORNERS[-1])
    status = rig.executor.get_status(rig.now_ns)
    assert (status.state, status.limited_by) == ("running", "arm.limits.speed_m_per_s")
    assert 1400 < status.limited_ms < 1900


def test_policy_that_plans_from_the_measured_state_keeps_its_path_and_accumulates_no_lag():
    rig, states = ExecutorFixture(make_robot()).start(), LIFT_AND_CROSS(TIMES_S)
    for _ in range(40):
        progress_s = TIMES_S[np.linalg.norm(states - rig.arm.position, axis=1).argmin()]
        rig.send(LIFT_AND_CROSS(progress_s + rig.arm.lag_s + 0.05 * np.arange(16)))
        rig.tick(10)
        assert rig.executor.get_status(rig.now_ns).lag_ms < 200
    assert_on_path(LIFT_AND_CROSS, rig.targets)
    assert rig.targets[-1] == pytest.approx(CORNERS[-1])


def test_new_chunk_replaces_the_unplayed_path():
    rig = ExecutorFixture(make_robot()).start()
    rig.play(lambda t: translate(HOME, min(t, 0.5)), 0.6)
    reversal = rig.arm.position
    rig.play(make_polyline([0, 1], [reversal, HOME]), 0.5)
    assert rig.targets[:, 0].max() < reversal[0] + 0.035
    assert rig.targets[-1, 0] < reversal[0] - 0.02


def test_step_in_the_actions_is_not_overshot():
    rig = ExecutorFixture(make_robot()).start()
    plan = make_polyline([0.2, 0.25, 0.5, 0.55], [HOME, CORNERS[1], CORNERS[1], CORNERS[2]])
    rig.play(plan, 3)
    assert_on_path(plan, rig.targets)
    assert rig.targets[-1] == pytest.approx(CORNERS[2])


def test_feasible_plan_passes_unchanged():
    def plan(t):
        return translate(HOME, *0.04 * (1 - np.cos(max(t - 0.5, 0) * np.array([2, 3, 4]))))

    rig = ExecutorFixture(make_robot()).start()
    rig.arm.lag_s = 0.01
    rig.play(plan, 3)
    expected = [plan(tick / 100) for tick in range(1, 301)]
    assert rig.targets == pytest.approx(np.array(expected), abs=2e-4)
    assert rig.executor.get_status(rig.now_ns).limited_ms == 0


def test_operator_far_ahead_of_the_arm_causes_a_hold_on_the_path():
    rig = ExecutorFixture(make_teleop_robot()).take_over()
    rig.teleoperate(LIFT_AND_CROSS, 3)
    assert rig.outcome == ("hold", "operator_ahead")
    assert "arm.limits.speed_m_per_s" in rig.executor.termination.message
    assert_on_path(LIFT_AND_CROSS, rig.targets)


@pytest.mark.parametrize("every_ticks", [1, 4])
def test_operator_briefly_ahead_is_followed_and_caught_up_with(every_ticks):
    path = make_polyline([0, 0.2, 0.4, 0.6], HOME + (np.array(CORNERS) - HOME) / 2.5)
    rig = ExecutorFixture(make_teleop_robot()).take_over()
    rig.teleoperate(path, 2.4, every_ticks)
    assert_on_path(path, rig.targets)
    assert rig.targets[-1] == pytest.approx(path(1))
    assert rig.executor.get_status(rig.now_ns).lag_ms < 10


def test_device_messages_that_arrive_in_a_burst_keep_their_path():
    path = make_polyline(
        [0, 0.1, 0.2], [HOME, translate(HOME, z=0.04), translate(HOME, 0.04, 0, 0.04)]
    )
    rig = ExecutorFixture(make_teleop_robot()).take_over()
    rig.teleoperate(lambda _: HOME, 0.1)
    rig.tick(20)
    for state in path(np.arange(21) / 100):
        rig.move_device(state)
    rig.tick(80)
    assert_on_path(path, rig.targets)
    assert rig.targets[-1] == pytest.approx(path(1))


@pytest.mark.parametrize("by_operator", [False, True])
def test_gripper_opens_at_the_end_of_a_fast_carry(by_operator):
    end = translate(HOME, 0.4)
    plan = make_polyline([0, 1, 1.05], [[*HOME, 0], [*end, 0], [*end, 0.1]])
    rig = ExecutorFixture(make_teleop_robot(operator=TRIGGER, arm={"gripper": GRIPPER})).start()
    rig.play(plan(0), 0.1)
    if by_operator:
        rig.take_over()
        for action in plan(np.arange(220) / 100):
            rig.move_device(action[:7])
            rig.move_trigger(action[7])
            rig.tick()
    else:
        rig.play(plan, 2.2)
    assert compute_gripper_error_m(rig.commands, end) < MAX_GRIPPER_ERROR_M


def test_gripper_waits_for_a_chunk_that_begins_far_from_the_arm():
    rig = ExecutorFixture(make_robot(arm={"gripper": GRIPPER})).start()
    rig.play([*HOME, 0], 0.1)
    rig.play([*translate(HOME, 0.2), 0.1], 1.3)
    assert compute_gripper_error_m(rig.commands, translate(HOME, 0.2)) < MAX_GRIPPER_ERROR_M


def test_fast_rotation_stays_in_step_with_the_position():
    def plan(t):
        t = min(t, 0.75)
        return np.array(
            [*translate(HOME, 0.2 * t)[:3], *rotate_quaternion(HOME[3:], np.array([0, 0, 2 * t]))]
        )

    rig = ExecutorFixture(make_robot()).start()
    rig.play(plan, 2.5)
    assert_on_path(lambda times_s: np.array([plan(t) for t in times_s]), rig.targets)
    assert rig.targets[-1] == pytest.approx(plan(1))
    assert rig.executor.get_status(rig.now_ns).limited_by == "arm.limits.speed_rad_per_s"


@pytest.mark.parametrize("blocked_speed", [0.03, 0.25])
def test_blocked_arm_stops_the_other_arm(blocked_speed):
    robot = add_second_arm(
        make_robot(force=False, limits={"distance_m": 0.04}), make_robot(force=False)
    )
    rig = ExecutorFixture(robot).start()
    rig.arm.wall = HOME[0] + 0.005
    paths = {
        "arm": make_polyline([0, 2], [HOME, translate(HOME, 2 * blocked_speed)]),
        "second": make_polyline([0, 2], [HOME, translate(HOME, y=0.5)]),
    }
    rig.play(lambda t: np.concatenate([path(t) for path in paths.values()]), 4)
    assert rig.outcome == ("hold", "not_following")
    assert rig.arms["second"].targets[:, 1].max() < 0.25 * 0.045 / blocked_speed + 0.01
    checker = PathChecker({name: path(TIMES_S) for name, path in paths.items()})
    for commands in zip(*(arm.commands for arm in rig.arms.values()), strict=True):
        if commands[0].command_source:
            checker.check({name: one.target for name, one in zip(paths, commands, strict=True)})


def test_policy_that_never_waits_for_the_arm_causes_a_hold():
    rig = ExecutorFixture(make_robot("joints")).start()
    rig.play(lambda t: translate(JOINT_HOME, math.sin(10 * t)), 13, every_ticks=50)
    assert rig.outcome == ("hold", "policy_ahead")


@pytest.mark.parametrize("rate_hz", [50, 100, 300])
def test_each_arm_is_commanded_at_its_own_rate(rate_hz):
    second = make_robot("joints", force=False, controller={"rate_hz": rate_hz})
    rig = ExecutorFixture(add_second_arm(make_robot(controller={"rate_hz": 500}), second)).start()
    action = [*translate(HOME, 0.03), *(JOINT_HOME + 0.1)]
    rig.send(action)
    rig.tick(250, 2 * MS)
    assert len(rig.commands) == 250
    assert len(rig.arms["second"].commands) == pytest.approx(rate_hz / 2, abs=1)
    assert [*rig.arm.target, *rig.arms["second"].target] == pytest.approx(action)


@pytest.mark.parametrize("delay_s", [0.3, 0.6])
def test_target_advances_only_once_the_arm_responds(delay_s):
    rig = ExecutorFixture(make_robot()).start()
    rig.arm.stopped = True
    rig.play(translate(HOME, 0.3), delay_s)
    assert rig.arm.target[0] - HOME[0] < 0.02
    rig.arm.stopped = False
    rig.play(translate(HOME, 0.3), 1.5)
    assert rig.targets[-1] == pytest.approx(translate(HOME, 0.3))


def play_with_noise(rig, plan, seconds, sigma_m, every_ticks=10):
    """Play a plan whose chunks each have their own position offset."""
    for tick in range(0, round(100 * seconds), every_ticks):
        rows = plan(tick / 100 + 0.05 * np.arange(16))
        rows[:, :3] += rig.rng.normal(0, sigma_m, 3)
        rig.send(rows)
        rig.tick(every_ticks)


@pytest.mark.parametrize(("sigma_m", "every_ticks"), [(0.002, 2), (0.002, 10), (0.005, 3)])
def test_noisy_chunks_keep_the_path_within_their_noise(sigma_m, every_ticks):
    rig = ExecutorFixture(make_robot()).start()
    play_with_noise(rig, LIFT_AND_CROSS, 4, sigma_m, every_ticks)
    states = LIFT_AND_CROSS(TIMES_S)
    errors_m = [np.linalg.norm(states - target, axis=1).min() for target in rig.targets]
    assert max(errors_m) < 0.005 + 2 * sigma_m
    assert rig.targets[-1] == pytest.approx(CORNERS[-1], abs=3 * sigma_m)


@pytest.mark.parametrize("sigma_m", [0, 0.002])
def test_pause_for_the_gripper_is_played_in_full_and_a_long_pause_recovers_the_lag(sigma_m):
    end = translate(HOME, 0.3)
    waypoints = [[*HOME, 0.1], [*end, 0.1], [*end, 0], [*end, 0], [*translate(end, z=0.1), 0]]
    rig = ExecutorFixture(make_robot(arm={"gripper": GRIPPER})).start()
    play_with_noise(rig, make_polyline([0, 0.3, 0.35, 0.95, 1.45], waypoints), 5.5, sigma_m)
    widths = np.array([command.width for command in rig.commands], float)
    assert np.argmax(rig.targets[:, 2] > HOME[2] + 0.01) - np.argmax(widths < 0.003) >= 60
    assert rig.executor.get_status(rig.now_ns).lag_ms < 30


def test_every_stroke_of_a_repeated_motion_is_played():
    plan = make_polyline(0.2 * np.arange(9), [HOME, translate(HOME, 0.1)] * 4 + [HOME])
    rig = ExecutorFixture(make_robot()).start()
    play_with_noise(rig, plan, 4.5, 0.001)
    assert np.count_nonzero(np.diff(rig.targets[:, 0] > HOME[0] + 0.09)) == 8


@pytest.mark.parametrize(("sigma_m", "sigma_rad"), [(0.0015, 0), (0, 0.004)])
def test_noisy_device_does_not_get_ahead(sigma_m, sigma_rad):
    def get_state(t):
        circle = 0.1 * np.array([math.sin(1.5 * t), 1 - math.cos(1.5 * t), 0])
        position = HOME[:3] + circle + rig.rng.normal(0, sigma_m, 3)
        return np.array([*position, *rotate_quaternion(HOME[3:], rig.rng.normal(0, sigma_rad, 3))])

    rig = ExecutorFixture(make_teleop_robot()).take_over()
    rig.teleoperate(get_state, 4)
    assert rig.executor.state == "running"
    assert rig.executor.get_status(rig.now_ns).lag_ms < 100


def test_slow_arm_at_the_distance_limit_only_costs_time():
    rig = ExecutorFixture(make_robot()).start()
    rig.arm.lag_s, rig.delay_ticks = 0.4, 10
    rig.play(make_polyline([0, 2], [HOME, translate(HOME, 0.5)]), 4.5)
    status = rig.executor.get_status(rig.now_ns)
    assert (status.state, status.limited_by) == ("running", "arm.limits.distance_m")


def test_time_lost_to_late_ticks_is_recovered():
    rig = ExecutorFixture(make_robot()).start()
    for start_s in np.arange(0, 2, 0.5):
        rig.send([translate(HOME, 0.05 * t) for t in start_s + 0.05 * np.arange(16)])
        rig.tick(1, 60 * MS)
        rig.tick(44)
    assert rig.executor.get_status(rig.now_ns).lag_ms < 30
