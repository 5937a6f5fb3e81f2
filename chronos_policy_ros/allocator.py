"""Allocator settings for a process that repeatedly allocates and frees large buffers."""

import ctypes

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def disable_heap_trimming() -> None:
    """Stop glibc from returning freed memory to the kernel, which avoids page faults on reuse."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
