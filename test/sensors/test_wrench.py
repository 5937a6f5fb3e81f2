from types import SimpleNamespace

import numpy as np
import pytest

from chronos_policy_ros import serialization
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.config.streams import parse_stream
from chronos_policy_ros.runtime.bundle.bundle import Bundle
from chronos_policy_ros.runtime.bundle.manifest import Manifest
from chronos_policy_ros.runtime.bundle_policy import BundlePolicy
from chronos_policy_ros.runtime.server import Server
from chronos_policy_ros.sensors.reader import StreamReader
from chronos_policy_ros.sensors.wrench import WrenchStream
from fixtures.support import EPOCH_NS, ROOT, edit_robot_file

FRANKA = "/left/franka_robot_state_broadcaster/external_wrench_in_stiffness_frame"
PUBLISHED = np.arange(1.0, 7)


def read_sample(stream):
    message = serialization.make_wrench_message(EPOCH_NS, "", PUBLISHED)
    return StreamReader("wrench", stream).read(message, EPOCH_NS).value


@pytest.mark.parametrize(
    ("topic", "acts", "sign"),
    [("/ft", None, 1), ("/ft", "by_robot", -1), (FRANKA, None, -1), (FRANKA, "on_robot", 1)],
)
def test_a_sample_is_the_wrench_on_the_robot(topic, acts, sign):
    stream = parse_stream({"type": "wrench", "topic": topic, "acts": acts})
    assert np.array_equal(read_sample(stream), sign * PUBLISHED)
    assert stream.decoding_settings["negated"] == (sign < 0)


def test_init_proposes_the_franka_sign_convention():
    assert next(WrenchStream.drafts(FRANKA, {})).keys["acts"] == "by_robot"


@pytest.mark.parametrize(("recorded", "sign"), [(False, 1), (True, -1)])
def test_bundle_receives_the_sign_that_it_was_trained_on(tmp_path, recorded, sign):
    changes = {"streams.wrench.topic": FRANKA}
    robot = load_robot(
        edit_robot_file(tmp_path / "robot.yaml", changes, ROOT / "config/pivoting.yaml")
    )
    stream = robot.streams["wrench"]
    manifest = Bundle.open(ROOT / "models/pivoting").manifest.model_dump()
    manifest["streams"]["wrench"]["config"] = (
        stream.as_trained() if recorded else stream
    ).model_dump()
    assert ("acts" in manifest["streams"]["wrench"]["config"]) == recorded
    bundle = Bundle(tmp_path, Manifest(**manifest))
    server = Server(robot, BundlePolicy(bundle, SimpleNamespace(name="unused")))
    server.add_sample("wrench", EPOCH_NS, read_sample(stream), EPOCH_NS)
    assert np.array_equal(server.runner.histories["wrench"].to_arrays()[1][0], sign * PUBLISHED)
