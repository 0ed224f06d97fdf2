"""The engine's one state, which keeps it consistent through interrupts, threads, forks and exit.

All work happens inside `run`, one thread at a time. `run` sets the state to "working", and to
"ready" at its end; around each sleep it is "waiting". No handler tidies up after an exception.
The state stays as it was when the exception came, and so tells the next call what to trust:

    ready     Everything.
    waiting   The records of batches and slots, so the epoch can go on. A worker may be stuck.
    working   Nothing: the records may be half updated, so the epoch cannot go on.

A call that starts afresh replaces whatever cannot be trusted. Other calls leave "waiting" as it is
until the workers have answered everything. The state is "closed" only when all has been released,
so a `close` that was cut short is finished by the next one.
"""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Literal

from shmring._os import cpython, forks
from shmring.errors import ShmringError

State = Literal["ready", "working", "waiting", "closed"]

INTERRUPTED = "This epoch was interrupted and cannot go on. Iterate over the loader again."

# How long the program's exit waits for a thread that is in the user's code.
_EXIT_SECONDS = 2.0


class Lifecycle(forks.Owner):
    """The base of `Engine` and of a ring's reader. It closes when it is dropped, and at exit."""

    _noun = "loader"  # What the user knows it as.
    _reentrant_calls = "state_dict(), stats() and close()"
    _state: State = "closed"  # If `__init__` raises, there is nothing to release.

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._lock = cpython.ThreadLock()  # Only its holder changes the state.
        self._close_requested = False  # Anyone may ask. The holder of the lock acts on it.
        # The hook holds us weakly, since the dataset may refer to the loader that owns us.
        reference = weakref.ref(self)
        self._cancel_exit_hook = cpython.at_exit(lambda: _close_at_exit(reference), priority=10)
        self._state = "ready"
        super().__init__()

    def __del__(self) -> None:
        self.close()

    def run[T](
        self, step: Callable[..., T], *arguments: Any, afresh: bool | Callable[[], bool] = False
    ) -> T:
        """Call `step`, which may call the engine and update its front's own records.

        With `afresh`, the call also works after an exception: the workers are replaced first, and
        all that was in flight is dropped. It may be a function, which is asked under the lock.
        """
        if self._pid != os.getpid() or self._close_requested:
            self.require_open()
        if self._lock.held_here():
            raise ShmringError(
                f"A signal handler or a transform called the {self._noun} while it was at work. "
                f"Only {self._reentrant_calls} may be called from there."
            )
        try:
            with self._lock:
                if self._close_requested:
                    self.require_open()
                found, self._state = self._state, "working"
                if found != "ready" and (afresh() if callable(afresh) else afresh):
                    self._recover()
                    found = "ready"
                elif found == "working":
                    raise ShmringError(INTERRUPTED)
                answer = step(*arguments)
                self._state = "ready" if found == "ready" or self._workers_are_idle() else "waiting"
            return answer
        finally:
            if self._close_requested:
                self.close()

    def is_open(self) -> bool:
        # In this order, since a finalizer may ask at exit, when this module's names are gone.
        return not self._close_requested and self._pid == os.getpid()

    def is_ready(self) -> bool:
        """Whether it is open, and its last call ended well."""
        return self.is_open() and self._state == "ready"

    def require_open(self) -> None:
        if self._pid != os.getpid():
            raise ShmringError(
                f"This {self._noun} was started in another process, and a fork cannot share it. "
                f"Create the {self._noun} in the process that iterates over it."
            )
        if self._close_requested:
            if cpython.is_exiting() and threading.current_thread().daemon:
                raise SystemExit  # A prefetching thread has nothing to report at the program's end.
            raise ShmringError(f"The {self._noun} is closed. Create a new one.")

    def close(self) -> None:
        """Safe from any thread. If a signal handler calls it during `run`, `run` does the work."""
        if not self._request_close() or self._lock.held_here():
            return
        with self._lock:
            if self._state != "closed":
                self._release()
                self._cancel_exit_hook()
                self._state = "closed"
                self._after_close()

    def wake(self) -> None:
        """End the sleep of whoever is in `run`. Safe from any thread, at any time."""
        raise NotImplementedError

    def _workers_are_idle(self) -> bool:
        raise NotImplementedError

    def _recover(self) -> None:
        raise NotImplementedError

    def _release(self) -> None:
        """Free everything. It may be cut short, and called again."""
        raise NotImplementedError

    def _after_close(self) -> None:
        """Runs once, when all has been released."""

    def _request_close(self) -> bool:
        """Returns whether there is anything for this process to close."""
        if self._state == "closed" or self._pid != os.getpid():
            return False
        self._close_requested = True
        self.wake()
        return True


def _close_at_exit(reference: weakref.ref[Lifecycle]) -> None:
    engine = reference()
    if engine and engine._request_close() and engine._lock.acquire(timeout=_EXIT_SECONDS):
        engine._lock.release()
        engine.close()
