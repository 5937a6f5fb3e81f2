"""Frame prefetch: encoding frames on arrival, so that a request encodes only its newest one."""

from collections import deque
from typing import Protocol, runtime_checkable

from chronos_policy_ros.array_types import Array

_IDLE_RATIO = 2
"""Idle time per unit of encoding time, which limits prefetch to a third of the server's time."""
_RETRY_RATIO = 150
"""An encoding time that leaves no room for prefetch is measured again after this multiple of it."""
_MEASUREMENT_COUNT = 3


@runtime_checkable
class EncodingPolicy(Protocol):
    """A policy that can encode a frame before a request selects it."""

    def encode(self, stream: str, capture_ns: int, pixels: Array) -> object:
        """Encode a frame and cache the result. This must not change any chunk."""


class PrefetchQueue:
    """Holds each camera's newest frame until there is time to encode it."""

    def __init__(self) -> None:
        self._frames: dict[str, tuple[int, Array]] = {}
        self._frame_durations_ns: deque[int] = deque(maxlen=_MEASUREMENT_COUNT)
        self._batch_start_ns = 0
        self._batch_size = 0
        self._idle_until_ns = 0

    def add_frame(self, stream: str, capture_ns: int, pixels: Array) -> None:
        self._frames[stream] = capture_ns, pixels

    def clear(self) -> None:
        self._frames.clear()

    def pop_frames(self, now_ns: int, deadline_ns: int) -> dict[str, tuple[int, Array]]:
        """Return the frames if they can be encoded by `deadline_ns`. Then call `finish_batch`."""
        if now_ns < self._idle_until_ns or not self._frames:
            return {}
        # Preemption only lengthens a measurement, so the shortest one is the estimate.
        duration_ns = min(self._frame_durations_ns, default=0)
        if now_ns - self._batch_start_ns > _RETRY_RATIO * duration_ns:
            duration_ns = 0
        if now_ns + duration_ns * len(self._frames) >= deadline_ns:
            return {}
        frames, self._frames = self._frames, {}
        self._batch_start_ns, self._batch_size = now_ns, len(frames)
        return frames

    def finish_batch(self, now_ns: int) -> None:
        duration_ns = now_ns - self._batch_start_ns
        self._frame_durations_ns.append(duration_ns // self._batch_size)
        self._idle_until_ns = now_ns + _IDLE_RATIO * duration_ns
