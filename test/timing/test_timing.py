import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chronos_policy_ros.runtime.serving.request_trigger import REPORT_TIMEOUT_NS, RequestTrigger
from chronos_policy_ros.timing.clock import ClockOffsetEstimator, SteadyClock
from chronos_policy_ros.timing.conditions import CONDITIONS, TimingInjector
from chronos_policy_ros.timing.history import History
from chronos_policy_ros.timing.lag_estimation import Signal, estimate_tracking_lag
from chronos_policy_ros.timing.latency_estimator import LATENCY_WINDOW, LatencyEstimator
from chronos_policy_ros.timing.units import MS, SECOND


def make_history(times_ns, span_ns=SECOND):
    history = History(span_ns)
    for time_ns in times_ns:
        history.add(time_ns, np.array([time_ns]))
    return history


@given(st.lists(st.integers(0, SECOND), min_size=1, max_size=40), st.randoms())
def test_window_is_independent_of_arrival_order_and_duplicates(times_ns, rng):
    shuffled = rng.sample(times_ns * 2, 2 * len(times_ns))
    in_order, out_of_order = (
        make_history(times).select_window(4, 100 * MS) for times in (sorted(times_ns), shuffled)
    )
    assert all(map(np.array_equal, in_order, out_of_order))
    assert in_order.capture_ns[-1] == max(times_ns)
    assert sorted(set(in_order.capture_ns)) == list(in_order.capture_ns[in_order.valid])


def test_100_hz_and_1_khz_give_the_same_span():
    slow, fast = (
        make_history(range(0, 2 * SECOND + 1, p * MS), 310 * MS).select_window(32, 10 * MS)
        for p in (10, 1)
    )
    assert np.array_equal(slow.capture_ns, fast.capture_ns)
    assert np.ptp(fast.capture_ns) == 310 * MS


def test_history_length_is_bounded():
    assert len(make_history(range(0, 20 * SECOND, MS), 100 * MS)) <= 102


def test_latency_estimate_skips_warm_up_and_expires_a_spike():
    estimate = LatencyEstimator()
    for latency_ms in (5000, 3000, 30):
        estimate.add(latency_ms * MS)
    assert estimate.high_ns == 30 * MS
    for _ in range(5):
        estimate.add(2 * SECOND)
    assert estimate.high_ns == 2 * SECOND
    for _ in range(LATENCY_WINDOW):
        estimate.add(30 * MS)
    assert estimate.low_ns == estimate.high_ns == 30 * MS


@pytest.mark.parametrize("image_period_ms", [10, 33, 50, 100, None])
def test_requests_keep_their_rate_and_coincide_with_images(image_period_ms):
    trigger, requests_ms = RequestTrigger(100 * MS), []
    for now_ms in range(1000, 11_000):
        if image_period_ms and now_ms % image_period_ms == 0:
            trigger.on_image(now_ms * MS)
        if now_ms * MS >= trigger.due_ns:
            trigger.on_request(now_ms * MS)
            requests_ms.append(now_ms)
    assert (95 if image_period_ms else 70) <= len(requests_ms) <= 101
    assert not image_period_ms or all(time_ms % image_period_ms == 0 for time_ms in requests_ms[1:])


def test_first_request_is_due_on_the_first_image_or_after_one_period():
    trigger = RequestTrigger(100 * MS)
    trigger.on_image(SECOND - MS)
    trigger.await_image(SECOND)
    assert trigger.due_ns == SECOND + 100 * MS
    trigger.on_image(SECOND + MS)
    assert trigger.due_ns <= SECOND + MS


def test_a_lost_report_times_out():
    trigger = RequestTrigger(10 * MS)
    trigger.on_request(SECOND)
    trigger.on_chunk_sent(SECOND)
    assert trigger.due_ns == SECOND + REPORT_TIMEOUT_NS


@given(st.integers(-(10**18), 10**18), st.lists(st.integers(0, 50 * MS), min_size=1, max_size=20))
def test_clock_offset_is_estimated_despite_queueing(offset_ns, queueing_ns):
    follower = ClockOffsetEstimator()
    for sent_ns, extra_ns in enumerate([0, *queueing_ns]):
        received_ns = sent_ns + 20 * MS + extra_ns + offset_ns
        follower.add(sent_ns, received_ns, received_ns + MS, sent_ns + 41 * MS + extra_ns)
    assert follower.offset_ns == offset_ns


def test_process_suspension_is_not_a_clock_step():
    clock = SteadyClock(100 * SECOND, 0)
    assert clock.detect_step_ns(SECOND, 103 * SECOND, 5 * SECOND) == 0
    assert clock.detect_step_ns(6 * SECOND, 104 * SECOND, 6 * SECOND) == -2 * SECOND


@pytest.mark.parametrize("name", CONDITIONS)
def test_injection_stays_within_its_condition(name):
    condition = CONDITIONS[name]
    injector = TimingInjector(condition, {"camera": "image"}, 0)
    delays_ns = [
        injector.sample_delivery_delay_ns("camera", t) for t in range(0, 200 * SECOND, 10 * MS)
    ]
    delivered_ns = [delay_ns for delay_ns in delays_ns if delay_ns is not None]
    low, high = condition.image_hz
    mean_hz = low if low == high else (high - low) / np.log(high / low)
    assert len(delivered_ns) / 200 == pytest.approx(mean_hz, rel=0.1)
    assert max(delivered_ns) == pytest.approx(condition.max_delivery_delay_s * SECOND, rel=0.02)
    slowest_ns = max(injector.sample_inference_delay_ns(1) for _ in range(500))
    assert slowest_ns == pytest.approx(condition.max_inference_delay_s * SECOND, rel=0.02)


@given(st.integers(0, 400))
def test_lag_is_estimated_despite_noise_and_constant_offset(lag_ms):
    rng, times_ns = np.random.default_rng(lag_ms), np.arange(0, 10 * SECOND, 10 * MS)
    command = Signal(times_ns, 0.1 * np.sin(times_ns[:, None] / SECOND * (2.1, 3.7, 5.3)))
    state = (
        command.interpolate(times_ns - lag_ms * MS) - 0.02 + rng.normal(0, 1e-3, (len(times_ns), 3))
    )
    assert estimate_tracking_lag([(command, Signal(times_ns, state))]).lag_ms == pytest.approx(
        lag_ms, abs=2
    )
    stationary = Signal(times_ns, rng.normal(0, 1e-4, state.shape))
    assert estimate_tracking_lag([(stationary, stationary)]) is None
