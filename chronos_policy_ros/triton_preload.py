"""The import order that lets torch and MuJoCo share a process."""

from contextlib import suppress
from importlib import import_module


def preload_triton() -> None:
    """Import triton if it is installed. Call this before MuJoCo creates a renderer.

    The LLVM in CUDA builds of torch crashes if the LLVM of MuJoCo's renderer is loaded first.
    """
    with suppress(ImportError):
        import_module("triton")
