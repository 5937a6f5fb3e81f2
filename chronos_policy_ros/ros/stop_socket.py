"""Stopping a local executor through a socket, without waiting for ROS imports and discovery.

The socket can only stop. Every request that starts motion goes through ROS and its security.
"""

import os
import socket
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from chronos_policy_ros.errors import ChronosError

_STOP = b"stop"
_RESPONSE_TIMEOUT_S = 10
_MAX_RESPONSE_BYTES = 4096


def _get_socket_prefix(node: str, domain: str | None = None) -> str:
    """`node` is the executor's fully qualified name. Each executor appends its PID."""
    domain_id = (domain or os.environ.get("ROS_DOMAIN_ID", "")).strip().lstrip("0")
    return f"chronos-stop-{zlib.crc32(node.encode()):08x}-{domain_id:.8}-"


def find_local_executors(node: str, domain: str | None = None) -> list[str]:
    """Return the sockets of the local executors named `node`, by default in this ROS domain."""
    with suppress(OSError):
        fields = Path("/proc/net/unix").read_text(errors="replace").split()
        prefix = f"@{_get_socket_prefix(node, domain)}"
        return sorted({field[1:] for field in fields if field.startswith(prefix)})
    return []


def serve_stop_socket(node: str, stop: Callable[[], str]) -> None:
    """Call `stop` for each request, on a thread, until this process exits."""
    # An abstract socket needs no file, and is released however its process exits.
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(f"\0{_get_socket_prefix(node)}{os.getpid()}")
    listener.listen()

    def serve_requests() -> None:
        while True:
            with suppress(OSError), listener.accept()[0] as client:
                client.settimeout(0.2)
                if client.recv(len(_STOP)) == _STOP:
                    client.send(stop().encode()[:_MAX_RESPONSE_BYTES] or b"Stopped.")

    threading.Thread(target=serve_requests, daemon=True).start()


def stop_local_executor(node: str, domain: str | None = None) -> str | None:
    """Return the executor's response once its target is at rest, or None if it is not local."""
    responses = []
    for address in find_local_executors(node, domain):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as client:
            client.settimeout(_RESPONSE_TIMEOUT_S)
            try:
                client.connect(f"\0{address}")
                client.send(_STOP)
                responses.append(client.recv(_MAX_RESPONSE_BYTES).decode(errors="ignore"))
            except TimeoutError as error:
                raise ChronosError(f"{node} does not answer. Use the hardware stop.") from error
            except OSError:
                return None
    return " ".join(responses) if responses and all(responses) else None
