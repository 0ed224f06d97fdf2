"""A file that is read by offset, and the local kind of one."""

import functools
import os
from typing import NamedTuple

from shmring._os.descriptors import Descriptor
from shmring._os.files import open_file, read_at
from shmring._os.system import IS_WINDOWS


class Stamp(NamedTuple):
    """What tells one version of a file from another. A time that is unknown is empty."""

    size: int
    modified: str
    changed: str  # A local file's ctime, which no program can set back, or a URL's ETag.


class File:
    """`name` may be shown: it holds no secret. `stamp` is from when the dataset was opened."""

    name: str
    stamp: Stamp
    is_remote = False
    scan_bytes = 8 << 10  # How much to read at a time while looking for headers.

    def read(self, offset: int, size: int) -> bytes:
        """Fewer bytes only where the file ends."""
        raise NotImplementedError

    def read_whole(self) -> bytes:
        return self.read(0, self.stamp.size)

    def has_changed(self) -> bool:
        """False for a file whose `read` raises once it has."""
        return False

    @property
    def has_query(self) -> bool:
        """If so, other files may have the same name."""
        return False

    def neighbour(self, name: str) -> File:
        """The file of that name in the same folder. It raises FileNotFoundError for none."""
        raise NotImplementedError

    def read_neighbour(self, name: str) -> bytes | None:
        """The whole of that file, or None if it cannot be read."""
        raise NotImplementedError


class LocalFile(File):
    def __init__(self, path: str) -> None:
        status = os.stat(path)
        self.name = path
        changed = "" if IS_WINDOWS else str(status.st_ctime_ns)  # There it is the file's creation.
        self.stamp = Stamp(status.st_size, str(status.st_mtime_ns), changed)

    def read(self, offset: int, size: int) -> bytes:
        descriptor = self.descriptor()
        data = read_at(descriptor.fd, size, offset)
        # A network file system may give fewer bytes than it has.
        while len(data) < size and (
            more := read_at(descriptor.fd, size - len(data), offset + len(data))
        ):
            data += more
        return data

    def has_changed(self) -> bool:
        descriptor = self.descriptor()
        status = os.fstat(descriptor.fd)
        return status.st_size != self.stamp.size or str(status.st_mtime_ns) != self.stamp.modified

    def neighbour(self, name: str) -> File:
        return LocalFile(os.path.join(os.path.dirname(self.name), name))

    def read_neighbour(self, name: str) -> bytes | None:
        return read_if_possible(os.path.join(os.path.dirname(self.name), name))

    def descriptor(self) -> Descriptor:
        """Keep it while using its number, since another thread may push it out of the cache."""
        if not (descriptor := _open(self.name, self.stamp)).is_open():
            close_idle_files()  # The program has closed them, as a daemon does.
            descriptor = _open(self.name, self.stamp)
        return descriptor


class BufferedReader:
    """Serves the many small reads of a scan from few large ones."""

    def __init__(self, file: File) -> None:
        self._file, self._start, self._data = file, 0, b""

    def read(self, offset: int, size: int) -> bytes:
        if not self._start <= offset <= self._start + len(self._data) - size:
            self._start = offset
            self._data = self._file.read(offset, max(size, self._file.scan_bytes))
        return self._data[offset - self._start : offset - self._start + size]


def read_if_possible(path: str) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as stream:
            return stream.readall()
    except OSError:
        return None


# One cache for all of a process's datasets, so that no number of files outgrows `ulimit -n`.
@functools.lru_cache(maxsize=32)
def _open(path: str, version: Stamp) -> Descriptor:
    return Descriptor(open_file(path, writable=False))


close_idle_files = _open.cache_clear
