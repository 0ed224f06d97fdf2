"""What a worker does for a Pipeline. An item's fault is that row's alone."""

import secrets
from collections.abc import Callable
from typing import Any

import numpy as np

from shmring._batch import pickling
from shmring._batch.layout import Layout
from shmring._batch.rows import Row, RowFiller
from shmring._batch.writer import SlotWriter
from shmring._engine import info, seeding
from shmring._engine.producer import Producer
from shmring._engine.records import Result, Task
from shmring._engine.rows import RowLoop
from shmring._pipeline import items
from shmring._slots.segment import Segment
from shmring.errors import BatchError, ShmringError


class PreprocessProducer(Producer):
    """A task's keys are `Item`s, whose large parts lie in `inputs`."""

    def __init__(
        self, preprocess: Callable[[Any, Any], Any], layout: Layout, inputs: Segment, workers: int
    ) -> None:
        self._preprocess, self._layout, self._inputs = preprocess, layout, inputs
        self._workers = workers

    def start(self) -> None:
        if self.worker is not None:
            seed = secrets.randbits(63)
            info.announce(info.WorkerInfo(self.worker, self._workers, seed, None))
            seeding.seed_globals(seed)

    def run(self, task: Task, writer: SlotWriter, rows: RowLoop) -> Result:
        count = len(task.keys)
        contexts: list[bytes | None] = [None] * count

        def write(row: int, out: Row) -> None:
            value = items.unpack(items.Item(*task.keys[row]), self._inputs)
            try:
                context = self._preprocess(value, out)
            except Exception:
                raise
            except BaseException as error:
                raise ShmringError(f"preprocess raised {error!r}.") from error
            contexts[row] = _pickled(context)

        memory = writer.memory(self._layout.header.nbytes)
        filler = RowFiller(self._layout, memory, task.first_row, count, write)
        errors = rows.each(count, filler.fill, go_on=True)
        errors |= filler.unwritten(errors)
        rows.slowest = (0.0, -1)  # Ranking the slowest items would keep and compare them.
        return self.result_of_rows(task, count, errors, skip=True)._replace(contexts=contexts)

    def describe(self, task: Task, row: int | None) -> str:
        name, more = items.Item(*task.keys[row or 0]).name, len(task.keys) - 1
        return f"{name} and {more} more" if row is None and more else name


class _ContextPickler(pickling.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        # It would arrive read-only, as Pillow's arrays are, and `postprocess` could not draw on it.
        if type(obj) is np.ndarray and not obj.flags.writeable:
            return obj.copy().__reduce_ex__(5)
        return super().reducer_override(obj)


def _pickled(context: object) -> bytes | None:
    """At once, since a context may be a view of the row or an object that the next call reuses."""
    if context is None:
        return None
    try:
        return _ContextPickler().dumps(context)
    except Exception as error:
        raise BatchError(
            f"The context that preprocess returned cannot leave its worker: {error}. "
            "Return a picklable value, or None."
        ) from error
