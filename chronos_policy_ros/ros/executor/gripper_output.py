"""Delivery of width commands to a gripper during one run."""

import threading
import time
from collections.abc import Mapping
from functools import reduce
from typing import Any

from rclpy.action import ActionClient

from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.execution.grippers.base import ActionGripper, GripperGoal, TopicGripper
from chronos_policy_ros.polling import wait_until
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.introspection.service_calls import (
    require_interface_type,
    wait_for_result,
)

_INTERVAL_S = 0.05
_ATTEMPT_COUNT = 3
_MOTION_TIMEOUT_S = 10.0
_STATUS_SUCCEEDED = 4  # action_msgs/GoalStatus


class GripperSender:
    """Delivers the newest width on a thread, so that the executor's tick never blocks."""

    def __init__(self) -> None:
        self.error: str | None = None
        self.delivered_width: float | None = None
        """Of the goal that the gripper has or is being sent. None if `send` queues nothing."""
        self._width: float | None = None
        self._wake = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def send(self, width: float) -> None:
        self._width = width
        self._wake.set()

    def cancel_pending(self) -> None:
        """Drop the queued width, with its retries and repeats. Never blocks."""
        self._width = None

    def close(self) -> None:
        """Block until the newest width has been delivered or cancelled."""
        self._closing = True
        self._wake.set()
        self._thread.join()

    def _run(self) -> None:
        closing = False
        while not closing and not self.error:
            self._wake.wait()
            self._wake.clear()
            closing = self._closing
            try:
                self._deliver_width()
            # Any exception that ends this thread must also end the run.
            except Exception as error:
                self.error = f"the gripper cannot be commanded: {error!r}"

    def _deliver_width(self) -> None:
        raise NotImplementedError


class TopicSender(GripperSender):
    """Publishes each width immediately and, if `repeat` is set, twice more.

    Best-effort subscribers, such as ros2_controllers', request no retransmission.
    """

    def __init__(self, gripper: TopicGripper, publisher: Any, *, repeat: bool) -> None:
        self._gripper, self._publisher, self._repeat = gripper, publisher, repeat
        self._lock = threading.Lock()
        self._remaining_repeats = 0
        super().__init__()

    def send(self, width: float) -> None:
        with self._lock:
            self._publisher.publish(self._gripper.serialize_width(width))
            if self._repeat:
                self._remaining_repeats = _ATTEMPT_COUNT - 1
                super().send(width)

    def _deliver_width(self) -> None:
        while self._remaining_repeats:
            time.sleep(_INTERVAL_S)
            with self._lock:
                if (width := self._width) is not None:
                    self._publisher.publish(self._gripper.serialize_width(width))
                self._remaining_repeats -= 1


class ActionSender(GripperSender):
    """Keeps at most one goal in progress, and queues only the newest width behind it."""

    def __init__(self, gripper: ActionGripper, clients: Mapping[str, "GoalClient"]) -> None:
        self._gripper, self._clients = gripper, clients
        self._active_goal: GripperGoal | None = None
        super().__init__()

    def _deliver_width(self) -> None:
        for _ in range(_ATTEMPT_COUNT):
            if (width := self._width) is None:
                return
            goal = self._gripper.make_goal(width)
            previous_width, self.delivered_width = self.delivered_width, width
            if goal == self._active_goal:
                return
            error = self._execute_goal(goal)
            self._active_goal = None if error else goal
            self.delivered_width = previous_width if error else width
            time.sleep(_INTERVAL_S)
            if not error:
                return
        self.error = f"{goal.action} {error}. Check the gripper's log."

    def _execute_goal(self, goal: GripperGoal) -> str | None:
        """Send `goal` and return the error, or None on success."""
        handle = wait_for_result(self._clients[goal.action].send(goal, self._gripper))
        if handle is None:
            return "does not answer"
        if not handle.accepted:
            return "rejects its goals"
        if self._gripper.preempts:
            return None
        result = wait_for_result(handle.get_result_async(), _MOTION_TIMEOUT_S)
        if result is None or result.status != _STATUS_SUCCEEDED:
            return "does not reach its goals"
        return None


class GoalClient:
    def __init__(self, connection: NodeHandle, action: str, type_name: str) -> None:
        self._action, self._type = action, require_interface_type(type_name, action)
        self._client = ActionClient(
            connection.node, self._type, action, callback_group=connection.callback_group
        )
        connection.spin()

    def wait_for_server(self) -> None:
        if not wait_until(self._client.server_is_ready):
            raise ChronosError(f"{self._action} does not answer. Restart the gripper.")

    def send(self, goal: GripperGoal, gripper: ActionGripper) -> Any:
        """Send `goal` and return a future of its handle."""
        message = self._type.Goal()
        for path, value in goal.fields.items():
            *parents, field = path.split(".")
            setattr(reduce(getattr, parents, message), field, value)
        # rclpy retains a feedback callback until the goal's result is fetched.
        if gripper.preempts:
            return self._client.send_goal_async(message)
        return self._client.send_goal_async(
            message, lambda reply: gripper.on_feedback(reply.feedback)
        )
