"""Pickles a dataset's arrays without copying more than they hold.

numpy would copy a memmap in full, and expand a view whose elements overlap. torch would move each
tensor to /dev/shm, at one file descriptor each.
"""

import functools
import mmap
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
lazy import torch

from shmring._batch.header import Array
from shmring._os import cpython
from shmring._os.mapped_files import MappedFile, MappingTable

Reduction = tuple[Any, ...] | str


class ArrayReducers:
    """Serves one pickle. With `like_torch`, arrays behave as the copies of torch's workers do."""

    def __init__(self, like_torch: bool) -> None:
        self._like_torch = like_torch
        self._files: dict[mmap.mmap, _FileMapping | None] = {}
        self.table: dict[type, Callable[[Any], Reduction]] = {
            np.ndarray: self._reduce_array,
            np.memmap: self._reduce_array,
        }
        if sys.modules.get("torch") and not like_torch:
            self.table[torch.UntypedStorage] = _reduce_storage
            self.table[torch.Tensor] = self.table[torch.nn.Parameter] = _reduce_tensor

    @functools.cached_property
    def _mapping_table(self) -> MappingTable:
        return MappingTable()

    def _reduce_array(self, array: Array) -> Reduction:
        if array.base is None or array.dtype.hasobject or not array.size:
            return array.__reduce_ex__(5)
        # torch rejects negative strides, and `torch.stack` preserves a channels-last order.
        is_permuted = array.ndim > 3 and list(array.strides) != sorted(array.strides, reverse=True)
        if self._like_torch and (is_permuted or min(array.strides, default=0) < 0):
            return array.__reduce_ex__(5)
        root, is_writable = _find_root(array), array.flags.writeable
        buffer: object
        if isinstance(root, mmap.mmap) and (buffer := self._find_file(root)):
            start = np.frombuffer(root, np.uint8).ctypes.data
            is_writable |= self._like_torch
        else:
            start, end = np.lib.array_utils.byte_bounds(array)
            if end - start >= array.nbytes:
                return array.__reduce_ex__(5)
            buffer = np.asarray(_ByteRange(array, start, end))
        layout = array.shape, array.dtype, buffer, array.ctypes.data - start, array.strides
        attributes = {**vars(array), "_mmap": buffer} if getattr(array, "_mmap", None) else {}
        return _create_view, (type(array), layout, is_writable, attributes)

    def _find_file(self, mapping: mmap.mmap) -> _FileMapping | None:
        if mapping not in self._files:
            file = self._mapping_table.find_file(mapping)
            if file and self._like_torch:  # A sample may change its row in place.
                file = file._replace(is_writable=True, is_shared=False)
            self._files[mapping] = file and _FileMapping(file)
        return self._files[mapping]


class _FileMapping:
    """Unpickles as an `mmap`, which all views of the same mapping share."""

    def __init__(self, file: MappedFile) -> None:
        self._file = file

    def __reduce__(self) -> Reduction:
        return MappedFile.map, (self._file,)


class _ByteRange:
    """The memory that `owner` spans, in a form that numpy can view."""

    def __init__(self, owner: Array, start: int, end: int) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (end - start,),
            "data": (start, not owner.flags.writeable),
        }


def _find_root(view: Any) -> object:
    """The object that owns the memory of an array."""
    while True:
        owner = view.obj if isinstance(view, memoryview) else getattr(view, "base", None)
        if owner is None:
            return view
        view = owner


def _create_view(
    cls: type[Array], layout: tuple[Any, ...], is_writable: bool, attributes: dict[str, Any]
) -> Array:
    array: Array = np.ndarray(*layout).view(cls)
    array.flags.writeable = is_writable
    for name, value in attributes.items():
        setattr(array, name, value)
    return array


def _reduce_tensor(tensor: Any) -> Reduction:
    """torch's reducer for multiprocessing drops attributes, and the conjugate and negative bits."""
    reduce = cpython.multiprocessing_reducers()[type(tensor)]
    has_extras = tensor.is_cpu and (vars(tensor) or tensor.is_conj() or tensor.is_neg())
    reduction: Reduction = tensor.__reduce_ex__(5) if has_extras else reduce(tensor)
    return reduction


def _reduce_storage(storage: Any) -> Reduction:
    if storage.device.type != "cpu" or storage.is_shared() or not storage.nbytes():
        reduction: Reduction = cpython.multiprocessing_reducers()[type(storage)](storage)
        return reduction
    return _create_storage, (torch.empty(0, dtype=torch.uint8).set_(storage).numpy(),)


def _create_storage(content: Array) -> object:
    return torch.from_numpy(content).untyped_storage()
