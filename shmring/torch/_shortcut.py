"""`default_collate` for the commonest samples and for tables, at a fraction of its cost.

It covers an array, a tensor or a number, and a flat tuple, list or dict of those. The batch is the
one torch would make. For anything else, faults included, it returns None and torch's own runs.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from shmring._batch import gather, stacking
from shmring._batch.header import Array
from shmring._batch.layout import RowFormat, flat_layout
from shmring._batch.writer import SlotWriter
from shmring._compat import torch as torch_compat

_NUMBERS: dict[type, np.dtype[Any]] = {
    kind: np.dtype(kind) for kind in (np.int32, np.int64, np.float32, np.float64)
} | {int: np.dtype("int64"), float: np.dtype("float64")}
_NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
_TENSORS = {getattr(torch, name): np.dtype(name) for name in _NAMES}
_SELECTABLE = {*_TENSORS, torch.bfloat16, torch.complex64}  # `index_select` lacks some others.
# By class, since numpy calls long long equal to long and torch may not take it.
_ARRAYS = {type(dtype) for dtype in _TENSORS.values()}


class Shortcut:
    """Create it in the process that collates."""

    def __init__(self) -> None:
        self._table, _ = torch_compat.collate_hooks()
        self._seen: dict[Any, Any] = {}
        self._applies = False

    def collate(self, writer: SlotWriter, samples: Any) -> bytes | None:
        """Write the batch and return its header, or return None."""
        if self._table != self._seen:
            self._check_table()
        if not self._applies or type(samples) is not list:
            return None
        try:
            return self._write(writer, samples)
        except (LookupError, OverflowError, TypeError, ValueError, RuntimeError) as error:
            if isinstance(error, MemoryError):
                raise
            return None

    def read_columns(self, dataset: Any, keys: Sequence[Any]) -> gather.Columns | None:
        """A table's batch, with the types that torch gives it."""
        if self._table != self._seen:
            self._check_table()
        if not self._applies or (found := gather.read_columns(dataset, keys)) is None:
            return None
        columns = []
        for column in found.columns:
            if isinstance(column.values, list):
                columns.append(column._replace(values=default_collate(column.values)))
            elif _stacks_plainly(column):
                columns.append(column._replace(tensor=True))
            else:
                return None
        structure = found.structure
        if structure is not None and structure.kind is tuple:
            structure = structure._replace(kind=list)
        return gather.Columns(structure, columns, found.rows)

    def _check_table(self) -> None:
        self._seen, self._applies = dict(self._table), _is_stock(self._table)

    def _write(self, writer: SlotWriter, samples: list[Any]) -> bytes | None:
        (kind,) = set(map(type, samples))
        container: type | None = None
        names: tuple[str, ...] = ()
        columns: list[Any] = [samples]
        if kind in (tuple, list):
            container, columns = list, list(zip(*samples, strict=True))  # torch makes a list.
        elif kind is dict:
            container, names = dict, tuple(samples[0])
            if set(map(type, names)) != {str}:
                return None
            columns = [[sample[name] for sample in samples] for name in names]
        layout = flat_layout(container, names, tuple(map(_row_format, columns)), len(samples))
        for column, target in zip(columns, writer.arrays_of(layout), strict=True):
            _copy(column, target)
        return layout.encoded_header


def _is_stock(table: dict[Any, Any]) -> bool:
    """Whether no library has a function of its own for a type that the shortcut covers."""
    stock = torch_compat.stock_collate_functions()
    is_ours = table.get(torch.Tensor) is stacking.stack
    stock[torch.Tensor] = stacking.stack if is_ours else torch_compat.collate_hooks()[1]
    covered = (tuple, list, dict, bool, *(dtype.type for dtype in _TENSORS.values()), *_NUMBERS)
    return all(table.get(key) is function for key, function in stock.items()) and not any(
        issubclass(kind, key) for key in table.keys() - stock.keys() for kind in covered
    )


def _is_convertible(dtype: np.dtype[Any], strides: tuple[int, ...]) -> bool:
    """Whether torch makes a tensor of such an array, with the same dtype."""
    if type(dtype) not in _ARRAYS or not dtype.isnative:
        return False
    return not any(stride < 0 or stride % dtype.itemsize for stride in strides)


def _stacks_plainly(column: gather.Column) -> bool:
    """Whether torch stacks its rows into a contiguous tensor. Images may stay channels-last."""
    values = column.values
    if column.tensor:
        return values.dtype in _SELECTABLE and bool(values.ndim < 4 or values.is_contiguous())
    is_in_row_order = values.ndim < 4 or values.flags.c_contiguous
    return is_in_row_order and _is_convertible(values.dtype, values.strides)


def _row_format(column: Any) -> RowFormat:
    """It raises unless all samples agree on a shape and a dtype that the shortcut covers."""
    (kind,) = set(map(type, column))
    if kind is np.ndarray:
        ((shape, dtype, strides),) = {(row.shape, row.dtype, row.strides) for row in column}
        if not _is_convertible(dtype, strides):
            raise TypeError(dtype, strides)
    elif kind is torch.Tensor:
        ((shape, dtype),) = {(row.shape, row.dtype) for row in column}
        dtype = _TENSORS[dtype]
    else:
        shape, dtype = (), _NUMBERS[kind]
    return RowFormat(tuple(shape), dtype, tensor=True)


def _copy(column: Any, rows: Array) -> None:
    kind = type(column[0])
    if kind is torch.Tensor:
        torch.stack(column, out=torch.from_numpy(rows))
    elif kind is np.ndarray and rows.ndim > 1:
        np.concatenate(column, out=rows.reshape(-1, *rows.shape[2:]))
    else:
        rows[:] = column
