"""What `Buckets` and `AspectBuckets` share: batches that are dealt from fixed buckets.

Any samples of a bucket may share a batch. Each epoch deals every bucket anew, and so has other
batches but equally many.

Saved states point into these plans, so their arithmetic must never change.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shmring._batch.header import Array
from shmring._engine import seeding
from shmring._loader.block_shuffle import BlockShuffle
from shmring._loader.planner import BatchPlanner, Plan
from shmring.data._lengths import index_dtype
from shmring.data._shuffles import check_shuffle


class Bucket(NamedTuple):
    samples: Array
    batch_size: int

    @property
    def batches(self) -> int:
        return -(-len(self.samples) // self.batch_size)


class BucketPlanner(BatchPlanner):
    """A subclass gives `_buckets_of` and `_shuffled`. `settings` are all that decides those."""

    def __init__(
        self,
        samples: int,
        settings: dict[str, Any],
        shuffle: bool | BlockShuffle,
        seed: int,
        rank: int,
        world_size: int,
    ) -> None:
        self._shuffle = shuffle = check_shuffle(shuffle)
        self._settings = {**settings, "shuffle": repr(shuffle)}
        self._windows = [list(self._buckets_of(window)) for window in _windows(samples, shuffle)]
        batches = sum(bucket.batches for window in self._windows for bucket in window)
        super().__init__(samples, batches, seed, rank, world_size)

    def _buckets_of(self, samples: Array) -> Iterator[Bucket]:
        raise NotImplementedError

    def _shuffled(self, bucket: Bucket, rng: np.random.RandomState) -> Array:
        """The bucket's samples, in the order in which they fill this epoch's batches."""
        raise NotImplementedError

    def _summary(self) -> dict[str, Any]:
        return self._settings

    def _plan(self, seed: int, epoch: int) -> Plan:
        rng = _random_state("buckets", seed, epoch)
        samples = np.empty(self._sample_count, index_dtype(self._sample_count))
        sizes, first = [], 0
        for window in self._order_of(len(self._windows), rng):
            dealt, window_sizes = self._deal(self._windows[window], rng)
            order = self._order_of(len(window_sizes), rng)
            _copy_batches(dealt, window_sizes, order, samples[first : first + len(dealt)])
            sizes.append(window_sizes[order])
            first += len(dealt)
        return Plan(samples, np.concatenate([[0], *sizes]).cumsum(dtype=np.int64))

    def _order_of(self, count: int, rng: np.random.RandomState) -> Array:
        return rng.permutation(count) if self._shuffle else np.arange(count)

    def _deal(self, buckets: list[Bucket], rng: np.random.RandomState) -> tuple[Array, Array]:
        """The buckets' samples, batch after batch, and the size of each batch."""
        dealt, sizes = [], []
        for bucket in buckets:
            samples, size = bucket
            dealt.append(self._shuffled(bucket, rng) if self._shuffle else samples)
            sizes.append(np.minimum(size, np.arange(len(samples), 0, -size)))
        return np.concatenate(dealt), np.concatenate(sizes)


def _random_state(*key: int | str) -> np.random.RandomState:
    """RandomState's stream is frozen, so a plan is the same after a numpy upgrade."""
    return np.random.RandomState(seeding.generator(*key).bit_generator)


def _windows(count: int, shuffle: bool | BlockShuffle) -> Iterator[Array]:
    """The groups of samples that are bucketed apart. They are the same in every epoch."""
    dtype = index_dtype(count)
    if not isinstance(shuffle, BlockShuffle):
        yield np.arange(count, dtype=dtype)
        return
    block = min(shuffle.block, count)
    starts = _random_state("windows of buckets").permutation(np.arange(0, count, block))
    for first in range(0, len(starts), shuffle.window):
        samples = (starts[first : first + shuffle.window, None] + np.arange(block)).ravel()
        yield samples[samples < count].astype(dtype)


def _copy_batches(samples: Array, sizes: Array, order: Array, out: Array) -> None:
    """Write the batches that lie end to end in `samples` to `out`, in `order`."""
    sources = (sizes.cumsum() - sizes)[order]
    sizes = sizes[order]
    places = np.repeat((sources - (sizes.cumsum() - sizes)).astype(out.dtype), sizes)
    places += np.arange(len(places), dtype=out.dtype)
    out[:] = samples[places]
