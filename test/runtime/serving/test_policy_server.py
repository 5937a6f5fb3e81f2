"""The server's core and the Python API, with the shipped models."""

import re
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.evaluation.paper_protocol import PaperProtocolServer
from chronos_policy_ros.messages import ChunkReport, ExecutorStatus
from chronos_policy_ros.runtime.api import ChronosError, Policy
from chronos_policy_ros.runtime.backends.base import FULL_PRECISION_TOLERANCE
from chronos_policy_ros.runtime.bundle.bundle import Bundle
from chronos_policy_ros.runtime.bundle_policy import BundlePolicy
from chronos_policy_ros.runtime.factory import load_backend
from chronos_policy_ros.runtime.server import Server
from chronos_policy_ros.runtime.serving.rtc import compute_rtc_prefix
from chronos_policy_ros.sensors.camera.preprocessing import crop_and_resize
from chronos_policy_ros.sim.config import SimConfig
from chronos_policy_ros.sim.tasks.registry import get_simulator
from chronos_policy_ros.timing.units import MS, SECOND
from fixtures.support import EPOCH_NS, MODEL, ROOT

YEAR_NS = 365 * 86_400 * SECOND
FRAME_IDS = {"pose": "world", "wrench": "tool"}


@pytest.fixture(scope="module")
def scene():
    world, drivers = get_simulator("conveyor", SimConfig())
    world.reset(0)
    samples = []
    while world.time_ns <= 500 * MS:
        if world.time_ns % (50 * MS) == 0:
            values = {
                "camera": drivers.camera.render(world.data),
                "pose": world.arm.pose,
                "gripper": [world.arm.width],
            }
            samples += [(name, world.time_ns, value) for name, value in values.items()]
        world.step()
    return samples


def predict_actions(scene, shift_ns, delay_ns=0):
    policy = Policy(MODEL)
    for name, time_ns, value in reversed(scene):
        policy.observe(name, time_ns + shift_ns, value)
    return policy.predict(500 * MS + shift_ns + delay_ns).actions


@pytest.fixture(scope="module")
def unshifted_actions(scene):
    return predict_actions(scene, 0)


@pytest.mark.parametrize("years", [-30, 1, 55, 200])
def test_shifting_every_time_by_years_changes_no_action(scene, unshifted_actions, years):
    assert np.array_equal(predict_actions(scene, years * YEAR_NS + 123), unshifted_actions)


def test_shifting_only_the_action_times_changes_the_actions(scene, unshifted_actions):
    assert np.abs(predict_actions(scene, 0, 200 * MS) - unshifted_actions)[:, :3].max() > 0.01


def test_api_rejects_invalid_samples_and_an_empty_history():
    policy = Policy(MODEL)
    for name, value, message in (
        ("cam", 0, "Did you mean"),
        ("pose", [1] * 7, "unit"),
        ("camera", np.zeros((9, 9, 3)), "uint8"),
    ):
        with pytest.raises(ChronosError, match=message):
            policy.observe(name, 0, value)
    with pytest.raises(ChronosError, match="No sample yet"):
        policy.predict(0)


def test_documented_example_runs(monkeypatch):
    monkeypatch.chdir(ROOT)
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    exec(code, names := {})
    assert names["chunk"].actions.shape == (16, 8)


@cache
def load_model(model):
    bundle = Bundle.open(model)
    return bundle, load_backend(bundle)


def test_bundle_that_lists_bf16_runs_its_float32_graph():
    manifest = Bundle.open(MODEL).manifest
    stored = manifest.model_dump(mode="json") | {"reduced": {"frame_0": "bf16"}}
    assert (
        load_backend(Bundle(MODEL, manifest.model_validate(stored)), "cpu").tolerance
        == FULL_PRECISION_TOLERANCE
    )


