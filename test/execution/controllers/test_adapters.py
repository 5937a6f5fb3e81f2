"""The controller adapters, without ROS."""

import numpy as np
import pytest
from pydantic import ValidationError

from chronos_policy_ros import serialization
from chronos_policy_ros.autoconfig.controllers import find_solver_topics, infer_controller_section
from chronos_policy_ros.config.controller import Controller
from chronos_policy_ros.config.controller_presets import PRESETS
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.execution.controllers.base import ControllerInfo, ControllerRequirements
from chronos_policy_ros.execution.controllers.lifecycle import (
    ControllerState,
    NodeName,
    find_manager_services,
    select_active_controllers,
)
from chronos_policy_ros.execution.controllers.registry import (
    ADAPTERS,
    create_adapter,
    detect_adapter,
)
from chronos_policy_ros.execution.controllers.tool_link import ToolLinkComparison
from chronos_policy_ros.serialization import FLOAT_ARRAY, POSE, TRAJECTORY

CRISP = {f"task.k_pos_{axis}": 500.0 for axis in "xyz"}
FZI = {f"stiffness.trans_{axis}": 500.0 for axis in "xyz"} | {"robot_base_link": "base"}
MAYR = {f"stiffness.translation.{axis}": 500.0 for axis in "xyz"}
FLANGE = np.array([0.3, 0, 0.5, 0, 0, 0, 1])
TCP = np.array([0.3, 0, 0.603, 0, 0, np.sin(np.pi / 8), np.cos(np.pi / 8)])
ISOTROPIC, ANISOTROPIC = [500, 500, 500], [500, 500, 200]


def make_adapter(preset, **keys):
    keys = {"preset": preset, "name": "c", "frame": "base", **keys}
    return create_adapter(Controller.model_validate(keys))


def test_every_preset_has_an_adapter():
    assert list(ADAPTERS) == list(PRESETS)


def test_unknown_preset_suggests_nearest_name():
    with pytest.raises(ValidationError, match="Did you mean 'crisp'"):
        make_adapter("crips")


@pytest.mark.parametrize("cycle_s", [0.001, 0.002, 0.01])
def test_trajectory_stream_keeps_speed_when_restarted_from_measured_state(cycle_s):
    """The arm lags its command by 40 ms. Each message is interpolated from the measured state."""
    adapter, speed = make_adapter("joint_trajectory"), 0.5
    cycles = round(adapter.config.period_s / cycle_s)
    measured, previous, commands = 0.0, np.zeros(1), []
    for tick in range(100):
        target = np.array([speed * tick * adapter.config.period_s])
        message = serialization.deserialize(
            adapter.serialize_target(["a"], 0, previous, target), TRAJECTORY
        )
        times_s = [point.time_from_start.nanosec / 1e9 for point in message.points]
        positions = [point.positions[0] for point in message.points]
        assert serialization.get_stamp_ns(message) == 0
        assert (np.diff(times_s) > 0).all()
        if times_s[0] > 0:
            times_s, positions = [0, *times_s], [measured, *positions]
        for cycle in range(1, cycles + 1):
            commands.append(np.interp(cycle * cycle_s, times_s, positions))
            measured += (commands[-1] - measured) * cycle_s / 0.04
        previous = target
    assert np.diff(commands[cycles:]) / cycle_s == pytest.approx(speed)
    assert target[0] - measured < speed * 0.045


