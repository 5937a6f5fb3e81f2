"""The executor's `RunPolicy` action: one run, for a duration or until it is cancelled."""

import time
from typing import Any

from rclpy.action import ActionServer, CancelResponse

from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.execution.termination import Termination, TerminationReason
from chronos_policy_ros.ros.core.node_handle import NodeHandle
from chronos_policy_ros.ros.core.qos import make_qos_profile
from chronos_policy_ros.ros.core.typesupport import load_interface_type
from chronos_policy_ros.ros.executor.goal_client_watchdog import (
    GoalClientMonitor,
    get_participant_id,
)
from chronos_policy_ros.ros.executor.run_manager import RunManager

_POLL_PERIOD_S = 0.02
_FEEDBACK_PERIOD_S = 0.2
_CLIENT_LOST = Termination(
    TerminationReason.CLIENT_LOST, "The client that sent the goal has gone. Start it again."
)


class _ClientTrackingServer(ActionServer):  # type: ignore[misc]
    """Also records each goal's DDS participant, which rclpy does not expose."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.clients: dict[bytes, bytes | None] = {}
        super().__init__(*args, **kwargs)

    def take_data(self) -> Any:
        data = super().take_data()
        if "goal" in data:
            header, request = data["goal"]
            self.clients[bytes(request.goal_id.uuid)] = get_participant_id(header)
        return data


class RunPolicyServer:
    def __init__(self, connection: NodeHandle, runs: RunManager) -> None:
        self._connection = connection
        self._runs = runs
        self._action_type = load_interface_type("chronos_msgs/action/RunPolicy")
        self._server = _ClientTrackingServer(
            connection.node,
            self._action_type,
            "~/run_policy",
            self._execute_goal,
            callback_group=connection.callback_group,
            cancel_callback=lambda _: CancelResponse.ACCEPT,
        )
        # A separate feedback publisher, since the action's does not expose acknowledgements.
        self._feedback = connection.node.create_publisher(
            self._action_type.Impl.FeedbackMessage,
            "~/run_policy/_action/feedback",
            make_qos_profile(1),
        )

    def _execute_goal(self, goal: Any) -> Any:
        client = self._server.clients.pop(bytes(goal.goal_id.uuid), None)
        monitor = GoalClientMonitor(self._connection, self._feedback, client)
        try:
            run = self._runs.start(goal.request.speed)
        except ChronosError as error:
            goal.abort()
            return self._action_type.Result(reason="refused", message=str(error))
        termination = Termination(TerminationReason.CANCELLED, "The goal has failed.")
        try:
            termination = self._wait_for_termination(goal, run, monitor)
        finally:
            termination = self._runs.stop(termination, run)
        if termination.reason == TerminationReason.FINISHED:
            goal.succeed()
        elif termination.reason == TerminationReason.CANCELLED:
            goal.canceled()
        else:
            goal.abort()
        return self._action_type.Result(reason=termination.reason, message=termination.message)

    def _wait_for_termination(self, goal: Any, run: int, monitor: GoalClientMonitor) -> Termination:
        """Publish feedback until the goal or the run ends."""
        start_s = time.monotonic()
        duration_s = goal.request.duration_s
        feedback_due_s = 0.0
        while self._runs.is_running(run):
            elapsed_s = time.monotonic() - start_s
            if goal.is_cancel_requested:
                return Termination(TerminationReason.CANCELLED, "Cancelled on request.")
            if duration_s != 0 and not elapsed_s < duration_s:
                break
            if elapsed_s >= feedback_due_s:
                if monitor.is_client_lost():
                    return _CLIENT_LOST
                feedback_due_s = elapsed_s + _FEEDBACK_PERIOD_S
                feedback = self._action_type.Feedback(elapsed_s=elapsed_s)
                self._feedback.publish(
                    self._action_type.Impl.FeedbackMessage(goal_id=goal.goal_id, feedback=feedback)
                )
            time.sleep(_POLL_PERIOD_S)
        return Termination(TerminationReason.FINISHED, "The goal's `duration_s` has elapsed.")
