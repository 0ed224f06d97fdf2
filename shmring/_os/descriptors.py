"""File descriptors: owning one, and getting one to another process."""

import contextlib
import errno
import itertools
import os
import socket
import struct
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from shmring._os import cpython
from shmring._os.system import IS_LINUX, IS_WINDOWS

if TYPE_CHECKING or not IS_WINDOWS:
    import resource
    from multiprocessing.reduction import DupFd
else:
    from shmring._os.windows import DupFd

_LABEL = struct.Struct("q")
_SPARE_DESCRIPTORS = 128
_MAX_MESSAGE_BYTES = 1 << 16
MAX_PER_MESSAGE = 64

# By number: the `identity` of the last `Descriptor` that got it.
_newest: dict[int, object] = {}
_provided: list[Descriptor] = []  # See `provide_pickled_descriptors`.


class Descriptor:
    """The owner of one file descriptor, which is closed by `close` or with the last reference.

    It reaches a child by fork, or by being pickled while multiprocessing starts that child.
    A program may close every descriptor, as a daemon does, and the number then goes to one of its
    own files. `close` and `checked` never take that file for ours.
    """

    fd = -1
    identity: object = None  # What `_identify` gave when it was opened.

    def __init__(self, fd: int = -1) -> None:
        self.fd = fd
        self._note_identity()

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (DupFd(self.checked()),)

    def __del__(self, _is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not _is_finalizing():  # By then this module's names may be gone.
            self.close()

    def open_with(self, call: Callable[..., int], *arguments: Any) -> Descriptor:
        """Own what `call` returns, with no moment at which an interrupt could leak it."""
        self.identity = None
        # Python runs signal handlers after an ordinary call, but not after `starmap`'s.
        (self.fd,) = itertools.starmap(call, [arguments])
        self._note_identity()
        return self

    def is_open(self) -> bool:
        fd, identity = self.fd, self.identity
        if fd < 0 or identity is None:
            return fd >= 0
        try:
            return self._identify(fd) == identity and _newest[fd] is identity
        except OSError as error:
            if error.errno is None:  # A signal handler has raised it, as a TimeoutError.
                raise
            return error.errno == errno.ESTALE  # A file that NFS has lost must still be closed.

    def checked(self) -> int:
        """The number, once it is seen to be this file's still."""
        if not self.is_open():
            raise OSError(
                errno.EBADF,
                "A file descriptor that shmring needs has been closed, as by os.closerange() or a "
                "daemon's start-up. Create the loader or the ring, or attach to it, after that",
            )
        return self.fd

    def close(self) -> None:
        is_ours = self.is_open()
        fd, self.fd = self.fd, -1
        if is_ours and fd >= 0:  # Another thread may have closed it meanwhile.
            os.close(fd)

    def _note_identity(self) -> None:
        if self.fd >= 0:
            self.identity = _newest[self.fd] = self._identify(self.fd)

    def _identify(self, fd: int) -> object:
        status = os.fstat(fd)
        return status.st_dev, status.st_ino


def _inherit(handle: Any) -> Descriptor:
    descriptor = Descriptor(handle.detach())
    os.set_inheritable(descriptor.fd, False)
    return descriptor


class _DescriptorCollector:
    """Has the two methods of multiprocessing's `Popen` through which descriptors are pickled."""

    def __init__(self) -> None:
        self.descriptors: list[Descriptor] = []

    def duplicate_for_child(self, fd: int) -> int:
        if not len(self.descriptors) % MAX_PER_MESSAGE:
            make_room()
        self.descriptors.append(Descriptor().open_with(os.dup, fd))
        return len(self.descriptors) - 1

    class DupFd(NamedTuple):
        list_index: int

        def detach(self) -> int:
            descriptor = _provided[self.list_index]
            fd, descriptor.fd = descriptor.fd, -1
            return fd


@contextlib.contextmanager
def collect_pickled_descriptors() -> Iterator[list[Descriptor]]:
    """Pickle as for a new child. The list gets a duplicate of each descriptor in the pickle."""
    with cpython.as_if_starting_a_child(collector := _DescriptorCollector()):
        yield collector.descriptors


def provide_pickled_descriptors(descriptors: list[Descriptor]) -> None:
    """In the child: give that list to the next pickle that is loaded."""
    _provided[:] = descriptors


def list_open_files() -> dict[int, str]:
    """What each of this process's descriptors refers to."""
    targets = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # The descriptor of the listing is closed by now.
            targets[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return targets


def is_owned(fd: int) -> bool:
    """Whether a `Descriptor` has opened it."""
    status = os.fstat(fd)
    return _newest.get(fd) == (status.st_dev, status.st_ino)


def pipe() -> tuple[Descriptor, Descriptor]:
    """The reading end and the writing end."""
    reader, writer = os.pipe()
    return Descriptor(reader), Descriptor(writer)


def socket_pair(socket_type: int = socket.SOCK_STREAM) -> tuple[socket.socket, socket.socket]:
    """Two ends between which descriptors can be sent. Any default timeout is lifted."""
    ends = socket.socketpair(type=socket_type)
    for end in ends:
        end.setblocking(True)
    return ends


def send_message(over: socket.socket, message: bytes, descriptors: list[Descriptor]) -> bool:
    """Returns False if the socket is full, or this user has too many descriptors in transit.

    It is no fault if nobody receives.
    """
    fds = struct.pack(f"{len(descriptors)}i", *(file.checked() for file in descriptors))
    try:
        over.sendmsg([message], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fds)], socket.MSG_NOSIGNAL)
    except ConnectionError:
        pass
    except OSError as error:
        if error.errno not in (errno.ETOOMANYREFS, errno.EAGAIN):
            raise
        return False
    return True


