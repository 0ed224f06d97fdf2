"""Reading other datasets' samples, and telling the numbers in them from the rest."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shmring._batch import tensors
from shmring._batch.header import Array, is_ml_dtype
from shmring._compat import torch as torch_compat
from shmring.errors import BatchError

_NUMBERS = (int, float, complex, np.number, np.bool_)


def reads_many_at_once(dataset: Any) -> bool:
    has_method = callable(getattr(dataset, "__getitems__", None))
    return has_method and not torch_compat.only_forwards_getitems(dataset)


def read_many(dataset: Any, indices: list[int]) -> Sequence[Any]:
    if reads_many_at_once(dataset):
        return list(dataset.__getitems__(indices))
    return [dataset[index] for index in indices]


def is_numeric(value: Any) -> bool:
    """Whether it is a number, an array or a tensor, or a list of numbers or of such lists."""
    if isinstance(value, np.ndarray):
        return holds_numbers(value) and not hasattr(value, "mask")
    while type(value) is list and value and type(value[0]) is list:
        value = value[0]
    if type(value) is list:
        return not value or (isinstance(value[0], _NUMBERS) and isinstance(value[-1], _NUMBERS))
    return isinstance(value, _NUMBERS) or (tensors.is_tensor(value) and tensors.is_dense(value))


def holds_numbers(array: Array) -> bool:
    return array.dtype.kind in "biufc" or is_ml_dtype(array.dtype)


def as_arrays(values: list[Any], what: str) -> tuple[list[Array], str | None]:
    """The arrays, and the name of their dtype if only torch has it."""
    try:
        pairs = list(map(_as_array, values))
    except ValueError:
        pairs = []
    torch_dtypes = {torch_dtype for array, torch_dtype in pairs if array.size} or {None}
    if not pairs or len(torch_dtypes) > 1 or not all(holds_numbers(a) for a, _ in pairs):
        raise BatchError(
            f"{what} cannot be padded. Within a sample its rows must be equally long and "
            "hold only numbers, and a dtype such as bfloat16 must be that of all samples."
        )
    arrays = [array for array, _ in pairs]
    if any(map(_has_rounded_an_integer, values, arrays, strict=True)):
        raise BatchError(
            f"{what} has integers that would be rounded to floats. Make it an array in "
            "the dataset, as with np.array(hashes, np.uint64)."
        )
    return arrays, torch_dtypes.pop()


def _has_rounded_an_integer(value: Any, array: Array) -> bool:
    """numpy makes floats of a list that has a float, or integers both within and past int64."""
    if type(value) is not list or array.dtype.kind not in "fc":
        return False
    large = np.abs(array) >= 2**53  # Smaller integers are exact.
    numbers = np.array(value, object)[large] if large.any() else ()
    return any(isinstance(n, int | np.integer) and int(n) != int(float(n)) for n in numbers)


def _as_array(value: Any) -> tuple[Array, str | None]:
    if tensors.is_tensor(value):
        return tensors.to_numpy(value)
    return np.asarray(value, np.int64 if type(value) is list and not value else None), None
