import math
from types import SimpleNamespace

import numpy as np
import pytest

from chronos_policy_ros import serialization
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.geometry.actions import ArmActions
from chronos_policy_ros.geometry.angles import unwrap_positions
from chronos_policy_ros.runtime.bundle.processing import (
    shift_to_driver_revolution,
    shift_to_model_revolution,
)
from chronos_policy_ros.sensors.joints import JointStream
from chronos_policy_ros.sensors.reader import StreamReader
from fixtures.support import EPOCH_NS, ROOT, edit_robot_file

STREAM = JointStream(type="joints", topic="/joint_states", names=("plain", "endless"))
WAVE = 0.3 * np.sin(np.arange(600) / 50 + 1)


def make_readings(angles, lowest=-math.pi):
    return np.stack([WAVE[: len(angles)], (angles - lowest) % math.tau + lowest], axis=1)


@pytest.mark.parametrize("lowest", [-math.pi, 0])
@pytest.mark.parametrize("motion", [WAVE, -WAVE, np.linspace(0, 20, 600)])
def test_a_wrapped_joint_becomes_continuous(lowest, motion):
    readings = make_readings(lowest + motion + 0.01, lowest)
    continuous, wrapped = unwrap_positions(readings)
    assert wrapped == [1]
    assert np.array_equal(continuous[0], readings[0])
    assert np.allclose(np.diff(continuous, axis=0), np.diff([WAVE, motion]).T)


@pytest.mark.parametrize("spike", [-12.47, 0.0, 1.0, 6.2])
def test_outlier_neither_creates_nor_hides_a_wrap(spike):
    plain = np.stack([WAVE, WAVE + 0.9], axis=1)
    plain[300] = spike
    assert unwrap_positions(plain[:, 1:])[1] == []
    readings = make_readings(math.pi + WAVE)
    crossing = np.flatnonzero(np.abs(np.diff(readings[:, 1])) > 1)[0]
    readings[crossing, 1] = spike
    continuous = np.delete(unwrap_positions(readings)[0][:, 1], crossing)
    assert np.abs(np.diff(continuous)).max() < 0.02


def make_trained_stream(*episodes):
    values, wrapped = zip(*map(unwrap_positions, episodes), strict=True)
    return STREAM.as_trained("", np.concatenate(values), set().union(*wrapped))


@pytest.mark.parametrize(
    "episodes",
    [
        [math.pi + WAVE, math.pi - WAVE],
        [math.pi - 0.16 + WAVE / 2, math.pi + 0.16 + WAVE / 2],
        [math.pi - 0.31 + WAVE],
    ],
    ids=["crossing", "one on each side", "only close"],
)
def test_model_input_is_independent_of_the_starting_revolution(episodes):
    trained = make_trained_stream(*map(make_readings, episodes))
    assert list(trained.turn_centres_rad) == ["endless"]
    live = make_readings(math.pi + WAVE)
    encoded = trained.encode_values(live.reshape(-1, 3, 2), None)
    assert np.allclose(np.diff(encoded.reshape(-1, 2), axis=0), np.diff(WAVE)[:, None])
    for revolutions in (-1, 0, 1):
        recorded = unwrap_positions(live)[0] + (0, revolutions * math.tau)
        assert np.allclose(trained.encode_values(recorded.reshape(-1, 3, 2), None), encoded)


def test_multi_turn_joint_is_not_wrapped():
    beyond = np.stack([WAVE, math.pi + WAVE], axis=1)
    assert make_trained_stream(beyond) == STREAM


@pytest.mark.parametrize("reading", [3.1, -3.1, 0.2])
def test_chunk_is_continuous_with_the_driver_reading(reading):
    trained = make_trained_stream(make_readings(np.linspace(0, 20, 600)))
    arms = [ArmActions("pose", "tool", gripper=True), ArmActions("joints", "joints", joints=2)]
    manifest = SimpleNamespace(
        arms={i: SimpleNamespace(actions=arm) for i, arm in enumerate(arms)},
        streams={"joints": SimpleNamespace(config=trained)},
    )
    windows = {"joints": SimpleNamespace(values=np.array([[0.0, reading]]))}
    expected = np.ones((16, 10))
    expected[:, 9] = reading + np.linspace(0, 1, 16)
    learned = shift_to_model_revolution(manifest, expected + np.eye(10)[9] * 2 * math.tau, windows)
    assert learned[0, 9] == pytest.approx(
        trained.encode_values(windows["joints"].values, None)[0, 1]
    )
    assert np.allclose(shift_to_driver_revolution(manifest, learned, windows), expected)


def test_decoder_preserves_wrapped_readings():
    reader = StreamReader("joints", make_trained_stream(make_readings(math.pi + WAVE)))
    for step, row in enumerate(make_readings(math.pi + WAVE)):
        message = serialization.make_joint_state_message(EPOCH_NS + step, STREAM.names, row)
        assert np.array_equal(reader.read(message, EPOCH_NS + step).value, row)


@pytest.mark.parametrize(
    ("keys", "value", "can_move"),
    [
        ({}, 90, True),
        ({"unit": "deg"}, math.pi / 2, False),
        ({"unit": "deg", "command_unit": "rad"}, math.pi / 2, True),
        ({"command_unit": "deg"}, 90, False),
    ],
)
def test_degrees_are_converted_on_input_and_rejected_as_command_unit(
    tmp_path, keys, value, can_move
):
    changes = {f"streams.joints.{key}": unit for key, unit in keys.items()}
    robot = load_robot(
        edit_robot_file(tmp_path / "robot.yaml", changes, ROOT / "config/joint-arm.yaml")
    )
    stream = robot.streams["joints"]
    message = serialization.make_joint_state_message(
        EPOCH_NS, stream.names, np.full(len(stream.names), 90.0)
    )
    assert np.allclose(StreamReader("joints", stream).read(message, EPOCH_NS).value, value)
    assert bool(robot.motion_errors) != can_move
