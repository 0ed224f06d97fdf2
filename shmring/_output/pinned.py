"""Delivers page-locked tensors on the host, as torch's `pin_memory=True` does.

The tensors come from torch's own host allocator, never from a registered slot. Only that allocator
keeps memory out of reuse until a copy that the user began with `non_blocking=True` is done.
"""

import time
from typing import Any

import numpy as np
lazy import torch

from shmring._batch import tensors
from shmring._batch.header import is_ml_dtype
from shmring._engine.producer import Take
from shmring._engine.records import PendingBatch
from shmring._output.copier import Copier
from shmring._output.dtypes import converts_to
from shmring._output.fields import separate_fields
from shmring._output.host import ArrayKind
from shmring._output.torch_backend import empty_tensor
from shmring._output.transfer import LookAheadOutput, Transfer
from shmring._output.transform import Transform

# The batch that is leaving, and two behind it.
_BATCHES = 3


class PinnedOutput(LookAheadOutput):
    pinning = "pin_memory"

    def __init__(self, kind: ArrayKind, transform: Transform | None) -> None:
        super().__init__()
        self._kind, self._transform = kind, transform
        self._copier = Copier()

    def next(self, take: Take) -> PendingBatch | None:
        transfer = self._first(take)
        if transfer is None:
            return None
        self._look_ahead(take, _BATCHES)
        if (host_copy := transfer.host_copy) is not None:
            started = time.monotonic()
            try:
                host_copy.wait()
                transfer.batch.value = self._assemble(transfer)
            except Exception as error:
                transfer.batch.fail(error)
            self._meter.copied(host_copy.started, host_copy.ended)
            self._meter.waited_for_copy(time.monotonic() - started)
            transfer.release_slot(self._ring)
        return self._transfers.popleft().batch

    def close(self) -> None:
        self.reset()

    def _begin(self, transfer: Transfer) -> None:
        specs, pairs = transfer.header.arrays, []
        fields_are_tensors = self._kind == "torch" or (
            self._kind == "auto" and any(spec.tensor for spec in specs)
        )
        for spec in specs:
            source = spec.stored(transfer.memory)
            is_field = spec.role == "field"
            if spec.tensor or (fields_are_tensors and is_field and converts_to("torch", spec)):
                tensor = empty_tensor(torch, spec, device="cpu", pin_memory=True)
                target = tensors.to_numpy(tensor)[0]
                if is_ml_dtype(source.dtype):
                    target = target.view(source.dtype.type)
                transfer.arrays.append(tensor if spec.axes is None else tensor.permute(spec.axes))
            else:
                target = np.empty_like(source)
                transfer.arrays.append(target if spec.axes is None else target.transpose(spec.axes))
            pairs.append((target, source))
        transfer.host_copy = self._copier.submit(pairs)

    def _assemble(self, transfer: Transfer) -> Any:
        value = separate_fields(transfer.assemble(transfer.arrays), pin=True)
        return value if self._transform is None else self._transform(value, transfer.batch)

    def _wait_for_copies(self) -> None:
        self._copier.close()
