"""Requests, and the bounded queue in which their items wait for a batch.

A future is in `RequestQueue.pending` from its admission until it is done, and can be cancelled all
that time. The queue's lock is never held during a wait, nor while the user's callbacks run.
"""

import contextlib
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import InvalidStateError
from queue import Empty, SimpleQueue
from typing import Any, Literal

from shmring._os import cpython
from shmring._pipeline import items
from shmring._pipeline.future import RequestFuture
from shmring._pipeline.inputs import CLOSED, InputArena
from shmring._slots.arena import Block
from shmring.errors import BatchError, ShmringError

# "draining" admits nothing, and finishes what it has. "stopped" finishes nothing.
State = Literal["open", "draining", "stopped"]


class Request:
    """`failed` is set by the first stage that knows, so that the others skip its items."""

    def __init__(self, future: RequestFuture, stream: object) -> None:
        self.future = future
        # Items with the same `sequence` always reach the model in order.
        self.sequence = future if stream is None else stream
        self.submitted = time.monotonic()
        self.results: list[Any] = []
        self.missing = 0
        self.admitted = self.failed = False


class Entry:
    """One item of a request, with its blocks in the arena."""

    item: items.Item
    context: bytes | None = None  # What `preprocess` returned, pickled.

    def __init__(self, request: Request, index: int) -> None:
        self.request, self.index = request, index
        self.blocks: list[Block] = []


