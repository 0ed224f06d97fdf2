"""A batch of requests' items, which one stage at a time holds and passes on, in order."""

import itertools
from collections.abc import Iterable

from shmring._batch.layout import Layout
from shmring._engine.failure import capture
from shmring._engine.records import PendingBatch, Result, Task, new_task_id, split_rows
from shmring._pipeline.requests import Entry, Request
from shmring.errors import ShmringError


class RequestBatch(PendingBatch):
    """Entry `i` is row `i`. `value` is the model's input, and later its output.

    Faults travel with the batch, and the last stage reports them.
    """

    layout: Layout

    def __init__(self, entries: list[Entry], layout: Layout, workers: int) -> None:
        self.entries = entries
        self.faults: list[tuple[Request, Exception]] = []
        self._deadly_rows: dict[int, Exception] = {}
        self.rows = 0  # What the model gets, padding included.
        shares = split_rows(len(entries), max(1, min(workers, len(entries))))
        super().__init__([self._task(first, end) for first, end in shares], layout)

    def give_up(self, task: Task, rows: list[int], error: Exception) -> list[Task]:
        """An item is blamed only once it has killed workers in a task of its own."""
        count = len(task.keys)
        if count == 1:
            return self.fail_row(task, 0, error)
        # Each suspect row gets a task of its own. If none is known, the task is halved.
        edges = {0, count, *rows, *(row + 1 for row in rows)} if rows else {0, count // 2, count}
        return self._parts_of(task, itertools.pairwise(sorted(edges)))

    def fail_row(self, task: Task, row: int, error: Exception) -> list[Task]:
        self._deadly_rows[task.first_row + row] = error
        self.answers.append((task, Result("empty", skipped={row: capture(error, "")})))
        return self._parts_of(task, [(0, row), (row + 1, len(task.keys))])

    def read_answers(self, pad: bool) -> None:
        """Once the workers are done: note the contexts, set failed items aside, and pad."""
        for task, result in self.answers:
            for row, context in enumerate(result.contexts or (), task.first_row):
                self.entries[row].context = context
        if self.skipped:
            failures = {row: why.exception() for row, why in self.skipped} | self._deadly_rows
            self.faults = [(self.entries[row].request, error) for row, error in failures.items()]
            self.entries = [entry for row, entry in enumerate(self.entries) if row not in failures]
        self.rows = self.layout.rows if pad else len(self.entries)
        if pad and self.slot is not None:
            self.header = self.layout.header
            memory = self.slot.memory(self.header.nbytes)
            for spec in self.header.arrays:  # The spare rows still show other requests' items.
                first_spare = spec.offset + spec.first_rows(len(self.entries)).nbytes
                memory[first_spare : spec.offset + spec.nbytes] = 0

    def fail_requests(self, error: Exception) -> None:
        requests = dict.fromkeys(entry.request for entry in self.entries)
        self.faults += [(request, error) for request in requests]
        self.entries, self.value, self.error = [], None, None

    def _parts_of(self, task: Task, shares: Iterable[tuple[int, int]]) -> list[Task]:
        offset = task.first_row
        parts = [self._task(offset + first, offset + end) for first, end in shares if first < end]
        self.tasks = [*self.tasks, *parts]
        return parts

    def _task(self, first: int, end: int) -> Task:
        keys = [tuple(entry.item) for entry in self.entries[first:end]]
        return Task(new_task_id(), keys, first_row=first)


def noted(error: BaseException, where: str) -> Exception:
    """`error` as a future can carry it, with a note that says where it was raised."""
    # A StopIteration would end the caller's loop, and a SystemExit its thread.
    if not isinstance(error, Exception) or isinstance(error, StopIteration):
        cause, error = error, ShmringError(f"{error!r} was raised {where}.")
        error.__cause__ = cause
    else:
        notes, note = getattr(error, "__notes__", []), f"Raised {where}."
        # Some code raises one exception object again and again.
        vars(error)["__notes__"] = [*(n for n in notes if not str(n).startswith(note[:20])), note]
    return error
