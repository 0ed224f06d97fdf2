"""The shared memory in which the extension remembers where a JPEG's decoding can start.

A later epoch then jumps to its crop. All datasets of a process share one store, with their workers.
It takes memory only as it fills, and goes with the last of them. c/checkpoints.h has its content.
"""

import os
import struct
import weakref
from typing import Any

from shmring._os import cpython, limits, memory
from shmring._os.descriptors import Descriptor
from shmring.vision._decode import extension

MOST_BYTES = 1 << 30
MOST_SHARE_OF_MEMORY = 1 / 64

_START = struct.Struct("16sQ")  # The first fields of `Store` in c/native.h.
_in_use: weakref.WeakSet[CheckpointStore] = weakref.WeakSet()


class CheckpointStore:
    def __init__(self, file: Descriptor) -> None:
        self._file = file
        self.memory = memory.map_shared(file.fd, os.fstat(file.fd).st_size)

    def __reduce__(self) -> tuple[Any, ...]:
        """A process being started shares the memory. Any other pickle holds none of it."""
        if cpython.is_starting_a_child() and self._file.is_open():
            return CheckpointStore, (self._file,)
        return shared_store, ()


def shared_store() -> CheckpointStore | None:
    stores = list(_in_use)
    return stores[0] if stores else new_store()


def new_store() -> CheckpointStore | None:
    """None where there can be none, which costs only speed."""
    try:
        # In /dev/shm, a write for which there is no room would kill the worker.
        if not extension.in_use or memory.backing() != "memfd":
            return None
        allowed = min(limits.memory_limit()[0], limits.address_space_bytes())
        size = min(MOST_BYTES, int(allowed * MOST_SHARE_OF_MEMORY))
        file = memory.anonymous_file()
        os.write(file.fd, _START.pack(os.urandom(16), size))
        os.ftruncate(file.fd, size)
        store = CheckpointStore(file)
    except OSError:
        return None
    _in_use.add(store)
    return store
