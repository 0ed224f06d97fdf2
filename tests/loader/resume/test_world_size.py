"""A state restores at any world size that keeps the global batch."""

import collections
import itertools

import pytest

from shmring import RingLoader, StateError
from shmring.data import BlockShuffle

pytestmark = pytest.mark.light

GLOBAL_BATCH = 6


def ranks(length, count, **options):
    options |= {"seed": 3, "world_size": count, "num_workers": 0}
    rows = GLOBAL_BATCH // count
    return [RingLoader(range(length), rows, rank=rank, **options) for rank in range(count)]


def take(loaders, steps=None):
    return [int(n) for one in loaders for batch in itertools.islice(one, steps) for n in batch]


@pytest.mark.parametrize("shuffle", [False, True, BlockShuffle(4, 2)])
@pytest.mark.parametrize("pad_shards", [False, True])
@pytest.mark.parametrize("length", [18, 19, 23])
def test_no_sample_is_lost_or_repeated_from_any_step(length, pad_shards, shuffle):
    options = {"shuffle": shuffle, "pad_shards": pad_shards}
    for before, after in [(1, 3), (3, 2), (2, 6), (6, 1)]:
        for steps in range(1, len(ranks(length, before, **options)[0]) + 1):
            old, new = ranks(length, before, **options), ranks(length, after, **options)
            seen = take(old, steps)
            for loader in new:
                loader.load_state_dict(old[0].state_dict())
            counts = collections.Counter(seen + take(new))
            assert sorted(counts) == list(range(length))
            assert counts.total() - length < (max(before, after) if pad_shards else 1)
            unbroken = ranks(length, after, **options)
            take(unbroken)
            assert take(new) == take(unbroken), "The next epoch differs."


def test_another_global_batch_is_refused_with_the_cure():
    state = ranks(18, 2)[0].state_dict()
    with pytest.raises(StateError, match="Keep batch_size times world_size as it was"):
        RingLoader(range(18), 3, seed=3, rank=0, world_size=3).load_state_dict(state)
