"""`eval` and `collect` in a Gymnasium environment."""

import numpy as np
import pytest

from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.data.rosbag.reader import find_single_bag
from chronos_policy_ros.data.validation.episode_report import filter_valid_times, review_bag
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.evaluation.environment.actions import join_commands, split_action
from chronos_policy_ros.evaluation.environment.episode import _get_environment
from chronos_policy_ros.evaluation.environment.rollout import EnvironmentRollout
from chronos_policy_ros.evaluation.simulated_stack import RolloutConfig
from chronos_policy_ros.timing.units import SIMULATED_EPOCH_NS, to_ns
from fixtures.cli import invoke, invoke_json
from fixtures.environment import STEP_S, ConveyorEnvironment
from fixtures.support import CONVEYOR, MODEL, ROOT, edit_robot_file

ENVIRONMENT = "fixtures.environment:ConveyorEnvironment"
SHORT_ENVIRONMENT = "fixtures.environment:make_short_environment"
EXPERT = "fixtures.environment:make_expert"
OPTIONS = ("--model", MODEL, "--config", CONVEYOR, "--episodes", 1)


def test_shipped_model_succeeds_within_limits_and_unused_images_are_not_rendered(robot):
    rollout = EnvironmentRollout(RolloutConfig(ENVIRONMENT, robot, MODEL, "delay200"), 7000)
    list(rollout.iter_ticks())
    environment = rollout._episode.environment
    actions = np.array(environment.actions)
    assert rollout.outcome.success
    assert rollout.outcome.duration_s == pytest.approx(len(actions) * STEP_S)
    speeds = np.linalg.norm(np.diff(actions[:, :3], axis=0), axis=1) / STEP_S
    assert 0.2 < speeds.max() <= robot.arms["arm"].limits.speed_m_per_s + 1e-6
    assert environment.render_count < len(actions)


def test_truncation_and_hold_are_failures(tmp_path):
    result = invoke_json("eval", "--env", SHORT_ENVIRONMENT, *OPTIONS)
    assert (result["successes"], result["reasons"]) == (0, {"timeout": 1})
    config = edit_robot_file(tmp_path / "robot.yaml", {"arms.arm.limits.force_n": 0.5})
    result = invoke_json("eval", "--env", ENVIRONMENT, *OPTIONS, "--config", config)
    assert result["reasons"] == {"force": 1}


def test_collected_labels_are_the_experts_actions(robot, tmp_path):
    arguments = ["--expert", EXPERT, "--config", CONVEYOR, "--episodes", 1, "--out", tmp_path]
    with pytest.raises(ChronosError, match="failed 20 times"):
        invoke("collect", "--env", SHORT_ENVIRONMENT, *arguments)
    assert not list(tmp_path.iterdir())
    assert invoke_json("collect", "--env", ENVIRONMENT, *arguments)["episodes"] == 1
    actions = np.array(_get_environment(ENVIRONMENT).actions)
    (review,) = review_bag(robot, find_single_bag(tmp_path / "episode_000000"))
    assert review.episode.succeeded and not review.findings
    labels = filter_valid_times(robot, review.episode)[1].labels
    times_ns = SIMULATED_EPOCH_NS + np.arange(len(actions)) * to_ns(STEP_S)
    inside = (labels.times_ns[0] <= times_ns) & (times_ns <= labels.times_ns[-1])
    assert inside.mean() > 0.9
    positions = labels.interpolate(times_ns[inside])[:, :3]
    assert positions == pytest.approx(actions[inside, :3], abs=1e-3)
    with pytest.raises(ChronosError, match="exists"):
        invoke("collect", "--env", ENVIRONMENT, *arguments)


@pytest.mark.parametrize("name", ["conveyor", "conveyor-joints", "aloha"])
def test_split_and_joined_action_is_unchanged(name):
    robot = load_robot(ROOT / f"config/{name}.yaml")
    action = np.arange(float(robot.action_space.width))
    assert (join_commands(robot, split_action(robot, action)) == action).all()
    with pytest.raises(ChronosError, match=f"Return {len(action)} finite numbers"):
        split_action(robot, action[1:])


@pytest.mark.parametrize(
    ("attribute", "value", "expected"),
    [
        ("metadata", {}, "render_fps"),
        ("_observe", lambda _: np.zeros(3), "Return a dict with the keys camera, pose"),
        ("_observe", lambda _: {"griper": 0}, "no 'gripper'.*Did you mean 'griper'"),
        ("render", lambda _: np.zeros((3, 256, 256)), "'camera': give uint8 RGB"),
        ("step", lambda self, _: (self._observe(), 0, True, False, {}), "no `success`"),
    ],
)
def test_wrong_environment_is_refused_by_cause(monkeypatch, attribute, value, expected):
    monkeypatch.setattr(ConveyorEnvironment, attribute, value)
    with pytest.raises(ChronosError, match=expected):
        invoke("eval", "--env", ENVIRONMENT, *OPTIONS)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("--env", "Conveyor-v0", *OPTIONS), "not MODULE:NAME"),
        (("--env", "missing:make", *OPTIONS), "Cannot load missing:make"),
        (("--env", ENVIRONMENT, "--model", MODEL), "needs --config"),
        (("--env", ENVIRONMENT, "--task", "cup", *OPTIONS), "--task does not apply"),
    ],
)
def test_wrong_options_are_refused(arguments, expected):
    with pytest.raises(ChronosError, match=expected):
        invoke("eval", *arguments)
