"""How close together the loader's reads lie, for datasets that keep what they have decoded.

It is a hint, since a wrapper may reorder the samples. Only speed and memory may depend on it.
"""

from typing import Any, NamedTuple

from shmring._loader.block_shuffle import BlockShuffle
from shmring._loader.contents import instances_in
from shmring._loader.options import Options

_BATCHES_APART = 2  # For each worker: how far apart the batches may lie that are being loaded.


class Locality(NamedTuple):
    shuffle: BlockShuffle | bool | None = None  # None: a sampler or another loader has the order.
    ranks: int = 1  # This process and its fellow workers read one sample in so many.
    in_progress: int = 0  # Over how many places of the order the workers are spread at a time.


# Of the loader that this process last worked for.
current = Locality()


def locality_of(dataset: Any, options: Options) -> Locality:
    is_sampled = options.sampler is not None or options.batch_sampler is not None
    shuffle = None if is_sampled else options.shuffle
    if shuffle is not True:  # A Mix or a batch sampler may have a shuffle of its own.
        found = instances_in((shuffle, dataset, options.batch_sampler), BlockShuffle)
        shuffle = max(found, key=lambda blocks: blocks.block * blocks.window, default=shuffle)
    batches = _BATCHES_APART * options.num_workers * options.world_size
    return Locality(shuffle, options.world_size, batches * (options.batch_size or 1))
