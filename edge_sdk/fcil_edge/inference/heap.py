"""Giving freed memory back to the system."""

import ctypes
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_BYTES = 4 * 2**20


def release_freed_memory() -> None:
    """Give back the memory that glibc keeps after a thread freed it in the middle of its heap.

    Without glibc this does nothing.
    """
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def keep_no_large_blocks() -> None:
    """Stop glibc from keeping up to 64 MiB of freed memory for each thread.

    Call this only in a process of our own.
    """
    if sys.platform == "linux" and (set_option := getattr(ctypes.CDLL(None), "mallopt", None)):
        set_option(_M_MMAP_THRESHOLD, _LARGE_BYTES)
        set_option(_M_TRIM_THRESHOLD, 2 * _LARGE_BYTES)
