"""Connects LeRobot's server and client to the simulated arm, for `bench loop`.

They do not use ROS, so this forwards the samples that our stack would get, and their commands.
"""

import json
import math
import os
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil

from chronos_policy_ros import serialization
from chronos_policy_ros.array_types import Array
from chronos_policy_ros.benchmarks.lerobot_latency import entry_points, peer
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.messages import Outcome
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.core.subscriptions import StreamSubscription, TypedSubscription
from chronos_policy_ros.runtime.adapters.feature_mapping import RobotMapping
from chronos_policy_ros.runtime.adapters.supervisor import LOAD_TIMEOUT_S
from chronos_policy_ros.runtime.adapters.worker.protocol import Packet
from chronos_policy_ros.runtime.adapters.worker_client import spawn_worker
from chronos_policy_ros.runtime.policy import PolicySpec
from chronos_policy_ros.runtime.serving.observation_buffer import ObservationBuffer
from chronos_policy_ros.sensors.reader import StreamReader
from chronos_policy_ros.sim import drivers
from chronos_policy_ros.timing.conditions import (
    NO_INJECTION,
    TimingInjector,
    parse_timing_condition,
)
from chronos_policy_ros.timing.history import SampleWindow, get_newest_capture_ns
from chronos_policy_ros.timing.units import MS

_WARMUP_CHUNK_COUNT = 10


class LeRobotBridge(ExitStack):
    """Closing the bridge terminates LeRobot's processes."""

    def __init__(
        self, connection: NodeHandle, robot: Robot, mapping: RobotMapping, spec: PolicySpec
    ) -> None:
        super().__init__()
        self._connection, self._mapping, self._spec = connection, mapping, spec
        self._streams = {name: robot.streams[name] for name in spec.streams}
        self._subscriptions = {
            StreamReader(name, stream): StreamSubscription(connection, stream)
            for name, stream in self._streams.items()
        }
        self._outcomes = TypedSubscription(connection, Outcome)
        connection.get_client("sim/reset", "chronos_msgs/srv/Reset")
        self._pose_publisher = connection.create_publisher(drivers.TARGET_POSE, serialization.POSE)
        self._width_publisher = connection.create_publisher(
            drivers.TARGET_GRIPPER, serialization.WIDTH
        )
        self._windows: dict[str, SampleWindow] = {}
        self._processes: list[subprocess.Popen[bytes]] = []
        self._socket, self._peer_socket = map(self.enter_context, socket.socketpair())
        self._episode_start_ns = math.inf
        self._sent_ns: dict[tuple[int, int], int] = {}
        """The time of each chunk's first command, keyed by its capture time and request time."""
        self.followed_ns: list[tuple[int, int, int]] = []
        """(capture, request, first command) times of the chunks executed during an episode."""

    def start(self, python: str, setup: peer.PeerConfig, directory: Path) -> None:
        """Start both processes and wait for the warm-up chunks. They log into `directory`."""
        injector = None
        if setup.timing != NO_INJECTION:
            modalities = {name: stream.modality for name, stream in self._streams.items()}
            injector = TimingInjector(parse_timing_condition(setup.timing), modalities, 0)
        self._observations = ObservationBuffer(self._spec, self._streams, injector)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            setup = setup._replace(port=probe.getsockname()[1])

        def start_process(role: str) -> None:
            function, socket_fd = f"{entry_points.__name__}:run", self._peer_socket.fileno()
            process, parent_death_fd = spawn_worker(
                python,
                function,
                role,
                json.dumps(setup),
                inherited_fd=socket_fd,
                working_directory=directory,
            )
            self._processes.append(process)
            self.callback(process.wait)
            self.callback(os.close, parent_death_fd)

        start_process("server")
        server = psutil.Process(self._processes[0].pid)
        self._wait_until(
            lambda: any(
                endpoint.laddr.port == setup.port for endpoint in server.net_connections("tcp")
            )
        )
        start_process("client")
        self._peer_socket.close()
        threading.Thread(target=self._forward_commands, daemon=True).start()
        self._wait_until(lambda: len(self._sent_ns) > _WARMUP_CHUNK_COUNT)

    def run_episode(self, seed: int) -> Outcome:
        """Run one episode. Commands predicted from images older than the reset are dropped."""
        self._connection.call("sim/reset", seed=seed)
        self._episode_start_ns = time.time_ns()
        outcomes: list[Outcome] = []

        def has_outcome() -> bool:
            outcomes.extend(
                outcome for outcome, _ in self._outcomes.take_messages() if outcome.seed == seed
            )
            return bool(outcomes)

        self._wait_until(has_outcome)
        self._episode_start_ns = math.inf
        return outcomes[0]

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        deadline_s = time.monotonic() + LOAD_TIMEOUT_S
        while not condition():
            if time.monotonic() > deadline_s or any(
                process.poll() is not None for process in self._processes
            ):
                raise ChronosError(
                    "LeRobot's server or client exited, or did not respond within "
                    f"{LOAD_TIMEOUT_S} s. Read its output. It needs LeRobot 0.7 or newer with the "
                    "extra `remote`."
                )
            if len(self._processes) < 2:
                time.sleep(0.1)
            else:
                self._forward_samples()

    def _forward_samples(self) -> None:
        parts = [
            part
            for subscription in self._subscriptions.values()
            for part in subscription.subscriptions
        ]
        self._connection.wait(parts, 2 * MS if self._observations.due_ns else 20 * MS)
        self._changed = False
        for reader, subscription in self._subscriptions.items():
            for data, arrival_ns, topic in subscription.take():
                if sample := reader.read_serialized(data, arrival_ns, topic):
                    arguments = reader.name, sample.capture_ns, sample.value, arrival_ns
                    if ready := self._observations.add_sample(*arguments):
                        self._store_sample(*ready)
        for ready in self._observations.pop_due_samples(time.time_ns()):
            self._store_sample(*ready)
        if self._changed and len(self._windows) == len(self._streams):
            fields = {"capture_ns": int(get_newest_capture_ns(self._windows, self._spec.cameras))}
            # If the client has exited, `_wait_until` reports it.
            with suppress(ConnectionError):
                self._socket.sendall(
                    Packet(fields, self._mapping.make_inputs(self._windows)).encode()
                )

    def _store_sample(self, stream: str, capture_ns: int, value: Array, arrival_ns: int) -> None:
        if stream not in self._windows or capture_ns > self._windows[stream].capture_ns[-1]:
            self._windows[stream] = SampleWindow(
                np.array([capture_ns]), np.ones(1, bool), value[None]
            )
            self._changed = True

    def _forward_commands(self) -> None:
        with suppress(EOFError, OSError), self._socket.makefile("rb") as file:
            while True:
                times_ns, arrays = Packet.read(file)
                source_ns = times_ns["capture_ns"], times_ns["request_ns"]
                is_first = source_ns not in self._sent_ns
                self._sent_ns.setdefault(source_ns, times_ns["sent_ns"])
                if times_ns["capture_ns"] < self._episode_start_ns:
                    continue
                (action,) = self._mapping.to_robot_actions(arrays["action"][None], 1, {})
                pose = serialization.make_pose_message(time.time_ns(), drivers.FRAME_ID, action[:7])
                self._pose_publisher.publish(serialization.serialize(pose))
                self._width_publisher.publish(
                    serialization.serialize(serialization.make_width_message(action[7]))
                )
                if is_first:
                    self.followed_ns.append((*source_ns, times_ns["sent_ns"]))
