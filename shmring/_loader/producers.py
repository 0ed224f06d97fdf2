"""What a worker does with an indexed dataset, and with one that has `fill`."""

import array
import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from shmring._batch import gather
from shmring._batch.collate import Collator
from shmring._batch.header import Array
from shmring._batch.layout import RowFormat, layout_for
from shmring._batch.rows import Row, RowFiller
from shmring._batch.spec import layout_of
from shmring._batch.stacking import collate_into
from shmring._batch.writer import SlotWriter
from shmring._compat import torch as torch_compat
from shmring._engine import info, seeding
from shmring._engine.producer import Producer
from shmring._engine.records import Result, Task
from shmring._engine.rows import RowLoop
from shmring._loader import locality
from shmring._loader.dataset_epochs import DatasetEpochs
from shmring._loader.options import Options
from shmring._loader.stored_generators import generators_in, state_checksums
from shmring._loader.tasks import BatchDetails
from shmring.errors import BatchError

AddSample = Callable[[int, Any], None]  # It takes a row and its sample.
LoadSamples = Callable[[AddSample], Result]  # It adds a task's samples, and says how that went.


class WritesRows:
    """A dataset of ours whose samples are plain arrays, and which can write a batch in one call."""

    def _row_format(self) -> RowFormat | None:
        """None if its samples must come through `__getitem__`."""
        raise NotImplementedError

    def _write_rows(self, keys: Sequence[Any], rows: Array) -> bool:
        """False on any fault. The rows then go through `__getitem__`, which raises the error."""
        raise NotImplementedError


class TakesGenerator:
    """A dataset of ours that draws from each sample's own generator, also when it has no `spec`."""

    def _sample(self, index: int, rng: np.random.Generator) -> Any:
        raise NotImplementedError


