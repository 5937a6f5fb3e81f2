"""Adapter for an openpi server, over its websocket protocol.

The server first sends its metadata. It then replies to each msgpack observation with a msgpack
action chunk, or with an error text.
"""

import os
import socket
import weakref
from contextlib import ExitStack, suppress
from typing import Any

import msgpack
import numpy as np
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

from chronos_policy_ros.array_types import Array, Floats
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.errors import PolicyFailedError
from chronos_policy_ros.runtime.adapters.config_template import make_policy_file_error
from chronos_policy_ros.runtime.adapters.feature_mapping import RobotMapping
from chronos_policy_ros.runtime.adapters.policy_config import PolicyFile, add_error_context
from chronos_policy_ros.runtime.adapters.supervisor import Supervisor
from chronos_policy_ros.runtime.policy import PolicyOpener, PolicyRequest

_API_KEY_VARIABLE = "OPENPI_API_KEY"
_CONNECT_TIMEOUT_S = 5
_MAX_RESPONSE_BYTES = 16 * 2**20
_CONNECTION_ERRORS = (OSError, WebSocketException)


def make_openpi_opener(
    name: str, address: str, policy_file: PolicyFile, robot: Robot
) -> PolicyOpener:
    """Validate `policy_file` and return a function that connects to `address`."""
    policy_file.reject_keys("an openpi server", "python", "arguments")
    if policy_file.actions is None:
        cause = "an openpi server does not declare its input and action columns."
        inputs = {"observation/state": ()}
        raise make_policy_file_error(cause, robot, address, ["observation/image"], inputs)
    mapping = RobotMapping(policy_file, robot)
    return lambda: OpenpiPolicy(name, Supervisor(_OpenpiClient(address), robot), mapping)


class OpenpiPolicy:
    backend_name = "openpi"

    def __init__(self, name: str, supervisor: Supervisor, mapping: RobotMapping) -> None:
        self._supervisor, self._mapping = supervisor, mapping
        response = supervisor.open(self._build_observation(mapping.make_blank_inputs()))
        self.spec = mapping.build_spec(name, response, {})

    def reset(self) -> None:
        """The protocol has no reset."""

    @add_error_context("model")
    def predict(self, request: PolicyRequest) -> Floats:
        observation = self._build_observation(self._mapping.make_inputs(request.windows))
        response = self._supervisor.send_request(observation)
        return self._mapping.to_robot_actions(response, self.spec.horizon, request.windows)

    def _build_observation(self, inputs: dict[str, Array]) -> dict[str, Any]:
        policy_file = self._mapping.file
        observation: dict[str, Any] = {key: inputs[key][-1] for key in policy_file.inputs}
        for key, camera in policy_file.cameras.items():
            image = inputs[key][-1]
            container = observation.setdefault(camera.within, {}) if camera.within else observation
            container[key] = image.transpose(2, 0, 1) if camera.channels_first else image
        if policy_file.prompt:
            observation["prompt"] = policy_file.prompt
        return observation


class _OpenpiClient:
    """A `PolicyTransport` to an openpi server."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._finalizer: weakref.finalize[..., _OpenpiClient] | None = None

    @property
    def is_open(self) -> bool:
        return self._finalizer is not None and self._finalizer.alive

    def open(self) -> None:
        api_key = os.environ.get(_API_KEY_VARIABLE)
        try:
            connection_context = connect(
                self._address,
                additional_headers={"Authorization": f"Api-Key {api_key}"} if api_key else None,
                compression=None,
                proxy=None,
                open_timeout=_CONNECT_TIMEOUT_S,
                # The server does not reply to pings during inference.
                ping_interval=None,
                max_size=_MAX_RESPONSE_BYTES,
            )
            self._connection = ExitStack().enter_context(connection_context)
            self._finalizer = weakref.finalize(self, _shutdown_socket, self._connection.socket)
            self._connection.recv(_CONNECT_TIMEOUT_S)
        except (*_CONNECTION_ERRORS, ValueError) as error:
            self.close()
            raise PolicyFailedError(
                f"cannot connect to an openpi server at {self._address} ({error}). Start it, "
                "or correct the address."
            ) from error

    def send_request(self, request: dict[str, Any]) -> Floats:
        try:
            self._connection.send(msgpack.packb(request, default=_encode_array))
            response = self._connection.recv()
        except _CONNECTION_ERRORS as error:
            self.close()
            raise PolicyFailedError(
                "the connection to the server was lost. Check the server and the network."
            ) from error
        if isinstance(response, str):
            self.close()
            last_line = response.strip().rpartition("\n")[2]
            raise PolicyFailedError(
                f"the server raised {last_line:.500}. Check the policy file's keys and shapes "
                "against the server's input transform."
            )
        try:
            fields = msgpack.unpackb(response, object_hook=_decode_array)
            return np.asarray(fields["actions"], np.float64)
        except (ValueError, TypeError, LookupError) as error:
            raise PolicyFailedError(
                "the server's response has no array `actions`. Check its output transform."
            ) from error

    def close(self) -> None:
        if self._finalizer:
            self._finalizer()


def _shutdown_socket(tcp_socket: socket.socket) -> None:
    """Disconnect without the blocking close handshake. The library then closes the socket."""
    with suppress(OSError):
        tcp_socket.shutdown(socket.SHUT_RDWR)


def _encode_array(array: Array) -> dict[bytes, Any]:
    return {
        b"__ndarray__": True,
        b"data": array.tobytes(),
        b"dtype": array.dtype.str,
        b"shape": array.shape,
    }


def _decode_array(fields: dict[Any, Any]) -> Any:
    """Decode an array object. `frombuffer` rejects object dtypes, so nothing is unpickled."""
    if b"__ndarray__" not in fields:
        return fields
    return np.frombuffer(fields[b"data"], fields[b"dtype"]).reshape(fields[b"shape"])
