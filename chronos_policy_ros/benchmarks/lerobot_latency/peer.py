"""The part of `bench loop` that runs in LeRobot's interpreter, without our dependencies."""

import socket
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from chronos_policy_ros.array_types import Array
from chronos_policy_ros.runtime.adapters.worker.protocol import Packet

STATE = "observation.state"


class PeerConfig(NamedTuple):
    """The configuration of LeRobot's server and client."""

    checkpoint: str
    policy_type: str
    prompt: str
    rate_hz: float
    request_rate_hz: float
    horizon: int
    state: Sequence[str]
    actions: Sequence[str]
    cameras: dict[str, Sequence[int]]
    """The image shape for each feature key."""
    threads: int
    timing: str
    model_log: str
    port: int = 0
    waits_for_frames: bool = False

    @property
    def refill_steps(self) -> int:
        """The queue length at which LeRobot must request, to match our request rate."""
        return self.horizon - round(self.rate_hz / self.request_rate_hz)


class BridgeClient:
    """The client's robot: receives observations from the bridge and sends commands back."""

    def __init__(self, socket_fd: int, waits_for_frames: bool) -> None:
        self._socket = socket.socket(fileno=socket_fd)
        self._waits_for_frames = waits_for_frames
        self._changed = threading.Condition()
        self._newest = Packet({"capture_ns": 0})
        self.capture_ns = 0
        """The capture time of the image that was read last."""
        threading.Thread(target=self._receive_observations, daemon=True).start()

    def read(self) -> dict[str, Array]:
        """Return the newest observation, like LeRobot's `read_latest` or blocking `async_read`."""
        after_ns = self.capture_ns if self._waits_for_frames else 0
        with self._changed:
            self._changed.wait_for(lambda: self._newest.fields["capture_ns"] > after_ns)
            newest = self._newest
        self.capture_ns = newest.fields["capture_ns"]
        return {key: steps[-1] for key, steps in newest.arrays.items()}

    def send_action(self, action: Array, capture_ns: int, request_ns: int) -> None:
        """Send `action` with the times of the observation that it was predicted from."""
        times_ns = {"capture_ns": capture_ns, "request_ns": request_ns, "sent_ns": time.time_ns()}
        self._socket.sendall(Packet(times_ns, {"action": action}).encode())

    def _receive_observations(self) -> None:
        file = self._socket.makefile("rb")
        while True:
            packet = Packet.read(file)
            with self._changed:
                self._newest = packet
                self._changed.notify()
