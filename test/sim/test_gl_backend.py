"""The choice of MuJoCo's OpenGL back end."""

import ctypes
import os
import runpy
from pathlib import Path

import pytest

from chronos_policy_ros import sim
from chronos_policy_ros.errors import ChronosError
from chronos_policy_ros.sim import camera

EGL_LIBRARIES = ("libEGL.so.1", "libEGL_nvidia.so.0")


@pytest.mark.parametrize(
    ("user_value", "has_device", "libraries", "expected"),
    [
        ("", True, EGL_LIBRARIES, "egl"),
        ("", False, EGL_LIBRARIES, "osmesa"),
        ("", True, EGL_LIBRARIES[:1], "osmesa"),
        ("", True, EGL_LIBRARIES[1:], "osmesa"),
        ("osmesa", True, EGL_LIBRARIES, "osmesa"),
        ("glfw", False, (), "glfw"),
    ],
)
def test_egl_needs_a_gpu_and_its_driver(monkeypatch, user_value, has_device, libraries, expected):
    def load_library(name):
        if name not in libraries:
            raise OSError(name)

    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", environment := {"MUJOCO_GL": user_value})
        patch.setattr(Path, "exists", lambda _: has_device)
        patch.setattr(ctypes, "CDLL", load_library)
        runpy.run_path(sim.__file__)
    assert environment["MUJOCO_GL"] == expected


def test_renderer_failure_names_the_variable(monkeypatch):
    def fail(*_, **__):
        raise ImportError("Cannot initialize a EGL device display.")

    monkeypatch.setattr(camera.mujoco, "Renderer", fail)
    with pytest.raises(ChronosError, match=r"EGL device display.*set MUJOCO_GL=osmesa"):
        camera.SimCamera(camera.mujoco.MjModel.from_xml_string("<mujoco/>"), (8, 8))
