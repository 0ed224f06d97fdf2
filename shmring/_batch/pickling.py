"""Pickling between a consumer and its workers: arrays travel apart, and classes keep identity.

An array that lies in shared memory is pickled as a call of `array_at` with its number in a list.
The same pickle can so be loaded around numpy views, tensors or device arrays.

A class from a notebook or a function body cannot be pickled by name, and a copy by value would
fail `isinstance` and `except` on the other side. Such a class travels as a token: its `id` in the
consumer, which a forked worker shares and any other worker is told when it starts.
"""

import functools
import pickle
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

from shmring._compat import cloudpickle

# In a worker that was not forked: its copies of the consumer's classes, and their tokens.
_tokens: dict[type, int] = {}
_classes: dict[int, type] = {}


class Pickler(pickle.Pickler):
    """A subclass sets arrays apart in `reducer_override`.

    `persistent_id` also sees bytes, but it costs a call of Python for every integer and string.
    """

    def __init__(self) -> None:
        self._parts: list[Any] = []
        super().__init__(types.SimpleNamespace(write=self._parts.append), 5)

    def dumps(self, value: object) -> bytes:
        return b"".join(self.dump_in_parts(value))

    def dump_in_parts(self, value: object) -> list[memoryview]:
        """The pickle in pieces. A long byte string is a piece of its own, and is not copied."""
        self.dump(value)
        return [pickle.PickleBuffer(part).raw() for part in self._parts]

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and (reference := _reference(obj)):
            return _find_class, reference
        return NotImplemented


def array_at(number: int) -> Any:
    """Pickles name this function, but `Unpickler` replaces it with a look-up in its `arrays`."""
    raise pickle.UnpicklingError("This pickle's arrays lie apart from it")


class Unpickler(pickle.Unpickler):
    arrays: Sequence[Any]

    def find_class(self, module: str, name: str) -> Any:
        if name == "array_at" and module == __name__:
            return self.arrays.__getitem__
        return super().find_class(module, name)

    def persistent_load(self, number: int) -> Any:
        return self.arrays[number]


class MemoryFile:
    """A pickle in a slot. Unlike `BytesIO`, it copies a long byte string only once."""

    def __init__(self, memory: memoryview) -> None:
        self._memory, self._position = memory, 0

    def read(self, size: int) -> bytes:
        self._position += size
        return self._memory[self._position - size : self._position].tobytes()

    def readinto(self, target: memoryview) -> int:
        size = len(target)
        self._position += size
        target[:] = self._memory[self._position - size : self._position]
        return size

    def readline(self) -> bytes:
        raise pickle.UnpicklingError("A pickle of protocol 5 has no lines")


def dumps(value: object) -> bytes:
    return Pickler().dumps(value)


def register_classes(tokens: Mapping[type, int]) -> None:
    """In a worker: note which of the consumer's classes these copies stand for."""
    _tokens.update(tokens)
    _classes.update({token: cls for cls, token in tokens.items()})


@functools.lru_cache(maxsize=256)
def _reference(cls: type) -> tuple[int, type | None, str, bytes | None] | None:
    """The arguments for `_find_class`, or None for a class that can be pickled by name."""
    if cls in _tokens:
        return _tokens[cls], cls.__base__, cls.__name__, None
    if cls.__module__ == "builtins" or find_by_name(cls.__module__, cls.__qualname__) is cls:
        return None
    try:
        # The other side lacks a class that was made after the fork.
        copy = cloudpickle.dumps(cls)
    except Exception:
        copy = None
    return id(cls), cls.__base__, cls.__name__, copy


@functools.lru_cache(maxsize=256)
def _find_class(token: int, base: type, name: str, copy: bytes | None) -> type:
    if token in _classes:
        return _classes[token]
    # Python registers each class with its base, which has travelled here in the same way.
    siblings: list[type] = type.__subclasses__(base)
    for cls in siblings:
        if id(cls) == token and cls.__name__ == name:
            return cls
    if copy is None:
        raise pickle.UnpicklingError(f"The class {name} exists in one process only")
    found: type = pickle.loads(copy)
    return found


def find_by_name(module: str, name: str) -> object:
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found
