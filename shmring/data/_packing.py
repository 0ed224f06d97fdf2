"""Which tokens of which documents lie in each row of a `Packed`.

Both layouts keep rows near their documents in the dataset, so that a `BlockShuffle` of the rows
still reads a few stretches of the files. Saved states point into them, so they must never change.
"""

import bisect
import itertools
from typing import NamedTuple

import numpy as np

from shmring._batch.header import Array
from shmring.data._lengths import index_dtype

# Whole documents are packed in stretches of about this many rows. More would fill the rows a little
# better, but spread each row's reads more widely.
_ROWS_AT_ONCE = 1024
_DOCUMENTS_AT_ONCE = 1 << 20  # Stretches of tiny documents are shorter, to bound the memory.


class Piece(NamedTuple):
    """A document's tokens from `start` up to `stop`. It is never empty."""

    document: int
    start: int
    stop: int


class EndToEnd:
    """Row `n` holds the tokens from `n * length` on, of all documents in their order."""

    def __init__(self, lengths: Array, length: int) -> None:
        self._length, self._starts = length, np.zeros(len(lengths) + 1, np.int64)
        self._starts[1:] = lengths
        self._starts.cumsum(out=self._starts)

    def __len__(self) -> int:
        return -(-int(self._starts[-1]) // self._length)

    def pieces(self, row: int) -> list[Piece]:
        first, end = row * self._length, (row + 1) * self._length
        document = int(self._starts.searchsorted(first, "right")) - 1
        starts = self._starts[document : self._starts.searchsorted(end) + 1].tolist()
        return [
            Piece(number, max(start, first) - start, min(stop, end) - start)
            for number, (start, stop) in enumerate(itertools.pairwise(starts), document)
            if start < stop
        ]


class WholeDocuments:
    """Row `n` holds `documents[starts[n] : starts[n + 1]]`. Empty documents are in no row."""

    def __init__(self, lengths: Array, length: int) -> None:
        self._lengths = lengths
        stretches = _stretches(lengths, length)
        documents, counts = zip(*(_pack(lengths, s, length) for s in stretches), strict=True)
        self._documents = np.concatenate(documents)
        self._starts = np.concatenate([[0], *counts]).cumsum()

    def __len__(self) -> int:
        return len(self._starts) - 1

    def pieces(self, row: int) -> list[Piece]:
        documents = self._documents[self._starts[row] : self._starts[row + 1]]
        sizes = self._lengths[documents].tolist()
        return list(map(Piece, documents.tolist(), itertools.repeat(0), sizes))


def _stretches(lengths: Array, length: int) -> list[Array]:
    """The documents that have tokens, in runs with about equally many tokens."""
    documents = np.flatnonzero(lengths).astype(index_dtype(len(lengths)))
    ends = lengths[documents].astype(np.int64)
    total = int(ends.cumsum(out=ends)[-1])
    count = max(1, total // (length * _ROWS_AT_ONCE), len(documents) // _DOCUMENTS_AT_ONCE)
    return np.split(
        documents, ends.searchsorted(np.arange(1, count, dtype=np.int64) * (total // count))
    )


def _pack(lengths: Array, documents: Array, length: int) -> tuple[Array, Array]:
    """The documents row after row, and how many each row has.

    This is first-fit decreasing: a row takes the longest document that fits, until none does. But
    where that would leave a gap too small for any document, the row ends with two shorter ones.
    """
    by_length = documents[lengths[documents].argsort(kind="stable")]
    left, sizes, rows = by_length.tolist(), lengths[by_length].tolist(), []
    harmless_gap = length // 1000
    while sizes:
        row, room = [left.pop()], length - sizes.pop()
        while sizes and sizes[0] <= room:
            chosen = -1 if sizes[-1] <= room else bisect.bisect_right(sizes, room) - 1
            if harmless_gap < room - sizes[chosen] < sizes[0] <= room // 2:
                chosen = bisect.bisect_right(sizes, room // 2) - 1
            room -= sizes.pop(chosen)
            row.append(left.pop(chosen))
        rows.append(row)
    rows.sort()  # By each one's first document, so that no run of rows has only long ones.
    packed = np.fromiter(itertools.chain.from_iterable(rows), documents.dtype, len(documents))
    return packed, np.fromiter(map(len, rows), np.int64, len(rows))
