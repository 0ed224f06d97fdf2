"""The second stage on a GPU. Batch k+1 is copied in and batch k-1 out while batch k runs.

All of a pipeline's CUDA calls are made on this stage's thread, so none can disturb a model that
captures a graph.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

from shmring._engine.producer import Output, Take
from shmring._engine.records import PendingBatch
from shmring._output.backend import Backend
from shmring._output.round_trip import ModelStreams, RoundTrip
from shmring._output.transfer import COPIES_IN_FLIGHT, TransferQueue
from shmring._pipeline.batch import RequestBatch
from shmring._pipeline.inference import Batches, HandOn, Inference
from shmring._pipeline.outputs import OutputChecker
from shmring._pipeline.requests import RequestQueue
from shmring._pipeline.stats import Counters


class _Trip(RoundTrip):
    """If its batch has failed or is not wanted, it has no slot, and is only passed on in order."""

    batch: RequestBatch


class _TripOutput(Output):
    """Makes a batch's value a `_Trip`, which calls no CUDA."""

    def next(self, take: Take) -> PendingBatch | None:
        batch = take(False)
        if batch is not None and batch.slot is not None:
            batch.value = _Trip(batch)
        return batch

    def release(self, trip: _Trip) -> None:
        trip.release_slot(self._ring)


class GpuInference(Inference):
    output: _TripOutput

    def __init__(
        self,
        model: Callable[[Any], Any],
        checker: OutputChecker,
        backend: Backend,
        pinning: str,
        requests: RequestQueue,
        counters: Counters,
    ) -> None:
        super().__init__(model, checker, requests, counters)
        self.output, self._streams = _TripOutput(), ModelStreams(backend, pinning)

    @property
    def pinning(self) -> str | None:
        return self._streams.pinning

    def start(self) -> None:
        self._streams.start()

    def run(self, batches: Batches, hand_on: HandOn) -> None:
        waiting, running, more = TransferQueue[_Trip](), deque[_Trip](), True
        try:
            while more or waiting or running:
                # Take all that has come, and sleep for more only when there is nothing to do.
                while more and not ((waiting or running) and batches.empty()):
                    if (batch := batches.get()) is None:
                        more = False
                    else:
                        waiting.append(self._prepare(batch))
                    del batch
                for trip in waiting.due():
                    self._step(trip, self._streams.send)
                can_launch = waiting and len(running) < COPIES_IN_FLIGHT
                if running and (not can_launch or self._is_done(running[0])):
                    self._step(running[0], self._collect)
                    hand_on(running.popleft().batch)
                elif waiting:
                    running.append(waiting.popleft())
                    with self.busy:
                        self._step(running[-1], self._launch)
        finally:
            self._streams.close()

    def _prepare(self, batch: RequestBatch) -> _Trip:
        trip: _Trip = batch.value or _Trip(batch)
        batch.value = None
        if trip.slot is not None and self._keep_if_wanted(batch):
            with self._failing_on_error(batch):
                self._streams.prepare(trip)
        if not batch.entries:
            self.output.release(trip)
        return trip

    def _step(self, trip: _Trip, step: Callable[[_Trip], None]) -> None:
        if trip.slot is not None:
            with self._failing_on_error(trip.batch):
                step(trip)
            if not trip.batch.entries:
                self._streams.abandon(trip)
                self.output.release(trip)

    def _launch(self, trip: _Trip) -> None:
        def model(model_input: Any) -> list[Any]:
            trip.batch.value = output = self._call_model(trip.batch, model_input)
            arrays, output.arrays = output.arrays, []
            return arrays

        if self._keep_if_wanted(trip.batch):
            self._streams.run(trip, model)

    def _is_done(self, trip: _Trip) -> bool:
        try:
            return trip.slot is None or self._streams.done(trip)
        except RuntimeError:
            return True  # Collecting raises it again, for the batch's requests.

    def _collect(self, trip: _Trip) -> None:
        trip.batch.value.arrays, model_seconds, copy_seconds = self._streams.collect(trip)
        self._counters.model += model_seconds
        self._counters.copy += copy_seconds
        self.output.release(trip)
