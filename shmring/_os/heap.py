"""The C heap, which keeps freed memory for the next batch, within a bound."""

import ctypes
import mmap
import os
import time
from pathlib import Path

from shmring._os.system import linux_libc

KEPT_BYTES = 1 << 30
_FIRST_CHECK_SECONDS = 0.1  # A check walks the heap, which would show in the start of an epoch.

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_LARGEST_LEARNT = 31 << 20
_libc = linux_libc()
_expected = 0


class _Mallinfo(ctypes.Structure):
    _fields_ = (
        ("others", ctypes.c_size_t * 7),
        ("in_use", ctypes.c_size_t),
        ("rest", ctypes.c_size_t * 2),
    )


def keep_freed_heap() -> None:
    """Have glibc reuse freed memory, where it would unmap it and fault it in again."""
    if mallopt := getattr(_libc, "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, KEPT_BYTES)


def expect_to_reuse(size: int) -> None:
    """In the consumer, whose settings are not ours: about `size` bytes will be freed and reused.

    Once glibc has freed a block of up to 32 MB, it keeps twice as much by itself.
    """
    global _expected
    if _expected < (size := min(size, _LARGEST_LEARNT)):
        _expected = min(2 * size, _LARGEST_LEARNT)
        bytes(_expected)  # Its pages are never touched.


def user_has_tuned_heap() -> bool:
    if "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return True
    return any(name.startswith("MALLOC_") and "ARENA" not in name for name in os.environ)


class HeapBound:
    """glibc's own threshold frees only the heap's end. `enforce` also frees the gaps in it."""

    def __init__(self) -> None:
        first_check = time.monotonic() + _FIRST_CHECK_SECONDS
        self._next_check = first_check if hasattr(_libc, "malloc_trim") else float("inf")
        self._unused_at_trim = 0

    def enforce(self) -> None:
        """Call it often. It looks so seldom that it takes a five-hundredth of the time."""
        if (began := time.monotonic()) < self._next_check:
            return
        unused = _resident_bytes() - _bytes_in_use()
        self._next_check = began + 500 * (time.monotonic() - began)
        if unused - self._unused_at_trim > KEPT_BYTES:
            _libc.malloc_trim(0)
            self._unused_at_trim = _resident_bytes() - _bytes_in_use()


def _resident_bytes() -> int:
    """Private memory only."""
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * mmap.PAGESIZE


def _bytes_in_use() -> int:
    if (mallinfo := getattr(_libc, "mallinfo2", None)) is None:  # Before glibc 2.33.
        return 0
    mallinfo.restype = _Mallinfo
    return int(mallinfo().in_use)
