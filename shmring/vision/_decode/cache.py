"""Decoded images in one file that processes share: in anonymous memory, or in the user's folder.

The file is a table with an offset for each key, and then the entries. A writer claims room by
lengthening the file, under a lock that the kernel releases if it dies. It then writes the entry,
which never changes, and last its offset. All writes are `pwrite`s, which fail where a mapping would
raise SIGBUS. A reader verifies an entry before it first uses it. So a kill, a full disk or a power
cut leaves only unused space. docs/vision.md has the format.

In a chained cache, several images may share a key: each entry links to the one before it.
"""

import contextlib
import os
import shutil
import struct
import threading
import time
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shmring._os import cpython, files, forks, memory
from shmring._os.descriptors import Descriptor
from shmring._os.limits import available_bytes, memory_limit
from shmring.errors import RingMemoryError
from shmring.vision._arguments import Array

VERSION = 1
_HEADER = struct.Struct("<IIQIIII32x")  # Height, width, a `Label`, and a checksum.
_OFFSET = struct.Struct("<q")
_LINK = 32  # Where a header has the offset of its key's earlier entry, or 0.
_STEP = 16 << 20  # Free memory is checked once in this many bytes.
_SPARE_DISK = 1 << 30
_PATIENCE = 0.1  # Whoever cannot get the lock within these seconds leaves its image out.

# Record locks belong to a process, so they do not keep its threads apart.
_threads = threading.RLock()


def _renew_lock() -> None:
    global _threads
    _threads = threading.RLock()


forks.after_each_fork(_renew_lock)


class Label(NamedTuple):
    """What an entry says of the file that it came from."""

    stamp: int = 0  # It differs when the file does.
    # For a JPEG that may be stored at several sizes: its full height and width, and orientation.
    height: int = 0
    width: int = 0
    orientation: int = 0


