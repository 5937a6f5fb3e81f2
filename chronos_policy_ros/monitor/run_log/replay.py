"""Recomputation of the requests in a run log."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.geometry.actions import ActionSpace
from chronos_policy_ros.geometry.poses import align_quaternion_signs
from chronos_policy_ros.messages import ActionChunk, ModelInput, ServerStatus
from chronos_policy_ros.monitor.run_log.reader import RunLog
from chronos_policy_ros.runtime.factory import open_policy
from chronos_policy_ros.runtime.policy import PolicyRequest
from chronos_policy_ros.runtime.policy_runner import PolicyRunner
from chronos_policy_ros.runtime.serving.input_log import restore_request
from chronos_policy_ros.timing.lag_estimation import Signal


class ReplayResult(NamedTuple):
    """The error of recomputed actions against recorded ones at equal times, in action units."""

    requests: int
    max_error: float
    mean_error: float


def replay_run_log(path: Path, model: Path | None = None, delay_ns: int = 0) -> ReplayResult:
    """Recompute each chunk with the logged model or `model`, adding `delay_ns` to start delays."""
    run_log = RunLog(path)
    server = next(run_log.read_messages([ServerStatus]), None)
    if not isinstance(server, ServerStatus):
        raise run_log.no_run_error
    load_policy = cache(lambda name: open_policy(model or Path(name), run_log.robot))
    recorded: dict[int, Signal] = {}
    computed: dict[int, Signal] = {}
    run = None
    max_error = 0.0
    mean_errors = []
    for message in run_log.read_messages([ActionChunk, ModelInput, ServerStatus]):
        if isinstance(message, ServerStatus):
            server = message
        elif isinstance(message, ActionChunk):
            recorded[message.request_ns] = Signal(message.times_ns, message.rows)
        elif isinstance(message, ModelInput):
            if message.run != run:
                run = message.run
                # A model may have been swapped between two runs of one bag.
                policy = load_policy(server.model)
                spec, runner = policy.spec, PolicyRunner(policy)
                runner.clear_history()
                runner.set_speed(message.speed)
            request = restore_request(message, run_log.robot.streams, spec, runner.histories)
            if request:
                request = _delay_request(request, delay_ns)
                offsets_ns = runner.action_period_ns * np.arange(spec.horizon)
                times_ns = request.first_action_ns + offsets_ns
                computed[message.request_ns] = Signal(times_ns, runner.predict_actions(request))
        for request_ns in sorted(computed.keys() & recorded.keys()):
            errors = _compare(spec.action_space, recorded.pop(request_ns), computed.pop(request_ns))
            max_error = max(max_error, float(errors.max()))
            mean_errors.append(float(errors.mean()))
    if not mean_errors:
        raise run_log.no_run_error
    return ReplayResult(len(mean_errors), max_error, float(np.mean(mean_errors)))


def _delay_request(request: PolicyRequest, delay_ns: int) -> PolicyRequest:
    """Shift the first action by `delay_ns`, and drop the prefix, which no longer aligns."""
    if not delay_ns:
        return request
    return request._replace(first_action_ns=request.first_action_ns + delay_ns, prefix=None)


def _compare(space: ActionSpace, recorded: Signal, computed: Signal) -> Floats:
    computed = computed.slice_time(recorded.times_ns[0], recorded.times_ns[-1] + 1)
    if not len(computed.times_ns):
        raise ChronosError("With that delay the chunks do not overlap. Choose a shorter one.")
    stacked = np.concatenate([recorded.values, computed.values])
    for arm, part in space.split(stacked):
        for columns in arm.quaternion_slices:
            part[:, columns] = align_quaternion_signs(part[:, columns])
    expected, actual = np.split(stacked, [len(recorded.values)])
    expected = Signal(recorded.times_ns, expected).interpolate(computed.times_ns)
    # A value that is NaN in both chunks counts as reproduced.
    errors: Floats = np.where(np.isnan(expected) & np.isnan(actual), 0, np.abs(actual - expected))
    return np.nan_to_num(errors, nan=float(np.finfo(np.float32).max))
