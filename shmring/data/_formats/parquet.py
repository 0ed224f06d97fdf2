"""Parquet files as one indexed table."""

import bisect
import itertools
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from shmring._arguments import function, position
from shmring._batch.gather import HasColumns
from shmring._batch.header import Array
from shmring.data._storage.group_cache import GroupCache
from shmring.data._storage.sources import Source, open_files

_NAMES_IN_FOLDER = re.compile(r"\.(?:parquet|parq|pq)(?:\.\w+)?$", re.IGNORECASE)
_start_of = operator.attrgetter("start")


class Parquet(HasColumns):
    """A sample is a row, as a dict by column, or `decode` of that dict.

    Numbers are numpy's, lists of numbers are arrays, and a null is None. `columns` names those to
    read. `source` and `storage_options` are as for `TarShards`.
    """

    def __init__(
        self,
        source: Source,
        columns: Sequence[str] | None = None,
        decode: Callable[[dict[str, Any]], Any] | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        function("decode", decode)
        names = None if columns is None else _column_names(columns)
        try:
            from shmring.data._formats.parquet_files import ParquetFiles
        except ImportError as error:
            raise ImportError(
                f"Parquet needs the `parquet` extra ({error}): pip install pyarrow"
            ) from error
        files = open_files(
            source, _NAMES_IN_FOLDER, "Parquet file", storage_options, partitions=True
        )
        self._table, self._decode = ParquetFiles(files, names), decode
        self._cache = GroupCache(self._table.group_rows)
        # Each row group's first sample.
        self._starts = [0, *itertools.accumulate(self._table.group_rows.tolist())]
        if decode is not None or type(self).__getitem__ is not Parquet.__getitem__:
            # Loaders then take one sample at a time, which lets a worker's threads share the work.
            vars(self)["__getitems__"] = None

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        (sample,) = self._rows([index])
        return sample if self._decode is None else self._decode(sample)

    def __getitems__(self, indices: Iterable[int]) -> list[Any]:
        """Loaders call it for a whole batch."""
        return self._rows(indices)

    def lengths(self, column: str) -> Array:
        """The length of each row's list in that column, as int64. It reads the whole column."""
        return self._table.lengths(column)

    def _rows(self, indices: Iterable[int], use: Callable[[Any], Any] | None = None) -> list[Any]:
        """The rows, or what `use` makes of each. It gets views of the cache, and must keep none."""
        starts = self._starts
        samples: list[Any] = []
        wanted: dict[int, list[tuple[int, int]]] = {}  # By group: each sample's place and row.
        for index in indices:
            index = position(index, starts[-1])
            group = bisect.bisect(starts, index) - 1
            wanted.setdefault(group, []).append((len(samples), index - starts[group]))
            samples.append(None)

        def copy(group: int, pieces: list[Any]) -> None:
            for place, row in wanted[group]:
                piece = pieces[bisect.bisect(pieces, row, key=_start_of) - 1]
                if use is None:
                    samples[place] = piece.row(row - piece.start)
                else:
                    samples[place] = use(piece.row(row - piece.start, copy=False))

        self._cache.read(wanted, len(samples), self._table.pieces, copy)
        return samples

    def _columns(self, indices: Array) -> dict[str, Array | list[Any]] | None:
        if self._decode is not None:
            return None
        # To sort each index together with its place in the batch is quicker than argsort.
        counting, bits = np.arange(len(indices), dtype=np.int64), len(indices).bit_length()
        pairs = np.sort(indices << bits | counting)
        ascending, order = pairs >> bits, pairs & ((1 << bits) - 1)
        groups, done = [], 0
        while done < len(ascending):
            groups.append(bisect.bisect(self._starts, ascending.item(done)) - 1)
            done = int(ascending.searchsorted(self._starts[groups[-1] + 1]))

        def copy(group: int, pieces: list[Any]) -> list[Any]:
            starts = [self._starts[group] + piece.start for piece in pieces]
            bounds = itertools.pairwise(
                ascending.searchsorted([*starts, self._starts[group + 1]]).tolist()
            )
            return [
                piece.take(ascending[first:end] - start)
                for piece, start, (first, end) in zip(pieces, starts, bounds, strict=True)
                if first < end
            ]

        taken = self._cache.read(groups, len(indices), self._table.pieces, copy)
        parts = [part for group in groups for part in taken[group]]
        first = parts[0]
        # Lists of one length in each piece may still differ between pieces.
        if None in parts or any(part.dtype != first.dtype for part in parts):
            return None
        places = np.empty_like(order)  # Where each of the batch's rows lies among the parts.
        places[order] = counting
        columns: dict[str, Any] = dict.fromkeys(self._table.names)
        if first.record_names:
            records = np.concatenate([part.records for part in parts]).take(places, axis=0)
            fields = records.view(first.dtype)[:, 0]
            columns.update(
                zip(first.record_names, map(fields.__getitem__, first.dtype.names), strict=True)
            )
        for name in first.strings:
            values = list(itertools.chain.from_iterable(part.strings[name] for part in parts))
            columns[name] = list(map(values.__getitem__, places.tolist()))
        return columns


def _column_names(columns: Any) -> list[str]:
    names = list(columns) if isinstance(columns, Iterable) and not isinstance(columns, str) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"columns must be a list of one or more names, not {columns!r:.80}.")
    return list(dict.fromkeys(names))
