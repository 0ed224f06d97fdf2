"""A loader's slot table, which the consumer alone keeps.

A slot is free, taken (being filled, ready, or being copied) or leased. A lease is one root array
from which every view of a batch derives; the slot is free again once that root is gone. The table
only looks at weak references, so no code of ours runs when a batch dies.
"""

import weakref
from collections import deque
from typing import Protocol

import numpy as np
import numpy.typing as npt

from shmring._os import forks
from shmring._os.limits import require_bytes
from shmring._slots.segment import Segment

Bytes = npt.NDArray[np.uint8]
BYTE = np.dtype(np.uint8)

_FIRST_LEASES = 4
_MOST_LEASES = 64


def require_ring(slots: int, slot_bytes: int) -> None:
    require_bytes(slots * slot_bytes, f"A ring of {slots} slots of {slot_bytes:,} bytes")


class Slot:
    """Room for one batch. `serial` changes when the slot gets other memory."""

    __slots__ = ("index", "nbytes", "segment", "serial", "shared")

    def __init__(self, index: int, segment: Segment | None = None) -> None:
        self.index = index
        self.serial = 0
        self.segment = segment or Segment()
        self.nbytes = 0  # As the workers, who make it grow, have reported.
        # Someone beyond the table's sight may still use this memory, so it is never reused.
        self.shared = False

    def memory(self, size: int) -> Bytes:
        """The slot's whole mapping, at least `size` bytes. Valid until the slot is released."""
        return np.frombuffer(self.segment.mapping(size), BYTE)

    def replace_memory(self) -> None:
        """The old memory goes with its last user."""
        self.serial += 1
        self.segment, self.nbytes = Segment(), 0
        self.shared = False


class Slots(Protocol):
    """Whoever an output gives a taken slot back to: a loader's table, or a reader's."""

    def release(self, slot: Slot) -> None: ...

    def lease(self, slot: Slot, size: int) -> Bytes: ...


class SlotTable(forks.Owner):
    """Slots are made on demand and reused last in, first out, which keeps caches warm."""

    def __init__(self) -> None:
        self.slots: list[Slot] = []
        self.copied_out = 0
        self._free: list[Slot] = []
        self._leases: dict[Slot, weakref.ref[Bytes]] = {}
        self._most_leases = _FIRST_LEASES
        self._copies: deque[weakref.ref[Bytes]] = deque(maxlen=_MOST_LEASES)
        super().__init__()

    def acquire(self) -> Slot:
        self._end_leases()
        if not self._free:
            self.slots.append(slot := Slot(len(self.slots)))
            return slot
        slot = self._free.pop()
        if slot.shared:
            slot.replace_memory()
        return slot

    def release(self, slot: Slot) -> None:
        """Give back a taken slot. This alone is safe from any thread."""
        self._free.append(slot)

    def lease(self, slot: Slot, size: int) -> Bytes:
        """Trade a taken slot for a root array: a view, or a copy if too many views are held.

        It is a copy too if a `collate_fn` has kept part of the slot, and may still use it.
        """
        view = slot.segment.view
        root = np.frombuffer(view, BYTE) if size <= len(view) else slot.memory(size)
        has_room = len(self._leases) < self._most_leases or self._allow_one_more_lease()
        if has_room and not slot.shared:
            self._leases[slot] = weakref.ref(root)
            return root
        root = root[:size].copy()
        self._copies.append(weakref.ref(root))
        self.copied_out += 1
        self.release(slot)
        return root

    def release_taken(self) -> None:
        """Free every slot that is not leased. No worker or copy may still be using one."""
        self._free = [slot for slot in self.slots if slot not in self._leases]

    def close(self) -> None:
        """Free the memory, apart from what arrays still use. The sizes stay, for `stats()`."""
        self._free, self._leases = [], {}
        for slot in self.slots:
            slot.segment.close()

    def before_fork(self) -> None:
        # The child inherits the batches held now, and may outlive our references to them.
        # Our own workers do too, as when the dataset keeps the last batch to mix with.
        for slot, root in self._leases.copy().items():
            slot.shared |= root() is not None

    def after_fork(self) -> None:
        self.close()

    def _end_leases(self) -> None:
        for slot, root in self._leases.copy().items():
            if root() is None:
                del self._leases[slot]
                self._free.append(slot)

    def _allow_one_more_lease(self) -> bool:
        self._end_leases()
        # A copy that was dropped shows a consumer that holds a window of batches, not all of
        # them. One more slot then costs no more memory than that copy did.
        for copy in [copy for copy in self._copies if copy() is None]:
            self._copies.remove(copy)
            self._most_leases = min(self._most_leases + 1, _MOST_LEASES)
        return len(self._leases) < self._most_leases
