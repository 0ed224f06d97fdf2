import random

import pytest

from shmring._slots.arena import Arena
from shmring._slots.segment import Segment

pytestmark = pytest.mark.light


def test_blocks_never_overlap_and_all_come_back():
    arena, draw, held = Arena(Segment()), random.Random(0), []
    for _ in range(2000):
        if held and draw.random() < 0.5:
            arena.free(held.pop(draw.randrange(len(held))))
        else:
            block = arena.allocate(size := draw.randrange(1, 5000))
            assert size <= block.end - block.start and block.end <= len(arena.segment.view)
            assert all(other.end <= block.start or block.end <= other.start for other in held)
            held.append(block)
    for block in held:
        arena.free(block)
    assert arena.allocate(len(arena.segment.view)).start == 0
