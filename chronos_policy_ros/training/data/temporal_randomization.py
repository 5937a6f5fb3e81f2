"""Temporal randomization: select the recorded samples that a request would have received."""

import math

import numpy as np

from chronos_policy_ros.array_types import Bools, Floats, Ints
from chronos_policy_ros.timing.history import find_nearest_sample, select_samples
from chronos_policy_ros.timing.units import SECOND

_ROW_NS = 2**44
_ROUNDING_S = 1e-6


def sample_history(
    rng: np.random.Generator,
    count: int,
    times_ns: tuple[Ints, Ints],
    bounds: tuple[Ints, Ints],
    request_ns: Ints,
    rates_hz: Floats,
    max_delay_s: Floats,
    spacing_ns: int,
    end_ns: Ints | None = None,
    in_step: Bools | bool = False,
) -> tuple[Ints, Bools]:
    """Return indices [requests, count] into the recorded samples, and their validity.

    `times_ns` holds the recorded capture and arrival times, and `bounds` each request's first and
    last index. Each capture's rate is sampled from the request's row of `rates_hz`, and up to
    `max_delay_s` is added to its recorded delay. A sampled time maps to the next recorded capture,
    so a stream is never faster or fresher than in the bags. For a request that is `in_step`, a
    capture arrives exactly at the request. For the rest, see `History.select_window`.
    """
    (capture_ns, arrival_ns), (first, last) = times_ns, bounds
    low, high = rates_hz[:, :1], rates_hz[:, 1:]
    nearby = np.clip(np.searchsorted(capture_ns, request_ns), first, last)
    recorded_s = (arrival_ns[nearby] - capture_ns[nearby])[:, None] / SECOND
    # A random start gives the schedule a uniform phase, and long gaps their true probability.
    lookback_s = (count - 1) * spacing_ns / SECOND + recorded_s + max_delay_s[:, None]
    lookback_s = lookback_s + (0 if end_ns is None else (request_ns - end_ns)[:, None] / SECOND)
    lookback_s = (
        lookback_s + rng.uniform(2, 3, low.shape) / low + (0 if spacing_ns else count / high)
    )
    period_s = (capture_ns[last] - capture_ns[first]) / np.maximum(last - first, 1) / SECOND
    lookback_s = lookback_s + period_s[:, None] * (2 if spacing_ns else count + 1)
    whole_periods_s = np.ceil(lookback_s * low) / low + recorded_s + _ROUNDING_S
    lookback_s = np.where(np.reshape(in_step, (-1, 1)), whole_periods_s, lookback_s)
    capture_count = math.ceil((lookback_s * (low + high) / 2).max()) + 8
    elapsed_s = np.cumsum(1 / rng.uniform(low, high, (len(low), capture_count)), axis=1)
    desired_ns = request_ns[:, None] + ((elapsed_s - lookback_s) * SECOND).astype(np.int64)
    rows = np.clip(np.searchsorted(capture_ns, desired_ns), first[:, None], last[:, None])

    added_ns = (rng.uniform(0, max_delay_s[:, None], rows.shape) * SECOND).astype(np.int64)
    delivered = arrival_ns[rows] + added_ns <= request_ns[:, None]
    # A capture that is sampled twice counts once.
    delivered[:, 1:] &= rows[:, 1:] != rows[:, :-1]
    delivered[:, 0] |= ~delivered.any(axis=1)
    # All requests share one timeline, far enough apart that their windows cannot overlap.
    shift_ns = _ROW_NS * np.arange(len(rows)) - request_ns
    timeline_ns = (capture_ns[rows] + shift_ns[:, None])[delivered]
    counts = delivered.sum(axis=1)
    newest = np.cumsum(counts) - 1
    oldest = newest + 1 - counts
    if end_ns is not None:
        newest = find_nearest_sample(timeline_ns, end_ns + shift_ns, newest)
    chosen, valid = select_samples(timeline_ns, newest, count, spacing_ns)
    valid &= chosen >= oldest[:, None]
    return rows[delivered][np.maximum(chosen, oldest[:, None])], valid
