"""The passes over a DataLoader's dataset that one set of workers makes, or the consumer itself.

Every batch goes to the worker that torch would give it to, and the sampler is asked when torch
would ask it. So all generators, in the workers and in the consumer, go through the same states.
"""

import time
from typing import Any, ClassVar

from shmring._compat import torch as torch_compat
from shmring._compat import torch_gate
from shmring._engine import status
from shmring._engine.engine import Engine
from shmring._engine.producer import Producer, Settings
from shmring._engine.records import PendingBatch, Result, Task
from shmring._engine.rows import RowLoop
from shmring._engine.turns import Turns
from shmring._output.choice import choose_backend
from shmring._output.transform import transform_from
from shmring.errors import ShmringError
from shmring.torch._engines import Engines, OutputOptions, is_ours
from shmring.torch._index_batches import index_batches
from shmring.torch._producer import Exhausted, PackProducer, TorchProducer

_END = sentinel("_END")  # Of the sampler.


class Passes:
    """Holds no reference to the loader, which may hold this. One thread at a time may `take`."""

    _producer_class: ClassVar[type[TorchProducer]] = TorchProducer
    _batch_class: ClassVar[type[PendingBatch]] = PendingBatch

    def __init__(self, loader: Any, engines: Engines, base_seed: int | None = None) -> None:
        """A resumed run gives its `base_seed`, which replaces the one that is drawn here."""
        self.draws = torch_compat.Draws(loader)
        if base_seed is not None:
            self.draws.base_seed = base_seed
        self.start_seconds = 0.0  # Spent in `iter()`. It is part of the wait for the first batch.
        self.lost_a_batch = False  # An interrupt came while one was on its way to the user.
        self.interrupted = False  # Ctrl-C or the like came in this epoch. A worker may be stuck.
        self._producer, self._engines = self._producer_class(loader, self.draws), engines
        self._engine: Engine | None = None
        self._epoch = self._drawn = self._yielded = 0

    def begin(self, loader: Any) -> None:
        raise NotImplementedError

    def take(self, taken: list[PendingBatch]) -> None:
        """Add the next batch or error to `taken`, or nothing at the end of the epoch."""
        raise NotImplementedError

    def rewind(self, loader: Any) -> bool:
        """Start another epoch with the same workers. Returns whether they were fit for one."""
        return False

    def end(self) -> None:
        engine, self._engine = self._engine, None
        if engine is not None:
            self._engines.give_back(engine)

    def _use_index_batches(self) -> None:
        """At the start of a pass over a table, replace the iterator of a stock sampler."""
        batches = index_batches(self.draws.index_sampler, self._producer.gathers_from)
        if batches and torch_gate.SAMPLERS.is_trusted():
            self.draws.indices = batches

    def _borrow(self, loader: Any, producer: Producer, settings: Settings, pins: bool) -> Engine:
        self._engine = self._engines.lend(producer, settings, OutputOptions.of(loader, pins))
        return self._engine

    def _task(self, index: Any) -> Task:
        self._drawn += 1
        return self._producer.task(index, self._epoch, self._drawn - 1, self.draws.datapipe_seed)

    def _pending(self, task: Task, worker: int | None = None) -> PendingBatch:
        batch = self._batch_class((task,), worker=worker)
        batch.seed, batch.rank = self.draws.base_seed, self.draws.rank
        return batch

    def _delivered(self, asked: float, samples: int) -> None:
        self._engines.meter.delivered(asked - self.start_seconds, samples)
        self.start_seconds = 0.0
        self._yielded += 1
        stated = self.draws.stated_length
        if stated is not None and self._yielded > stated:
            self.draws.warn_of_length(self._yielded)


