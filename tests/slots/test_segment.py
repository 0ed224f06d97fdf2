import os

import numpy as np
import pytest

from shmring import RingLoader
from shmring._os import memory
from shmring._os.descriptors import Descriptor
from shmring._slots.segment import Segment
from tests.support import Numbered, labels

pytestmark = pytest.mark.light


def test_old_mapping_outlives_growth_and_close():
    segment = Segment()
    segment.reserve(10)
    old = np.frombuffer(segment.mapping(10), np.uint8)
    segment.reserve(1 << 20)
    segment.mapping(1 << 20)[3] = 7
    segment.close()
    segment.close()
    assert old[3] == 7


def test_ring_works_without_memfd_and_leaves_no_name(monkeypatch):
    monkeypatch.setattr(memory, "_memfd", lambda: None)
    before = set(os.listdir("/dev/shm"))
    with RingLoader(Numbered(), 4, num_workers=2, start_method="fork") as loader:
        assert labels(loader) == list(range(40))
        assert set(os.listdir("/dev/shm")) <= before


def test_more_batches_than_a_channel_holds_can_be_in_flight():
    keys = ["x" * length for length in range(0, 30_000, 100)]
    with RingLoader({k: k for k in keys}, sampler=keys, num_workers=1, prefetch=200) as loader:
        assert [batch[0] for batch in loader] == keys


def test_big_segment_is_shared_aligned_and_unmapped_with_its_last_view():
    def mappings():
        with open("/proc/self/maps") as maps:
            return sum(f" {inode} " in line for line in maps)

    segment = Segment()
    inode, size = os.fstat(segment.file.fd).st_ino, (5 << 20) + 4096
    segment.reserve(size)
    other = Segment(Descriptor(os.dup(segment.file.fd)))
    view = np.frombuffer(segment.mapping(size), np.uint8)
    np.frombuffer(other.mapping(size, populate=True), np.uint8)[:] = 9
    segment.close()
    other.close()
    assert len(view) == size and (view == 9).all() and mappings() == 1
    assert view.ctypes.data % (2 << 20 if memory.huge_page_bytes() == 2 << 20 else 4096) == 0
    del view
    assert mappings() == 0
