"""Where the columns of a batch lie in a slot, when their shapes and dtypes are known beforehand.

Everything that writes such a batch gets its layout from `layout_for` or `flat_layout`. Equal
arguments give equal offsets in every process, and a header that is encoded only once.
"""

import functools
import math
import zlib
from typing import Any, NamedTuple

import numpy as np

from shmring._batch import pickling, tree
from shmring._batch.header import Array, ArraySpec, Header, Placeholder, dtype_code
from shmring._os.memory import round_up
from shmring._slots.arena import ALIGNMENT
from shmring._slots.slots import Bytes


class RowFormat(NamedTuple):
    """One sample's part of a column. A plain tuple of its first entries will do instead."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    initial: Any = None
    tensor: bool = False
    torch_dtype: str | None = None


class Layout:
    """`rows` samples, with one column for each leaf of `structure`."""

    def __init__(
        self, structure: tree.Structure, formats: tuple[tuple[Any, ...], ...], rows: int
    ) -> None:
        self.structure, self.rows = structure, rows
        self.formats = [RowFormat(*parts) for parts in formats]
        arrays, end = [], 0
        for row in self.formats:
            shape = (rows, *row.shape)
            offset, nbytes = round_up(end, ALIGNMENT), math.prod(shape) * row.dtype.itemsize
            code = dtype_code(row.dtype)
            arrays.append(ArraySpec(offset, nbytes, code, shape, None, row.tensor, row.torch_dtype))
            end = offset + nbytes
        pickler = StructurePickler()
        pickled = pickler.dumps(tree.unflatten(structure, map(Placeholder, arrays)))
        self.header = Header(pickled, tuple(arrays), end, _flat(structure))
        self.encoded_header = self.header.encode()
        self._shortened: dict[int, Header] = {rows: self.header}

    @functools.cached_property
    def checksum(self) -> int:
        return zlib.crc32(repr((tree.paths(self.structure), self.header.arrays)).encode())

    @functools.cached_property
    def encoded_row_header(self) -> bytes:
        """For a layout of one row: the header of that row as a sample, with no batch axis."""
        arrays = tuple(spec._replace(shape=spec.shape[1:]) for spec in self.header.arrays)
        return self.header._replace(arrays=arrays).encode()

    def first_rows(self, count: int) -> Header:
        """The header of a batch that has only these."""
        if count not in self._shortened:
            arrays = tuple(spec.first_rows(count) for spec in self.header.arrays)
            self._shortened[count] = self.header._replace(arrays=arrays)
        return self._shortened[count]

    def close_gaps(self, memory: Bytes, rows: list[int]) -> None:
        """Move `rows`, which ascend, to the front of every column."""
        for spec in self.header.arrays:
            move_to_front(spec.stored(memory), rows)


layout_for = functools.lru_cache(maxsize=64)(Layout)


@functools.lru_cache(maxsize=64)
def flat_layout(
    kind: type | None, names: tuple[Any, ...], formats: tuple[tuple[Any, ...], ...], rows: int
) -> Layout:
    """For a tuple, a list or a dict of arrays, or for one bare array if `kind` is None.

    Only a dict has `names`.
    """
    structure = None if kind is None else tree.flat(kind, names or range(len(formats)))
    return Layout(structure, formats, rows)


class StructurePickler(pickling.Pickler):
    """Pickles a batch that holds placeholders, and lists their specs in `arrays`."""

    def __init__(self) -> None:
        super().__init__()
        self.arrays: list[ArraySpec] = []

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is Placeholder:
            return self.set_apart(obj)
        return super().reducer_override(obj)

    def set_apart(self, placeholder: Placeholder) -> tuple[Any, ...]:
        self.arrays.append(placeholder.spec)
        return pickling.array_at, (len(self.arrays) - 1,)


def _flat(structure: tree.Structure) -> tuple[type | None, tuple[str, ...]] | None:
    if structure is None:
        return None, ()
    is_builtin = structure.kind in (dict, tuple, list) and tree.is_plain(structure)
    return (structure.kind, structure.keys) if is_builtin and not any(structure.children) else None


def move_to_front(column: Array, rows: list[int]) -> None:
    for new, old in enumerate(rows):
        if new != old:
            column[new] = column[old]
