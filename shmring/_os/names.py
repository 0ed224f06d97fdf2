"""Offers a descriptor under a name, to the processes of the same user.

The name is a socket in Linux's abstract namespace, so it is no file and ends with its process.
Anybody may bind or reach such a socket. Each side therefore asks the kernel who the other is.
"""

import contextlib
import hashlib
import os
import socket
import struct
import threading
import time

from shmring._os import descriptors, forks
from shmring._os.descriptors import Descriptor

_CREDENTIALS = struct.Struct("iII")  # A process, its user and its group.


def address(name: str) -> bytes:
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
    return f"\0shmring/{os.geteuid()}/{digest}".encode()


def _user_of(connection: socket.socket) -> int:
    answer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(answer)[1])


def _new_socket() -> socket.socket:
    descriptors.occupy_standard_three()
    return socket.socket(socket.AF_UNIX)


class Offer(forks.Owner):
    """A thread that hands `file` out until `close`. A name in use is OSError's EADDRINUSE."""

    def __init__(self, name: str, file: Descriptor) -> None:
        self._listener, self._closed = _new_socket(), False
        # A fork never drops the thread's references, so it gets a descriptor that can be closed.
        self._file = Descriptor().open_with(os.dup, file.fd)
        super().__init__()
        try:
            self._listener.setblocking(True)
            self._listener.bind(address(name))
            self._listener.listen(socket.SOMAXCONN)
        except OSError:
            self._listener.close()
            raise
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.name = "shmring-offer"
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        if self._file.is_open():
            self._end_accept()
            # The collector may close a dropped offer on any thread, this one included.
            if self._thread is not threading.current_thread():
                self._thread.join(1)
        self._close_descriptors()

    def after_fork(self) -> None:
        self._closed = True
        self._close_descriptors()

    def _end_accept(self) -> None:
        try:
            self._listener.shutdown(socket.SHUT_RDWR)
        except OSError:  # gVisor cannot shut a listener down. A connection ends the wait too.
            with contextlib.suppress(OSError), _new_socket() as connection:
                connection.setblocking(False)
                connection.connect(self._listener.getsockname())

    def _close_descriptors(self) -> None:
        if not self._file.is_open():  # The program closed them all, and may be using the number.
            self._listener.detach()
        self._listener.close()
        self._file.close()

    def _serve(self) -> None:
        user = os.geteuid()
        while not self._closed and self._file.is_open():
            try:
                connection, _ = self._listener.accept()
            except OSError:
                time.sleep(0 if self._closed else 0.05)  # Descriptors may come free.
                continue
            with connection, contextlib.suppress(OSError):
                if _user_of(connection) == user and not self._closed:
                    descriptors.send(connection, self._file, 0)


def fetch(name: str, seconds: float | None) -> Descriptor | None:
    """What is offered under `name`, or None if nothing is.

    Raises PermissionError if another user has the name, and TimeoutError if nobody answers.
    """
    with _new_socket() as connection:
        connection.settimeout(seconds)
        try:
            connection.connect(address(name))
            if (user := _user_of(connection)) != os.geteuid():
                raise PermissionError(f"a process of user {user} has taken that name")
            if not connection.recv(1, socket.MSG_PEEK):
                return None
        except ConnectionError:
            return None
        except BlockingIOError:  # Too many others are waiting for an answer.
            raise TimeoutError from None
        return descriptors.receive(connection, 0)
