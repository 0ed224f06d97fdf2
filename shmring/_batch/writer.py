"""Lays one batch out in a slot, in the worker, growing the slot when the batch does not fit."""

import math
import weakref
from typing import Any, NamedTuple

import numpy as np

from shmring._batch import tensors, tree
from shmring._batch.header import Array, ArraySpec, Header, Placeholder, Role, dtype_code
from shmring._batch.layout import Layout, StructurePickler
from shmring._os.memory import round_to_huge_pages, round_up
from shmring._slots.arena import ALIGNMENT
from shmring._slots.segment import Segment
from shmring._slots.slots import BYTE, Bytes, require_ring
from shmring.errors import BatchError, ShmringError

_LONG_STRUCTURE = 16 << 10


class _Loan(NamedTuple):
    """An array in the slot that the user's code was given."""

    address: int
    spec: ArraySpec
    root: weakref.ref[Bytes]


class SlotWriter:
    """Hands out the slot's bytes from the front.

    `least` is the size a slot starts with. The first tasks of a ring pass `slots_to_come`, so
    that a ring which cannot fit is refused before it is built.
    """

    def __init__(self, segment: Segment, least: int = 0, slots_to_come: int = 0) -> None:
        self.loans: list[_Loan] = []
        self._segment, self._least, self._slots_to_come = segment, least, slots_to_come
        self._was_empty = not segment.view and not segment.reserved()
        self._used = 0

    def plan(self, shape: tuple[int, ...], dtype: np.dtype[Any], tensor: bool = False) -> ArraySpec:
        """Set bytes aside for an array. They exist after the next call of `memory`."""
        offset = round_up(self._used, ALIGNMENT)
        nbytes = math.prod(shape) * dtype.itemsize
        self._used = offset + nbytes
        return ArraySpec(offset, nbytes, dtype_code(dtype), shape, None, tensor)

    def memory(self, size: int = 0) -> Bytes:
        """The slot, long enough for all that was planned. Its first `size` bytes count as used."""
        if size > self._used:
            self._used = size
        segment = self._segment
        if self._used > len(segment.view) or not segment.view:
            self._grow(max(self._used, 1))
        return np.frombuffer(segment.view, BYTE)

    def arrays_of(self, layout: Layout) -> list[Array]:
        """Make room for a batch of that layout, and return its columns for the caller to fill."""
        memory = self.memory(layout.header.nbytes)
        return [spec.stored(memory) for spec in layout.header.arrays]

    def lend(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """An array in the slot for the user's code. `pack` does not copy it or its dense views."""
        spec = self.plan(shape, dtype)
        root = self.memory()
        array = spec.stored(root)
        self.loans.append(_Loan(array.ctypes.data, spec, weakref.ref(root)))
        return array

    def still_lent(self) -> bool:
        """Whether the user's code kept a lent array, so that the slot must not be reused."""
        return any(loan.root() is not None for loan in self.loans)

    def offset_of(self, array: Array) -> int | None:
        """Where a contiguous array lies in the slot, if it is part of a lent one."""
        for address, spec, root in self.loans:
            ahead = array.ctypes.data - address
            # Once the root is dead its mapping may be gone, and another array may have its address.
            if 0 <= ahead <= spec.nbytes - array.nbytes and root() is not None:
                return spec.offset + ahead
        return None

    def pack(self, batch: object) -> Header:
        """Copy into the slot whatever arrays of `batch` are not there yet, and describe it."""
        pickler = _BatchPickler(self, batch)
        try:
            parts = pickler.dump_in_parts(batch)
        except ShmringError:
            raise
        except Exception as error:
            raise BatchError(
                f"The batch cannot leave its process, because part of it cannot be pickled: "
                f"{error}. Use arrays, containers and picklable objects only."
            ) from error
        length = sum(map(len, parts))
        is_long = length > _LONG_STRUCTURE
        structure = self.plan((length,), BYTE) if is_long else b"".join(parts)
        if self._used:
            memory = self.memory()
            for spec, source in pickler.copies:
                spec.stored(memory)[...] = source
            if isinstance(structure, ArraySpec):
                np.concatenate(parts, out=structure.stored(memory))
        return Header(structure, tuple(pickler.arrays), self._used)

    def _grow(self, size: int) -> None:
        if size > self._segment.reserved():
            room = max(size, self._least) if self._was_empty else size + size // 4
            if self._slots_to_come:
                require_ring(self._slots_to_come, room)
                self._slots_to_come = 0
            self._segment.reserve(round_to_huge_pages(room))
        self._segment.mapping(size, populate=True)


class _BatchPickler(StructurePickler):
    """Gives each array of a batch its bytes in the slot, and lists the `copies` that fill them."""

    def __init__(self, writer: SlotWriter, batch: object) -> None:
        super().__init__()
        self.copies: list[tuple[ArraySpec, Array]] = []
        self._writer, self._batch = writer, batch
        self._roles: dict[int, Role] | None = None
        # For each array that stays where it was lent: its bytes in the slot, and its owner.
        self._in_place: list[tuple[range, object]] = []

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) in (np.ndarray, np.memmap):
            if not obj.dtype.hasobject:
                return self.set_apart(self._placeholder(obj, obj, False, None))
        elif tensors.is_tensor(obj) and tensors.is_dense(obj) and tensors.has_plain_state(obj):
            array, torch_dtype = tensors.to_numpy(obj)
            placeholder = self._placeholder(obj, array, True, torch_dtype)
            if type(obj).__module__ == "torch" and not obj.requires_grad and not vars(obj):
                return self.set_apart(placeholder)
            return tensors.restore, (placeholder, type(obj), obj.requires_grad, vars(obj))
        elif tensors.is_tensor(obj) and (parts := tensors.sparse_parts(obj)):
            return tensors.build_sparse, parts
        return super().reducer_override(obj)

    def _placeholder(
        self, obj: object, array: Array, tensor: bool, torch_dtype: str | None
    ) -> Placeholder:
        if self._roles is None:
            self._roles = _roles_in(self._batch)
        axes = None
        if not array.flags.c_contiguous:
            # A permuted array, such as a channels-last one, keeps its memory order.
            order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
            if array.transpose(order).flags.c_contiguous:
                array = array.transpose(order)
                axes = tuple(order.index(axis) for axis in range(array.ndim))
        offset = self._offset_in_place(obj, array)
        if offset is None:
            spec = self._writer.plan(array.shape, array.dtype)
            self.copies.append((spec, array))
            offset = spec.offset
        code, role = dtype_code(array.dtype), self._roles.get(id(obj), "inner")
        return Placeholder(
            ArraySpec(offset, array.nbytes, code, array.shape, axes, tensor, torch_dtype, role)
        )

    def _offset_in_place(self, obj: Any, array: Array) -> int | None:
        """None if the array must be copied.

        Under torch's loader, only tensors of one storage still share memory when they arrive. So
        an array that overlaps any other is copied, and a write to it changes no other field.
        """
        offset = self._writer.offset_of(array) if array.flags.c_contiguous else None
        if offset is None:
            return None
        span = range(offset, offset + array.nbytes)
        owner = obj.untyped_storage() if tensors.is_tensor(obj) else obj
        for taken, other in self._in_place:
            if other is not owner and span.start < taken.stop and taken.start < span.stop:
                return None
        self._in_place.append((span, owner))
        return offset


def _roles_in(batch: object) -> dict[int, Role]:
    """By `id`. What is not listed is "inner"."""
    roles: dict[int, Role] = {}
    for value in tree.reachable(batch):
        roles.setdefault(id(value), "field")
        if isinstance(value, tuple) and type(value).__name__ == "PackedSequence":
            roles[id(value[1])] = "host"  # torch insists on `batch_sizes` being on the CPU.
    return roles
