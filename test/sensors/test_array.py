import numpy as np
import pytest

from chronos_policy_ros import serialization
from chronos_policy_ros.autoconfig.generator import generate_robot_file
from chronos_policy_ros.config.streams import TopicMessages, parse_stream
from chronos_policy_ros.sensors.reader import StreamReader
from fixtures.support import EPOCH_NS


def make_array(data, dimensions=(), offset=0, bits=32):
    types = serialization.TYPESTORE.types
    dims = [types["std_msgs/msg/MultiArrayDimension"]("", *pair) for pair in dimensions]
    layout = types["std_msgs/msg/MultiArrayLayout"](dims, offset)
    return types[f"std_msgs/msg/Float{bits}MultiArray"](layout, np.array(data, f"float{bits}"))


def read_array(message):
    keys = {"type": "array", "topic": "/pad", "length": 4, "element": str(message.data.dtype)}
    reader = StreamReader("pad", parse_stream(keys))
    return reader.read_serialized(serialization.serialize(message), EPOCH_NS), reader.health.problem


@pytest.mark.parametrize(
    "message",
    [
        make_array([1, 2, 3, 4]),
        make_array([1, 2, 3, 4], bits=64),
        make_array([1, 2, 3, 4], [(0, 0)]),
        make_array([1, 2, 3, 4], [(2, 0), (2, 0)]),
        make_array([np.nan, 1, 2, 3, 4], offset=1),
        make_array([9, 1, 2, np.nan, 3, 4, 9], [(2, 6), (2, 3)], offset=1),
    ],
)
def test_all_layouts_give_the_same_values_stamped_at_arrival(message):
    sample, _ = read_array(message)
    assert (sample.capture_ns, sample.value.tolist()) == (EPOCH_NS, [1, 2, 3, 4])
    assert sample.value.dtype == np.float64


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (make_array([1, 2, 3]), "3 numbers, not 4"),
        (make_array([]), "0 numbers, not 4"),
        (make_array([1, 2, np.nan, 4]), "NaN"),
        (make_array([1, 2, 3, 4, 5], [(2, 8), (2, 4)]), "layout of 2 x 2"),
        (make_array([1, 2, 3, 4, 5], [(2, 0), (2, 0)]), "layout of 2 x 2"),
        (make_array([1, 2, 3, 4], [(2**31, 1), (2**31, 1)]), "layout of"),
    ],
)
def test_invalid_array_is_rejected(message, expected):
    sample, error = read_array(message)
    assert sample is None
    assert expected in error


def test_init_proposes_tactile_topics_and_skips_command_topics():
    pads = ["/gripper/left_pad", "/xela/data"]
    commands = ["/arm_controller/commands", "/gripper/width", "/arm/setpoint", "/joint_pos"]
    messages = {topic: make_array([1, 2], bits=64) for topic in pads + commands}
    messages["/image"] = serialization.make_image_message(1, "", np.zeros((8, 8, 3), np.uint8))
    messages["/joint_states"] = serialization.make_joint_state_message(1, ["a", "b"], np.zeros(2))
    types = {topic: message.__msgtype__ for topic, message in messages.items()}
    text = generate_robot_file(
        types, {topic: TopicMessages(types[topic], [messages[topic]]) for topic in types}
    )
    streams, _ = text.split("arms:")
    assert [topic for topic in pads + commands if topic in streams] == pads
