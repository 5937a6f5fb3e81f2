import pytest
from accelerate.state import AcceleratorState

from chronos_policy_ros.data.episodes.selection import load_episodes
from chronos_policy_ros.timing.units import SECOND
from chronos_policy_ros.training.data.dataset import TrainingDataset


@pytest.fixture(scope="session")
def dataset(robot, demonstrations, tmp_path_factory):
    episodes = load_episodes(robot, [demonstrations])
    return TrainingDataset(robot, episodes, SECOND, tmp_path_factory.mktemp("dataset") / "tables")


@pytest.fixture(autouse=True)
def reset_accelerator():
    """Reset Accelerate's process-wide state, which refuses a second precision."""
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
