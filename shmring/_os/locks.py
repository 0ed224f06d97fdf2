"""Locks on single bytes of a file, between any processes. The kernel frees those of a dead one.

They belong to an open file description, not to a process: they end when its last descriptor and
its last mapping are gone. The bytes are only names, and need not exist.
"""

import errno
import functools
import itertools
import os
import struct

from shmring._os import descriptors, forks
from shmring._os.descriptors import Descriptor
from shmring._os.system import IS_LINUX
from shmring.errors import RingError

if IS_LINUX:
    import fcntl

_OFD_GETLK, _OFD_SETLK = 36, 37  # By number, since some builds of Python lack the names.
_FLOCK = struct.Struct("hhqqi0q")
_unique_positions = itertools.count(1 << 60)  # No file of the program's is read that far.


@functools.lru_cache(maxsize=4096)
def _request(kind: int, first: int, count: int = 1) -> bytes:
    """A `count` of 0 stands for every byte from `first` on."""
    return _FLOCK.pack(kind, os.SEEK_SET, first, count, 0)


def is_locked(file: Descriptor, byte: int) -> bool:
    answer = fcntl.fcntl(file.checked(), _OFD_GETLK, _request(fcntl.F_WRLCK, byte))
    return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)


def require_support(file: Descriptor) -> None:
    try:
        is_locked(file, 0)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        raise RingError(
            "A Ring needs the locks of open file descriptions (F_OFD_SETLK), which this kernel "
            "refuses. Use Linux 3.15 or later, and in a sandbox a newer gVisor or another runtime. "
            "RingLoader and Pipeline do not need them."
        ) from error


class Locks(Descriptor):
    """A new description of `file`. Its locks conflict with those of every other."""

    def __init__(self, file: Descriptor, access: int = os.O_RDWR) -> None:
        self._access = access
        self.reopen(file)

    def reopen(self, file: Descriptor) -> None:
        """After `close`, become another new description."""
        try:
            self.open_with(os.open, f"/proc/self/fd/{file.checked()}", self._access)
        except OSError:
            with descriptors.explaining_limit():
                raise
        if self.fd <= 2:  # That is rare, so it is cheaper to look now than beforehand.
            self.close()
            descriptors.occupy_standard_three()
            self.reopen(file)

    def try_exclusive(self, byte: int) -> bool:
        try:
            fcntl.fcntl(self.fd, _OFD_SETLK, _request(fcntl.F_WRLCK, byte))
        except BlockingIOError:
            return False
        return True

    def try_shared(self, byte: int) -> bool:
        """An exclusive lock of our own becomes shared, with no gap."""
        try:
            fcntl.fcntl(self.fd, _OFD_SETLK, _request(fcntl.F_RDLCK, byte))
        except BlockingIOError:
            return False
        return True

    def release(self, byte: int) -> None:
        fcntl.fcntl(self.fd, _OFD_SETLK, _request(fcntl.F_UNLCK, byte))

    def release_from(self, byte: int) -> None:
        if self.fd >= 0:
            fcntl.fcntl(self.fd, _OFD_SETLK, _request(fcntl.F_UNLCK, byte, 0))

    def _note_identity(self) -> None:
        os.lseek(self.fd, next(_unique_positions), os.SEEK_SET)
        super()._note_identity()

    def _identify(self, fd: int) -> object:
        """It is asked for each item, and a position is much quicker to get than an inode."""
        return os.lseek(fd, 0, os.SEEK_CUR)


class ProcessLocks(Locks, forks.Owner):
    """Locks that end with this process, even if a fork of it lives on."""

    def __init__(self, file: Descriptor) -> None:
        forks.Owner.__init__(self)
        super().__init__(file)

    def after_fork(self) -> None:
        self.close()
