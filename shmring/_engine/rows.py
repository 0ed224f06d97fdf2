"""The loop over a task's rows, on the worker's own thread or on its row threads."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from queue import SimpleQueue

from shmring._engine.status import CANCELLED_BELOW, CURRENT_TASK, THREADS, UNDER_WAY


class Cancelled(BaseException):
    """Nobody wants this task's batch any more."""


class RowThreads:
    """A worker's threads, which draw rows from the oldest task that has any left.

    So no thread idles while another finishes the last row of a batch. For that, several tasks are
    in `Producer.run` at once, each on a thread of its own. A task's thread runs only while it holds
    the lock `turn`, and releases that while its rows load. So only samples load in parallel: the
    rest of the producer's code, and the sending of the result, run for one task at a time.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self.turn = threading.Lock()
        self._calls: SimpleQueue[Callable[[int], None] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._main_calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def call(self, function: Callable[[int], None], times: int) -> None:
        """Have `times` threads call `function` with their status cell, as they become free."""
        while len(self._threads) < self.count:
            cell = THREADS + 2 * len(self._threads)
            thread = threading.Thread(None, self._serve, "shmring-row", (cell,), daemon=True)
            thread.start()
            self._threads.append(thread)
        for _ in range(times):
            self._calls.put(function)

    def on_main_thread[T](self, function: Callable[[], T]) -> T:
        """Have the worker's main thread call it. What `worker_init_fn` opened may need that."""
        outcome: Future[T] = Future()

        def call() -> None:
            try:
                outcome.set_result(function())
            except BaseException as error:
                outcome.set_exception(error)

        self._main_calls.put(call)
        return outcome.result()

    def serve_main_calls(self) -> None:
        """On the worker's main thread, until `close`."""
        while function := self._main_calls.get():
            function()
            del function

    def close(self, wait: bool = True) -> None:
        for _ in range(self.count + 1):  # One more, in case an interrupt left a thread unlisted.
            self._calls.put(None)
        if wait:
            for thread in self._threads:
                thread.join()
        self._main_calls.put(None)

    def _serve(self, cell: int) -> None:
        while function := self._calls.get():
            function(cell)
            del function  # It holds the batch's samples and its slot.


class RowLoop:
    """Loads one task's rows, noting in the status block which row each thread is on.

    `serial` counts the tasks that the worker has received. With `overlapped`, the caller holds the
    threads' `turn`.
    """

    def __init__(
        self,
        status: memoryview,
        task_id: int,
        serial: int = 0,
        threads: RowThreads | None = None,
        overlapped: bool = False,
    ) -> None:
        self.overlapped = overlapped
        self.slowest = (0.0, -1)  # Seconds and row.
        self.threads_may_write = False  # It stays set if an interrupt ends the wait for them.
        self._status, self._task_id, self._serial, self._threads = status, task_id, serial, threads

    def each(
        self, count: int, load: Callable[[int], object], go_on: bool = False
    ) -> dict[int, Exception]:
        """Call `load(row)` for `count` rows, and return the exceptions by row.

        Unless `go_on`, no row is begun after a failure, and the lowest failing row is among
        those returned.
        """
        errors: dict[int, Exception] = {}
        if self._threads is not None and (count > 1 or (count and self.overlapped)):
            self._load_on_threads(self._threads, count, load, go_on, errors)
        else:
            self._load(THREADS, iter(range(count)), load, go_on, errors)
        return errors

    def on_main_thread[T](self, function: Callable[[], T]) -> T:
        """For the user's code other than samples, which never runs on another thread."""
        if self.overlapped and self._threads is not None:
            return self._threads.on_main_thread(function)
        return function()

    def _load_on_threads(
        self,
        threads: RowThreads,
        count: int,
        load: Callable[[int], object],
        go_on: bool,
        errors: dict[int, Exception],
    ) -> None:
        status, rows, sharers = self._status, iter(range(count)), min(threads.count, count)
        finished = itertools.count(1)
        fatal: list[BaseException] = []
        all_finished: SimpleQueue[None] = SimpleQueue()

        def load_and_report(row: int) -> None:
            if row == count - 1:
                status[UNDER_WAY] = max(status[UNDER_WAY], self._serial)
            load(row)

        def share(cell: int) -> None:
            try:
                self._load(cell, rows, load_and_report, go_on, errors)
            except BaseException as error:
                fatal.append(error)
            if next(finished) == sharers:
                all_finished.put(None)

        self.threads_may_write = True
        try:
            threads.call(share, sharers)
            if self.overlapped:
                status[CURRENT_TASK] = 0
                threads.turn.release()
            all_finished.get()
        finally:
            deque(rows, maxlen=0)  # After an interrupt, no further row is begun.
        self.threads_may_write = False
        if self.overlapped:
            threads.turn.acquire()
            status[CURRENT_TASK] = self._task_id
        if fatal:
            raise fatal.pop()

    def _load(
        self,
        cell: int,
        rows: Iterator[int],
        load: Callable[[int], object],
        go_on: bool,
        errors: dict[int, Exception],
    ) -> None:
        status, task_id, clock = self._status, self._task_id, time.monotonic
        row_cell, longest, slowest_row = cell + 1, 0.0, -1
        before = clock()
        for row in rows:
            if status[CANCELLED_BELOW] > task_id:
                status[cell] = 0
                raise Cancelled
            status[row_cell] = row
            if slowest_row < 0:  # This thread's first row.
                status[cell], slowest_row = task_id, row
            try:
                load(row)
            except Exception as error:
                errors[row] = error
            now = clock()
            if now - before > longest:
                longest, slowest_row = now - before, row
            before = now
            if errors and not go_on:
                break
        status[cell] = 0
        if longest > self.slowest[0]:
            self.slowest = (longest, slowest_row)
