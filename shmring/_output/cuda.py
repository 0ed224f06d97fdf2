"""Delivers on a GPU: the copy of batch k+1 runs on its own stream, beside the step on batch k.

What keeps a batch right:
- The consumer's stream waits for the batch's event at hand-over. `device_transform` is then
  queued on that stream, like the first part of the step.
- A slot or pinned buffer is reused only after the host has seen that event.
- A dropped batch's device memory is reused only after the consumer's stream has read it. Either
  the allocator is told of that stream, or the copy stream waits for it (the fence).

At most two copies are in flight, and only the copies of batches already handed over are slept on.
"""

import contextlib
import time
from collections import deque
from typing import NamedTuple

from shmring._engine.producer import Take
from shmring._engine.records import PendingBatch
from shmring._output.backend import Backend, Event, Stream, users_code_on
from shmring._output.fields import separate_fields
from shmring._output.transfer import COPIES_IN_FLIGHT, LookAheadOutput, Transfer
from shmring._output.transform import Transform
from shmring._output.upload import Uploader

# Each step that the host has queued and the GPU has not run keeps a batch in device memory.
_MOST_STEPS_AHEAD = 4
_MOST_CONSUMERS = 16


class _TransformRun(NamedTuple):
    called_at: float
    on_host: float  # Seconds.
    started: Event
    ended: Event


class CudaOutput(LookAheadOutput):
    """With `only_tensors`, as for the drop-ins, numpy arrays stay on the host."""

    def __init__(
        self, backend: Backend, transform: Transform | None, pinning: str, only_tensors: bool
    ) -> None:
        super().__init__()
        self._backend, self._transform, self._only_tensors = backend, transform, only_tensors
        self._uploader = Uploader(backend, pinning, only_tensors)
        self._stream: Stream = None
        self._fenced = not backend.can_keep
        self._consumers: deque[Stream] = deque(maxlen=_MOST_CONSUMERS)
        self._handed_over: Transfer | None = None  # Its copy may still be under way.
        # For each hand-over, when the consumer's stream came to it and when its batch was there.
        self._hand_overs: deque[tuple[Event, Event]] = deque()
        self._transforms: deque[_TransformRun] = deque()  # Those not yet in the statistics.
        self.pinning = self._uploader.pinning

    def next(self, take: Take) -> PendingBatch | None:
        backend = self._backend
        self._catch_up()
        transfer = self._first(take)
        if transfer is None:
            return None
        consumer = backend.current_stream()
        if consumer not in self._consumers:
            self._consumers.append(consumer)
        if transfer.slot is not None and transfer.landed is None:
            self._send(transfer)
        # A staged batch needs one step to reach its buffer, and the next to reach the device.
        count = COPIES_IN_FLIGHT + 1 if self.pinning == "stage" else COPIES_IN_FLIGHT
        self._look_ahead(take, count)
        for later in self._transfers.due():
            self._send(later)
        self._transfers.popleft()
        if transfer.slot is not None:
            self._handed_over = transfer
            arrays, transfer.arrays = transfer.arrays, []
            self._hand_overs.append((backend.record(consumer), transfer.landed))
            backend.wait(consumer, transfer.landed)
            for array in arrays:
                backend.keep_for(array, consumer)
            if self._only_tensors and transfer.header.flat is None:
                _separate_fields(transfer.batch)
            if self._transform is not None and transfer.batch.error is None:
                self._run_transform(self._transform, transfer.batch, consumer)
        return transfer.batch

    def close(self) -> None:
        # After a fault in the user's kernels every CUDA call raises, and no copy runs any more.
        with contextlib.suppress(RuntimeError):
            self.reset()
        self._transfers.clear()
        self._hand_overs.clear()
        self._transforms.clear()
        self._consumers.clear()
        stream, self._stream, self._handed_over = self._stream, None, None
        with contextlib.suppress(RuntimeError):
            self._uploader.close()
            if stream is not None:
                self._backend.retire(stream)

    def _begin(self, transfer: Transfer) -> None:
        started = time.monotonic()
        if self._stream is None:
            self._stream = self._backend.stream()
        # Unpickling an object around its tensors may make new ones, which `keep_for` would miss.
        for spec in transfer.header.arrays:
            self._fenced |= spec.role == "inner" and spec.tensor
        self._uploader.prepare(transfer)
        self.pinning = self._uploader.pinning
        self._meter.waited_for_copy(time.monotonic() - started)

    def _send(self, transfer: Transfer) -> None:
        backend, stream, started = self._backend, self._stream, time.monotonic()
        if self._fenced:
            for consumer in self._consumers:
                backend.wait(stream, backend.record(consumer))
        with backend.on(stream):
            try:
                transfer.batch.value, transfer.arrays = self._uploader.send(transfer, stream)
                transfer.sent_at = time.monotonic()
            except Exception as error:
                transfer.batch.fail(error)
        transfer.landed = backend.record(stream)
        self._meter.waited_for_copy(time.monotonic() - started)

    def _run_transform(self, transform: Transform, batch: PendingBatch, consumer: Stream) -> None:
        backend, called_at = self._backend, time.monotonic()
        started = backend.record(consumer)
        with users_code_on(backend, consumer):
            try:
                batch.value = transform(batch.value, batch)
            except Exception as error:
                batch.fail(error)
        on_host = time.monotonic() - called_at
        self._meter.waited_for_copy(on_host)
        self._transforms.append(
            _TransformRun(called_at, on_host, started, backend.record(consumer))
        )

    def _catch_up(self) -> None:
        """Free the last batch's slot, and keep the host from running far ahead of the GPU."""
        backend, hand_overs, started = self._backend, self._hand_overs, time.monotonic()
        if not hand_overs and self._handed_over is None:
            return
        if self._handed_over is not None:
            backend.synchronize(self._handed_over.landed)
            self._finish_handed_over()
        if len(hand_overs) > _MOST_STEPS_AHEAD:
            backend.synchronize(hand_overs[0][0])
        # These sleeps were for the GPU. If that in turn waited for a batch, its events show it.
        self._meter.discount_wait(time.monotonic() - started)
        while hand_overs and backend.done(hand_overs[0][0]):
            self._meter.stalled(max(0.0, backend.seconds(*hand_overs.popleft())))
        while self._transforms and backend.done(self._transforms[0].ended):
            run = self._transforms.popleft()
            on_device = backend.seconds(run.started, run.ended)
            self._meter.copied(run.called_at, run.called_at + on_device)
            self._meter.stalled(max(0.0, on_device - run.on_host))

    def _finish_handed_over(self) -> None:
        transfer, self._handed_over = self._handed_over, None
        assert transfer is not None
        if transfer.sent_at:
            seconds = self._backend.seconds(transfer.started, transfer.landed)
            self._meter.copied(transfer.sent_at, transfer.sent_at + seconds)
        self._uploader.finish(transfer)
        transfer.release_slot(self._ring)

    def _wait_for_copies(self) -> None:
        self._uploader.wait_for_staging()
        if self._stream is not None:
            # The whole stream, since an interrupt may have left copies with no event behind them.
            self._backend.synchronize(self._backend.record(self._stream))
        if self._handed_over is not None:
            self._finish_handed_over()
        for transfer in self._transfers:
            self._uploader.finish(transfer)


def _separate_fields(batch: PendingBatch) -> None:
    """Any copies that this makes are queued on the consumer's stream."""
    try:
        batch.value = separate_fields(batch.value, pin=False)
    except Exception as error:
        batch.fail(error)
