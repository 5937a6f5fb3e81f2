"""The swap service's allowlist and rollback check, without ROS."""

import shutil
from pathlib import Path

import pytest

from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.runtime.bundle_policy import BundlePolicy
from chronos_policy_ros.runtime.server import Server
from chronos_policy_ros.runtime.serving.swap import get_warm_up_error, open_requested_policy
from fixtures.support import EPOCH_NS, MODEL


@pytest.fixture
def import_marker(tmp_path, monkeypatch):
    """Write a class policy in several forms. Return the file that importing it creates."""
    monkeypatch.chdir(tmp_path)
    marker = tmp_path / "imported"
    Path("custom.py").write_text(f"open({str(marker)!r}, 'w').close()")
    Path("policy.yaml").write_text("version: 1\nmodel: custom.py:Policy")
    Path("link").symlink_to("policy.yaml")
    Path("checkpoint").mkdir()
    for name in ("config.json", "model.safetensors", "policy.yaml"):
        Path("checkpoint", name).write_text("{}")
    return marker


@pytest.mark.parametrize(
    "model",
    [
        "custom.py:Policy",
        "custom:Policy",
        "policy.yaml",
        "link",
        "checkpoint",
        ".",
        "ws://localhost",
    ],
)
def test_policy_that_is_not_allowed_is_refused_without_import(import_marker, robot, model):
    with pytest.raises(ChronosError, match="--allow-policy"):
        open_requested_policy(Path(model), [MODEL, Path("custom.py:Other")], robot)
    assert not import_marker.exists()


def test_directory_with_invalid_manifest_is_not_opened_as_checkpoint(import_marker, robot):
    Path("checkpoint/manifest.json").write_text("{}")
    with pytest.raises(ChronosError, match=r"manifest\.json: "):
        open_requested_policy(Path("checkpoint"), [], robot)


def test_allowed_policy_is_imported_through_an_equivalent_path(import_marker, robot):
    with pytest.raises(ChronosError, match="Policy"):
        open_requested_policy(Path("checkpoint/../link").absolute(), [Path("policy.yaml")], robot)
    assert import_marker.exists()


def test_bundle_loads_as_data_and_is_rolled_back_if_it_completed_no_request(import_marker, robot):
    bundle = Path(shutil.copytree(MODEL, "bundle.yaml"))
    for name in ("custom.py", "policy.yaml"):
        shutil.copy(name, bundle)
    policy = open_requested_policy(bundle, [], robot)
    assert isinstance(policy, BundlePolicy) and not import_marker.exists()
    assert "did not complete" in get_warm_up_error(Server(robot, policy), EPOCH_NS)
