"""The simulated robot, its tasks and their scripted experts."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path


def select_gl_backend() -> str:
    """Return `egl` if an NVIDIA GPU has its EGL driver, else `osmesa`. Neither needs a display."""
    if Path("/dev/nvidiactl").exists():
        # A container can have the GPU's device files without its graphics libraries.
        with suppress(OSError):
            ctypes.CDLL("libEGL_nvidia.so.0")
            ctypes.CDLL("libEGL.so.1")
            return "egl"
    return "osmesa"


# MuJoCo reads these variables on import.
if not os.environ.get("MUJOCO_GL"):
    os.environ["MUJOCO_GL"] = os.environ["PYOPENGL_PLATFORM"] = select_gl_backend()
os.environ["LP_NUM_THREADS"] = "0"
