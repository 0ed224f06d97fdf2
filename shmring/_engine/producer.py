"""What a front gives the engine: a producer for the workers, an output, and settings."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from shmring._batch.writer import SlotWriter
from shmring._engine.failure import Failure, capture
from shmring._engine.meter import Meter
from shmring._engine.records import PendingBatch, Result, StreamReport, Task
from shmring._engine.rows import RowLoop
from shmring._slots.slots import Slots

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 200


@dataclass(frozen=True)
class Settings:
    """How the engine schedules batches. What a worker's process is like, its `Producer` says."""

    workers: int  # With none, tasks run in the consumer while it waits.
    window: int  # Batches in flight. With 0, one is drawn only when it is waited for.
    # The window may grow if batches are made "whole" by one worker, or "split" among several.
    growth: Literal["whole", "split"] | None = None
    imitated_workers: int = 0  # Off Linux, the engine moves `workers` here.
    threads: int = 1
    in_order: bool = True
    timeout: float = 0
    timeout_per_arrival: bool = False  # Any batch that arrives, even early, restarts the timeout.
    # If it is set, tasks that wait behind a slow row go to other workers, and a worker that has
    # spent this long on one row is replaced. It may be infinite.
    row_timeout: float | None = None
    max_restarts: int = 0  # With none, a death breaks the engine until its next `restart`.
    start_method: str | None = None
    slot_bytes: int = 0


class Producer:
    """The code that turns a task into a batch in a slot. Each worker has its own copy."""

    worker: int | None = None  # None in the consumer.
    repeatable = True  # A task that was cut short can be run again as it is.
    may_share_dataset = False  # A lone imitated worker can use the consumer's copy.
    details_type: type[tuple[Any, ...]] = tuple  # The NamedTuple in its tasks' `details`.
    # What differs at each start of the workers. It is pickled apart, so the template can be reused.
    seeds: Any = None

    # How its workers' processes are set up:
    pickles_like_torch = False  # Workers get the script's globals and arrays as torch's would.
    avoids_forking_jax = True  # They are spawned if JAX is running, unless `start_method` is set.
    names_workers = True  # Otherwise multiprocessing names and numbers them.
    caps_blas = True  # BLAS and OpenMP get one thread.
    kept_sockets: frozenset[int] | None = None  # By inode. If it is set, they close all others.

    def start(self) -> None:
        """Runs once in each worker, or in the consumer when there are no workers."""

    def run(self, task: Task, writer: SlotWriter, rows: RowLoop) -> Result:
        """Write the task's rows to the slot. If it raises, the user gets that exception."""
        raise NotImplementedError

    def stop(self) -> None:
        """Runs once after the last task, unless the worker is killed."""

    def for_new_worker(self, task: Task, last: StreamReport | None) -> Task | None:
        """In the consumer: `task`, adapted for a worker that replaces a dead one.

        `last` is the dead one's latest report. None means that a new worker cannot go on.
        """
        return task

    def can_overlap(self, task: Task) -> bool:
        """Whether `task` may run beside others, on another thread. See `RowThreads`."""
        return False

    def describe(self, task: Task, row: int | None) -> str:
        """Name one of the task's samples in a message, or with None all of them."""
        if row is None:
            return f"batch {task.number} (samples {_short.repr(list(task.keys))})"
        key: Any = task.keys[row]
        return f"sample {_short.repr(key.item() if getattr(key, 'ndim', 1) == 0 else key)}"

    def describe_timeout(self, seconds: float) -> str:
        return f"The loader timed out after {seconds} seconds without a batch."

    def describe_fatal_death(self, pid: int, details: str) -> str:
        return details

    @property
    def process_name(self) -> str:
        return "the consumer" if self.worker is None else f"worker {self.worker}"

    def capture(self, error: BaseException, task: Task, row: int | None) -> Failure:
        return capture(error, f"by {self.describe(task, row)} in {self.process_name}")

    def result_of_rows(
        self, task: Task, count: int, errors: dict[int, Exception], skip: bool
    ) -> Result:
        """The result, as yet without a header, for `count` rows of which `errors` raised."""
        if not errors:
            return Result("batch" if count else "end", None, count)
        rows = list(errors) if skip else [min(errors)]
        failures = {row: self.capture(errors[row], task, row) for row in rows}
        errors.clear()  # Their tracebacks refer to it, and hold samples.
        if not skip:
            return Result("error", failure=failures[rows[0]])
        samples = count - len(failures)
        return Result("batch" if samples else "empty", None, samples, skipped=failures)


# `take(block)` gives the next batch. Without `block`, it gives None if that batch is unfinished.
Take = Callable[[bool], PendingBatch | None]


class Output:
    """The stage that turns a ready slot into the batch that the user gets."""

    pinning: str | None = None  # The mode in use, once it is known.

    def attach(self, ring: Slots, meter: Meter) -> None:
        self._ring, self._meter = ring, meter

    def next(self, take: Take) -> PendingBatch | None:
        """The next batch with its `value`, or None if there is none.

        The slot of a batch that was taken is the output's to lease or release. A fault in making
        the value becomes the batch's error, so that it is raised in its turn and the order goes on.
        """
        raise NotImplementedError

    def reset(self) -> None:
        """Drop what was taken ahead, wait for copies under way, and release their slots."""

    def close(self) -> None:
        """Reset, and give up all that was pinned. The ring's memory is freed afterwards."""