class ServerLoop:
    """A server on a simulated clock, whose chunks become usable after `latency_ms`."""

    def __init__(self, robot, values, model=MODEL, timing="none", server_class=Server):
        self.server = server_class(robot, BundlePolicy(*load_model(model)), timing, 0)
        self.values, self.now_ns, self.responses = dict(values), EPOCH_NS, []

    def run(self, requests, latency_ms=0, delivery_ms=0):
        target_count, pending_report = len(self.responses) + requests, None
        while len(self.responses) < target_count or pending_report:
            self.now_ns += 10 * MS
            for name, value in self.values.items():
                self.server.add_sample(name, self.now_ns - delivery_ms * MS, value, self.now_ns)
            if pending_report and pending_report.usable_ns <= self.now_ns:
                self.server.on_chunk_report(pending_report)
                pending_report = None
            elif not pending_report and (response := self.server.process_request(self.now_ns)):
                chunk = self.server.stamp_response(response.chunk, self.now_ns + latency_ms * MS)
                self.responses.append(response._replace(chunk=chunk))
                pending_report = ChunkReport(
                    chunk.request_ns, chunk.answered_ns, chunk.answered_ns, 0, True
                )
        return self.responses[-1].chunk

    @property
    def status(self):
        return self.server.get_status(self.now_ns, FRAME_IDS)


@pytest.fixture
def values(scene, robot):
    latest = {name: np.array(value) for name, _, value in scene}
    return latest | {"camera": crop_and_resize(latest["camera"], robot.streams["camera"])}


@pytest.mark.parametrize(
    ("latency_ms", "delay_ms", "error"),
    [(70, 70, ""), (230, 200, ""), (400, 200, "training covered 200")],
)
def test_start_delay_is_the_latency_capped_at_the_trained_maximum(
    robot, values, latency_ms, delay_ms, error
):
    loop = ServerLoop(robot, values)
    chunk = loop.run(6, latency_ms)
    assert chunk.first_action_ns - chunk.request_ns == delay_ms * MS
    assert error in loop.status.timing_problem
    assert bool(error) == bool(loop.status.timing_problem)
    assert not loop.status.problems
    assert loop.status.top_speed == (2 if latency_ms == 70 else 1)


