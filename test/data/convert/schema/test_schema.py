"""Inference of a dataset's schema and action types from its columns."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from chronos_policy_ros.data.convert.formats.base import Column, EpisodeTable
from chronos_policy_ros.data.convert.schema.robot_schema import (
    ConversionOptions,
    infer_robot_schema,
)
from chronos_policy_ros.errors import ChronosError
from fixtures.datasets import (
    ROWS,
    compute_deltas,
    delay_rows,
    generate_trajectory,
    make_close_commands,
)

HOME = np.array([0.2, -1.4, 1.9, -1.9, -0.8, 0.9])
JOINTS = generate_trajectory(0, 6) + HOME
DOWN = Rotation.from_euler("xyz", (np.pi, 0.1, 0.4))


def infer_schema(arrays, names=None, **overrides):
    table = EpisodeTable(np.arange(ROWS) * 10**8, arrays)
    columns = {}
    for key, values in arrays.items():
        column_names = (names or {}).get(key, [""] * values.shape[1])
        columns[key] = [Column(key, index, name) for index, name in enumerate(column_names)]
    return infer_robot_schema(columns, [table], ConversionOptions(**overrides)), table


def make_tool_motion(seed):
    """Return [ROWS, 3] positions and ROWS rotations."""
    return generate_trajectory(seed, 3, 0.05) + (0.5, 0, 0.3), Rotation.from_rotvec(
        generate_trajectory(seed + 50, 3)
    ) * DOWN


def compute_tool_deltas(positions, rotations):
    rotation_steps = np.vstack([(rotations[1:] * rotations[:-1].inv()).as_rotvec(), np.zeros(3)])
    return np.hstack([compute_deltas(positions) / 0.012, rotation_steps / 0.1])


def assert_same_poses(poses, positions, rotations):
    np.testing.assert_allclose(poses[:, :3], positions, atol=1e-9)
    assert (Rotation.from_quat(poses[:, 3:]) * rotations.inv()).magnitude().max() < 1e-6


@pytest.mark.parametrize("state_scale", [1, 180 / np.pi])
@pytest.mark.parametrize("action_scale", [1, 180 / np.pi])
@pytest.mark.parametrize("order", [range(6), [1, 0, 2, 3, 5, 4]])
def test_absolute_actions_are_converted_to_radians_in_state_order(state_scale, action_scale, order):
    arrays = {"state": delay_rows(JOINTS) * state_scale, "action": JOINTS[:, order] * action_scale}
    schema, table = infer_schema(arrays)
    (arm,) = schema.arms
    assert arm.action == "absolute"
    np.testing.assert_allclose(arm.motion.target.read(table), JOINTS)
    np.testing.assert_allclose(arm.motion.state.read(table), delay_rows(JOINTS))


@pytest.mark.parametrize(
    ("action_type", "scale"), [("delta", 1), ("delta", 30), ("velocity", 10), ("velocity", 573)]
)
def test_delta_and_velocity_actions_are_not_labels(action_type, scale):
    actions = np.hstack([compute_deltas(JOINTS) * scale, make_close_commands()])
    schema, table = infer_schema({"observation.state": JOINTS, "action": actions})
    (arm,) = schema.arms
    assert (arm.action, arm.motion.target) == (action_type, None)
    assert np.array_equal(arm.gripper.target.read(table), make_close_commands())
    assert not arm.gripper.is_measured


def test_unexplained_actions_suggest_and_accept_action_override():
    arrays = {"state": JOINTS, "action": generate_trajectory(7, 6)}
    schema, _ = infer_schema(arrays)
    assert schema.arms[0].motion.target is None
    assert "--action absolute" in schema.decisions[0]
    schema, table = infer_schema(arrays, action="absolute")
    assert np.array_equal(schema.arms[0].motion.target.read(table), arrays["action"])


def test_only_actuated_state_columns_are_observed():
    pusher = 256 + generate_trajectory(1, 2, 80)
    state = np.hstack([256 + generate_trajectory(2, 3, 80), delay_rows(pusher)])
    arrays = {"state": state, "action": pusher, "object_state": generate_trajectory(3, 2)}
    schema, table = infer_schema(arrays)
    assert np.array_equal(schema.arms[0].motion.state.read(table), delay_rows(pusher))
    assert not schema.sensors
    assert "state:0:2, object_state" in schema.decisions[-1]
    schema, table = infer_schema(arrays, observe=["state:0:2"])
    assert np.array_equal(schema.sensors["state:0:2"].read(table), state[:, :3])
    with pytest.raises(ChronosError, match="--state KEY:FIRST:LAST"):
        infer_schema(arrays | {"action": generate_trajectory(9, 2)})
    with pytest.raises(ChronosError, match="columns 0 to 4"):
        infer_schema(arrays, state="state:3:5")


def test_two_named_arms_each_get_their_gripper():
    names = [f"{side}_{n}.pos" for side in ("left", "right") for n in (*"abcdef", "gripper")]
    commands = np.hstack(
        [JOINTS, make_close_commands(), generate_trajectory(5, 6), 1 - make_close_commands()]
    )
    arrays = {"observation.state": delay_rows(commands), "action": commands[:, ::-1]}
    schema, table = infer_schema(arrays, {"observation.state": names, "action": names[::-1]})
    targets = [
        signals.target.read(table) for arm in schema.arms for signals in (arm.motion, arm.gripper)
    ]
    assert [arm.name for arm in schema.arms] == ["left", "right"]
    assert np.array_equal(np.hstack(targets), commands)


ROTATION_FORMATS = {
    "x y z roll pitch yaw": lambda rotation: rotation.as_euler("xyz"),
    "x y z rx ry rz": lambda rotation: rotation.as_rotvec(),
    "x y z qx qy qz qw": lambda rotation: rotation.as_quat(),
    "x y z qw qx qy qz": lambda rotation: np.roll(rotation.as_quat(), 1, axis=1),
}


@pytest.mark.parametrize("state_names", ROTATION_FORMATS)
@pytest.mark.parametrize("action_names", ROTATION_FORMATS)
def test_poses_are_read_in_every_rotation_format(state_names, action_names):
    positions, rotations = make_tool_motion(0)
    state = delay_rows(np.hstack([positions * 1000, ROTATION_FORMATS[state_names](rotations)]))
    actions = np.hstack(
        [positions, ROTATION_FORMATS[action_names](rotations), make_close_commands()]
    )
    schema, table = infer_schema(
        {"state": state, "action": actions}, {"state": state_names.split()}
    )
    (arm,) = schema.arms
    assert_same_poses(arm.motion.target.read(table), positions, rotations)
    assert_same_poses(arm.motion.state.read(table)[1:], positions[:-1], rotations[:-1])
    assert np.array_equal(arm.gripper.target.read(table), make_close_commands())


def test_unnamed_pose_is_distinguished_from_joints_by_deltas():
    positions, rotations = make_tool_motion(1)
    fingers = 0.04 * (1 - delay_rows(make_close_commands())) * (1, -1)
    state = np.hstack([positions, rotations.as_rotvec(), fingers])
    actions = np.hstack([compute_tool_deltas(positions, rotations), 2 * make_close_commands() - 1])
    schema, table = infer_schema({"state": state, "actions": actions})
    (arm,) = schema.arms
    assert arm.action == "delta"
    assert_same_poses(arm.motion.state.read(table), positions, rotations)
    np.testing.assert_allclose(
        arm.gripper.target.read(table), 0.08 * (1 - make_close_commands()), atol=1e-9
    )


@pytest.mark.parametrize("hands_last", [False, True])
def test_each_hand_is_assigned_to_its_arm(hands_last):
    tools = {"right": make_tool_motion(2), "left": make_tool_motion(3)}
    hands = {"right": generate_trajectory(4, 6), "left": generate_trajectory(5, 6)}
    arrays = {}
    for side in sorted(tools):
        positions, rotations = tools[side]
        arrays[f"robot0_{side}_eef_pos"] = positions
        arrays[f"robot0_{side}_eef_quat"] = rotations.as_quat()
        arrays[f"robot0_{side}_gripper_qpos"] = np.tile(delay_rows(hands[side]), 2)
    deltas = [compute_tool_deltas(*tools[side]) for side in tools]
    if hands_last:
        arrays["actions"] = np.hstack([*deltas, hands["right"], hands["left"]])
    else:
        arrays["actions"] = np.hstack([deltas[0], hands["right"], deltas[1], hands["left"]])
    schema, table = infer_schema(arrays)
    arms = {arm.name: arm for arm in schema.arms}
    for side, commands in hands.items():
        assert arms[f"robot0_{side}"].action == "delta"
        assert np.array_equal(arms[f"robot0_{side}_extra"].motion.target.read(table), commands)
        assert f"robot0_{side}_fingers" in schema.sensors


@pytest.mark.parametrize("names", ["x y z roll pitch yaw", "x y z rotvec_x rotvec_y rotvec_z"])
@pytest.mark.parametrize("encoding", ["x y z roll pitch yaw", "x y z rx ry rz"])
@pytest.mark.parametrize("action_type", ["delta", "absolute"])
def test_actions_overrule_rotation_names(names, encoding, action_type):
    positions = make_tool_motion(0)[0]
    rotations = Rotation.from_euler("xyz", generate_trajectory(1, 3, 0.1) + (2.2, 0.5, 0.9))
    state = np.hstack([positions, ROTATION_FORMATS[encoding](rotations)])
    actions = compute_tool_deltas(positions, rotations)
    if action_type == "absolute":
        actions = np.hstack([positions, rotations.as_quat()])
    schema, table = infer_schema({"state": state, "action": actions}, {"state": names.split()})
    assert_same_poses(schema.arms[0].motion.state.read(table), positions, rotations)


@pytest.mark.parametrize("names", ["", "shoulder_x shoulder_y shoulder_z elbow wrist_1 wrist_2"])
def test_absolute_joint_targets_are_no_pose(names):
    # Read as Euler angles, the last three joints turn about an axis parallel to their values.
    angles = np.linspace(0, 2 * np.pi, ROWS)
    joints = JOINTS.copy()
    joints[:, 3:5] = 0.3 * np.column_stack([np.cos(angles), -np.sin(angles)])
    joints[:, 5] = np.pi / 2
    joints[:, 3:] += generate_trajectory(1, 3, 0.005)
    arrays = {"state": delay_rows(joints), "action": joints}
    (arm,) = infer_schema(arrays, dict.fromkeys(arrays, names.split() or [""] * 6))[0].arms
    assert (len(arm.joints), arm.unit, arm.action) == (6, "radians", "absolute")


@pytest.mark.parametrize(
    ("gripper_indices", "width", "is_binary"),
    [([6], 7, True), ([0], 7, True), ([7], 8, False), ([6, 13], 14, False)],
)
def test_unnamed_grippers_are_found_by_their_motion(gripper_indices, width, is_binary):
    commands = generate_trajectory(0, width)
    ramp = np.clip((np.arange(ROWS)[:, None] - 25) / 4, 0, 1)
    commands[:, gripper_indices] = 0.07 * (make_close_commands() if is_binary else ramp)
    schema, table = infer_schema({"state": delay_rows(commands), "actions": commands})
    joints = np.hstack([arm.motion.target.read(table) for arm in schema.arms])
    assert np.array_equal(joints, np.delete(commands, gripper_indices, axis=1))
    assert [arm.gripper.state.columns[0].column_index for arm in schema.arms] == gripper_indices


def test_gripper_option_replaces_inference():
    commands = generate_trajectory(0, 7)
    arrays = {"state": delay_rows(commands), "action": commands}
    schema, _ = infer_schema(arrays)
    assert schema.arms[0].gripper is None and "--gripper" in schema.decisions[-1]
    assert infer_schema(arrays, grippers=["6"])[0].arms[0].gripper.is_measured
    with pytest.raises(ChronosError, match="has 7 columns"):
        infer_schema(arrays, grippers=["7"])
    commands[:, 6:] = make_close_commands()
    arrays["state"] = delay_rows(commands)
    assert len(infer_schema(arrays, grippers=["none"])[0].arms[0].joints) == 7


@pytest.mark.parametrize("base_names", ["x.vel theta.vel", "base_linear_x base_angular_z"])
def test_mobile_base_is_reported_and_not_commanded(base_names):
    commands = np.hstack([JOINTS, make_close_commands(), generate_trajectory(3, 2)])
    arrays = {"state": delay_rows(commands), "action": commands}
    schema, table = infer_schema(
        arrays, dict.fromkeys(arrays, (*"abcdef", "gripper", *base_names.split()))
    )
    (arm,) = schema.arms
    assert np.array_equal(arm.motion.target.read(table), JOINTS)
    assert np.array_equal(arm.gripper.target.read(table), make_close_commands())
    assert any(line.startswith("Not converted: action:7:8") for line in schema.decisions)


def test_camel_case_names_give_sides_and_hands():
    parts = ("LeftJoint", "RightJoint", "LeftHandFinger", "RightHandFinger")
    names = [f"k{part}{letter}" for part in parts for letter in "ABC"]
    commands = generate_trajectory(0, 12)
    arrays = {"state": delay_rows(commands), "action": commands}
    schema, table = infer_schema(arrays, dict.fromkeys(arrays, names))
    assert [arm.name for arm in schema.arms] == ["left", "right", "left_hand", "right_hand"]
    assert np.array_equal(np.hstack([a.motion.target.read(table) for a in schema.arms]), commands)
