"""The fields that a dataset or a Pipeline declares in its `spec`."""

import itertools
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from shmring._batch import lossless, tensors
from shmring._batch.header import Array
from shmring._batch.layout import Layout, flat_layout

_row_format = operator.attrgetter("shape", "dtype", "initial")


@dataclass(frozen=True, init=False)
class Field:
    """The shape and dtype of one sample's array.

    With `initial`, the row is set to that value before `fill` runs, so that padding never shows
    an older batch.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    initial: Any

    def __init__(
        self, shape: int | Iterable[int], dtype: npt.DTypeLike, initial: Any = None
    ) -> None:
        try:
            sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
        except TypeError:
            raise TypeError(f"A Field's shape is a tuple of integers, not {shape!r}.") from None
        if any(size < 0 for size in sizes):
            raise ValueError(
                f"A Field's shape cannot be {sizes}. Give the largest size, and pad with initial=0."
            )
        kind = np.dtype(dtype)
        if kind.hasobject or kind.shape or not kind.itemsize or not kind.isnative:
            raise TypeError(f"A Field needs a native dtype of fixed size, not {dtype!r}.")
        if initial is not None and (not np.isscalar(initial) or as_dtype(initial, kind) is None):
            raise ValueError(f"initial={initial!r} is not a single value that {kind} can hold.")
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", kind)
        object.__setattr__(self, "initial", initial)


def as_dtype(value: Any, dtype: np.dtype[Any]) -> Array | None:
    """`value` as an array of `dtype`, or None if that would narrow it."""
    if tensors.is_tensor(value):
        array, torch_dtype = tensors.to_numpy(value)
        if torch_dtype is not None:  # The array holds only the bits.
            array = (value.cfloat() if value.is_complex() else value.float()).numpy(force=True)
        return lossless.convert(array, dtype)
    array = np.asarray(value)
    if isinstance(value, (np.ndarray, np.generic)) or not array.dtype.kind == dtype.kind == "f":
        return lossless.convert(array, dtype)
    # Python's floats declare no width, so they are rounded to the field's, short of overflow.
    with np.errstate(over="ignore"):
        result = array.astype(dtype)
    return result if np.array_equal(np.isinf(result), np.isinf(array)) else None


def layout_of(spec: Any, rows: int) -> Layout:
    """Check a user's `spec`, and lay out `rows` samples of it."""
    fields: tuple[Any, ...] = ()
    if isinstance(spec, (tuple, list)):
        kind: type = type(spec) if hasattr(spec, "_make") else tuple
        names, fields = (), tuple(spec)
    elif isinstance(spec, (dict, Mapping)):
        kind, names, fields = dict, tuple(spec), tuple(spec.values())
    if not fields or not all(map(isinstance, fields, itertools.repeat(Field))):
        raise TypeError(
            f"spec must be a dict or a tuple of shmring.Field, not {spec!r}. "
            'For example: {"image": Field((224, 224, 3), "uint8"), "label": Field((), "int64")}.'
        )
    return flat_layout(kind, names, tuple(map(_row_format, fields)), rows)