def iter_request_times(loop, duration_ns):
    """Yield each tick's request time, or None. The caller sends the reports."""
    for _ in range(duration_ns // (10 * MS)):
        loop.now_ns += 10 * MS
        for name, value in loop.values.items():
            loop.server.add_sample(name, loop.now_ns, value, loop.now_ns)
        response = loop.server.process_request(loop.now_ns)
        yield response and loop.server.stamp_response(response.chunk, loop.now_ns).request_ns


def send_report(loop, request_ns):
    loop.server.on_chunk_report(ChunkReport(request_ns, loop.now_ns, loop.now_ns, 0, True))


def test_backlog_of_one_stall_is_one_latency_sample(robot, values):
    loop = ServerLoop(robot, values)
    loop.run(22, 10)
    backlog = list(filter(None, iter_request_times(loop, 5 * SECOND)))
    assert len(backlog) > 15
    for request_ns in backlog:
        send_report(loop, request_ns)
    assert not loop.status.timing_problem


def test_latency_above_the_report_timeout_is_a_timing_error(robot, values):
    loop, pending_ns = ServerLoop(robot, values), []
    for request_ns in iter_request_times(loop, 8 * SECOND):
        if request_ns:
            pending_ns.append(request_ns)
        if pending_ns and loop.now_ns >= pending_ns[0] + 700 * MS:
            send_report(loop, pending_ns.pop(0))
    assert "its latency is 700 ms" in loop.status.timing_problem


def test_injected_delay_is_not_a_timing_error(robot, values):
    loop = ServerLoop(robot, values, timing="slow400")
    chunk = loop.run(6)
    assert chunk.answered_ns - chunk.request_ns == 400 * MS
    assert not loop.status.timing_problem


def test_index_model_reports_chunk_underrun_and_late_samples(robot, values):
    for options, message in (
        ({"latency_ms": 400}, "a chunk lasts 750 ms"),
        ({"delivery_ms": 300}, "300 ms late"),
    ):
        loop = ServerLoop(robot, values, ROOT / "models/conveyor-index")
        loop.run(6, **options)
        assert message in loop.status.timing_problem


def test_inputs_outside_training_prevent_a_start(robot, values):
    loop = ServerLoop(robot, values | {"gripper": np.array([100.0])})
    loop.run(6)
    assert "check the units" in loop.status.problems[0]
    assert (
        "training had 'world'" in loop.server.get_status(loop.now_ns, {"pose": "base"}).problems[0]
    )


def test_clear_also_discards_samples_in_transit(robot, values):
    loop = ServerLoop(robot, values)
    loop.run(2, delivery_ms=150)
    loop.server.clear_history(cleared_ns := loop.now_ns)
    loop.run(1, delivery_ms=150)
    assert loop.responses[-1].request.windows["camera"].capture_ns.min() >= cleared_ns


def test_paper_protocol_has_a_fixed_period_a_known_delay_and_no_blending(robot, values):
    loop = ServerLoop(robot, values, timing="delay200", server_class=PaperProtocolServer)
    loop.run(12)
    chunks = [response.chunk for response in loop.responses]
    assert set(np.diff([chunk.request_ns for chunk in chunks])) == {400 * MS}
    assert all(chunk.first_action_ns == chunk.answered_ns and not chunk.blend for chunk in chunks)
    assert set(np.diff(loop.responses[-1].request.windows["camera"].capture_ns)) == {50 * MS}


def test_each_schedule_sets_the_first_action_time(robot, values):
    matched = ServerLoop(robot, values, ROOT / "models/conveyor-matched").run(
        6, 50, delivery_ms=120
    )
    assert matched.request_ns - matched.first_action_ns == 120 * MS
    loop = ServerLoop(robot.with_schedule("arrival"), values, ROOT / "models/conveyor-index")
    assert loop.run(1).from_arrival
    loop = ServerLoop(robot.with_schedule("rtc"), values, ROOT / "models/conveyor-index")
    chunk, previous = loop.run(8, 80), loop.responses[-2].chunk
    executed = round((chunk.first_action_ns - previous.first_action_ns) / chunk.period_ns, 6)
    assert chunk.rows[0, 2] == pytest.approx(
        np.interp(executed, range(16), previous.rows[:, 2]), abs=1e-5
    )


@given(st.integers(0, 4), st.integers(4, 10))
def test_rtc_weights_match_the_published_formula(delay, executed):
    _, weights = compute_rtc_prefix(np.zeros((16, 1)), executed, delay)
    for step, (weight,) in enumerate(weights):
        fraction = (16 - executed - step) / (16 - executed - delay + 1)
        if step < delay:
            expected = 1
        elif step >= 16 - executed:
            expected = 0
        else:
            expected = fraction * np.expm1(fraction) / (np.e - 1)
        assert weight == pytest.approx(expected)


def test_force_is_tared_at_the_start_and_measured_labels_get_a_lead():
    robot = load_robot(ROOT / "config/pivoting.yaml")
    values = {
        "camera": np.zeros((48, 48, 3), np.uint8),
        "pose": np.array([0.33, 0.04, 0.24, 0, 0, 0, 1]),
    }
    loop = ServerLoop(robot, values | {"wrench": np.full(6, 3.0)}, ROOT / "models/pivoting")
    loop.run(6)
    started_ns = loop.now_ns
    loop.server.on_executor_status(ExecutorStatus(started_ns, 1, started_ns, "running"))
    loop.values["wrench"] = np.full(6, 5.0)
    chunk = loop.run(30)
    assert (loop.responses[-1].request.windows["wrench"].values == 2).all()
    # Returning control during a contact is not a start, so the tare is kept.
    loop.server.on_executor_status(ExecutorStatus(loop.now_ns, 3, started_ns, "running"))
    loop.run(1)
    assert (loop.responses[-1].request.windows["wrench"].values == 2).all()
    assert chunk.leads_ns[0] == 36 * MS == chunk.first_action_ns - chunk.request_ns
