"""Samplers whose iterators have a state, and the saving and restoring of any sampler.

They draw as torchdata's do, so that the same seeds give the same order.
"""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import torch
import torch.utils.data

from shmring._compat import torch as torch_compat
from shmring._loader.state import has_state
from shmring._warnings import warn_caller
from shmring.errors import StateError
from shmring.torch._index_batches import Indices

State = dict[str, Any]


def state_of(value: Any) -> Any:
    """Its state, or None. That of a user's object is copied, since the object may change it."""
    if isinstance(value, _Shuffled | _Batches):
        return value.state_dict()
    return copy.deepcopy(value.state_dict()) if has_state(value) else None


def load_into(value: Any, state: Any) -> None:
    if state is not None:
        if not has_state(value):
            raise StateError(
                f"The state has a part for a {type(value).__name__} with load_state_dict, and this "
                "one has none. Resume with the sampler and the dataset that were saved."
            )
        value.load_state_dict(copy.deepcopy(state))


def fingerprint(keys: Any) -> list[int] | None:
    """The end of what a sampler has yielded, if that is plain enough to be saved."""
    last = list(keys[-4:]) if type(keys) in (list, Indices) else [keys]
    return last if {*map(type, last)} == {int} else None


def replay(keys: Iterator[Any], count: int, last: list[int] | None) -> Iterator[Any]:
    """Skip `count` keys of a sampler without state. Warns unless they end with `last`."""
    if count:
        found = list(itertools.islice(keys, count - 1, count))
        if not found or (last is not None and fingerprint(found[0]) != last):
            warn_caller(
                "The sampler has no state_dict, and does not repeat the order that was saved. So "
                "the rest of this epoch repeats some samples and loses others. Use shuffle=True, "
                "or seed the sampler and set its epoch before iterating.",
                RuntimeWarning,
            )
    return keys


class RandomSampler(torch.utils.data.RandomSampler):
    """What `shuffle=True` gives. Without a generator it seeds one of its own, once."""

    generator: torch.Generator

    def __init__(self, data_source: Sized, generator: torch.Generator | None = None) -> None:
        if generator is None:
            seed = int(torch.empty((), dtype=torch.int64).random_())
            generator = torch.Generator().manual_seed(seed)
        super().__init__(data_source, generator=generator)

    def __iter__(self) -> Iterator[int]:
        return _Shuffled(len(self), self.generator)


class _Shuffled(Iterator[int]):
    def __init__(self, length: int, generator: torch.Generator) -> None:
        self._length, self._generator = length, generator
        self._draw(yielded=0)

    def __next__(self) -> int:
        if self._yielded >= self._length:
            raise StopIteration
        self._yielded += 1
        return int(self._order.item(self._yielded - 1))

    def take(self, count: int) -> list[int]:
        """The next `count` keys, or all that are left, with no call for each."""
        keys: list[int] = self._order[self._yielded : self._yielded + count].tolist()
        self._yielded += len(keys)
        return keys

    def state_dict(self) -> State:
        return {"yielded": self._yielded, "generator": self._generator_before}

    def load_state_dict(self, state: State) -> None:
        self._generator.set_state(state["generator"].cpu())
        self._draw(state["yielded"])

    def _draw(self, yielded: int) -> None:
        self._generator_before, self._yielded = self._generator.get_state(), yielded
        self._order = torch.randperm(self._length, generator=self._generator).numpy()


class BatchSampler(torch.utils.data.BatchSampler):
    def __iter__(self) -> Iterator[list[int]]:
        return _Batches(self.sampler, self.batch_size, self.drop_last)


class _Batches(Iterator[list[Any]]):
    def __init__(self, sampler: Iterable[Any], size: int, drop_last: bool) -> None:
        self._sampler, self._size, self._drop_last = sampler, size, drop_last
        self._keys, self._yielded = iter(sampler), 0
        self._last: list[int] | None = None

    def __next__(self) -> list[Any]:
        keys, size = self._keys, self._size
        batch = keys.take(size) if type(keys) is _Shuffled else list(itertools.islice(keys, size))
        if batch:
            self._yielded, self._last = self._yielded + len(batch), fingerprint(batch[-1])
        if not batch or (self._drop_last and len(batch) < self._size):
            raise StopIteration
        return batch

    def state_dict(self) -> State:
        state: State = {"samples_yielded": self._yielded, "shmring_last_key": self._last}
        for name, owner in ("sampler_state", self._sampler), ("sampler_iter_state", self._keys):
            if has_state(owner):
                state[name] = state_of(owner)
        return state

    def load_state_dict(self, state: State) -> None:
        self._yielded, self._last = state["samples_yielded"], state.get("shmring_last_key")
        load_into(self._sampler, state.get("sampler_state"))
        self._keys = iter(self._sampler)
        load_into(self._keys, state.get("sampler_iter_state"))
        is_endless = torch_compat.is_stand_in_sampler(self._sampler)
        if not (is_endless or has_state(self._sampler) or has_state(self._keys)):
            self._keys = replay(self._keys, self._yielded, self._last)
