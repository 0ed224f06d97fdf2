"""The fields of an item while its `write` block is open.

A slot still holds an older item, so a field that the block forgets would look like data. A field
without `initial` is therefore marked at its start, middle and end, and must not keep all three.
A field of under four bytes may rightly equal any mark, so it starts as zero instead.
"""

import os
from typing import Any, NamedTuple

import numpy as np

from shmring._batch.header import Array, ArraySpec
from shmring._batch.layout import Layout
from shmring._batch.rows import Row, unwritten_field
from shmring._slots.slots import Bytes
from shmring.errors import RingError

_MARK = os.urandom(8)  # Too long to be written by chance.
_SHORT_MARK = np.uint32(0x7FA5C3E1).tobytes()  # As a float32, a NaN that no arithmetic gives.
_NOTHING = np.empty(0)


class FieldPlan(NamedTuple):
    name: Any
    spec: ArraySpec
    initial: Any
    mark: bytes
    spans: list[slice]


def plan_fields(layout: Layout) -> list[FieldPlan]:
    assert layout.structure is not None
    fields = zip(layout.structure.keys, layout.formats, layout.header.arrays, strict=True)
    return [FieldPlan(name, spec, row.initial, *_marks(spec)) for name, row, spec in fields]


class Draft(Row):
    __slots__ = ("_fields", "_memory")

    def __init__(self, fields: list[FieldPlan], named: bool, memory: Bytes) -> None:
        super().__init__({}, named, 0)
        self._fields = fields
        self._memory: memoryview | None = memory.data
        for name, spec, initial, mark, spans in fields:
            self._columns[name] = spec.stored(memory)
            if initial is not None:
                self._columns[name].fill(initial)
            else:
                for span in spans:
                    self._memory[span] = mark

    def _require_written(self) -> None:
        assert self._memory is not None
        for name, spec, initial, mark, spans in self._fields:
            if initial is not None or not spec.nbytes or name in self._assigned:
                continue
            for span in spans:
                if self._memory[span] != mark:
                    break
            else:
                if any(mark) or name not in self._viewed:
                    raise unwritten_field(name)

    def _close(self) -> None:
        self._memory, self._columns = None, dict.fromkeys(self._columns, _NOTHING)

    def _column(self, name: Any) -> Array:
        if self._memory is None:
            raise RingError("This item's write() block has ended. Write its fields inside it.")
        return super()._column(name)


def _marks(spec: ArraySpec) -> tuple[bytes, list[slice]]:
    """The mark, and the bytes of the slot that get it. Those spans never overlap."""
    size = spec.nbytes
    if size < len(_SHORT_MARK):
        is_flags = np.dtype(spec.dtype).kind == "b"  # Those are only ever 0 or 1.
        mark = (b"\xa5" if is_flags else b"\0") * size
        return mark, [slice(spec.offset, spec.offset + size)]
    mark = _MARK if size >= len(_MARK) else _SHORT_MARK
    count, spare = min(3, size // len(mark)), size - len(mark)
    starts = (spec.offset, spec.offset + spare, spec.offset + spare // 2)[:count]
    return mark, [slice(start, start + len(mark)) for start in starts]
