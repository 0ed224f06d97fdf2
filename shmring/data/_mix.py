"""Several indexed datasets as one, in exact proportions."""

import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from shmring._arguments import integer, position
from shmring._engine import seeding
from shmring._loader.block_shuffle import BlockShuffle
from shmring._loader.mixes import MixesSources
from shmring._loader.options import kind_of
from shmring._warnings import warn_caller
from shmring.data._samples import read_many, reads_many_at_once
from shmring.data._shared_epoch import SharedEpoch
from shmring.data._shuffles import check_shuffle, sample_at


class Mix(MixesSources):
    """`length` samples an epoch, by default the sources' total, shared out by `weights`.

    The sources alternate evenly. Each is read from where the epoch before left it, so none of its
    samples repeats until all have come. It is read in its own order, or with `shuffle` in a new one
    for each pass over it, which `seed` fixes.
    """

    def __init__(
        self,
        datasets: Iterable[Any],
        weights: Iterable[float],
        length: int | None = None,
        *,
        shuffle: bool | BlockShuffle = False,
        seed: int = 0,
    ) -> None:
        self._shuffle, self._seed = check_shuffle(shuffle), integer("seed", seed, 0)
        self._datasets, weights = list(datasets), list(weights)
        _check(self._datasets, weights)
        self._sizes = [len(dataset) for dataset in self._datasets]
        length = sum(self._sizes) if length is None else integer("length", length, 1)
        counts = _share_out(length, weights)
        for number, weight in enumerate(weights):
            if weight and not counts[number]:
                warn_caller(
                    f"Dataset {number} of the Mix is never read: its weight, {weight}, comes to no "
                    f"sample in {length:,}. Raise length."
                )
        self._starts = [0, *itertools.accumulate(counts)]
        self._shared_epoch = SharedEpoch(0)  # Shared, so that torch's persistent workers see it.

        # Rows are written in place if the sources all do that, with one spec.
        self._fills = all(kind_of(dataset) == "fill" for dataset in self._datasets) and all(
            not callable(dataset.spec) and dataset.spec == self._datasets[0].spec
            for dataset in self._datasets
        )
        if not self._fills and not all(hasattr(each, "__getitem__") for each in self._datasets):
            raise TypeError("The datasets of a Mix need __getitem__, or all the same fixed spec.")

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_own_epoch" in state:  # Pickles of an earlier release keep the epoch this way.
            own, shared = state["_own_epoch"], state["_shared_epoch"]
            self._shared_epoch = SharedEpoch(int(shared.values[0]) if own is None else own)
            del vars(self)["_own_epoch"], vars(self)["_creator"]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        dataset, inner = self._locate(index, self._epoch())
        return dataset[inner]

    @property
    def __getitems__(self) -> Callable[[Iterable[int]], list[Any]] | None:
        """None, so that loaders use `__getitem__`, unless a source reads many samples at once."""
        is_overridden = type(self).__getitem__ is not Mix.__getitem__
        batches = any(map(reads_many_at_once, self._datasets))
        return self._get_many if batches and not is_overridden else None

    @property
    def spec(self) -> Any:
        if not self._fills:
            raise AttributeError("spec")
        return self._datasets[0].spec

    def fill(self, index: int, out: Any, rng: np.random.Generator) -> None:
        dataset, inner = self._locate(index, self._epoch())
        dataset.fill(inner, out, rng)

    def set_epoch(self, epoch: int) -> None:
        """RingLoader calls this. Under any other loader, call it before each epoch."""
        epoch = integer("epoch", epoch, 0)
        self._shared_epoch.set(epoch)
        self._has_been_told = True
        for dataset in self._datasets:
            if hasattr(dataset, "set_epoch"):
                dataset.set_epoch(epoch)

    def _epoch(self) -> int:
        return self._shared_epoch.get()

    def _counts_and_sizes(self) -> list[tuple[int, int]]:
        counts = (end - start for start, end in itertools.pairwise(self._starts))
        return list(zip(counts, self._sizes, strict=True))

    def _locate(self, index: int, epoch: int) -> tuple[Any, int]:
        """The dataset of a sample, and its index there."""
        starts, first, end = self._starts, 0, len(self._datasets)
        place = position(index, starts[-1])
        # A binary search for the source. The samples of the first half of the sources are spread
        # evenly among all, so a division gives how many of them come before `place`. If one more
        # comes before `place + 1`, the sample at `place` is from that half.
        while end - first > 1:
            middle = (first + end) // 2
            total, first_half = starts[end] - starts[first], starts[middle] - starts[first]
            before = (place * first_half + total // 2) // total
            if ((place + 1) * first_half + total // 2) // total > before:
                place, end = before, middle
            else:
                place, first = place - before, middle
        passes, inner = divmod(epoch * (starts[end] - starts[first]) + place, self._sizes[first])
        if self._shuffle:
            key = seeding.derive("mix", self._seed, first, passes)
            inner = sample_at(inner, self._sizes[first], self._shuffle, key)
        dataset = self._datasets[first]
        # If the source is itself a Mix, each pass over it is one of its epochs.
        return dataset._locate(inner, passes) if type(dataset) is Mix else (dataset, inner)

    def _get_many(self, indices: Iterable[int]) -> list[Any]:
        epoch = self._epoch()
        places = [self._locate(index, epoch) for index in indices]
        samples: dict[int, Any] = {}
        for dataset in {id(dataset): dataset for dataset, _ in places}.values():
            rows = {row: inner for row, (source, inner) in enumerate(places) if source is dataset}
            samples.update(zip(rows, read_many(dataset, list(rows.values())), strict=True))
        return [samples[row] for row in range(len(places))]


def _check(datasets: Sequence[Any], weights: Sequence[Any]) -> None:
    if not datasets or len(weights) != len(datasets):
        raise ValueError(
            f"A Mix needs datasets and one weight for each, not {len(datasets)} and {len(weights)}."
        )
    valid = all(isinstance(w, numbers.Real) and 0 <= float(w) < math.inf for w in weights)
    if not valid or not any(weights):
        raise ValueError(f"weights must be numbers from 0 up, and not all 0, not {weights!r:.200}.")
    for number, (dataset, weight) in enumerate(zip(datasets, weights, strict=True)):
        if kind_of(dataset) == "iterable" or not hasattr(dataset, "__len__"):
            raise TypeError(
                f"Dataset {number} of the Mix ({type(dataset).__name__}) must be indexed, and have "
                "a length. For tar shards, use shmring.data.TarShards."
            )
        if weight and not len(dataset):
            raise ValueError(f"Dataset {number} of the Mix is empty. Leave it out.")


def _share_out(length: int, weights: Sequence[float]) -> list[int]:
    """Whole numbers that add up to `length`. The largest remainders are rounded up."""
    fractions = [Fraction(float(weight)) for weight in weights]
    total = sum(fractions)
    shares = [length * fraction / total for fraction in fractions]
    counts = [math.floor(share) for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda number: counts[number] - shares[number])
    for number in by_remainder[: length - sum(counts)]:
        counts[number] += 1
    return counts
