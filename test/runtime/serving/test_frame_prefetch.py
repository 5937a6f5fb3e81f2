"""Frame prefetch between requests."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chronos_policy_ros.messages import ChunkReport, ExecutorStatus
from chronos_policy_ros.runtime.backends.onnx_runtime import OnnxBackend
from chronos_policy_ros.runtime.factory import open_policy
from chronos_policy_ros.runtime.server import Server
from chronos_policy_ros.runtime.serving.frame_prefetch import PrefetchQueue
from chronos_policy_ros.timing.units import MS
from fixtures.support import EPOCH_NS, MODEL

POSE = np.array([0.3, 0.24, 0.5, -0.7071, -0.7071, 0, 0])


def run_server(robot, policy, encodings, speed, prefetch):
    """Return the chunks for a 30 Hz camera, and the number of frames that each request encoded."""
    policy.reset()
    server, rng = Server(robot, policy), np.random.default_rng(0)
    server.on_executor_status(ExecutorStatus(0, 1, 0, "running", speed=speed))
    chunks, counts = [], []
    for now_ns in range(EPOCH_NS, EPOCH_NS + 2000 * MS, 33 * MS):
        server.add_sample("pose", now_ns, POSE, now_ns)
        server.add_sample("gripper", now_ns, np.array([0.1]), now_ns)
        server.add_sample("camera", now_ns, rng.integers(256, size=(96, 96, 3), dtype="u1"), now_ns)
        encodings.clear()
        if response := server.process_request(now_ns):
            chunks.append(server.stamp_response(response.chunk, now_ns).actions)
            server.on_chunk_report(ChunkReport(now_ns, now_ns, now_ns, 0, True))
            counts.append(len(encodings))
        if prefetch and server.prefetch_frames(now_ns):
            server.finish_prefetch(now_ns + 4 * MS)
    return np.array(chunks), counts


@pytest.mark.parametrize("speed", [1, 1.5])
def test_prefetch_leaves_one_frame_per_request_and_changes_no_chunk(robot, monkeypatch, speed):
    encodings, encode = [], OnnxBackend.encode
    monkeypatch.setattr(OnnxBackend, "encode", lambda *args: encodings.append(1) or encode(*args))
    policy = open_policy(MODEL, robot)
    expected, counts = run_server(robot, policy, encodings, speed, prefetch=False)
    actual, prefetch_counts = run_server(robot, policy, encodings, speed, prefetch=True)
    assert np.array_equal(expected, actual)
    assert max(prefetch_counts) == 1 < max(counts)


@given(st.integers(1, 400), st.integers(1, 50))
def test_prefetch_uses_at_most_a_third_of_the_time_and_delays_one_request(cost_ms, period_ms):
    queue, busy_ms, delayed_request_count, now_ms = PrefetchQueue(), 0, 0, 0
    while now_ms < 2000:
        queue.add_frame("camera", now_ms * MS, None)
        request_ms = (now_ms // 100 + 1) * 100
        if queue.pop_frames(now_ms * MS, request_ms * MS):
            now_ms += cost_ms
            busy_ms += cost_ms
            if now_ms > request_ms:
                delayed_request_count += 1
            queue.finish_batch(now_ms * MS)
        now_ms += period_ms
    assert busy_ms <= 2000 / 3 + cost_ms
    assert delayed_request_count <= 1


@pytest.mark.parametrize(("slow_index", "max_missed_count"), [(0, 45), (5, 0)])
def test_prefetch_resumes_after_one_slow_encoding(slow_index, max_missed_count):
    queue, missed_count = PrefetchQueue(), 0
    for index in range(200):
        now_ns = EPOCH_NS + 100 * MS * index
        queue.add_frame("camera", now_ns, None)
        if queue.pop_frames(now_ns, now_ns + 25 * MS):
            queue.finish_batch(now_ns + (30 if index == slow_index else 5) * MS)
        else:
            missed_count += 1
    assert missed_count <= max_missed_count
