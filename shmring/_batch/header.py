"""The header that describes a batch in a slot.

It holds the batch's structure, which is a pickle with a placeholder for each array, and one
`ArraySpec` per placeholder. A worker encodes it once for all batches of one layout, and the
consumer decodes it once.
"""

import functools
import io
import pickle
import zlib
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import numpy.typing as npt

from shmring._batch.pickling import MemoryFile, Unpickler
from shmring._os import heap
from shmring._slots.slots import Bytes

Array = npt.NDArray[Any]

# "field": reached through plain containers, so it becomes whatever `output` asks for.
# "inner": inside some other object, which expects the kind of array it had.
# "host": like "inner", and never leaves host memory.
Role = Literal["field", "inner", "host"]

# Arrays up to this size are copied out of their slot, so that keeping labels keeps no slot leased.
SMALL_BYTES = 32 << 10

_NUMERIC = {"b1", "f2", "f4", "f8", "c8", "c16"} | {k + n for k in "iu" for n in "1248"}


class ArraySpec(NamedTuple):
    """One array, stored C-contiguous as `shape` and `dtype`."""

    offset: int
    nbytes: int
    dtype: Any  # What `np.dtype` accepts.
    shape: tuple[int, ...]
    axes: tuple[int, ...] | None = None  # The transposition that restores the original.
    tensor: bool = False  # It was a torch tensor.
    torch_dtype: str | None = None  # Set where numpy has none; `dtype` is then only its width.
    role: Role = "field"

    def stored(self, memory: Bytes) -> Array:
        """The array as it lies in `memory`, before `axes` and `torch_dtype` are applied."""
        if not self.nbytes:
            return np.empty(self.shape, self.dtype)
        return np.ndarray(self.shape, self.dtype, memory, self.offset)

    def numeric(self) -> bool:
        """Whether this is one of numpy's own dtypes, and torch and CuPy can hold it."""
        return isinstance(self.dtype, str) and self.dtype[1:] in _NUMERIC

    def first_rows(self, count: int) -> ArraySpec:
        nbytes = self.nbytes // self.shape[0] * count
        return self._replace(shape=(count, *self.shape[1:]), nbytes=nbytes)


class Placeholder:
    """What stands, in a batch that is about to be pickled, for an array that is in the slot."""

    __slots__ = ("spec",)

    def __init__(self, spec: ArraySpec) -> None:
        self.spec = spec


class Header(NamedTuple):
    """A batch in the first `nbytes` of a slot."""

    structure: bytes | ArraySpec  # A long one lies in the slot too.
    arrays: tuple[ArraySpec, ...]
    nbytes: int
    # The structure again, if it is quick to build: its kind, and a dict's keys. None is one array.
    flat: tuple[type | None, tuple[str, ...]] | None = None

    def assemble(self, memory: Bytes, arrays: Sequence[Any]) -> Any:
        """The batch, with `arrays` in its placeholders."""
        if self.flat is not None:
            kind, keys = self.flat
            if kind is dict:
                return dict(zip(keys, arrays, strict=True))
            return arrays[0] if kind is None else kind(arrays)
        pickled = self.structure
        if isinstance(pickled, bytes):
            unpickler = Unpickler(io.BytesIO(pickled))
        else:
            heap.expect_to_reuse(pickled.nbytes)  # For the byte strings in it.
            unpickler = Unpickler(MemoryFile(pickled.stored(memory).data))
        unpickler.arrays = arrays
        return unpickler.load()

    def checksum(self, memory: Bytes) -> int:
        """Equal for equal batches, whatever lies between their arrays."""
        pickled = self.structure
        total = zlib.crc32(pickled if isinstance(pickled, bytes) else pickled.stored(memory).data)
        for spec in self.arrays:
            total = zlib.crc32(memory[spec.offset : spec.offset + spec.nbytes].data, total)
        return total

    def encode(self) -> bytes:
        # Plain tuples pickle several times faster than named ones.
        arrays = [tuple(spec) for spec in self.arrays]
        return pickle.dumps((self.structure, arrays, self.nbytes, self.flat))


@functools.lru_cache(maxsize=16)
def decode_header(encoded: bytes) -> Header:
    structure, arrays, nbytes, flat = pickle.loads(encoded)
    return Header(structure, tuple(map(ArraySpec._make, arrays)), nbytes, flat)


def dtype_code(dtype: np.dtype[Any]) -> Any:
    """The cheapest form of `dtype` to pickle. Records and extension types have no short one."""
    return dtype.str if dtype.kind in "biufcmMSU" and dtype.isbuiltin != 2 else dtype


def is_ml_dtype(dtype: Any) -> bool:
    """Whether a dtype, or its code, is one that ml_dtypes adds to numpy, such as bfloat16."""
    return not isinstance(dtype, str) and dtype.type.__module__ == "ml_dtypes"
