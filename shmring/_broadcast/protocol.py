"""Every step by which writers and readers share a ring. tests/broadcast/ring.pml is its model.

Any process may die between any two stores. So each store leaves the table usable, and all that a
process holds is a lock, which the kernel frees:

    slot      exclusive while a writer fills it, shared while anybody reads or holds its item
    reader    one for each reader's id, held by the reader that has that id and its cursor
    mutex     held for the few stores that publish an item, or that add a reader
    creator   held until the creator closes the ring

A writer fills only a slot whose item has left the ring and that nobody has locked, so an item that
is held never changes. Storing `HEAD` is what publishes. Unless the ring overwrites, `TAIL` never
passes a reader's cursor. Taking and releasing locks also orders memory on ARM.

A process that dies posts no semaphore, so no sleep is longer than `CHECK_SECONDS`.
"""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from shmring._arguments import seconds
from shmring._broadcast.errors import RingFinishedError, RingTimeoutError
from shmring._broadcast.table import (
    ABANDONED,
    FINISHED,
    HEAD,
    IDS_USED,
    MOST_READERS,
    TAIL,
    VACANT,
    Table,
)
from shmring._os import cpython, forks
from shmring._os.locks import Locks, is_locked
from shmring.errors import RingError

CHECK_SECONDS = 0.1
# The mutex is waited for at least this long, since a healthy holder may have lost its CPU.
_LEAST_PATIENCE = 1.0
_LOOKS_IN_TURN = 4  # For a free slot, before numpy searches the whole table.

# Why a ring was abandoned. The table holds the number.
DIED, DROPPED, FAILED = 1, 2, 3
_REASONS = {
    DIED: "died, or exited without calling finish() or close()",
    DROPPED: "dropped it without calling finish() or close(); it must keep the Ring while in use",
    FAILED: "closed it while handling an exception, without calling finish() first",
}

# The bytes that are locked. A writer lets go of the mutex and its slot in one call.
CREATOR, FIRST_READER = 0, 1
MUTEX = FIRST_READER + MOST_READERS
FIRST_SLOT = MUTEX + 1


