"""The columns that default collation fills: one for each leaf of a sample."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
lazy from torch.utils.data import default_collate

from shmring._batch import lossless, tensors, tree
from shmring._batch.header import Array, ArraySpec, Placeholder, is_ml_dtype
from shmring._batch.layout import RowFormat, move_to_front
from shmring._batch.writer import SlotWriter
from shmring._slots.slots import Bytes
from shmring.errors import BatchError

_NUMBERS = (int, float, complex, np.number, np.bool_, np.datetime64)
_QUICK_TYPES = (np.ndarray, int, float, bool, str, np.int64)


class LeafMismatch(Exception):
    """A sample has `value`, where the batch's first has what `expected` describes."""

    def __init__(self, value: Any, expected: str) -> None:
        self.value, self.expected = value, expected


class NoCommonDtype(Exception):
    """`examples` has a row for each dtype that was seen."""

    def __init__(self, examples: dict[str, int]) -> None:
        self.examples = examples

    def explain(self, field: str, describe: Callable[[int], str]) -> BatchError:
        seen = " and ".join(f"{dtype} in {describe(row)}" for dtype, row in self.examples.items())
        return BatchError(
            f"{f'Field {field}' if field else 'The sample'} is {seen}, and no one dtype "
            "holds all their values. Convert to one dtype in the dataset."
        )


class Column:
    """The same leaf of every sample. It serves batch after batch, between `open` and `clear`.

    `row_format` is None if the column is not in the layout; otherwise `spec` says where it lies.
    The collator itself stores a value of exactly `quick_type`, to spare a call for each sample.
    """

    row_format: RowFormat | None
    spec: ArraySpec

    def __init__(self, first: Any) -> None:
        self.type = type(first)
        self.quick_type = self.type if self.type in _QUICK_TYPES else None

    def fits(self, first: Any) -> bool:
        """Whether a column made for `first` would be this one."""
        raise NotImplementedError

    def open(self, memory: Bytes, size: int) -> None:
        raise NotImplementedError

    def add(self, row: int, value: Any) -> None:
        raise NotImplementedError

    def finish_in_place(self, memory: Bytes) -> bool:
        """For a full batch: complete the column at `spec`, if its values are of that format."""
        raise NotImplementedError

    def finish(self, writer: SlotWriter, rows: list[int]) -> Any:
        """This column's value in the batch, which has only those `rows`."""
        raise NotImplementedError

    def clear(self) -> None:
        raise NotImplementedError


class ArrayColumn(Column):
    """Arrays or tensors of one shape, each copied to its row at once."""

    rows: Array | None = None

    def __init__(self, first: Any, array: Array, torch_dtype: str | None) -> None:
        super().__init__(first)
        self.shape, self.dtype, self._torch_dtype = array.shape, array.dtype, torch_dtype
        tensor = tensors.is_tensor(first)
        self.row_format = RowFormat(array.shape, array.dtype, None, tensor, torch_dtype)
        self._other_dtypes: dict[int, Array] = {}  # By row.

    def fits(self, first: Any) -> bool:
        if type(first) is not self.type or (found := _as_array(first)) is None:
            return False
        array, torch_dtype = found
        same_dtype = array.dtype == self.dtype and torch_dtype == self._torch_dtype
        return same_dtype and array.shape == self.shape

    def open(self, memory: Bytes, size: int) -> None:
        self.rows = self.spec.stored(memory)

    def add(self, row: int, value: Any) -> None:
        found = (np.asarray(value), None) if isinstance(value, _NUMBERS) else _as_array(value)
        if found is None or found[0].shape != self.shape:
            raise LeafMismatch(value, f"shape {self.shape}")
        if type(value) is not self.type and hasattr(value, "__array__"):
            warn_if_subclass_is_lost(value)
        array, torch_dtype = found
        if array.dtype == self.dtype and torch_dtype == self._torch_dtype:
            assert self.rows is not None
            self.rows[row] = array
        else:
            self._other_dtypes[row] = _widen(array, torch_dtype).copy()

    def finish_in_place(self, memory: Bytes) -> bool:
        return not self._other_dtypes

    def finish(self, writer: SlotWriter, rows: list[int]) -> Any:
        assert self.rows is not None
        if not self._other_dtypes:
            move_to_front(self.rows, rows)
            return Placeholder(self.spec.first_rows(len(rows)))
        plain = _widen(self.rows, self._torch_dtype)
        values = {row: self._other_dtypes.get(row, plain[row, ...]) for row in rows}
        return _store(writer, _promote(values), self.spec.tensor)

    def clear(self) -> None:
        self.rows = None
        self._other_dtypes.clear()


class SubclassColumn(Column):
    """Tensors of a subclass, such as MONAI's, whose type and attributes only torch can batch."""

    row_format = None

    def __init__(self, first: Any) -> None:
        super().__init__(first)
        self._shape = tuple(first.shape)
        self._values: dict[int, Any] = {}  # By row.

    def fits(self, first: Any) -> bool:
        return type(first) is self.type and tuple(first.shape) == self._shape

    def open(self, memory: Bytes, size: int) -> None:
        """It is not in the layout, so there is nothing to open."""

    def add(self, row: int, value: Any) -> None:
        if not tensors.is_tensor(value) or tuple(value.shape) != self._shape:
            raise LeafMismatch(value, f"a {self.type.__name__} of shape {self._shape}")
        self._values[row] = value.clone()  # The dataset may reuse its memory for the next sample.

    def finish(self, writer: SlotWriter, rows: list[int]) -> Any:
        values = [self._values[row] for row in rows]
        if len({value.dtype for value in values}) > 1:
            arrays = {row: _widen(*tensors.to_numpy(self._values[row])) for row in rows}
            dtype = tensors.from_numpy(_promote(arrays), None).dtype
            values = [value.to(dtype) for value in values]
        return _collate_in_torch(values)

    def clear(self) -> None:
        self._values.clear()


