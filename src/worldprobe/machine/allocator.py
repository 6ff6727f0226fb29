"""Keeping the memory that one step of the work frees for the next."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

# From glibc's malloc.h.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_LARGEST_BLOCK = 2**25


@cache
def _is_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def release_freed_memory() -> None:
    """Large blocks of ever new sizes leave holes in the heap, which would otherwise count as memory in use."""
    if _is_glibc():
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def reusing_memory() -> Iterator[None]:
    """glibc hands freed pages back to the system, and faulting them in again takes up to a tenth of the time."""
    if not _is_glibc():
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, _LARGEST_BLOCK)
    libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    try:
        yield
    finally:
        # Where glibc's own adaptive thresholds end up in a process that uses large tensors.
        libc.mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_BLOCK)
        release_freed_memory()
