"""Files in memory, and their mappings.

Shared memory lies on huge pages where the kernel has them. They make copying into a slot about a
tenth faster, and mapping it in a new worker nearly free. It gets them only on request, and only
through a mapping that is aligned to them.

On other systems than Linux, a file in memory is a temporary file, and only `map_shared` maps it.
"""

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import tempfile
from pathlib import Path

from shmring._os import descriptors, files
from shmring._os.descriptors import Descriptor
from shmring._os.system import IS_LINUX, linux_libc

PAGE_BYTES = mmap.PAGESIZE

_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_NO_ACCESS, _READ_WRITE = 0, 3
_PRIVATE = mmap.MAP_PRIVATE | _MAP_NORESERVE if IS_LINUX else 0
_ZEROS_BYTES = 1 << 20
_MADV_COLLAPSE = 25  # Linux 6.1.
_HUGE_PAGE_SETTINGS = Path("/sys/kernel/mm/transparent_hugepage")
_MFD_CLOEXEC = 1

_libc = linux_libc(use_errno=True)
if IS_LINUX:
    _libc.mmap.restype = ctypes.c_void_p
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    _libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def round_up(size: int, unit: int = PAGE_BYTES) -> int:
    return -(-size // unit) * unit


def anonymous_file() -> Descriptor:
    """An empty file in memory, with no name. The size of /dev/shm does not bound a memfd."""
    descriptors.occupy_standard_three()
    with descriptors.explaining_limit() if IS_LINUX else contextlib.nullcontext():
        if not IS_LINUX:
            descriptors.make_room()  # macOS starts a program with a limit of 256.
        elif (memfd := _memfd()) is not None:
            return memfd
        directory = "/dev/shm" if IS_LINUX else None
        with tempfile.TemporaryFile(prefix="shmring-", dir=directory) as file:
            return Descriptor().open_with(os.dup, file.fileno())


def backing() -> str:
    """Where shared memory lies on this machine."""
    if not IS_LINUX:
        return "temporary files"
    return "/dev/shm" if _memfd() is None else "memfd"


def _memfd() -> Descriptor | None:
    # Through the C library, since conda's and uv's builds of Python lack `os.memfd_create`.
    if not hasattr(_libc, "memfd_create"):
        return None
    if (file := Descriptor().open_with(_libc.memfd_create, b"shmring", _MFD_CLOEXEC)).fd >= 0:
        return file
    if ctypes.get_errno() == errno.EMFILE:
        raise _last_error()
    return None  # An old kernel, or a sandbox.


def allocate(fd: int, start: int, size: int) -> None:
    """Give part of a file real pages. A shortage is an OSError here, and never a SIGBUS later."""
    if IS_LINUX:
        os.posix_fallocate(fd, start, size)
        return
    while (have := os.fstat(fd).st_size) < start + size:
        files.write_at(fd, bytes(min(_ZEROS_BYTES, start + size - have)), have)


@functools.cache
def huge_page_bytes() -> int:
    """0 where there are none, or the administrator has turned them off."""
    with contextlib.suppress(OSError, ValueError):
        if IS_LINUX and "[never]" not in (_HUGE_PAGE_SETTINGS / "enabled").read_text():
            return int((_HUGE_PAGE_SETTINGS / "hpage_pmd_size").read_text())
    return 0


def round_to_huge_pages(size: int) -> int:
    """`size`, rounded up to huge pages if that adds at most an eighth."""
    spare = -size % (huge_page_bytes() or 1)
    return size + spare if spare <= size // 8 else size


def make_huge(fd: int, start: int, end: int) -> None:
    """Ask for huge pages between two allocated offsets. A refusal costs only speed."""
    if huge := huge_page_bytes():
        start, end = start // huge * huge, end // huge * huge
        if start < end:
            with contextlib.suppress(OSError):
                area, offset = _map_aligned(fd, start, end - start, mmap.MAP_SHARED)
                area.madvise(_MADV_COLLAPSE, offset, end - start)


def map_shared(fd: int, size: int, populate: bool = False, start: int = 0) -> memoryview:
    """`size` bytes of the file. They stay mapped while any view of them lives.

    Only on Linux can the mapping reach past the file's end. Elsewhere it stops there.
    """
    if not IS_LINUX:
        return memoryview(mmap.mmap(fd, min(size, os.fstat(fd).st_size - start), offset=start))
    flags = mmap.MAP_SHARED | (mmap.MAP_POPULATE if populate else 0)
    area, offset = _map_aligned(fd, start, size, flags)
    return memoryview(area)[offset : offset + size]


def map_private(fd: int, size: int, start: int, usable: bool = True) -> memoryview:
    """As `map_shared`, but a page that this process writes to becomes a copy of its own.

    After `mlockall` the kernel copies every page as soon as it may be written. So a mapping of
    what is still to come must not be `usable`, and nothing may touch it before `make_usable`.
    """
    area, offset = _map_aligned(fd, start, size, _PRIVATE, _READ_WRITE if usable else _NO_ACCESS)
    return memoryview(area)[offset : offset + size]


def make_usable(view: memoryview) -> None:
    if _libc.mprotect(_address(view), len(view), _READ_WRITE):
        raise _last_error()


def make_private(view: memoryview, fd: int, start: int) -> None:
    """Turn a result of `map_shared` into one of `map_private`, under the arrays that use it."""
    _map_at(_address(view), fd, start, len(view), _PRIVATE, _READ_WRITE)


def _map_aligned(
    fd: int, start: int, size: int, flags: int, access: int = _READ_WRITE
) -> tuple[mmap.mmap, int]:
    """Lay the file over part of an anonymous area, whose object then unmaps both.

    Returns the area and the file's offset in it. `mmap.mmap(fd)` could not align the file, and
    would keep a second descriptor open.
    """
    slack = huge_page_bytes() if size >= huge_page_bytes() else 0
    area = mmap.mmap(-1, size + slack, _PRIVATE)
    base = _address(area)
    offset = -base % slack if slack else 0
    _map_at(base + offset, fd, start, size, flags, access)
    return area, offset


def _map_at(address: int, fd: int, start: int, size: int, flags: int, access: int) -> None:
    if _libc.mmap(address, size, access, flags | _MAP_FIXED, fd, start) != address:
        raise _last_error()


def _last_error() -> OSError:
    code = ctypes.get_errno()
    return OSError(code, os.strerror(code))


def _address(buffer: mmap.mmap | memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
