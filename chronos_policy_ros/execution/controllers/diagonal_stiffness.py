"""Functions shared by the controllers that have a diagonal stiffness."""

from collections.abc import Sequence

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.config.controller import Controller
from chronos_policy_ros.execution.controllers.base import ControllerInfo, ControllerRequirements

_RELATIVE_TOLERANCE = 0.01


def extract_diagonal(config: Controller, matrix: Floats) -> Floats:
    """Return three translational stiffnesses (N/m), then three rotational ones (Nm/rad)."""
    return np.concatenate([np.diag(matrix), np.full(3, config.rotation_stiffness_nm_per_rad)])


def relies_on_parameters(config: Controller, requirements: ControllerRequirements) -> bool:
    """Return whether the robot file states or limits the stiffness that parameters set."""
    return bool(config.fixed_stiffness_n_per_m or requirements.stiffness_limit_n_per_m)


def get_parameter_stiffness(info: ControllerInfo, names: Sequence[str]) -> Floats | None:
    if not all(name in info.parameters for name in names):
        return None
    return np.array([info.parameters[name] for name in names], dtype=float)


def find_stiffness_error(
    config: Controller,
    actual: Floats | None,
    requirements: ControllerRequirements,
    *,
    in_tool_axes: bool,
) -> str | None:
    """Compare the robot file with `actual`, the xyz stiffness parameters in N/m."""
    if actual is None:
        return None
    stated, limit = config.fixed_stiffness_n_per_m, requirements.stiffness_limit_n_per_m
    if limit is not None and actual.max() > limit:
        return (
            f"has a stiffness of {actual.tolist()} N/m, over the {limit:g} of "
            "`limits.stiffness_n_per_m`. Lower it, or state it in `fixed_stiffness_n_per_m`, "
            "so that the target is held back."
        )
    if stated is None:
        return None
    if not np.allclose(stated, actual, rtol=_RELATIVE_TOLERANCE):
        return (
            f"has a stiffness of {actual.tolist()} N/m, but `fixed_stiffness_n_per_m` is "
            f"{list(stated)}. Make them agree."
        )
    if in_tool_axes and not np.allclose(actual, actual[0], rtol=_RELATIVE_TOLERANCE):
        return (
            "has its stiffness in the tool's axes, but `fixed_stiffness_n_per_m` is in those of "
            "`frame`. Make the three values equal."
        )
    return None
