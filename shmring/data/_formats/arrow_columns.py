"""Arrow's columns as numpy arrays, and the Python value of each row.

The arrays may lie in memory that is reused, so what `get`, `span`, `row` and `take` give is a copy.
"""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shmring._batch.header import Array


class Column:
    def get(self, row: int) -> Any:
        raise NotImplementedError

    def view(self, row: int) -> Any:
        """As `get`, but a list of numbers is not copied."""
        return self.get(row)

    def span(self, start: int, stop: int) -> Any:
        """The values of those rows, as the content of a list."""
        return [self.get(row) for row in range(start, stop)]


@dataclass
class Numbers(Column):
    """Numbers, or lists of them that are all of one shape."""

    values: Array

    def get(self, row: int) -> Any:
        return self.values[row].copy()

    def span(self, start: int, stop: int) -> Array:
        return self.values[start:stop].copy()


@dataclass
class Encoded(Column):
    """Bytes, text, or pickles of the kinds of value that numpy lacks."""

    offsets: Array
    data: Array
    load: Callable[[bytes], Any]

    def get(self, row: int) -> Any:
        return self.load(self.data[self.offsets.item(row) : self.offsets.item(row + 1)].tobytes())

    def take(self, rows: Array) -> list[Any]:
        data, starts, stops = self.data.data, self.offsets[rows], self.offsets[rows + 1]
        slices = map(slice, starts.tolist(), stops.tolist(), strict=True)
        return list(map(self.load, map(bytes, map(data.__getitem__, slices))))


@dataclass
class Lists(Column):
    offsets: Array
    items: Column

    def get(self, row: int) -> Any:
        return self.items.span(self.offsets.item(row), self.offsets.item(row + 1))

    def view(self, row: int) -> Any:
        if not isinstance(self.items, Numbers):
            return self.get(row)
        return self.items.values[self.offsets.item(row) : self.offsets.item(row + 1)]

    def span(self, start: int, stop: int) -> Any:
        lists = super().span(start, stop)
        shapes = {getattr(values, "shape", None) for values in lists}
        return np.stack(lists) if len(shapes) == 1 and None not in shapes else lists


@dataclass
class Structs(Column):
    fields: dict[str, Column]

    def get(self, row: int) -> dict[str, Any]:
        return {name: field.get(row) for name, field in self.fields.items()}


@dataclass
class Nullable(Column):
    """What `values` has in a row that is not `valid` means nothing."""

    valid: Array
    values: Column

    def get(self, row: int) -> Any:
        return self.values.get(row) if self.valid[row] else None

    def span(self, start: int, stop: int) -> Any:
        has_nulls = not self.valid[start:stop].all()
        return super().span(start, stop) if has_nulls else self.values.span(start, stop)


class Piece:
    """Consecutive rows of a row group, from `start` on.

    The columns of plain numbers lie row by row, as records, so that a shuffled row costs few cache
    misses, and a batch takes one call whatever the number of columns.
    """

    def __init__(self, arrays: Mapping[str, Any], start: int, rows: int) -> None:
        columns = {name: column_of(array) for name, array in arrays.items()}
        numbers = {name: c.values for name, c in columns.items() if isinstance(c, Numbers)}
        fields = [(f"f{n}", v.dtype, v.shape[1:]) for n, v in enumerate(numbers.values())]
        self.start, self.names, self.record_names = start, list(columns), list(numbers)
        self.others = {name: column for name, column in columns.items() if name not in numbers}
        self.dtype = np.dtype(fields, align=True)
        self.records = np.empty((rows, self.dtype.itemsize), np.uint8)
        for (field, _, _), values in zip(fields, numbers.values(), strict=True):
            self.records.view(self.dtype)[field][:, 0] = values

    def row(self, row: int, copy: bool = True) -> dict[str, Any]:
        sample = dict.fromkeys(self.names)
        if self.record_names:
            stored = self.records[row].copy() if copy else self.records[row]
            record: Any = np.frombuffer(stored, self.dtype)[0]
            sample.update(zip(self.record_names, record, strict=True))
        for name, column in self.others.items():
            sample[name] = column.get(row) if copy else column.view(row)
        return sample

    def take(self, rows: Array) -> Taken | None:
        """None unless every column holds plain numbers, text or bytes."""
        strings = {}
        for name, column in self.others.items():
            if not isinstance(column, Encoded) or column.load is pickle.loads:
                return None
            strings[name] = column.take(rows)
        return Taken(self.record_names, self.dtype, self.records.take(rows, axis=0), strings)


@dataclass
class Taken:
    """Copies of some rows of a piece."""

    record_names: list[str]
    dtype: np.dtype[Any]
    records: Array
    strings: dict[str, list[Any]]


def column_of(array: Any) -> Column:
    if isinstance(array.type, pa.BaseExtensionType):
        return column_of(array.storage)
    if pa.types.is_dictionary(array.type):
        return column_of(array.dictionary_decode())
    values = _values_of(array)
    return Nullable(_to_numpy(array.is_valid()), values) if array.null_count else values


def _values_of(array: Any) -> Column:
    kind, types = array.type, pa.types
    if is_text(kind) or is_bytes(kind):
        return _encoded(array.cast(pa.large_binary()), bytes.decode if is_text(kind) else bytes)
    if types.is_primitive(kind) and not types.is_null(kind) and not types.is_interval(kind):
        if array.null_count:  # Or pyarrow would make floats of integers, for the sake of NaN.
            array = pa.Array.from_buffers(
                kind, len(array), [None, array.buffers()[1]], 0, array.offset
            )
        if types.is_time(kind):
            ticks = array.view(pa.int32() if kind.bit_width == 32 else pa.int64())
            return Numbers(_to_numpy(ticks).astype(f"timedelta64[{kind.unit}]"))
        return Numbers(_to_numpy(array))
    if types.is_struct(kind):
        fields = zip(kind, array.flatten(), strict=True)
        return Structs({field.name: column_of(values) for field, values in fields})
    if is_list(kind):
        lengths, items = list_lengths(array), column_of(array.flatten())
        lengths = _to_numpy(lengths.fill_null(0) if array.null_count else lengths)
        if isinstance(items, Numbers) and len(array) and lengths.min() == lengths.max() > 0:
            return Numbers(items.values.reshape(len(array), -1, *items.values.shape[1:]))
        return Lists(np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]), items)
    pickles = [pickle.dumps(value) for value in array.to_pylist()]
    return _encoded(pa.array(pickles, pa.large_binary()), pickle.loads)


def list_lengths(array: Any) -> Any:
    """An Arrow array, with a null for each list that is null."""
    return pc.list_value_length(getattr(array, "storage", array))


def is_text(kind: Any) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_bytes(kind: Any) -> bool:
    is_variable = kind in (pa.binary(), pa.large_binary(), pa.binary_view())
    return is_variable or bool(pa.types.is_fixed_size_binary(kind))


def is_list(kind: Any) -> bool:
    kinds = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType
    return isinstance(kind, (*kinds, pa.LargeListViewType)) and not pa.types.is_map(kind)


def _to_numpy(array: Any) -> Array:
    values: Array = array.to_numpy(zero_copy_only=False)
    return values


def _encoded(array: Any, load: Callable[[bytes], Any]) -> Encoded:
    _, offsets, data = array.buffers()
    wanted = slice(array.offset, array.offset + len(array) + 1)
    return Encoded(
        np.frombuffer(offsets or b"", np.int64)[wanted], np.frombuffer(data or b"", np.uint8), load
    )
