"""The rows of a slot as `fill` and `preprocess` see them.

A slot still holds an older batch, so a field that they forget would look like data. A row notes
which fields were assigned and which were given out as views. Writes through a view cannot be seen,
so fields without `initial` are marked at their start, middle and end beforehand, and must not come
back with all three marks.
"""

from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np

from shmring._batch.header import Array
from shmring._batch.layout import Layout
from shmring._batch.spec import as_dtype
from shmring._slots.slots import Bytes
from shmring.errors import BatchError

_MARK, _OTHER_MARK = 0xA5, 0x5A
_MARK_BYTES = 8


class Row:
    """One sample's fields. Indexing gives a writable view; assignment copies, with checks."""

    __slots__ = ("_assigned", "_columns", "_named", "_row", "_viewed")

    def __init__(self, columns: dict[Any, Array], named: bool, row: int) -> None:
        self._columns, self._named, self._row = columns, named, row
        self._assigned: list[Any] = []
        self._viewed: list[Any] = []

    def __getitem__(self, name: Any) -> Array:
        view = self._column(name)[self._row, ...]
        self._viewed.append(name)
        return view

    def __setitem__(self, name: Any, value: Any) -> None:
        column = self._column(name)
        array = as_dtype(value, column.dtype)
        if array is None:
            given = getattr(value, "dtype", None) or f"{value!r:.60}"
            raise BatchError(
                f"Field {name!r} is {column.dtype}, which cannot hold the values given ({given}). "
                "Convert them yourself with astype, or declare a wider dtype."
            )
        if array.shape != column.shape[1:]:
            raise BatchError(
                f"Field {name!r} has shape {column.shape[1:]}, but was given {array.shape}. "
                f"Resize the value, or write a part of the row: out[{name!r}][:n] = value."
            )
        column[self._row] = array
        # `out[name] += 1` is an assignment too, but of what the slot held before.
        if name not in self._viewed:
            self._assigned.append(name)

    def __iter__(self) -> Iterator[Any]:
        """Names for a dict spec and views for a tuple, as those containers give."""
        return iter(self._columns) if self._named else map(self.__getitem__, self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def keys(self) -> list[Any]:
        return list(self._columns)

    def values(self) -> list[Array]:
        return [self[name] for name in self._columns]

    def items(self) -> list[tuple[Any, Array]]:
        return [(name, self[name]) for name in self._columns]

    def _column(self, name: Any) -> Array:
        try:
            return self._columns[name]
        except KeyError:
            raise KeyError(f"spec has no field {name!r}; it has {self.keys()}") from None


class RowFiller:
    """Has `write(row, out)` fill `count` rows of a batch. Row 0 here is the batch's row `first`."""

    def __init__(
        self,
        layout: Layout,
        memory: Bytes,
        first: int,
        count: int,
        write: Callable[[int, Row], object],
    ) -> None:
        assert layout.structure is not None
        self._write, self._named = write, layout.structure.kind is dict
        self._rows: dict[int, Row] = {}
        self._columns: dict[Any, Array] = {}
        self._initial: list[tuple[Array, Any]] = []
        self._marks: dict[Any, Array] = {}
        fields = zip(layout.structure.keys, layout.formats, layout.header.arrays, strict=True)
        for name, row_format, spec in fields:
            column = self._columns[name] = spec.stored(memory)[first : first + count]
            size = spec.nbytes // layout.rows
            if row_format.initial is not None:
                self._initial.append((column, row_format.initial))
            elif size:
                width = min(_MARK_BYTES, size)
                start, strides = spec.offset + first * size, (size, (size - width) // 2, 1)
                self._marks[name] = np.ndarray((count, 3, width), np.uint8, memory, start, strides)
                self._marks[name][...] = _MARK

    def fill(self, row: int) -> None:
        for column, value in self._initial:
            column[row] = value
        out = self._rows[row] = Row(self._columns, self._named, row)
        self._write(row, out)

    def unwritten(self, failed: Container[int]) -> dict[int, Exception]:
        """An error for each row, other than the `failed` ones, in which a field was not written."""
        suspects: dict[int, list[Any]] = {}
        for name, marks in self._marks.items():
            if bytes([_MARK]) * (3 * marks.shape[2]) not in marks.tobytes():
                continue  # The usual case, at a fraction of the cost.
            for row in (marks == _MARK).all(axis=(1, 2)).nonzero()[0].tolist():
                if row not in failed and name not in self._rows[row]._assigned:
                    suspects.setdefault(row, []).append(name)
        errors: dict[int, Exception] = {}
        for row, names in suspects.items():
            try:
                self._require_written(row, names)
            except Exception as error:
                errors[row] = error
        return errors

    def _require_written(self, row: int, names: list[Any]) -> None:
        missing = [name for name in names if name not in self._rows[row]._viewed]
        if not missing:
            # What was written through a view may equal the mark. It cannot equal both marks.
            for name in names:
                self._marks[name][row] = _OTHER_MARK
            self.fill(row)
            missing = [name for name in names if (self._marks[name][row] == _OTHER_MARK).all()]
        if missing:
            raise unwritten_field(missing[0])


def unwritten_field(name: Any) -> BatchError:
    return BatchError(
        f"Field {name!r} was not written, and would show an older batch. "
        "Write it (OpenCV ignores a dst of the wrong shape or dtype), or "
        "declare it with initial=0 if it may stay empty."
    )
