"""Default collation: each sample's arrays go to their rows as soon as the sample exists.

The first sample to arrive fixes the batch's structure. Samples may arrive in any order, from
several threads, and the batch is the same. A batch that is laid out like the one before it reuses
that one's columns and header, which is most of the cost of a small batch.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmring._batch import tree
from shmring._batch.columns import LeafMismatch, NoCommonDtype, column_for, describe_value
from shmring._batch.layout import flat_layout, layout_for
from shmring._batch.writer import SlotWriter
from shmring.errors import BatchError

_NDARRAY = np.ndarray


class _Plan:
    """The structure, the columns and the layout that a batch's first sample calls for."""

    def __init__(self, sample: Any, size: int) -> None:
        leaves: list[Any] = []
        self.structure = structure = tree.flatten(sample, leaves)
        self.columns: list[Any] = [column_for(leaf) for leaf in leaves]
        self.size = size
        self.reusable = tree.is_plain(structure)
        # A sample of this type and length is its own list of leaves.
        flat = structure is not None and not any(structure.children) and structure.kind is not dict
        self.flat_type = type(sample) if flat else None
        in_slot = [column for column in self.columns if column.row_format is not None]
        formats = tuple(column.row_format for column in in_slot)
        # If the layout's header does not describe the batch, it serves only for its offsets.
        self.describes_batch = self.reusable and len(in_slot) == len(leaves)
        if self.describes_batch:
            self.layout = layout_for(structure, formats, size)
        else:
            self.layout = flat_layout(list, (), formats, size)
        for column, spec in zip(in_slot, self.layout.header.arrays, strict=True):
            column.spec = spec

    def fits(self, sample: Any, size: int) -> bool:
        """Whether a plan made for `sample` would be this one."""
        if size != self.size:
            return False
        leaves = sample
        if type(sample) is not self.flat_type or len(sample) != len(self.columns):
            leaves = []
            structure = tree.flatten(sample, leaves)
            if not tree.is_plain(structure) or structure != self.structure:
                return False
        for column, leaf in zip(self.columns, leaves, strict=True):  # noqa: SIM110  (quicker)
            if not column.fits(leaf):
                return False
        return True


class Collator:
    """Builds one batch at a time, between `open` and `close`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._errors: dict[int, Exception] = {}
        self._plan: _Plan | None = None  # Of this batch, once it has a sample.
        self._last_plan: _Plan | None = None

    def open(self, writer: SlotWriter, size: int, describe: Callable[[int], str]) -> None:
        """Begin a batch of up to `size` rows. `describe(row)` names a sample in errors."""
        self._writer, self._size, self._describe = writer, size, describe

    def add(self, row: int, sample: Any) -> None:
        """It never raises. A mismatch fails the whole batch in `finish`, even with on_error."""
        try:
            plan = self._plan or self._begin(row, sample)
            columns, leaves = plan.columns, sample
            if type(sample) is not plan.flat_type or len(sample) != len(columns):
                tree.flatten_as(plan.structure, sample, leaves := [])
            # The usual cases are inlined: after a large copy, a Python call misses the CPU's cache.
            for column, leaf in zip(columns, leaves):  # noqa: B905  (a keyword makes zip slow)
                kind = type(leaf)
                if kind is not column.quick_type:
                    column.add(row, leaf)
                elif kind is not _NDARRAY:
                    column.values[row] = leaf
                elif leaf.dtype is column.dtype and leaf.shape == column.shape:
                    column.rows[row] = leaf
                else:
                    column.add(row, leaf)
        except tree.StructureMismatch as found:
            self._errors[row] = self._mismatch(row, found.path, found.value, found.node.describe())
        except LeafMismatch as found:
            path = tree.paths(plan.structure)[columns.index(column)]
            self._errors[row] = self._mismatch(row, path, found.value, found.expected)
        except Exception as error:
            self._errors[row] = error

    def finish(self, rows: Sequence[int]) -> bytes:
        """The encoded header of a batch of the `rows` that were added, which ascend."""
        if self._errors:
            raise self._errors[min(self._errors)]
        plan = self._plan
        assert plan is not None
        if plan.describes_batch and len(rows) == self._size:
            for column in plan.columns:
                if not column.finish_in_place(self._memory):
                    break
            else:
                return plan.layout.encoded_header
        leaves: list[Any] = []
        try:
            for column in plan.columns:
                leaves.append(column.finish(self._writer, list(rows)))
        except NoCommonDtype as found:
            path = tree.paths(plan.structure)[len(leaves)]
            raise found.explain(_field_name(path), self._describe) from None
        return self._writer.pack(tree.unflatten(plan.structure, iter(leaves))).encode()

    def close(self) -> None:
        """Let go of the slot and of the samples' objects."""
        plan, self._plan = self._plan, None
        if plan is not None:
            for column in plan.columns:
                column.clear()
            self._last_plan = plan if plan.reusable else None
            del self._memory
        self._errors.clear()
        del self._writer, self._describe

    def _begin(self, row: int, sample: Any) -> _Plan:
        with self._lock:
            if self._errors:
                raise self._errors[min(self._errors)]
            if self._plan is None:
                plan = self._last_plan
                if plan is None or not plan.fits(sample, self._size):
                    plan = _Plan(sample, self._size)
                self._memory = self._writer.memory(plan.layout.header.nbytes)
                for column in plan.columns:
                    column.open(self._memory, self._size)
                self._first_row, self._plan = row, plan
            return self._plan

    def _mismatch(self, row: int, path: tuple[Any, ...], value: Any, expected: str) -> BatchError:
        sample = self._describe(row)
        subject = f"Field {_field_name(path)} of {sample}" if path else sample
        return BatchError(
            f"{subject[0].upper()}{subject[1:]} has {describe_value(value)}, but the batch's first "
            f"({self._describe(self._first_row)}) has {expected}. Make the samples "
            "agree in the dataset (resize, pad, convert to RGB), or pass collate_fn."
        )


def _field_name(path: tuple[Any, ...]) -> str:
    return "".join(f"[{key!r}]" if depth else repr(key) for depth, key in enumerate(path))