@pytest.mark.parametrize(
    ("preset", "fixed", "parameters", "sent", "expected"),
    [
        ("crisp", None, CRISP, 900, None),
        ("crisp", ISOTROPIC, CRISP | {"use_local_jacobian": True}, None, None),
        ("crisp", ANISOTROPIC, CRISP, None, "Make them agree"),
        ("crisp", ISOTROPIC, CRISP | {"variable_max_stiffness.translational": 400.0}, None, "400"),
        (
            "crisp",
            ANISOTROPIC,
            CRISP | {"task.k_pos_z": 200, "use_local_jacobian": True},
            None,
            "axes",
        ),
        ("crisp", None, dict.fromkeys(CRISP, 0.0), None, "no Cartesian stiffness"),
        ("crisp", None, {"variable_stiffness.enabled": False}, 900, "variable_stiffness"),
        ("crisp", None, {"variable_stiffness.enabled": False}, None, None),
        ("crisp", None, {"variable_max_stiffness.translational": 400.0}, 900, "clamps"),
        ("crisp", None, {"use_operational_space": True}, 900, "inertia"),
        ("fzi", ISOTROPIC, FZI, None, None),
        ("fzi", [100, 100, 100], FZI, None, "Make them agree"),
        ("fzi", None, FZI | {"robot_base_link": "base_link"}, None, "drops targets"),
        (
            "fzi",
            ANISOTROPIC,
            FZI | {"stiffness.trans_z": 200, "compliance_ref_link": "t"},
            None,
            "axes",
        ),
        ("mayr", ISOTROPIC, {f"stiffness.translation.{a}": 200.0 for a in "xyz"}, None, "agree"),
        ("mayr", None, {"filtering.pose": 0.1}, None, "by 9.5 s, because its `filtering.pose`"),
        ("mayr", None, {"filtering.pose": 0.0}, None, "by inf s"),
        ("mayr", None, {"filtering.pose": 1.0, "filtering.stiffness": 0.1}, None, None),
        ("mayr", None, {"filtering.stiffness": 0.1}, 900, "`filtering.stiffness` is 0.1"),
        ("mayr", ISOTROPIC, MAYR | {"stiffness.update_stiffness": False}, None, "update_stiffness"),
        ("mayr", ISOTROPIC, MAYR | {"stiffness.update_stiffness": True}, None, None),
        ("mayr", None, {"stiffness.update_stiffness": False}, 900, None),
        ("servo", None, {}, None, "switch_command_type"),
        ("forward_position", None, {"joints": ["a", "b"]}, None, None),
        ("forward_position", None, {"joints": ["b", "a"]}, None, "in this order"),
        ("forward_position", None, {"interface_name": "velocity"}, None, "as velocity"),
        ("joint_trajectory", None, {"joints": ["b", "a"]}, None, None),
        ("joint_trajectory", None, {"joints": ["a", "b", "c"]}, None, "takes a, b, c"),
    ],
)
def test_parameters_are_validated_against_robot_file(preset, fixed, parameters, sent, expected):
    adapter = make_adapter(preset, fixed_stiffness_n_per_m=fixed)
    error = adapter.find_error(
        ControllerInfo(parameters=parameters), ControllerRequirements(("a", "b"), sent)
    )
    assert error is None if expected is None else expected in error


@pytest.mark.parametrize(
    ("preset", "parameters"),
    [
        ("crisp", CRISP),
        ("fzi", FZI),
        ("mayr", MAYR),
    ],
)
def test_stiffness_limit_below_controller_stiffness_is_refused(preset, parameters):
    adapter, info = make_adapter(preset), ControllerInfo(parameters=parameters)
    assert "fixed_stiffness_n_per_m" in adapter.find_error(
        info, ControllerRequirements(stiffness_limit_n_per_m=200)
    )
    assert adapter.find_error(info, ControllerRequirements(stiffness_limit_n_per_m=500)) is None


def test_fzi_motion_controller_is_refused_when_stiffness_is_required():
    rigid = ControllerInfo("cartesian_motion_controller/CartesianMotionController")
    assert make_adapter("fzi").find_error(rigid, ControllerRequirements()) is None
    assert "rigid" in make_adapter("fzi").find_error(
        rigid, ControllerRequirements(stiffness_limit_n_per_m=200)
    )
    assert "rigid" in make_adapter("fzi", fixed_stiffness_n_per_m=ISOTROPIC).find_error(
        rigid, ControllerRequirements()
    )


