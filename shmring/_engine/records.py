"""The three records of a batch: the consumer's, a worker's share of it, and that worker's answer.

A `Task` and a `Result` travel as plain tuples, which pickle several times faster than named ones.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from shmring._batch.header import Header
from shmring._batch.layout import Layout
from shmring._engine.failure import Failure
from shmring._slots.slots import Slot
from shmring.errors import ShmringError

# "end": a stream has no more items. "empty": every row was skipped, or the task was cancelled.
Outcome = Literal["batch", "error", "end", "empty"]

# Ids only grow, so "cancel all below this id" covers every task that exists.
new_task_id = itertools.count(1).__next__


class StreamMark(NamedTuple):
    """A point in a worker's pass over an iterable dataset. Digests let a resume be checked."""

    state: bytes | None  # The dataset's, pickled.
    iterator_state: bytes | None  # If the iterator is another object, with a state too.
    digest: int | None  # Of the items before it. None if one could not be read.
    next_digest: int | None = None  # The same, one batch later.


class StreamReport(NamedTuple):
    """Where a task has left a worker's pass over an iterable dataset."""

    ended: bool
    state: bytes | None  # The dataset's, pickled.
    iterator_state: bytes | None = None  # If the iterator is another object, with a state too.
    digest: int | None = None  # Of the items so far.
    checksum: int | None = None  # Of the worker's first batch.
    # For a dataset with state: the point before this task (None for the pass's first task), and
    # the point at which the pass began.
    earlier: StreamMark | None = None
    first: StreamMark | None = None
    doubts_state: bool = False  # The pass began at a state that did not reproduce a batch.
    # States can be large, so `earlier` and `first` were not sent. `after` fills them in.
    follows_on: bool = False

    def after(self, last: StreamReport | None) -> StreamReport:
        """This report in full, given the same worker's last one."""
        if not self.follows_on or last is None:
            return self
        earlier = StreamMark(last.state, last.iterator_state, last.digest, self.digest)
        return self._replace(earlier=earlier, first=last.first)


class Task(NamedTuple):
    """One worker's share of a batch. Its row `i` is the sample `keys[i]`."""

    id: int
    keys: Sequence[Any]
    epoch: int = 0
    number: int = 0  # Of the batch, in its epoch.
    first_row: int = 0  # The row of the batch at which this share begins.
    details: Any = ()  # What else the front tells its producer: see `Producer.details_type`.


class Result(NamedTuple):
    """The answer to one task."""

    outcome: Outcome
    header: bytes | None = None  # Encoded. A batch that the consumer laid out needs none.
    samples: int = 0
    failure: Failure | None = None
    skipped: dict[int, Failure] | None = None  # By the task's row.
    stream: StreamReport | None = None
    contexts: list[bytes | None] | None = None  # By row: what `preprocess` returned, pickled.
    generator_states: frozenset[int] | None = None  # See `_loader/stored_generators.py`.
    # `TaskRunner` fills in the rest.
    task_id: int = 0
    worker: int = 0
    slot_bytes: int = 0
    slot_kept: bool = False  # The user's code holds on to memory of the slot, or may write to it.
    started: float = 0.0  # `time.monotonic`, which all processes share.
    ended: float = 0.0
    cpu_seconds: float = 0.0
    slowest_seconds: float = 0.0
    slowest_row: int = -1


# These equal `_make`, but cost no Python call. They need a value for every field.
task_from: Callable[[tuple[Any, ...]], Task] = functools.partial(tuple.__new__, Task)
result_from: Callable[[tuple[Any, ...]], Result] = functools.partial(tuple.__new__, Result)


class PendingBatch:
    """The consumer's record of one batch, from `Engine.put` until `Engine.get` returns it.

    Its `tasks` share one slot. Several need a `layout`, whose rows they cover in order. `worker`
    pins them to one worker. With no tasks it only keeps its turn in the order, as the end of an
    epoch or an error does. A front adds what it needs in a subclass.
    """

    # These stay on the class until they are set, which makes the record cheap to create.
    outcome: Outcome | None = None  # None until every task has been answered.
    slot: Slot | None = None
    header: Header | None = None
    value: Any = None  # What the user gets. The output makes it from `slot` and `header`.
    error: Exception | None = None
    samples = 0
    skipped: Sequence[tuple[int, Failure]] = ()  # Each with its row in the batch.
    seed = rank = 0  # With its epoch and number, they fix the draws of `device_transform`.
    cancelled = False
    unanswered = 0
    stuck_seconds = 0.0  # The longest that a worker was seen on one row, if the engine watches.

    def __init__(
        self, tasks: Sequence[Task] = (), layout: Layout | None = None, worker: int | None = None
    ) -> None:
        self.tasks, self.layout, self.worker = tasks, layout, worker
        self.answers: list[tuple[Task, Result]] = []
        self.pickled_tasks: dict[int, bytes] = {}  # By id. They are kept for a task that is redone.

    def fail(self, error: Exception) -> None:
        """Make the user get `error` instead of the batch."""
        if isinstance(error, StopIteration):  # The user's loop would take it for the epoch's end.
            cause, error = error, ShmringError("StopIteration was raised while making a batch.")
            error.__cause__ = cause
        self.outcome, self.error, self.value = "error", error, None

    def try_other_samples(self) -> bool:
        """Every row was skipped. A subclass may set new `tasks` and `layout`, and return True."""
        return False

    def give_up(self, task: Task, rows: list[int], error: Exception) -> list[Task]:
        """`task` keeps killing its worker, last at `rows`. Returns tasks to try instead."""
        self.error = error
        return []

    def fail_row(self, task: Task, row: int, error: Exception) -> list[Task]:
        """That row of `task` is not to be tried again. Returns tasks to try instead of `task`."""
        self.error = error
        return []


def split_rows(count: int, parts: int) -> list[tuple[int, int]]:
    """The first row and the end of each of `parts` nearly equal shares."""
    return list(itertools.pairwise([count * part // parts for part in range(parts + 1)]))


def task_from_message(fields: tuple[Any, ...], details_type: type[tuple[Any, ...]]) -> Task:
    """The task whose fields, and whose details, were sent as plain tuples."""
    return task_from((*fields[:-1], tuple.__new__(details_type, fields[-1])))
