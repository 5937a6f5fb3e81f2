"""The adapter between an arm's `controller` section and the controller that is running."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from chronos_policy_ros import serialization
from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.config.controller import Controller
from chronos_policy_ros.config.controller_presets import PRESETS


class ControllerInfo(NamedTuple):
    """What a running controller reports about itself."""

    plugin: str = ""
    """Its type, if a controller manager lists it."""
    services: Mapping[str, str] = {}
    """The type of each service."""
    parameters: Mapping[str, Any] = {}
    """The values of those of the adapter's `parameter_names` that it has."""
    publishes_state: bool = False
    """Whether this node also publishes the arm's state stream."""


class ControllerRequirements(NamedTuple):
    """What an arm requires of its controller."""

    joints: tuple[str, ...] = ()
    sent_stiffness_n_per_m: float | None = None
    """The maximum stiffness that is sent, if any is."""
    stiffness_limit_n_per_m: float | None = None
    """The robot file's maximum, if it sets one and does not state the controller's stiffness."""


class ServiceCall(NamedTuple):
    service: str
    type: str
    fields: Mapping[str, Any]


class ControllerAdapter:
    """Serializes one preset's commands and validates the running controller.

    By default the target is a PoseStamped.
    """

    preset: ClassVar[str]
    plugin_prefixes: ClassVar[tuple[str, ...]] = ()
    """The prefixes of its types in a controller manager's list."""
    parameter_names: ClassVar[tuple[str, ...]] = ()
    """The parameters to read into `ControllerInfo.parameters`."""
    tool_link_parameter: ClassVar[str] = ""
    """The parameter that names the link it drives, if it has one."""
    deactivation_remedy: ClassVar[str] = "Activate it."

    def __init__(self, config: Controller) -> None:
        self.config = config

    def serialize_target(
        self, joints: Sequence[str], now_ns: int, previous: Floats, target: Floats
    ) -> bytes:
        """Serialize `target`, which follows `previous`: xyz and xyzw, or one value per joint."""
        return serialization.serialize(
            serialization.make_pose_message(now_ns, self.config.frame or "", target)
        )

    def serialize_stiffness(self, now_ns: int, matrix: Floats) -> bytes:
        """Serialize a 3 x 3 stiffness `matrix` in N/m, given in the controller's axes."""
        raise NotImplementedError(f"preset {self.preset} takes no stiffness")

    def uses_tool_axes(self, info: ControllerInfo) -> bool:
        """Return whether the controller expects its stiffness in the tool's axes."""
        return False

    def find_error(self, info: ControllerInfo, requirements: ControllerRequirements) -> str | None:
        """Return how the controller contradicts the robot file, and the remedy, or None."""
        return None

    def get_setup_call(self, info: ControllerInfo) -> ServiceCall | None:
        """Return the service call to make before each run, if any."""
        return None

    @classmethod
    def matches(cls, info: ControllerInfo) -> bool:
        """Return whether the running controller is of this preset."""
        return info.plugin.startswith(cls.plugin_prefixes)

    @classmethod
    def generate_config(cls, topic: str, types: Mapping[str, str]) -> dict[str, Any] | None:
        """Return the section's keys, except `preset`, if `topic` looks like this preset's target.

        `types` maps every topic to its message type.
        """
        interface = PRESETS[cls.preset]
        suffix = (interface.target_topic or "").partition("{name}")[2]
        if suffix and topic.endswith(suffix) and types[topic] == interface.target_type:
            return {"topic": topic}
        return None

    @classmethod
    def find_solver_topics(cls, types: Mapping[str, str]) -> set[str]:
        """Return the topics in `types` on which it publishes its own command as a state."""
        return set()