class WorkerPasses(Passes):
    _over = False

    def begin(self, loader: Any) -> None:
        if loader.num_workers < 0 or (loader.prefetch_factor or 0) <= 0:
            raise AssertionError(
                "num_workers and prefetch_factor must be greater than 0, not "
                f"{loader.num_workers} and {loader.prefetch_factor}."
            )
        context = loader.multiprocessing_context
        self._persistent = loader.persistent_workers
        self._settings = Settings(
            workers=loader.num_workers,
            window=loader.prefetch_factor * loader.num_workers,
            in_order=loader.in_order,
            timeout=loader.timeout,
            timeout_per_arrival=True,
            start_method=context and context.get_start_method(),
        )
        self._producer.names_workers = is_ours(loader)
        engine = self._borrow(loader, self._producer, self._settings, self.draws.pins)
        engine.run(engine.start)
        self._open(engine, loader)

    def rewind(self, loader: Any) -> bool:
        if (engine := self._engine) is None or not engine.is_ready() or self.interrupted:
            return False
        self.lost_a_batch = True  # Until the next epoch has begun in full.
        # As in torch, finish an abandoned epoch's tasks, which advance the workers' generators.
        engine.run(engine.drain)
        self._epoch += 1
        self._open(engine, loader)
        return True

    def take(self, taken: list[PendingBatch]) -> None:
        # The sampler is asked between the engine's calls, so that it cannot hold up `close`.
        asked = time.monotonic()
        while (engine := self._engine) is not None and not self._over:
            engine.run(self._get, engine, taken)
            if self._over:
                self.interrupted = False
                if not self._persistent:
                    self.end()
                return
            if self._replace(engine, taken[0], asked):
                return
            taken.clear()

    def _open(self, engine: Engine, loader: Any) -> None:
        self._turns, self._loads = Turns(self._settings.workers), [0] * self._settings.workers
        self._drawn = self._yielded = 0
        self._over = False
        self.draws.reset(loader)
        self._use_index_batches()
        self._fill_window(engine)
        self.lost_a_batch = False

    def _fill_window(self, engine: Engine) -> None:
        for _ in range(self._settings.window):
            engine.run(self._put, engine, next(self.draws.indices, _END))

    def _replace(self, engine: Engine, batch: PendingBatch, asked: float) -> bool:
        """Ask for a batch to follow this one. Returns whether this one is for the user."""
        assert batch.worker is not None
        self._loads[batch.worker] -= 1
        if batch.outcome == "end":
            if batch.worker not in self._turns.active:
                return False
            self._turns.active.remove(batch.worker)
        # As in torch, the sampler's exception or a raised warning replaces this batch.
        index = _END
        try:
            index = next(self.draws.indices, _END)
            if batch.outcome == "batch":
                self._delivered(asked, batch.samples)
        except Exception as error:
            batch.fail(error)
        engine.run(self._put, engine, index)
        return batch.outcome != "end"

    def _get(self, engine: Engine, taken: list[PendingBatch]) -> None:
        # Another thread may have called `end`, and the engine may serve another iterator by now.
        if self._engine is engine and (batch := engine.get()) is not None:
            taken.append(batch)
        else:
            self._over = True

    def _put(self, engine: Engine, index: Any) -> None:
        if index is not _END and self._engine is engine:
            worker = self._turns.next(None if self._settings.in_order else self._has_room)
            if worker is not None:
                self._loads[worker] += 1
                engine.put(self._pending(self._task(index), worker))

    def _has_room(self, worker: int) -> bool:
        return self._loads[worker] < self._settings.window // len(self._turns.active)


class LocalPass(Passes):
    """With no workers, a batch enters the ring only on its way to a device."""

    def begin(self, loader: Any) -> None:
        if loader.timeout:
            raise AssertionError("timeout needs workers to watch. Leave it out, or add workers.")
        self._transform = transform_from(loader.device_transform)
        self._status = status.private_block()
        self._to_device = choose_backend("keep", loader.device) is not None
        self._producer.start()
        self._use_index_batches()
        if self._to_device:
            self._borrow(loader, PackProducer(), Settings(workers=0, window=0), pins=False)

    def take(self, taken: list[PendingBatch]) -> None:
        taken.append(batch := PendingBatch())  # From here on, an interrupt loses a batch.
        try:
            batch.value = self._load()
        except Exhausted:
            taken.clear()
        except Exception as error:
            batch.error = error

    def _load(self) -> Any:
        asked, cpu, meter = time.monotonic(), time.process_time(), self._engines.meter
        if (index := next(self.draws.indices, _END)) is _END:
            raise Exhausted
        task = self._task(index)
        rows = RowLoop(self._status, task.id)
        producer = self._producer
        if len(task.keys) >= producer.gathers_from and (columns := producer.read_columns(task)):
            value, count = columns.batch(), len(task.keys)
        else:
            samples, count = producer.fetch(task, rows)
            value = producer.collate_fn(samples)
        made, (seconds, row) = time.monotonic(), rows.slowest
        result = Result("batch", started=asked, ended=made, cpu_seconds=time.process_time() - cpu)
        meter.worked([(task, result._replace(slowest_seconds=seconds, slowest_row=row))])
        if self._to_device:
            value = through_the_ring(self._engine, self._pending(task._replace(keys=[value])))
        elif self.draws.pins or self._transform is not None:
            value = torch_compat.pin_batch(value) if self.draws.pins else value
            value = (
                value if self._transform is None else self._transform(value, self._pending(task))
            )
            ended = time.monotonic()
            meter.copied(made, ended)
            meter.waited_for_copy(ended - made)
        self._delivered(asked, count)
        return value


def through_the_ring(engine: Engine | None, batch: PendingBatch) -> Any:
    """Deliver a batch that the consumer made, which is its task's only key, through a slot."""
    if engine is None or not engine.is_open():
        raise ShmringError("This iterator was closed. Iterate over the loader again.")

    def put_and_get() -> None:
        engine.put(batch)
        engine.get()

    engine.run(put_and_get, afresh=True)  # `afresh` drops a batch left by an earlier exception.
    try:
        if batch.error is not None:
            raise batch.error
        return batch.value
    finally:
        batch.error = batch.value = None
