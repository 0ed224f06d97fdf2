"""One process's writing to a ring: wait for room, claim a slot, fill it, publish it.

Threads may write at once. Each write has locks of its own, and whatever ends it releases them.
"""

import contextlib
import functools
import time
import weakref
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from shmring._batch.header import Array
from shmring._batch.layout import Layout, flat_layout
from shmring._batch.spec import layout_of
from shmring._batch.writer import SlotWriter
from shmring._broadcast.draft import Draft, FieldPlan, plan_fields
from shmring._broadcast.errors import RingTimeoutError
from shmring._broadcast.leases import LeaseLocks, lease_to_kept_views
from shmring._broadcast.protocol import CHECK_SECONDS, Protocol, deadline_after, next_sleep
from shmring._broadcast.table import SlotSegment, SlotSegments
from shmring._os import forks
from shmring._os.locks import Locks, ProcessLocks
from shmring._slots.slots import BYTE
from shmring.errors import RingError


class Writer(forks.Owner):
    def __init__(self, protocol: Protocol) -> None:
        self.protocol, self._table = protocol, protocol.table
        self._segments = SlotSegments(self._table)
        self._idle_locks: list[Locks] = []
        self._lease_locks = LeaseLocks()
        self._drafts: dict[Locks, SlotSegment] = {}  # Of the blocks that are open.
        self._closed = False
        super().__init__()

    def put(self, item: Any, timeout: float | None) -> None:
        locks = self._take_locks()
        try:
            segment = self._claim(locks, timeout)
            if flat := _layout_if_flat(item):
                layout, arrays = flat
                self._describe(segment, layout.header.nbytes, layout.encoded_row_header)
                for spec, array in zip(layout.header.arrays, arrays, strict=True):
                    np.ndarray(array.shape, array.dtype, segment.view, spec.offset)[...] = array
            else:
                header = SlotWriter(segment).pack(item)
                self._describe(segment, header.nbytes, header.encode())
            self.protocol.publish(locks, segment.index, timeout)
        except BaseException:
            self._give_up(locks)
            raise
        self._idle_locks.append(locks)

    @contextlib.contextmanager
    def write(self, timeout: float | None) -> Iterator[Draft]:
        (layout, fields, named), locks = self._spec, self._take_locks()
        try:
            segment = self._claim(locks, timeout)
            self._describe(segment, layout.header.nbytes, layout.encoded_row_header)
            memory = np.frombuffer(segment.view, BYTE)
            draft, root = Draft(fields, named, memory), weakref.ref(memory)
            del memory
            try:
                self._drafts[locks] = segment
                yield draft
                draft._require_written()
            finally:
                draft._close()
                if locks.fd < 0:
                    raise RingError("A write() block must end in the process that began it.")
                if root() is not None:
                    lease_to_kept_views(self._lease_locks, segment, locks)
                self._drafts.pop(locks, None)
            self.protocol.publish(locks, segment.index, timeout)
        except BaseException:
            self._give_up(locks)
            raise
        self._idle_locks.append(locks)

    def count_readers(self) -> int:
        locks = self._take_locks()
        try:
            count = self.protocol.remove_dead_readers(locks)
        except BaseException:
            self._give_up(locks)
            raise
        self._idle_locks.append(locks)
        return count

    def close(self) -> None:
        """Threads that are waiting for room give up."""
        self._closed = True
        self._table.room.wake()

    def after_fork(self) -> None:
        """The arrays of the parent's open blocks must not reach its items from here."""
        while self._drafts:
            _, segment = self._drafts.popitem()
            segment.cut_off(segment.file.fd)

    @functools.cached_property
    def _spec(self) -> tuple[Layout, list[FieldPlan], bool]:
        """Its layout, its fields, and whether they have names."""
        if (spec := self._table.spec()) is None:
            raise RingError("write() needs a ring that was created with spec=. Or use put().")
        layout = layout_of(spec, 1)
        return layout, plan_fields(layout), isinstance(spec, Mapping)

    def _take_locks(self) -> Locks:
        try:
            locks = self._idle_locks.pop()
        except IndexError:
            return ProcessLocks(self._table.file)
        return locks if locks.is_open() else ProcessLocks(self._table.file)  # A fork closes them.

    def _give_up(self, locks: Locks) -> None:
        """After an exception, with nothing or all published."""
        if (segment := self._drafts.pop(locks, None)) is None:
            locks.release_from(0)
            self._idle_locks.append(locks)
        else:
            # The user may still hold the block's arrays, so the slot's lock becomes their lease.
            segment.cut_off(locks.fd)
            locks.close()

    def _claim(self, locks: Locks, timeout: float | None) -> SlotSegment:
        protocol, deadline = self.protocol, deadline_after(timeout)
        protocol.check_creator()
        protocol.require_unended()
        if protocol.room() <= 0:
            self._wait_for_room(locks, deadline, timeout)
        return self._segments[protocol.claim(locks)]

    def _wait_for_room(self, locks: Locks, deadline: float, timeout: float | None) -> None:
        protocol, is_overdue, next_check = self.protocol, False, time.monotonic() + CHECK_SECONDS
        try:
            while protocol.room() <= 0:
                protocol.require_unended()
                if self._closed:
                    raise RingError("The ring was closed while this thread waited for room.")
                if is_overdue:
                    raise self._timed_out(timeout)
                is_overdue = (sleep := next_sleep(deadline)) <= 0
                # Also check by the clock, since readers that come and go may end every sleep early.
                if is_overdue or not self._table.room.sleep(sleep) or time.monotonic() > next_check:
                    protocol.remove_dead_readers(locks)
                    protocol.check_creator(now=True)
                    next_check = time.monotonic() + CHECK_SECONDS
        except BaseException:
            self._table.room.wake()  # The post that we took may have been for all writers.
            raise
        if protocol.room() > 1:
            self._table.room.wake()  # One post may stand for several items that were read.

    def _timed_out(self, timeout: float | None) -> RingTimeoutError:
        cause = "its slowest reader is behind" if self.count_readers() else "it has no reader"
        return RingTimeoutError(
            f"The ring stayed full for {timeout} seconds, since {cause}. Raise timeout or slots, "
            "or create it with overwrite=True."
        )

    def _describe(self, segment: SlotSegment, size: int, header: bytes) -> None:
        """Put the header behind the item's `size` bytes."""
        end = size + len(header)
        if end > len(segment.view):
            SlotWriter(segment).memory(end)
        segment.view[size:end] = header
        self._table.header_starts[segment.index] = size
        self._table.header_ends[segment.index] = end


def _layout_if_flat(item: Any) -> tuple[Layout, Collection[Array]] | None:
    """For an array, or a dict or tuple of them. These need no pickling each time."""
    kind: type = type(item)
    keys = ()
    if kind is np.ndarray or kind is tuple:
        arrays = item if kind is tuple else (item,)
    elif kind is dict and {*map(type, item)} == {str}:
        keys, arrays = tuple(item), item.values()
    else:
        return None
    formats = []
    for array in arrays:
        if type(array) is not np.ndarray or not array.flags.c_contiguous or array.dtype.hasobject:
            return None
        formats.append((array.shape, array.dtype))
    return flat_layout(None if kind is np.ndarray else kind, keys, tuple(formats), 1), arrays
