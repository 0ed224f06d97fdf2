"""Leases between unrelated processes. No code of ours runs when one ends.

A lease is a mapping of a slot, made through a description that has the slot's shared lock and is
then closed. The lock so lasts exactly as long as the last view, in this process and in its forks.
The mapping is private: a write to it copies that page, and no other reader sees the change.
"""

import os
import weakref
from typing import NamedTuple

import numpy as np

from shmring._broadcast.protocol import FIRST_SLOT
from shmring._broadcast.table import SlotSegment, SlotSegments, Table
from shmring._os import forks, memory, signals
from shmring._os.locks import Locks
from shmring._slots.slots import BYTE, Bytes, Slot

# Beyond this many held items a reader gives copies, since a ring never gives its slots back.
_MOST_LEASES = 16
_MOST_PREPARED = 12  # Each takes a descriptor.


class _Mapping(NamedTuple):
    """It becomes a lease when `locks` takes the slot's lock and is closed."""

    locks: Locks
    view: memoryview


class LeaseLocks:
    """Opens and closes the descriptions of leases.

    The `Locks` objects are reused, since Python swallows a Ctrl-C that comes during a `__del__`.
    """

    def __init__(self) -> None:
        self._closed: list[Locks] = []

    def open(self, other: Locks) -> Locks:
        """A new description of the same file as `other`."""
        try:
            locks = self._closed.pop()
        except IndexError:
            return Locks(other, os.O_RDONLY)
        locks.reopen(other)
        return locks

    def close(self, locks: Locks) -> None:
        locks.close()
        self._closed.append(locks)


def lease_to_kept_views(lease_locks: LeaseLocks, segment: SlotSegment, claim: Locks) -> None:
    """The user has kept arrays of a `write` block. Give them a private mapping, and a lease."""
    locks = lease_locks.open(claim)
    claim.try_shared(FIRST_SLOT + segment.index)
    locks.try_shared(FIRST_SLOT + segment.index)
    segment.cut_off(locks.fd)
    lease_locks.close(locks)


class TakenSlots(forks.Owner):
    """The slots of one reader, as an output sees them. `locks` has those that are taken."""

    def __init__(self, table: Table, locks: Locks) -> None:
        self._locks, self._lease_locks = locks, LeaseLocks()
        self._segments = SlotSegments(table)
        self._leases: list[weakref.ref[Bytes]] = []
        self._last_leased: Slot | None = None
        self._prepared: dict[int, _Mapping] = {}  # By slot.
        super().__init__()

    def slot(self, index: int) -> Slot:
        return Slot(index, self._segments[index])

    def release(self, slot: Slot) -> None:
        self._locks.release(FIRST_SLOT + slot.index)

    def lease(self, slot: Slot, size: int) -> Bytes:
        """Trade a taken slot for a root array: a view, or a copy if too many views are held."""
        try:
            self._leases = [lease for lease in self._leases if lease() is not None]
            if len(self._leases) >= _MOST_LEASES:
                return slot.memory(size)[:size].copy()
            mapping = self._prepared.pop(slot.index, None)
            if mapping is not None and len(mapping.view) >= size:
                memory.make_usable(mapping.view)
            else:
                mapping = self._map(slot, usable=True)
            locks, view = mapping
            locks.try_shared(FIRST_SLOT + slot.index)  # It is taken, so no writer has it.
            self._lease_locks.close(locks)
            root = np.frombuffer(view, BYTE)
            self._leases.append(weakref.ref(root))
            self._last_leased = slot
            return root
        finally:
            self.release(slot)

    def prepare(self) -> None:
        """With time to spare: map the last item's slot anew, for when its turn comes again."""
        slot, self._last_leased = self._last_leased, None
        if slot is not None and len(self._prepared) < _MOST_PREPARED:
            try:
                self._prepared[slot.index] = self._map(slot, usable=False)
            except OSError as error:
                if signals.raised_by_handler(error):  # TimeoutError is an OSError too.
                    raise

    def after_fork(self) -> None:
        self._prepared.clear()  # Or the child would keep the leases that its parent makes of them.

    def _map(self, slot: Slot, usable: bool) -> _Mapping:
        locks, segment = self._lease_locks.open(self._locks), slot.segment
        view = memory.map_private(locks.fd, segment.reserved(), segment.start, usable)
        return _Mapping(locks, view)
