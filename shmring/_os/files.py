"""Opening, reading, writing and locking a file by its descriptor, on any system.

Reads and writes name their offset, so threads and processes may share a descriptor. As on POSIX,
either may cover fewer bytes than were asked for.
"""

import os
from collections.abc import Callable

from shmring._os.system import IS_LINUX, IS_WINDOWS

__all__ = [
    "get_cache_directory",
    "open_file",
    "read_at",
    "try_lock",
    "unlock",
    "with_slashes",
    "write_at",
    "write_parts_at",
]


def get_cache_directory() -> str:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(home, "shmring")


def with_slashes(path: str) -> str:
    """As Linux would write it. Paths that are sorted by this come in one order on every system."""
    return path.replace(os.sep, "/")


if not IS_WINDOWS:
    import fcntl

    read_at = os.pread
    write_at: Callable[[int, bytes, int], int] = os.pwrite

    def open_file(path: str, writable: bool) -> int:
        """A file that is to be `writable` is created if it is missing."""
        return os.open(path, os.O_RDWR | os.O_CREAT if writable else os.O_RDONLY, 0o666)

    def try_lock(fd: int) -> bool:
        """Take the file's lock, which the system releases if this process dies."""
        try:
            fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
        return True

    def unlock(fd: int) -> None:
        fcntl.lockf(fd, fcntl.LOCK_UN)

else:
    from shmring._os.windows import open_file, read_at, try_lock, unlock, write_at


def write_parts_at(fd: int, parts: list[bytes | memoryview], offset: int) -> int:
    if IS_LINUX:  # Some builds of Python for macOS lack this call, which saves a copy.
        return os.pwritev(fd, parts, offset)
    return write_at(fd, b"".join(parts), offset)
