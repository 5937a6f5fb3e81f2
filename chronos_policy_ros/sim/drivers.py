"""The messages that the simulated robot's drivers publish."""

from collections.abc import Callable
from typing import Any

from chronos_policy_ros import serialization
from chronos_policy_ros.sim.arm import FINGERS, JOINTS
from chronos_policy_ros.sim.camera import SimCamera
from chronos_policy_ros.sim.config import CAMERA_TOPIC, FINGER_WRENCHES
from chronos_policy_ros.sim.visual_randomization import VisualRandomization
from chronos_policy_ros.sim.world import World

TARGET_POSE = "/target_pose"
TARGET_JOINTS = "/target_joints"
TARGET_GRIPPER = "/target_gripper"
TARGET_STIFFNESS = "/target_stiffness"
WRENCH = "/wrench"
SENSOR_TYPES = {
    "/current_pose": "geometry_msgs/msg/PoseStamped",
    "/joint_states": "sensor_msgs/msg/JointState",
    WRENCH: "geometry_msgs/msg/WrenchStamped",
    CAMERA_TOPIC: "sensor_msgs/msg/Image",
}
FRAME_ID = "world"


class SimDrivers:
    def __init__(
        self,
        world: World,
        image_size: tuple[int, int],
        sample_randomization: Callable[[], VisualRandomization] | None = None,
    ) -> None:
        self._world, self._sample_randomization = world, sample_randomization
        self.camera = SimCamera(world.model, image_size)
        self.sensor_types = dict(SENSOR_TYPES)
        """The message type of each sensor topic of this world."""
        if world.has_finger_sensors:
            self.sensor_types |= dict.fromkeys(FINGER_WRENCHES, serialization.WRENCH)

    def reset(self, seed: int) -> None:
        """Reset the world with `seed`, and resample the visual randomization if there is one."""
        self._world.reset(seed)
        if self._sample_randomization is not None:
            self.camera.randomization = self._sample_randomization()

    def make_message(self, topic: str, stamp_ns: int) -> Any:
        arm = self._world.arm
        if topic == CAMERA_TOPIC:
            return serialization.make_image_message(
                stamp_ns, "camera", self.camera.render(self._world.data)
            )
        if topic == WRENCH:
            return serialization.make_wrench_message(stamp_ns, "tool", self._world.wrench)
        if finger := FINGER_WRENCHES.get(topic):
            return serialization.make_wrench_message(
                stamp_ns, "tool", self._world.get_finger_wrench(finger)
            )
        if topic == "/joint_states":
            return serialization.make_joint_state_message(stamp_ns, JOINTS + FINGERS, arm.joints)
        return serialization.make_pose_message(stamp_ns, FRAME_ID, arm.pose)
