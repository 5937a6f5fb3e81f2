"""Detection of the death of an action goal's client.

A client that exits leaves the graph. A killed one stays listed for its DDS lease (20 s by default)
but no longer acknowledges feedback. DDS reports only whether all subscribers have acknowledged, so
with several subscribers the client's process is checked as well.
"""

import ctypes
import time
from typing import Any

from rclpy.duration import Duration

from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.introspection.liveliness import (
    PARTICIPANT_PREFIX,
    find_local_process,
    is_process_alive,
    uses_fast_dds,
)

_MAX_UNACKNOWLEDGED = 5
_DISCOVERY_TIMEOUT_S = 3.0


class _RequestId(ctypes.Structure):
    """`rmw_request_id_t`, of which rclpy exposes only the sequence number."""

    _fields_ = [("writer_guid", ctypes.c_uint8 * 16), ("sequence_number", ctypes.c_int64)]


def get_participant_id(header: Any) -> bytes | None:
    """Return the Fast DDS participant that sent a request, or None with another middleware."""
    if not uses_fast_dds():
        return None
    # In a pybind11 object, the address of the wrapped value follows the Python object header.
    address = ctypes.c_void_p.from_address(id(header) + object.__basicsize__).value
    return bytes(_RequestId.from_address(address or 0).writer_guid)[PARTICIPANT_PREFIX]


class GoalClientMonitor:
    def __init__(self, connection: NodeHandle, feedback: Any, client: bytes | None) -> None:
        """`feedback` is a publisher of depth 1, so every message requests an acknowledgement.

        `client` is a participant ID. If it is None, any current subscriber may be the client.
        """
        self._node = connection.node
        self._feedback = feedback
        self._clients = {client} if client else set(self._get_subscribers())
        self._process = (
            find_local_process(self._node, feedback.topic_name, client) if client else None
        )
        self._start_s = time.monotonic()
        self._unacknowledged_count = 0
        self._was_listed = False

    def is_client_lost(self) -> bool:
        """Call this before each feedback, when the previous one should have been acknowledged."""
        subscribers = set(self._get_subscribers())
        if not subscribers & self._clients:
            if self._was_listed:
                return True
            return bool(self._clients) and time.monotonic() - self._start_s > _DISCOVERY_TIMEOUT_S
        self._was_listed = True
        if self._feedback.wait_for_all_acked(Duration()):
            self._unacknowledged_count = 0
            return False
        if self._process and not is_process_alive(self._process):
            return True
        # With several subscribers, the missing acknowledgement may be another's.
        self._unacknowledged_count = self._unacknowledged_count + 1 if len(subscribers) == 1 else 0
        return self._unacknowledged_count > _MAX_UNACKNOWLEDGED

    def _get_subscribers(self) -> list[bytes]:
        endpoints = self._node.get_subscriptions_info_by_topic(self._feedback.topic_name)
        return [bytes(endpoint.endpoint_gid)[PARTICIPANT_PREFIX] for endpoint in endpoints]