class DatasetProducer(Producer):
    """Keeps the dataset's epoch and the global generators right for each task."""

    may_share_dataset = True
    details_type: type[tuple[Any, ...]] = BatchDetails

    def __init__(self, dataset: Any, options: Options, epochs: DatasetEpochs) -> None:
        self.dataset, self.epochs = dataset, epochs
        self.seed, self.rank, self.workers = options.seed, options.rank, options.num_workers
        self.batched, self.drop_last = options.batched, options.drop_last
        self.collate_fn, self.worker_init_fn = options.collate_fn, options.worker_init_fn
        self.skip = options.on_error == "skip"
        self.private_tensors: list[Any] = []  # `set_epoch` may write to them.
        self._locality = locality.locality_of(dataset, options)

    def start(self) -> None:
        self._idle_collators: list[Collator] = []  # Each task under way needs its own.
        if self.worker is not None:
            for tensor in self.private_tensors:
                if tensor.is_shared():  # As after a fork, each worker must have its own.
                    tensor.data = tensor.detach().clone()
            seed = seeding.derive("worker", self.seed, self.rank) + self.worker
            info.announce(info.WorkerInfo(self.worker, self.workers, seed, self.dataset))
            seeding.seed_globals(seed)
            if self.worker_init_fn is not None:
                self.worker_init_fn(self.worker)
        # Streams are not watched: their workers often shuffle shards with equal generators.
        watches_draws = self.workers > 1 and self.repeatable
        self._unwatched_generators = generators_in(self.dataset) if watches_draws else []
        self._has_loaded = False

    def run(self, task: Task, writer: SlotWriter, rows: RowLoop) -> Result:
        locality.current = self._locality
        if self.worker is None:
            return seeding.preserving_globals(self.load, task, writer, rows)
        if self._unwatched_generators:
            if self._has_loaded:  # Not the first task, whose draws may only set the dataset up.
                return self._load_and_watch_draws(task, writer, rows)
            self._has_loaded = True
        return self.load(task, writer, rows)

    def load(self, task: Task, writer: SlotWriter, rows: RowLoop) -> Result:
        raise NotImplementedError

    def can_overlap(self, task: Task) -> bool:
        # `set_epoch` must not change the dataset under samples of the epoch before.
        return task.epoch == self.epochs.latest or not self.epochs.applies

    def prepare(self, task: Task, *key: int) -> None:
        """Set the dataset's epoch, and seed the global generators from the epoch and `key`."""
        if self.epochs.applies:
            self.epochs.advance(self.seed, task.details.first_epoch, task.epoch)
        seeding.seed_globals("batch", self.seed, self.rank, task.epoch, *key)

    def generator(self, task: Task, row: int) -> np.random.Generator:
        """The one of a single sample."""
        position = task.details.position + task.first_row + row
        return seeding.generator("sample", self.seed, self.rank, task.epoch, position)

    def collate(
        self, task: Task, writer: SlotWriter, rows: RowLoop, load_samples: LoadSamples
    ) -> Result:
        """Make a batch of samples: row by row as they come, or at the end if the user collates."""
        if not self.batched or self.collate_fn is not None:
            samples: dict[int, Any] = {}
            result = load_samples(samples.__setitem__)
            if result.outcome != "batch":
                return result
            kept = [samples[row] for row in _rows_kept(result)]
            pack = functools.partial(self.pack, writer, kept if self.batched else kept[0])
            return result._replace(header=rows.on_main_thread(pack))
        collator = self._idle_collators.pop() if self._idle_collators else Collator()
        collator.open(writer, len(task.keys), functools.partial(self.describe, task))
        try:
            result = load_samples(collator.add)
            if result.outcome == "batch":
                header = collator.finish(_rows_kept(result))
                result = Result("batch", header, result.samples, None, result.skipped)
        finally:
            collator.close()
        # It is not reused after an exception: an interrupt may have left threads that add to it.
        self._idle_collators.append(collator)
        return result

    def pack(self, writer: SlotWriter, samples: Any) -> bytes:
        if self.collate_fn is None:
            return writer.pack(samples).encode()
        return collate_into(writer, self.collate_fn, samples).encode()

    def _load_and_watch_draws(self, task: Task, writer: SlotWriter, rows: RowLoop) -> Result:
        generators, self._unwatched_generators = self._unwatched_generators, []
        # Set the epoch first, since the draws of `set_epoch` are meant to be equal in all workers.
        self.epochs.advance(self.seed, task.details.first_epoch, task.epoch)
        before = state_checksums(generators)
        result = self.load(task, writer, rows)
        return result._replace(generator_states=state_checksums(generators) - before)


def _rows_kept(result: Result) -> Sequence[int]:
    if not result.skipped:
        return range(result.samples)
    tried = result.samples + len(result.skipped)
    return [row for row in range(tried) if row not in result.skipped]