def deadline_after(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + seconds("timeout", timeout)


def next_sleep(deadline: float) -> float:
    """How long to sleep now. It is not above 0 once the deadline has passed."""
    return min(CHECK_SECONDS, deadline - time.monotonic())


class Protocol(forks.Owner):
    """One process's side. Each caller brings `Locks` that no other thread is using."""

    def __init__(self, table: Table) -> None:
        self.table, self._words = table, table.words
        self._in_mutex = cpython.ThreadLock()
        self._last_claimed, self._slots_seen = -1, 0
        self._next_check = 0.0
        super().__init__()

    def after_fork(self) -> None:
        self._in_mutex = cpython.ThreadLock()

    # Writers.

    def room(self) -> int:
        """How many items may be begun. Several writers may see room for the same last one."""
        table = self.table
        return 1 if table.overwrite else self._oldest_needed() + table.capacity - self._words[HEAD]

    def claim(self, locks: Locks) -> int:
        """Lock a free slot. They are used in turn, and a new one only if none is free."""
        seen, last = self._slots_seen, self._last_claimed
        for step in range(min(seen, _LOOKS_IN_TURN)):
            if self._try_claim(locks, slot := (last + 1 + step) % seen):
                break
        else:
            slot = self._claim_lowest(locks)
        self._last_claimed, self._slots_seen = slot, max(seen, slot + 1)
        return slot

    def publish(self, locks: Locks, slot: int, timeout: float | None) -> None:
        """Make the claimed slot's item the newest, and release the slot."""
        deadline = math.inf if timeout is None else time.monotonic() + max(timeout, _LEAST_PATIENCE)
        self._exclusively(locks, deadline, self._append, slot)

    def remove_dead_readers(self, locks: Locks) -> int:
        """Returns how many readers are left."""
        cursors, left = self.table.cursors, 0
        for reader in range(self._words[IDS_USED]):
            if cursors[reader] < VACANT:
                if locks.try_exclusive(FIRST_READER + reader):
                    self.leave(locks, reader)
                else:
                    left += 1
        return left

    # Readers.

    def join(self, locks: Locks) -> int:
        """Take a free reader's id, and put its cursor at the oldest item."""
        for reader in range(MOST_READERS):
            if locks.try_exclusive(FIRST_READER + reader):
                self._exclusively(locks, math.inf, self._start_at_tail, reader)
                return reader
        raise RingError(f"The ring has {MOST_READERS} readers, which is the most. Close some.")

    def take(self, locks: Locks, first: int, latest: bool) -> tuple[int, int] | None:
        """Lock the oldest item from `first` on, or the newest. Gives its number and its slot."""
        table, words = self.table, self._words
        while first < (head := words[HEAD]):
            number = head - 1 if latest else max(first, words[TAIL])
            slot = table.item_slots[number % table.most_slots]
            if locks.try_shared(FIRST_SLOT + slot):
                if table.tags[slot] == number + 1:
                    return number, slot
                locks.release(FIRST_SLOT + slot)
            elif number >= words[TAIL]:
                return None  # A writer has yet to let go of it, and will wake us.
        return None

    def advance(self, reader: int, cursor: int) -> None:
        table = self.table
        table.cursors[reader] = cursor
        if not table.overwrite:
            table.room.wake()

    def leave(self, locks: Locks, reader: int) -> None:
        self.table.cursors[reader] |= VACANT
        locks.release(FIRST_READER + reader)
        self.table.room.wake()

    # The end.

    def end(self, why_abandoned: int = 0) -> None:
        """Finish the ring, or abandon it. It takes no lock, so a signal handler may call it."""
        if not self._words[FINISHED] and not self._words[ABANDONED]:
            self._words[ABANDONED if why_abandoned else FINISHED] = why_abandoned or 1
        self._wake_readers()
        self.table.room.wake()

    def check_creator(self, now: bool = False) -> None:
        """End the ring if its creator is dead. Unless it is asked for `now`, it looks seldom."""
        if (clock := time.monotonic()) >= self._next_check or now:
            self._next_check = clock + CHECK_SECONDS
            if not is_locked(self.table.file, CREATOR):
                self.end(DIED)

    def require_unended(self) -> None:
        if self._words[FINISHED]:
            raise RingFinishedError("The ring is finished: it takes and gives no more items.")
        self.require_not_abandoned()

    def require_not_abandoned(self) -> None:
        if self._words[ABANDONED] and not self._words[FINISHED]:
            raise RingError(
                f"The ring's creator {_REASONS[self._words[ABANDONED]]}. Items may be missing. "
                "Create the ring again, and attach to the new one."
            )

    def has_ended_before(self, number: int) -> bool:
        """Whether no item of that number will ever come."""
        words = self._words
        if not words[FINISHED] and not words[ABANDONED]:
            return False
        # A writer in the mutex may not have seen the end. Any later one will.
        return not is_locked(self.table.file, MUTEX) and words[HEAD] <= number

    def _wake_readers(self) -> None:
        table = self.table
        for reader in range(self._words[IDS_USED]):
            if table.cursors[reader] < VACANT:
                table.news[reader].wake()

    def _oldest_needed(self) -> int:
        """The slowest reader's cursor. With no reader, the furthest that any has come."""
        cursors = self.table.cursors[: self._words[IDS_USED]].tolist()
        slowest = min(cursors)
        return slowest if slowest < VACANT else max(cursors) - VACANT

    def _claim_lowest(self, locks: Locks) -> int:
        without_item = np.frombuffer(self.table.tags, np.int64) <= self._words[TAIL]
        for slot in map(int, np.flatnonzero(without_item)):
            if self._try_claim(locks, slot):
                return slot
        raise RingError(
            f"All {self.table.most_slots:,} slots of the ring are held. Keep copies of the arrays "
            "that write() and closed rings gave you, not the arrays themselves."
        )

    def _try_claim(self, locks: Locks, slot: int) -> bool:
        tags, words = self.table.tags, self._words
        if tags[slot] > words[TAIL] or not locks.try_exclusive(FIRST_SLOT + slot):
            return False
        if tags[slot] > words[TAIL]:  # Another writer has published it meanwhile.
            locks.release(FIRST_SLOT + slot)
            self._wake_readers()
            return False
        tags[slot] = 0
        return True

    def _append(self, slot: int) -> None:
        table, words = self.table, self._words
        if words[FINISHED] or words[ABANDONED]:
            self.require_unended()
        number = words[HEAD]
        table.tags[slot] = number + 1
        table.item_slots[number % table.most_slots] = slot
        words[HEAD] = number + 1
        tail = number + 1 - table.capacity
        if not table.overwrite:
            tail = min(tail, self._oldest_needed())
        if tail > words[TAIL]:
            words[TAIL] = tail

    def _start_at_tail(self, reader: int) -> None:
        self._words[IDS_USED] = max(self._words[IDS_USED], reader + 1)
        self.table.cursors[reader] = self._words[TAIL]

    def _exclusively(
        self, locks: Locks, deadline: float, step: Callable[[int], Any], argument: int
    ) -> None:
        """Run `step` in the mutex. Then release that, and every slot that `locks` has."""
        if self._in_mutex.held_here():
            raise RingError(
                "A signal handler used the ring while this thread was publishing. "
                "Only finish() and close() may be called from there."
            )
        try:
            while True:
                with self._in_mutex:
                    if locks.try_exclusive(MUTEX):
                        step(argument)
                        locks.release_from(MUTEX)
                        break
                if (sleep := next_sleep(deadline)) <= 0:
                    raise RingTimeoutError(
                        "The item was not published in time, since another process has stood "
                        "still while publishing. Continue or kill that process."
                    )
                self.table.turn.sleep(sleep)
        except BaseException:
            locks.release_from(MUTEX)
            raise
        finally:
            self.table.turn.wake()
            self._wake_readers()  # For the new item, or to see that the mutex is free at the end.
