"""Rejection of a camera whose view differs from its view in training."""

import shutil
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import pytest

from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.evaluation.rollout import Rollout
from chronos_policy_ros.evaluation.simulated_stack import RolloutConfig
from chronos_policy_ros.messages import ExecutorStatus
from chronos_policy_ros.runtime.bundle.bundle import SCENES, Bundle
from chronos_policy_ros.runtime.factory import open_policy
from chronos_policy_ros.runtime.scene_check.checker import SceneChecker
from chronos_policy_ros.runtime.scene_check.reference import write_scenes
from chronos_policy_ros.runtime.scene_check.similarity import ReferenceDescriptors, make_thumbnail
from chronos_policy_ros.runtime.server import Server
from chronos_policy_ros.sensors.camera.depth import convert_depth_to_rgb
from chronos_policy_ros.sensors.camera.preprocessing import crop_and_resize
from chronos_policy_ros.sim.config import SimConfig, get_task_robot_file
from chronos_policy_ros.sim.tasks.registry import get_simulator
from chronos_policy_ros.timing.units import MS, SECOND
from chronos_policy_ros.training.scenes import SampledImages, add_scenes, fit_scenes
from fixtures.support import EPOCH_NS, MODEL, ROOT, edit_robot_file

DARK = np.random.default_rng(0).integers(0, 20, (96, 96, 3), np.uint8)


@pytest.fixture(scope="module")
def model(robot, demonstrations, tmp_path_factory):
    directory = shutil.copytree(MODEL, tmp_path_factory.mktemp("scene") / "model")
    add_scenes(directory, robot, [demonstrations])
    return directory


@cache
def render_start_frame(seed, task="conveyor", look="usual"):
    world, drivers = get_simulator(task, SimConfig(), look)
    drivers.reset(seed)
    frame = crop_and_resize(drivers.camera.render(world.data), load_camera_stream(task))
    return cv2.resize(frame, (96, 96))


@cache
def load_camera_stream(task):
    return load_robot(get_task_robot_file(task)).streams["camera"]


def diagnose_frame(scenes, frame, camera="camera"):
    return SceneChecker(scenes).diagnose_camera(camera, make_thumbnail(frame))


def render_hand(rows=96):
    """Return a conveyor frame whose top rows are covered by shaded skin with sensor noise."""
    rng = np.random.default_rng(0)
    shading = cv2.resize(rng.uniform(0.5, 1, (3, 3)), (96, 96), interpolation=cv2.INTER_CUBIC)
    frame = render_start_frame(0).copy()
    frame[:rows] = (shading[..., None] * (200, 120, 100) + rng.normal(0, 4, (96, 96, 3)))[:rows]
    return frame


def test_visual_randomization_is_accepted(model):
    check = SceneChecker(Bundle.open(model).scenes)
    for seed in range(20):
        frame = render_start_frame(seed, look="another-day")
        assert check.diagnose_camera("camera", make_thumbnail(frame)) == ""


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (lambda: DARK, "almost blank"),
        (render_hand, "almost blank"),
        (lambda: render_hand(60), "half of its view is blank"),
        (lambda: render_start_frame(0) // 5, "unlike the training data"),
        (lambda: render_start_frame(0, "pivoting"), "unlike the training data"),
        (lambda: render_start_frame(0)[::-1, ::-1], "unlike the training data (layout"),
        (lambda: np.roll(render_start_frame(0), 28, axis=1), "unlike the training data (layout"),
    ],
)
def test_covered_dim_or_moved_camera_is_rejected(model, frame, message):
    assert message in diagnose_frame(Bundle.open(model).scenes, frame())


def test_swapped_cameras_with_similar_views_are_detected():
    def render_views(seed):
        frame = render_start_frame(seed)
        return {"left": frame[:, :80], "right": frame[:, 16:]}

    scenes = fit_scenes(
        {
            name: SampledImages([[render_views(seed)[name]] for seed in range(3)])
            for name in ("left", "right")
        }
    )
    left, right = render_views(9).values()
    assert not SceneChecker(scenes).find_errors({"left": left, "right": right}, 0)
    first, second = SceneChecker(scenes).find_errors({"left": right, "right": left}, 0)
    assert first.startswith("left: it shows what 'right' showed")
    assert second.startswith("right: it shows what 'left' showed")


def test_covered_training_frames_do_not_admit_a_covered_camera():
    episodes = [[DARK, render_start_frame(seed), render_start_frame(seed + 3)] for seed in range(3)]
    assert "almost blank" in diagnose_frame(fit_scenes({"camera": SampledImages(episodes)}), DARK)


