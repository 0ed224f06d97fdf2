"""Keeps a server's sockets out of its forked workers.

A connection ends, and a port is free, only when every process has closed its socket.
"""

import contextlib
import os
import socket
import stat
from collections.abc import Container


def client_sockets() -> frozenset[int]:
    """The inodes of this process's sockets, other than those that listen or were accepted."""
    addresses, listening = {}, set()
    for fd, inode in _open_sockets().items():
        with contextlib.suppress(OSError):
            addresses[inode], listens = _describe(fd)
            if listens:
                listening.add(addresses[inode])
    return frozenset(inode for inode, address in addresses.items() if address not in listening)


def drop_all_but(inodes: Container[int], own: socket.socket) -> None:
    """In a worker. The numbers stay taken, since objects that were inherited will close them."""
    with open(os.devnull, "r+b", buffering=0) as nothing:
        for fd, inode in _open_sockets().items():
            if fd > 2 and fd != own.fileno() and inode not in inodes:
                os.dup2(nothing.fileno(), fd, inheritable=False)


def _open_sockets() -> dict[int, int]:
    found = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(fd)).st_mode):
                found[fd] = status.st_ino
    return found


def _describe(fd: int) -> tuple[object, bool]:
    """What an accepted socket has in common with its listener, and whether this one listens."""
    blocking = os.get_blocking(fd)
    with socket.socket(fileno=os.dup(fd)) as copy:
        os.set_blocking(fd, blocking)  # A default timeout has just changed it.
        name = copy.getsockname()
        address = name[1] if isinstance(name, tuple) else name  # A port, or a path.
        return (copy.type, address), bool(copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
