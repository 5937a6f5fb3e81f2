"""Sensor, contact and timing faults, with the default limits."""

import math

import numpy as np
import pytest

from chronos_policy_ros import serialization
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.execution.termination import Termination
from chronos_policy_ros.geometry.poses import rotate_quaternion
from chronos_policy_ros.timing.units import MS, SECOND
from fixtures.executor.arm import (
    HOME,
    JOINT_HOME,
    ExecutorFixture,
    make_robot,
    make_teleop_robot,
    translate,
)

WALL = HOME[0] + 0.1
SOFTER = {"fixed_stiffness_n_per_m": [1000] * 3}


def start_rig(action="pose", **options):
    return ExecutorFixture(make_robot(action, **options)).start()


def make_ramp(speed=0.05, home=HOME, y=0.0):
    return lambda t: translate(home, speed * t, y * t)


def make_compliance_action(nominal, virtual=None, stiffness=1000):
    return np.array([*nominal, *(nominal if virtual is None else virtual), stiffness])


def compute_travel_m(rig, start=HOME):
    return np.linalg.norm(rig.targets[:, :3] - start[:3], axis=1).max()


def compute_error_m(rig):
    return np.linalg.norm((rig.arm.target - rig.arm.position)[:3])


def rotate_pose(pose):
    return np.array([*pose[:3], *rotate_quaternion(pose[3:], np.array([0, 0, 1.5]))])


@pytest.mark.parametrize(
    ("action", "plan", "corrupt"),
    [
        ("pose", HOME, lambda pose: translate(pose, y=0.15)),
        ("pose", HOME, lambda pose: translate(pose, z=0.03)),
        ("pose", HOME, rotate_pose),
        (
            "compliance",
            make_compliance_action(HOME, stiffness=50),
            lambda pose: translate(pose, y=0.15),
        ),
        ("joints", JOINT_HOME, lambda joints: translate(joints, y=1.5)),
    ],
)
def test_jump_causes_a_hold_until_the_reading_returns(action, plan, corrupt):
    rig = start_rig(action, controller=SOFTER if action == "compliance" else None)
    rig.play(plan, 0.5)
    home, rig.read = rig.arm.position, corrupt
    rig.play(plan, 1)
    assert rig.outcome == ("hold", "pose_jump")
    assert np.abs(rig.targets - home).max() < 1e-9
    with pytest.raises(ChronosError, match="has not come back"):
        rig.start()
    rig.read = lambda state: state
    assert rig.start().executor.state == "running"


def test_frame_change_causes_a_hold():
    rig = start_rig()
    rig.frame_id = "base"
    rig.play(HOME, 0.2)
    assert rig.outcome == ("hold", "pose_jump")


@pytest.mark.parametrize("stiffness", [None, 50, 1000])
def test_drifting_reading_does_not_move_the_target(stiffness):
    rig = start_rig("compliance", controller=SOFTER) if stiffness else start_rig()
    rig.read = lambda pose: translate(pose, y=0.1 * (rig.now_ns - rig.executor.start_ns) / SECOND)
    rig.play(make_compliance_action(HOME, stiffness=stiffness) if stiffness else HOME, 4)
    assert rig.outcome == ("hold", "not_following")
    assert compute_travel_m(rig) < 1e-9
    with pytest.raises(ChronosError, match="has not come back"):
        rig.start()


@pytest.mark.parametrize("wrapped_plan", [False, True])
@pytest.mark.parametrize("low", [-math.pi, 0])
def test_continuous_joint_passes_its_wrap_angle(wrapped_plan, low):
    def wrap(joints):
        return np.array([(joints[0] - low) % math.tau + low, *joints[1:]])

    home = translate(JOINT_HOME, low + math.tau - 0.2)
    rig = ExecutorFixture(
        make_robot("joints", limits={"joint_range_rad": dict.fromkeys("abc", (-9, 9))}), home
    )
    rig.read = wrap
    plan = make_ramp(0.3, home)
    rig.start().play((lambda t: wrap(plan(t))) if wrapped_plan else plan, 2)
    assert rig.executor.state == "running"
    assert rig.targets[-1] == pytest.approx(plan(2), abs=0.005)
    rig.stop()
    rig.start().tick()
    assert rig.targets[-1] == pytest.approx(rig.targets[-2])


