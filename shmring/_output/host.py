"""Delivers on the host, as views of the slot."""

import time
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from shmring._batch import tensors
from shmring._batch.header import SMALL_BYTES, ArraySpec, Header
from shmring._engine.producer import Output, Take
from shmring._engine.records import PendingBatch
from shmring._output.dtypes import converts_to
from shmring._output.transform import Transform
from shmring._slots.slots import Bytes, Slot, Slots
from shmring.errors import BatchError

# What the batch's arrays become. "keep" gives each the kind it had in the worker.
ArrayKind = Literal["auto", "keep", "numpy", "torch"]


class HostOutput(Output):
    def __init__(self, kind: ArrayKind, transform: Transform | None) -> None:
        self._kind, self._transform = kind, transform

    def next(self, take: Take) -> PendingBatch | None:
        batch = take(True)
        if batch is None or batch.header is None or batch.slot is None:
            return batch
        try:
            batch.value = unpack(self._ring, batch.slot, batch.header, self._kind)
            if self._transform is not None:
                started = time.monotonic()
                batch.value = self._transform(batch.value, batch)
                ended = time.monotonic()
                self._meter.copied(started, ended)
                self._meter.waited_for_copy(ended - started)
        except Exception as error:
            batch.fail(error)
        return batch


def unpack(ring: Slots, slot: Slot, header: Header, kind: ArrayKind) -> Any:
    """The batch in a taken slot. The slot is leased to the batch, or released."""
    has_view = has_tensor = False
    for spec in header.arrays:
        has_view |= spec.nbytes > SMALL_BYTES
        has_tensor |= spec.tensor
    if kind == "auto":
        kind = "torch" if has_tensor else "numpy"
    memory = ring.lease(slot, header.nbytes) if has_view else slot.memory(header.nbytes)
    try:
        arrays = host_arrays(header.arrays, memory, kind, views=True)
        return header.assemble(memory, arrays)
    finally:
        if not has_view:
            ring.release(slot)


def host_arrays(
    specs: Iterable[ArraySpec], memory: Bytes, kind: ArrayKind, views: bool
) -> list[Any]:
    """Copies of the arrays in `memory`. With `views`, only the small ones are copied."""
    arrays = []
    for spec in specs:
        offset, nbytes, dtype, shape, axes, as_tensor, torch_dtype, role = spec
        array = np.ndarray(shape, dtype, memory, offset) if nbytes else np.empty(shape, dtype)
        if not views or nbytes <= SMALL_BYTES:
            array = array.copy()
        if axes is not None:
            array = array.transpose(axes)
        if kind != "keep" and role == "field":
            as_tensor = kind == "torch" and (as_tensor or converts_to("torch", spec))
        if as_tensor:
            if not array.dtype.isnative:
                array = array.astype(array.dtype.newbyteorder("="))
            array = tensors.from_numpy(array, torch_dtype)
        elif torch_dtype is not None:
            raise BatchError(
                f"The batch holds a {torch_dtype} tensor, and numpy has no such dtype. "
                'Pass output="torch", or convert it in the dataset.'
            )
        arrays.append(array)
    return arrays
