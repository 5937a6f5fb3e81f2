"""Visual randomization (`--look another-day`): lighting, camera rotation and distractors."""

import math
from typing import NamedTuple

import mujoco
import numpy as np

from chronos_policy_ros.array_types import Floats
from chronos_policy_ros.sim.task import Area, SceneObject, SceneSpec
from chronos_policy_ros.sim.world import World

_MAX_BRIGHTNESS_CHANGE = 0.25
_MAX_COLOR_CHANGE = 0.10
_MAX_CAMERA_SHIFT = 0.03
"""Per image axis, as a fraction of the field of view."""
_MAX_DISTRACTORS = 3
_SIDE_RANGE_M = (0.03, 0.06)
_SIMILAR_RGB_DISTANCE = 0.25
_SIMILAR_SIZE_RATIO = 2
# A distractor's base is this fraction of the view inside the crop, so it stays visible.
_CROP_MARGIN = _MAX_CAMERA_SHIFT + 0.02
_MAX_ATTEMPTS = 1000
_SHAPES = (
    mujoco.mjtGeom.mjGEOM_BOX,
    mujoco.mjtGeom.mjGEOM_CYLINDER,
    mujoco.mjtGeom.mjGEOM_ELLIPSOID,
)
# Separates these random draws from the task's, which use the same seed.
_RNG_STREAM = 0xDA7

CropFractions = tuple[float, float, float, float]
"""A crop's left, top, width and height, as fractions of the image size."""


class Distractor(NamedTuple):
    """An object that is unrelated to the task. It is rendered, but has no collisions."""

    shape: int
    half_size_m: Floats
    centre_m: Floats
    yaw_rad: float
    rgb: Floats


class VisualRandomization(NamedTuple):
    gain_rgb: Floats
    """The gain applied to every light."""
    camera_shift: Floats
    """The camera's rotation to the right and up, as fractions of its field of view."""
    distractors: tuple[Distractor, ...]

    def apply(self, scene: mujoco.MjvScene) -> None:
        """Modify `scene` before it is rendered. The model and its physics are unchanged."""
        for light in scene.lights[: scene.nlight]:
            light.ambient *= self.gain_rgb
            light.diffuse *= self.gain_rgb
        for camera in scene.camera:
            span = (camera.frustum_top - camera.frustum_bottom) / camera.frustum_near
            right = np.cross(camera.forward, camera.up)
            forward = camera.forward + span * (
                self.camera_shift[0] * right + self.camera_shift[1] * camera.up
            )
            up = np.cross(right, forward)
            camera.forward, camera.up = forward / np.linalg.norm(forward), up / np.linalg.norm(up)
        for distractor in self.distractors:
            sine, cosine = math.sin(distractor.yaw_rad), math.cos(distractor.yaw_rad)
            axes = np.array([cosine, -sine, 0, sine, cosine, 0, 0, 0, 1])
            size = distractor.half_size_m
            if distractor.shape == mujoco.mjtGeom.mjGEOM_CYLINDER:
                size = size[[0, 2, 2]]
            rgba = np.append(distractor.rgb, 1).astype(np.float32)
            geom = scene.geoms[scene.ngeom]
            mujoco.mjv_initGeom(geom, distractor.shape, size, distractor.centre_m, axes, rgba)
            scene.ngeom += 1


def sample_visual_randomization(
    world: World, scene: SceneSpec, crop: CropFractions
) -> VisualRandomization:
    """Sample a randomization from `world.seed`. The world must have just been reset."""
    rng = np.random.default_rng([world.seed, _RNG_STREAM])
    brightness = 1 + rng.uniform(-_MAX_BRIGHTNESS_CHANGE, _MAX_BRIGHTNESS_CHANGE)
    gain_rgb = brightness * (1 + rng.uniform(-_MAX_COLOR_CHANGE, _MAX_COLOR_CHANGE, 3))
    camera_shift = rng.uniform(-_MAX_CAMERA_SHIFT, _MAX_CAMERA_SHIFT, 2)
    distractor_count = rng.integers(1, _MAX_DISTRACTORS, endpoint=True)
    distractors: list[Distractor] = []
    for _ in range(_MAX_ATTEMPTS):
        base_m = _sample_visible_point(world, crop, rng)
        if not any(_contains_distractor(area, base_m) for area in scene.free_areas):
            continue
        if any(
            math.dist(base_m[:2], other.centre_m[:2]) < 1.5 * _SIDE_RANGE_M[1]
            for other in distractors
        ):
            continue
        distractors.append(_sample_distractor(base_m, scene.objects, rng))
        if len(distractors) == distractor_count:
            break
    return VisualRandomization(gain_rgb, camera_shift, tuple(distractors))


def _sample_visible_point(world: World, crop: CropFractions, rng: np.random.Generator) -> Floats:
    """Return the 3D point seen at a random pixel of `crop`, or NaN if the ray hits nothing."""
    left, top, width, height = crop
    image_x = rng.uniform(left + _CROP_MARGIN, left + width - _CROP_MARGIN)
    image_y = rng.uniform(top + _CROP_MARGIN, top + height - _CROP_MARGIN)
    span = 2 * math.tan(math.radians(world.model.cam_fovy[0]) / 2)
    camera_m, axes = world.data.cam_xpos[0], world.data.cam_xmat[0].reshape(3, 3)
    ray = axes @ (span * (image_x - 0.5), span * (0.5 - image_y), -1)
    geom_id = np.zeros(1, np.int32)
    distance = mujoco.mj_ray(world.model, world.data, camera_m, ray, None, 1, -1, geom_id)
    return np.array(camera_m + distance * ray) if distance >= 0 else np.full(3, np.nan)


def _contains_distractor(area: Area, base_m: Floats) -> bool:
    """Return whether the largest distractor at `base_m` is inside `area` at any yaw."""
    x, y, z = base_m.tolist()
    margin_m = _SIDE_RANGE_M[1] / math.sqrt(2)
    return bool(
        area.x_m[0] + margin_m <= x <= area.x_m[1] - margin_m
        and area.y_m[0] + margin_m <= y <= area.y_m[1] - margin_m
        and abs(z - area.top_m) < 1e-4
    )


def _sample_distractor(
    base_m: Floats, task_objects: tuple[SceneObject, ...], rng: np.random.Generator
) -> Distractor:
    shape = int(_SHAPES[rng.integers(len(_SHAPES))])
    half_size_m = rng.uniform(*_SIDE_RANGE_M, 3) / 2
    rgb = rng.random(3)
    while any(
        _is_similar(scene_object, 2 * half_size_m.max(), rgb) for scene_object in task_objects
    ):
        rgb = rng.random(3)
    return Distractor(
        shape, half_size_m, base_m + (0, 0, half_size_m[2]), rng.uniform(0, math.pi), rgb
    )


def _is_similar(scene_object: SceneObject, length_m: float, rgb: Floats) -> bool:
    """Return whether `length_m` and `rgb` are both close to the object's. Shape is ignored."""
    ratio = max(length_m / scene_object.length_m, scene_object.length_m / length_m)
    return ratio < _SIMILAR_SIZE_RATIO and math.dist(rgb, scene_object.rgb) < _SIMILAR_RGB_DISTANCE
