"""The executor's core, on a simulated clock, with an arm that is always at its target."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.execution.executor import Executor
from chronos_policy_ros.geometry.poses import compute_rotation_vector
from chronos_policy_ros.messages import ActionChunk, ServerStatus, StreamHealth
from chronos_policy_ros.timing.history import Sample
from chronos_policy_ros.timing.units import MS
from fixtures.executor.arm import STOP
from fixtures.support import EPOCH_NS

START = np.array([0.3, 0.2, 0.4, 0, 0, 0, 1.0])


class IdealArmFixture:
    def __init__(self, robot, pose=START, frame="world", started=True):
        self.robot, self.executor, self.now_ns, self.frame = robot, Executor(robot), EPOCH_NS, frame
        self.values = {arm.state: pose for arm in robot.arms.values()} | {"wrench": np.zeros(6)}
        self.follows, self.commands = True, []
        self.tick()
        if started:
            self.executor.start(self.now_ns)

    def tick(self, count=1, period_ms=10):
        for _ in range(count):
            self.now_ns += period_ms * MS
            for name in self.robot.streams:
                health = StreamHealth(name, self.now_ns, self.now_ns, 0, 1, self.frame)
                self.executor.on_stream_health(health)
                if name in self.robot.direct_stream_names:
                    self.executor.on_sample(
                        health, Sample(self.now_ns, self.now_ns, self.values[name])
                    )
            self.executor.on_server_status(ServerStatus(0, "", ""), self.now_ns)
            for name, command in self.executor.tick(self.now_ns).items():
                self.commands.append((self.now_ns, name, command))
                if self.follows:
                    self.values[self.robot.arms[name].state] = command.target

    def make_chunk(self, rows, first_ms=0, **fields):
        rows = np.broadcast_to(rows, (16, np.shape(rows)[-1]))
        times_ns = self.now_ns, self.now_ns, self.now_ns + first_ms * MS, 50 * MS
        leads_ns = np.zeros(2 * len(self.robot.arms), int)
        return ActionChunk(self.executor.run, *times_ns, 16, rows.ravel(), leads_ns)._replace(
            **fields
        )

    def send(self, chunk):
        return self.executor.on_chunk(chunk, self.now_ns, self.now_ns)

    @property
    def targets(self):
        return np.array([command.target for _, _, command in self.commands])


def make_action(metres, width=0.05):
    return np.array([*(START + (metres, 0, 0, 0, 0, 0, 0)), width])


def test_nothing_is_sent_in_shadow(robot):
    fixture = IdealArmFixture(robot, started=False)
    assert not fixture.send(fixture.make_chunk(make_action(0.1))).followed
    fixture.tick(20)
    assert not fixture.commands


@given(st.integers(51, 700))
def test_stale_actions_are_never_sent(robot, late_ms):
    fixture, stale = IdealArmFixture(robot), -(-late_ms // 50)
    # All but the last of the past actions lead elsewhere.
    rows = np.where(np.arange(16)[:, None] < stale - 1, make_action(0.2, 0.1), make_action(0))
    assert fixture.send(fixture.make_chunk(rows, -late_ms)).dropped == stale
    fixture.tick(80)
    assert fixture.targets == pytest.approx(np.tile(START, (80, 1)))
    assert {command.width for _, _, command in fixture.commands} <= {None, 0.05}


@given(st.integers(0, 2**32))
def test_no_sequence_of_chunks_exceeds_a_limit(robot, seed):
    rng, fixture, chunks = np.random.default_rng(seed), IdealArmFixture(robot), []
    for _ in range(25):
        rows = make_action(0) + rng.normal(0, rng.choice([0.01, 0.5]), (16, 8))
        rows[:, 3:7] /= np.linalg.norm(rows[:, 3:7], axis=1, keepdims=True)
        chunks.append(fixture.make_chunk(rows, rng.integers(-600, 300), blend=rng.random() < 0.8))
        for index in rng.integers(max(len(chunks) - 4, 0), len(chunks), rng.integers(3)):
            fixture.send(chunks[index])
        fixture.tick(rng.integers(1, 8), rng.choice([10, 10, 13, 80]))
    limits, targets = robot.arms["arm"].limits, np.vstack([START, fixture.targets])
    steps_s = np.minimum(
        np.diff([EPOCH_NS] + [time_ns for time_ns, _, _ in fixture.commands]) / 1e9, 0.03
    )
    steps_s[0] = 0.03
    assert (
        np.linalg.norm(np.diff(targets[:, :3], axis=0), axis=1)
        <= limits.speed_m_per_s * steps_s + 1e-9
    ).all()
    angles_rad = np.linalg.norm(
        list(map(compute_rotation_vector, targets[:-1, 3:], targets[1:, 3:])), axis=1
    )
    assert (angles_rad <= limits.speed_rad_per_s * steps_s + 1e-9).all()
    for column, (low, high) in zip(targets.T, dict(limits.workspace_m).values(), strict=False):
        assert low <= column.min() and column.max() <= high


def test_exhausted_plan_stops_near_its_last_action(robot):
    fixture = IdealArmFixture(robot)
    fixture.send(
        fixture.make_chunk(np.array([make_action(0.0008 * step**2) for step in range(16)]))
    )
    fixture.tick(95)
    assert np.abs(np.diff(fixture.targets[:, 0], 2)).max() <= 6 * 0.01**2 + 1e-9
    assert fixture.targets[-1, 0] == fixture.targets[-2, 0] == pytest.approx(0.48, abs=0.01)


def test_chunks_of_an_earlier_run_are_ignored(robot):
    fixture = IdealArmFixture(robot)
    in_flight = fixture.make_chunk(make_action(0.1))
    fixture.executor.terminate(STOP)
    fixture.tick()
    fixture.executor.start(fixture.now_ns)
    assert not fixture.send(in_flight).followed


@pytest.mark.parametrize(
    "fields",
    [
        {"actions": np.full(128, np.inf)},
        {"actions": np.ones(128)},
        {"actions": np.ones(7)},
        {"period_ns": 0},
        {"first_action_ns": 2 * EPOCH_NS},
        {"leads_ns": np.zeros(0, int)},
    ],
)
def test_invalid_chunk_latches_a_hold(robot, fields):
    fixture = IdealArmFixture(robot)
    fixture.send(fixture.make_chunk(make_action(0.1), **fields))
    fixture.tick(2)
    fixture.send(fixture.make_chunk(make_action(0.1)))
    fixture.tick(20)
    assert (fixture.executor.state, fixture.executor.termination.reason) == ("hold", "bad_action")
    assert fixture.targets == pytest.approx(START[None])


def start_pressing(robot):
    fixture = IdealArmFixture(robot)
    fixture.follows = False
    fixture.values["wrench"] = np.array([5.0, 0, 0, 0, 0, 0])
    fixture.send(fixture.make_chunk(make_action(0.05, 0.02)))
    fixture.tick(40)
    assert fixture.targets[-1, 0] == pytest.approx(0.35)
    return fixture


def test_force_hold_unloads_and_keeps_the_grip(robot):
    fixture = start_pressing(robot)
    fixture.values["wrench"] = np.array([151.0, 0, 0, 0, 0, 0])
    fixture.tick(100)
    assert (fixture.executor.state, fixture.executor.termination.reason) == ("hold", "force")
    assert fixture.targets[-1] == pytest.approx(START, abs=1e-6)
    assert [command.width for _, _, command in fixture.commands if command.width] == [0.02]
    with pytest.raises(ChronosError, match="over the limit"):
        fixture.executor.start(fixture.now_ns)


def test_arm_that_ignores_its_target_causes_a_hold(robot):
    fixture = IdealArmFixture(robot)
    fixture.follows = False
    for _ in range(30):
        fixture.send(fixture.make_chunk(make_action(0.29)))
        fixture.tick(10)
    assert fixture.executor.termination.reason == "not_following"
    assert fixture.targets[:, 0].max() <= 0.3 + robot.arms["arm"].limits.distance_m


def test_timing_beyond_the_trained_range_causes_a_hold(robot):
    fixture = IdealArmFixture(robot)
    fixture.executor.on_server_status(
        ServerStatus(0, "", "", timing_problem="Too slow."), fixture.now_ns
    )
    assert fixture.executor.termination == ("timing_out_of_range", "Too slow.")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"frame": "base"}, "frame 'base'"), ({"pose": START + (1, 0, 0, 0, 0, 0, 0)}, "outside")],
)
def test_start_is_refused(robot, options, message):
    with pytest.raises(ChronosError, match=message):
        IdealArmFixture(robot, **options)


def test_gripper_is_not_blended_and_has_its_own_lead(robot):
    fixture = IdealArmFixture(robot)
    rows = np.array([make_action(0, 0.1 if step < 8 else 0) for step in range(16)])
    fixture.send(fixture.make_chunk(rows, leads_ns=np.array([0, 200 * MS])))
    fixture.tick(30)
    fixture.send(fixture.make_chunk(make_action(0, 0.08)))
    fixture.tick()
    widths = {
        (t - EPOCH_NS) // MS - 10: command.width
        for t, _, command in fixture.commands
        if command.width is not None
    }
    assert (widths[200], widths[310]) == (0, pytest.approx(0.08))
