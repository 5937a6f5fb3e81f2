"""Client of a worker: a subprocess that hosts one policy in any Python interpreter."""

import os
import socket
import subprocess
import sys
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from chronos_policy_ros.array_types import Array
from chronos_policy_ros.errors import ChronosError, PolicyFailedError
from chronos_policy_ros.runtime.adapters.worker import bootstrap, server
from chronos_policy_ros.runtime.adapters.worker.protocol import Packet


def resolve_interpreter(path: Path) -> str:
    """Return the absolute path of an executable. Symlinks are kept, since they select the venv."""
    if not path.is_file() or not os.access(path, os.X_OK):
        raise ChronosError(f"{path} is not executable. Name a Python, such as .venv/bin/python.")
    return str(path.absolute())


def spawn_worker(
    python: str,
    function: str,
    *arguments: object,
    inherited_fd: int,
    working_directory: Path | None = None,
) -> tuple[subprocess.Popen[bytes], int]:
    """Call `function(inherited_fd, pipe_fd, *arguments)` in the interpreter `python`.

    Return the process and the write end of its parent-death pipe. Closing that descriptor kills
    the process and its children.
    """
    environment = dict(os.environ)
    if python != sys.executable:
        # A sourced ROS distribution adds packages built for its own Python version.
        environment.pop("PYTHONPATH", None)
    read_fd, write_fd = os.pipe()
    try:
        process = subprocess.Popen(
            [python, bootstrap.__file__, function, *map(str, (inherited_fd, read_fd, *arguments))],
            stdin=subprocess.DEVNULL,
            stdout=sys.__stderr__,
            env=environment,
            cwd=working_directory,
            pass_fds=(inherited_fd, read_fd),
        )
    except OSError as error:
        os.close(write_fd)
        raise PolicyFailedError(f"{python} cannot be run: {error.strerror}.") from error
    finally:
        os.close(read_fd)
    return process, write_fd


class WorkerClient:
    """A `PolicyTransport` to a `WorkerPolicy`. Its process never outlives the parent."""

    def __init__(self, python: str, class_name: str, **arguments: Any) -> None:
        self._python = python
        self._setup_packet = Packet({"class": class_name, "arguments": arguments})
        self._finalizer: weakref.finalize[..., WorkerClient] | None = None
        self.declaration: Mapping[str, Any] = {}

    @property
    def is_open(self) -> bool:
        return self._finalizer is not None and self._finalizer.alive

    def open(self) -> None:
        self._socket, worker_socket = socket.socketpair()
        self._file = self._socket.makefile("rb")
        with worker_socket:
            serve = f"{server.__name__}:serve"
            self._process, pipe_fd = spawn_worker(
                self._python, serve, inherited_fd=worker_socket.fileno()
            )
        self._finalizer = weakref.finalize(self, _kill_worker, self._process, pipe_fd, self._socket)
        try:
            declaration = self._send_and_receive(self._setup_packet).fields
            if self.declaration and declaration != self.declaration:
                raise PolicyFailedError("the policy changed since it was loaded. Load it again.")
        except PolicyFailedError:
            self.close()
            raise
        self.declaration = declaration

    def send_request(self, request: Packet) -> Array:
        return self._send_and_receive(request).arrays["actions"]

    def close(self) -> None:
        if self._finalizer:
            self._finalizer()

    def _send_and_receive(self, request: Packet) -> Packet:
        try:
            self._socket.sendall(request.encode())
            response = Packet.read(self._file)
        except (EOFError, OSError) as error:
            raise PolicyFailedError(f"{self._describe_exit()}. See its output.") from error
        if "error" in response.fields:
            raise PolicyFailedError(response.fields["error"])
        return response

    def _describe_exit(self) -> str:
        try:
            return f"the worker process has ended with status {self._process.wait(0.2)}"
        except subprocess.TimeoutExpired:
            return "the worker process is ending"
        finally:
            self.close()


def _kill_worker(process: subprocess.Popen[bytes], pipe_fd: int, connection: socket.socket) -> None:
    os.close(pipe_fd)
    # The process may not have armed its parent-death pipe yet.
    process.kill()
    process.wait()
    connection.close()
