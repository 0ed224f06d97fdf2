"""Maps the file behind an `mmap` object again, in another process."""

import bisect
import contextlib
import mmap
import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

_MAP_NORESERVE = 0x4000
_MAPPING = re.compile(
    r"^([0-9a-f]+)-([0-9a-f]+) .(.).(.) (\S+) \S+ (\d+) +(.*)\n"
    r"(?:\w+:.*\n)*?Anonymous: +(\d+)",
    re.M,
)


class MappedFile(NamedTuple):
    path: str  # For a file that has been deleted, one of the consumer's descriptors in /proc.
    inode: int
    offset: int
    length: int
    is_writable: bool
    is_shared: bool  # Writes reach the file.

    def map(self) -> mmap.mmap:
        writes_file = self.is_writable and self.is_shared
        with open(self.path, "r+b" if writes_file else "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_ino != self.inode:
                raise OSError(
                    f"{self.path} was replaced while a worker started, so it is not the file that "
                    "the dataset has mapped. Create the dataset again."
                )
            return mmap.mmap(
                file.fileno(),
                self.length,
                mmap.MAP_SHARED if self.is_shared else mmap.MAP_PRIVATE | _MAP_NORESERVE,
                mmap.PROT_READ | mmap.PROT_WRITE * self.is_writable,
                offset=self.offset,
                trackfd=False,
            )


class MappingTable:
    """This process's file mappings, as they are when it is created."""

    def __init__(self) -> None:
        text = os.fsdecode(Path("/proc/self/smaps").read_bytes())
        self._mappings = [match.groups() for match in _MAPPING.finditer(text)]
        self._starts = [int(start, 16) for start, *_ in self._mappings]

    def find_file(self, mapping: mmap.mmap) -> MappedFile | None:
        """None if no file has the content of `mapping`, as after a write to a private one."""
        address = np.frombuffer(mapping, np.uint8).ctypes.data
        entry = self._mappings[bisect.bisect(self._starts, address) - 1]
        start, end, write_flag, share_flag, offset, inode, name, anonymous_kib = entry
        if int(anonymous_kib) or address + len(mapping) > int(end, 16):
            return None
        if (path := _find_path(name, int(inode))) is None:
            return None
        position = int(offset, 16) + address - int(start, 16)
        is_writable, is_shared = write_flag == "w", share_flag == "s"
        return MappedFile(path, int(inode), position, len(mapping), is_writable, is_shared)


def _find_path(name: str, inode: int) -> str | None:
    with contextlib.suppress(OSError):
        if os.stat(name).st_ino == inode:
            return name
    # shmring's own memory is reused, so an array in it must be copied.
    if name.endswith(" (deleted)") and not name.startswith("/memfd:"):
        for link in Path(f"/proc/{os.getpid()}/fd").iterdir():  # `mmap` keeps one open.
            with contextlib.suppress(OSError):
                if os.readlink(link) == name and link.stat().st_ino == inode:
                    return str(link)
    return None
