"""Finds or builds the indexes of many shards, side by side."""

import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy.typing as npt

from shmring._batch.header import Array
from shmring._os import descriptors
from shmring._progress import Progress
from shmring._slots.shared_array import SharedArray
from shmring._warnings import warn_caller
from shmring.data._storage.files import File
from shmring.data._storage.index import ENTRY, ENTRY_DTYPE, Format, Index, build_in_cache, find
from shmring.data._storage.sources import in_parallel

# Shared memory takes a descriptor, and a Mix may have thousands of sources.
_MOST_COPIED_BYTES = 256 << 10


class CopiedArray(NamedTuple):
    """In the place of a small `SharedArray`. A worker that is not forked gets a copy."""

    values: Array


def progress_bar(shards: int) -> Any:
    return Progress(desc="Indexing", total=shards, unit="shard", disable=None)


def load(files: Sequence[File], format: Format) -> tuple[SharedArray | CopiedArray, list[int]]:
    """All entries in one array, and how many each file has."""
    counts: list[int] = []
    notes: list[str] = []

    def entries() -> Iterator[Any]:
        for file, index in zip(files, _indexes(files, format), strict=True):
            counts.append(len(index.entries) // ENTRY.size)
            if index.warning:
                notes.append(f"{file.name} {index.warning}")
            yield index.entries

    shared = for_workers(ENTRY_DTYPE, entries())
    if notes:
        others = f" {len(notes) - 1:,} more shards have such faults." if notes[1:] else ""
        warn_caller(notes[0] + others)
    return shared, counts


def for_workers(dtype: npt.DTypeLike, parts: Iterable[Any]) -> SharedArray | CopiedArray:
    """The bytes of `parts` as one array, which workers share if it is large."""
    shared = SharedArray(dtype, parts)
    if shared.values.nbytes <= _MOST_COPIED_BYTES:
        return CopiedArray(shared.values.copy())
    descriptors.make_room()
    return shared


def _indexes(files: Sequence[File], format: Format) -> Iterator[Index]:
    for number, index in enumerate(in_parallel(lambda file: find(file, format), files)):
        if index is None:
            yield from _build_missing(files[number:], format)
            return
        yield index


def _build_missing(files: Sequence[File], format: Format) -> list[Index]:
    def find_or_build(number: int) -> tuple[Index, OSError | None]:
        index = find(files[number], format)
        return (index, None) if index else build_in_cache(files[number], format)

    # Ranks that start together take the shards in different orders, and so find most of them
    # indexed by the others.
    numbers = random.Random().sample(range(len(files)), len(files))
    indexes, unsaved = {}, None
    with progress_bar(len(files)) as bar:
        for number, result in zip(numbers, in_parallel(find_or_build, numbers), strict=True):
            indexes[number], unsaved = result[0], unsaved or result[1]
            bar.update()
    if unsaved:
        warn_caller(
            f"The index cannot be saved ({unsaved}), so the next run builds it again. "
            "Set XDG_CACHE_HOME to a folder that you can write to."
        )
    return [indexes[number] for number in range(len(files))]
