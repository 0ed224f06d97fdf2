"""Conversions between dtypes that keep every value, or say that they cannot."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shmring._batch.header import Array, is_ml_dtype

_NUMBERS = "biufc"


def convert(array: Array, dtype: np.dtype[Any]) -> Array | None:
    """`array` as `dtype`, or None if a value would change."""
    if array.dtype == dtype:
        return array
    if is_ml_dtype(array.dtype):
        return convert(array.astype(_wider(array.dtype)), dtype)
    if is_ml_dtype(dtype):
        return _to_ml_dtype(array, dtype)
    kinds = array.dtype.kind, dtype.kind
    if kinds[0] != kinds[1] and not all(kind in _NUMBERS for kind in kinds):
        return None
    # numpy calls a 64-bit integer safe in a float64, so those are checked by value.
    if array.itemsize < 8 and np.can_cast(array.dtype, dtype):
        return array.astype(dtype)
    # Taken by hand, because casting would warn about the imaginary part.
    source = array.real if kinds[0] == "c" != kinds[1] else array
    try:
        with np.errstate(all="ignore"):
            result = source.astype(dtype)
            back = (result.real if kinds[1] == "c" != kinds[0] else result).astype(array.dtype)
            # The way back finds rounding; the direct comparison finds a wrapped sign.
            same = (back == array) & (result == array)
    except TypeError, ValueError:
        return None
    return result if np.all(same | ((array != array) & (result != result))) else None


def common(arrays: Sequence[Array]) -> list[Array] | None:
    """All of `arrays` in their promoted dtype, or None if that would change a value."""
    try:
        dtype = np.result_type(*{array.dtype for array in arrays})
    except TypeError:
        return None
    results = []
    for array in arrays:
        if (result := convert(array, dtype)) is None:
            return None
        results.append(result)
    return results


def _wider(ml_dtype: np.dtype[Any]) -> np.dtype[Any]:
    """One of numpy's own dtypes that holds all its values."""
    return np.dtype("complex64" if "complex" in ml_dtype.name else "float32")


def _to_ml_dtype(array: Array, dtype: np.dtype[Any]) -> Array | None:
    """Checked by value, because ml_dtypes calls some casts safe that are not."""
    if (wide := convert(array, _wider(dtype))) is None:
        return None
    with np.errstate(all="ignore"):
        result = wide.astype(dtype)
    return result if np.array_equal(result.astype(wide.dtype), wide, equal_nan=True) else None
