"""A shuffled order that is computed on demand, and keeps reads close together.

Saved states point into this order, so its arithmetic must never change.
"""

from dataclasses import dataclass

import numpy as np

from shmring._arguments import integer
from shmring._batch.header import Array
from shmring._engine import seeding

_ROUNDS = 4
_FEWEST_BITS = 6  # With fewer, some orders of a short range would be far likelier than others.
_PLACES_AT_ONCE = 8192
_BATCHES_AT_ONCE = 4
_ROUND_STEP = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class BlockShuffle:
    """For `shuffle=`: permutes blocks of `block` consecutive samples, and mixes `window` at a time.

    It starts at once and takes constant memory, whatever the dataset's length.
    """

    block: int
    window: int = 16

    def __post_init__(self) -> None:
        for name in ("block", "window"):
            object.__setattr__(self, name, integer(name, getattr(self, name), 1))


class BlockOrder:
    """One epoch's order. Index it as the array of all samples that it stands for."""

    def __init__(self, shuffle: BlockShuffle, length: int, seed: int, epoch: int) -> None:
        self._length, self._block = length, max(1, min(shuffle.block, length))
        self._blocks = max(1, -(-length // self._block))
        self._window = min(shuffle.window, self._blocks)
        self._block_key = seeding.derive("blocks", seed, epoch)
        self._window_key = seeding.derive("windows", seed, epoch)
        # The dataset's last block may be short. It gets a turn of its own among the blocks.
        self._last_turn = seeding.derive("last block", seed, epoch) % self._blocks
        self._missing = self._blocks * self._block - length
        self._places, self._samples = range(0), np.empty(0, np.int64)  # The latest computed.

    def __getitem__(self, places: int | slice) -> Array:
        if not isinstance(places, slice):
            sample: Array = self._samples_at(np.array([places], np.int64))[0]
            return sample
        wanted, known = range(self._length)[places], self._places
        if wanted.step != known.step or wanted[0] not in known or wanted[-1] not in known:
            ahead = range(wanted.start, self._length, wanted.step)
            known = self._places = ahead[: max(_BATCHES_AT_ONCE * len(wanted), _PLACES_AT_ONCE)]
            self._samples = self._samples_at(known.start + known.step * np.arange(len(known)))
        first = known.index(wanted.start)
        return self._samples[first : first + len(wanted)]

    def _samples_at(self, places: Array) -> Array:
        """The places ascend."""
        span = self._block * self._window
        short_window = self._last_turn // self._window
        # Find each place's window, as if the short window were padded at its end.
        places = places + self._missing * (places >= (short_window + 1) * span - self._missing)
        first, last = int(places[0]) // span, int(places[-1]) // span
        if last - first > len(places) // _PLACES_AT_ONCE:
            return self._samples_in(places // span, places)
        # With many places in each window, it is quicker to take the windows one by one.
        windows = np.arange(first, last + 1, dtype=np.int64)
        parts = np.split(places, places.searchsorted(windows[1:] * span))
        return np.concatenate(list(map(self._samples_in, windows[:, None], parts, strict=True)))

    def _samples_in(self, windows: Array, places: Array) -> Array:
        """`windows` has the window of each place, or the one window of them all."""
        block, span, missing = self._block, self._block * self._window, self._missing
        is_short = windows == self._last_turn // self._window
        sizes = np.minimum(span, self._blocks * block - windows * span) - missing * is_short

        # Shuffle within the window, and step over the samples that the last block lacks.
        keys = _mix(windows.astype(np.uint64) + np.uint64(self._window_key))
        places = windows * span + _permute(places - windows * span, sizes, keys)
        if is_short.any():
            places += missing * (is_short & (places >= (self._last_turn + 1) * block - missing))

        turns = places // block
        if len(windows) == 1 and self._window < len(turns):  # Look each turn up only once.
            first = int(windows[0]) * self._window
            all_turns = np.arange(first, min(first + self._window, self._blocks), dtype=np.int64)
            blocks = self._blocks_at(all_turns)[turns - first]
        else:
            blocks = self._blocks_at(turns)
        samples: Array = places + (blocks - turns) * block
        return samples

    def _blocks_at(self, turns: Array) -> Array:
        """Which block has each turn."""
        blocks = np.full(len(turns), self._blocks - 1, np.int64)
        others = turns[turns != self._last_turn]
        blocks[turns != self._last_turn] = _permute(
            others - (others > self._last_turn),
            np.array([self._blocks - 1], np.int64),
            np.array([self._block_key], np.uint64),
        )
        return blocks


def _permute(values: Array, sizes: Array, keys: Array) -> Array:
    """Where each value goes, in the permutation of `range(size)` that its key picks.

    There is a size and a key for each value, or one for all. A Feistel network permutes the next
    power of two. A result past the size goes through again.
    """
    bits = np.maximum(np.frexp(sizes)[1], _FEWEST_BITS).astype(np.uint64)
    if len(keys) == 1 and 1 < sizes[0] < len(values) ** 2:
        return _permute_by_tables(values, int(sizes[0]), int(bits[0]), keys)
    values, limits, bits, keys = np.broadcast_arrays(values, sizes.astype(np.uint64), bits, keys)
    values = values.astype(np.uint64)
    left = np.flatnonzero(limits > 1)
    while len(left):
        values[left] = _feistel(values[left], bits[left], keys[left])
        left = left[values[left] >= limits[left]]
    return values.astype(np.int64)


def _feistel(values: Array, bits: Array, keys: Array) -> Array:
    one = np.uint64(1)
    low_bits = bits >> one
    low_mask, high_mask = (one << low_bits) - one, (one << (bits - low_bits)) - one
    low, high = values & low_mask, values >> low_bits
    for _ in range(_ROUNDS):
        high ^= _mix(low + keys) & high_mask
        low ^= _mix(high + ~keys) & low_mask
        keys = keys + _ROUND_STEP
    permuted: Array = high << low_bits | low
    return permuted


def _permute_by_tables(values: Array, size: int, bits: int, key: Array) -> Array:
    """The same network for many values: each round is first computed for every possible half."""
    low_bits = bits // 2
    low_mask, high_mask = (1 << low_bits) - 1, (1 << (bits - low_bits)) - 1
    keys = key + _ROUND_STEP * np.arange(_ROUNDS, dtype=np.uint64)[:, None]
    halves = np.arange(high_mask + 1, dtype=np.uint64)
    for_high = _mix(halves + keys).view(np.int64) & high_mask
    for_low = _mix(halves + ~keys).view(np.int64) & low_mask
    rounds = list(zip(for_high, for_low, strict=True))
    permuted, left = np.empty(len(values), np.int64), np.arange(len(values))
    while len(left):
        low, high = values & low_mask, values >> low_bits
        for high_table, low_table in rounds:
            high ^= high_table[low]
            low ^= low_table[high]
        permuted[left] = values = high << low_bits | low
        again = np.flatnonzero(values >= size)
        left, values = left[again], values[again]
    return permuted


def _mix(values: Array) -> Array:
    """SplitMix64's finaliser: each bit of the result depends on every bit of the value."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    mixed: Array = values ^ values >> np.uint64(31)
    return mixed
