"""Time is integer nanoseconds until it has been made relative."""

MS = 1_000_000
SECOND = 1_000_000_000
SIMULATED_EPOCH_NS = 1_700_000_000 * SECOND
"""The start time of simulated clocks. Stamps near zero would be rejected as simulation time."""


def to_ns(seconds: float) -> int:
    return round(seconds * SECOND)
