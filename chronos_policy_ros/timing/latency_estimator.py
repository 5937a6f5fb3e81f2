"""Estimation of the next request's latency from completed requests."""

from collections import deque

LATENCY_WINDOW = 20
WARM_UP_REQUESTS = 2
"""The number of initial requests that are ignored."""
_MIN_REQUESTS = 3
_LOW_QUANTILE = 0.2
_HIGH_QUANTILE = 0.9


class LatencyEstimator:
    """Latency quantiles over the latest `LATENCY_WINDOW` requests, so that a spike expires."""

    def __init__(self) -> None:
        self._latencies_ns: deque[int] = deque(maxlen=LATENCY_WINDOW)
        self._warm_up_remaining = WARM_UP_REQUESTS

    @property
    def is_ready(self) -> bool:
        """Whether enough requests have completed for a valid estimate."""
        return len(self._latencies_ns) >= _MIN_REQUESTS

    def add(self, latency_ns: int) -> None:
        if self._warm_up_remaining:
            self._warm_up_remaining -= 1
        else:
            self._latencies_ns.append(max(latency_ns, 0))

    @property
    def low_ns(self) -> int:
        """The start delay. An underestimate drops a few actions; an overestimate delays a chunk."""
        return self._get_quantile_ns(_LOW_QUANTILE)

    @property
    def median_ns(self) -> int:
        return self._get_quantile_ns(0.5)

    @property
    def high_ns(self) -> int:
        """The latency used to predict whether the executor will run out of actions."""
        return self._get_quantile_ns(_HIGH_QUANTILE)

    def _get_quantile_ns(self, level: float) -> int:
        ordered = sorted(self._latencies_ns)
        return ordered[int(level * (len(ordered) - 1))] if ordered else 0
