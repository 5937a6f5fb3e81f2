"""The functions that `bench loop` starts in LeRobot's interpreter."""

import json
import logging
import time
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from chronos_policy_ros.benchmarks.lerobot_latency.peer import BridgeClient, PeerConfig
from chronos_policy_ros.runtime.adapters.worker.server import enable_parent_death_pipe
from chronos_policy_ros.timing.conditions import (
    NO_INJECTION,
    TimingInjector,
    parse_timing_condition,
)
from chronos_policy_ros.timing.units import SECOND


def run(socket_fd: str, parent_death_fd: str, role: str, setup_json: str) -> None:
    """Run LeRobot's server if `role` is "server", and otherwise its client."""
    import torch

    enable_parent_death_pipe(int(parent_death_fd))
    setup = PeerConfig(*json.loads(setup_json))
    logging.disable(logging.WARNING)
    torch.set_num_threads(setup.threads)
    from chronos_policy_ros.benchmarks.lerobot_latency import zenoh_transport

    if role == "server":
        _patch_predict_with_timing(setup.policy_type, setup.model_log, setup.timing)
        zenoh_transport.serve(setup)
    else:
        zenoh_transport.run_client(setup, BridgeClient(int(socket_fd), setup.waits_for_frames))


def run_timed_worker(
    policy_type: str, model_log: str, _start: str, function: str, *arguments: str
) -> None:
    """Run our own worker's `function`, with the same inference timing as LeRobot's server."""
    _patch_predict_with_timing(policy_type, model_log, NO_INJECTION)
    resolve_name(function)(*arguments)


def _patch_predict_with_timing(policy_type: str, model_log: str, timing: str) -> None:
    """Make each prediction log its start and end time, then sleep for any injected delay."""
    from lerobot.policies.factory import get_policy_class

    policy_class = get_policy_class(policy_type)
    predict = policy_class.predict_action_chunk
    injector = (
        None if timing == NO_INJECTION else TimingInjector(parse_timing_condition(timing), {}, 0)
    )
    log = Path(model_log).open("w", buffering=1)  # noqa: SIM115 - as long as the process lives

    def predict_timed(*arguments: Any, **keywords: Any) -> Any:
        start_ns = time.time_ns()
        chunk = predict(*arguments, **keywords).cpu()
        log.write(f"{start_ns} {time.time_ns()}\n")
        if injector:
            time.sleep(injector.sample_inference_delay_ns(step_ns=1) / SECOND)
        return chunk

    policy_class.predict_action_chunk = predict_timed
