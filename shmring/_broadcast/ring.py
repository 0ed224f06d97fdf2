"""The public `Ring`: creating one, attaching to it, and its end."""

import errno
import math
import os
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from shmring._arguments import choice, integer
from shmring._batch.spec import layout_of
from shmring._broadcast.draft import Draft
from shmring._broadcast.errors import (
    RingExistsError,
    RingNotFoundError,
    RingPermissionError,
    RingTimeoutError,
)
from shmring._broadcast.protocol import CREATOR, DROPPED, FAILED, Protocol, deadline_after
from shmring._broadcast.reader import Reader
from shmring._broadcast.subscription import Subscription
from shmring._broadcast.table import MOST_CAPACITY, Table
from shmring._broadcast.writer import Writer
from shmring._os import cpython, names, system
from shmring._os.descriptors import Descriptor
from shmring._os.locks import ProcessLocks, require_support
from shmring._output.choice import OUTPUTS, choose_output
from shmring._output.host import HostOutput
from shmring._output.transform import TransformArgument
from shmring._slots.slots import require_ring
from shmring.errors import RingError

_RETRY_SECONDS = 0.01
_ANSWER_SECONDS = 2.0  # At least, since the creator's thread may have to wait for the GIL.
# A ring uses its slots in turn, so a reader would page-lock them all. Beyond this many it stages.
_MOST_REGISTERED_SLOTS = 32


class _Creation(NamedTuple):
    """What only the creator has."""

    pid: int
    locks: ProcessLocks
    offer: names.Offer | None


class Ring:
    """Items in shared memory, from any number of writers to any number of readers.

    It holds the last `slots` items. Writers wait for the slowest reader, unless it may `overwrite`.
    `spec` declares the fields that `write` gives. Other processes join by `attach` with its `name`,
    or get it as a child's argument.
    """

    _writer: Writer | None = None
    _creation: _Creation | None = None

    def __init__(
        self, name: str | None = None, *, slots: int = 8, spec: Any = None, overwrite: bool = False
    ) -> None:
        _require_linux()
        if name is not None:
            _check_name(name)
        if (slots := integer("slots", slots, 1)) > MOST_CAPACITY:
            raise ValueError(f"slots must be at most {MOST_CAPACITY:,}, not {slots:,}.")
        choice("overwrite", overwrite, (False, True))
        if spec is not None:
            require_ring(slots + 1, layout_of(spec, 1).header.nbytes)
        table = Table.create(slots, bool(overwrite), spec)
        require_support(table.file)
        locks = ProcessLocks(table.file)
        locks.try_exclusive(CREATOR)
        self._open(name, table)
        self._creation = _Creation(os.getpid(), locks, _offer(name, table.file))

    @classmethod
    def attach(cls, name: str, timeout: float | None = 0) -> Ring:
        """Join the ring of that name, waiting up to `timeout` seconds for it to be created."""
        _require_linux()
        _check_name(name)
        deadline = deadline_after(timeout)
        while (file := _fetch(name, deadline)) is None:
            if time.monotonic() >= deadline:
                raise RingNotFoundError(
                    f"No ring is named {name!r}. Its creator must be running, as the same user and "
                    "in the same network namespace. Pass timeout= to wait for it."
                )
            time.sleep(_RETRY_SECONDS)
        return cls._of_file(name, file)

    @property
    def spec(self) -> Any:
        return self._open_writer().protocol.table.spec()

    @property
    def readers(self) -> int:
        """How many readers are open now, in all processes."""
        return self._open_writer().count_readers()

    def write(self, timeout: float | None = None) -> AbstractContextManager[Draft]:
        """A block that gives the `spec`'s fields in place, and publishes them when it ends."""
        return self._open_writer().write(timeout)

    def put(self, batch: Any, timeout: float | None = None) -> None:
        """Publish a copy of anything that a loader can deliver."""
        self._open_writer().put(batch, timeout)

    def finish(self) -> None:
        """Readers end after the last item that has been published, and writers get an error."""
        protocol = self._open_writer().protocol
        protocol.check_creator(now=True)
        protocol.end()
        protocol.require_not_abandoned()

    def reader(
        self,
        latest: bool = False,
        *,
        output: str = "auto",
        device: Any = None,
        device_transform: TransformArgument = None,
        pinning: str = "auto",
    ) -> Reader:
        """An iterator from the oldest item in the ring, or with `latest` always at the newest."""
        choice("latest", latest, (False, True))
        choice("output", output, OUTPUTS)
        if pinning == "auto" and self.slots > _MOST_REGISTERED_SLOTS:
            pinning = "stage"
        chosen = choose_output(output, device, device_transform, pinning)
        # A copy to a device and a transform are queued on the stream of the thread that reads.
        per_thread = device_transform is not None or not isinstance(chosen, HostOutput)
        subscription = Subscription(self._open_writer().protocol, chosen, bool(latest), self)
        return Reader(subscription, per_thread)

    def close(self) -> None:
        """The creator's close finishes the ring, unless an exception is being handled."""
        self._close(0 if sys.exc_info()[1] is None else FAILED)

    def __enter__(self) -> Ring:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._close(0 if error_type is None else FAILED)

    def __del__(self, _is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not _is_finalizing():  # By then this module's names may be gone.
            self._close(DROPPED)

    def __reduce__(self) -> tuple[Any, ...]:
        file = self._open_writer().protocol.table.file
        if self.name is None or cpython.is_starting_a_child():
            return Ring._of_file, (self.name, file)
        return Ring.attach, (self.name,)

    @classmethod
    def _of_file(cls, name: str | None, file: Descriptor) -> Ring:
        ring = cls.__new__(cls)
        ring._open(name, Table(file))
        return ring

    def _open(self, name: str | None, table: Table) -> None:
        self.name, self.slots, self.overwrite = name, table.capacity, table.overwrite
        self._writer = Writer(Protocol(table))

    def _open_writer(self) -> Writer:
        if (writer := self._writer) is None:
            raise RingError("The ring is closed. Create it or attach to it again.")
        return writer

    def _close(self, why_abandoned: int) -> None:
        """The memory goes with the last reader, item or write that still uses it."""
        writer, creation = self._writer, self._creation
        if writer is not None:
            if creation is not None and creation.pid == os.getpid():
                if creation.offer is not None:
                    creation.offer.close()
                writer.protocol.end(why_abandoned)
            writer.close()
        self._writer = self._creation = None


def _require_linux() -> None:
    system.require_linux("A Ring", "Use multiprocessing.Queue, WSL2 or a container.", RingError)


def _check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"A ring's name must be a string, not {name!r:.80}.")
    if not name:
        raise ValueError("A ring's name cannot be empty. For a ring without one, leave it out.")


def _offer(name: str | None, file: Descriptor) -> names.Offer | None:
    try:
        return None if name is None else names.Offer(name, file)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        raise RingExistsError(
            f"The name {name!r} is in use. Join that ring with Ring.attach({name!r}), end the "
            "process that created it, or choose another name."
        ) from None


def _fetch(name: str, deadline: float) -> Descriptor | None:
    seconds = max(_ANSWER_SECONDS, deadline - time.monotonic())
    try:
        return names.fetch(name, None if seconds == math.inf else seconds)
    except PermissionError as error:
        raise RingPermissionError(
            f"The ring {name!r} is refused, since {error}. Choose another name."
        ) from None
    except TimeoutError:
        raise RingTimeoutError(
            f"The creator of the ring {name!r} did not answer in {seconds:.0f} seconds. "
            "If it is only busy, raise timeout."
        ) from None
