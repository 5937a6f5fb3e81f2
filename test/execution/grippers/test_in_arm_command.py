"""A gripper that is one number of the arm's command."""

import numpy as np
import pytest
from pydantic import ValidationError

from chronos_policy_ros import serialization
from chronos_policy_ros.config.controller import Controller
from chronos_policy_ros.config.gripper import Gripper
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.execution.command import Command
from chronos_policy_ros.execution.controllers.registry import create_adapter
from fixtures.executor.arm import (
    GRIPPER_IN_COMMAND,
    JOINT_HOME,
    ExecutorFixture,
    make_robot,
    make_teleop_robot,
    translate,
)

OBJECT_WIDTH = 0.05
CLOSED_ENDS = pytest.mark.parametrize("closed_width", [0.0, 0.1])


def make_grasping_fixture(closed_width):
    """Return an executor whose policy has squeezed an object for longer than any stall timeout."""
    rig = ExecutorFixture(make_teleop_robot("joints", arm={"gripper": GRIPPER_IN_COMMAND}))
    # A width that the commands cannot change stands for fingers that rest on the object.
    rig.arm.width, apply = OBJECT_WIDTH, rig.arm.apply

    def apply_blocked(command):
        apply(command)
        rig.arm.width = OBJECT_WIDTH

    rig.arm.apply = apply_blocked
    rig.start().tick()
    rig.play([*JOINT_HOME, closed_width], 2.2)
    assert rig.executor.state == "running"
    assert (rig.widths[0], rig.widths[-1]) == (OBJECT_WIDTH, closed_width)
    rig.commands.clear()
    return rig


@CLOSED_ENDS
def test_squeeze_lasts_through_a_hold_a_restart_and_a_takeover(closed_width):
    rig = make_grasping_fixture(closed_width)
    rig.arm.stopped = True
    rig.play([*translate(JOINT_HOME, 0.1), closed_width], 2)
    assert rig.outcome == ("hold", "not_following")
    rig.arm.stopped = False
    rig.start().tick(20)
    rig.take_over().move_trigger(0.1 - closed_width)
    rig.teleoperate(lambda t: translate(JOINT_HOME, 0.1 * t), 0.3)
    rig.stop()
    assert {command.width for command in rig.commands} == {closed_width}


@CLOSED_ENDS
def test_start_does_not_close_a_gripper_that_was_opened_between_runs(closed_width):
    rig = make_grasping_fixture(closed_width)
    rig.stop()
    rig.arm.width = 0.1 - closed_width
    rig.start().tick()
    assert rig.widths[-1] == 0.1 - closed_width


def test_homing_sets_the_width_last():
    rig = make_grasping_fixture(0.0)
    rig.stop()
    assert rig.home(np.array([*translate(JOINT_HOME, 0.1), 0.08])) == ("shadow", "finished")
    first_open = next(command for command in rig.commands if command.width != 0)
    assert first_open.width == 0.08
    assert first_open.target == pytest.approx(translate(JOINT_HOME, 0.1))


@pytest.mark.parametrize(
    ("fault", "expected"), [("silent", "width: nothing"), ("unit", "reads 60")]
)
def test_start_needs_a_plausible_measured_width(fault, expected):
    rig = ExecutorFixture(make_robot("joints", arm={"gripper": GRIPPER_IN_COMMAND}))
    rig.silent, rig.arm.width = ({"width"}, 0.1) if fault == "silent" else (set(), 60)
    with pytest.raises(ChronosError, match=expected):
        rig.start()


@pytest.mark.parametrize(("names", "group"), [(["a", "b"], "arm"), (["a", "gripper"], "all")])
def test_interbotix_group_includes_the_gripper_only_if_it_is_commanded(names, group):
    adapter = create_adapter(Controller(preset="interbotix", name="follower"))
    data = adapter.serialize_target(names, 0, np.zeros(2), np.array([0.5, 1.5]))
    message = serialization.deserialize(data, serialization.JOINT_GROUP_COMMAND)
    assert (message.name, message.cmd.tolist()) == (group, [0.5, 1.5])


def test_width_is_scaled_and_inserted_at_its_index():
    gripper = Gripper.model_validate(GRIPPER_IN_COMMAND | {"command_scale": 0.5})
    assert Command(np.array([1.0, 2]), 0.08).get_controller_values(gripper).tolist() == [1, 0.04, 2]


@pytest.mark.parametrize(
    ("action", "gripper", "stream", "expected"),
    [
        ("pose", {}, {}, "pose target cannot carry"),
        ("joints", {"command_index": 4}, {}, "has 4 numbers"),
        ("joints", {"topic": "/grip"}, {}, "`topic` has no effect"),
        ("joints", {"max_effort_n": 5}, {}, "`max_effort_n` has no effect"),
        ("joints", {}, {"names": ["c"]}, "also one of the arm's joints"),
        ("joints", {}, {"scale": 2}, "Add `command_scale`"),
    ],
)
def test_contradictory_file_is_refused(action, gripper, stream, expected):
    with pytest.raises(ValidationError, match=expected):
        robot = make_robot(action, arm={"gripper": GRIPPER_IN_COMMAND | gripper})
        data = robot.model_dump(exclude_unset=True)
        data["streams"]["width"] = {"type": "joints", "topic": "/w", "names": ["finger"]} | stream
        Robot.model_validate(data)
