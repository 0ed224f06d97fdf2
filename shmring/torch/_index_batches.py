"""The batches of torch's stock samplers, cut from one array instead of built index by index.

For a table, torch's samplers cost more than loading does. This gives the same indices, and draws
from the same generators at the same moments.
"""

import array
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from shmring._batch.header import Array


class Indices(array.array):  # type: ignore[type-arg]
    """Stands for a list of integers, and is pickled as one block of bytes."""


def index_batches(batch_sampler: Any, least_size: float) -> Iterator[Indices] | None:
    """One pass over it. None unless it is what `shuffle=` gives, with batches of that size."""
    if type(batch_sampler) is not BatchSampler or batch_sampler.batch_size < least_size:
        return None
    sampler, size = batch_sampler.sampler, batch_sampler.batch_size
    if type(sampler) is SequentialSampler:
        return _in_order(sampler, size, batch_sampler.drop_last)
    if type(sampler) is not RandomSampler or sampler.replacement:
        return None
    if 0 < len(sampler) == len(sampler.data_source):
        return _shuffled(sampler, size, batch_sampler.drop_last)
    return None


def _in_order(sampler: SequentialSampler, size: int, drop_last: bool) -> Iterator[Indices]:
    length = len(sampler)
    for start in range(0, length - length % size if drop_last else length, size):
        yield _indices(np.arange(start, min(start + size, length), dtype=np.int64))


def _shuffled(sampler: RandomSampler, size: int, drop_last: bool) -> Iterator[Indices]:
    length, generator = len(sampler), sampler.generator
    if own_generator := generator is None:
        seed = int(torch.empty((), dtype=torch.int64).random_())
        generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(length, generator=generator).cpu().numpy()
    in_full_batches = length - length % size
    for start in range(0, in_full_batches, size):
        yield _indices(order[start : start + size])
    if not own_generator:  # On running out, torch's sampler draws a second order and drops it.
        torch.randperm(length, generator=generator)
    if in_full_batches < length and not drop_last:
        yield _indices(order[in_full_batches:])


def _indices(values: Array) -> Indices:
    return Indices("q", values.tobytes())
