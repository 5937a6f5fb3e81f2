"""Matthias Mayr's Cartesian impedance controller. It takes its stiffness as a wrench."""

import math

from chronos_policy_ros import serialization
from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.execution.controllers import diagonal_stiffness
from chronos_policy_ros.execution.controllers.base import (
    ControllerAdapter,
    ControllerInfo,
    ControllerRequirements,
)

_STIFFNESS = tuple(f"stiffness.translation.{axis}" for axis in "xyz")
_POSE_FILTER, _STIFFNESS_FILTER = "filtering.pose", "filtering.stiffness"
_UPDATE_STIFFNESS = "stiffness.update_stiffness"


class Mayr(ControllerAdapter):
    preset = "mayr"
    plugin_prefixes = ("cartesian_impedance_controller/",)
    tool_link_parameter = "end_effector"
    parameter_names = (
        *_STIFFNESS,
        _POSE_FILTER,
        _STIFFNESS_FILTER,
        _UPDATE_STIFFNESS,
        tool_link_parameter,
    )

    def serialize_stiffness(self, now_ns: int, matrix: Floats) -> bytes:
        diagonal = diagonal_stiffness.extract_diagonal(self.config, matrix)
        return serialization.serialize(
            serialization.make_wrench_message(now_ns, self.config.frame or "", diagonal)
        )

    def find_error(self, info: ControllerInfo, requirements: ControllerRequirements) -> str | None:
        relies_on_parameters = diagonal_stiffness.relies_on_parameters(self.config, requirements)
        filters = [_POSE_FILTER]
        if relies_on_parameters or requirements.sent_stiffness_n_per_m:
            filters.append(_STIFFNESS_FILTER)
        for name in filters:
            # The fraction of a step that passes the filter in one second. 1 disables the filter.
            if (fraction := info.parameters.get(name, 1.0)) < 1:
                lag_s = -1 / math.log1p(-fraction) if fraction > 0 else math.inf
                return (
                    f"lags its commands by {lag_s:.2g} s, because its `{name}` is {fraction:g}. "
                    "Set that to 1.0 in its parameter file and reload the controller, which reads "
                    "it only when configured."
                )
        if relies_on_parameters and not info.parameters.get(_UPDATE_STIFFNESS, True):
            return (
                "ignores stiffness parameters that were set after it was configured, so its "
                f"stiffness is unknown. Set its `{_UPDATE_STIFFNESS}` to true."
            )
        stiffness = diagonal_stiffness.get_parameter_stiffness(info, _STIFFNESS)
        return diagonal_stiffness.find_stiffness_error(
            self.config, stiffness, requirements, in_tool_axes=False
        )
