"""Default collation a column at a time, for datasets that are tables.

These are numpy arrays, torch's `TensorDataset`, our own `HasColumns` datasets, and a `Subset` of
any of them. The batch is the one that collating their samples gives. Whenever that is in doubt, or
anything fails, `read_columns` returns None. The caller then loads row by row, which raises any
error for the right sample.
"""

import array
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shmring._batch import tensors, tree
from shmring._batch.header import Array
from shmring._batch.layout import RowFormat, layout_for
from shmring._batch.writer import SlotWriter
from shmring._os import signals

_INTEGERS = {int, np.int32, np.int64}

# A shorter batch is quicker row by row. Indexing costs more in a tensor than in an array.
_FEWEST_ARRAY_ROWS, _FEWEST_TENSOR_ROWS = 64, 16


class HasColumns:
    """A dataset of ours whose samples are dicts, and which can read many of them at once."""

    def _columns(self, indices: Array) -> dict[str, Array | list[Any]] | None:
        """The collated samples at `indices`, which are int64 and all within the dataset.

        Numbers come as arrays, and strings as lists. None asks for `__getitem__` to be used.
        """
        raise NotImplementedError


class Column(NamedTuple):
    values: Any  # An array, a tensor, or a list of strings.
    tensor: bool = False  # The batch is to have a tensor here.


class Columns(NamedTuple):
    """A batch that has not been copied yet, with a column for each leaf of `structure`."""

    structure: tree.Structure
    columns: list[Column]
    rows: Array | None  # Which rows of each column make the batch. None is all of them.

    def batch(self) -> Any:
        """The batch, in memory of its own."""
        return tree.unflatten(self.structure, map(self._selected, self.columns))

    def write(self, writer: SlotWriter) -> bytes:
        """Copy the batch into the slot, and return its encoded header."""
        arrays, formats = [], []
        for values, tensor in self.columns:
            if isinstance(values, list):
                return writer.pack(self.batch()).encode()
            is_array = isinstance(values, np.ndarray)
            source, torch_dtype = (values, None) if is_array else tensors.to_numpy(values)
            arrays.append(source)
            formats.append(RowFormat(source.shape[1:], source.dtype, None, tensor, torch_dtype))
        count = len(arrays[0] if self.rows is None else self.rows)
        layout = layout_for(self.structure, tuple(formats), count)
        for source, target in zip(arrays, writer.arrays_of(layout), strict=True):
            self._copy(source, target)
        return layout.encoded_header

    def _selected(self, column: Column) -> Any:
        values, rows = column.values, self.rows
        if isinstance(values, list):
            return values
        if not column.tensor:
            return values.copy() if rows is None else values[rows]
        # torch allocates the result, so that it is aligned and can be resized, as a stacked one.
        torch = sys.modules["torch"]
        if rows is None:
            return torch.tensor(np.ascontiguousarray(values), device="cpu")
        source = values if tensors.is_tensor(values) else torch.from_numpy(values)
        return source.index_select(0, torch.tensor(rows, device="cpu"))

    def _copy(self, values: Array, target: Array) -> None:
        if self.rows is None:
            target[...] = values
        elif values.flags.c_contiguous and values.flags.aligned:
            # The rows have been checked, and the default mode would copy them twice.
            values.take(self.rows, axis=0, out=target, mode="clip")
        else:  # `take` would first copy the whole array.
            target[...] = values[self.rows]


def fewest_rows(dataset: Any) -> float:
    """From which length on its batches are worth gathering. Infinite if it is not a table."""
    read = _reader_for(dataset)
    if read is _read_subset:
        return fewest_rows(dataset.dataset)
    if read is _read_own:
        return 1
    if read is None:
        return math.inf
    return _FEWEST_ARRAY_ROWS if read is _read_array else _FEWEST_TENSOR_ROWS


def read_columns(dataset: Any, keys: Sequence[Any] | Array) -> Columns | None:
    """The batch of those samples, or None if it must be loaded row by row."""
    try:
        read = _reader_for(dataset)
        indices = None if read is None else _as_indices(keys)
        return None if read is None or indices is None else read(dataset, indices)
    except Exception as error:
        if signals.raised_by_handler(error):  # Going row by row would not raise it again.
            raise
        return None


def compact_keys(indices: Array) -> array.array[int]:
    """Keys that are pickled as one block of bytes, and still come out as Python's integers."""
    return array.array("q", indices.astype(np.int64, copy=False).tobytes())


def _reader_for(dataset: Any) -> Callable[[Any, Array], Columns | None] | None:
    if type(dataset) in (np.ndarray, np.memmap):
        return _read_array
    if isinstance(dataset, HasColumns):
        owner = next(cls for cls in type(dataset).__mro__ if "_columns" in vars(cls))
        return _read_own if _loads_like(dataset, owner) else None
    if (torch_data := sys.modules.get("torch.utils.data")) is not None:
        if _loads_like(dataset, torch_data.TensorDataset):
            return _read_tensors
        if _loads_like(dataset, torch_data.Subset) and _reader_for(dataset.dataset):
            return _read_subset
    return None


def _loads_like(dataset: Any, cls: Any) -> bool:
    """Whether it is a `cls` whose ways of loading samples have not been overridden."""
    if not isinstance(dataset, cls) or type(dataset).__getitem__ is not cls.__getitem__:
        return False
    getitems = getattr(dataset, "__getitems__", None)
    return getattr(getitems, "__func__", getitems) is getattr(cls, "__getitems__", None)


def _as_indices(keys: Any) -> Array | None:
    """None unless the keys are one or more integers."""
    if tensors.is_tensor(keys):
        keys = keys.numpy()
    if not isinstance(keys, (array.array, np.ndarray)):
        if not {*map(type, keys)} <= _INTEGERS:
            return None
        keys = array.array("q", keys)
    indices = np.asarray(keys)
    if indices.dtype.kind != "i" or indices.ndim != 1 or not len(indices):
        return None
    return indices.astype(np.int64, copy=False)


def _are_within(indices: Array, length: int) -> bool:
    # Read as unsigned, a negative index is larger than any length.
    return int(indices.view(np.uint64).max()) < length


def _read_array(dataset: Array, indices: Array) -> Columns | None:
    is_numeric = dataset.dtype.kind in "biufc" and dataset.dtype.isnative
    if not is_numeric or not _are_within(indices, len(dataset)):
        return None
    return Columns(None, [Column(np.asarray(dataset))], indices)


def _read_tensors(dataset: Any, indices: Array) -> Columns | None:
    if not all(map(tensors.is_plain, dataset.tensors)):
        return None
    if not _are_within(indices, min(map(len, dataset.tensors))):
        return None
    columns = [Column(tensor, True) for tensor in dataset.tensors]
    return Columns(tree.flat(tuple, range(len(columns))), columns, indices)


def _read_subset(dataset: Any, indices: Array) -> Columns | None:
    chosen = dataset.indices
    if isinstance(chosen, np.ndarray) or tensors.is_tensor(chosen):
        return read_columns(dataset.dataset, np.asarray(chosen)[indices])
    return read_columns(dataset.dataset, list(map(chosen.__getitem__, indices.tolist())))


def _read_own(dataset: Any, indices: Array) -> Columns | None:
    if not _are_within(indices, len(dataset)):
        return None
    # Through the class, since a user's subclass may keep an attribute of that name.
    if not (found := type(dataset)._columns(dataset, indices)):
        return None
    return Columns(tree.flat(dict, found), list(map(Column, found.values())), None)