@pytest.mark.parametrize(
    "fault", ["none", "ahead", "behind", "aside", "late", "noisy", "frozen", "silent", "jump"]
)
def test_force_hold_retracts_along_its_path_despite_pose_faults(fault):
    rig = ExecutorFixture(make_robot())
    rig.arm.wall = WALL
    offsets = {"ahead": (0.04, 0, 0), "behind": (-0.03, 0, 0), "aside": (0, 0.04, 0)}
    if fault == "noisy":
        rig.read = rig.make_noisy_sensor(0.004)
    rig.delay_ticks = 20 if fault == "late" else 0
    rig.start()
    if fault in offsets:
        offset = np.array(offsets[fault])
        rig.read = lambda pose: translate(pose, *offset * min(len(rig.commands) / 50, 1))
    rig.tick()
    for tick in range(300):
        if tick % 10 == 0:
            rig.send([translate(rig.targets[0], 0.1 * (tick / 100 + i / 20)) for i in range(16)])
        rig.tick()
        if rig.executor.state != "running":
            break
    if fault == "frozen":
        rig.freeze_reading()
    elif fault == "silent":
        rig.silent.add("state")
    elif fault == "jump":
        rig.read = lambda pose: translate(pose, 0.2)
    rig.wait_until_stopped()
    assert rig.outcome == ("hold", "force")
    assert rig.peak_n < 34
    assert WALL - 0.006 < rig.arm.target[0] < WALL + 0.002
    assert np.ptp(rig.targets[:, 1:], axis=0).max() < 1e-9


def test_force_hold_retracts_around_a_corner():
    rig = start_rig()
    rig.arm.wall = HOME[0] + 0.001
    rig.play(translate(HOME, 0.02), 0.5)
    rig.play(translate(HOME, 0.02, 0.05), 0.7)
    sent = len(rig.commands)
    rig.play(translate(HOME, 0.06, 0.05), 1)
    assert rig.outcome == ("hold", "force")
    assert rig.arm.force_n < 2
    x, y = (rig.targets[sent:] - HOME)[:, :2].T
    assert (np.minimum.reduce([abs(x - 0.02), abs(y), abs(y - 0.05)]) < 0.004).all()


def test_retraction_from_a_persistent_force_is_short():
    rig = start_rig()
    rig.play(make_ramp(0.2), 2)
    rig.read_force = lambda _: 50
    rig.play(HOME, 1)
    assert rig.outcome == ("hold", "force")
    assert rig.targets[:, 0].max() - rig.targets[-1, 0] < 0.121


def test_protective_stop_leaves_the_target_at_the_arm():
    rig = start_rig()
    rig.arm.wall = WALL
    rig.read_force = lambda force_n: setattr(rig.arm, "stopped", force_n > 30) or force_n
    rig.play(make_ramp(0.1), 3)
    assert rig.outcome == ("hold", "force")
    assert compute_error_m(rig) < 0.003


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("every_ticks", [10, 90])
@pytest.mark.parametrize(("sideways", "has_friction"), [(0, False), (0.3, False), (0.3, True)])
def test_blocked_arm_causes_a_hold_and_is_unloaded(force, every_ticks, sideways, has_friction):
    """With one chunk in 90 ticks, the plan runs out repeatedly."""
    rig = start_rig(force=force)
    rig.arm.wall, rig.arm.has_friction, rig.arm.stiffness = WALL, has_friction, 200 * np.eye(3)
    rig.play(translate(HOME, 0.3, sideways), 8, every_ticks)
    assert rig.outcome == ("hold", "not_following")
    rig.tick(30)
    assert compute_error_m(rig) < 0.005
    assert rig.arm.position[0] > WALL - 0.015


def test_retraction_ends_near_a_blocked_arm_that_sags():
    rig = start_rig(force=False)
    rig.arm.wall, rig.arm.sag = WALL, 0.01
    rig.play(translate(HOME, 0.14), 5)
    assert rig.outcome == ("hold", "not_following")
    assert rig.arm.target[0] == pytest.approx(WALL, abs=0.005)


@pytest.mark.parametrize("fault", ["hardware stop", "frozen reading"])
@pytest.mark.parametrize("action", ["pose", "compliance", "joints", "turn"])
def test_stationary_arm_within_the_distance_limit_causes_a_hold(fault, action):
    rig = start_rig("pose" if action == "turn" else action)
    rig.tick(5)
    home = rig.arm.position
    if fault == "hardware stop":
        rig.arm.stopped = True
    else:
        rig.freeze_reading()
    plans = {
        "pose": translate(HOME, 0.03),
        "compliance": make_compliance_action(translate(HOME, 0.03)),
        "joints": translate(JOINT_HOME, 0.15),
        "turn": np.array([*HOME[:3], 0, 0, math.sin(0.08), math.cos(0.08)]),
    }
    rig.play(plans[action], 1.3)
    assert rig.outcome == ("hold", "not_following")
    assert np.abs(rig.arm.target - home).max() < 0.004


