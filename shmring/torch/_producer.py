"""What a DataLoader worker does. The user's code is called as torch calls it, in the same order."""

import math
import pickle
import random
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import (
    IterableDataset,
    IterDataPipe,
    MapDataPipe,
    default_collate,
    graph_settings,
)

from shmring._batch import gather, pickling
from shmring._batch.stacking import collate_into
from shmring._batch.writer import SlotWriter
from shmring._compat import torch as torch_compat
from shmring._compat import torch_gate
from shmring._engine import info
from shmring._engine.failure import Failure
from shmring._engine.producer import Producer
from shmring._engine.records import Result, Task, new_task_id
from shmring._engine.rows import RowLoop
from shmring._os.system import IS_LINUX
from shmring.errors import BatchError, RingMemoryError
from shmring.torch._index_batches import Indices
from shmring.torch._shortcut import Shortcut

_SEQUENCES = (list, tuple, range, np.ndarray, torch.Tensor, Indices)


class Exhausted(Exception):
    """This copy of an iterable dataset has no more batches in this epoch."""


class TorchFailure(Failure):
    """The user's exception, which `pickled` holds wrapped as torch wraps it."""

    def exception(self) -> Exception:
        try:
            return torch_compat.unwrap_exception(pickle.loads(self.pickled or b""))
        except Exception:
            return RuntimeError(self.traceback)


class _OpaqueKeys(tuple[Any, ...]):
    """An empty list of keys, which carries a batch sampler's item that is not a sequence."""

    yielded: Any


class PassDetails(NamedTuple):
    """A task's `details`. Only a StatefulDataLoader sets more than the first."""

    datapipe_seed: int | None = None
    reports_state: bool = False  # The dataset's state is wanted with the result.
    begins_pass: bool = False  # The task loads nothing, and only starts the worker's pass.
    saved_state: bytes | None = None  # Where that pass starts, pickled.


_NO_DETAILS = PassDetails()


