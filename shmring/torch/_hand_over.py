"""Off Linux, or with a release of torch that we do not know, torch's iterator makes the batches."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from shmring._engine.producer import Settings
from shmring._engine.records import PendingBatch, Task, new_task_id
from shmring.torch._engines import Engines, OutputOptions
from shmring.torch._passes import through_the_ring
from shmring.torch._producer import PackProducer

_batch_numbers = itertools.count()  # With torch's seed, they fix the draws of `device_transform`.


class DeliveringIterator(Iterator[Any]):
    """Gives each batch of torch's iterator the loader's `device` and `device_transform`."""

    def __init__(self, loader: Any, batches: Iterator[Any]) -> None:
        self._batches, self._engines = batches, Engines.of(loader)
        options = OutputOptions.of(loader, pin_memory=False)
        self._engine = self._engines.lend(PackProducer(), Settings(workers=0, window=0), options)

    def __next__(self) -> Any:
        task = Task(new_task_id(), [next(self._batches)], number=next(_batch_numbers))
        batch = PendingBatch((task,))
        batch.seed = torch.initial_seed()
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            batch.rank = torch.distributed.get_rank()
        return through_the_ring(self._engine, batch)

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __del__(self) -> None:
        if "_engine" in vars(self):
            self._engines.give_back(self._engine)
