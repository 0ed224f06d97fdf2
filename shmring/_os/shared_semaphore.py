"""A POSIX semaphore that lies in shared memory, by which any process wakes a sleeper.

It needs no name and no page of /dev/shm. A process that is killed in a wait or a post leaves it
usable. A signal ends a wait early, and the handler's exception comes through.
"""

import ctypes
import functools
import struct
import time

from shmring._os.system import linux_libc

SEMAPHORE_BYTES = 64  # More than any libc's `sem_t`, and a cache line.

_TIMESPEC = struct.Struct("ll")
_sleeping, _quick = linux_libc(), linux_libc(ctypes.PyDLL)  # Only the first lets go of the GIL.


class SharedSemaphore:
    def __init__(self, memory: memoryview) -> None:
        self._semaphore = (ctypes.c_char * SEMAPHORE_BYTES).from_buffer(memory)
        self._value = (ctypes.c_int * 1)()
        # These run for each batch, so they are C calls. `try_wait` returns 0 if it took a post.
        self.post = functools.partial(_quick.sem_post, self._semaphore)
        self.try_wait = functools.partial(_quick.sem_trywait, self._semaphore)

    def create(self) -> None:
        """Once, before any process uses it."""
        _quick.sem_init(self._semaphore, 1, 0)

    def get_value(self) -> int:
        _quick.sem_getvalue(self._semaphore, self._value)
        return int(self._value[0])

    def wake(self) -> None:
        """End one sleep, or the next. Posts do not pile up while nobody sleeps."""
        if self.get_value() <= 0:
            self.post()

    def sleep(self, seconds: float) -> bool:
        """Returns whether it was woken. The wall clock times it, so keep it short."""
        until = divmod(time.time_ns() + int(seconds * 1e9), 10**9)
        return bool(_sleeping.sem_timedwait(self._semaphore, _TIMESPEC.pack(*until)) == 0)