def receive_message(
    over: socket.socket, max_bytes: int = _MAX_MESSAGE_BYTES
) -> tuple[bytes, list[Descriptor]]:
    """The message is empty at the end of the file."""
    occupy_standard_three()
    message, fds, flags, _ = socket.recv_fds(over, max_bytes, MAX_PER_MESSAGE)
    if flags & socket.MSG_CTRUNC:  # The kernel drops those for which there is no room.
        raise _out_of_descriptors()
    for fd in fds:
        os.set_inheritable(fd, False)
    return message, list(map(Descriptor, fds))


def send(over: socket.socket, descriptor: Descriptor, label: int) -> bool:
    return send_message(over, _LABEL.pack(label), [descriptor])


def receive(over: socket.socket, label: int) -> Descriptor:
    """The next one that was sent with `label`. Those before it are closed."""
    while True:
        message, descriptors = receive_message(over, _LABEL.size)
        if not descriptors:
            raise _out_of_descriptors()
        if _LABEL.unpack(message) == (label,):
            return descriptors[0]


def occupy_standard_three() -> None:
    """Open 0, 1 and 2 if they are closed. If one became a slot, a C library would print into it."""
    for fd in range(3):
        try:
            os.get_inheritable(fd)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)  # It gets the lowest number.


def make_room(count: int = _SPARE_DESCRIPTORS) -> None:
    """Allow this process `count` more descriptors, as far as the hard limit goes."""
    if IS_WINDOWS:  # Python always has the most that Windows allows.
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        wanted = len(os.listdir("/proc/self/fd" if IS_LINUX else "/dev/fd")) + count
    except OSError:  # Not even one is left.
        wanted = soft + count
    if 0 <= soft < wanted:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard)
        )


@contextlib.contextmanager
def explaining_limit() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        raise _out_of_descriptors() from None


def _out_of_descriptors() -> OSError:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    return OSError(
        errno.EMFILE,
        f"Too many open files: this process may have {soft:,}, and its hard limit is {hard:,}. A "
        "loader takes about ten for each worker and one for each slot. Raise `ulimit -n` (for "
        "Docker, --ulimit nofile), close loaders that are done, or lower num_workers or prefetch",
    )
