"""The paper's timing conditions, and their injection into a policy's observations."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.timing.units import MS, to_ns

Modality = Literal["image", "state", "force"]
_STAMP_JITTER_NS = 3 * MS


@dataclass(frozen=True)
class TimingCondition:
    """Ranges from which the rate and delivery delay are sampled for each capture."""

    image_hz: tuple[float, float] = (20, 20)
    state_hz: tuple[float, float] = (20, 20)
    force_hz: tuple[float, float] = (100, 100)
    max_delivery_delay_s: float = 0.0
    max_inference_delay_s: float = 0.0
    min_inference_delay_s: float = 0.0
    in_step: bool = False
    """In training, whether requests coincide with images instead of falling between them."""

    def get_rate_hz(self, modality: Modality) -> tuple[float, float]:
        return {"image": self.image_hz, "state": self.state_hz, "force": self.force_hz}[modality]


CONDITIONS = {
    "nominal": TimingCondition(),
    "small": TimingCondition((12.5, 33.33), (12.5, 33.33), (75, 100), 0.05),
    "wide": TimingCondition((1, 50), (1, 50), (1, 100), 0.1),
    "delay100": TimingCondition(max_inference_delay_s=0.1),
    "delay200": TimingCondition(max_inference_delay_s=0.2),
    "combined": TimingCondition((1, 50), (1, 50), (1, 100), 0.1, 0.2),
}
# The paper's perturbations of its real robot.
_OBSERVATION = TimingCondition((12.5, 33.33), (8.33, 33.33), (37.5, 150), 0.1)
_REAL_ROBOT_CONDITIONS = {
    "observation": _OBSERVATION,
    "perturbed": replace(_OBSERVATION, max_inference_delay_s=0.2),
}
NO_INJECTION = "none"


def parse_timing_condition(name: str) -> TimingCondition:
    conditions = CONDITIONS | _REAL_ROBOT_CONDITIONS
    if match := re.fullmatch(r"slow(\d{1,3})", name):
        delay_s = int(match[1]) / 1000
        return TimingCondition(max_inference_delay_s=delay_s, min_inference_delay_s=delay_s)
    if name not in conditions:
        raise ChronosError(
            f"Unknown timing '{name}'. Choose from {', '.join(conditions)}, none, or slow80 for a "
            "fixed 80 ms."
        )
    return conditions[name]


def validate_timing(name: str) -> str:
    """Return `name`. Raise ChronosError if it is not a timing condition or "none"."""
    if name != NO_INJECTION:
        parse_timing_condition(name)
    return name


class TimingInjector:
    """Samples which captures are delivered, their delivery delay, and the inference delay."""

    def __init__(
        self, condition: TimingCondition, streams: Mapping[str, Modality], seed: int
    ) -> None:
        self._condition = condition
        self._rates_hz = {
            name: condition.get_rate_hz(modality) for name, modality in streams.items()
        }
        # One generator per stream, so a seed gives a stream the same timing under every policy.
        self._inference_rng, *stream_rngs = np.random.default_rng(seed).spawn(1 + len(streams))
        self._stream_rngs = dict(zip(streams, stream_rngs, strict=True))
        self._due_ns: dict[str, int] = {}

    def reset(self) -> None:
        self._due_ns.clear()

    def should_deliver(self, stream: str, capture_ns: int) -> bool:
        """Return whether this capture is kept by the rate reduction."""
        return capture_ns >= self._due_ns.get(stream, capture_ns) - _STAMP_JITTER_NS

    def sample_delivery_delay_ns(self, stream: str, capture_ns: int) -> int | None:
        """Sample the added delay for this capture, or return None if it is dropped."""
        if not self.should_deliver(stream, capture_ns):
            return None
        rng = self._stream_rngs[stream]
        interval_ns = to_ns(1 / rng.uniform(*self._rates_hz[stream]))
        # Counting from the due time keeps the mean rate if the source rate is not a multiple of it.
        last_ns = max(self._due_ns.get(stream, capture_ns), capture_ns - interval_ns)
        self._due_ns[stream] = last_ns + interval_ns
        return to_ns(rng.uniform(0, self._condition.max_delivery_delay_s))

    def sample_inference_delay_ns(self, step_ns: int) -> int:
        """Sample a delay that is a multiple of `step_ns`."""
        low = to_ns(self._condition.min_inference_delay_s) // step_ns
        high = to_ns(self._condition.max_inference_delay_s) // step_ns
        return step_ns * int(self._inference_rng.integers(low, high + 1))
