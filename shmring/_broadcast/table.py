"""How a ring lies in its file: a table of int64 words at the start, and the slots far apart.

The file is sparse, so each slot can grow where it is. `protocol.py` says who may change what.
"""

import os
import pickle
import weakref
from typing import Any

from shmring._batch import pickling
from shmring._os import limits, memory
from shmring._os.descriptors import Descriptor
from shmring._os.shared_semaphore import SEMAPHORE_BYTES, SharedSemaphore
from shmring._slots.segment import Segment
from shmring.errors import RingError, RingMemoryError

# Raise it with any change to this layout, to the protocol or to a batch's header.
VERSION = 1

MOST_CAPACITY, MOST_READERS = 1 << 14, 256
_EXTRA_SLOTS = 1 << 13  # For items that are being written, or are held after they left the ring.
_SLOT_BYTES = 1 << 38

# The first words. Those up to `_SPEC_BYTES` never change. No reader's id has reached `IDS_USED`.
_VERSION, _CAPACITY, _OVERWRITE, _SPEC_BYTES, HEAD, TAIL, FINISHED, ABANDONED, IDS_USED = range(9)
_FIRST_WORDS, _WORD = 16, 8

# Added to the cursor of an id that no reader has.
VACANT = 1 << 62

# Large rings with several readers would use up all the mappings that a process may have.
_MOST_KEPT_MAPPED = limits.most_mappings() // 3
_kept_mapped: weakref.WeakSet[SlotSegment] = weakref.WeakSet()


class Table:
    """One process's mapping of the table. Items are numbered from 0, in the order of publishing.

    The ring holds the items from `words[TAIL]` up to, but not including, `words[HEAD]`.
    """

    def __init__(self, file: Descriptor) -> None:
        self.file = file
        fixed = memoryview(os.pread(file.fd, _WORD * _FIRST_WORDS, 0)).cast("q")
        if fixed[_VERSION] != VERSION:
            raise RingError(
                f"The ring speaks version {fixed[_VERSION]} of shmring's protocol, and this "
                f"process version {VERSION}. Install the same release of shmring for both."
            )
        self.capacity, self.overwrite = fixed[_CAPACITY], bool(fixed[_OVERWRITE])
        self.most_slots = self.capacity + _EXTRA_SLOTS
        size = _table_bytes(self.capacity)
        self._pickled_spec = os.pread(file.fd, fixed[_SPEC_BYTES], size)
        self._unused = memory.map_shared(file.fd, size)

        self.words = self._next_words(_FIRST_WORDS)
        self.room, self.turn, *self.news = (
            SharedSemaphore(self._next_bytes(SEMAPHORE_BYTES)) for _ in range(2 + MOST_READERS)
        )
        # By a reader's id: the number of the next item that it has to take.
        self.cursors = self._next_words(MOST_READERS)
        # By an item's number, modulo `most_slots`: its slot.
        self.item_slots = self._next_words(self.most_slots)
        # By slot: 1 + its item's number, or 0; where its header starts and ends; its size.
        self.tags, self.header_starts, self.header_ends, self.reserved = (
            self._next_words(self.most_slots) for _ in range(4)
        )

    @classmethod
    def create(cls, capacity: int, overwrite: bool, spec: Any) -> Table:
        file, size, pickled = memory.anonymous_file(), _table_bytes(capacity), pickling.dumps(spec)
        try:
            memory.allocate(file.fd, 0, size + len(pickled))
        except OSError as error:
            raise RingMemoryError(
                f"A ring's table needs {size:,} bytes of shared memory ({error.strerror})."
            ) from error
        fixed = memoryview(bytearray(_WORD * _FIRST_WORDS)).cast("q")
        fixed[_VERSION], fixed[_CAPACITY], fixed[_OVERWRITE] = VERSION, capacity, overwrite
        fixed[_SPEC_BYTES], fixed[IDS_USED] = len(pickled), 1
        os.pwrite(file.fd, fixed, 0)
        os.pwrite(file.fd, pickled, size)
        table = cls(file)
        for semaphore in (table.room, table.turn, *table.news):
            semaphore.create()
        for reader in range(MOST_READERS):
            table.cursors[reader] = VACANT
        return table

    def spec(self) -> Any:
        return pickle.loads(self._pickled_spec)

    def _next_bytes(self, count: int) -> memoryview:
        part, self._unused = self._unused[:count], self._unused[count:]
        return part

    def _next_words(self, count: int) -> memoryview:
        return self._next_bytes(_WORD * count).cast("q")


def _table_bytes(capacity: int) -> int:
    words = _FIRST_WORDS + MOST_READERS + 5 * (capacity + _EXTRA_SLOTS)
    return _WORD * words + SEMAPHORE_BYTES * (2 + MOST_READERS)


class SlotSegment(Segment):
    """One slot's part of the file. Only the writer that has the slot makes it grow."""

    def __init__(self, table: Table, index: int) -> None:
        super().__init__(table.file)
        self.index, self.start = index, (1 + index) * _SLOT_BYTES
        self._sizes = table.reserved

    def reserved(self) -> int:
        return self._sizes[self.index]

    def reserve(self, size: int) -> None:
        if size > _SLOT_BYTES:
            raise RingMemoryError(f"An item may take {_SLOT_BYTES:,} bytes, not {size:,}.")
        super().reserve(size)

    def cut_off(self, fd: int) -> None:
        """From now on, a write to the arrays that use its mapping does not reach the slot."""
        if self.view:
            memory.make_private(self.view, fd, self.start)
        self.view = memoryview(b"")

    def _note_reserved(self, size: int) -> None:
        self._sizes[self.index] = size


class SlotSegments(dict[int, SlotSegment]):
    """A writer's or a reader's, by slot. Once the process keeps many, others last one use."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def __missing__(self, index: int) -> SlotSegment:
        segment = SlotSegment(self._table, index)
        if len(_kept_mapped) < _MOST_KEPT_MAPPED:
            _kept_mapped.add(segment)
            self[index] = segment
        return segment
