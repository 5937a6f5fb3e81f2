import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

import chronos_policy_ros.benchmarks  # lets torch and MuJoCo share this process
import chronos_policy_ros.training  # noqa: F401 - limits the hub's timeout before its import
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.ros.bringup.sandbox import enter_sandbox
from chronos_policy_ros.ros.core.typesupport import require_ros
from fixtures.support import CONVEYOR

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def sandbox():
    """Isolate the ROS domain from real robots, and run logs from the user's state directory."""
    with tempfile.TemporaryDirectory() as state_home:
        os.environ.update(XDG_STATE_HOME=state_home, QT_QPA_PLATFORM="offscreen")
        os.environ["CHRONOS_SANDBOX"] = str(domain := enter_sandbox())
        yield domain


@pytest.fixture(scope="session", autouse=True)
def decode_cache(tmp_path_factory):
    """Use a temporary cache that shares only built messages, downloaded models and fonts."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache = tmp_path_factory.mktemp("cache")
    (cache / "chronos").mkdir()
    for shared in ("chronos/messages", "huggingface", "matplotlib"):
        (user_cache / shared).mkdir(parents=True, exist_ok=True)
        (cache / shared).symlink_to(user_cache / shared)
    os.environ["XDG_CACHE_HOME"] = str(cache)


@pytest.fixture(scope="session")
def robot():
    return load_robot(CONVEYOR)


@pytest.fixture(scope="session")
def demonstrations(tmp_path_factory):
    from chronos_policy_ros.sim.collect import collect_demonstrations
    from chronos_policy_ros.sim.config import SimConfig

    directory = tmp_path_factory.mktemp("demonstrations")
    list(
        collect_demonstrations(
            "conveyor", 4, directory, 0, SimConfig(camera_hz=30, camera_delay_s=0.15)
        )
    )
    return directory


@pytest.fixture
def connection():
    from chronos_policy_ros.ros.core.node_handle import NodeHandle

    require_ros()
    with NodeHandle("_test") as connection:
        yield connection
