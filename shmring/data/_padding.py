"""Writing one field's arrays into a padded batch. In a worker, the batch lies in the slot."""

import itertools
from typing import Any

import numpy as np

from shmring._batch import stacking
from shmring._batch.header import Array


def padded_vectors(vectors: list[Array], width: int, padding: Any, is_left: bool) -> Array:
    """For arrays of one axis and one dtype. One call copies every row and its padding."""
    batch = stacking.empty((len(vectors), width), vectors[0].dtype)
    filler = np.empty(width, batch.dtype)
    filler[:] = padding
    fillers = [filler[length:] for length in map(len, vectors)]
    pairs = zip(fillers, vectors, strict=True) if is_left else zip(vectors, fillers, strict=True)
    np.concatenate(list(itertools.chain.from_iterable(pairs)), out=batch.reshape(-1))
    return batch


def write_padded(batch: Array, arrays: list[Array], padding: Any, axis: int, is_left: bool) -> None:
    """For any arrays. `is_left` is about `axis`, and the other axes are padded at their end."""
    width, rest = batch.shape[1 + axis], batch.shape[2:]
    for row, array in zip(batch, arrays, strict=True):
        if not array.size:
            row[...] = padding
        elif axis == 0 and not is_left and array.shape[1:] == rest:  # Each entry is written once.
            row[: len(array)], row[len(array) :] = array, padding
        else:
            place = [slice(size) for size in array.shape]
            if is_left:
                place[axis] = slice(width - array.shape[axis], width)
            row[...] = padding
            row[tuple(place)] = array


def mask_of(lengths: list[int], width: int, is_left: bool) -> Array:
    """1 for each row's real entries, and 0 for its padding."""
    mask = stacking.empty((len(lengths), width), np.dtype(np.int64))
    mask.fill(1)
    rows = mask[:, ::-1] if is_left else mask
    for row, length in enumerate(lengths):
        if length < width:
            rows[row, length:] = 0
    return mask
