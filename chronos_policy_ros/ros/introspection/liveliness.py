"""Liveliness of peer nodes and of a topic's publishers.

The graph cannot show this: it lists a killed publisher until its DDS lease ends, 20 s by default.
"""

from collections import deque
from typing import Any

import psutil
from rclpy.utilities import get_rmw_implementation_identifier

_MAX_SEQUENCES = 8


class SequenceTracker:
    """Each publisher numbers its messages from 1, which gives one gapless sequence.

    A replacement starts a new sequence and the old one ends. Two live publishers interleave.
    """

    def __init__(self) -> None:
        self._sequences: deque[int] = deque(maxlen=_MAX_SEQUENCES)
        """The latest number of each sequence, most recently received first."""
        self.overlap_ns: int | None = None
        """When a sequence last continued after a message of another."""
        self.has_sequence_numbers = True
        """False with Humble and with Cyclone DDS, which report no sequence numbers."""

    def on_message(self, number: int | None, now_ns: int) -> None:
        if number is None:
            self.has_sequence_numbers = False
            return
        if number - 1 in self._sequences:
            if self._sequences[0] != number - 1:
                self.overlap_ns = now_ns
            self._sequences.remove(number - 1)
        self._sequences.appendleft(number)


# A Fast DDS GUID begins with its participant's prefix: vendor, host, 16 bits of the PID, and more.
PARTICIPANT_PREFIX = slice(12)
_HOST = slice(4)
_PID = slice(4, 6)


def uses_fast_dds() -> bool:
    return bool(get_rmw_implementation_identifier().startswith("rmw_fastrtps"))


def find_local_process(node: Any, own_topic: str, peer: bytes) -> psutil.Process | None:
    """Return the process with the GUID `peer`, if it is on this host and exactly one PID matches.

    `own_topic` is a topic that `node` publishes. Its GUID gives this host's prefix.
    """
    publishers = node.get_publishers_info_by_topic(own_topic)
    if not uses_fast_dds() or all(
        bytes(publisher.endpoint_gid)[_HOST] != peer[_HOST] for publisher in publishers
    ):
        return None
    low_bits = int.from_bytes(peer[_PID], "little")
    pids = [pid for pid in psutil.pids() if pid % 2**16 == low_bits]
    try:
        return psutil.Process(pids[0]) if len(pids) == 1 else None
    except psutil.Error:
        return None


def is_process_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
