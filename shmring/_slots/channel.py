"""Messages from one process to one other, through shared memory and a semaphore.

The sender writes a whole message and then posts, so a receiver never sees part of one, whenever
the sender dies. Sending never blocks; the caller keeps at most `CAPACITY` messages unread.

The segment opens with a circle of cells, one for each message. A cell holds the message's start and
end, and then the message itself if it is short. A long one gets a block, which is reused once it
has been read, so the memory is bounded by what is in flight. The semaphore lies between the cells
and the blocks.
"""

import struct
from collections import deque
from typing import Any

from shmring._os.shared_semaphore import SharedSemaphore
from shmring._slots.arena import ALIGNMENT, Arena, Block
from shmring._slots.segment import Segment

CAPACITY = 64

_CELL_BYTES = 512
_BOUNDS = struct.Struct("qq")
_SHORT_BYTES = _CELL_BYTES - _BOUNDS.size
_SEMAPHORE_OFFSET = CAPACITY * _CELL_BYTES
_FIRST_BYTES = 64 << 10  # It leaves room to report that no more memory can be had.


class Channel:
    """One end of a channel. The other is a copy made by fork, or by pickling for a new child."""

    def __init__(self, segment: Segment | None = None) -> None:
        self._segment = segment or Segment()
        self._segment.reserve(_FIRST_BYTES)
        self._semaphore = SharedSemaphore(self._segment.mapping(_FIRST_BYTES)[_SEMAPHORE_OFFSET:])
        if segment is None:
            self._semaphore.create()
        self._count = 0  # Of the messages that this end has sent, or received.
        self._arena = Arena(self._segment, _SEMAPHORE_OFFSET + ALIGNMENT)
        self._long_messages: deque[tuple[int, Block]] = deque()  # Each with its number.

    def __reduce__(self) -> tuple[Any, ...]:
        return Channel, (self._segment,)

    def count_unread(self) -> int:
        return self._semaphore.get_value()

    def grown_bytes(self) -> int:
        """The memory that long messages have added."""
        return max(0, len(self._segment.view) - _FIRST_BYTES)

    def send(self, message: bytes) -> None:
        cell, size = self._count % CAPACITY * _CELL_BYTES, len(message)
        start = cell + _BOUNDS.size if size <= _SHORT_BYTES else self._allocate(size)
        view = self._segment.view
        view[start : start + size] = message
        _BOUNDS.pack_into(view, cell, start, start + size)
        self._count += 1
        self._semaphore.post()

    def receive(self, seconds: float = 0.0) -> bytes | None:
        """The next message, or None if there is none within `seconds`."""
        if self._semaphore.try_wait() and not (seconds and self._semaphore.sleep(seconds)):
            return None
        view = self._segment.view
        start, end = _BOUNDS.unpack_from(view, self._count % CAPACITY * _CELL_BYTES)
        self._count += 1
        if end > len(view):
            view = self._segment.mapping(end)
        return view[start:end].tobytes()

    def take_back(self) -> bool:
        """At the sender: undo the last `send`, unless the receiver has begun on that message."""
        if self._semaphore.try_wait():
            return False
        self._count -= 1
        if self._long_messages and self._long_messages[-1][0] == self._count:
            self._arena.free(self._long_messages.pop()[1])
        return True

    def close(self) -> None:
        self._segment.close()
        vars(self).pop("_semaphore", None)  # It keeps the first mapping alive.

    def _allocate(self, size: int) -> int:
        # The receiver may still be copying the last message whose post it has taken.
        surely_read = self._count - self.count_unread() - 1
        while self._long_messages and self._long_messages[0][0] < surely_read:
            self._arena.free(self._long_messages.popleft()[1])
        block = self._arena.allocate(size)
        self._long_messages.append((self._count, block))
        return block.start
