"""Visual randomization of the simulated tasks."""

import cv2
import numpy as np
import pytest

from chronos_policy_ros.cli.simulation import sim
from chronos_policy_ros.config.file import load_robot
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.sim.config import SimConfig, get_task_robot_file, get_task_scene
from chronos_policy_ros.sim.processes import make_sim_options
from chronos_policy_ros.sim.tasks import TASKS
from chronos_policy_ros.sim.tasks.registry import get_simulator, load_task
from chronos_policy_ros.sim.visual_randomization import VisualRandomization

SCENES = sorted({get_task_scene(task) for task in TASKS})
IDENTITY = VisualRandomization(np.ones(3), np.zeros(2), ())


def render_image(task, randomization: VisualRandomization):
    world, drivers = get_simulator(task, SimConfig(), "another-day")
    drivers.camera.randomization = randomization
    return drivers.camera.render(world.data).astype(np.float32)


def sample_randomization(task, seed) -> VisualRandomization:
    _, drivers = get_simulator(task, SimConfig(), "another-day")
    drivers.reset(seed)
    return drivers.camera.randomization


@pytest.mark.parametrize("task", SCENES)
def test_distractors_are_visible_in_crop_and_on_a_free_surface(task):
    crop = load_robot(get_task_robot_file(task)).streams["camera"].crop
    left, top, width, height = crop or (0, 0, *SimConfig().image_size)
    tops_m = [area.top_m for area in load_task(task).scene_spec.free_areas]
    for seed in range(8):
        randomization = sample_randomization(task, seed)
        gain_rgb, camera_shift, distractors = randomization
        background = render_image(task, VisualRandomization(gain_rgb, camera_shift, ()))
        assert distractors
        for distractor in randomization.distractors:
            image = render_image(task, VisualRandomization(gain_rgb, camera_shift, (distractor,)))
            changed = (image != background).any(axis=2)
            assert changed[top : top + height, left : left + width].sum() >= 8
            assert np.isclose(
                distractor.centre_m[2] - distractor.half_size_m[2], tops_m, atol=1e-4
            ).any()


def test_randomization_spans_its_ranges_and_no_distractor_resembles_the_cube():
    samples = [sample_randomization("conveyor", seed) for seed in range(150)]
    gains, shifts, distractor_sets = zip(*samples, strict=True)
    assert 0.75 * 0.9 <= np.min(gains) < 0.72 and 1.3 < np.max(gains) <= 1.25 * 1.1
    assert 0.029 < np.abs(shifts).max() <= 0.03
    assert {len(distractors) for distractors in distractor_sets} == {1, 2, 3}
    colors = np.array([item.rgb for distractors in distractor_sets for item in distractors])
    assert np.linalg.norm(colors - (0.87, 0.68, 0.4), axis=1).min() >= 0.25


def test_image_changes_by_gain_and_camera_shift():
    sample_randomization("pivoting", 0)
    baseline = render_image("pivoting", IDENTITY)
    tinted = render_image(
        "pivoting", VisualRandomization(np.array([1.25, 1, 0.75]), np.zeros(2), ())
    )
    assert tinted.mean((0, 1)) / baseline.mean((0, 1)) == pytest.approx([1.25, 1, 0.75], abs=0.01)
    shifted = render_image("pivoting", VisualRandomization(np.ones(3), np.array([0.03, -0.03]), ()))
    match = cv2.matchTemplate(shifted, baseline[64:192, 64:192], cv2.TM_SQDIFF)
    assert cv2.minMaxLoc(match)[2] == (64 - 8, 64 - 8)


@pytest.mark.parametrize("task", SCENES)
def test_randomization_is_seeded_and_leaves_physics_unchanged(task):
    states, frames = [], []
    for look in ("usual", "another-day", "another-day"):
        world, drivers = get_simulator(task, SimConfig(), look)
        drivers.reset(3)
        for _ in range(50):
            world.step()
        frames.append(drivers.camera.render(world.data))
        states.append(world.data.qpos.copy())
    assert (states[0] == states[1]).all()
    assert (frames[1] == frames[2]).all() and (frames[0] != frames[1]).any()


def test_unknown_look_and_randomized_demonstrations_are_rejected():
    with pytest.raises(
        ChronosError, match=r"Unknown look 'night'\. Choose from usual, another-day"
    ):
        make_sim_options("conveyor", look="night")
    with pytest.raises(ChronosError, match="no demonstration is collected"):
        sim(look="another-day", episodes=2)
