"""Batches that are being copied out of their slots ahead of their turn, and the queue of them."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from shmring._batch.header import Array, Header
from shmring._engine.producer import Output, Take
from shmring._engine.records import PendingBatch
from shmring._os import cpython, forks
from shmring._output.backend import Event
from shmring._output.copier import HostCopy
from shmring._slots.slots import Bytes, Slots

# Double buffering: one batch is in use while the next is copied to the GPU.
COPIES_IN_FLIGHT = 2

# Errors and epochs' ends have no data to limit them, so the queue's length is limited too.
_MOST_QUEUED = 8


class CudaOwner(forks.Owner):
    """An object that holds CUDA objects. A forked child never frees them, for that calls CUDA."""

    def after_fork(self) -> None:
        cpython.keep_forever(self)


class Transfer:
    """One batch on its way out of its slot. An error or an epoch's end has nothing to copy.

    `slot` is None for those, and once the slot has been released. Each event is None until the
    work before it is queued.
    """

    header: Header
    memory: Bytes  # The slot's. It stays mapped even if the ring is closed.

    def __init__(self, batch: PendingBatch) -> None:
        self.batch, self.slot = batch, None
        if batch.slot is not None and batch.header is not None:
            self.header, self.memory = batch.header, batch.slot.memory(batch.header.nbytes)
            self.slot = batch.slot
        self.host_copy: HostCopy | None = None  # To `buffer`, or to pinned `arrays`.
        self.buffer: Bytes | None = None  # Pinned, if the slot itself is not.
        self.arrays: list[Any] = []  # What the copies write.
        self.converted: list[Array] = []  # Byte-swapped host arrays, kept until their copy is done.
        self.started: Event = None
        self.landed: Event = None
        self.sent_at = 0.0

    def assemble(self, arrays: list[Any]) -> Any:
        return self.header.assemble(self.memory, arrays)

    def release_slot(self, ring: Slots) -> None:
        """Nothing may read the slot any more."""
        slot, self.slot = self.slot, None
        if slot is not None:
            ring.release(slot)


class TransferQueue[T: Transfer](deque[T]):
    """Transfers in the order in which their batches leave."""

    def with_data(self) -> list[T]:
        return [transfer for transfer in self if transfer.slot is not None]

    def due(self) -> Iterator[T]:
        """Those whose copy to the GPU should be queued now."""
        for transfer in self.with_data()[:COPIES_IN_FLIGHT]:
            if transfer.landed is None:
                staged = transfer.host_copy is None or transfer.host_copy.done
                # Only the batch that is needed next is worth waiting for the staging thread.
                if not staged and transfer is not self[0]:
                    return
                yield transfer


class LookAheadOutput(Output, CudaOwner):
    """The base of outputs that begin a batch's copy before it is asked for. That never sleeps."""

    def __init__(self) -> None:
        self._transfers = TransferQueue[Transfer]()
        super().__init__()

    def reset(self) -> None:
        self._wait_for_copies()
        while self._transfers:
            self._transfers.pop().release_slot(self._ring)

    def _begin(self, transfer: Transfer) -> None:
        raise NotImplementedError

    def _wait_for_copies(self) -> None:
        """Wait until nothing reads a slot."""
        raise NotImplementedError

    def _first(self, take: Take) -> Transfer | None:
        """The next transfer to leave, which stays in the queue. Sleeps until there is one."""
        if self._transfers or self._add(take(True)):
            return self._transfers[0]
        return None

    def _look_ahead(self, take: Take, count: int) -> None:
        """Begin the batches that are ready, until `count` are under way."""
        transfers = self._transfers
        while len(transfers) < _MOST_QUEUED and len(transfers.with_data()) < count:
            if not self._add(take(False)):
                return

    def _add(self, batch: PendingBatch | None) -> bool:
        if batch is None:
            return False
        transfer = Transfer(batch)
        if transfer.slot is not None:
            try:
                self._begin(transfer)
            except Exception as error:
                batch.fail(error)
                transfer.release_slot(self._ring)
        self._transfers.append(transfer)
        return True
