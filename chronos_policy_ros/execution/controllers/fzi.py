"""FZI's Cartesian motion and compliance controllers. Their stiffness is set by parameters."""

import re
from collections.abc import Mapping

from chronos_policy_ros.execution.controllers import diagonal_stiffness
from chronos_policy_ros.execution.controllers.base import (
    ControllerAdapter,
    ControllerInfo,
    ControllerRequirements,
)

_STIFFNESS = ("stiffness.trans_x", "stiffness.trans_y", "stiffness.trans_z")
_BASE, _STIFFNESS_AXES = "robot_base_link", "compliance_ref_link"
_MOTION = "cartesian_motion_controller/"
_CONTROLLER_NAME = re.compile(r"cartesian_(motion|compliance|force)_controller$")


class Fzi(ControllerAdapter):
    preset = "fzi"
    plugin_prefixes = (_MOTION, "cartesian_compliance_controller/")
    tool_link_parameter = "end_effector_link"
    parameter_names = (*_STIFFNESS, _BASE, _STIFFNESS_AXES, tool_link_parameter)

    def find_error(self, info: ControllerInfo, requirements: ControllerRequirements) -> str | None:
        base = info.parameters.get(_BASE, self.config.frame)
        if base != self.config.frame:
            return f"drops targets that are not in '{base}'. Set `frame` to it."
        if info.publishes_state:
            return (
                "publishes the arm's `state`, but that pose is its solver's command and not the "
                "arm's. Make the stream a `tf` pose, or a pose broadcaster's."
            )
        needs_stiffness = diagonal_stiffness.relies_on_parameters(self.config, requirements)
        if needs_stiffness and info.plugin.startswith(_MOTION):
            return (
                "is rigid, but the robot file states or limits a stiffness. Activate FZI's "
                "compliance controller, or use a pose action with neither key."
            )
        stiffness = diagonal_stiffness.get_parameter_stiffness(info, _STIFFNESS)
        in_tool_axes = info.parameters.get(_STIFFNESS_AXES, base) != base
        return diagonal_stiffness.find_stiffness_error(
            self.config, stiffness, requirements, in_tool_axes=in_tool_axes
        )

    @classmethod
    def find_solver_topics(cls, types: Mapping[str, str]) -> set[str]:
        """Also match the default controller names, since a bag may lack the target topic."""
        topics = set()
        for topic in types:
            node, _, base_name = topic.rpartition("/")
            is_fzi = f"{node}/target_frame" in types or _CONTROLLER_NAME.search(node)
            if base_name == "current_pose" and is_fzi:
                topics.add(topic)
        return topics
