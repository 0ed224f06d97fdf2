"""Notices a `set_epoch` that writes to memory which all workers share.

Hugging Face's streams, timm's readers and open_clip keep their epoch so. Were each worker to call
such a method in its own time, it would change the epoch under the samples of the others. So for a
`set_epoch` that can reach shared memory, the consumer calls it first, while no worker loads.
"""

import contextlib
import mmap
import sys
from collections.abc import Iterator
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

from shmring._batch import tensors
from shmring._loader.contents import held_by
from shmring._os import cpython

_NUMBER_BYTES = 8
_MOST_COMPARED = 1 << 16  # Of a larger buffer, about this many evenly spaced elements count.
_MOST_FUNCTIONS = 100


class SharedState:
    """What the `set_epoch` of a dataset, or of any within it, may write to."""

    def __init__(self, dataset: Any) -> None:
        self.is_written = False  # By `set_epoch`, at any time so far.
        self.holds_only_the_epoch = True  # Then calling `set_epoch` again changes nothing.
        owners = [owner for owner, _ in held_by(dataset) if hasattr(type(owner), "set_epoch")]
        named = [value for owner in (dataset, *owners) for value in _named_by_set_epoch(owner)]
        self.parts = [part for part, is_ours in held_by(*named) if not is_ours and _is_shared(part)]
        # torch moves these to shared memory on their way to a worker that is not forked.
        self.private_tensors = [
            value for value in named if _is_plain_tensor(value) and not value.is_shared()
        ]

    @contextlib.contextmanager
    def watching(self, epoch: int) -> Iterator[None]:
        """Around the consumer's call of `set_epoch(epoch)`."""
        before = list(map(_snapshot, self.parts))
        yield
        for old, new in zip(before, map(_snapshot, self.parts), strict=True):
            is_number = new is not None and len(new) <= _NUMBER_BYTES
            is_epoch = is_number and int.from_bytes(new or b"", sys.byteorder) == epoch
            # If the user's own call came first, ours changed nothing, but the epoch lies there.
            if new is None or new != old or (is_epoch and epoch > 0):
                self.is_written = True
                self.holds_only_the_epoch &= is_epoch


def _named_by_set_epoch(owner: Any) -> list[Any]:
    """The attributes, globals and closures that its `set_epoch` uses, also through helpers."""
    own = [getattr(owner, "__dict__", {}), *map(vars, type(owner).__mro__)]
    named = _values_of("set_epoch", own, owner)
    functions = [value for value in named if type(value) is FunctionType]
    for function in functions:  # The list grows.
        names, found = function.__code__.co_names, []
        with contextlib.suppress(ValueError):  # An empty cell.
            found += [cell.cell_contents for cell in function.__closure__ or ()]
        for name in names:
            found += _values_of(name, [*own, function.__globals__], owner)
        for value in found:
            is_new_function = type(value) is FunctionType and value not in functions
            if is_new_function and len(functions) < _MOST_FUNCTIONS:
                functions.append(value)
            elif type(value) is ModuleType:  # As in `settings.EPOCH.value = epoch`.
                named += [vars(value).get(name) for name in names]
        named += found
    return named


def _values_of(name: str, namespaces: list[Any], owner: Any) -> list[Any]:
    values = []
    for value in (namespace[name] for namespace in namespaces if name in namespace):
        if issubclass(type(value), property):
            values += [value.fget, value.fset]
        elif type(value) is MemberDescriptorType:  # One of `__slots__`.
            values.append(getattr(owner, name, None))
        else:
            values.append(value)
    return values


def _is_plain_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and type(value) is torch.Tensor and tensors.is_dense(value))


def _is_shared(value: Any) -> bool:
    if _is_plain_tensor(value):
        return bool(value.is_shared())
    if issubclass(type(value), mmap.mmap):
        return not value.closed and not memoryview(value).readonly
    return _is_proxy(value) or cpython.is_shared_ctypes_object(value)


def _is_proxy(value: Any) -> bool:
    """Whether it stands for an object in a `multiprocessing.Manager`."""
    managers = sys.modules.get("multiprocessing.managers")
    return managers is not None and issubclass(type(value), managers.BaseProxy)


def _snapshot(part: Any) -> bytes | None:
    """None if it cannot be read, which counts as a change."""
    if _is_proxy(part) or getattr(part, "closed", False):
        return None
    is_tensor = tensors.is_tensor(part)
    array = tensors.to_numpy(part)[0].squeeze() if is_tensor else np.frombuffer(part, np.uint8)
    # An odd step, so that it does not keep to one byte of each number.
    return array.flat[:: array.size // _MOST_COMPARED | 1].tobytes()
