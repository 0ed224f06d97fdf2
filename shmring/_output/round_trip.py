"""Takes a batch to the GPU, through a model and back, on three streams that overlap.

What keeps a result right:
- The model's stream waits for what its creator had queued, and for each batch's copy in.
- The output is cloned on the model's stream, so the next call may overwrite it.
- The stream that copies out waits for those clones, and the host waits for that copy.
- Until then a transfer holds its slot, pinned buffers and device arrays, so none is reused.
- Any other array, such as one on another device, is copied to the host before the model runs again.
- A model may keep its input for later calls. Either the allocator is told of the model's stream,
  or the model gets a clone made on that stream.

One thread at a time may call `ModelStreams`.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from shmring._batch import tensors, tree
from shmring._batch.header import ArraySpec
from shmring._engine.records import PendingBatch
from shmring._os.memory import round_up
from shmring._output.backend import Backend, Event, Stream, users_code_on
from shmring._output.host import host_arrays
from shmring._output.transfer import CudaOwner, Transfer
from shmring._output.upload import PinnedBuffers, Uploader
from shmring._slots.arena import ALIGNMENT
from shmring._slots.slots import Bytes


class RoundTrip(Transfer):
    """A transfer that goes on through the model, and back to the host."""

    def __init__(self, batch: PendingBatch) -> None:
        super().__init__(batch)
        self.input: Any = None
        self.outputs: list[Any] = []  # A host array, or the `ArraySpec` of one in `output_buffer`.
        self.output_buffer: Bytes | None = None
        self.model_started: Event = None
        self.computed: Event = None
        self.leaving: Event = None
        self.returned: Event = None


class ModelStreams(CudaOwner):
    """A trip goes `prepare`, `send`, `run`, `collect`. After a fault in any, call `abandon`."""

    def __init__(self, backend: Backend, pinning: str) -> None:
        self._backend = backend
        self._uploader = Uploader(backend, pinning)
        self._output_buffers = PinnedBuffers(backend)
        self._trips: set[RoundTrip] = set()
        self._streams: tuple[Stream, ...] = ()
        super().__init__()

    @property
    def pinning(self) -> str | None:
        return self._uploader.pinning

    def start(self) -> None:
        """On the creator's thread, whose device this takes, and whose stream loaded the weights."""
        backend = self._backend
        self._streams = self._in, self._model, self._out = tuple(backend.stream() for _ in range(3))
        self._wait_for_creator()

    def prepare(self, trip: RoundTrip) -> None:
        self._trips.add(trip)
        self._uploader.prepare(trip)

    def send(self, trip: RoundTrip) -> None:
        """Queue the copy in."""
        with self._backend.on(self._in):
            trip.input, trip.arrays = self._uploader.send(trip, self._in)
        trip.landed = self._backend.record(self._in)

    def run(self, trip: RoundTrip, model: Callable[[Any], list[Any]]) -> None:
        """Queue the model, which gives its output's arrays, and the copy out."""
        backend, end = self._backend, 0
        copies: list[tuple[ArraySpec, Any]] = []
        self._wait_for_input(trip)
        trip.model_started = backend.record(self._model)
        with users_code_on(backend, self._model):
            for array in model(self._lend(trip)):
                if backend.is_array(array):
                    spec = backend.describe(array, round_up(end, ALIGNMENT))
                    end = spec.offset + spec.nbytes
                    trip.arrays.append(clone := self._snapshot(array))
                    copies.append((spec, clone))
                    trip.outputs.append(spec)
                else:
                    trip.outputs.append(self._copy_to_host_now(array))
        trip.computed = backend.record(self._model)
        trip.output_buffer = buffer = self._output_buffers.acquire(end)
        self._wait_for_output(trip)
        trip.leaving = backend.record(self._out)
        with backend.on(self._out):
            for spec, clone in copies:
                if spec.nbytes:
                    backend.copy_out(spec.stored(buffer), clone)
        trip.returned = backend.record(self._out)

    def done(self, trip: RoundTrip) -> bool:
        """Whether `collect` would return without sleeping."""
        return self._backend.done(trip.returned)

    def collect(self, trip: RoundTrip) -> tuple[list[Any], float, float]:
        """The output's arrays, which are the caller's, and the seconds of model and of copies.

        The slot may be released afterwards.
        """
        self._wait_for_return(trip)
        buffer, seconds = trip.output_buffer, self._backend.seconds
        assert buffer is not None
        arrays = []
        for output in trip.outputs:
            in_buffer = isinstance(output, ArraySpec)
            arrays += host_arrays([output], buffer, "keep", views=False) if in_buffer else [output]
        model = seconds(trip.model_started, trip.computed)
        copies = seconds(trip.started, trip.landed) + seconds(trip.leaving, trip.returned)
        self._end(trip)
        return arrays, model, copies

    def abandon(self, trip: RoundTrip) -> None:
        """Wait until nothing uses the trip's memory. The slot may be released afterwards."""
        self._drain()
        self._end(trip)

    def close(self) -> None:
        self._drain()
        for trip in list(self._trips):
            self._end(trip)
        streams, self._streams = self._streams, ()
        self._output_buffers.clear()
        with contextlib.suppress(RuntimeError):
            self._uploader.close()
            for stream in streams:
                self._backend.retire(stream)

    def _wait_for_creator(self) -> None:
        self._backend.wait(self._model, self._backend.record(self._backend.current_stream()))

    def _wait_for_input(self, trip: RoundTrip) -> None:
        self._backend.wait(self._model, trip.landed)

    def _wait_for_output(self, trip: RoundTrip) -> None:
        self._backend.wait(self._out, trip.computed)

    def _wait_for_return(self, trip: RoundTrip) -> None:
        self._backend.synchronize(trip.returned)

    def _wait_for_model(self) -> None:
        self._backend.synchronize(self._backend.record(self._backend.current_stream()))

    def _copy_to_host_now(self, array: Any) -> Any:
        """The model's stream may still be writing it, as after a copy with `non_blocking=True`."""
        self._wait_for_model()
        return tensors.host_copy(array)

    def _snapshot(self, array: Any) -> Any:
        return self._backend.clone(array)

    def _lend(self, trip: RoundTrip) -> Any:
        """The model's input, which is safe on its stream for as long as it likes to keep it."""
        backend = self._backend
        if backend.can_keep:
            for array in trip.arrays:
                backend.keep_for(array, self._model)
            return trip.input
        return tree.map_leaves(
            lambda field: backend.clone(field) if backend.is_array(field) else field, trip.input
        )

    def _drain(self) -> None:
        self._uploader.wait_for_staging()
        for stream in self._streams:
            # After a kernel's fault every CUDA call raises, and nothing runs any more.
            with contextlib.suppress(RuntimeError):
                self._backend.synchronize(self._backend.record(stream))

    def _end(self, trip: RoundTrip) -> None:
        self._trips.discard(trip)
        self._uploader.finish(trip)
        self._output_buffers.release(trip.output_buffer)
        trip.input, trip.arrays, trip.outputs, trip.output_buffer = None, [], [], None
