"""The last stage: `postprocess` for each row, in order, and the resolving of futures."""

import pickle
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from shmring._pipeline.batch import RequestBatch, noted
from shmring._pipeline.requests import Request, RequestQueue
from shmring._pipeline.stats import Counters

_TURN_SECONDS = 0.0005


class Postprocessor:
    """`busy` is held while the user's code runs, callbacks included."""

    def __init__(
        self,
        postprocess: Callable[[Any, Any], Any] | None,
        requests: RequestQueue,
        counters: Counters,
    ) -> None:
        self.busy = threading.Lock()
        self._postprocess, self._requests, self._counters = postprocess, requests, counters

    def run(self, batches: SimpleQueue[RequestBatch | None], made_room: Callable[[], None]) -> None:
        while (batch := batches.get()) is not None:
            # The model's stage has room again. Waking the batcher from its thread would lose it the
            # GIL, so that is done here.
            made_room()
            with self.busy:
                self._answer(batch, batches.empty)
            del batch
            self._counters.finished += 1
            made_room()

    def _answer(self, batch: RequestBatch, caught_up: Callable[[], bool]) -> None:
        requests, counters, postprocess = self._requests, self._counters, self._postprocess
        for request, fault in batch.faults:
            self._fail(request, fault)
        batch.faults = []  # A model's traceback refers to the batch.
        turn_ends = time.monotonic() + _TURN_SECONDS
        for row, entry in enumerate(batch.entries):
            request = entry.request
            if not requests.is_wanted(request):
                continue
            started = time.monotonic()
            try:
                result = batch.value.row(row)
                if postprocess is not None:
                    result = postprocess(result, entry.context and pickle.loads(entry.context))
            except BaseException as error:
                self._fail(request, noted(error, f"by postprocess on {entry.item.name}"))
                continue
            ended = time.monotonic()
            counters.postprocess += ended - started
            request.results[entry.index] = result
            request.missing -= 1
            if not request.missing:
                counters.requests += 1
                counters.latencies.append(ended - request.submitted)
                requests.resolve(request.future, request.results)
            # Python switches threads only every 5 ms, which would delay the model. So give up the
            # GIL now and then, if the model has work and this stage is not behind.
            if ended > turn_ends and counters.dispatched > counters.inferred and caught_up():
                time.sleep(1e-6)
                turn_ends = time.monotonic() + _TURN_SECONDS

    def _fail(self, request: Request, error: Exception) -> None:
        if request.future in self._requests.pending:
            self._requests.mark_failed(request)
            self._counters.failed += 1
            self._requests.resolve(request.future, error)
