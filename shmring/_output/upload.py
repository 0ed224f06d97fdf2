"""Takes a slot's arrays to the device, straight from the slot or through a pinned buffer.

The caller owns the slot, the stream and the events. For each batch it calls `prepare`, then `send`
under its stream, and records an event. Only when the host has seen that event may it call `finish`
and release the slot. One thread at a time may call an Uploader.
"""

import logging
from typing import Any

import numpy as np

from shmring._batch.header import ArraySpec
from shmring._os.memory import PAGE_BYTES
from shmring._output.backend import Backend, Stream
from shmring._output.copier import Copier
from shmring._output.dtypes import converts_to
from shmring._output.host import ArrayKind, host_arrays
from shmring._output.transfer import CudaOwner, Transfer
from shmring._slots.slots import Bytes
from shmring.errors import DeviceError

_log = logging.getLogger("shmring")

# Uploaders that have registered memory. Until `close` is through, that memory must stay mapped,
# or its address would come back as other memory that CUDA still takes for the old pages.
_with_registrations: set[Uploader] = set()


class PinnedBuffers:
    """Page-locked buffers that are reused, since making one is slow."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._free: list[Bytes] = []

    def acquire(self, size: int) -> Bytes:
        if not self._free:
            return self._backend.pinned(max(1, size))
        buffer = self._free.pop()
        return buffer if buffer.nbytes >= size else self._backend.pinned(size + size // 4)

    def release(self, buffer: Bytes | None) -> None:
        """Every copy from or to it must be done, or never have been queued."""
        if buffer is not None:
            self._free.append(buffer)

    def clear(self) -> None:
        self._free.clear()


class Uploader(CudaOwner):
    """With `only_tensors`, only those move. Otherwise every numeric field does."""

    def __init__(self, backend: Backend, pinning: str, only_tensors: bool = False) -> None:
        self._backend, self._only_tensors = backend, only_tensors
        self._auto = pinning == "auto"
        self._mode = None if self._auto else pinning
        self._has_staged = False
        # By slot. A mapping must outlive its registration, whatever becomes of its slot.
        self._registered: dict[int, Bytes] = {}
        self._buffers = PinnedBuffers(backend)
        self._copier = Copier()
        super().__init__()

    @property
    def pinning(self) -> str | None:
        """The mode in use, once it is known."""
        return self._mode or ("stage" if self._has_staged else None)

    def prepare(self, transfer: Transfer) -> None:
        """Page-lock the slot, or begin to copy it to a pinned buffer."""
        slot, memory, size = transfer.slot, transfer.memory, transfer.header.nbytes
        assert slot is not None
        if not any(spec.nbytes and self._moves(spec) for spec in transfer.header.arrays):
            return
        # A shared slot gets new memory before its next use, so registering it would not pay.
        stage = self._mode == "stage" or (self._auto and slot.shared)
        if stage or not self._register(slot.index, memory):
            self._has_staged = True
            transfer.buffer = self._buffers.acquire(size)
            transfer.host_copy = self._copier.submit([(transfer.buffer[:size], memory[:size])])

    def send(self, transfer: Transfer, stream: Stream) -> tuple[Any, list[Any]]:
        """Queue the copies, inside `backend.on(stream)`. Gives the batch and its device arrays.

        What stays on the host is copied out of the slot. If this raises, copies may be queued.
        """
        backend, specs = self._backend, transfer.header.arrays
        if transfer.host_copy is not None:
            transfer.host_copy.wait()
        pinned = transfer.memory if transfer.buffer is None else transfer.buffer
        moved = {n: backend.empty(spec) for n, spec in enumerate(specs) if self._moves(spec)}
        transfer.started = backend.record(stream)
        kind: ArrayKind = "keep" if self._only_tensors else "numpy"
        arrays = []
        for number, spec in enumerate(specs):
            if number not in moved:
                arrays += host_arrays([spec], transfer.memory, kind, views=False)
                continue
            array, host = moved[number], spec.stored(pinned)
            if not host.dtype.isnative:
                host = host.astype(host.dtype.newbyteorder("="))
                transfer.converted.append(host)
            if spec.nbytes:
                backend.copy_in(array, host)
            arrays.append(array if spec.axes is None else backend.transpose(array, spec.axes))
        return transfer.assemble(arrays), list(moved.values())

    def finish(self, transfer: Transfer) -> None:
        """Take the pinned buffer back. Its copies are done, or were never queued."""
        buffer, transfer.buffer = transfer.buffer, None
        self._buffers.release(buffer)

    def wait_for_staging(self) -> None:
        """Wait until the staging thread reads no slot and writes no buffer."""
        self._copier.close()

    def close(self) -> None:
        """Give up all that is pinned. The caller has seen its stream go idle."""
        self.wait_for_staging()
        self._buffers.clear()
        for index in list(self._registered):
            self._unregister(index)
        _with_registrations.discard(self)

    def after_fork(self) -> None:
        self._registered.clear()  # Or the child would keep the ring's memory for its whole life.
        super().after_fork()

    def _moves(self, spec: ArraySpec) -> bool:
        if spec.role == "field" and not self._only_tensors:
            return converts_to(self._backend.name, spec)
        return spec.tensor and spec.role != "host" and self._backend.name == "torch"

    def _register(self, index: int, memory: Bytes) -> bool:
        known = self._registered.get(index)
        if known is not None:
            if known.ctypes.data == memory.ctypes.data:
                return True
            self._unregister(index)
        np.bitwise_or.reduce(memory[::PAGE_BYTES])  # Maps each page.
        # Noted before the call, so that `close` undoes it even if an interrupt comes in between.
        _with_registrations.add(self)
        self._registered[index] = memory
        try:
            self._backend.register(memory)
        except DeviceError as error:
            del self._registered[index]
            what = f"CUDA refused to page-lock a slot of {memory.nbytes:,} bytes ({error})"
            if not self._auto:
                raise DeviceError(f'{what}. Pass pinning="auto" or "stage".') from error
            _log.info("%s. Batches go through pinned buffers from now on.", what)
            self._mode = "stage"
            return False
        self._mode = "register"
        return True

    def _unregister(self, index: int) -> None:
        self._backend.unregister(self._registered[index])
        del self._registered[index]
