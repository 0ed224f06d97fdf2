"""A shard's index: where each sample lies. It is saved beside the shard, or in the cache folder.

The file is one line of JSON, the entries, and a CRC-32 of both. It gets its name only once it is
whole, so processes that build it at the same time need no lock. docs/data.md has the format.
"""

import contextlib
import hashlib
import json
import logging
import os
import secrets
import struct
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shmring._os.files import get_cache_directory
from shmring.data._storage.files import File, Stamp, read_if_possible

VERSION = 1
# A sample's bytes in the shard, and a checksum that reading them must reproduce.
ENTRY = struct.Struct("<QII")
ENTRY_DTYPE = np.dtype([("offset", "<u8"), ("size", "<u4"), ("check", "<u4")])

_CRC = struct.Struct("<I")
_END_BYTES = 16 << 10  # More than the padding at the end of a tar.
_log = logging.getLogger("shmring")


class Index(NamedTuple):
    entries: bytes | bytearray | memoryview
    warning: str | None = None  # Given each time the shard is opened. It follows the shard's name.


class Format(NamedTuple):
    name: str
    scan: Callable[[File], Index]


def path_beside(shard: str) -> str:
    """Hidden, so that the globs of other programs do not take it for a shard."""
    name = os.path.basename(shard)
    return f"{shard.removesuffix(name)}.{name}.shmring-index"


def cache_folder() -> str:
    return os.path.join(get_cache_directory(), f"index-{VERSION}")


def find(file: File, format: Format) -> Index | None:
    """The saved index, unless the shard has changed since."""
    if index := find_in_cache(file, format):
        return index
    beside = path_beside(file.name)
    return _decode(
        file.read_neighbour(os.path.basename(beside)), beside, file, format, travels=True
    )


def find_in_cache(file: File, format: Format) -> Index | None:
    cached = _cache_path(file)
    return _decode(read_if_possible(cached), cached, file, format, travels=False)


def build_in_cache(file: File, format: Format) -> tuple[Index, OSError | None]:
    """The index, and the reason if it could not be saved."""
    index = format.scan(file)
    encoded = _encode(index, file, format)
    try:
        os.makedirs(cache_folder(), exist_ok=True)
        _write(_cache_path(file), encoded)
    except OSError as error:
        return index, error
    return index, None


def build_beside(file: File, format: Format) -> Index:
    index = format.scan(file)
    _write(path_beside(file.name), _encode(index, file, format))
    with contextlib.suppress(OSError):  # It would be found first.
        os.unlink(_cache_path(file))
    return index


def _cache_path(file: File) -> str:
    key = file.name
    if file.has_query:  # It may be a signature, which is new at each run, or may choose the file.
        key += f"?{tuple(file.stamp)}{_ends_crc(file)}"
    return os.path.join(cache_folder(), hashlib.sha256(os.fsencode(key)).hexdigest()[:32])


def _ends_crc(file: File) -> int:
    last = file.read(max(0, file.stamp.size - _END_BYTES), _END_BYTES)
    return zlib.crc32(last, zlib.crc32(file.read(0, _END_BYTES)))


def _encode(index: Index, file: File, format: Format) -> bytes:
    facts = {**file.stamp._asdict(), "ends_crc": _ends_crc(file), "warning": index.warning}
    header = json.dumps({"shmring_index": VERSION, "format": format.name, **facts})
    body = header.encode() + b"\n" + index.entries
    return body + _CRC.pack(zlib.crc32(body))


def _decode(
    data: bytes | None, path: str, file: File, format: Format, travels: bool
) -> Index | None:
    """An index that `travels` may have been copied with its shard, which gives that new times."""
    if data is None:
        return None
    body = memoryview(data)[: -_CRC.size]
    try:
        if _CRC.pack(zlib.crc32(body)) != data[-_CRC.size :]:
            raise ValueError("it fails its checksum")
        line_end = data.index(b"\n")
        header: dict[str, Any] = json.loads(data[:line_end])
        if (header["shmring_index"], header["format"]) != (VERSION, format.name):
            return None
        stamp = Stamp(header["size"], header["modified"], header["changed"])
    except (KeyError, TypeError, ValueError) as error:
        _log.warning("The index %s is damaged (%s), and is passed over.", path, error)
        return None
    if stamp != file.stamp or not stamp.changed:
        # A chmod gives a local file another ctime. Only other content gives a URL another ETag.
        has_other_tag = file.is_remote and stamp.changed != file.stamp.changed
        is_untouched = stamp.modified == file.stamp.modified and not has_other_tag
        plausible = stamp.size == file.stamp.size and (travels or is_untouched)
        if not plausible or header["ends_crc"] != _ends_crc(file):
            return None
    return Index(body[line_end + 1 :], header["warning"])


def _write(path: str, data: bytes) -> None:
    unfinished = os.path.join(os.path.dirname(path), f".{secrets.token_hex(8)}.tmp")
    try:
        with open(unfinished, "xb") as stream:
            stream.write(data)
        os.replace(unfinished, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(unfinished)
