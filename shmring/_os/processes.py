"""Seeing a child's end, and ending with the parent."""

import contextlib
import multiprocessing
import os
import select
import signal
import time
from typing import Any

from shmring._os import cpython
from shmring._os.descriptors import Descriptor
from shmring._os.system import IS_LINUX, linux_libc

if IS_LINUX:
    import fcntl

REAP_SECONDS = 1.0

# By number, which is the same on every architecture, since conda's and uv's Pythons lack them.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
_libc = linux_libc()


def start_method(asked: str | None) -> str:
    default = multiprocessing.get_all_start_methods()[0]
    return asked or multiprocessing.get_start_method(allow_none=True) or default


class ProcessHandle:
    """Waits for a process and signals it, through a pidfd where the kernel has those.

    `sentinel` becomes readable at its end. Without a pidfd, call `exit_code` periodically.
    """

    sentinel: int

    def __init__(self) -> None:
        self.pid = 0
        self.exit_code_lost = False  # Somebody else took the exit status, so `exit_code` says 0.
        self._exit_code: int | None = None
        self._pidfd = Descriptor()

    def exit_code(self) -> int | None:
        raise NotImplementedError

    def is_ending(self) -> bool:
        return self.exit_code() is not None or bool(wait_readable([self.sentinel], 0.0))

    def end(self, deadline: float) -> None:
        """Wait until `deadline`, then kill."""
        if not self._wait(deadline):
            self.signal(signal.SIGKILL)
            self._wait(time.monotonic() + REAP_SECONDS)

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            if self._pidfd.fd < 0:
                os.kill(self.pid, number)
            else:
                _libc.syscall(_PIDFD_SEND_SIGNAL, self._pidfd.fd, int(number), None, 0)

    def close(self) -> None:
        raise NotImplementedError

    def disown(self) -> None:
        """In a fork, which must not affect its parent's processes."""
        raise NotImplementedError

    def _attach(self, pid: int) -> None:
        # It is -1 before Linux 5.3, in some sandboxes, or if the process is already gone.
        self.pid, self._pidfd = pid, Descriptor(_libc.syscall(_PIDFD_OPEN, pid, 0))

    def _has_ended(self) -> bool:
        if self._pidfd.fd >= 0:
            return bool(wait_readable([self._pidfd.fd], 0.0))
        try:
            os.kill(self.pid, 0)
        except ProcessLookupError, PermissionError:
            return True
        return False

    def _wait(self, deadline: float) -> bool:
        while self.exit_code() is None:
            if (left := deadline - time.monotonic()) <= 0:
                return False
            if self._pidfd.fd >= 0:
                wait_readable([self._pidfd.fd], left)
            else:
                time.sleep(min(left, 0.002))
        return True


class ChildProcess(ProcessHandle):
    """A started `multiprocessing.Process`, whose end is seen whoever reaps it.

    multiprocessing alone is wrong in three cases. With SIGCHLD ignored, or reaped by the program,
    it takes a dead child for a living one. When the fork server dies it takes living children for
    dead. And its sentinel stays silent while a grandchild holds the pipe. A pidfd has none of these
    faults.
    """

    def __init__(self, process: Any, from_fork_server: bool) -> None:
        super().__init__()
        self._process, self._from_fork_server = process, from_fork_server
        self._attach(process.pid)
        self.sentinel = process.sentinel if self._pidfd.fd < 0 else self._pidfd.fd

    def exit_code(self) -> int | None:
        if self._exit_code is None and self._has_ended():
            if self._from_fork_server:
                self._process.join(REAP_SECONDS)
            if self._process.exitcode is None:
                cpython.mark_reaped(self._process)
                self.exit_code_lost = True
            self._exit_code = self._process.exitcode
        return self._exit_code

    def close(self) -> None:
        if self._exit_code is not None:
            self._process.close()
        self._pidfd.close()

    def disown(self) -> None:
        cpython.forget_child(self._process)  # Or the fork would terminate it at exit.
        self._pidfd.close()

    def _has_ended(self) -> bool:
        polls_child = self._pidfd.fd < 0 and not self._from_fork_server
        return (polls_child and self._process.exitcode is not None) or super()._has_ended()


def die_with_parent(parent_pipe: Descriptor) -> None:
    """Have the kernel kill this process when the pipe's only writer is gone.

    Unlike a watchdog thread this needs no GIL, and unlike PR_SET_PDEATHSIG it is tied neither to
    the thread that forked nor to the real parent, which may be a fork server.
    """
    with contextlib.suppress(OSError):
        fcntl.fcntl(parent_pipe.fd, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(parent_pipe.fd, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent_pipe.fd, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)


def parent_is_gone(parent_pipe: Descriptor) -> bool:
    return bool(wait_readable([parent_pipe.fd], 0.0))


def wait_readable(fds: list[int], seconds: float) -> list[int]:
    """Those of `fds` that are readable, as soon as one is or after `seconds`."""
    poll = select.poll()
    for fd in fds:
        poll.register(fd, select.POLLIN)
    return [fd for fd, _ in poll.poll(seconds * 1000)]
