"""Numbered regions of memory, each of which can be filled, locked and given back on its own.

A region takes only the memory that has been written to it. The kernel frees a dead process's locks.
"""

import contextlib
import ctypes
import functools
import os
from typing import Any

from shmring._os import descriptors, memory
from shmring._os.system import IS_LINUX, linux_libc

if IS_LINUX:
    import fcntl

_REGION_BYTES = 1 << 38  # Of the file's offsets, not of memory.
_PUNCH_HOLE_KEEP_SIZE = 3


class Regions:
    """Those of one process, for systems that cannot share them."""

    def __init__(self) -> None:
        self._contents: dict[int, bytearray] = {}

    def try_lock(self, number: int, exclusive: bool) -> bool:
        """Locks keep processes apart, not threads."""
        return True

    def unlock(self, number: int) -> None:
        """It need not be locked."""

    def unlock_all(self) -> None:
        """All that this process has locked."""

    def write(self, number: int, offset: int, data: memoryview) -> None:
        """`offset` lies at or after the end of what has been written."""
        content = self._contents.setdefault(number, bytearray())
        content += bytes(offset - len(content))
        content += data

    def view(self, number: int, size: int) -> memoryview:
        """Nothing may touch it once the region has been discarded."""
        return memoryview(self._contents[number])

    def discard(self, number: int) -> None:
        self._contents.pop(number, None)


class SharedRegions(Regions):
    """Stretches of one sparse file in memory, which reaches the processes that this one starts."""

    def __init__(self) -> None:
        descriptors.make_room()
        self._file = memory.anonymous_file()

    def try_lock(self, number: int, exclusive: bool) -> bool:
        kind = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
        try:
            fcntl.lockf(self._file.checked(), kind | fcntl.LOCK_NB, 1, number)
        except BlockingIOError:
            return False
        return True

    def unlock(self, number: int) -> None:
        fcntl.lockf(self._file.fd, fcntl.LOCK_UN, 1, number)

    def unlock_all(self) -> None:
        fcntl.lockf(self._file.fd, fcntl.LOCK_UN)

    def write(self, number: int, offset: int, data: memoryview) -> None:
        while data:
            written = os.pwrite(self._file.checked(), data, number * _REGION_BYTES + offset)
            offset, data = offset + written, data[written:]

    def view(self, number: int, size: int) -> memoryview:
        return memory.map_shared(self._file.checked(), size, start=number * _REGION_BYTES)

    def discard(self, number: int) -> None:
        fd, start = self._file.checked(), number * _REGION_BYTES
        if _fallocate()(fd, _PUNCH_HOLE_KEEP_SIZE, start, _REGION_BYTES):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def create(count: int) -> Regions:
    """Shared ones, unless `ulimit -f` or a sandbox forbids a sparse file, or this is not Linux."""
    if IS_LINUX:
        shared = SharedRegions()
        with contextlib.suppress(OSError):
            shared.write(count, 0, memoryview(b"\0"))
            shared.discard(count)
            return shared
    return Regions()


@functools.cache
def _fallocate() -> Any:
    call = linux_libc(use_errno=True).fallocate
    call.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long]
    return call
