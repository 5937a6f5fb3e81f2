import pytest
import torch

from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.model.torch_backend import load_policy
from chronos_policy_ros.runtime.bundle.bundle import Bundle
from chronos_policy_ros.training.config import make_training_config
from chronos_policy_ros.training.pretrained_encoders import load_initial_encoders
from fixtures.support import ROOT

SHIPPED = ROOT / "models/conveyor"


def load_encoders(file, bundle, *changes):
    robot = load_robot(ROOT / f"config/{file}.yaml")
    return load_initial_encoders(
        robot, make_training_config("small", [f"pretrained={bundle}", *changes])
    )


def test_another_action_space_starts_from_a_bundles_encoder():
    shape, (encoder,) = load_encoders("conveyor-joints", SHIPPED)
    (expected_encoder,) = load_policy(Bundle.open(SHIPPED)).encoders
    pixels = 255 * torch.rand(2, 96, 96, 3, generator=torch.Generator().manual_seed(0))
    assert torch.equal(encoder(pixels), expected_encoder(pixels))
    assert shape.pretrained == "microsoft/resnet-18"


@pytest.mark.parametrize(("key", "bundle_value"), [("hues", 8), ("keypoints", 32)])
def test_setting_that_conflicts_with_the_bundles_encoder_is_refused(key, bundle_value):
    load_encoders("conveyor", SHIPPED, f"{key}={bundle_value}")
    with pytest.raises(ChronosError, match=f"has {key}={bundle_value}"):
        load_encoders("conveyor", SHIPPED, f"{key}=4")


def test_encoder_with_other_image_sizes_or_of_another_type_is_refused():
    with pytest.raises(ChronosError, match="same names, order and sizes"):
        load_encoders("pivoting", SHIPPED)
    with pytest.raises(ChronosError, match="no `landmarks` encoder"):
        load_encoders("conveyor", ROOT / "test/release/0.1.0/bundle")
