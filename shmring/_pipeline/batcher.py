"""The first stage: makes batches of waiting items, and sees them through the engine.

Its thread is the only one that calls the engine. It resolves no future and, given workers, runs
none of the user's code, so nothing but the later stages' backlog can hold it up.
"""

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from shmring._batch.layout import Layout
from shmring._engine.engine import SHORT_GRACE_SECONDS
from shmring._engine.polled import PolledEngine
from shmring._pipeline.batch import RequestBatch, noted
from shmring._pipeline.requests import RequestQueue
from shmring._pipeline.stats import Counters

# Sleeps are rounded up to this, so it is subtracted to stay within `max_wait`.
_TICK = 0.001

# Once one item has taken this long, its batch no longer holds up other callers' batches.
_STUCK_SECONDS = 1.0
_MOST_SET_ASIDE = 32


@dataclass(frozen=True)
class Batching:
    layout: Layout  # Always of a full batch, so that slots never grow and fields never move.
    workers: int
    max_wait: float
    pad: bool
    at_model: int  # The most batches with the model's stage.

    @property
    def downstream(self) -> int:
        """The most batches with the two later stages together."""
        return self.at_model + 2

    @property
    def window(self) -> int:
        """Batches with the workers, or ready for the model."""
        return max(3, math.ceil(2 * self.workers / self.layout.rows))


class Batcher:
    """`hand_on` passes a batch to the model's stage."""

    def __init__(
        self,
        engine: PolledEngine,
        requests: RequestQueue,
        batching: Batching,
        counters: Counters,
        hand_on: Callable[[RequestBatch], None],
    ) -> None:
        self._engine, self._requests, self._batching = engine, requests, batching
        self._counters, self._hand_on = counters, hand_on
        self._batches: deque[RequestBatch] = deque()  # Those in the engine, oldest first.
        self._set_aside = 0  # Of those, the stuck ones and the ones that must stay behind them.

    def has_work(self) -> bool:
        return bool(self._batches or self._requests.entries)

    def run(self) -> None:
        """A step for `Engine.run`. It lasts until the queue has stopped, or has been drained."""
        try:
            while self._requests.state != "stopped":
                # A death's warning is raised, where filters say so, after the engine has recovered.
                with contextlib.suppress(RuntimeWarning):
                    while self._model_has_room() and (batch := self._next_ready()):
                        self._deliver(batch)
                    seconds = self._start_due_batches()
                    if self._is_drained():
                        return
                    self._engine.poll(seconds)
        finally:
            if self._batches:  # Their requests are over, so end the workers quickly.
                self._engine.restart(grace=SHORT_GRACE_SECONDS)

    def _is_drained(self) -> bool:
        if self._requests.state == "open":
            return False
        with self._requests.lock:  # A submitter may be just past its check of the state.
            return not (self.has_work() and self._requests.pending)

    def _model_has_room(self) -> bool:
        counters = self._counters
        return (
            counters.dispatched - counters.inferred < self._batching.at_model
            and counters.dispatched - counters.finished < self._batching.downstream
        )

    def _start_due_batches(self) -> float:
        """Returns the seconds until the next one is due."""
        requests, counters, batching = self._requests, self._counters, self._batching
        while True:
            if requests.has_unwanted:
                requests.drop_unwanted()
            if not requests.entries or not self._window_has_room():
                return math.inf
            if len(requests.entries) < batching.layout.rows and requests.can_grow():
                # With a batch already waiting for the model, a short one would only wait too.
                if counters.dispatched - counters.inferred > 1:
                    return math.inf
                oldest = requests.entries[0].request.submitted
                left = oldest + batching.max_wait - _TICK - time.monotonic()
                if left > 0 and oldest > requests.flushed_at:
                    return left
            self._batches.append(RequestBatch(requests.take(), batching.layout, batching.workers))
            self._engine.put(self._batches[-1])

    def _next_ready(self) -> RequestBatch | None:
        """Batches go in order, apart from those that are set aside."""
        self._set_aside = 0
        held_up: set[object] = set()  # The requests and streams that must wait, to stay in order.
        for batch in self._batches:
            if batch.outcome is not None and not held_up:
                return batch
            if batch.outcome is None and batch.stuck_seconds < _STUCK_SECONDS:
                return None
            wanted = (e.request for e in batch.entries if self._requests.is_wanted(e.request))
            sequences = {request.sequence for request in wanted}
            if batch.outcome is not None and not sequences & held_up:
                return batch
            held_up |= sequences
            self._set_aside += 1
        return None

    def _window_has_room(self) -> bool:
        return len(self._batches) - min(self._set_aside, _MOST_SET_ASIDE) < self._batching.window

    def _deliver(self, batch: RequestBatch) -> None:
        """Hand on a batch that the workers have finished."""
        self._batches.remove(batch)
        self._engine.put_first(batch)
        for entry in batch.entries:
            self._requests.arena.free(entry.blocks)
        for _, result in batch.answers:
            self._counters.preprocess += result.ended - result.started
        batch.read_answers(self._batching.pad)
        had_rows = batch.outcome == "batch"
        taken = self._engine.get()  # It makes the batch's value, which is the model's input.
        assert taken is batch
        if (error := batch.error) is not None:
            where = "while the model's input was made"
            batch.fail_requests(noted(error, where) if had_rows else error)
        for request, _ in batch.faults:
            self._requests.mark_failed(request)
        self._counters.dispatched += 1
        self._hand_on(batch)
