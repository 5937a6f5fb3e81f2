"""The topics of each controller preset. Their adapters are in `execution/controllers`."""

from dataclasses import dataclass

from chronos_policy_ros.serialization import (
    FLOAT_ARRAY,
    JOINT_GROUP_COMMAND,
    JOINT_STATE,
    POSE,
    STIFFNESS,
    TRAJECTORY,
    WRENCH,
)


@dataclass(frozen=True)
class ControllerInterface:
    """What a controller subscribes to. In a topic, `{name}` is the controller's name."""

    target_type: str
    target_topic: str | None
    stiffness_type: str | None = None
    """`STIFFNESS` carries a full matrix; the other types carry a diagonal."""
    stiffness_topic: str | None = None
    max_stiffness_n_per_m: float = float("inf")
    """The controller's own clamp, with its default parameters."""
    rate_hz: float = 200


PRESETS = {
    "crisp": ControllerInterface(POSE, "/target_pose", FLOAT_ARRAY, "/target_stiffness", 900),
    "fzi": ControllerInterface(POSE, "/{name}/target_frame"),
    "mayr": ControllerInterface(
        POSE, "/{name}/reference_pose", WRENCH, "/{name}/set_cartesian_stiffness"
    ),
    "servo": ControllerInterface(POSE, "/{name}/pose_target_cmds"),
    "pose_topic": ControllerInterface(POSE, None, STIFFNESS),
    "forward_position": ControllerInterface(FLOAT_ARRAY, "/{name}/commands", rate_hz=500),
    "joint_trajectory": ControllerInterface(TRAJECTORY, "/{name}/joint_trajectory", rate_hz=100),
    "joint_state": ControllerInterface(JOINT_STATE, None, rate_hz=100),
    "interbotix": ControllerInterface(
        JOINT_GROUP_COMMAND, "/{name}/commands/joint_group", rate_hz=50
    ),
}
