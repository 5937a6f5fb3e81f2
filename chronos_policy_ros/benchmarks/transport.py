"""Benchmarks of the nodes against plain rclpy, with synthetic drivers in a sandbox."""

import multiprocessing
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from chronos_policy_ros import serialization
from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.benchmarks.fixtures import (
    copy_without_view_checks,
    write_benchmark_robot_file,
)
from chronos_policy_ros.benchmarks.result import BenchmarkResult
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.messages import (
    ActionChunk,
    ChunkReport,
    ExecutorState,
    ExecutorStatus,
    Samples,
    decode_samples,
)
from chronos_policy_ros.monitor.telemetry import TELEMETRY_TYPES, Telemetry
from chronos_policy_ros.parallel import terminate_with_parent
from chronos_policy_ros.ros.bringup.process_manager import ProcessManager
from chronos_policy_ros.ros.bringup.processes import (
    NodeOptions,
    NodeProcess,
    list_deployment_processes,
)
from chronos_policy_ros.ros.client.startup import make_poller, wait_until_ready
from chronos_policy_ros.ros.core.node_handle import IMAGE_SAMPLES_TOPIC, NodeHandle
from chronos_policy_ros.ros.core.qos import make_qos_profile
from chronos_policy_ros.ros.core.subscriptions import PollingSubscription, TypedSubscription
from chronos_policy_ros.runtime.backends.base import run_case
from chronos_policy_ros.runtime.bundle.bundle import Bundle
from chronos_policy_ros.runtime.factory import load_backend, open_policy
from chronos_policy_ros.runtime.server import Server
from chronos_policy_ros.serialization import POSE
from chronos_policy_ros.sim.config import get_task_model, get_task_robot_file
from chronos_policy_ros.sim.nodes.baseline import TOPIC
from chronos_policy_ros.sim.nodes.synthetic_drivers import SEQUENCE_MODULUS
from chronos_policy_ros.sim.processes import make_sim_options, make_sim_process, make_sim_processes
from chronos_policy_ros.timing.units import MS

_RESTART_TIMEOUT_S = 60


def _poll_for(seconds: float, poll: Callable[[], object], period_s: float = 0.05) -> None:
    end_s = time.monotonic() + seconds
    while time.monotonic() < end_s:
        time.sleep(period_s)
        poll()


def _get_cpu_times_s(pids: Sequence[int]) -> Floats:
    """Return the CPU time that each process has used."""
    times = [psutil.Process(pid).cpu_times() for pid in pids]
    return np.array([cpu_times.user + cpu_times.system for cpu_times in times])


def benchmark_ingest(seconds: int) -> BenchmarkResult:
    """Measure CPU time per force sample. Ours is the sensor node's plus the server's at 30 Hz."""
    options = NodeOptions(config=get_task_robot_file("pivoting"), streams="wrench")
    robot = load_robot(options.config)
    server = Server(robot, open_policy(get_task_model("pivoting"), robot))
    counts = []
    listener = make_sim_process("baseline", NodeOptions(config=options.config, streams="listener"))
    with (
        ProcessManager(
            [
                make_sim_process("synthetic_drivers", options),
                NodeProcess("sensors", options),
                listener,
            ]
        ) as stack,
        NodeHandle("bench") as connection,
    ):
        subscription = TypedSubscription(connection, Samples)

        def forward_samples() -> None:
            for samples, arrival_ns in subscription.take_messages():
                values = decode_samples(samples, robot.streams["wrench"])
                for capture_ns, value in zip(samples.capture_ns.tolist(), values, strict=True):
                    server.add_sample("wrench", capture_ns, value, arrival_ns)
                counts.append(len(values))

        while sum(counts) < 2000:
            stack.check()
            _poll_for(0.1, forward_samples)
        pids = os.getpid(), stack.running["sensors"].pid, stack.running["baseline"].pid
        counts.clear()
        before_s = _get_cpu_times_s(pids)
        _poll_for(seconds, forward_samples, 1 / 30)
        used_s = _get_cpu_times_s(pids) - before_s
    server_us, sensor_us, baseline_us = (1e6 * used_s / sum(counts)).tolist()
    details = {
        "sensor_node_us": round(sensor_us, 1),
        "server_us": round(server_us, 1),
        "samples": sum(counts),
    }
    return BenchmarkResult(server_us + sensor_us, baseline_us, "µs of CPU per sample", details)


class _BenchmarkStack(NamedTuple):
    stack: ProcessManager
    connection: NodeHandle
    telemetry: Telemetry
    poll: Callable[[], None]


