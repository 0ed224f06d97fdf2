"""An item on its way to a worker. Once it is packed, nothing the caller does can change it."""

import functools
import io
import os
import reprlib
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from shmring._batch import pickling, tensors
from shmring._batch.header import SMALL_BYTES, Array, ArraySpec, dtype_code
from shmring._output.host import host_arrays
from shmring._pipeline.inputs import InputArena
from shmring._slots.arena import Block
from shmring._slots.segment import Segment
from shmring._slots.slots import BYTE

_IMMUTABLE = (str, int, float, type(None))
_BYTE_STRINGS = frozendict({"bytes": bytes, "bytearray": bytearray})


class Item(NamedTuple):
    """It travels as a plain tuple, which pickles several times faster."""

    name: str  # For messages.
    value: Any  # The item itself if it is immutable, else its pickle as bytes.
    # What the pickle left in the arena: the name of each value's type, and its `ArraySpec`.
    stored: tuple[tuple[str, tuple[Any, ...]], ...] = ()


def pack(value: Any, name: str, arena: InputArena, blocks: list[Block]) -> Item:
    """Tensors, and large arrays and bytes, go to the arena. Their blocks are added to `blocks`."""
    if type(value) in _IMMUTABLE:
        return Item(name, value)
    pickler = _ItemPickler(arena, blocks)
    return Item(name, pickler.dumps(value), tuple(pickler.stored))


def unpack(item: Item, segment: Segment) -> Any:
    """A private copy, so that `preprocess` may change or keep it. A redone task gets its own."""
    if type(item.value) is not bytes:
        return item.value
    values = []
    for type_name, parts in item.stored:
        spec = ArraySpec(*parts)
        memory = np.frombuffer(segment.mapping(spec.offset + spec.nbytes), BYTE)
        if type_name in _BYTE_STRINGS:
            values.append(_BYTE_STRINGS[type_name](spec.stored(memory).data))
        else:
            values += host_arrays([spec], memory, "keep", views=False)
    unpickler = pickling.Unpickler(io.BytesIO(item.value))
    unpickler.arrays = values
    return unpickler.load()


class _ItemPickler(pickling.Pickler):
    def __init__(self, arena: InputArena, blocks: list[Block]) -> None:
        super().__init__()
        self.stored: list[tuple[str, tuple[Any, ...]]] = []
        self._arena, self._blocks = arena, blocks

    def persistent_id(self, obj: Any) -> int | None:
        kind = type(obj)
        if kind is np.ndarray or kind is np.memmap:
            if obj.nbytes > SMALL_BYTES and not obj.dtype.hasobject:
                return self._store(obj, obj)
        elif kind is bytes or kind is bytearray:
            if len(obj) > SMALL_BYTES:
                return self._store(obj, np.frombuffer(obj, BYTE))
        elif kind.__module__ == "torch" and tensors.is_tensor(obj) and obj.numel():
            # Of any size: a view's pickle would hold its whole storage. Workers never touch CUDA.
            on_host = obj.cpu()
            if tensors.is_dense(on_host):
                return self._store(obj, *tensors.to_numpy(on_host))
        return None

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is memoryview:
            return bytes, (obj.tobytes(),)
        if tensors.is_tensor(obj) and obj.is_cuda:  # One that is empty, sparse or of a subclass.
            return obj.cpu().__reduce_ex__(5)
        return super().reducer_override(obj)

    def _store(self, obj: object, array: Array, torch_dtype: str | None = None) -> int:
        memory = self._arena.allocate(array.nbytes, self._blocks)
        offset, code, tensor = (
            self._blocks[-1].start,
            dtype_code(array.dtype),
            tensors.is_tensor(obj),
        )
        spec = ArraySpec(offset, array.nbytes, code, array.shape, None, tensor, torch_dtype)
        spec.stored(memory)[...] = array
        self.stored.append((type(obj).__name__, tuple(spec)))
        return len(self.stored) - 1


class _Brief(reprlib.Repr):
    """A short repr that never walks through a frame's data."""

    def repr1(self, x: Any, level: int) -> str:
        if isinstance(x, PurePath):
            x = os.fspath(x)
        elif isinstance(x, np.generic):
            x = x.item()
        elif isinstance(x, np.ndarray) or tensors.is_tensor(x):
            return _array_text(x.dtype, x.shape)
        elif isinstance(x, (bytes, bytearray, memoryview)) and len(x) > 40:
            return f"<{len(x):,} bytes>"
        return super().repr1(x, level)


@functools.lru_cache(maxsize=64)
def _array_text(dtype: object, shape: tuple[int, ...]) -> str:
    return f"<{dtype} array of shape {tuple(shape)}>"


_brief = _Brief()
_brief.maxstring, _brief.maxother = 400, 120


def name_of(value: Any, index: int, source: str) -> str:
    try:
        text = _brief.repr(value)
    except Exception:
        text = f"a {type(value).__name__}"
    return f"item {index} of the {source} ({text})"
