"""Checks on the lengths from which batches and rows are planned."""

import zlib
from typing import Any

import numpy as np

from shmring._batch.header import Array


def as_lengths(lengths: Any) -> Array:
    """A copy, so that a later change to the caller's array cannot change a plan."""
    array = np.asarray(lengths)
    if array.ndim == 1 and not len(array):
        raise ValueError("lengths is empty. Pass one for each sample of the dataset.")
    if array.ndim != 1 or array.dtype.kind not in "iu" or np.ma.is_masked(lengths):
        raise TypeError(
            f"lengths must be a list or an array with one integer for each sample, not "
            f"{lengths!r:.80}."
        )
    if not 0 <= array.min() <= array.max() < 2**62:
        wrong = array.argmin() if array.min() < 0 else array.argmax()
        raise ValueError(f"Sample {wrong} cannot have the length {array[wrong]}. Check lengths.")
    return array.astype("<i4" if array.max() < 2**31 else "<i8")


def require_at_most(lengths: Array, most: int, limit: str, cure: str) -> None:
    if lengths.max() > most:
        raise ValueError(
            f"Sample {lengths.argmax()} has {lengths.max():,} tokens, which is over {limit}. "
            f"{np.count_nonzero(lengths > most):,} of the {len(lengths):,} samples are too long. "
            f"{cure}"
        )


def describe(lengths: Array) -> str:
    """For a saved state to agree with."""
    return f"{lengths.sum(dtype=np.int64)} in all, checksum {zlib.crc32(lengths.data):08x}"


def index_dtype(count: int) -> type[np.signedinteger[Any]]:
    return np.int32 if count < 2**31 else np.int64