def test_depth_scene_is_learned_from_one_episode():
    def render_depth(box_column):
        metres = np.linspace(1.5, 0.7, 96)[:, None].repeat(96, axis=1)
        metres[10:50, 60:80] = 0.6
        metres[60:72, box_column : box_column + 12] = 0.5
        return convert_depth_to_rgb(metres, (0.3, 2.0), lambda pixels: pixels)

    scenes = fit_scenes(
        {"camera": SampledImages([[render_depth(10), render_depth(30)]], is_depth=True)}
    )
    assert not diagnose_frame(scenes, np.roll(render_depth(45), 4, axis=1))
    assert diagnose_frame(scenes, np.zeros((96, 96, 3), np.uint8))
    assert diagnose_frame(scenes, render_depth(10)[::-1])


def get_camera_errors(server, frame, now_ns):
    server.add_sample("camera", now_ns, frame, now_ns)
    return [line for line in server.get_status(now_ns, {}).problems if line.startswith("camera")]


def test_comparison_image_exists_until_the_camera_is_uncovered(model, robot):
    server = Server(robot, open_policy(model, robot))
    (error,) = get_camera_errors(server, DARK, EPOCH_NS)
    image = cv2.imread(str(Path(error.split(" in ")[-1])))[..., ::-1]
    current, trained = (cv2.resize(half[24:-4, 4:-4], (64, 64)) for half in np.hsplit(image, 2))
    references = Bundle.open(model).scenes["camera"].references.astype(int)
    assert current.max() < 20 and np.abs(references - trained).mean(axis=(1, 2, 3)).min() < 3
    assert not get_camera_errors(server, render_start_frame(0), EPOCH_NS + SECOND)
    assert server.scene_checker.comparison_image is None


def test_frames_are_compared_only_between_runs_and_when_they_change(model, robot, monkeypatch):
    compared, original = [], ReferenceDescriptors.compute_similarity
    monkeypatch.setattr(
        ReferenceDescriptors, "compute_similarity", lambda *a: compared.append(1) or original(*a)
    )
    server, frame = Server(robot, open_policy(model, robot)), render_start_frame(0)
    for tick in range(20):
        get_camera_errors(server, frame, EPOCH_NS + tick * 50 * MS)
    server.on_executor_status(ExecutorStatus(0, 1, EPOCH_NS, "running"))
    assert not get_camera_errors(server, DARK, EPOCH_NS + 2 * SECOND)
    assert len(compared) == 1
    server.on_executor_status(ExecutorStatus(0, 2, EPOCH_NS, "shadow"))
    assert get_camera_errors(server, DARK, EPOCH_NS + 3 * SECOND)


def test_camera_is_rejected_even_if_the_image_cannot_be_saved(model, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    (error,) = SceneChecker(Bundle.open(model).scenes).find_errors({"camera": DARK}, 0)
    assert "almost blank" in error and "could not be saved" in error


def test_start_in_another_scene_is_rejected_unless_the_check_is_disabled(model, tmp_path):
    other = shutil.copytree(model, tmp_path / "model")
    scene = Bundle.open(model).scenes["camera"]
    write_scenes({"camera": scene._replace(references=scene.references[:, ::-1])}, other / SCENES)

    def start(changes):
        robot = load_robot(edit_robot_file(tmp_path / "robot.yaml", changes))
        episode = Rollout(RolloutConfig("conveyor", robot, other), 0)
        next(episode.iter_ticks())
        return episode.executor.state

    with pytest.raises(ChronosError, match="camera: it shows something unlike the training data"):
        start({})
    assert start({"policy.check_scene": False}) == "running"


def test_version_1_bundle_has_no_scenes():
    assert not Bundle.open(ROOT / "test/release/0.1.0/bundle").spec.scenes


def test_damaged_scenes_file_raises_a_chronos_error(model, robot, tmp_path):
    directory = shutil.copytree(model, tmp_path / "model")
    original, path = (model / SCENES).read_bytes(), directory / SCENES
    write_scenes({"wrist": Bundle.open(model).scenes["camera"]}, path)
    corrupted = original[:900] + bytes(50) + original[950:]
    for data in (path.read_bytes(), b"", original[: len(original) // 2], corrupted):
        path.write_bytes(data)
        with pytest.raises(ChronosError, match=r"scenes\.npz is missing or damaged"):
            Bundle.open(directory).check_matches(robot)
