"""An epoch's number that a process shares with the workers which it starts, and with no other."""

import multiprocessing
import os
from typing import Any

import numpy as np

from shmring._os import cpython, forks
from shmring._slots.shared_array import SharedArray


class SharedEpoch(forks.Owner):
    """A child process reads its parent's number until it sets one, or starts a child of its own.

    From then on it has a number to itself. So a loader's workers follow their consumer, and the
    ranks that were forked or spawned from one process do not disturb each other.
    """

    def __init__(self, epoch: int, inherited: SharedArray | None = None) -> None:
        self._array = inherited or SharedArray(np.int64, [np.int64(epoch).tobytes()])
        self._owner = None if inherited else os.getpid()
        super().__init__()

    def __reduce__(self) -> tuple[Any, ...]:
        if not cpython.is_starting_a_child():
            return SharedEpoch, (self.get(),)
        self.before_fork()
        return SharedEpoch, (0, self._array)

    def get(self) -> int:
        return int(self._array.values[0])

    def set(self, epoch: int) -> None:
        self._take_ownership()
        self._array.values[0] = epoch

    def before_fork(self) -> None:
        # A loader's workers are daemons, and go on following their consumer whatever they start.
        if not multiprocessing.current_process().daemon:
            self._take_ownership()

    def _take_ownership(self) -> None:
        if self._owner != os.getpid():
            self._array = SharedArray(np.int64, [self._array.values.tobytes()])
            self._owner = os.getpid()
