"""Windows' counterparts of the POSIX calls that we make. Import this only on Windows."""

import ctypes
import msvcrt
import os
from ctypes import wintypes
from multiprocessing.reduction import DupHandle

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateFileW.restype = wintypes.HANDLE

_GENERIC_READ, _GENERIC_WRITE = 0x8000_0000, 0x4000_0000
_SHARE_READ_WRITE_DELETE = 7
_OPEN_EXISTING, _OPEN_ALWAYS = 3, 4
_INVALID_HANDLE = wintypes.HANDLE(-1).value
_END_OF_FILE = 38
_MOST_BYTES = 1 << 30  # A call's size has 32 bits.
# A lock keeps others from reading its bytes, so it lies far beyond any file's end. These are the
# low and high halves of its offset, and of its length.
_LOCKED_BYTE = (0, 1 << 30, 1, 0)


class _Overlapped(ctypes.Structure):
    """Gives a read or a write its offset, since threads and processes share the file's position."""

    _fields_ = (
        ("internal", ctypes.c_size_t * 2),
        ("offset", ctypes.c_uint64),
        ("event", wintypes.HANDLE),
    )


def open_file(path: str, writable: bool) -> int:
    """Unlike `os.open`, this lets the file be deleted or renamed while it is open."""
    access = wintypes.DWORD(_GENERIC_READ | _GENERIC_WRITE * writable)
    mode = _OPEN_ALWAYS if writable else _OPEN_EXISTING
    handle = _kernel.CreateFileW(path, access, _SHARE_READ_WRITE_DELETE, None, mode, 0, None)
    if handle == _INVALID_HANDLE:
        raise _last_error(path)
    return _descriptor_of(handle)


def read_at(fd: int, size: int, offset: int, /) -> bytes:
    buffer, count = ctypes.create_string_buffer(min(size, _MOST_BYTES)), wintypes.DWORD()
    done = _kernel.ReadFile(_handle_of(fd), buffer, len(buffer), ctypes.byref(count), _at(offset))
    if not done and ctypes.get_last_error() != _END_OF_FILE:
        raise _last_error()
    return ctypes.string_at(buffer, count.value)


def write_at(fd: int, data: bytes, offset: int, /) -> int:
    size, count = min(len(data), _MOST_BYTES), wintypes.DWORD()
    if not _kernel.WriteFile(_handle_of(fd), data, size, ctypes.byref(count), _at(offset)):
        raise _last_error()
    return count.value


def try_lock(fd: int) -> bool:
    return bool(_kernel.LockFile(_handle_of(fd), *_LOCKED_BYTE))


def unlock(fd: int) -> None:
    _kernel.UnlockFile(_handle_of(fd), *_LOCKED_BYTE)


def total_memory() -> int:
    status = (ctypes.c_uint64 * 8)(64)  # A MEMORYSTATUSEX, which begins with its own size.
    if not _kernel.GlobalMemoryStatusEx(status):
        raise _last_error()
    return int(status[1])


class DupFd:
    """Carries a descriptor to a child, as multiprocessing's class of this name does on POSIX."""

    def __init__(self, fd: int) -> None:
        self._handle = DupHandle(msvcrt.get_osfhandle(fd), _GENERIC_READ | _GENERIC_WRITE)

    def detach(self) -> int:
        return _descriptor_of(self._handle.detach())


def _handle_of(fd: int) -> wintypes.HANDLE:
    return wintypes.HANDLE(msvcrt.get_osfhandle(fd))


def _descriptor_of(handle: int) -> int:
    return int(msvcrt.open_osfhandle(handle, os.O_NOINHERIT))


def _at(offset: int) -> object:
    return ctypes.byref(_Overlapped(offset=offset))


def _last_error(path: str | None = None) -> OSError:
    code = ctypes.get_last_error()
    return OSError(None, ctypes.FormatError(code), path, code)
