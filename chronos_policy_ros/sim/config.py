"""The simulator's tasks, sensor rates and delays. Importing this does not import MuJoCo."""

from dataclasses import dataclass, fields
from pathlib import Path

from chronos_policy_ros.config.base import suggest_choice
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.paths import get_package_path
from chronos_policy_ros.sim.tasks import TASKS
from chronos_policy_ros.timing.units import MS, SECOND, to_ns

CAMERA_TOPIC = "/camera/image_raw"
FINGER_WRENCHES = {"/finger_left/wrench": "finger_left", "/finger_right/wrench": "finger_right"}
"""The finger of each finger force sensor topic. Only some tasks have these sensors."""
DEFAULT_LOOK = "usual"
LOOKS = (DEFAULT_LOOK, "another-day")
_TICK_NS = 10 * MS


def validate_look(look: str, *, demonstrating: bool = False) -> None:
    """Raise if `look` is unknown, or is not the default while `demonstrating`."""
    if look not in LOOKS:
        raise ChronosError(f"Unknown look '{look}'. Choose from {', '.join(LOOKS)}.")
    if demonstrating and look != DEFAULT_LOOK:
        raise ChronosError(
            f"The look '{look}' is reserved for testing a model on unseen images, so no "
            "demonstration is collected with it. Omit --look."
        )


def get_task_scene(task: str) -> str:
    """Return the task's module name, which is also that of its robot file and its bundle."""
    if task not in TASKS:
        raise ChronosError(f"Unknown task '{task}'. Choose from {', '.join(TASKS)}.")
    return TASKS[task].partition(":")[0]


def get_task_robot_file(task: str) -> Path:
    return get_package_path("config", f"{get_task_scene(task)}.yaml")


def get_task_model(task: str) -> Path:
    return get_package_path("models", get_task_scene(task))


def _get_allowed_range(key: str) -> tuple[int, int]:
    if key.endswith("_s"):
        return 0, 2
    if key.endswith("_hz"):
        return 1, 500
    return 64, 1024


@dataclass(frozen=True)
class SimConfig:
    """The simulated hardware's rates and delays, which the policy has no access to."""

    camera_hz: float = 100
    state_hz: float = 100
    camera_delay_s: float = 0
    """The time from capture to delivery."""
    camera_bias_s: float = 0
    """The stamp minus the capture time."""
    actuation_delay_s: float = 0
    """The time from a target's arrival until the controller uses it."""
    image_side: int = 256
    finger_hz: float = 360

    @classmethod
    def parse(cls, text: str) -> "SimConfig":
        """Parse `text`, which has the form `key=value,key=value`."""
        keys = [field.name for field in fields(cls)]
        values = {}
        for item in filter(None, text.split(",")):
            key, _, value = (part.strip() for part in item.partition("="))
            if key not in keys:
                raise ChronosError(f"--rig: unknown key '{key}'. {suggest_choice(key, keys)}")
            low, high = _get_allowed_range(key)
            if not value.replace(".", "", 1).isdecimal() or not low <= float(value) <= high:
                raise ChronosError(
                    f"--rig: {key} is '{value}'. Give a number from {low} to {high}."
                )
            values[key] = int(float(value)) if key == "image_side" else float(value)
        return cls(**values)  # type: ignore[arg-type]

    @property
    def image_size(self) -> tuple[int, int]:
        return self.image_side, self.image_side

    def is_capture_due(self, topic: str, time_ns: int, step_ns: int) -> bool:
        """Return whether the sensor on `topic` captures in the step that ends at `time_ns`."""
        return time_ns % round(SECOND / self._get_rate_hz(topic)) < step_ns

    def is_capture_due_on_tick(self, topic: str, time_ns: int, step_ns: int) -> bool:
        """As `is_capture_due`, on a simulated clock: only finger sensors are read between ticks."""
        period_ns = step_ns if topic in FINGER_WRENCHES else _TICK_NS
        return time_ns % period_ns == 0 and self.is_capture_due(topic, time_ns, period_ns)

    def _get_rate_hz(self, topic: str) -> float:
        if topic in FINGER_WRENCHES:
            return self.finger_hz
        return self.camera_hz if topic == CAMERA_TOPIC else self.state_hz

    def get_delay_ns(self, topic: str) -> int:
        return to_ns(self.camera_delay_s) if topic == CAMERA_TOPIC else 0

    def get_stamp_bias_ns(self, topic: str) -> int:
        return to_ns(self.camera_bias_s) if topic == CAMERA_TOPIC else 0