@contextmanager
def _start_stack(
    model: Path | None, baseline: str = "", *, max_length: int | None = None
) -> Iterator[_BenchmarkStack]:
    """Start the whole stack and a run. Without `baseline`, add force and a second camera."""
    with tempfile.TemporaryDirectory() as directory:
        config = write_benchmark_robot_file(Path(directory), lean=bool(baseline))
        model = copy_without_view_checks(model or get_task_model("conveyor"), Path(directory))
        options = NodeOptions(config=config, model=model, out=Path(directory, "run_log"))
        streams = ",".join(load_robot(config).streams)
        nodes = [make_sim_process("synthetic_drivers", NodeOptions(config=config, streams=streams))]
        if baseline:
            nodes.append(make_sim_process("baseline", NodeOptions(config=config, streams=baseline)))
        with (
            ProcessManager([*nodes, *list_deployment_processes(options)]) as stack,
            NodeHandle("_bench") as connection,
        ):
            telemetry = Telemetry(max_length)
            poll_stack = make_poller(connection, stack, telemetry, TELEMETRY_TYPES)

            def poll() -> None:
                poll_stack()
                if telemetry.executor and telemetry.executor.state == ExecutorState.HOLD:
                    raise ChronosError(
                        f"A hold has ended the benchmark. {telemetry.format_headline()}"
                    )

            wait_until_ready(connection, poll)
            _poll_for(2, poll)
            connection.call("executor/start")
            _poll_for(1, poll)
            yield _BenchmarkStack(stack, connection, telemetry, poll)


def _run_inference_load() -> None:
    terminate_with_parent()
    bundle = Bundle.open(get_task_model("conveyor"))
    backend = load_backend(bundle, "cpu", 1)
    cases = bundle.load_cases()
    while True:
        run_case(backend, cases, 0)


def benchmark_streaming(model: Path | None, seconds: int) -> BenchmarkResult:
    """Measure the jitter under CPU load: the deviation of the target period from 2 ms."""
    context = multiprocessing.get_context("spawn")
    loads = [
        context.Process(target=_run_inference_load, daemon=True) for _ in os.sched_getaffinity(0)
    ]
    with _start_stack(model, "timer") as (stack, connection, _, poll):
        subscriptions = [
            PollingSubscription(connection, topic, POSE, make_qos_profile(2000))
            for topic in ("target_pose", TOPIC)
        ]
        sent_ns: list[list[int]] = [[], []]

        def collect_messages() -> None:
            poll()
            for subscription, times_ns in zip(subscriptions, sent_ns, strict=True):
                times_ns += (time_ns for _, time_ns in subscription.take("source_timestamp"))

        for load in loads:
            load.start()
        _poll_for(5, collect_messages)
        for times_ns in sent_ns:
            times_ns.clear()
        _poll_for(seconds, collect_messages)
        for load in loads:
            load.terminate()
        real_time = os.sched_getscheduler(stack.running["executor"].pid) & os.SCHED_FIFO
    ours, baseline = (
        np.percentile(np.abs(np.diff(times_ns) / MS - 2), (50, 99, 100)).tolist()
        for times_ns in sent_ns
    )
    details = {
        "real_time_priority": bool(real_time),
        "ours_p50_p99_max": ours,
        "baseline_p50_p99_max": baseline,
    }
    return BenchmarkResult(ours[1], baseline[1], "ms of jitter, p99", details)


def benchmark_overhead(model: Path | None, seconds: int) -> BenchmarkResult:
    """Measure image arrival to first target, minus inference. The baseline is one ROS hop."""
    with _start_stack(model, "hop") as (stack, connection, telemetry, poll):
        hops = PollingSubscription(
            connection, TOPIC, serialization.WIDTH, make_qos_profile(100_000)
        )
        telemetry.requests.clear()
        list(hops.take())
        pids = [process.pid for process in stack.running.values()]
        before_s, start_s = _get_cpu_times_s(pids), time.monotonic()
        _poll_for(seconds, poll)
        cpu_percent = 100 * (_get_cpu_times_s(pids) - before_s) / (time.monotonic() - start_s)
        cpu_percent_by_node = dict(zip(stack.running, cpu_percent.round(1).tolist(), strict=True))
        hops_ms = [
            serialization.deserialize(data, serialization.WIDTH).data for data, _ in hops.take()
        ]
    sent_ns = np.concatenate([trace.sent_ns for trace in telemetry.traces["arm"]])
    delivery_ns = np.median([health.delay_ns for health in telemetry.health["camera"]])
    rows, ages_ns = [], []
    for chunk, report in list(telemetry.requests)[:-2]:
        capture_ns = chunk.capture_ns[list(chunk.streams).index("camera")]
        queued_ns = chunk.request_ns - capture_ns - delivery_ns
        tick_ns = sent_ns[np.searchsorted(sent_ns, report.usable_ns)] - report.usable_ns
        ages_ns.append(report.usable_ns + tick_ns - capture_ns)
        rows.append((queued_ns, report.usable_ns - chunk.answered_ns, tick_ns))
    parts_ms = (np.median(rows, axis=0) / MS).round(2).tolist()
    keys = "frame_to_request_ms", "answer_to_executor_ms", "next_tick_ms"
    details: dict[str, Any] = dict(zip(keys, parts_ms, strict=True))
    details["cpu_percent"] = cpu_percent_by_node
    details["frame_age_at_first_target_ms"] = round(float(np.median(ages_ns)) / MS, 2)
    overhead_ms = float(np.median(np.sum(rows, axis=1))) / MS
    return BenchmarkResult(overhead_ms, float(np.median(hops_ms)), "ms", details)


