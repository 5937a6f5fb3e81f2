"""When a chunk takes effect, and how often the controller is commanded."""

import numpy as np
import pytest

from chronos_policy_ros.timing.units import MS
from fixtures.executor.arm import HOME, PERIOD_NS, STOP, ExecutorFixture, make_robot, translate

GOAL = translate(HOME, 0.01)


def start_at_rest():
    rig = ExecutorFixture(make_robot()).start()
    rig.play(HOME, 0.05)
    return rig


@pytest.mark.parametrize("delay_ms", [1, 7])
def test_early_target_already_follows_the_chunk(delay_ms):
    rig, on_tick = start_at_rest(), start_at_rest()
    rig.send_between_ticks(GOAL, delay_ms * MS)
    on_tick.send(GOAL)
    on_tick.tick(2)
    assert len(rig.commands) == len(on_tick.commands)
    assert rig.targets[-2, 0] - HOME[0] > 1e-5
    assert rig.targets[-1] == pytest.approx(on_tick.targets[-1], abs=5e-5)


def test_no_tick_pattern_exceeds_the_controller_rate():
    rig, sent_ns = start_at_rest(), []
    for interval_ns in rig.rng.integers(1, 3 * MS, 300).tolist():
        count = len(rig.commands)
        rig.tick(1, interval_ns)
        if len(rig.commands) > count:
            sent_ns.append(rig.now_ns)
    assert len(sent_ns) > 40
    assert np.diff(sent_ns).min() >= PERIOD_NS / 2
    offsets_ns = np.array(sent_ns) - sent_ns[0] - PERIOD_NS * np.arange(len(sent_ns))
    assert offsets_ns.min() > -1.5 * PERIOD_NS


def test_stop_discards_a_partly_joined_chunk():
    rig = start_at_rest()
    rig.joins_in_steps = True
    rig.send(GOAL)
    rig.tick(2)
    assert rig.executor.is_joining
    rig.executor.terminate(STOP)
    assert not rig.executor.is_joining
    rig.wait_until_stopped()
    assert (rig.targets == HOME).all()
