"""The policy server without ROS: it schedules requests and chooses their action times."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from chronos_policy_ros.array_types import Array, Floats
from chronos_policy_ros.config.robot import Robot
from chronos_policy_ros.errors import ChronosError, PolicyFailedError
from chronos_policy_ros.messages import (
    ActionChunk,
    ChunkReport,
    ExecutorState,
    ExecutorStatus,
    ModelInput,
    ServerStatus,
)
from chronos_policy_ros.runtime import compatibility
from chronos_policy_ros.runtime.policy import ChunkPolicy, ContinuingPolicy, PolicyRequest, Prefix
from chronos_policy_ros.runtime.policy_runner import PolicyRunner
from chronos_policy_ros.runtime.scene_check.checker import SceneChecker
from chronos_policy_ros.runtime.serving.frame_prefetch import PrefetchQueue
from chronos_policy_ros.runtime.serving.input_log import InputLog
from chronos_policy_ros.runtime.serving.observation_buffer import ObservationBuffer, StreamSample
from chronos_policy_ros.runtime.serving.request_trigger import RequestTrigger
from chronos_policy_ros.runtime.serving.rtc import compute_rtc_prefix
from chronos_policy_ros.timing.conditions import (
    NO_INJECTION,
    TimingInjector,
    parse_timing_condition,
)
from chronos_policy_ros.timing.history import SampleWindow
from chronos_policy_ros.timing.latency_estimator import LATENCY_WINDOW, LatencyEstimator
from chronos_policy_ros.timing.time_scaling import MAX_SPEED, to_real_duration_ns
from chronos_policy_ros.timing.units import to_ns

_TOP_SPEEDS = (MAX_SPEED, 1.75, 1.5, 1.25)


class PolicyResponse(NamedTuple):
    chunk: ActionChunk
    request: PolicyRequest


class Server:
    """Turns samples into action chunks for the executor, with any policy."""

    def __init__(
        self, robot: Robot, policy: ChunkPolicy, timing: str = NO_INJECTION, seed: int = 0
    ) -> None:
        """`timing` names the timing condition to inject. `seed` seeds it and the policy's noise."""
        spec = policy.spec
        compatibility.check_compatibility(spec, robot)
        self._policy = policy
        self._spec = spec
        self.timing = timing
        self._schedule = robot.policy.schedule or spec.schedule
        if self._schedule == "rtc" and not isinstance(policy, ContinuingPolicy):
            raise ChronosError(
                f"{spec.name} cannot continue its previous chunk, which the `rtc` schedule needs. "
                "Choose another `policy.schedule`."
            )
        self._cameras = spec.cameras
        self._validation_errors = compatibility.find_validation_errors(spec, robot)
        self._leads_ns = compatibility.get_leads_ns(robot, spec)
        self.runner = PolicyRunner(policy, seed)
        self.scene_checker = SceneChecker(spec.scenes if robot.policy.check_scene else {})
        self._request_period_ns = to_ns(1 / robot.policy.request_rate_hz)
        self._trigger = RequestTrigger(self._request_period_ns, on_images=bool(self._cameras))
        self._blends_chunks = True

        streams = {name: robot.streams[name] for name in spec.streams}
        self._injector = None
        if timing != NO_INJECTION:
            modalities = {name: stream.modality for name, stream in streams.items()}
            self._injector = TimingInjector(parse_timing_condition(timing), modalities, seed)
        self._buffer = ObservationBuffer(spec, streams, self._injector)
        self._arrival_ns = dict.fromkeys(streams, 0)

        self._latency = LatencyEstimator()
        self._latency_without_injection = LatencyEstimator()
        self._injected_ns: dict[int, int] = {}
        """The injected delay by request time, for recent requests that have no report yet."""
        self._executor = ExecutorStatus(0, 0, 0, ExecutorState.SHADOW)
        self._previous_chunk: ActionChunk | None = None
        self._input_log = InputLog()
        self._prefetch_queue = PrefetchQueue()
        self._is_prefetching = self.runner.supports_prefetch
        self.failure = ""
        """The policy's last error. A successful request outside a run clears it."""

    @property
    def has_latency_estimate(self) -> bool:
        """Whether enough requests have completed to estimate their latency."""
        return self._latency_without_injection.is_ready

    def needs_sample(self, stream: str, capture_ns: int) -> bool:
        """Return whether a sample captured at `capture_ns` would reach the policy."""
        return self._buffer.needs_sample(stream, capture_ns)

    def add_sample(self, stream: str, capture_ns: int, value: Array, arrival_ns: int) -> None:
        if sample := self._buffer.add_sample(stream, capture_ns, value, arrival_ns):
            self._store_sample(sample)

    def clear_history(self, now_ns: int) -> None:
        """Discard all samples captured before `now_ns`, including those that arrive later."""
        self._buffer.clear(now_ns)
        self._prefetch_queue.clear()
        with self._record_failure():
            self.runner.clear_history()
        self._trigger.reset()

    def on_executor_status(self, status: ExecutorStatus) -> None:
        """Store the executor's state. After a start or a handover, the next frame is a request.

        Only a start resets the tare, since the operator may return control during a contact.
        """
        if status.run_start_ns != self._executor.run_start_ns:
            self._buffer.reset_tare()
        if status.run != self._executor.run:
            self._trigger.await_image(status.time_ns)
            self._previous_chunk = None
            self._input_log = InputLog()
            with self._record_failure():
                self.runner.set_speed(status.speed if status.in_policy_run else 1)
        self._executor = status

    def on_chunk_report(self, report: ChunkReport) -> None:
        """Record a request's latency, and allow the next request.

        Requests made in the meantime are not recorded. They were queued behind this one, so a
        single stall of the network or the executor would dominate the estimate.
        """
        injected_ns = self._injected_ns.get(report.request_ns)
        if injected_ns is None:
            return
        self._injected_ns.clear()
        latency_ns = report.usable_ns - report.request_ns
        self._latency.add(latency_ns)
        self._latency_without_injection.add(latency_ns - injected_ns)
        self._trigger.on_chunk_report()

    @property
    def due_ns(self) -> int | None:
        """When to call `process_request` next, unless a message arrives earlier."""
        sample_ns = self._buffer.due_ns
        if self.runner.histories.missing:
            return sample_ns
        if sample_ns is None:
            return self._trigger.due_ns
        return min(sample_ns, self._trigger.due_ns)

    @property
    def earliest_request_ns(self) -> int:
        """The earliest time at which a new frame triggers a request."""
        return self._trigger.earliest_ns

    def process_request(self, now_ns: int) -> PolicyResponse | None:
        """Run the policy if a request is due. Pass the resulting chunk to `stamp_response`."""
        for sample in self._buffer.pop_due_samples(now_ns):
            self._store_sample(sample)
        if now_ns < self._trigger.due_ns or self.runner.histories.missing:
            return None
        self._trigger.on_request(now_ns)
        self._prefetch_queue.clear()
        self._injected_ns[now_ns] = self._draw_injected_delay_ns()
        if len(self._injected_ns) > LATENCY_WINDOW:
            del self._injected_ns[next(iter(self._injected_ns))]

        run_start_ns = (
            self._executor.run_start_ns if self._executor.state == ExecutorState.RUNNING else None
        )
        windows = self._buffer.subtract_tare(self.runner.select_windows(), now_ns, run_start_ns)
        low_latency_ns, high_latency_ns = self._estimate_latency_ns()
        first_action_ns = self._choose_first_action_ns(windows, now_ns, low_latency_ns)
        prefix = self._make_prefix(windows, first_action_ns, high_latency_ns)
        request = self.runner.make_request(windows, first_action_ns, prefix)
        self._previous_chunk = None
        with self._record_failure():
            actions = self.runner.predict_actions(request)
            chunk = self._make_chunk(actions, now_ns, first_action_ns, low_latency_ns)
            if np.isfinite(chunk.actions).all():
                self._previous_chunk = chunk
            # A failure during a run must reach the executor, even if the policy recovers at once.
            if not self._executor.in_policy_run:
                self.failure = ""
            return PolicyResponse(chunk, request)
        return None

    def stamp_response(self, chunk: ActionChunk, now_ns: int) -> ActionChunk:
        """Return `chunk` with its send time, `answered_ns`, which includes any injected delay."""
        answered_ns = now_ns + self._injected_ns[chunk.request_ns]
        self._trigger.on_chunk_sent(answered_ns)
        return chunk._replace(answered_ns=answered_ns)

    def prefetch_frames(self, now_ns: int) -> bool:
        """Encode new frames if that delays no request. On True, call `finish_prefetch`."""
        frames = self._prefetch_queue.pop_frames(now_ns, self.earliest_request_ns)
        for stream, (capture_ns, pixels) in frames.items():
            self.runner.encode_frame(stream, capture_ns, pixels)
        return bool(frames)

    def finish_prefetch(self, now_ns: int) -> None:
        self._prefetch_queue.finish_batch(now_ns)

    def make_model_input(self, response: PolicyResponse) -> ModelInput:
        """Return the message that records a request in the run log."""
        return self._input_log.make_message(response.request, response.chunk, self.runner.speed)

    def get_status(self, now_ns: int, frame_ids: dict[str, str]) -> ServerStatus:
        """Return the status, with the errors that prevent a start. Injected timing is no error.

        `frame_ids` maps each stream to its frame ID or image format.
        """
        spec = self._spec
        errors = list(self._validation_errors)
        if not self._executor.is_moving:
            values = self._buffer.get_current_values(now_ns)
            errors += compatibility.find_input_errors(spec, values, frame_ids)
            errors += self.scene_checker.find_errors(values, now_ns)
            if not self.has_latency_estimate:
                errors.append("model: its first requests are not yet complete. Wait a moment.")
        feasible_speeds = (speed for speed in _TOP_SPEEDS if not self._get_timing_error(speed))
        return ServerStatus(
            sent_ns=0,
            model=spec.name,
            backend=self._policy.backend_name,
            timing=self.timing,
            max_start_delay_ns=spec.max_start_delay_ns,
            problems=errors,
            timing_problem=self._get_timing_error(self.runner.speed),
            failure=self.failure,
            top_speed=next(feasible_speeds, 1),
            # Only a bundle stores the start pose of its episodes.
            home=np.array(getattr(self._policy, "home", ()), np.float64),
        )

    def _get_timing_error(self, speed: float) -> str:
        latency = self._latency_without_injection
        error = compatibility.get_delivery_error(self._spec, self._buffer.delivery_delays_ns, speed)
        return error or compatibility.get_latency_error(
            self._spec, self._schedule, latency, self._request_period_ns, speed
        )

    @contextmanager
    def _record_failure(self) -> Iterator[None]:
        try:
            yield
        except PolicyFailedError as error:
            self.failure = str(error) or "The policy has failed. Read the policy server's output."

    def _store_sample(self, sample: StreamSample) -> None:
        stream, capture_ns, value, arrival_ns = sample
        history = self.runner.histories[stream]
        history.add(capture_ns, value)
        if history.newest_ns == capture_ns:
            self._arrival_ns[stream] = arrival_ns
            if stream in self._cameras:
                self._trigger.on_image(arrival_ns)
                if self._is_prefetching:
                    self._prefetch_queue.add_frame(stream, capture_ns, value)

    def _draw_injected_delay_ns(self) -> int:
        return self._injector.sample_inference_delay_ns(step_ns=1) if self._injector else 0

    def _estimate_latency_ns(self) -> tuple[int, int]:
        """Return a low and a high estimate of the current request's latency."""
        return self._latency.low_ns, self._latency.high_ns

    def _limit_start_delay_ns(self, delay_ns: int) -> int:
        return min(delay_ns, to_real_duration_ns(self._spec.max_start_delay_ns, self.runner.speed))

    def _choose_first_action_ns(
        self, windows: dict[str, SampleWindow], now_ns: int, latency_ns: int
    ) -> int:
        if self._schedule == "capture":
            return self.runner.get_newest_frame_ns(windows)
        if self._schedule != "timed":
            return now_ns
        return now_ns + self._limit_start_delay_ns(latency_ns + int(self._leads_ns.max()))

    def _make_prefix(
        self, windows: dict[str, SampleWindow], first_action_ns: int, delay_ns: int
    ) -> Prefix | None:
        if self._schedule != "rtc" or self._previous_chunk is None:
            return None
        assert isinstance(self._policy, ContinuingPolicy)
        period_ns = self.runner.action_period_ns
        scheduled_ns = first_action_ns - self._previous_chunk.first_action_ns
        executed_ns = max(scheduled_ns - to_ns(self._executor.lag_ms / 1000), 0)
        previous = self._policy.normalized(self._previous_chunk.rows, windows)
        return compute_rtc_prefix(previous, executed_ns / period_ns, delay_ns / period_ns)

    def _make_chunk(
        self, actions: Floats, now_ns: int, first_action_ns: int, estimate_ns: int
    ) -> ActionChunk:
        streams = list(self._arrival_ns)
        return ActionChunk(
            run=self._executor.run,
            request_ns=now_ns,
            answered_ns=now_ns,
            first_action_ns=first_action_ns,
            period_ns=self.runner.action_period_ns,
            horizon=len(actions),
            actions=actions.ravel(),
            leads_ns=self._leads_ns,
            from_arrival=self._schedule == "arrival",
            blend=self._blends_chunks,
            estimate_ns=estimate_ns,
            streams=streams,
            capture_ns=np.array([self.runner.histories[name].newest_ns for name in streams]),
            arrival_ns=np.array(list(self._arrival_ns.values())),
        )
