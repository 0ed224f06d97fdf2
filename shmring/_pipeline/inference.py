"""The second stage: the model, on one thread, with batches in order.

Its output is copied before it runs again, since it may be a view of the slot or a buffer that the
model reuses. The later stage and the caller see only that copy.
"""

import contextlib
import importlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any

from shmring._batch.tensors import host_copy
from shmring._engine.producer import Output, Take
from shmring._engine.records import PendingBatch
from shmring._output.host import ArrayKind, HostOutput
from shmring._pipeline.batch import RequestBatch, noted
from shmring._pipeline.outputs import ModelOutput, OutputChecker
from shmring._pipeline.requests import RequestQueue
from shmring._pipeline.stats import Counters

Batches = SimpleQueue[RequestBatch | None]  # None comes last.
HandOn = Callable[[RequestBatch], None]


class Inference:
    """The base of the stage. `output` is for the engine, and makes each batch's `value`."""

    output: Output

    def __init__(
        self,
        model: Callable[[Any], Any],
        checker: OutputChecker,
        requests: RequestQueue,
        counters: Counters,
    ) -> None:
        self.busy = threading.Lock()  # Held while the user's code runs.
        self._model, self._checker = model, checker
        self._requests, self._counters = requests, counters

    @property
    def pinning(self) -> str | None:
        return None

    def start(self) -> None:
        """On the creator's thread, once the workers have started."""

    def run(self, batches: Batches, hand_on: HandOn) -> None:
        """Hand on each batch with its `ModelOutput`, or its fault."""
        raise NotImplementedError

    def _call_model(self, batch: RequestBatch, model_input: Any) -> ModelOutput:
        self._counters.batches += 1
        self._counters.items += len(batch.entries)
        # The caller's own `no_grad` holds for the caller's thread only.
        if (torch := sys.modules.get("torch")) and hasattr(torch, "set_grad_enabled"):
            torch.set_grad_enabled(False)
        return self._checker.split(self._model(model_input), batch.rows)

    def _keep_if_wanted(self, batch: RequestBatch) -> bool:
        """Returns whether any request still wants the batch. If none does, it is emptied."""
        if not any(self._requests.is_wanted(entry.request) for entry in batch.entries):
            batch.entries, batch.value = [], None
        return bool(batch.entries)

    @contextlib.contextmanager
    def _failing_on_error(self, batch: RequestBatch) -> Iterator[None]:
        """An exception in this block fails the batch's requests."""
        try:
            yield
        except BaseException as error:
            count, first = len(batch.entries), batch.entries[0].item.name
            where = f"by the model, in a batch of {count} starting with {first}"
            batch.fail_requests(noted(error, where))
            for request, _ in batch.faults:
                self._requests.mark_failed(request)


class _ReadyOutput(HostOutput):
    """The batcher asks only for a batch that is ready. So this neither waits nor warns."""

    def next(self, take: Take) -> PendingBatch | None:
        return super().next(lambda block: take(False))


class HostInference(Inference):
    """The model's input is a view of the slot, which stays leased for as long as that lives."""

    def __init__(
        self,
        model: Callable[[Any], Any],
        checker: OutputChecker,
        kind: ArrayKind,
        requests: RequestQueue,
        counters: Counters,
    ) -> None:
        super().__init__(model, checker, requests, counters)
        if kind == "torch":
            importlib.import_module("torch")  # Now, rather than during the first request.
        self.output = _ReadyOutput(kind, None)

    def run(self, batches: Batches, hand_on: HandOn) -> None:
        while (batch := batches.get()) is not None:
            if self._keep_if_wanted(batch):
                with self.busy, self._failing_on_error(batch):
                    self._infer(batch)
            hand_on(batch)
            del batch

    def _infer(self, batch: RequestBatch) -> None:
        started = time.monotonic()
        try:
            batch.value = output = self._call_model(batch, batch.value)
            output.arrays = [host_copy(array) for array in output.arrays]
        finally:
            self._counters.model += time.monotonic() - started