class ValueColumn(Column):
    """Numbers, which become an array at the end, or any other objects, which stay a list."""

    def __init__(self, first: Any) -> None:
        super().__init__(first)
        if self.type is np.ndarray:  # It holds objects.
            self.quick_type = None
        array = _uniform([first])
        self.row_format = None if array is None else RowFormat((), array.dtype)
        self.values: list[Any] = []

    def fits(self, first: Any) -> bool:
        return type(first) is self.type and isinstance(first, (*_NUMBERS, str))

    def open(self, memory: Bytes, size: int) -> None:
        self.values = [None] * size

    def add(self, row: int, value: Any) -> None:
        if not isinstance(value, (int, float, str)):
            found = _as_array(value)
            if tree.items(value) is not None or (found and found[0].ndim):
                raise LeafMismatch(value, "a single value or object there")
        self.values[row] = value

    def finish_in_place(self, memory: Bytes) -> bool:
        if self.row_format is None:
            return False
        array = _uniform(self.values)
        if array is None or array.dtype != self.row_format.dtype:
            return False
        self.spec.stored(memory)[...] = array
        return True

    def finish(self, writer: SlotWriter, rows: list[int]) -> Any:
        values = [self.values[row] for row in rows]
        if (array := _uniform(values)) is not None:
            if self.row_format is None or array.dtype != self.row_format.dtype:
                return _store(writer, array, False)
            spec = self.spec.first_rows(len(rows))
            spec.stored(writer.memory())[...] = array
            return Placeholder(spec)
        if not all(isinstance(value, _NUMBERS) or _as_array(value) for value in values):
            return values
        arrays = [_widen(*(_as_array(value) or (np.asarray(value), None))) for value in values]
        if any(array.dtype.hasobject for array in arrays):
            return values
        stacked = _promote(dict(zip(rows, arrays, strict=True)))
        return _store(writer, stacked, any(map(tensors.is_tensor, values)))

    def clear(self) -> None:
        self.values = []


def column_for(first: Any) -> Column:
    if (found := _as_array(first)) is None:
        return ValueColumn(first)
    if not tensors.is_tensor(first):
        warn_if_subclass_is_lost(first)
    elif type(first).__module__ != "torch" and isinstance(_collate_in_torch([first]), type(first)):
        return SubclassColumn(first)
    return ArrayColumn(first, *found)


def warn_if_subclass_is_lost(value: Any) -> None:
    """For an array or a tensor whose numbers alone are about to be copied into a batch."""
    kind = type(value)
    if kind.__module__.partition(".")[0] not in ("numpy", "torch", "ml_dtypes"):
        warnings.warn(
            f"The batch holds the numbers of each {kind.__name__}, but not its type or attributes. "
            "Convert it in the dataset, or pass a collate_fn that keeps them.",
            RuntimeWarning,
            stacklevel=1,
        )


def describe_value(value: Any) -> str:
    """Describes one part of a sample, for a message."""
    if tree.items(value) is not None:
        return tree.node_of(value, ()).describe()
    return f"shape {tuple(value.shape)}" if _as_array(value) else f"type {type(value).__name__}"


def _collate_in_torch(values: list[Any]) -> Any:
    return default_collate([value.detach() if value.requires_grad else value for value in values])


def _promote(values: dict[int, Array]) -> Array:
    if (arrays := lossless.common(list(values.values()))) is None:
        raise NoCommonDtype({str(array.dtype): row for row, array in reversed(values.items())})
    return np.stack(arrays)


def _store(writer: SlotWriter, array: Array, tensor: bool) -> Placeholder:
    spec = writer.plan(array.shape, array.dtype, tensor)
    spec.stored(writer.memory())[...] = array
    return Placeholder(spec)


def _uniform(values: list[Any]) -> Array | None:
    """The array of `values`, if they are numbers of one type."""
    if len({*map(type, values)}) != 1 or not isinstance(values[0], _NUMBERS):
        return None
    array = np.array(values)
    # Integers past int64 come out as floats or objects.
    return array if array.dtype.kind in "biu" or not isinstance(values[0], int) else None


def _as_array(value: Any) -> tuple[Array, str | None] | None:
    """A view of a value that can be stacked, and the dtype's name if only torch has it."""
    if type(value) is np.ndarray:
        return None if value.dtype.hasobject else (value, None)
    if isinstance(value, np.ndarray):
        # Stacking would lose a mask.
        return None if hasattr(value, "mask") else _as_array(np.asarray(value))
    if isinstance(value, np.generic) and is_ml_dtype(value.dtype):  # numpy calls it no number.
        return np.asarray(value), None
    if tensors.is_tensor(value):
        try:
            return value.numpy(), None
        except TypeError, RuntimeError:
            if tensors.is_dense(value):
                return tensors.to_numpy(value)
    return None


def _widen(array: Array, torch_dtype: str | None) -> Array:
    """bfloat16 and the 8-bit floats all fit in a float32."""
    if torch_dtype is None:
        return array
    tensor = tensors.from_numpy(array, torch_dtype)
    widened: Array = (tensor.cfloat() if tensor.is_complex() else tensor.float()).numpy()
    return widened
