"""The files of one Parquet dataset: their footers, their columns, and decoding their row groups.

pyarrow only decodes. It reads through our files, and on the calling thread, so that it starts no
thread which a fork would lack.
"""

import bisect
import contextlib
import functools
import itertools
import os
import re
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shmring._batch.header import Array
from shmring._os.limits import memory_limit
from shmring.data._formats import file_kinds
from shmring.data._formats.arrow_columns import Piece, list_lengths
from shmring.data._formats.column_types import ColumnType, column_type
from shmring.data._storage.errors import RecordError
from shmring.data._storage.files import File, close_idle_files
from shmring.data._storage.remote import read_ranges
from shmring.data._storage.sources import in_parallel

# A row group is decoded in pieces, so that a large one is never in memory twice.
_PIECE_BYTES, _PIECE_ROWS, _BUFFER_BYTES = 32 << 20, 1 << 16, 1 << 20
_LENGTHS_PIECE_BYTES = 2 << 20  # Many threads decode at once there.
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_HIVE_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


class UndecodableError(RecordError):
    """The file's own bytes are at fault, so another try would fail too."""


class Undecodable(NamedTuple):
    """In place of the rest of a group. It is kept, or each skipped sample would decode anew."""

    start: int
    message: str

    def row(self, row: int, copy: bool = True) -> dict[str, Any]:
        raise RecordError(self.message)

    def take(self, rows: Array) -> None:
        return None


class _Footer(NamedTuple):
    types: dict[str, ColumnType]  # By the column's name.
    group_rows: list[int]


