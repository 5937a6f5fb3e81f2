"""The reasons for which a run terminates."""

from typing import NamedTuple

from chronos_policy_ros.messages import StringEnum


class TerminationReason(StringEnum):
    """The values of `ExecutorStatus.reason`. docs/safety.md defines each hold."""

    NONE = ""
    STOPPED = "stopped"
    FINISHED = "finished"
    CANCELLED = "cancelled"
    NOT_ENABLED = "not_enabled"
    FORCE = "force"
    NOT_FOLLOWING = "not_following"
    POSE_JUMP = "pose_jump"
    STALE_SENSOR = "stale_sensor"
    FROZEN_SENSOR = "frozen_sensor"
    SERVER_LOST = "server_lost"
    BAD_ACTION = "bad_action"
    POLICY_FAILED = "policy_failed"
    POLICY_AHEAD = "policy_ahead"
    BAD_COMMAND = "bad_command"
    OPERATOR_LOST = "operator_lost"
    OPERATOR_AHEAD = "operator_ahead"
    TIMING_OUT_OF_RANGE = "timing_out_of_range"
    CONTROLLER_LOST = "controller_lost"
    SECOND_PUBLISHER = "second_publisher"
    CLIENT_LOST = "client_lost"
    CLOCK_STEP = "clock_step"
    EXECUTOR_STALLED = "executor_stalled"
    EXECUTOR_FAILED = "executor_failed"


NORMAL_REASONS = (
    TerminationReason.STOPPED,
    TerminationReason.FINISHED,
    TerminationReason.CANCELLED,
)
"""The reasons of a normal termination. Every other one results in a hold."""


class Termination(NamedTuple):
    reason: TerminationReason
    message: str