class IndexedProducer(DatasetProducer):
    def start(self) -> None:
        super().start()
        collates = self.batched and self.collate_fn is None
        self._gathers_from = gather.fewest_rows(self.dataset) if collates else math.inf
        writes_rows = collates and not self.epochs.applies and isinstance(self.dataset, WritesRows)
        self._row_format = self.dataset._row_format() if writes_rows else None
        # With `__getitems__`, it is a user's subclass whose own `__getitem__` must run.
        is_ours = isinstance(self.dataset, TakesGenerator)
        self._draws = is_ours and not hasattr(self.dataset, "__getitems__")

    def can_overlap(self, task: Task) -> bool:
        # A `__getitems__` that really batches gets one thread, since it may hold a connection.
        bulk = self._has_getitems() and not torch_compat.only_forwards_getitems(self.dataset)
        return not bulk and super().can_overlap(task)

    def load(self, task: Task, writer: SlotWriter, rows: RowLoop) -> Result:
        if self._row_format and not rows.overlapped:
            layout = layout_for(None, (self._row_format,), len(task.keys))
            (target,) = writer.arrays_of(layout)
            with contextlib.suppress(OSError, TypeError):
                if self.dataset._write_rows(task.keys, target):
                    return Result("batch", layout.encoded_header, len(task.keys))
        # Overlapping tasks share the global generators, and reseed them under each other. So the
        # batch's seed is set after its samples have loaded, where it fixes `collate_fn`'s draws.
        seed_late = rows.overlapped and self.collate_fn is not None
        self.prepare(task, *((task.number, -1) if seed_late else (task.number,)))
        dataset, keys = self.dataset, task.keys
        columns = gather.read_columns(dataset, keys) if len(keys) >= self._gathers_from else None
        # With threads, rows that are still to be read are left to them: the array may be a file.
        if columns is not None and (columns.rows is None or not rows.overlapped):
            return Result("batch", columns.write(writer), len(keys))
        if type(keys) is array.array:
            keys = keys.tolist()
        has_getitems = self._has_getitems()
        if has_getitems and rows.overlapped:
            dataset = _OneAtATime(dataset)
        elif has_getitems:
            try:
                fetched = dataset.__getitems__(keys)
            except Exception:
                dataset = _OneAtATime(dataset)  # To find which samples are at fault.
                if not self.skip:
                    if errors := rows.each(len(keys), lambda row: dataset[keys[row]]):
                        return self.result_of_rows(task, len(keys), errors, skip=False)
                    raise
            else:
                if self.collate_fn is not None:
                    return Result("batch", self.pack(writer, fetched), len(keys))
                dataset, keys = _as_samples(fetched, len(keys)), range(len(keys))

        def load_samples(add: AddSample) -> Result:
            def load(row: int) -> None:
                add(row, dataset[keys[row]])

            def load_and_draw(row: int) -> None:
                add(row, dataset._sample(keys[row], self.generator(task, row)))

            errors = rows.each(len(keys), load_and_draw if self._draws else load, self.skip)
            if seed_late:
                seeding.seed_globals("batch", self.seed, self.rank, task.epoch, task.number)
            return self.result_of_rows(task, len(keys), errors, self.skip)

        return self.collate(task, writer, rows, load_samples)

    def _has_getitems(self) -> bool:
        return self.batched and callable(getattr(self.dataset, "__getitems__", None))


class _OneAtATime:
    """Indexes a dataset through its `__getitems__`."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, key: Any) -> Any:
        return self._dataset.__getitems__([key])[0]


def _as_samples(fetched: Any, count: int) -> Any:
    if isinstance(fetched, Iterator):
        fetched = list(fetched)
    listed = isinstance(fetched, (list, tuple)) or hasattr(fetched, "shape")
    if not listed or len(fetched) != count:
        raise BatchError(
            f"__getitems__ must return one sample for each of the {count} keys. If it "
            "returns a finished batch, pass collate_fn=lambda batch: batch."
        )
    return fetched


class FillProducer(DatasetProducer):
    def load(self, task: Task, writer: SlotWriter, rows: RowLoop) -> Result:
        self.prepare(task, task.number, task.first_row)
        details: BatchDetails = task.details
        spec = self.dataset.spec if details.spec is None else details.spec
        layout = layout_of(spec, details.batch_rows)
        if layout.checksum != details.layout_checksum:
            raise BatchError(
                "The dataset's spec in this worker differs from the one in the consumer. Call "
                "loader.restart() after changing it, or make spec a method that takes a generator."
            )
        keys, fill = task.keys, self.dataset.fill

        def write(row: int, out: Row) -> None:
            fill(keys[row], out, self.generator(task, row))

        memory = writer.memory(layout.header.nbytes)
        filler = RowFiller(layout, memory, task.first_row, len(keys), write)
        errors = rows.each(len(keys), filler.fill, self.skip)
        if self.skip or not errors:
            errors |= filler.unwritten(errors)
        return self.result_of_rows(task, len(keys), errors, self.skip)
