"""A thread for copies within host memory, so that the consumer's thread is spared them.

It never calls CUDA. It starts with the first large copy, and works in the order of submission.
"""

import queue
import threading
import time
from collections.abc import Sequence

import numpy as np

from shmring._batch.header import SMALL_BYTES, Array
from shmring._engine.threads import join


class HostCopy:
    """The copy of some arrays. Each pair is a target and its source."""

    def __init__(self, pairs: Sequence[tuple[Array, Array]]) -> None:
        self.done = False
        self.started = self.ended = 0.0
        self._pairs = pairs
        self._error: Exception | None = None
        # A bare lock, since an interrupt can leave an Event's inner lock held.
        self._busy = threading.Lock()
        self._busy.acquire()

    def run(self) -> None:
        self.started = time.monotonic()
        try:
            for target, source in self._pairs:
                np.copyto(target, source)
        except Exception as error:
            self._error = error
        finally:
            self._pairs, self.ended, self.done = (), time.monotonic(), True
            self._busy.release()

    def wait(self) -> None:
        if not self.done:
            self._busy.acquire()
        if self._error is not None:
            raise self._error


class Copier:
    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[HostCopy | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def submit(self, pairs: Sequence[tuple[Array, Array]]) -> HostCopy:
        copy = HostCopy(pairs)
        if sum(source.nbytes for _, source in pairs) <= SMALL_BYTES:
            copy.run()  # Quicker than waking a thread.
            return copy
        if self._thread is None or not self._thread.is_alive():
            self._queue = queue.SimpleQueue()
            self._thread = threading.Thread(
                target=_serve, args=(self._queue,), name="shmring-copier", daemon=True
            )
            self._thread.start()
        self._queue.put(copy)
        return copy

    def close(self) -> None:
        """Finish every copy and end the thread. A later `submit` starts another."""
        thread = self._thread
        if thread is None:
            return
        self._queue.put(None)
        # The collector may close a dropped loader on any thread, this one included.
        if thread is not threading.current_thread():
            join(thread)
        self._thread = None


def _serve(copies: queue.SimpleQueue[HostCopy | None]) -> None:
    while (copy := copies.get()) is not None:
        copy.run()
