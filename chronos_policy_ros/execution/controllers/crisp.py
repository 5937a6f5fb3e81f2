"""CRISP's Cartesian controller. It ignores a topic that has two publishers, even if one is idle."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from chronos_policy_ros import serialization
from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.execution.controllers import diagonal_stiffness
from chronos_policy_ros.execution.controllers.base import (
    ControllerAdapter,
    ControllerInfo,
    ControllerRequirements,
)
from chronos_policy_ros.serialization import FLOAT_ARRAY, POSE

_STIFFNESS = ("task.k_pos_x", "task.k_pos_y", "task.k_pos_z")
_MAX_STIFFNESS = "variable_max_stiffness.translational"
_VARIABLE = "variable_stiffness.enabled"
_TOOL_AXES = "use_local_jacobian"
_OPERATIONAL = "use_operational_space"


class Crisp(ControllerAdapter):
    preset = "crisp"
    plugin_prefixes = ("crisp_controllers/Cartesian",)
    tool_link_parameter = "end_effector_frame"
    parameter_names = (
        *_STIFFNESS,
        _MAX_STIFFNESS,
        _VARIABLE,
        _TOOL_AXES,
        _OPERATIONAL,
        tool_link_parameter,
    )
    deactivation_remedy = (
        "When activated, CRISP jumps to the last target it received. If the arm has been moved "
        "since, unload and load the controller first."
    )

    def serialize_stiffness(self, now_ns: int, matrix: Floats) -> bytes:
        return serialization.serialize(
            serialization.make_float_array_message(
                diagonal_stiffness.extract_diagonal(self.config, matrix)
            )
        )

    def uses_tool_axes(self, info: ControllerInfo) -> bool:
        return bool(info.parameters.get(_TOOL_AXES))

    def find_error(self, info: ControllerInfo, requirements: ControllerRequirements) -> str | None:
        parameters, sent = info.parameters, requirements.sent_stiffness_n_per_m
        stiffness = diagonal_stiffness.get_parameter_stiffness(info, _STIFFNESS)
        if stiffness is not None:
            stiffness = np.minimum(stiffness, parameters.get(_MAX_STIFFNESS, np.inf))
        # Gravity compensation and joint impedance are this same controller, on the same topic.
        if stiffness is not None and not stiffness.any():
            return "has no Cartesian stiffness. Activate the Cartesian impedance controller."
        stiffness_matters = sent or diagonal_stiffness.relies_on_parameters(
            self.config, requirements
        )
        if parameters.get(_OPERATIONAL) and stiffness_matters:
            return f"scales its stiffness by the arm's inertia. Turn off its `{_OPERATIONAL}`."
        if sent and not parameters.get(_VARIABLE, True):
            return f"does not take stiffness from a topic. Set its `{_VARIABLE}`."
        if sent and parameters.get(_MAX_STIFFNESS, sent) < sent:
            return (
                f"clamps stiffness to {parameters[_MAX_STIFFNESS]:g} N/m, and {sent:g} may be "
                f"sent. Lower `limits.stiffness_n_per_m`, or raise its `{_MAX_STIFFNESS}`."
            )
        in_tool_axes = self.uses_tool_axes(info)
        return diagonal_stiffness.find_stiffness_error(
            self.config, stiffness, requirements, in_tool_axes=in_tool_axes
        )

    @classmethod
    def generate_config(cls, topic: str, types: Mapping[str, str]) -> dict[str, Any] | None:
        namespace, _, base_name = topic.rpartition("/")
        stiffness_topic = f"{namespace}/target_stiffness"
        has_siblings = (
            f"{namespace}/target_joint" in types or types.get(stiffness_topic) == FLOAT_ARRAY
        )
        if base_name == "target_pose" and types[topic] == POSE and has_siblings:
            return {"topic": topic, "stiffness_topic": stiffness_topic}
        return None
