"""A request's future, which stays sound when its waiter is interrupted.

The standard one is guarded by a lock written in Python. Ctrl-C can leave that held, and the thread
that resolves every request would then wait for good.
"""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from queue import Empty, SimpleQueue
from typing import Any

from shmring._os import cpython
from shmring.errors import ShmringError

_LOCK_SECONDS = 0.1


class _FutureLock(cpython.ThreadLock):
    """What `Future` needs of a `Condition`. The waiting is done outside it, on `wakeups`."""

    def __init__(self) -> None:
        self.wakeups: list[SimpleQueue[None]] = []

    def wait(self, timeout: float | None) -> None:
        """`RequestFuture` has waited already."""

    def notify_all(self) -> None:
        for wakeup in self.wakeups.copy():
            wakeup.put(None)


class RequestFuture(Future[list[Any]]):
    """Refuses a wait on one of `own_threads`, which would have to end that wait."""

    def __init__(self, own_threads: set[threading.Thread]) -> None:
        super().__init__()
        self._own_threads, self._lock = own_threads, _FutureLock()
        cpython.replace_future_lock(self, self._lock)

    def result(self, timeout: float | None = None) -> list[Any]:
        try:
            self._wait(timeout)
            return super().result()
        finally:
            del self  # Its exception's traceback holds this frame.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return super().exception()

    def has_raised(self, error: BaseException) -> bool:
        """Whether `error` is this future's outcome, as opposed to an interrupt of the wait."""
        if self.cancelled():
            return isinstance(error, CancelledError)
        return self.done() and error is self.exception()

    def announce_cancelled(self) -> None:
        """Once, after `cancel`. Without it `concurrent.futures.wait` would not end."""
        self.set_running_or_notify_cancel()
        self._lock.notify_all()

    def without_blocking(self, change: Callable[[], object]) -> None:
        """Call `change` now, or on a thread of its own if somebody keeps this future locked.

        `concurrent.futures.wait` does, if it is interrupted or a signal handler runs within it.
        """
        if self._lock.acquire(timeout=_LOCK_SECONDS):
            self._lock.release()
            change()
        else:
            threading.Thread(target=change, name="shmring-future", daemon=True).start()

    def _wait(self, timeout: float | None) -> None:
        if self.done():
            return
        if threading.current_thread() in self._own_threads:
            raise ShmringError(
                "A callback or a stage cannot wait for a request to its own pipeline, which it "
                "holds up. Use add_done_callback, or wait on another thread."
            )
        wakeup: SimpleQueue[None] = SimpleQueue()
        self._lock.wakeups.append(wakeup)
        with contextlib.suppress(Empty):
            if not self.done():
                wakeup.get(timeout=None if timeout is None else max(0, timeout))
        self._lock.wakeups.remove(wakeup)
