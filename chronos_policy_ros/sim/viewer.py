"""A minimal image viewer, which uses the GLFW that MuJoCo depends on."""

import ctypes
import warnings
from typing import Any

import cv2

from chronos_policy_ros.array_types import Array

_SIDE_PX = 640
_GL_RGB, _GL_UNSIGNED_BYTE = 0x1907, 0x1401


class ImageViewer:
    @classmethod
    def open(cls, title: str) -> "ImageViewer | None":
        """Open a window, or return None if no display is available."""
        import glfw

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            handle = glfw.init() and glfw.create_window(_SIDE_PX, _SIDE_PX, title, None, None)
        return cls(glfw, handle) if handle else None

    def __init__(self, glfw: Any, handle: Any) -> None:
        self._glfw, self._handle = glfw, handle
        glfw.make_context_current(handle)
        glfw.swap_interval(0)
        # PyOpenGL is bound to off-screen rendering, so the one call is looked up directly.
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int] * 4, ctypes.c_void_p)
        self._draw = signature(glfw.get_proc_address("glDrawPixels"))

    def show(self, pixels: Array) -> bool:
        """Draw the RGB `pixels`. Return False once the user has closed the window."""
        glfw = self._glfw
        # Rows must be a multiple of four bytes long.
        side = max(min(glfw.get_framebuffer_size(self._handle)) // 4 * 4, 4)
        flipped = cv2.flip(cv2.resize(pixels, (side, side)), 0)
        self._draw(side, side, _GL_RGB, _GL_UNSIGNED_BYTE, flipped.ctypes.data)
        glfw.swap_buffers(self._handle)
        glfw.poll_events()
        if closed := glfw.window_should_close(self._handle):
            glfw.terminate()
        return not closed
