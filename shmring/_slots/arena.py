"""Hands out blocks of a segment, which grows to the most that is in use at once."""

import bisect
import sys
from typing import NamedTuple

from shmring._os.memory import round_up
from shmring._slots.segment import Segment

ALIGNMENT = 256


class Block(NamedTuple):
    start: int
    end: int


class Arena:
    """The allocator of one segment, from offset `start` on. One thread at a time may call it.

    Each call changes the list of gaps in one assignment, so an interrupt can lose a block but
    never gives one out twice.
    """

    def __init__(self, segment: Segment, start: int = 0) -> None:
        self.segment = segment
        self._gaps = [Block(start, sys.maxsize)]  # In order, and never touching each other.

    def allocate(self, nbytes: int) -> Block:
        """The lowest block that fits, which keeps the memory in use warm. It is mapped."""
        size = round_up(nbytes, ALIGNMENT)
        index = 0
        while (gap := self._gaps[index]).end - gap.start < size:
            index += 1  # The last gap has no end.
        block = Block(gap.start, gap.start + size)
        if block.end > (mapped := len(self.segment.view)):
            # In large steps, since every process maps the segment anew after each.
            self.segment.reserve(max(block.end, mapped * 3 // 2))
            self.segment.mapping(block.end, populate=True)
        self._gaps[index : index + 1] = [] if block == gap else [Block(block.end, gap.end)]
        return block

    def free(self, block: Block) -> None:
        start, end = block
        first = last = bisect.bisect(self._gaps, block)
        if self._gaps[last].start == end:
            end = self._gaps[last].end
            last += 1
        if first and self._gaps[first - 1].end == start:
            first -= 1
            start = self._gaps[first].start
        self._gaps[first:last] = [Block(start, end)]
