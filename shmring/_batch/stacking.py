"""Makes torch's `default_collate` stack into the slot, inside a worker.

Left alone it would allocate a fresh shared segment per tensor, because it sees a worker.
"""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
lazy import torch

from shmring._batch import tensors
from shmring._batch.header import Array, Header
from shmring._batch.writer import SlotWriter
from shmring._compat import torch as torch_compat

# Its `writer` is set while that thread runs a `collate_fn`.
_this_thread = threading.local()


def install() -> None:
    """Take over tensors in this process, unless a library has put its own function there."""
    table, stock = torch_compat.collate_hooks()
    if table.get(torch.Tensor) is stock:
        table[torch.Tensor] = stack


def stack(batch: Any, *, collate_fn_map: Any = None) -> Any:
    first = batch[0]
    is_plain = tensors.is_dense(first) and all(isinstance(t, torch.Tensor) for t in batch)
    if not is_plain or torch.utils.data.get_worker_info() is None:  # As after an imitated worker.
        return torch_compat.collate_hooks()[1](batch, collate_fn_map=collate_fn_map)
    shape = (len(batch), *first.shape)
    writer = getattr(_this_thread, "writer", None)
    if writer is None or not first.numel():
        out = torch.empty(shape, dtype=first.dtype, device="cpu")
    else:
        array, torch_dtype = tensors.to_numpy(first)
        out = tensors.from_numpy(writer.lend(shape, array.dtype), torch_dtype)
    if type(first) is not torch.Tensor:
        out = first.new(out)  # As in torch, the subclass decides what type the batch has.
    return torch.stack(batch, 0, out=out)


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An array for a `collate_fn` to fill. In a worker it lies in the slot, and is not copied."""
    writer = getattr(_this_thread, "writer", None)
    if writer is None or not all(shape):
        return np.empty(shape, dtype)
    array: Array = writer.lend(shape, dtype)
    return array


def collate_into(writer: SlotWriter, collate_fn: Callable[[Any], Any], samples: Any) -> Header:
    """Run a user's `collate_fn` as given, and pack its result."""
    try:
        _this_thread.writer = writer
        batch = collate_fn(samples)
    finally:
        _this_thread.writer = None
    return writer.pack(batch)
