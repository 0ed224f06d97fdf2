"""Finds the objects that a dataset holds, without running any of its code.

The search is bounded: it looks at the start of each container, and at the nearest objects first.
"""

import collections
import gc
import itertools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from shmring._os import cpython

_MOST_OBJECTS = 20_000
_MOST_CHILDREN = 256
# By id, since a class with a metaclass need not be hashable.
_CONTAINERS = {id(kind) for kind in (list, tuple, set, frozenset, collections.deque)}
_ATOMS = {id(kind) for kind in (int, float, bool, str, bytes, type(None), np.int64, np.float64)}
_NOT_ENTERED = (type, types.ModuleType, types.FunctionType, types.FrameType, types.GeneratorType)


class Held(NamedTuple):
    value: Any
    is_ours: bool  # Its nearest holder, containers aside, is of one of shmring's classes.


def held_by(*roots: Any, enters: Callable[[type], bool] | None = None) -> Iterator[Held]:
    """The roots, and then what their attributes lead to. `enters` says which classes to search."""
    seen = {id(root): root for root in roots}
    waiting = collections.deque(Held(root, False) for root in seen.values())
    while waiting:
        yield (held := waiting.popleft())
        kind = type(held.value)
        if enters is not None and not enters(kind):
            continue
        is_plain = kind.__module__ in ("builtins", "collections", "numpy")
        is_ours = held.is_ours if is_plain else str(kind.__module__).startswith("shmring.")
        for child in itertools.islice(_children(held.value), _MOST_CHILDREN):
            is_new = id(type(child)) not in _ATOMS and id(child) not in seen
            if is_new and len(seen) < _MOST_OBJECTS:
                seen[id(child)] = child
                waiting.append(Held(child, is_ours))


def instances_in(dataset: Any, kind: type | tuple[type, ...]) -> list[Any]:
    return [value for value, _ in held_by(dataset) if issubclass(type(value), kind)]


def _children(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind is dict:
        return list(itertools.islice(value.values(), _MOST_CHILDREN))
    if id(kind) in _CONTAINERS:
        return list(itertools.islice(value, _MOST_CHILDREN))
    if issubclass(kind, np.ndarray):
        return [value.base]
    if issubclass(kind, _NOT_ENTERED) or cpython.is_shared_ctypes_object(value):
        return []
    return gc.get_referents(value)