class ParquetFiles:
    """`names` are the chosen columns. Groups are numbered through all files, without empty ones."""

    def __init__(self, files: list[File], columns: Sequence[str] | None) -> None:
        weakref.finalize(self, _forget_files)
        try:
            footers = list(in_parallel(_footer_of, files))
        finally:
            close_idle_files()
        filled = [number for number, footer in enumerate(footers) if any(footer.group_rows)]
        if not filled:
            raise RecordError(f"There is no row in {files[0].name} or the source's other files.")
        self._files, footers = [files[n] for n in filled], [footers[n] for n in filled]
        self._partitions = _partitions_of(self._files, footers)
        types = [
            footer.types | {name: column_type(kind) for name, (_, kind) in partition.items()}
            for footer, partition in zip(footers, self._partitions, strict=True)
        ]
        if columns is None:
            types = [{n: t for n, t in f.items() if not _PANDAS_INDEX.fullmatch(n)} for f in types]
        self.names, self._types = list(columns or types[0]), types
        for name in columns or dict.fromkeys(itertools.chain.from_iterable(types)):
            self._types_of(name)
        groups = [
            (file, group, rows)
            for file, footer in enumerate(footers)
            for group, rows in enumerate(footer.group_rows)
            if rows
        ]
        self._file_of, self._number_in_file, self.group_rows = np.array(groups, np.int64).T.copy()

    def pieces(self, group: int) -> Iterator[tuple[Piece | Undecodable, int]]:
        """The group's rows, and about how many bytes each piece takes."""
        partition, start = self._partitions[self._file_of[group]], 0
        stored = [name for name in self.names if name not in partition]
        try:
            for batch in self._batches(group, stored, _PIECE_BYTES):
                arrays = {
                    name: pa.repeat(pa.scalar(*partition[name]), len(batch))
                    if name in partition
                    else batch.column(name)
                    for name in self.names
                }
                yield Piece(arrays, start, len(batch)), batch.nbytes
                start += len(batch)
        except UndecodableError as error:
            yield Undecodable(start, str(error)), 0

    def lengths(self, column: str) -> Array:
        kinds = self._types_of(column)
        if not any(kind.startswith("list<") for kind in kinds):
            raise TypeError(f"lengths needs a column of lists, but {column!r} holds {kinds[0]}.")
        starts = np.cumsum(self.group_rows) - self.group_rows
        lengths = np.empty(self.group_rows.sum(), np.int64)

        def fill(group: int) -> None:
            start = starts[group]
            for batch in self._batches(group, [column], _LENGTHS_PIECE_BYTES):
                lists = batch.column(column)
                if lists.null_count:
                    raise RecordError(
                        f"Sample {start + lists.is_null().to_pylist().index(True)}, in "
                        f"{self._files[self._file_of[group]].name}, has a null for {column!r}, "
                        "which has no length. Drop such rows, or write empty lists there."
                    )
                lengths[start : start + len(batch)] = list_lengths(lists).to_numpy()
                start += len(batch)

        for _ in in_parallel(fill, range(len(starts))):
            pass
        pa.default_memory_pool().release_unused()
        return lengths

    def _types_of(self, name: str) -> list[str]:
        """The names of the types that the files give a column. It raises unless they all agree."""
        if not any(name in types for types in self._types):
            raise RecordError(
                f"{self._files[0].name} has no column {name!r}. It has {list(self._types[0])}."
            )
        met: dict[str, tuple[ColumnType | None, File]] = {}  # Each type, and its first file.
        for file, types in zip(self._files, self._types, strict=True):
            kind = types.get(name)
            if (called := kind.name if kind else "missing") in met:
                continue
            for first_called, (first_kind, first_file) in met.items():
                if not (kind and first_kind and kind.agrees_with(first_kind)):
                    raise RecordError(
                        f"The files' columns differ: {name!r} is {first_called} in "
                        f"{first_file.name}, but {called} in {file.name}. Leave it out with "
                        "columns=, or write the files with one schema."
                    )
            met[called] = kind, file
        return list(met)

    def _batches(self, group: int, names: list[str], piece_bytes: int) -> Iterator[Any]:
        file, number = self._files[self._file_of[group]], int(self._number_in_file[group])
        stream, rows, decoded = _Stream(file), int(self.group_rows[group]), 0
        what = f"{file.name}, row group {number}"
        with _explaining(stream, what):
            metadata = _metadata_of(file)
            chunks = _chunks_of(metadata.row_group(number), names)
            size = sum(chunk.total_uncompressed_size for chunk in chunks)
            if size > piece_bytes and size > memory_limit()[0]:
                raise UndecodableError(
                    f"{what} has {size:,} bytes, which is more than this machine's memory. Read "
                    "fewer columns, or write the file with smaller row groups."
                )
            stream.fetch(chunks)
            reader = _reader(stream, metadata, _BUFFER_BYTES if size > piece_bytes else 0)
            # Values that repeat take next to nothing until they are decoded.
            size = max(size, 8 * sum(chunk.num_values for chunk in chunks), 1)
            piece_rows = min(_PIECE_ROWS, max(1, rows * piece_bytes // size))
            for batch in reader.iter_batches(piece_rows, [number], names, use_threads=False):
                if (decoded := decoded + len(batch)) > rows:
                    break
                yield batch
            if decoded != rows:
                raise pa.ArrowInvalid(f"it does not have the {rows:,} rows that the footer counts")


class _Stream:
    """One of our files, as pyarrow reads it. `error` is what that file has raised, if anything."""

    closed = False

    def __init__(self, file: File) -> None:
        self.file, self._position = file, 0
        self.error: Exception | None = None
        self._fetched: list[tuple[int, memoryview]] = []  # By offset.

    def fetch(self, chunks: list[Any]) -> None:
        """Ask a server for all of a row group's columns at once."""
        if self.file.is_remote:
            # Some writers state 0 for a dictionary that does not exist.
            starts = (chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks)
            sizes = (chunk.total_compressed_size for chunk in chunks)
            ranges = [(self.file, *place) for place in sorted(zip(starts, sizes, strict=True))]
            with self._noting_error():
                parts = read_ranges(ranges)
            self._fetched = [(r[1], part) for r, part in zip(ranges, parts, strict=True)]

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.file.stamp.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> bytes | memoryview:
        offset = self._position
        self._position += size
        if after := bisect.bisect(self._fetched, offset, key=lambda part: part[0]):
            start, data = self._fetched[after - 1]
            if offset + size <= start + len(data):
                return data[offset - start : offset - start + size]
        with self._noting_error():
            content = self.file.read(offset, size)
            if self.file.has_changed():
                raise RecordError(
                    f"{self.file.name}, offset {offset}: the file has changed since the dataset "
                    "was opened. Open it anew."
                )
        return content

    @contextlib.contextmanager
    def _noting_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error = error
            raise


@contextlib.contextmanager
def _explaining(stream: _Stream, what: str) -> Iterator[None]:
    """pyarrow raises OSError for damaged data too, so ask the stream whose fault it is."""
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        # A subclass of OSError, such as TimeoutError, comes from a signal handler or the system.
        is_pyarrows = isinstance(error, pa.ArrowException) or type(error) is OSError
        if stream.error is error or not is_pyarrows or isinstance(error, MemoryError):
            raise
        cure = "Fetch or write the file again."
        if isinstance(error, pa.ArrowNotImplementedError):
            cure = "pyarrow cannot read that, so write the file without it."
        raise UndecodableError(f"{what} cannot be decoded: {str(error).strip()}. {cure}") from error


def _reader(stream: _Stream, metadata: Any = None, buffer_bytes: int = 0) -> Any:
    return pq.ParquetFile(
        pa.PythonFile(stream, "r"),
        metadata=metadata,
        buffer_size=buffer_bytes,
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit="us",  # In nanoseconds, years past 2262 would wrap round.
    )


@functools.lru_cache(maxsize=32)
def _metadata_of(file: File) -> Any:
    stream = _Stream(file)
    with _explaining(stream, f"The footer of {file.name}"):
        return _reader(stream).metadata


def _forget_files() -> None:
    _metadata_of.cache_clear()
    close_idle_files()


def _footer_of(file: File) -> _Footer:
    try:
        metadata = _metadata_of(file)
    except UndecodableError:
        head = file.read(0, file_kinds.HEAD_BYTES)
        if head.startswith(b"PAR") or not head:
            raise
        raise file_kinds.not_of_kind(file.name, head, "Parquet file") from None
    schema = _reader(_Stream(file), metadata).schema_arrow
    types = {field.name: column_type(field.type) for field in schema}
    if len(types) < len(schema):
        raise RecordError(f"{file.name} has two columns of one name: {schema.names}. Rename one.")
    return _Footer(types, [metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)])


def _chunks_of(row_group: Any, names: list[str]) -> list[Any]:
    """Parquet has a chunk for each leaf of a nested column, with a path such as `image.bytes`."""
    chunks = map(row_group.column, range(row_group.num_columns))
    prefixes = tuple(f"{name}." for name in names)
    return [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes)]


def _partitions_of(files: list[File], footers: list[_Footer]) -> list[dict[str, tuple[Any, Any]]]:
    """For each file, the value and the type of each column that only its folders state."""
    texts = []
    for file, footer in zip(files, footers, strict=True):
        found, folder = {}, os.path.dirname(file.name)
        if file.name.startswith(("http://", "https://")):  # On top of Hive's own escapes.
            folder = unquote(folder)
        while "=" in (name := os.path.basename(folder)):
            key, value = map(unquote, name.split("=", 1))
            if key not in footer.types:
                found[key] = None if value == _HIVE_NULL else value
            folder = os.path.dirname(folder)
        texts.append(dict(reversed(found.items())))
    words = {
        key
        for found in texts
        for key, value in found.items()
        if value is not None and not _HIVE_INTEGER.fullmatch(value)
    }
    return [
        {
            key: (value, pa.string()) if key in words else (value and int(value), pa.int64())
            for key, value in found.items()
        }
        for found in texts
    ]