class RequestQueue:
    """Any thread submits; the batcher alone takes. `wake` ends the batcher's sleep."""

    def __init__(self, batch_size: int, max_queue: int, wake: Callable[[], None]) -> None:
        self.state: State = "open"
        self.lock = cpython.ThreadLock()
        self.arena = InputArena(self.lock)
        self.pending: dict[RequestFuture, Request] = {}
        self.entries: deque[Entry] = deque()
        self.own_threads: set[threading.Thread] = set()
        self.has_unwanted = False  # `entries` may hold items of failed or cancelled requests.
        self.flushed_at = 0.0  # Requests submitted by then do not wait for `max_wait`.
        self._batch_size, self._limit, self._wake = batch_size, max_queue, wake
        self._refusal = CLOSED
        # Requests that wait for room, oldest first, each under the queue that wakes its submitter.
        self._blocked: dict[SimpleQueue[None], list[Entry]] = {}

    def submit(
        self, values: Iterable[Any], timeout: float | None, stream: object = None, first: int = 0
    ) -> RequestFuture:
        """The requests of one `map` share a `stream`, and `first` numbers their items."""
        self.require_open()
        if self.lock.held_here():
            raise ShmringError("A signal handler cannot submit while it interrupts another submit.")
        return self._submit(values, timeout, stream, first)

    def require_open(self) -> None:
        if self.state != "open":
            raise ShmringError(self._refusal)

    def shut(self, state: State, refusal: str = CLOSED) -> None:
        """Admit no more. It takes no lock, so a signal handler or a finalizer may call it."""
        if self.state == "open":
            self._refusal = refusal
        if self.state != "stopped":
            self.state = state
        for wakeup in self._blocked.copy():
            wakeup.put(None)
        self._wake()

    def is_wanted(self, request: Request) -> bool:
        return not request.failed and request.future in self.pending

    def mark_failed(self, request: Request) -> None:
        request.failed = self.has_unwanted = True

    def flush(self) -> None:
        """Have what waits now go without waiting for `max_wait`."""
        self.flushed_at = time.monotonic()
        self._wake()

    def can_grow(self) -> bool:
        """Whether more items can come in, so that waiting for them has a point."""
        return self.state == "open" and not self._blocked and len(self.entries) < self._limit

    def take(self) -> list[Entry]:
        """The oldest items, up to a batch."""
        with self.lock:
            count = min(self._batch_size, len(self.entries))
            taken = [self.entries.popleft() for _ in range(count)]
            self._admit_blocked()
        return taken

    def drop_unwanted(self) -> None:
        with self.lock:
            self.has_unwanted = False
            for _ in range(len(self.entries)):
                entry = self.entries.popleft()
                if self.is_wanted(entry.request):
                    self.entries.append(entry)
                else:
                    self.arena.free(entry.blocks)
            self._admit_blocked()

    def resolve(self, future: RequestFuture, outcome: list[Any] | BaseException) -> None:
        if self.pending.pop(future, None) is not None:
            future.without_blocking(functools.partial(_set_outcome, future, outcome))

    def fail_all(self, error: Exception) -> None:
        """Once the queue is shut, so that no future is left waiting."""
        with self.lock:  # A submitter may be just past its check of the state.
            self.entries.clear()
        for future in self.pending.copy():
            self.resolve(future, error)

    def _submit(
        self, values: Iterable[Any], timeout: float | None, stream: object, first: int
    ) -> RequestFuture:
        future = RequestFuture(self.own_threads)
        request, entries = Request(future, stream), list[Entry]()
        wakeup: SimpleQueue[None] = SimpleQueue()
        try:
            # Each is packed before the next is drawn: an iterator may reuse one buffer.
            for index, value in enumerate(values):
                entries.append(entry := Entry(request, index))
                name = items.name_of(
                    value, first + index, "request" if stream is None else "stream"
                )
                try:
                    entry.item = items.pack(value, name, self.arena, entry.blocks)
                except Exception as error:
                    self.require_open()
                    future.set_exception(_unsendable(name, error))
                    return future
            if not entries:
                future.set_result([])
                return future
            request.results, request.missing = [None] * len(entries), len(entries)
            future.add_done_callback(self._forget_if_cancelled)
            self._admit_or_wait(entries, wakeup, timeout)
        finally:
            if not request.admitted:
                self._withdraw(request, entries, wakeup)
        if not request.admitted:
            self.require_open()
            raise TimeoutError(
                f"The queue had no room for {len(entries)} more items within {timeout} seconds: "
                f"{len(self.entries)} wait, and max_queue={self._limit}. "
                "Submit more slowly, or raise timeout or max_queue."
            )
        return future

    def _admit_or_wait(
        self, entries: list[Entry], wakeup: SimpleQueue[None], timeout: float | None
    ) -> None:
        with self.lock:
            self.require_open()
            before = len(self.entries)
            has_room = not self._blocked and self._fits(entries)
            # The pipeline's own threads empty the queue, so waiting for room would deadlock them.
            if must_wait := not has_room and threading.current_thread() not in self.own_threads:
                self._blocked[wakeup] = entries
            else:
                self._admit(entries)
            fills_a_batch = before < min(self._batch_size, self._limit) <= len(self.entries)
        if must_wait or fills_a_batch or not before:
            self._wake()
        if must_wait and self.state == "open":
            with contextlib.suppress(Empty):
                wakeup.get(timeout=timeout)

    def _withdraw(self, request: Request, entries: list[Entry], wakeup: SimpleQueue[None]) -> None:
        with self.lock:
            was_blocked = self._blocked.pop(wakeup, None) is not None
            if not request.admitted:
                for entry in entries:
                    self.arena.free(entry.blocks)
        if was_blocked:
            self.has_unwanted = True  # The batcher then admits those behind it, if they fit.
            self._wake()

    def _fits(self, entries: list[Entry]) -> bool:
        # A request longer than the queue goes in alone.
        return not self.entries or len(self.entries) + len(entries) <= self._limit

    def _admit(self, entries: list[Entry]) -> None:
        request = entries[0].request
        request.admitted = True
        self.pending[request.future] = request
        self.entries += entries

    def _admit_blocked(self) -> None:
        while self._blocked and self.state == "open":
            wakeup, entries = next(iter(self._blocked.items()))
            if not self._fits(entries):
                return
            self._admit(self._blocked.pop(wakeup))
            wakeup.put(None)

    def _forget_if_cancelled(self, future: Any) -> None:
        # The garbage collector can bring us here on any thread, so this takes no lock of ours.
        if future.cancelled() and self.pending.pop(future, None) is not None:
            future.announce_cancelled()
            self.has_unwanted = True
            self._wake()


def _set_outcome(future: RequestFuture, outcome: list[Any] | BaseException) -> None:
    try:
        if isinstance(outcome, list):
            future.set_result(outcome)
        else:
            future.set_exception(outcome)
    except InvalidStateError:  # It was cancelled just now, or the user has resolved it.
        if future.cancelled():
            future.announce_cancelled()
    except SystemExit, KeyboardInterrupt:
        pass  # A future lets these through from a callback.


def _unsendable(name: str, error: Exception) -> Exception:
    if isinstance(error, MemoryError):
        return error
    result = BatchError(
        f"The pipeline cannot send {name} to a worker: {error}. "
        "Submit paths, bytes, arrays or other picklable values."
    )
    result.__cause__ = error
    return result
