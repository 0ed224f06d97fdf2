"""Batches of samples of similar length, within a budget of padded tokens.

The samples are sorted by length once, and cut into buckets. A bucket has one batch size, at which
its longest sample fits the budget, so any of its samples may share a batch.

Saved states point into these plans, so their arithmetic must never change.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shmring._arguments import integer
from shmring._batch.header import Array
from shmring._loader.block_shuffle import BlockShuffle
from shmring.data._bucket_planner import Bucket, BucketPlanner
from shmring.data._lengths import as_lengths, describe, require_at_most

# Samples whose lengths differ by up to this share are mixed. It costs half as much in padding.
_NOISE = 0.02


_Bucket = Bucket  # Pickled samplers know it by this name.


class Buckets(BucketPlanner):
    """A `batch_sampler` in whose batches the rows times the longest length is at most `budget`.

    Give it the same `multiple` as `pad`. With a `BlockShuffle` as `shuffle`, it finishes one window
    of blocks before it reads another. `seed`, `rank` and `world_size` are for other loaders than
    RingLoader, which passes its own.
    """

    def __init__(
        self,
        lengths: Any,
        budget: int,
        *,
        multiple: int = 1,
        shuffle: bool | BlockShuffle = True,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        budget, multiple = integer("budget", budget, 1), integer("multiple", multiple, 1)
        if multiple > budget:
            raise ValueError(f"multiple must be at most the budget of {budget:,}, not {multiple}.")
        self._lengths = lengths = as_lengths(lengths)
        rounded = f" once it is padded to a multiple of {multiple}" if multiple > 1 else ""
        require_at_most(
            lengths,
            budget - budget % multiple,
            f"the budget of {budget:,}{rounded}",
            "Raise budget, or shorten those samples or leave them out.",
        )
        self._budget, self._multiple = budget, multiple
        settings = {"lengths": describe(lengths), "budget": budget, "multiple": multiple}
        super().__init__(len(lengths), settings, shuffle, seed, rank, world_size)

    def _buckets_of(self, samples: Array) -> Iterator[Bucket]:
        return _cut_into_buckets(samples, self._lengths, self._budget, self._multiple)

    def _shuffled(self, bucket: Bucket, rng: np.random.RandomState) -> Array:
        samples = bucket.samples
        longest, shortest = self._lengths[samples[[0, -1]]].tolist()
        # Sort by length plus noise. In a small dataset the lengths lie far apart, so the noise is
        # at least half the range of lengths in a batch.
        noise = max(_NOISE * (longest or 1), (longest - shortest) / bucket.batches / 2)
        keys = rng.uniform(size=len(samples))
        keys *= noise
        keys -= self._lengths[samples]
        return samples[keys.argsort(kind="stable")]


def _cut_into_buckets(
    samples: Array, lengths: Array, budget: int, multiple: int
) -> Iterator[Bucket]:
    """Each has its samples from the longest to the shortest."""
    negated = -lengths[samples]
    negated = negated.astype(np.min_scalar_type(negated.min() - 1))  # 16 bits sort in linear time.
    samples = samples[negated.argsort(kind="stable")]
    negated.sort()
    first, multiples = 0, budget // multiple
    while first < len(samples):
        size = multiples // max(1, -(int(negated[first]) // multiple))
        # The bucket ends where one more sample would fit in a batch. It is filled up to whole
        # batches, and to at least two, so that its batches can differ from epoch to epoch.
        fits_one_more = multiples // (size + 1) * multiple
        count = int(negated.searchsorted(negated.dtype.type(-fits_one_more))) - first
        size = min(size, len(samples))
        end = first + max(2, -(-count // size)) * size
        yield Bucket(samples[first:end], size)
        first = end
