"""The `shuffle` argument of `Mix` and `Buckets`, and orders that are read a place at a time.

Saved states point into these orders, so their arithmetic must never change.
"""

from typing import Any

from shmring._arguments import choice
from shmring._loader.block_shuffle import BlockShuffle

_ROUNDS = 3
_FEWEST_BITS = 4  # With fewer, some orders of a short range would be far likelier than others.
_WORD = 2**64 - 1


def check_shuffle(shuffle: Any) -> bool | BlockShuffle:
    if isinstance(shuffle, BlockShuffle):
        return shuffle
    choice("shuffle", shuffle, (True, False))
    return bool(shuffle)


def sample_at(place: int, length: int, shuffle: bool | BlockShuffle, key: int) -> int:
    """The sample at `place`, in the order of `length` samples that `key` picks.

    The loader's `BlockOrder` does this for thousands of places at once, and is slow for one. Its
    rounds and its hash differ from these, so sharing its code would change saved orders.
    """
    if not isinstance(shuffle, BlockShuffle):
        return _permute(place, length, key)
    block, span = shuffle.block, shuffle.block * shuffle.window
    window, offset = divmod(place, span)
    first = window * span
    place = first + _permute(offset, min(span, length - first), _scramble(key + window + 1))
    turn, offset = divmod(place, block)
    whole_blocks = length // block  # A short last block stays last.
    return (_permute(turn, whole_blocks, key) if turn < whole_blocks else turn) * block + offset


def _permute(value: int, size: int, key: int) -> int:
    """A Feistel network permutes the next power of two. A result past `size` goes through again."""
    bits = max((size - 1).bit_length(), _FEWEST_BITS)
    low_bits = bits // 2
    low_mask, high_mask = (1 << low_bits) - 1, (1 << bits - low_bits) - 1
    while True:
        low, high = value & low_mask, value >> low_bits
        for number in range(_ROUNDS):
            high ^= _scramble(key + (low << 3) + number) & high_mask
            low ^= _scramble(key + (high << 3) + number + _ROUNDS) & low_mask
        if (value := high << low_bits | low) < size:
            return value


def _scramble(value: int) -> int:
    """A 64-bit hash: two multiplications, each of which is folded back onto its low bits."""
    value = value * 0xBF58476D1CE4E5B9 & _WORD
    value = (value ^ value >> 32) * 0x94D049BB133111EB & _WORD
    return value ^ value >> 32
