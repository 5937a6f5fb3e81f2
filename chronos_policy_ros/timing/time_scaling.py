"""Scaling of the model's clock, to run slower or faster than the demonstrations."""

from typing import TypeVar

from chronos_policy_ros.array_types import Ints
from chronos_policy_ros.errors import ChronosError

MIN_SPEED, MAX_SPEED = 0.25, 2.0
Time = TypeVar("Time", int, Ints)


def validate_speed(speed: float) -> float:
    """Validate `speed` and round it to 0.001, the resolution of `to_model_time_ns`."""
    if not MIN_SPEED <= speed <= MAX_SPEED:
        raise ChronosError(
            f"The speed is {speed:g}. Choose from {MIN_SPEED:g} to {MAX_SPEED:g}, where 1 is as "
            "demonstrated."
        )
    return round(speed, 3)


def to_model_time_ns(time_ns: Time, speed: float) -> Time:
    """Convert a real time to the model's clock. Only differences of results are meaningful."""
    if speed == 1:
        return time_ns
    # A float cannot represent wall time to the nanosecond, so this uses integers.
    return time_ns // 1000 * round(1000 * speed)


def to_real_duration_ns(model_duration_ns: int, speed: float) -> int:
    return round(model_duration_ns / speed)
