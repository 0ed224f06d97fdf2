"""Whole documents of token files, by the boundaries that the file beside each one states."""

import bisect
import itertools
import os
import re
import struct
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from shmring._arguments import position
from shmring._batch.header import Array
from shmring.data._formats.token_files import MEGATRON_HEADER, Opener, TokenFile
from shmring.data._storage import indexing
from shmring.data._storage.errors import RecordError, damaged
from shmring.data._storage.files import File, close_idle_files
from shmring.data._storage.remote import read_ranges
from shmring.data._storage.sources import Source, entries_of, in_parallel, open_files
from shmring.data._storage.urls import is_url, split_query

_NAMES_IN_FOLDER = re.compile(r"\.(?:bin|ds)$")
_NOT_A_PREFIX = re.compile(r"\.(?:bin|ds)\b[^/\\]*$|[*/]$")


class Documents:
    """A sample is one document's tokens, as int64, from Megatron's or datatrove's files.

    `source` and `storage_options` are as for `TarShards`. Megatron's prefix, which is a file's name
    without `.bin`, will do for a path.
    """

    def __init__(self, source: Source, *, storage_options: Mapping[str, Any] | None = None) -> None:
        names = list(map(_with_suffix, entries_of(source)))
        files = open_files(names, _NAMES_IN_FOLDER, "token file", storage_options)
        opener = Opener(None)
        self._files: list[TokenFile] = []
        counts = []

        def all_ends() -> Iterator[Array]:
            for file, ends in in_parallel(lambda file: _open(file, opener), files):
                self._files.append(file)
                counts.append(len(ends))
                yield ends

        try:
            self._ends = indexing.for_workers(np.int64, all_ends())  # In tokens, within the file.
        finally:
            close_idle_files()
        weakref.finalize(self, close_idle_files)
        self._starts = [0, *itertools.accumulate(counts)]  # Each file's first document.
        self._has_urls = any(file.is_remote for file in files)
        if not len(self):
            raise RecordError(
                f"There is no document in {files[0].name} or the source's other files."
            )

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Array:
        return self._part(index, 0, None)

    @property
    def __getitems__(self) -> Callable[[Iterable[int]], list[Array]] | None:
        """Loaders call it for a whole batch. It is only for URLs, which are slow one by one."""
        is_overridden = type(self).__getitem__ is not Documents.__getitem__
        return self._fetch_batch if self._has_urls and not is_overridden else None

    def lengths(self) -> Array:
        """How many tokens each document has, as int64."""
        ends = self._ends.values
        lengths = ends.copy()
        lengths[1:] -= ends[:-1]
        firsts = [start for start in self._starts if start < len(ends)]
        lengths[firsts] = ends[firsts]
        return lengths

    def _part(self, index: int, start: int, stop: int | None) -> Array:
        """`self[index][start:stop]`, without reading the rest."""
        file, offset, size = self._locate(index, slice(start, stop))
        return file.decode(offset, size, file.file.read(offset, size))

    def _fetch_batch(self, indices: Iterable[int]) -> list[Array]:
        places = [self._locate(index, slice(None)) for index in indices]
        parts = read_ranges([(file.file, offset, size) for file, offset, size in places])
        return [TokenFile.decode(*place, data) for place, data in zip(places, parts, strict=True)]

    def _locate(self, index: int, part: slice) -> tuple[TokenFile, int, int]:
        index, ends = position(index, self._starts[-1], "documents"), self._ends.values
        number = bisect.bisect(self._starts, index) - 1
        first = 0 if index == self._starts[number] else ends.item(index - 1)
        file, tokens = self._files[number], range(first, ends.item(index))[part]
        return file, tokens.start * file.dtype.itemsize, len(tokens) * file.dtype.itemsize


def _with_suffix(entry: str) -> str:
    path, query = split_query(entry) if is_url(entry) else (entry, "")
    if _NOT_A_PREFIX.search(path) or os.path.isdir(os.path.expanduser(path)):
        return entry
    is_other_file = os.path.isfile(path) and not path.endswith(".idx")
    if is_other_file and not os.path.exists(f"{path}.bin"):
        return entry
    return f"{path.removesuffix('.idx')}.bin{query}"


def _open(file: File, opener: Opener) -> tuple[TokenFile, Array]:
    """The file, and where each of its documents ends."""
    stem, suffix = os.path.splitext(os.path.basename(file.name))
    name = f"{stem}.ds.index" if suffix == ".ds" else f"{stem}.idx"
    try:
        index = file.neighbour(name)
    except FileNotFoundError:
        raise RecordError(
            f"{file.name} has no {name} beside it, which would state where its documents end. Put "
            "that there, or read the file in windows with data.Tokens."
        ) from None
    if suffix == ".ds":
        content = index.read_whole()
        ends = np.frombuffer(content, "<i8", len(content) // 8)
        tokens = opener.open(file) if file.stamp.size else TokenFile(file, 0, 0, np.dtype("<u2"))
    else:
        ends, tokens = _megatron_ends(index), opener.open(file)
    last = ends[-1] if len(ends) else 0
    if last != tokens.tokens or (ends[:1] < 0).any() or (ends[1:] < ends[:-1]).any():
        problem = f"its documents do not lie end to end over the file's {tokens.tokens:,} tokens."
        raise damaged(index.name, 0, problem)
    return tokens, ends


def _megatron_ends(index: File) -> Array:
    """The header is followed by each sequence's length and offset, and each document's first
    sequence. A document has several if it was split into sentences."""
    content = index.read_whole()
    if not content.startswith(b"MMIDIDX\0\0"):
        raise RecordError(
            f"{index.name} is not an index of Megatron's in its `mmap` form. Preprocess the data "
            "again, or read it in windows with data.Tokens."
        )
    try:
        count, start = MEGATRON_HEADER.unpack_from(content)[-1], MEGATRON_HEADER.size
        if len(content) == start + 12 * count:  # fairseq's, in which each sequence is a document.
            firsts = np.arange(count + 1)
        else:
            (boundaries,), start = struct.unpack_from("<Q", content, start), start + 8
            firsts = np.frombuffer(content, "<i8", boundaries, start + 12 * count)
        lengths = np.frombuffer(content, "<i4", count, start)
    except struct.error, ValueError, OverflowError:
        raise damaged(index.name, len(content), "the file is cut short.") from None
    if not len(firsts) or (firsts[0], firsts[-1]) != (0, count) or (np.diff(firsts) < 0).any():
        problem = "its documents do not cover its sequences, as when end_document() is not called."
        raise damaged(index.name, start + 12 * count, problem)
    sequence_starts = np.zeros(count + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=sequence_starts[1:])
    ends: Array = sequence_starts[firsts[1:]]
    return ends