def benchmark_restart(model: Path | None) -> BenchmarkResult:
    """Measure the recovery from a killed policy server, against the DDS liveliness timeout."""
    options = make_sim_options("conveyor", model=model, rig="camera_hz=30")
    (server,) = list_deployment_processes(options, "server")
    processes = [process for process in make_sim_processes(options) if process.name != "observer"]
    with ProcessManager(processes) as stack, NodeHandle("_bench") as connection:
        reports = TypedSubscription(connection, ChunkReport)
        chunks = TypedSubscription(connection, ActionChunk)
        statuses = TypedSubscription(connection, ExecutorStatus)
        wait_until_ready(connection, stack.check)
        connection.call("executor/start")
        killed_s = time.monotonic()
        stack.running[server.name].kill()
        stack.running[server.name].wait()
        stack.start(server)

        def wait_until(condition: Callable[[], bool]) -> float:
            while not condition():
                stack.check()
                if time.monotonic() - killed_s > _RESTART_TIMEOUT_S:
                    raise ChronosError(f"No new server after {_RESTART_TIMEOUT_S} s. Read the log.")
                time.sleep(0.005)
            return time.monotonic() - killed_s

        held_s = wait_until(
            lambda: any(
                status.state == ExecutorState.HOLD for status, _ in statuses.take_messages()
            )
        )
        # Until the new server publishes, a check can pass on the killed server's last status.
        list(chunks.take())
        wait_until(lambda: any(chunks.take()))
        wait_until_ready(connection, stack.check)
        list(reports.take())
        connection.call("executor/start")
        recovered_s = wait_until(
            lambda: any(report.followed for report, _ in reports.take_messages())
        )
        connection.call("executor/stop")
        dds_timeout_s = wait_until(lambda: chunks.count_publishers() == 1)
    return BenchmarkResult(recovered_s, dds_timeout_s, "s", {"held_s": round(held_s, 2)})


def run_soak_test(model: Path | None, seconds: int) -> dict[str, Any]:
    """Count the samples lost between the drivers and the server's topics, and measure memory."""
    last_number: dict[str, int] = {}
    sent: Counter[str] = Counter()
    lost: Counter[str] = Counter()
    with _start_stack(model, max_length=10) as (stack, connection, _, poll):
        subscriptions = (
            TypedSubscription(connection, Samples),
            TypedSubscription(connection, Samples, IMAGE_SAMPLES_TOPIC),
        )

        def collect_messages() -> None:
            poll()
            for samples, _ in chain(
                *(subscription.take_messages() for subscription in subscriptions)
            ):
                name, numbers = samples.stream, samples.capture_ns % SEQUENCE_MODULUS
                steps = (
                    np.diff(numbers, prepend=last_number.get(name, numbers[0] - 1))
                    % SEQUENCE_MODULUS
                )
                last_number[name] = int(numbers[-1])
                sent[name] += int(steps.sum())
                lost[name] += int(steps.sum()) - len(steps)

        def measure_memory_mb() -> dict[str, int]:
            return {
                name: psutil.Process(process.pid).memory_info().rss // 10**6
                for name, process in stack.running.items()
            }

        _poll_for(seconds / 10, collect_messages)
        early_memory_mb = measure_memory_mb()
        _poll_for(seconds * 0.9, collect_messages)
        return {
            "sent_and_lost": {name: [sent[name], lost[name]] for name in sent},
            "memory_mb_after_a_tenth": early_memory_mb,
            "memory_mb": measure_memory_mb(),
        }
