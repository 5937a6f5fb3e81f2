"""The simulated robot's node. It runs on the wall clock and never waits for the policy."""

import queue
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from chronos_policy_ros import serialization
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.data.decoding.episode_markers import MARKER_TOPIC, MARKER_TYPE
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.messages import Outcome, Stiffness, get_type_name, unpack
from chronos_policy_ros.ros.bringup.processes import NodeOptions
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.core.qos import make_qos_profile
from chronos_policy_ros.ros.core.subscriptions import PollingSubscription
from chronos_policy_ros.ros.core.typesupport import load_interface_type
from chronos_policy_ros.sensors.decoding import decode_pose
from chronos_policy_ros.serialization import FLOAT_ARRAY, POSE
from chronos_policy_ros.sim import drivers
from chronos_policy_ros.sim.config import CAMERA_TOPIC, DEFAULT_LOOK, SimConfig, validate_look
from chronos_policy_ros.sim.scripted_operator import PERIOD_NS, HumanLikeOperator
from chronos_policy_ros.sim.tasks.registry import get_simulator
from chronos_policy_ros.sim.world import STEP_NS
from chronos_policy_ros.timing.units import MS, SECOND, to_ns

# Beyond this lag behind the wall clock, the simulation skips ahead instead of catching up.
_MAX_LAG_NS = 100 * MS
# Beyond this lag, camera frames are skipped to catch up, for at most `_MAX_FRAME_GAP_NS`.
_FRAME_SKIP_LAG_NS = 20 * MS
_MAX_FRAME_GAP_NS = 80 * MS
# The reset service responds once the new state has been published for this long.
_SETTLE_NS = 20 * MS
_EPISODE_GAP_NS = SECOND
_CONFIRM_POSE = "executor/confirm_pose"


class SimNode:
    def __init__(
        self, connection: NodeHandle, task: str, sim_config: SimConfig, look: str, seed: int
    ) -> None:
        self._connection, self._sim_config = connection, sim_config
        self.world, self._drivers = get_simulator(task, sim_config, look)
        self._drivers.reset(seed)
        self._publishers = {
            topic: connection.create_publisher(connection.resolve_name(topic), message_type)
            for topic, message_type in self._drivers.sensor_types.items()
        }
        commands = {
            drivers.TARGET_POSE: POSE,
            drivers.TARGET_JOINTS: FLOAT_ARRAY,
            drivers.TARGET_GRIPPER: serialization.WIDTH,
            drivers.TARGET_STIFFNESS: get_type_name(Stiffness),
        }
        self._subscriptions = {
            topic: PollingSubscription(
                connection, connection.resolve_name(topic), message_type, make_qos_profile(100)
            )
            for topic, message_type in commands.items()
        }
        self._commands: dict[str, deque[tuple[bytes, int]]] = {topic: deque() for topic in commands}
        self._delayed_frames: deque[tuple[int, bytes]] = deque()
        self._resets: queue.SimpleQueue[tuple[int, threading.Event]] = queue.SimpleQueue()
        self._settling: threading.Event | None = None
        self._is_outcome_published = True
        # The sensors' clock is not affected by resets.
        self._sensor_clock_ns, self.now_ns = 0, time.time_ns()
        self._frame_ns = 0
        self._reset_s = time.monotonic()
        connection.create_typed_publisher(Outcome)
        reset, group = load_interface_type("chronos_msgs/srv/Reset"), connection.callback_group
        connection.node.create_service(reset, "~/reset", self._on_reset, callback_group=group)
        connection.get_client(_CONFIRM_POSE)
        connection.spin()

    def iter_steps(self) -> Iterator[None]:
        """Run the simulation in real time, and yield before each physics step."""
        sim_config = self._sim_config
        while not self._connection.stopping.is_set():
            wake_ns = self._sensor_clock_ns + STEP_NS
            while not any(
                sim_config.is_capture_due(topic, wake_ns, STEP_NS) for topic in self._publishers
            ):
                wake_ns += STEP_NS
            wait_ns = self.now_ns + wake_ns - self._sensor_clock_ns - time.time_ns()
            if not -_MAX_LAG_NS < wait_ns < 2 * SECOND:
                self.now_ns, wait_ns = self.now_ns - wait_ns, 0
            self._sleep_until(time.time_ns() + wait_ns)
            for topic, subscription in self._subscriptions.items():
                self._commands[topic] += subscription.take()
            while self._sensor_clock_ns < wake_ns:
                yield
                self._apply_commands(self.now_ns - to_ns(sim_config.actuation_delay_s))
                self.world.step()
                self._sensor_clock_ns += STEP_NS
                self.now_ns += STEP_NS
            self._publish_sensors()
            self._update_episode_state()

    def _sleep_until(self, until_ns: int) -> None:
        while self._delayed_frames and self._delayed_frames[0][0] <= until_ns:
            due_ns, data = self._delayed_frames.popleft()
            time.sleep(max(due_ns - time.time_ns(), 0) / SECOND)
            self._publishers[CAMERA_TOPIC].publish(data)
        time.sleep(max(until_ns - time.time_ns(), 0) / SECOND)

    def _apply_commands(self, until_ns: int) -> None:
        arm = self.world.arm
        for topic, pending in self._commands.items():
            data = None
            while pending and pending[0][1] <= until_ns:
                data, _ = pending.popleft()
            if data is None:
                continue
            if topic == drivers.TARGET_POSE:
                arm.target = decode_pose(serialization.deserialize(data, POSE))
            elif topic == drivers.TARGET_JOINTS:
                arm.target = serialization.deserialize(data, FLOAT_ARRAY).data.copy()
            elif topic == drivers.TARGET_GRIPPER:
                arm.set_gripper_width(serialization.deserialize(data, serialization.WIDTH).data)
            else:
                arm.stiffness = unpack(Stiffness, data).translation_n_per_m.reshape(3, 3)

    def _publish_sensors(self) -> None:
        sim_config = self._sim_config
        is_lagging = time.time_ns() - self.now_ns > _FRAME_SKIP_LAG_NS
        for topic, publisher in self._publishers.items():
            if not sim_config.is_capture_due(topic, self._sensor_clock_ns, STEP_NS):
                continue
            if topic == CAMERA_TOPIC:
                if is_lagging and abs(self.now_ns - self._frame_ns) < _MAX_FRAME_GAP_NS:
                    continue
                self._frame_ns = self.now_ns
            message = self._drivers.make_message(
                topic, self.now_ns + sim_config.get_stamp_bias_ns(topic)
            )
            data = serialization.serialize(message)
            if sim_config.get_delay_ns(topic):
                self._delayed_frames.append((self.now_ns + sim_config.get_delay_ns(topic), data))
            else:
                publisher.publish(data)

    def _update_episode_state(self) -> None:
        world = self.world
        if world.outcome and not self._is_outcome_published:
            duration_s = world.time_ns / SECOND
            factor = duration_s / (time.monotonic() - self._reset_s)
            outcome = world.outcome._replace(real_time_factor=factor, duration_s=duration_s)
            self._connection.publish(outcome)
            self._is_outcome_published = True
        if self._settling and world.time_ns >= _SETTLE_NS:
            self._settling.set()
            self._settling = None
        if not self._settling and not self._resets.empty():
            seed, self._settling = self._resets.get()
            self.reset(seed)

    def reset(self, seed: int) -> None:
        self._is_outcome_published, self._reset_s = False, time.monotonic()
        self._drivers.reset(seed)
        for topic, subscription in self._subscriptions.items():
            list(subscription.take())
            self._commands[topic].clear()

    def _on_reset(self, request: Any, response: Any) -> Any:
        settled = threading.Event()
        self._resets.put((abs(request.seed), settled))
        settled.wait(5)
        # The arm has been teleported, which an executor would take for a sensor fault.
        if self._connection.get_client(_CONFIRM_POSE).service_is_ready():
            with suppress(ChronosError):
                self._connection.call(_CONFIRM_POSE, timeout_s=2)
        return response


