"""TFRecord files. A record is its length, a checksum of that, its bytes, and their checksum."""

import functools
import importlib
import re
import struct
from collections.abc import Callable, Mapping
from typing import Any

from shmring._arguments import choice
from shmring.data._formats.file_kinds import HEAD_BYTES, not_of_kind
from shmring.data._formats.shards import Data, Shards
from shmring.data._storage.errors import MOST_BYTES, RecordError, changed, damaged, too_long
from shmring.data._storage.files import BufferedReader, File
from shmring.data._storage.index import ENTRY, Format, Index
from shmring.data._storage.sources import Source

_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")


@functools.cache
def _optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"TFRecords needs the `tfrecord` extra ({error}): pip install protobuf google-crc32c"
        ) from error


def _checksum(data: bytes) -> int:
    """CRC32C, rotated and shifted as the format demands."""
    crc: int = _optional("google_crc32c").value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def is_header(data: bytes) -> bool:
    """Whether `data` begins with a record's length and its checksum."""
    return len(data) >= _HEADER.size and _HEADER.unpack_from(data)[1] == _checksum(data[:8])


def _scan(file: File) -> Index:
    """An entry covers a record's own bytes, and has the checksum that follows them."""
    read, end = BufferedReader(file).read, file.stamp.size
    entries, position = bytearray(), 0
    while position < end:
        header = read(position, _HEADER.size)
        if len(header) < _HEADER.size:
            raise damaged(file.name, position, "the file is cut short, within a record's header.")
        size, _ = _HEADER.unpack(header)
        if not is_header(header):
            if not position:
                raise not_of_kind(file.name, read(0, HEAD_BYTES), "TFRecord file")
            raise damaged(file.name, position, "the record's length fails its checksum.")
        if size > MOST_BYTES:
            raise too_long(file.name, position, size)
        start = position + _HEADER.size
        footer = read(start + size, _FOOTER.size)
        if len(footer) < _FOOTER.size:
            raise damaged(file.name, position, f"the file is cut short, within {size:,} bytes.")
        entries += ENTRY.pack(start, size, *_FOOTER.unpack(footer))
        position = start + size + _FOOTER.size
    return Index(entries)


class TFRecords(Shards):
    """A sample is a `tf.train.Example`'s features, or with `raw` the record's bytes.

    Features are int64 arrays, float32 arrays and lists of bytes. `decode` is applied to the sample.
    `source` and `storage_options` are as for `TarShards`.
    """

    _format = Format("TFRecord", _scan)
    # The last form is Spark's and Hadoop's.
    _names_in_folder = re.compile(
        r"\.(?:tfrec|record)|-\d+-of-\d+|^part-(?:[mr]-)?\d+(?:\.gz|\.deflate)?$", re.IGNORECASE
    )

    def __init__(
        self,
        source: Source,
        decode: Callable[[Any], Any] | None = None,
        *,
        raw: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        choice("raw", raw, (True, False))
        self._raw = raw
        _optional("google_crc32c")
        if not raw:
            _optional("shmring.data._formats.example")
        super().__init__(source, decode, storage_options)

    def _parse(self, file: File, offset: int, check: int, data: Data) -> Any:
        record, start = bytes(data), offset - _HEADER.size
        if _checksum(record) != check:
            if file.has_changed():
                raise RecordError(f"{changed(file.name, start)} The record fails its checksum.")
            raise damaged(file.name, start, "the record fails its checksum.")
        if self._raw:
            return record
        features = _optional("shmring.data._formats.example").features_of(record)
        if features is None:
            raise RecordError(
                f"{file.name}, offset {start}: the record is not a tf.train.Example. "
                "Pass raw=True, and parse its bytes in decode."
            )
        return features
