"""Resolution of a robot file's topics in a namespace."""

from pathlib import Path

from chronos_policy_ros.config.controller import Controller
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.config.topic_names import use_namespace
from chronos_policy_ros.ros.core.namespaces import prefix_namespace


def load_namespaced_robot(namespace: str, robot_file: Path) -> Robot:
    """Load `robot_file` with its relative names and its presets' topics in `namespace`."""
    with use_namespace(namespace):
        robot = load_robot(robot_file)
    if not namespace.strip("/"):
        return robot
    arms = {
        name: arm.model_copy(
            update={"controller": _resolve_preset_topics(namespace, arm.controller)}
        )
        for name, arm in robot.arms.items()
    }
    return robot.model_copy(update={"arms": arms})


def _resolve_preset_topics(namespace: str, controller: Controller) -> Controller:
    topics = {}
    if not controller.topic:
        topics["topic"] = prefix_namespace(namespace, controller.target_topic)
    if controller.resolved_stiffness_topic and not controller.stiffness_topic:
        topics["stiffness_topic"] = prefix_namespace(namespace, controller.resolved_stiffness_topic)
    return controller.model_copy(update=topics)
