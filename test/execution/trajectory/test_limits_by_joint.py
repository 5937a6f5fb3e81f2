"""Each joint has its own limits, and is named when one of them binds."""

import numpy as np
import pytest
from pydantic import ValidationError

from fixtures.executor.arm import (
    JOINT_HOME,
    LIMITS_BY_JOINT,
    ExecutorFixture,
    make_robot,
    translate,
)
from fixtures.executor.checked_arm import CheckedFixture

ROBOT = make_robot("joints", force=False, limits=LIMITS_BY_JOINT)


@pytest.mark.parametrize(
    ("direction", "joint", "speed_rad_per_s"), [((1, 0, 1), "a", 0.4), ((0.1, 0, 1), "c", 0.7)]
)
def test_the_binding_joint_sets_the_speed_and_is_named(direction, joint, speed_rad_per_s):
    rig = CheckedFixture(ROBOT)
    rig.tick()
    assert rig.try_start(rig.executor.start)
    rig.play(lambda t: JOINT_HOME + min(2.5 * t, 4.9) * np.array(direction), 2)
    assert rig.executor.get_status(rig.now_ns).limited_by == f"arm.limits.speed_rad_per_s.{joint}"
    speeds = np.diff(rig.targets[:, "abc".index(joint)]) * 100
    assert speeds.max() == pytest.approx(speed_rad_per_s, rel=0.03)
    travel = rig.targets - JOINT_HOME
    assert travel[:, 0] == pytest.approx(direction[0] * travel[:, 2], abs=0.005)


def test_hold_names_the_joint_that_exceeds_its_own_tolerance():
    rig = ExecutorFixture(ROBOT).start()
    rig.arm.sag, rig.arm.wall = 0.09, JOINT_HOME[0]
    rig.play(translate(JOINT_HOME, z=0.2), 1.8)
    assert rig.executor.state == "running"
    rig.play(translate(JOINT_HOME, x=0.08, z=0.2), 2)
    assert rig.outcome == ("hold", "not_following")
    assert "4.6 degrees at a." in rig.executor.termination.message


def test_jump_names_the_joint():
    rig = ExecutorFixture(ROBOT).start()
    rig.read = lambda state: translate(state, y=0.5)
    rig.tick()
    assert "degrees at b" in rig.executor.termination.message


def test_home_just_outside_a_range_is_clamped():
    ranges = {"a": (0, 1), "b": (-6, 6), "c": (-6, 6)}
    rig = ExecutorFixture(make_robot("joints", limits={"joint_range_rad": ranges}))
    assert rig.home(translate(JOINT_HOME, -0.03)) == ("shadow", "finished")
    assert rig.targets[:, 0].min() == 0


@pytest.mark.parametrize(
    ("action", "limit", "expected"),
    [
        ("joints", {"d": 1}, "no joint 'd'"),
        ("joints", {"a": 0}, "greater than 0"),
        ("pose", {"a": 1}, "Give one number"),
    ],
)
def test_invalid_mapping_is_refused(action, limit, expected):
    with pytest.raises(ValidationError, match=expected):
        make_robot(action, limits={"speed_rad_per_s": limit})


def test_degrees_in_a_mapping_forbid_motion():
    robot = make_robot("joints", limits={"speed_rad_per_s": {"b": 90}})
    assert "degrees/s" in robot.motion_errors["arm"]