@pytest.mark.parametrize("reason", ["stopped", "server_lost", "controller_lost", "not_enabled"])
def test_no_termination_leaves_the_target_ahead_of_a_stopped_arm(reason):
    rig = start_rig()
    rig.play(make_ramp(0.2), 0.5)
    rig.arm.stopped = True
    rig.play(make_ramp(0.2, rig.arm.target), 0.15)
    rig.executor.terminate(Termination(reason, ""))
    rig.wait_until_stopped()
    assert compute_error_m(rig) < 0.003


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("controller", [None, SOFTER])
@pytest.mark.parametrize("depth_m", [0.03, 0.1])
def test_pressing_on_a_surface_is_no_fault(force, controller, depth_m):
    rig = start_rig("compliance", force=force, controller=controller)
    rig.arm.wall = WALL
    rig.play(make_compliance_action(translate(HOME, 0.1)), 1)
    surface = translate(HOME, 0.1)
    rig.play(make_compliance_action(surface, translate(surface, depth_m), 200), 6)
    assert rig.executor.state == "running"
    assert rig.arm.force_n > 5.9


def test_pressing_on_a_surface_nearer_than_planned_is_no_fault():
    rig = start_rig("compliance")
    rig.arm.wall = WALL
    rig.play(make_compliance_action(translate(HOME, 0.13), translate(HOME, 0.15), 300), 5)
    assert rig.executor.state == "running"


@pytest.mark.parametrize(
    ("delay_ticks", "sigma_m", "lag_s"), [(20, 0, 0.06), (0, 0.003, 0.06), (0, 0, 0.2)]
)
def test_delayed_noisy_or_slow_arm_is_no_fault(delay_ticks, sigma_m, lag_s):
    rig = ExecutorFixture(make_robot())
    rig.delay_ticks, rig.read, rig.arm.lag_s = delay_ticks, rig.make_noisy_sensor(sigma_m), lag_s
    rig.tick(20)
    rig.start().play(lambda t: translate(HOME, 0.15 * math.sin(min(t, 6)), 0.1 * (t > 3)), 9)
    assert rig.executor.state == "running"


def test_repeated_readings_are_no_fault():
    repeated = [HOME]

    def read(pose):
        if len(rig.commands) % 20 == 0:
            repeated[0] = pose
        return repeated[0]

    rig = start_rig()
    rig.read = read
    rig.play(make_ramp(0.25), 2)
    assert rig.executor.state == "running"


def test_stall_causes_a_hold_without_motion():
    rig = start_rig()
    rig.play(make_ramp(0.25), 0.6)
    sent = len(rig.commands)
    rig.advance_time(2 * SECOND)
    rig.play(translate(HOME, 0.5), 1)
    assert rig.outcome == ("hold", "executor_stalled")
    assert len(rig.commands) == sent


def test_target_accelerates_from_rest_after_a_short_stall():
    rig = start_rig()
    rig.play(make_ramp(0.25), 0.6)
    rig.tick(1, 200 * MS)
    assert rig.executor.state == "running"
    assert np.linalg.norm(rig.targets[-1] - rig.targets[-2]) < 0.002


@pytest.mark.parametrize("wait_ticks", [0, 100])
@pytest.mark.parametrize("bias_n", [0, 5, -20])
def test_restarts_do_not_accumulate_force(wait_ticks, bias_n):
    rig = ExecutorFixture(make_robot())
    rig.arm.wall, rig.read_force = HOME[0] + 0.01, lambda force_n: force_n + bias_n
    for depth_m in (0.035, 0.2, 0.2, 0.035, 0.2):
        rig.tick(wait_ticks)
        rig.start().play(lambda t, max_m=depth_m: translate(HOME, min(0.03 * t, max_m)), 1.5)
        rig.stop()
    assert rig.outcome == ("hold", "force")
    assert 30 < rig.peak_n < 32


@pytest.mark.parametrize("seen_free", [False, True])
def test_start_in_contact_does_not_hide_the_force(seen_free):
    """A stiff arm is pressed 25 N into something soft before the start."""
    rig = ExecutorFixture(make_robot())
    rig.tick(seen_free)
    rig.read_force = lambda _: max(25 + 500 * (rig.arm.position[0] - HOME[0]), 0)
    rig.tick(30)
    rig.start().play(make_ramp(0.01), 5)
    assert rig.outcome == ("hold", "force")
    assert 25 + 500 * (rig.targets[:, 0].max() - HOME[0]) < (31 if seen_free else 37)


