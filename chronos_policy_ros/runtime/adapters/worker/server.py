"""Worker main loop: load one policy, send its declaration and serve requests."""

import fcntl
import gc
import os
import signal
import socket
import traceback
from collections.abc import Mapping
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any, Protocol

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.runtime.adapters.worker.protocol import Packet


class WorkerPolicy(Protocol):
    declaration: Mapping[str, Any]

    def predict(self, request: Packet) -> Floats: ...


def serve(socket_fd: str, parent_pipe_fd: str) -> None:
    """Serve until EOF. The first packet names a `WorkerPolicy` class and its arguments."""
    enable_parent_death_pipe(int(parent_pipe_fd))
    connection = socket.socket(fileno=int(socket_fd))
    connection.set_inheritable(False)
    with suppress(EOFError, ConnectionError), connection.makefile("rb") as file:
        setup = Packet.read(file).fields
        try:
            policy: WorkerPolicy = resolve_name(setup["class"])(**setup["arguments"])
        except Exception as error:
            connection.sendall(_make_error_packet(error).encode())
            return
        gc.freeze()
        connection.sendall(Packet(policy.declaration).encode())
        while True:
            request = Packet.read(file)
            try:
                response = Packet({}, {"actions": policy.predict(request)})
            except Exception as error:
                response = _make_error_packet(error)
            connection.sendall(response.encode())


def enable_parent_death_pipe(parent_pipe_fd: int) -> None:
    """Make the kernel kill this process group when the parent's end of the pipe closes.

    This works if the process hangs and, unlike a parent-death signal, regardless of which thread
    started it. The separate process group also shields it from Ctrl-C.
    """
    os.setpgid(0, 0)
    fcntl.fcntl(parent_pipe_fd, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(parent_pipe_fd, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(parent_pipe_fd, fcntl.F_SETFL, os.O_ASYNC)


def _make_error_packet(error: Exception) -> Packet:
    if isinstance(error, ChronosError):
        return Packet({"error": str(error)})
    last_frame = traceback.extract_tb(error.__traceback__)[-1]
    location = f"{last_frame.filename}, line {last_frame.lineno}"
    message = f"the policy raised {type(error).__name__} at {location}: {error!s:.500}"
    return Packet({"error": message})