def test_only_fzi_current_pose_is_a_solver_topic():
    solvers = {"/c/current_pose", "/left/cartesian_motion_controller/current_pose"}
    others = {"/c/target_frame", "/current_pose", "/franka_robot_state_broadcaster/current_pose"}
    assert find_solver_topics(dict.fromkeys(solvers | others, POSE)) == solvers


def test_pose_topic_preset_uses_checks_of_detected_controller():
    plain = make_adapter("pose_topic", topic="/t", fixed_stiffness_n_per_m=ANISOTROPIC).config
    crisp = ControllerInfo("crisp_controllers/CartesianController", parameters=CRISP)
    assert "Make them agree" in detect_adapter(plain, crisp).find_error(
        crisp, ControllerRequirements()
    )
    servo = ControllerInfo(services={"/s/switch_command_type": "moveit_msgs/srv/ServoCommandType"})
    assert detect_adapter(plain, servo).get_setup_call(servo).fields == {"command_type": 2}
    assert detect_adapter(plain, ControllerInfo()).preset == "pose_topic"


@pytest.mark.parametrize(
    ("measured_link", "measured", "driven", "expected"),
    [
        ("tcp", [], [], None),
        ("alias", [TCP], [TCP * [1, 1, 1, -1, -1, -1, -1]], None),
        ("flange", [FLANGE], [TCP], "'flange' 103 mm and 45 degrees"),
        ("flange", [FLANGE], [], "TF does not show"),
        (None, [FLANGE], [TCP], "a pose 103 mm and 45 degrees"),
        (None, [np.r_[TCP[:3], FLANGE[3:]]], [TCP], "0 mm and 45 degrees"),
        (None, [TCP + np.eye(7)[0] * 0.004], [TCP], None),
        (None, [TCP + np.eye(7)[0] * x for x in (0, 0.05, 0.1)], [TCP], None),
        (None, [], [TCP], "no valid sample"),
        (None, [FLANGE], [], None),
    ],
)
def test_driven_link_is_compared_with_measured_link(measured_link, measured, driven, expected):
    comparison = ToolLinkComparison("tcp", measured_link)
    comparison.measured_poses.extend(measured)
    comparison.driven_poses.extend(driven)
    error = comparison.find_error()
    assert error is None if expected is None else expected in error


def test_only_active_controllers_are_selected():
    first, second, logger = NodeName("first"), NodeName("second"), NodeName("logger")
    states = {first: ControllerState("inactive"), second: ControllerState("active")}
    assert select_active_controllers([first, second, logger], states) == [second]
    assert select_active_controllers([logger], {}) == [logger]
    for subscribers, name in (([first, logger], None), ([first, second], "first")):
        with pytest.raises(ChronosError, match="/first is inactive"):
            select_active_controllers(subscribers, states, name)
    with pytest.raises(ChronosError, match="chained"):
        select_active_controllers([first], {first: ControllerState("active", chained=True)})


def test_manager_of_another_robot_is_not_queried():
    managers = {"left": NodeName("manager", "/left"), "right": NodeName("manager", "/right")}
    nodes = [NodeName("c", "/left")]
    assert find_manager_services(NodeName("c", "/left"), managers, nodes) == ["left"]
    assert find_manager_services(NodeName("c", "/remapped"), managers, nodes) == ["right"]


@pytest.mark.parametrize(
    ("types", "preset"),
    [
        ({"/c/target_frame": POSE}, "fzi"),
        ({"/c/pose_target_cmds": POSE}, "servo"),
        ({"/c/commands": FLOAT_ARRAY}, "forward_position"),
        ({"/left/target_pose": POSE, "/left/target_stiffness": FLOAT_ARRAY}, "crisp"),
        ({"/target_pose": POSE, "/target_stiffness": serialization.STIFFNESS}, None),
    ],
)
def test_preset_is_generated_from_topics(types, preset):
    keys = infer_controller_section(list(types), types)
    assert (keys and keys["preset"]) == preset
    if keys:
        assert Controller.model_validate(keys | {"frame": "b"}).target_topic == next(iter(types))