class TorchProducer(Producer):
    repeatable = False  # Its draws go on from task to task.
    details_type = PassDetails
    avoids_forking_jax = caps_blas = False  # torch's loader does neither.
    pickles_like_torch = True

    def __init__(self, loader: Any, draws: torch_compat.Draws) -> None:
        self.dataset, self.batched = draws.dataset, draws.batched
        self.iterable = isinstance(self.dataset, IterableDataset)
        self.collate_fn, self.worker_init_fn = loader.collate_fn, loader.worker_init_fn
        self.drop_last, self.workers = loader.drop_last, loader.num_workers
        self.gathers_from = math.inf  # Batches of this many rows are tried with `read_columns`.
        is_default = self.collate_fn is default_collate
        self._uses_shortcut = torch_gate.COLLATION.is_trusted(warn=is_default) and is_default
        if self.batched and self._uses_shortcut and not self.iterable:
            self.gathers_from = gather.fewest_rows(self.dataset)
        self.seeds = draws.base_seed, draws.datapipe_seed
        self._rank, self._world_size = draws.rank, draws.world_size
        self._epoch = 0
        self._failed_row: int | None = None
        self._items: Iterator[Any] | None = None
        self._shortcut: Shortcut | None = None
        self._start_failure: Failure | None = None

    def task(self, index: Any, epoch: int, number: int, datapipe_seed: int | None) -> Task:
        """The task for what the sampler yielded."""
        if self.iterable:
            keys = [0] * len(index) if self.batched else [0]
            return Task(new_task_id(), keys, epoch, number, 0, PassDetails(datapipe_seed))
        if not self.batched:
            index = [index]
        elif not isinstance(index, _SEQUENCES) or getattr(index, "ndim", None) == 0:
            yielded, index = index, _OpaqueKeys()
            index.yielded = yielded
        return Task(new_task_id(), index, epoch, number, 0, _NO_DETAILS)

    def start(self) -> None:
        if self._uses_shortcut:
            self._shortcut = Shortcut()
        if (worker := self.worker) is None:
            self._shard(1, 0)
            self._open()
            return
        base_seed, datapipe_seed = self.seeds
        seed = base_seed + worker
        random.seed(seed)
        # An imitated worker must leave the generators of the consumer's devices alone.
        (_seed_torch if IS_LINUX else torch.default_generator.manual_seed)(seed)
        np.random.seed(torch_compat.numpy_seed(base_seed, worker))
        self._seed_datapipe(datapipe_seed)
        info.announce(info.WorkerInfo(worker, self.workers, seed, self.dataset))
        try:
            self._shard(self.workers, worker)
            if self.worker_init_fn is not None:
                self.worker_init_fn(worker)
            self._open()
        except Exception:
            self._start_failure = self._failure("")

    def stop(self) -> None:
        self._items = None  # A generator that is left halfway runs its `finally` blocks.

    def run(self, task: Task, writer: SlotWriter, rows: RowLoop) -> Result:
        if self._start_failure is not None:
            return Result("error", failure=self._start_failure)
        try:
            if self.iterable and task.epoch != self._epoch:
                self._seed_datapipe(task.details.datapipe_seed)
                self._open()
                self._epoch = task.epoch
            if len(task.keys) >= self.gathers_from and (columns := self.read_columns(task)):
                return Result("batch", columns.write(writer), len(task.keys))
            samples, count = self.fetch(task, rows)
            header = None if self._shortcut is None else self._shortcut.collate(writer, samples)
            header = header or collate_into(writer, self.collate_fn, samples).encode()
            return Result("batch", header, count)
        except Exhausted:
            return Result("end")
        except BatchError, RingMemoryError:
            raise
        except Exception as error:
            if self.iterable and isinstance(error, StopIteration):
                self._items = None
                return Result("end")
            sample = self.describe(task, self._failed_row)
            return Result("error", failure=self._failure(f"Raised by {sample}."))

    def read_columns(self, task: Task) -> gather.Columns | None:
        """The task's batch, or None if that needs `fetch` after all."""
        assert self._shortcut is not None
        self._failed_row = None
        return self._shortcut.read_columns(self.dataset, task.keys)

    def fetch(self, task: Task, rows: RowLoop) -> tuple[Any, int]:
        """What `collate_fn` is to be given, and how many samples that is."""
        self._failed_row = None
        dataset = self.dataset
        samples: list[Any] = []
        if self.iterable:
            self._draw(samples, len(task.keys), rows)
        else:
            index = task.keys.yielded if type(task.keys) is _OpaqueKeys else task.keys
            if type(index) is Indices:
                index = index.tolist()
            if self.batched and getattr(dataset, "__getitems__", None):
                return dataset.__getitems__(index), len(task.keys)
            keys, add = list(index), samples.append
            self._each(rows, len(keys), lambda row: add(dataset[keys[row]]))
        return samples if self.batched else samples[0], len(samples)

    def describe(self, task: Task, row: int | None) -> str:
        if self.iterable:
            return "the iterable dataset"
        if type(task.keys) is not _OpaqueKeys:
            return super().describe(task, row)
        if isinstance(yielded := task.keys.yielded, Collection):
            return super().describe(task._replace(keys=list(yielded)), row)
        return f"batch {task.number} ({yielded!r:.200})"

    def describe_timeout(self, seconds: float) -> str:
        return f"DataLoader timed out after {seconds} seconds."

    def describe_fatal_death(self, pid: int, details: str) -> str:
        return f"DataLoader worker (pid(s) {pid}) exited unexpectedly. {details}"

    def _draw(self, samples: list[Any], size: int, rows: RowLoop) -> None:
        if (items := self._items) is None:
            raise Exhausted
        try:
            self._each(rows, size, lambda _: samples.append(next(items)))
        except StopIteration:
            self._items = None
            if not samples or self.drop_last:
                raise Exhausted from None
        finally:
            rows.slowest = (0.0, -1)  # `stats()` lists slow samples by key, and these have none.

    def _each(self, rows: RowLoop, count: int, load: Callable[[int], object]) -> None:
        if errors := rows.each(count, load):
            self._failed_row = min(errors)
            raise errors.pop(self._failed_row)

    def _open(self) -> None:
        if self.iterable:
            self._items = iter(self.dataset)

    def _shard(self, workers: int, worker: int) -> None:
        if isinstance(self.dataset, (IterDataPipe, MapDataPipe)):
            shard = worker * self._world_size + self._rank
            graph_settings.apply_sharding(self.dataset, workers * self._world_size, shard)

    def _seed_datapipe(self, seed: int | None) -> None:
        if seed is not None:
            graph_settings.apply_random_seed(self.dataset, torch.Generator().manual_seed(seed))

    def _failure(self, more: str) -> Failure:
        """The exception that is being handled, wrapped as torch would, with `more` text."""
        where = f"in DataLoader worker process {self.worker}"
        wrapper, text = torch_compat.wrap_exception(where, more)
        return TorchFailure(text, where, text, pickling.dumps(wrapper))


def _seed_torch(seed: int) -> None:
    """`torch.manual_seed`, without its slow stack traces.

    It records a stack trace for each kind of device that is not yet initialised, which reads
    source files. With a traceback limit of 0 those traces are empty.
    """
    limit = getattr(sys, "tracebacklimit", None)
    sys.tracebacklimit = 0
    try:
        torch.manual_seed(seed)
    finally:
        sys.tracebacklimit = limit


class PackProducer(Producer):
    """Puts a batch that the consumer made, the task's one key, in a slot for a device to read."""

    def run(self, task: Task, writer: SlotWriter, rows: RowLoop) -> Result:
        return Result("batch", writer.pack(task.keys[0]).encode())

    def describe(self, task: Task, row: int | None) -> str:
        return f"batch {task.number}"