@pytest.mark.parametrize(
    ("action", "controller"), [("compliance", None), ("compliance", SOFTER), ("pose", SOFTER)]
)
def test_stiffness_limit_bounds_the_force(action, controller):
    limits = {"stiffness_n_per_m": (50, 200), "force_n": 100}
    rig = start_rig(action, controller=controller, limits=limits)
    rig.arm.wall = HOME[0] + 0.02
    inside = translate(HOME, 0.07)
    rig.play(
        inside if action == "pose" else make_compliance_action(translate(HOME, 0.02), inside, 1000),
        3,
    )
    assert rig.executor.state == "running"
    assert rig.arm.force_n == pytest.approx(10, abs=0.2)
    assert rig.peak_n < 14


def test_stiffness_in_tool_axes_is_diagonal_in_those_axes():
    home = rotate_pose(rotate_pose(HOME))
    rig = ExecutorFixture(make_robot("compliance", controller={"preset": "crisp"}), home)
    rig.tick()
    rig.executor.start(rig.now_ns, ["arm"])
    tool_x = np.array([math.cos(3), math.sin(3), 0])
    rig.play(make_compliance_action(home, translate(home, *0.01 * tool_x), 200), 0.5)
    assert rig.commands[-1].stiffness @ tool_x == pytest.approx(200 * tool_x)


@pytest.mark.parametrize("sag_m", [0.003, 0.01, 0.03])
@pytest.mark.parametrize(("run_ticks", "wait_ticks"), [(2, 0), (5, 60), (120, 10)])
def test_sagging_arm_does_not_sink_with_each_start(sag_m, run_ticks, wait_ticks):
    rig = ExecutorFixture(make_robot(policy={"server_timeout_s": 5}))
    rig.arm.sag = sag_m
    for _ in range(10):
        rig.start().tick(run_ticks)
        rig.stop()
        rig.tick(wait_ticks)
    assert rig.outcome == ("shadow", "stopped")
    assert np.ptp(rig.targets[:, 2]) < 1e-9


@pytest.mark.parametrize("distance_m", [0.008, 0.05])
def test_arm_moved_between_runs_starts_from_its_reading(distance_m):
    rig = start_rig()
    rig.stop()
    rig.tick(40)
    rig.arm.target = translate(HOME, y=distance_m)
    rig.tick(60)
    rig.start().tick()
    assert rig.targets[-1] == pytest.approx(translate(HOME, y=distance_m), abs=1e-4)


@pytest.mark.parametrize(
    ("age_s", "timing", "fresh"),
    [(0.4, "none", True), (0.6, "none", False), (1.2, "wide", True), (10, "wide", False)],
)
def test_age_of_model_inputs_is_checked(age_s, timing, fresh):
    def send():
        rig.tick(10)
        capture_ns = np.array([rig.now_ns - round(age_s * SECOND)])
        return rig.send(translate(HOME, 0.1), streams=["camera"], capture_ns=capture_ns)

    rig = ExecutorFixture(make_robot())
    rig.server = rig.server._replace(timing=timing)
    rig.start()
    assert [send().followed for _ in range(3)] == [fresh] * 3
    if not fresh:
        assert rig.outcome == ("hold", "stale_sensor")
        with pytest.raises(ChronosError, match="camera: the newest sample that the model saw"):
            rig.start()


@pytest.mark.parametrize(
    ("step_s", "is_reported"), [(-5, True), (-0.03, True), (5, True), (-5, False)]
)
def test_clock_step_brakes_evenly(step_s, is_reported):
    rig = start_rig()
    rig.play(make_ramp(0.25), 0.6)
    rig.now_ns += round(step_s * SECOND)
    if is_reported:
        rig.executor.handle_clock_step(round(step_s * SECOND))
    rig.play(HOME, 1)
    assert rig.outcome == ("hold", "clock_step")
    assert np.abs(np.diff(rig.targets[:, 0], 2)).max() <= 2 * 0.01**2 + 1e-9
    assert rig.targets[-1, 0] == rig.targets[-2, 0]


@pytest.mark.parametrize("seconds", [0.7, 5])
def test_final_width_is_sent(seconds):
    gripper = {"state": "width", "topic": "/width", "width_m": (0, 0.08), "deadband_m": 0.01}
    data = make_robot().model_dump(exclude_unset=True)
    data["streams"]["width"] = {"type": "joints", "topic": "/finger", "names": ["finger"]}
    data["arms"]["arm"]["gripper"] = gripper
    rig = ExecutorFixture(type(make_robot()).model_validate(data)).start()
    rig.play(lambda t: [*HOME, max(0.08 - 0.1 * t, 0.005)], 0.1 if seconds < 1 else seconds)
    rig.tick(88)
    widths = [command.width for command in rig.commands if command.width is not None]
    assert widths[-1] == pytest.approx(0.005)
    assert len(widths) < 10


