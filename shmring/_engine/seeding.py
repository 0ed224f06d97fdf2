"""Random draws that depend on the seed, the epoch and the batch or sample, never on the worker."""

import functools
import hashlib
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt
from numpy.random.bit_generator import ISpawnableSeedSequence

from shmring._batch.header import Array
from shmring._engine import info
from shmring._engine.late_import import AfterImport

_after_torch_import = AfterImport("torch")


def generator(*key: int | str) -> np.random.Generator:
    """A generator whose stream is fixed by `key`. Integers must be Python's own."""
    return np.random.Generator(np.random.PCG64(_Seed(key)))  # type: ignore[arg-type]


def derive(*key: int | str) -> int:
    """A 63-bit seed."""
    return int.from_bytes(_digest(key, 8), "little") >> 1


def seed_globals(*key: int | str) -> None:
    """Seed `random`, `numpy.random` and torch, each with its own value. Torch may come later."""
    digest = _digest(key, 20)
    random.seed(int.from_bytes(digest[:8], "little"))
    np.random.seed(int.from_bytes(digest[8:12], "little"))
    torch_seed = int.from_bytes(digest[12:], "little")
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(torch_seed)
    else:
        _after_torch_import.set(functools.partial(_set_up_late_torch, torch_seed))


def _set_up_late_torch(seed: int) -> None:
    sys.modules["torch"].default_generator.manual_seed(seed)
    info.tell_torch()


def preserving_globals[T](function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` in the consumer, whose own draws must not be disturbed."""
    torch = sys.modules.get("torch")
    saved = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    try:
        return function(*arguments)
    finally:
        random.setstate(saved[0])
        np.random.set_state(saved[1])
        if torch:
            torch.set_rng_state(saved[2])
        else:
            _after_torch_import.set(None)
            if torch := sys.modules.get("torch"):  # It was unseeded before `function` imported it.
                torch.default_generator.seed()


def permutation(length: int, seed: int, epoch: int) -> Array:
    order = np.arange(length, dtype=np.int32 if length < 2**31 else np.int64)
    # RandomState's stream is frozen, so a saved position means the same after a numpy upgrade.
    np.random.RandomState(generator("order", seed, epoch).bit_generator).shuffle(order)
    return order


def _digest(key: tuple[Any, ...], size: int) -> bytes:
    return hashlib.shake_128(repr(key).encode()).digest(size)


class _Seed(ISpawnableSeedSequence):
    """Stands in for numpy's SeedSequence, which costs several times as much to set up."""

    def __init__(self, key: tuple[Any, ...]) -> None:
        self._key, self._children = key, 0

    def generate_state(self, n_words: int, dtype: npt.DTypeLike = np.uint32) -> Array:
        kind = np.dtype(dtype)
        return np.frombuffer(_digest(self._key, n_words * kind.itemsize), kind)

    def spawn(self, n_children: int) -> list[_Seed]:
        first, self._children = self._children, self._children + n_children
        return [_Seed((self._key, child)) for child in range(first, self._children)]