class Cache:
    """Images under `count` keys, within `budget` bytes. Nothing is ever evicted.

    An image with another stamp takes a key's place, or if the cache is `chained`, shares it.
    """

    def __init__(
        self,
        count: int,
        budget: int,
        path: str | None = None,
        inherited: Descriptor | None = None,
        chained: bool = False,
    ) -> None:
        self._count, self._path, self.chained = count, path, chained
        self._start = memory.round_up(_OFFSET.size * count)
        if path is None:
            self._file, capacity = inherited or memory.anonymous_file(), memory_limit()[0]
        else:
            self._file = Descriptor(files.open_file(path, writable=True))
            capacity = shutil.disk_usage(path).total
        self._budget = min(budget, capacity)
        memory.allocate(self._fd, 0, self._start)
        self._map()
        self.offsets = self._bytes[: _OFFSET.size * count].view("<i8")
        self._verified = np.zeros(count, np.int64)  # Each key's newest entry that was checked here.
        self._checked_up_to = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """A process being started shares anonymous memory. Any other pickle gets its own."""
        shared = self._file if self._path is None and cpython.is_starting_a_child() else None
        return Cache, (self._count, self._budget, self._path, shared, self.chained)

    def __deepcopy__(self, memo: dict[int, Any]) -> Cache:
        return self

    @property
    def in_folder(self) -> bool:
        return self._path is not None

    def get(self, key: int, stamp: int = 0) -> tuple[Array, Label] | None:
        """The image, read-only and not copied, if it is from the file with that stamp."""
        offset = self._newest(key)
        while offset:
            height, width, *label, _ = _HEADER.unpack_from(self._bytes.data, offset)
            if label[0] == stamp:
                image = np.ndarray((height, width, 3), np.uint8, self._bytes, offset + _HEADER.size)
                return image, Label(*label)
            offset = self._earlier(offset)
        return None

    def count_stamps(self) -> int:
        """How many different files the entries are from. It reads only their headers."""
        end = self._end()
        headers = (
            _HEADER.unpack_from(self._bytes.data, offset)
            for newest in self.offsets.tolist()
            for offset in self._chain(newest, end)
        )
        return len({stamp for _, _, stamp, *_ in headers})

    def has_room(self, height: int, width: int) -> bool:
        return self._size() + _entry_bytes(height, width) <= self._start + self._budget

    def put(self, key: int, image: Array, label: Label) -> None:
        """Keep the image, unless the budget, the memory or the disk is used up."""
        pixels, (height, width, _) = np.ascontiguousarray(image).reshape(-1), image.shape
        fields = (height, width, *label)
        header = _HEADER.pack(*fields, _checksum(key, fields, pixels))
        with contextlib.suppress(OSError):
            offset = None if self.get(key, label.stamp) else self._claim(height, width)
            if offset is not None:
                written = files.write_parts_at(self._fd, [header, pixels.data], offset)
                if written == len(header) + len(pixels):
                    self._publish(key, offset)

    def _publish(self, key: int, offset: int) -> None:
        if not self.chained:
            files.write_at(self._fd, _OFFSET.pack(offset), _OFFSET.size * key)
            return
        with self._lock() as held:  # Two writers would link to the same entry, and one be lost.
            if held:
                files.write_at(self._fd, _OFFSET.pack(self._newest(key)), offset + _LINK)
                files.write_at(self._fd, _OFFSET.pack(offset), _OFFSET.size * key)

    @property
    def _fd(self) -> int:
        return self._file.checked()

    def _size(self) -> int:
        return os.fstat(self._fd).st_size

    def _map(self) -> None:
        """On Linux the mapping reaches past the file's end, where later entries will lie."""
        try:
            mapping = memory.map_shared(self._fd, max(self._start + self._budget, self._size()))
        except OSError as error:
            raise RingMemoryError(
                f"A cache of {self._budget:,} bytes cannot be mapped ({error.strerror}). "
                "Give it a smaller number of bytes, or raise `ulimit -v`."
            ) from error
        self._bytes = np.frombuffer(mapping.toreadonly(), np.uint8)

    def _end(self) -> int:
        """Of what can be read."""
        size = self._size()
        if len(self._bytes) < min(size, self._start + self._budget):
            with _threads:  # Or another thread's shorter mapping could replace this one.
                self._map()
        return min(size, len(self._bytes))

    def _earlier(self, offset: int) -> int:
        return int(_OFFSET.unpack_from(self._bytes.data, offset + _LINK)[0])

    def _chain(self, offset: int, end: int) -> Iterator[int]:
        """An entry and its earlier ones, up to a link that leads outside or in a circle."""
        seen = set()
        while self._start <= offset <= end - _HEADER.size and offset not in seen:
            yield offset
            seen.add(offset)
            offset = self._earlier(offset)

    def _newest(self, key: int) -> int:
        """The offset of the key's newest entry. 0 unless it and all its earlier ones are whole."""
        newest: int = self.offsets.item(key)
        verified = self._verified.item(key)
        if newest == verified or not newest:
            return newest
        end = self._end()
        for offset in self._chain(newest, end):
            if not self._is_whole(key, offset, end):
                break
            if self._earlier(offset) in (0, verified):
                self._verified[key] = newest
                return newest
        return 0

    def _is_whole(self, key: int, offset: int, end: int) -> bool:
        *fields, checksum = _HEADER.unpack_from(self._bytes.data, offset)
        start, size = offset + _HEADER.size, fields[0] * fields[1] * 3
        if not 0 < size <= end - start:
            return False
        return bool(checksum == _checksum(key, tuple(fields), self._bytes[start : start + size]))

    def _claim(self, height: int, width: int) -> int | None:
        size = _entry_bytes(height, width)
        if not self._machine_can_spare(size):
            return None
        with self._lock() as held:
            if not held or not self.has_room(height, width):
                return None
            offset = memory.round_up(self._size(), _HEADER.size)
            files.write_at(self._fd, b"\0", offset + size - 1)
        return offset

    def _machine_can_spare(self, size: int) -> bool:
        if self._path is not None:
            disk = shutil.disk_usage(self._path)
            return disk.free >= size + min(_SPARE_DISK, disk.total // 20)
        if (end := self._size() + size) > self._checked_up_to:
            # A tenth of all memory stays free, whatever other programs have taken meanwhile.
            if available_bytes() < size + _STEP + memory_limit()[0] // 10:
                return False
            self._checked_up_to = end + _STEP
        return True

    @contextlib.contextmanager
    def _lock(self) -> Iterator[bool]:
        with _threads:
            deadline = time.monotonic() + _PATIENCE
            while not (held := files.try_lock(self._fd)) and time.monotonic() < deadline:
                time.sleep(1e-4)
            try:
                yield held
            finally:
                if held:
                    files.unlock(self._fd)


def _entry_bytes(height: int, width: int) -> int:
    return memory.round_up(_HEADER.size + height * width * 3, _HEADER.size)


def _checksum(key: int, fields: tuple[int, ...], pixels: Array) -> int:
    """The pixels count by their sum as 64-bit words. Their CRC would cost more than a sample."""
    words = len(pixels) // 8
    total = int(pixels[: 8 * words].view("<u8").sum())
    summary = struct.pack("<QQ", key, total) + _HEADER.pack(*fields, 0)
    return zlib.crc32(summary + pixels[8 * words :].tobytes())
