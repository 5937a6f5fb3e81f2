import subprocess
import sys

import pytest

from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.evaluation.rollout import Rollout
from chronos_policy_ros.evaluation.simulated_stack import RolloutConfig
from chronos_policy_ros.ros.bringup import sandbox as sandbox_module
from chronos_policy_ros.runtime.bundle.bundle import Bundle
from fixtures.cli import invoke, invoke_json
from fixtures.support import (
    CONVEYOR,
    MODEL,
    ROOT,
    edit_robot_file,
    run_failing_command,
    run_json_command,
)


def test_eval_succeeds_and_is_deterministic():
    arguments = ["eval", "--model", MODEL, "--task", "conveyor", "--timing", "delay200"]
    first = run_json_command(*arguments, "--episodes", 2, "--seed", 7000)
    assert invoke_json(*arguments, "--episodes", 2, "--seed", 7000) == first
    # Eight episodes are enough to use worker processes.
    rest = invoke_json(*arguments, "--episodes", 8, "--seed", 7002)
    assert rest["episodes"] == sum(band["episodes"] for band in rest["speed_bands"].values()) == 8
    assert first["successes"] + rest["successes"] >= 8


def test_hold_counts_as_failure(tmp_path):
    robot = load_robot(edit_robot_file(tmp_path / "robot.yaml", {"arms.arm.limits.force_n": 0.5}))
    outcome = Rollout.run_episode(RolloutConfig("conveyor", robot, MODEL), 0)
    assert (outcome.success, outcome.picked, outcome.reason) == (False, False, "force")


@pytest.mark.parametrize("path", sorted(ROOT.glob("models/*")), ids=lambda path: path.name)
def test_shipped_model_is_small_and_uses_no_ground_truth(path):
    assert sum(file.stat().st_size for file in path.iterdir()) < 10**7
    sensors = {"camera", "pose", "gripper", "wrench", "finger_left", "finger_right"}
    assert set(Bundle.open(path).manifest.streams) <= sensors


@pytest.mark.parametrize("command", ["demo", "eval"])
def test_errors_are_one_line_and_write_nothing(tmp_path, command, sandbox, monkeypatch):
    assert "No model at" in run_failing_command(
        command, "--model", tmp_path / "missing", cwd=tmp_path
    )
    monkeypatch.chdir(tmp_path)
    # `demo` would otherwise move this process out of the test session's ROS domain.
    monkeypatch.setattr(sandbox_module, "enter_sandbox", lambda *_: sandbox)
    (tmp_path / "robot.yaml").write_text(CONVEYOR.read_text().replace("spacing_s", "spacing"))
    for option, value, expected in (
        ("--model", ROOT / "models/pivoting", "does not fit the robot file"),
        ("--timing", "late", "Unknown timing"),
        ("--config", tmp_path / "robot.yaml", "Did you mean 'spacing_s'?"),
    ):
        with pytest.raises(ChronosError) as error:
            invoke(command, option, value)
        (line,) = str(error.value).splitlines()
        assert expected in line
    assert [path.name for path in tmp_path.iterdir()] == ["robot.yaml"]


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        ("cli.main", "typer"),
        ("cli.app", "numpy"),
        ("evaluation.environment.rollout evaluation.environment.collect", "mujoco"),
        ("ros.nodes.executor ros.nodes.policy_server ros.nodes.observer sim.demo", "torch"),
        (
            "training.train training.upstream.converter data.validation.episode_report "
            "evaluation.rollout runtime.api",
            "rclpy",
        ),
    ],
)
def test_modules_import_without_unneeded_dependency(modules, absent):
    imports = "; ".join(f"import chronos_policy_ros.{module}" for module in modules.split())
    code = f"import sys; sys.modules['{absent}'] = None; {imports}"
    subprocess.run([sys.executable, "-c", code], check=True)
