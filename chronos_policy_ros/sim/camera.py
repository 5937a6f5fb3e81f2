"""Off-screen rendering of a scene's only camera."""

import atexit
import os
import weakref

import mujoco

from chronos_policy_ros.array_types import Array
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.sim.visual_randomization import VisualRandomization


class SimCamera:
    def __init__(self, model: mujoco.MjModel, size: tuple[int, int]) -> None:
        self.randomization: VisualRandomization | None = None
        model.vis.global_.offwidth, model.vis.global_.offheight = size
        try:
            self._renderer = mujoco.Renderer(model, height=size[1], width=size[0], max_geom=100)
        except Exception as error:  # Each OpenGL back end raises its own error types.
            raise ChronosError(
                f"MuJoCo cannot render with MUJOCO_GL={os.environ['MUJOCO_GL']} ({error}). To "
                "render on the CPU, install libosmesa6 and set MUJOCO_GL=osmesa."
            ) from error
        # At exit, this runs before EGL is terminated and OpenGL is unloaded; `__del__` would not.
        atexit.register(weakref.finalize(self, self._renderer.close))
        for effect in ("SHADOW", "REFLECTION", "SKYBOX", "HAZE"):
            self._renderer.scene.flags[getattr(mujoco.mjtRndFlag, f"mjRND_{effect}")] = False

    def render(self, data: mujoco.MjData) -> Array:
        self._renderer.update_scene(data, camera=0)
        if self.randomization is not None:
            self.randomization.apply(self._renderer.scene)
        pixels: Array = self._renderer.render()
        return pixels
