"""The messages of `chronos_msgs`, as named tuples. The `.msg` files explain each field."""

from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple, TypeVar

import numpy as np
from rosbags.typesys import get_types_from_msg

from chronos_policy_ros import serialization
from chronos_policy_ros.array_types import Array, Floats, Ints
from chronos_policy_ros.config.streams import Stream
from chronos_policy_ros.paths import get_package_path


class StringEnum(str, Enum):
    """A member equals, prints and serializes as its value, like Python 3.11's `StrEnum`."""

    __str__ = str.__str__


class ExecutorState(StringEnum):
    SHADOW = "shadow"
    RUNNING = "running"
    STOPPING = "stopping"
    HOLD = "hold"


class Samples(NamedTuple):
    stream: str
    capture_ns: Ints
    data: Array

    @classmethod
    def from_values(
        cls, stream: str, capture_ns: Sequence[int], values: Sequence[Array]
    ) -> "Samples":
        return cls(stream, np.array(capture_ns, np.int64), np.array(values).ravel().view(np.uint8))


def decode_samples(samples: Samples, stream: Stream) -> Array:
    count = len(samples.capture_ns)
    if stream.is_camera:
        return samples.data.reshape(count, *stream.value_shape)
    return np.frombuffer(samples.data.tobytes(), np.float64).reshape(count, -1)


class StreamHealth(NamedTuple):
    stream: str
    newest_ns: int = 0
    unchanged_since_ns: int = 0
    delay_ns: int = 0
    count: int = 0  # type: ignore[assignment]
    frame: str = ""
    problem: str = ""


_NO_TIMES = np.zeros(0, np.int64)
POLICY, OPERATOR, HOME, NO_SOURCE = "policy", "operator", "home", ""
COMMAND_SOURCES = (NO_SOURCE, POLICY, OPERATOR, HOME)
"""The command sources. `MotionTrace.drivers` holds indices into this tuple."""


class ActionChunk(NamedTuple):
    run: int
    request_ns: int
    answered_ns: int
    first_action_ns: int
    period_ns: int
    horizon: int
    actions: Floats
    leads_ns: Ints
    from_arrival: bool = False
    blend: bool = True
    estimate_ns: int = 0
    streams: Sequence[str] = ()
    capture_ns: Ints = _NO_TIMES
    arrival_ns: Ints = _NO_TIMES

    @property
    def rows(self) -> Floats:
        return self.actions.reshape(self.horizon, -1)

    @property
    def times_ns(self) -> Ints:
        return self.first_action_ns + self.period_ns * np.arange(self.horizon)


class ChunkReport(NamedTuple):
    request_ns: int
    received_ns: int
    usable_ns: int
    dropped: int
    followed: bool


class ModelInput(NamedTuple):
    run: int
    request_ns: int
    first_action_ns: int
    samples: Sequence[Samples]
    noise: Floats
    prefix: Floats
    prefix_weights: Floats
    speed: float = 1


class ServerStatus(NamedTuple):
    sent_ns: int
    model: str
    backend: str
    timing: str = "none"
    max_start_delay_ns: int = 0
    problems: Sequence[str] = ()
    timing_problem: str = ""
    failure: str = ""
    top_speed: float = 0
    home: Floats = np.zeros(0)


class ExecutorStatus(NamedTuple):
    time_ns: int
    run: int
    run_start_ns: int
    state: str
    reason: str = ""
    message: str = ""
    clock_steps: int = 0
    echo_ns: int = 0
    echo_received_ns: int = 0
    plan_left_ms: float = 0
    seam: float = 0
    limited_ms: float = 0
    starved_ms: float = 0
    stale_actions: int = 0
    late_ms: float = 0
    driver: str = POLICY
    speed: float = 1
    lag_ms: float = 0
    limited_by: str = ""

    @property
    def is_moving(self) -> bool:
        return self.state in (ExecutorState.RUNNING, ExecutorState.STOPPING)

    @property
    def in_policy_run(self) -> bool:
        """Whether the policy is the command source, or will be after a hand-back."""
        return self.state == ExecutorState.RUNNING and self.speed > 0


class MotionTrace(NamedTuple):
    arm: str
    cartesian: bool
    run_start_ns: int
    sent_ns: Ints
    targets: Floats
    widths: Floats
    capture_ns: Ints
    measured: Floats
    drivers: Array = np.zeros(0, np.uint8)


class Figures(NamedTuple):
    estimated_ms: float
    latency_ms: float
    sensor_ms: float
    inference_ms: float
    transport_ms: float
    executor_ms: float
    controller_ms: float
    plan_left_ms: float
    seam: float


class Stiffness(NamedTuple):
    translation_n_per_m: Floats
    rotation_nm_per_rad: float


class Outcome(NamedTuple):
    seed: int
    success: bool
    picked: bool
    reason: str
    speed_m_per_s: float = 0
    real_time_factor: float = 0
    duration_s: float = 0


Message = TypeVar("Message", bound=tuple[Any, ...])
TOPICS: dict[type[Any], str] = {
    Samples: "/chronos/samples",
    StreamHealth: "/chronos/health",
    ActionChunk: "/chronos/chunks",
    ChunkReport: "/chronos/reports",
    ModelInput: "/chronos/inputs",
    ServerStatus: "/policy_server/status",
    ExecutorStatus: "/executor/status",
    MotionTrace: "/executor/motion",
    Figures: "/chronos/figures",
    Outcome: "/sim/outcome",
}


def get_type_name(cls: type[Any]) -> str:
    """Return a message class's ROS type name, and register the type for serialization."""
    if cls is ModelInput:
        get_type_name(Samples)
    name = f"chronos_msgs/msg/{cls.__name__}"
    if name not in serialization.TYPESTORE.types:
        serialization.TYPESTORE.register(
            get_types_from_msg(get_package_path(f"{name}.msg").read_text(), name)
        )
    return name


def pack(message: tuple[Any, ...]) -> bytes:
    return bytes(serialization.TYPESTORE.serialize_cdr(message, get_type_name(type(message))))


def unpack(cls: type[Message], data: bytes) -> Message:
    return convert_message(cls, serialization.deserialize(data, get_type_name(cls)))


def convert_message(cls: type[Message], message: Any) -> Message:
    """Convert a deserialized message to its tuple. Fields that an older one lacks get defaults."""
    fields = vars(message)
    fields.pop("__msgtype__", None)
    return cls(**fields)
