"""What one reader has of its ring. Its items go through the same outputs as a loader's batches."""

import errno

from shmring._batch.header import decode_header
from shmring._broadcast.leases import TakenSlots
from shmring._broadcast.protocol import FIRST_READER, FIRST_SLOT, Protocol
from shmring._engine.meter import Meter
from shmring._engine.producer import Output
from shmring._engine.records import PendingBatch, Task
from shmring._os import signals
from shmring._os.locks import ProcessLocks
from shmring.errors import DeviceError

# Of descriptors, mappings, memory, and memory that may be locked.
_SHORTAGES = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN}


class Item(PendingBatch):
    """`tasks` only says where the item stands, which fixes the draws of a `device_transform`."""

    outcome = "batch"
    can_retry = False  # Its `error` is no fault of its own, so it stays in the ring.

    def __init__(self, number: int) -> None:
        self.number = number

    @property
    def tasks(self) -> list[Task]:  # type: ignore[override]
        return [Task(0, (), 0, self.number)]

    def fail(self, error: Exception) -> None:
        # An output sets `value` before it calls the transform, whose errors are the user's own.
        in_transform = "value" in vars(self)
        self.can_retry = signals.raised_by_handler(error) or (
            not in_transform and _is_shortage(error)
        )
        super().fail(error)


def _is_shortage(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno in _SHORTAGES
    # torch and JAX report a full device as a RuntimeError.
    is_device_full = isinstance(error, RuntimeError) and "out of memory" in str(error).lower()
    return is_device_full or isinstance(error, MemoryError | DeviceError)


class Subscription:
    """It keeps `owner` alive, since dropping the `Ring` that created it would end the ring."""

    def __init__(self, protocol: Protocol, output: Output, latest: bool, owner: object) -> None:
        self.protocol, self._table, self._owner = protocol, protocol.table, owner
        self._output, self._latest = output, latest
        self._locks = ProcessLocks(self._table.file)
        self._slots = TakenSlots(self._table, self._locks)
        output.attach(self._slots, Meter())
        self._index = protocol.join(self._locks)
        self.news = self._table.news[self._index]
        # The next item to deliver, and the next to take. An output may take some ahead.
        self.cursor: int = self._table.cursors[self._index]
        self._next = self.cursor

    def next(self) -> Item | None:
        """The next item with its value, if there is one yet."""
        self._locks.checked()  # Without its locks, a reader would get items that are being written.
        item = self._output.next(self._take)
        if item is None:
            self._slots.prepare()
        return item  # type: ignore[return-value]

    def tell_writers(self) -> None:
        self.protocol.advance(self._index, self.cursor)

    def start_again_from_cursor(self) -> None:
        self._locks.checked()
        self._output.reset()
        self._locks.release_from(FIRST_SLOT)
        self._next = self.cursor
        self.tell_writers()

    def close(self) -> None:
        try:
            self._output.close()
        finally:
            if self._locks.is_open():  # The collector may have closed them first.
                self._locks.release_from(FIRST_SLOT)
                # After a close that was cut short, the id may be another reader's by now.
                if self._locks.try_exclusive(FIRST_READER + self._index):
                    self.protocol.leave(self._locks, self._index)

    def _take(self, is_needed_now: bool) -> Item | None:
        if self._latest and not is_needed_now:
            return None  # By its turn it would be old.
        if (found := self.protocol.take(self._locks, self._next, self._latest)) is None:
            return None
        (number, index), table = found, self._table
        item, self._next = Item(number), number + 1
        item.slot = slot = self._slots.slot(index)
        start, end = table.header_starts[index], table.header_ends[index]
        item.header = decode_header(slot.segment.mapping(end)[start:end].tobytes())
        return item
