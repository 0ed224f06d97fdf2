"""The consumer's sleep, which a worker's result, a worker's death or another thread can end.

It is an `epoll` and not a wait on a semaphore, so that a signal handler's exception comes through.
"""

import contextlib
import os
import queue
import select
from typing import Any

from shmring._os.descriptors import Descriptor, occupy_standard_three
from shmring._os.system import IS_LINUX

# Called with a wake-up descriptor's number, and 1.
write_wakeup: Any = os.eventfd_write if IS_LINUX else None


class Sleeper:
    """Sleeps until `wakeup_fd` is written to, or a watched descriptor is readable."""

    def __init__(self) -> None:
        occupy_standard_three()
        wakeup_fd = Descriptor().open_with(os.eventfd, 0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._epoll = select.epoll()
        # Edge-triggered, so the counter never has to be read.
        self._epoll.register(wakeup_fd.fd, select.EPOLLIN | select.EPOLLET)
        self._wakeup_fd: Descriptor | None = wakeup_fd

    def wakeup_fd(self) -> Descriptor:
        """A new descriptor for a worker to pass to `write_wakeup`."""
        assert self._wakeup_fd is not None
        return Descriptor(os.dup(self._wakeup_fd.fd))

    def watch(self, fd: int) -> None:
        self._epoll.register(fd, select.EPOLLIN)

    def unwatch(self, fd: int) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._epoll.unregister(fd)

    def sleep(self, seconds: float) -> bool:
        """Returns whether a watched descriptor is readable."""
        assert self._wakeup_fd is not None
        try:
            events = self._epoll.poll(seconds, 8)
        except OSError:
            self._wakeup_fd.checked()  # It explains the likeliest cause.
            raise
        for fd, _ in events:  # noqa: SIM110  (a generator is slower)
            if fd != self._wakeup_fd.fd:
                return True
        return False

    def wake(self) -> None:
        """Safe from any thread, even while another closes."""
        if (wakeup_fd := self._wakeup_fd) is not None and wakeup_fd.is_open():
            write_wakeup(wakeup_fd.fd, 1)

    def close(self) -> None:
        # Only dropped, so that a `wake` under way never writes to a number that has been reused.
        self._wakeup_fd = None
        self._epoll.close()


class ThreadSleeper(Sleeper):
    """For any system. Only `wake` ends its sleep, so it cannot serve workers."""

    def __init__(self) -> None:
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()  # A signal handler may put.

    def sleep(self, seconds: float) -> bool:
        with contextlib.suppress(queue.Empty):
            self._wakeups.get(timeout=seconds)
        return False

    def wake(self) -> None:
        if self._wakeups.empty():
            self._wakeups.put(None)

    def close(self) -> None:
        """It holds nothing."""


def new_sleeper() -> Sleeper:
    return Sleeper() if IS_LINUX else ThreadSleeper()
