"""Checksums of keys and samples that are equal in every process, to check a replay against.

They tell one order of the data from another. A large array counts by evenly spaced elements only,
so that a digest costs far less than copying the sample.
"""

import zlib
from collections.abc import Mapping, Set
from pathlib import PurePath
from typing import Any

import numpy as np

from shmring._batch import tensors

_ATOMS = frozenset({int, float, bool, complex, str, type(None)})
_MOST_ELEMENTS = 256
_MOST_ENTRIES = 64
_MOST_DEPTH = 32


def extend(digest: int | None, value: Any, thin_lists: bool = False) -> int | None:
    """The digest of all values so far, which starts at 0. None once one could not be read.

    With `thin_lists`, a long list counts as a large array does. Released states were made without.
    """
    if digest is None:
        return None
    try:
        return _extend(digest, value, _MOST_DEPTH, thin_lists)
    except Exception:  # It cannot be pickled, or it contains itself.
        return None


def _extend(digest: int, value: Any, depth: int, thin_lists: bool) -> int:
    kind = type(value)
    if kind is np.ndarray and not value.dtype.hasobject:
        return _extend_by_array(digest, value)
    if thin_lists and kind is list and len(value) > _MOST_ENTRIES:
        value = [len(value), *value[:: len(value) // _MOST_ENTRIES | 1]]
    if kind in _ATOMS or (kind in (list, tuple) and _ATOMS.issuperset(map(type, value))):
        return zlib.crc32(ascii(list(value) if kind is tuple else value).encode(), digest)
    if not depth:
        raise RecursionError
    if isinstance(value, (list, tuple)):
        for part in value:
            digest = _extend(digest, part, depth - 1, thin_lists)
        return digest
    if isinstance(value, (bytes, bytearray)):
        return _extend_by_array(digest, np.frombuffer(value, np.uint8))
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return _extend_by_array(digest, np.asarray(value))
    if tensors.is_tensor(value) and tensors.is_dense(value):
        return _extend_by_array(digest, tensors.to_numpy(value)[0])
    if isinstance(value, (Set, Mapping)):
        # A set's order changes from run to run, and so does that of a dict built from one.
        entries = value.items() if isinstance(value, Mapping) else value
        parts = sorted([_extend(0, entry, depth - 1, thin_lists) for entry in entries])
        return _extend(digest, parts, 0, thin_lists)
    return _extend(digest, _parts(value), depth - 1, thin_lists)


def _extend_by_array(digest: int, array: np.ndarray[Any, Any]) -> int:
    if array.size > _MOST_ELEMENTS:
        # An odd step, so that it does not keep to one column or one channel.
        elements = array.reshape(-1) if array.flags.c_contiguous else array.flat
        array = elements[:: array.size // _MOST_ELEMENTS | 1]
    return zlib.crc32(array.tobytes(), (digest + array.size) & 0xFFFFFFFF)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, PurePath):
        return [value.as_posix()]
    if isinstance(value, (np.ndarray, np.generic)):
        return [value.tolist()]
    if isinstance(value, type) or hasattr(value, "__qualname__"):
        return [value.__qualname__]
    # Any other object counts by what pickle would save of it.
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [reduced]
    return [reduced[1:3], *(list(items) for items in reduced[3:5] if items is not None)]
