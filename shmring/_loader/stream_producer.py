"""What a worker does with an iterable dataset. Each task takes the next items of one pass."""

import contextlib

from shmring._batch.header import decode_header
from shmring._batch.writer import SlotWriter
from shmring._engine.records import Result, StreamMark, StreamReport, Task
from shmring._engine.rows import RowLoop
from shmring._loader.loaded_states import state_is_known_to_lose_items
from shmring._loader.producers import AddSample
from shmring._loader.state import ShardProgress
from shmring._loader.stream_reader import FRESH, RestartedIfEmpty, StreamReader
from shmring._loader.tasks import StreamDetails, StreamStart


class StreamProducer(StreamReader):
    repeatable = False
    details_type = StreamDetails
    _latest = FRESH  # Where the pass stands.
    _last_batch: tuple[Task, StreamMark] | None = None  # With the point before it.
    _has_tried_cut = False

    def load(self, task: Task, writer: SlotWriter, rows: RowLoop) -> Result:
        doubts_state = False
        if (start := task.details.start) is not None:
            doubts_state = self._is_doubtful_cut(task, start, rows)
            self._begin(task, start, rows)
        items, size = self._items, len(task.keys)
        if items is None:
            return Result("end")
        self.prepare(task, self.worker or 0, task.number)

        def load_samples(add: AddSample) -> Result:
            errors, count = self._draw(rows, size, lambda row: add(row, self._next(items)))
            if count < size and self.drop_last and not errors:
                count = 0
            return self.result_of_rows(task, count, errors, self._can_skip(items))

        try:
            result = self.collate(task, writer, rows, load_samples)
        except Exception as error:  # The items are consumed all the same, which the report says.
            result = Result("error", failure=self.capture(error, task, None))
        checksum = None
        if self.workers > 1 and not task.number and result.header is not None:
            checksum = decode_header(result.header).checksum(writer.memory())
        before, self._latest = self._latest, self._mark(items)
        report = StreamReport(self._items is None, *self._latest[:3], checksum)
        if self._has_state:
            before = before._replace(next_digest=self._digest)
            self._last_batch = task, before
            if start is None:
                report = report._replace(follows_on=True)
            else:
                earlier, first = (before, start.first) if task.number else (None, before)
                report = report._replace(earlier=earlier, first=first, doubts_state=doubts_state)
        return result._replace(stream=report)

    def for_new_worker(self, task: Task, last: StreamReport | None) -> Task | None:
        start = task.details.start
        if start is None:
            if last is None:  # No task of this pass got as far as a state.
                return None
            start = start_after(task.number, last)
        elif last is not None and start.state is None:
            # The dead worker's last pass ended early. Its dataset might have gone on from there or
            # started afresh, and a new worker cannot tell which.
            if not last.ended:
                return None
            start = StreamStart(0, last.state)
        return task._replace(details=task.details._replace(start=start))

    def describe(self, task: Task, row: int | None) -> str:
        if row is None:
            return f"items {task.keys[0]} to {task.keys[-1]} of the iterator"
        return f"item {task.keys[row]} of the iterator"

    def _is_doubtful_cut(self, task: Task, start: StreamStart, rows: RowLoop) -> bool:
        """Whether `batches_per_epoch` cut the last pass short, and its state proves unreliable.

        This is checked once, by loading the state before the last batch and reading that again.
        """
        was_cut = self._is_limited and self._items is not None
        begins_there = start.state is not None and not start.batches
        # In the first epoch of a run, the dataset may no longer be set to the epoch of that pass.
        begins_run = task.epoch == task.details.first_epoch
        if not (was_cut and begins_there) or self._has_tried_cut or begins_run:
            return False
        self._has_tried_cut = True
        return self._last_batch is not None and not self._reproduces(*self._last_batch, rows)

    def _begin(self, task: Task, start: StreamStart, rows: RowLoop) -> None:
        self._items, self._digest = None, 0
        self._latest = StreamMark(start.state, start.iterator_state, start.digest)
        self._forget_state()
        if not start.batches:
            self._begin_pass(task, start.state)
        elif start.ended:
            self.prepare(task, self.worker or 0, -1)
            self._load_state(start.state)
        elif start.state is not None and start.digest is None:
            self._go_to(task, self._latest)  # The consumer warns that it cannot be checked.
        elif (
            start.earlier is None
            or state_is_known_to_lose_items(self.dataset)
            or not self._reproduces(task._replace(number=start.batches - 1), start.earlier, rows)
        ):
            self._replay(task, start, rows)

    def _begin_pass(self, task: Task, state: bytes | None) -> None:
        """`state` is from the end of the pass before."""
        epochs, first_epoch = self.epochs, task.details.first_epoch
        opens_epoch = not task.details.repeat
        if state is not None and opens_epoch:
            # The state may include the epoch, so load it under the old epoch, then set the new one.
            if task.epoch > first_epoch and epochs.latest != task.epoch:
                epochs.advance(self.seed, first_epoch, task.epoch - 1)
            self._load_state(state)
            epochs.advance(self.seed, first_epoch, task.epoch, again=True)
        self.prepare(task, self.worker or 0, -1)
        if not opens_epoch:
            self._load_state(state)
        self._forget_unless_cut(task)
        items = iter(self.dataset)
        self._items = items if state is None else RestartedIfEmpty(items, self._restart)
        self._latest = FRESH
        if state is not None and not (opens_epoch and epochs.applies):
            self._latest = StreamMark(state, None, 0)  # `state_dict` may not show it until a read.
        else:
            with contextlib.suppress(Exception):  # It may have no state before its first item.
                self._latest = self._mark(items)


def start_after(batches: int, last: StreamReport | ShardProgress) -> StreamStart:
    """The start for a worker that has given `batches` and then stood at `last`."""
    mark = last.state, last.iterator_state, last.digest
    return StreamStart(batches, *mark, last.ended, last.earlier, last.first)
