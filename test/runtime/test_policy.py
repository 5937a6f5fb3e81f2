"""The server and the executor's core, driven by a policy that is not a bundle."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from chronos_policy_ros.errors import ChronosError, PolicyFailedError
from chronos_policy_ros.execution.executor import Executor
from chronos_policy_ros.messages import StreamHealth
from chronos_policy_ros.runtime.policy import PolicySpec, TrainedArm, TrainedStream
from chronos_policy_ros.runtime.policy_runner import PolicyRunner
from chronos_policy_ros.runtime.server import Server
from chronos_policy_ros.runtime.serving.input_log import restore_request
from chronos_policy_ros.timing.history import Sample, SamplingRule
from chronos_policy_ros.timing.units import MS, SECOND
from fixtures.support import EPOCH_NS

START = np.array([0.3, 0.2, 0.4, 0, 0, 0, 1.0])
SPEED_M_PER_S = 0.05
WIDTH_M = 0.05


class LinearPolicy:
    """Extrapolates the newest pose along x at a constant speed."""

    backend_name = "numpy"

    def __init__(self, robot, streams=("camera", "pose")):
        actions = robot.get_arm_actions(robot.arms["arm"])
        self.spec = PolicySpec(
            name="linear",
            streams={
                name: TrainedStream(config=robot.streams[name], max_age_s=0.1) for name in streams
            },
            sampling={name: SamplingRule(count=2, spacing_ns=100 * MS) for name in streams},
            arms={"arm": TrainedArm(actions=actions, measured_labels=(False, False))},
            action_period_ns=40 * MS,
            horizon=20,
            schedule="capture",
        )
        self.requests = []

    def predict(self, request):
        self.requests.append(request)
        pose = request.windows["pose"]
        elapsed_ns = self.spec.get_action_times_ns(request.first_action_ns) - pose.capture_ns[-1]
        actions = np.tile([*pose.values[-1], WIDTH_M], (self.spec.horizon, 1))
        actions[:, 0] += SPEED_M_PER_S * elapsed_ns / SECOND
        return actions

    def reset(self):
        self.requests.clear()


class SimulatedStack:
    """A server and an executor on a simulated clock, with an arm that tracks perfectly."""

    def __init__(self, robot, policy, speed=1):
        self.robot = robot
        self.server = Server(robot, policy)
        self.executor = Executor(robot)
        self.now_ns = EPOCH_NS
        self.values = {
            "camera": np.zeros(robot.streams["camera"].value_shape, np.uint8),
            "pose": START,
            "gripper": np.array([WIDTH_M]),
            "wrench": np.zeros(6),
        }
        self.responses = []
        self.run(1)
        self.executor.start(self.now_ns, speed=speed)

    def run(self, seconds):
        for _ in range(100 * seconds):
            self.now_ns += 10 * MS
            self._tick(self.now_ns)

    def _tick(self, now_ns):
        server, executor = self.server, self.executor
        for name, value in self.values.items():
            health = StreamHealth(name, now_ns, now_ns, 0, 1, "world")
            executor.on_stream_health(health)
            if name in self.robot.direct_stream_names:
                executor.on_sample(health, Sample(now_ns, now_ns, value))
            server.add_sample(name, now_ns, value, now_ns)
        server.on_executor_status(executor.get_status(now_ns))
        if response := server.process_request(now_ns):
            self.responses.append(response)
            chunk = server.stamp_response(response.chunk, now_ns)
            server.on_chunk_report(executor.on_chunk(chunk, now_ns, now_ns))
        executor.on_server_status(server.get_status(now_ns, {}), now_ns)
        for command in executor.tick(now_ns).values():
            self.values["pose"] = command.target


@pytest.mark.parametrize("streams", [("camera", "pose"), ("pose",)])
def test_custom_policy_moves_the_arm(robot, streams):
    policy = LinearPolicy(robot, streams)
    stack = SimulatedStack(robot, policy)
    stack.run(2)
    assert stack.executor.state == "running"
    expected = START + (2 * SPEED_M_PER_S, 0, 0, 0, 0, 0, 0)
    assert stack.values["pose"] == pytest.approx(expected, abs=0.015)
    request = policy.requests[-1]
    assert set(request.windows) == set(streams)
    assert np.diff(request.windows["pose"].capture_ns) == 100 * MS
    assert request.first_action_ns == request.windows[streams[0]].capture_ns[-1]
    assert stack.server.get_status(stack.now_ns, {})[1:3] == ("linear", "numpy")


def test_recorded_requests_reproduce_the_actions(robot):
    stack = SimulatedStack(robot, LinearPolicy(robot))
    stack.run(1)
    replayed_policy = LinearPolicy(robot)
    runner = PolicyRunner(replayed_policy)
    assert len(stack.responses) > 10
    for response in stack.responses:
        message = stack.server.make_model_input(response)
        request = restore_request(message, robot.streams, replayed_policy.spec, runner.histories)
        assert np.array_equal(runner.predict_actions(request), response.chunk.rows)


def test_nan_actions_trigger_a_hold(robot):
    policy = LinearPolicy(robot)
    stack = SimulatedStack(robot, policy)
    policy.predict = lambda request: np.full((20, 8), np.nan)
    stack.run(1)
    assert (stack.executor.state, stack.executor.termination.reason) == ("hold", "bad_action")
    assert stack.values["pose"] == pytest.approx(START)


def test_server_does_not_import_bundle_code():
    code = (
        "import sys; sys.modules['chronos_policy_ros.runtime.bundle.manifest'] = None;"
        "import chronos_policy_ros.runtime.server"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_incompatible_policy_is_rejected_at_construction(robot):
    with pytest.raises(ChronosError, match="needs the stream 'wrench'"):
        Server(robot, LinearPolicy(robot, ("pose", "wrench")))
    with pytest.raises(ChronosError, match="cannot continue its previous chunk"):
        Server(robot.with_schedule("rtc"), LinearPolicy(robot))
    other_arm = LinearPolicy(robot)
    other_arm.spec = replace(other_arm.spec, arms={"left": other_arm.spec.arms["arm"]})
    with pytest.raises(ChronosError, match="it drives left"):
        Server(robot, other_arm)


@pytest.fixture(scope="module")
def normal_travel_m(robot):
    stack = SimulatedStack(robot, LinearPolicy(robot))
    stack.run(2)
    return stack.values["pose"][0] - START[0]


@pytest.mark.parametrize("speed", [0.25, 0.7, 2])
def test_speed_scales_only_the_policy_clock(robot, normal_travel_m, speed):
    policy = LinearPolicy(robot)
    stack = SimulatedStack(robot, policy, speed)
    stack.run(2)
    travel_m = stack.values["pose"][0] - START[0]
    assert travel_m / normal_travel_m == pytest.approx(speed, rel=0.02)
    model_window, real_window = (
        policy.requests[-1].windows["pose"],
        stack.responses[-1].request.windows["pose"],
    )
    assert np.diff(model_window.capture_ns) == pytest.approx(100 * MS, abs=5 * MS)
    assert np.diff(real_window.capture_ns) == pytest.approx(100 * MS / speed, abs=5 * MS)
    assert stack.server.make_model_input(stack.responses[-1]).speed == speed


def raise_failure(_):
    raise PolicyFailedError("It crashed.")


@pytest.mark.parametrize(
    ("predict", "message"),
    [(raise_failure, "It crashed."), (lambda _: np.zeros(3), "shape (3,), not (20, 8)")],
)
def test_failed_request_holds_and_blocks_starts_until_one_succeeds(robot, predict, message):
    policy = LinearPolicy(robot)
    stack = SimulatedStack(robot, policy)
    stack.run(1)
    policy.predict = predict
    stack.run(1)
    assert (stack.executor.state, stack.executor.termination.reason) == ("hold", "policy_failed")
    assert message in stack.executor.termination.message
    assert stack.executor.get_start_errors(stack.now_ns) == {
        "model": stack.executor.termination.message
    }
    del policy.predict
    stack.run(1)
    stack.executor.start(stack.now_ns)

    # A failure that ends before the next status is still reported to the run.
    stack.run(1)
    policy.predict = predict
    assert stack.server.process_request(stack.now_ns + SECOND) is None
    del policy.predict
    assert stack.server.process_request(stack.now_ns + 2 * SECOND)
    assert message in stack.server.get_status(stack.now_ns, {}).failure
