"""The shared memory in which submitted frames wait for their workers.

It lies apart from the slots, so a frame is stored before its batch is known, and is still there if
its task must be redone. A block is written by one submitter, then only read, and is freed once no
worker will read it again.
"""

import numpy as np

from shmring._os import cpython, forks
from shmring._slots.arena import Arena, Block
from shmring._slots.segment import Segment
from shmring._slots.slots import BYTE, Bytes
from shmring.errors import ShmringError

CLOSED = "The pipeline is closed. Create a new one."


class InputArena(forks.Owner):
    """Safe from any thread. It grows to the most that has waited at once.

    Workers read `segment`, which only the forks made on this object's behalf keep.
    """

    def __init__(self, lock: cpython.ThreadLock) -> None:
        self.segment = Segment()
        self._arena, self._lock = Arena(self.segment), lock
        super().__init__()

    def allocate(self, nbytes: int, blocks: list[Block]) -> Bytes:
        """Add a block to `blocks`. Returns the whole memory, mapped at least to its end."""
        with self._lock:
            if self.segment.file.fd < 0:
                raise ShmringError(CLOSED)
            blocks.append(self._arena.allocate(nbytes))
            return np.frombuffer(self.segment.mapping(blocks[-1].end), BYTE)

    def free(self, blocks: list[Block]) -> None:
        while blocks:
            with self._lock:
                self._arena.free(blocks.pop())

    def close(self) -> None:
        with self._lock:
            self.segment.close()

    def after_fork(self) -> None:
        if not forks.made_by(self):
            self.segment.close()