def test_force_limit_without_a_force_stream_is_refused():
    with pytest.raises(ChronosError, match=r"`limits\.force_n` is set, but the arm lists no"):
        start_rig(force=False, limits={"force_n": 20})


@pytest.mark.parametrize("fault", ["released", "silent", "blip"])
def test_enable_input_causes_a_hold(fault):
    rig = start_rig(enable={"topic": "/pedal"})
    rig.play(make_ramp(0.1), 0.5)
    rig.enabled = fault == "silent"
    if fault == "silent":
        rig.silent.add("enable")
    elif fault == "blip":
        rig.advance_time(MS)
        rig.enabled = True
    rig.play(make_ramp(0.1, rig.arm.target), 0.3)
    assert rig.outcome == ("hold", "not_enabled")
    if fault != "blip":
        with pytest.raises(ChronosError, match="enable: /pedal"):
            rig.start()


@pytest.mark.parametrize(
    ("keys", "buttons", "allowed"),
    [({}, [0, 1], True), ({}, [1, 0], False), ({}, [1], False), ({"inverted": True}, [1, 0], True)],
)
def test_gamepad_button_enables(keys, buttons, allowed):
    rig = ExecutorFixture(make_robot(enable={"topic": "/joy", "type": "joy", "button": 1, **keys}))
    header = serialization.make_pose_message(0, "", HOME).header
    joy = serialization.TYPESTORE.types["sensor_msgs/msg/Joy"](
        header, np.zeros(0, "f4"), np.array(buttons, "i4")
    )
    rig.executor.on_enable_message(serialization.serialize(joy), rig.now_ns)
    assert ("enable" not in rig.executor.get_start_errors(rig.now_ns)) == allowed


def test_retraction_ends_at_the_arm_while_the_pedal_is_released():
    rig = start_rig(enable={"topic": "/pedal"})
    rig.play(make_ramp(0.2), 1)
    rig.read_force, rig.enabled = lambda _: 50, False
    rig.play(HOME, 1)
    assert rig.targets[:, 0].max() - rig.targets[-1, 0] < 0.015


@pytest.mark.parametrize("remedy", ["reading returns", "confirmation"])
@pytest.mark.parametrize("silent_ticks", [0, 300])
@pytest.mark.parametrize(
    ("action", "corrupt"),
    [("pose", lambda pose: translate(pose, z=0.103)), ("joints", np.zeros_like)],
)
def test_jump_at_rest_prevents_every_start(action, corrupt, silent_ticks, remedy):
    rig = ExecutorFixture(make_teleop_robot(action))
    rig.tick(20)
    rig.silent.add("state")
    rig.tick(silent_ticks)
    rig.silent.clear()
    rig.read = lambda state: translate(corrupt(state), 0.3)
    rig.tick()
    # A second jump, to another wrong reading, is no return.
    rig.read = corrupt
    for start in (rig.start, rig.take_over, lambda: rig.home(rig.arm.position)):
        with pytest.raises(ChronosError, match=r"jumped by .* `chronos confirm-pose`"):
            start()
    if remedy == "confirmation":
        rig.executor.confirm_pose()
    else:
        rig.read = lambda state: state
    rig.start().tick()
    assert rig.targets[0] == pytest.approx(rig.read(HOME if action == "pose" else JOINT_HOME))


def test_zeros_before_the_first_measurement_are_no_jump():
    rig = ExecutorFixture(make_robot("joints"))
    rig.read = np.zeros_like
    rig.tick(5)
    rig.read = lambda state: state
    rig.start().tick()
    assert rig.targets[0] == pytest.approx(JOINT_HOME)


@pytest.mark.parametrize(
    ("reason", "is_enabled", "expected"),
    [("stopped", True, True), ("stopped", False, False), ("force", True, False)],
)
def test_queued_gripper_commands_are_allowed_only_after_a_normal_stop(reason, is_enabled, expected):
    rig = start_rig(enable={"topic": "/pedal"})
    assert rig.executor.is_gripper_allowed(rig.now_ns)
    rig.executor.terminate(Termination(reason, ""))
    rig.enabled = is_enabled
    rig.tick(5)
    assert rig.executor.is_gripper_allowed(rig.now_ns) == expected
