"""Reads a worker's pass over an iterable dataset, and finds a saved point in it again.

A dataset's own state is not taken on trust, since it may leave something out, as Hugging Face's
does with its shuffle buffer. The worker loads the state from one batch earlier, and reads that
batch again. If it differs, the pass is read again from its start.
"""

import inspect
import pickle
from collections.abc import Callable, Iterator
from typing import Any, cast

from shmring._batch import pickling
from shmring._engine.records import StreamMark, Task
from shmring._engine.rows import RowLoop
from shmring._loader import digests
from shmring._loader.dataset_epochs import DatasetEpochs
from shmring._loader.loaded_states import forget_loaded_state, load_state
from shmring._loader.options import Options
from shmring._loader.producers import DatasetProducer
from shmring._loader.state import has_state
from shmring._loader.tasks import StreamStart
from shmring.errors import StateError

FRESH = StreamMark(None, None, 0)  # A pass that begins with no state loaded.


class StreamReader(DatasetProducer):
    """The part of `StreamProducer` that touches the dataset's items and state."""

    _items: Iterator[Any] | None = None  # None once the pass has ended.
    _digest: int | None = None  # Of the pass's items so far.
    _has_loaded_state = False

    def __init__(self, dataset: Any, options: Options, epochs: DatasetEpochs) -> None:
        super().__init__(dataset, options, epochs)
        self._is_limited = options.batches_per_epoch is not None
        self._has_state = has_state(dataset)

    def stop(self) -> None:
        self._items = None  # A generator that is left halfway runs its `finally` blocks.
        self._forget_state()

    def prepare(self, task: Task, *key: int) -> None:
        if task.details.repeat:  # A stream that starts again within an epoch gets other draws.
            key = (*key, task.details.repeat)
        super().prepare(task, *key)

    def _mark(self, items: Iterator[Any]) -> StreamMark:
        state = iterator_state = None
        if self._has_state:
            state, iterator = pickling.dumps(self.dataset.state_dict()), _iterator(items)
            if iterator is not self.dataset and has_state(iterator):
                iterator_state = pickling.dumps(iterator.state_dict())
        return StreamMark(state, iterator_state, self._digest)

    def _go_to(self, task: Task, mark: StreamMark) -> Iterator[Any]:
        self._items, self._digest = None, mark.digest
        self.prepare(task, self.worker or 0, -1)
        self._load_state(mark.state)
        items: Any = iter(self.dataset)
        if items is self.dataset:  # Its `__iter__` may have rewound it.
            self._load_state(mark.state)
        elif mark.iterator_state is not None:
            items.load_state_dict(pickle.loads(mark.iterator_state))
        self._items = items
        return cast(Iterator[Any], items)

    def _load_state(self, state: bytes | None) -> None:
        if state is not None:
            self._has_loaded_state = True
            load_state(self.dataset, pickle.loads(state))

    def _forget_state(self) -> None:
        if self._has_loaded_state:
            self._has_loaded_state = False
            forget_loaded_state(self.dataset)

    def _forget_unless_cut(self, task: Task) -> None:
        """Drop a loaded state, unless it is where `batches_per_epoch` cut the last pass short."""
        if task.details.repeat or not self._is_limited:
            self._forget_state()

    def _restart(self) -> Iterator[Any]:
        self._forget_state()
        return cast(Iterator[Any], iter(self.dataset))

    def _reproduces(self, task: Task, mark: StreamMark, rows: RowLoop) -> bool:
        """Whether the task's batch comes as it did before, from the point before it."""
        try:
            items = self._go_to(task, mark)
            if not task.number:
                self._forget_unless_cut(task)
                self._items = RestartedIfEmpty(items, self._restart)
            self._pass_over(task, task.number, rows)
        except Exception:  # If the state is not the cause, the replay will raise it again.
            return False
        return self._items is not None and self._digest == mark.next_digest

    def _replay(self, task: Task, start: StreamStart, rows: RowLoop) -> None:
        """Read the pass again up to the saved point, and raise if its items differ."""
        afresh, first = f"start afresh with set_epoch({task.epoch + 1}).", start.first or FRESH
        done = int(
            first.state is not None and self._reproduces(task._replace(number=0), first, rows)
        )
        if not done:  # A state from before the first item may still show the pass before.
            self._forget_state()
            self._go_to(task, FRESH)
        for number in range(done, start.batches):
            self._pass_over(task, number, rows)
            if self._items is None:
                raise StateError(
                    f"The state is at batch {start.batches:,} of this worker's items, but they now "
                    f"end within batch {number + 1:,}. Use the same data, or {afresh}"
                )
            if not number and first.next_digest not in (None, self._digest):
                break
        if start.digest not in (None, self._digest):
            self._items = None
            cure = "give it" if start.state is None else "keep their generators in its"
            raise StateError(
                f"The dataset does not repeat the items it gave in epoch {task.epoch}, so going on "
                "might lose some and repeat others. Seed its shuffling and augmentation from "
                f"set_epoch, or {cure} state_dict and load_state_dict, or {afresh}"
            )

    def _pass_over(self, task: Task, number: int, rows: RowLoop) -> None:
        """Read batch `number` of the pass, with the draws that it had, and drop it."""
        items = self._items
        assert items is not None
        self.prepare(task, self.worker or 0, number)
        errors, _ = self._draw(rows, len(task.keys), lambda _: self._next(items))
        if errors and inspect.isgenerator(_iterator(items)):
            raise errors[min(errors)]

    def _next(self, items: Iterator[Any]) -> Any:
        item = next(items)
        if self._digest is not None:
            self._digest = digests.extend(self._digest, item, thin_lists=self._has_state)
        return item

    def _draw(
        self, rows: RowLoop, size: int, load: Callable[[int], object]
    ) -> tuple[dict[int, Exception], int]:
        """Load up to `size` items. Returns the errors, and how many rows were tried."""
        errors = rows.each(size, load, self._can_skip(self._items))
        ends = [row for row, error in errors.items() if isinstance(error, StopIteration)]
        if not ends:
            return errors, size
        self._items = None
        return {row: error for row, error in errors.items() if row < ends[0]}, ends[0]

    def _can_skip(self, items: object) -> bool:
        # A generator that has raised is finished, so skipping would cut the epoch short.
        return self.skip and not inspect.isgenerator(_iterator(items))


def _iterator(items: Any) -> Any:
    """What the dataset's `__iter__` returned."""
    return items.items if isinstance(items, RestartedIfEmpty) else items


class RestartedIfEmpty:
    """The items that follow a state which was saved at the end of a pass.

    Some datasets first finish that pass, and so give nothing. Then it calls `iter()` once more.
    """

    def __init__(self, items: Iterator[Any], restart: Callable[[], Iterator[Any]]) -> None:
        self.items = items
        self._restart: Callable[[], Iterator[Any]] | None = restart

    def __iter__(self) -> RestartedIfEmpty:
        return self

    def __next__(self) -> Any:
        restart, self._restart = self._restart, None
        try:
            return next(self.items)
        except StopIteration:
            if restart is None:
                raise
        self.items = restart()
        return next(self.items)