def _run_demonstrations(
    connection: NodeHandle, node: SimNode, steps: Iterator[None], options: NodeOptions
) -> None:
    """Wait for a recorder, then teleoperate `options.episodes` successful, marked episodes."""
    robot = load_robot(options.config)
    markers = connection.create_publisher(connection.resolve_name(MARKER_TOPIC), MARKER_TYPE)
    topics = {drivers.TARGET_POSE: POSE, drivers.TARGET_GRIPPER: serialization.WIDTH}
    publishers = {
        topic: connection.create_publisher(connection.resolve_name(topic), message_type)
        for topic, message_type in topics.items()
    }

    def pause() -> None:
        for _ in zip(range(_EPISODE_GAP_NS // STEP_NS), steps, strict=False):
            pass

    def publish_markers(*names: str) -> None:
        for marker in names:
            markers.publish(serialization.serialize(serialization.make_string_message(marker)))

    # Delayed frames from before the reset keep arriving until `start_ns`.
    start_ns = _SETTLE_NS + to_ns(SimConfig.parse(options.rig).camera_delay_s) // STEP_NS * STEP_NS
    success_count, seed = 0, options.seed
    while success_count < options.episodes and not connection.stopping.is_set():
        has_recorder = markers.get_subscription_count()
        pause()
        if not has_recorder:
            continue
        operator = HumanLikeOperator(options.task, node.world, robot, seed, 0)
        for _ in steps:
            if node.world.time_ns == start_ns:
                publish_markers("start")
            if operator.done:
                break
            if node.world.time_ns % PERIOD_NS:
                continue
            for topic, message in operator.compute_commands(node.now_ns):
                publishers[topic].publish(serialization.serialize(message))
        success = bool(node.world.outcome and node.world.outcome.success)
        publish_markers(*(("success", "stop") if success else ("discard",)))
        success_count, seed = success_count + success, seed + 1
    pause()
    for publisher in publishers.values():
        connection.node.destroy_publisher(publisher)


def main(connection: NodeHandle, options: NodeOptions) -> None:
    look = options.look or DEFAULT_LOOK
    validate_look(look, demonstrating=bool(options.episodes))
    node = SimNode(connection, options.task, SimConfig.parse(options.rig), look, options.seed)
    steps = node.iter_steps()
    if options.episodes:
        _run_demonstrations(connection, node, steps, options)
    for _ in steps:
        pass
