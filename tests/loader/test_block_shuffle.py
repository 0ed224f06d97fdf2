import collections
import itertools
import json
import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shmring import RingLoader, StateError
from shmring._loader.block_shuffle import BlockOrder
from shmring.data import BlockShuffle

pytestmark = pytest.mark.core


def order(length, block, window=16, seed=0, epoch=0):
    return BlockOrder(BlockShuffle(block, window), length, seed, epoch)[0:length]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(1, 300), st.integers(1, 40), st.integers(1, 20), st.integers(0, 9))
def test_it_is_a_permutation_that_has_a_window_of_blocks_open_at_once(length, block, window, seed):
    samples = order(length, block, window, seed)
    assert sorted(samples) == list(range(length))
    blocks = (samples // block).tolist()
    last_place = {number: place for place, number in enumerate(blocks)}
    opened = set()
    for place, number in enumerate(blocks):
        opened.add(number)
        assert len(opened) <= window
        opened -= {number} if last_place[number] == place else set()


def test_the_order_never_changes():
    assert order(14, 3, 2, seed=1, epoch=2).tolist() == [
        1,
        13,
        12,
        0,
        2,
        7,
        6,
        9,
        10,
        8,
        11,
        4,
        5,
        3,
    ]


@pytest.mark.parametrize(("block", "window"), [(1, 1), (1, 16), (5, 1)])
def test_all_orders_of_five_samples_are_about_equally_likely(block, window):
    counts = collections.Counter(tuple(order(5, block, window, seed)) for seed in range(720))
    chi_square = sum((counts[p] - 6) ** 2 / 6 for p in itertools.permutations(range(5)))
    assert chi_square < 119 + 4 * 15.4  # Its mean and four deviations.


def test_a_block_of_one_mixes_as_a_full_shuffle_does():
    samples = order(100_000, 1)
    for other in (np.arange(100_000), np.roll(samples, 1), order(100_000, 1, epoch=1)):
        assert abs(np.corrcoef(samples, other)[0, 1]) < 0.015
    steps = np.diff(samples) % 100_000
    assert len(set(steps.tolist())) == pytest.approx(100_000 * (1 - 1 / np.e), rel=0.01)


def test_a_batch_holds_the_whole_windows_blocks_and_none_of_their_order():
    samples = order(320_000, 1000)
    blocks = (samples // 1000).reshape(-1, 500)
    assert {len(set(batch)) for batch in blocks.tolist()} == {16}
    assert abs(np.corrcoef(samples % 1000, np.arange(320_000) % 16_000)[0, 1]) < 0.01
    assert abs(np.corrcoef(samples, np.arange(320_000))[0, 1]) < 0.2
    assert not np.array_equal(samples[:16_000] % 1000, samples[16_000:32_000] % 1000)


@pytest.mark.parametrize("block", [1, 1000])
def test_ten_billion_samples_resume_in_little_memory(block):
    tracemalloc.start()
    with RingLoader(range(10**10), 64, shuffle=BlockShuffle(block), num_workers=0) as loader:
        loader.load_state_dict({**loader.state_dict(), "batches": 10**8})
        batch = next(iter(loader))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(batch.tolist())) == 64 and batch.max() > 2**32 and peak < 8 << 20


def test_ranks_share_one_order_and_resume_in_it():
    def loader(rank, shuffle=BlockShuffle(4, 3)):  # noqa: B008
        return RingLoader(range(50), 4, shuffle=shuffle, seed=5, rank=rank, world_size=3)

    whole = order(50, 4, 3, seed=5).tolist()
    for rank in range(3):
        with loader(rank) as first, loader(rank) as second:
            seen = next(iter(first)).tolist()
            state = json.loads(json.dumps(first.state_dict()))
            second.load_state_dict(state)
            assert seen + np.concatenate(list(second)).tolist() == (whole * 2)[rank:51:3]
    for other in (True, BlockShuffle(4, 2)):
        with pytest.raises(StateError, match="order='blocks of 4, 3 at a time'"):
            loader(0, other).load_state_dict(state)


@pytest.mark.parametrize("arguments", [(0,), (1.5,), (4, 0), (True,)])
def test_wrong_arguments_are_refused(arguments):
    with pytest.raises((TypeError, ValueError), match=r"block|window"):
        BlockShuffle(*arguments)


@pytest.mark.parametrize(
    ("length", "block", "window", "step", "checksum"),
    [
        (89_999, 4_096, 4, 1, 220445076),
        (300_001, 7_000, 16, 3, 2744724226),
        (10_000_000_000, 1, 16, 1, 1049649104),
        (70_000, 1_000_000, 2, 1, 3406852299),
        (1_000_000_000, 3, 9000, 8, 4028519143),
        (50_000, 9, 2, 1, 1895714685),
        (10_000_000, 10_000, 1, 97, 861959482),
    ],
)
def test_long_orders_never_change_however_they_are_sliced(length, block, window, step, checksum):
    for size in (50, 9000):
        blocks = BlockOrder(BlockShuffle(block, window), length, 3, 1)
        end = min(length, 90_000 * step)
        parts = [blocks[n : min(n + size * step, end) : step] for n in range(0, end, size * step)]
        assert zlib.crc32(np.concatenate(parts)) == checksum
    assert blocks[step] == parts[0][1]
