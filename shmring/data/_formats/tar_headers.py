"""Walks through the members of a tar: ustar, GNU or PAX.

`tarfile` takes ten times as long for a header, and ends in silence at a damaged or missing one.
"""

import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shmring.data._formats.file_kinds import HEAD_BYTES, not_of_kind
from shmring.data._storage.errors import damaged, too_long

BLOCK = 512
Read = Callable[[int, int], bytes]  # It takes an offset and a size.

_ZEROS = bytes(BLOCK)
_PAX, _LONG_NAME = b"x", b"L"
_ABOUT_OTHERS = (_PAX, _LONG_NAME, b"g", b"K")  # The last two: global values, and a link's target.
_WITHOUT_DATA = (b"1", b"2", b"3", b"4", b"5", b"6")
_MOST_EXTENSION_BYTES = 1 << 20
_MOST_ZERO_BYTES = 2 << 20  # More than any tar program pads an archive with.
_ADLER_MODULUS = 65521


class Member(NamedTuple):
    name: bytes
    type: bytes  # tar's own letter. "S" is a sparse file, however it was stored.
    start: int  # Of its first header.
    offset: int  # Of its data.
    size: int
    header: bytes


def members(read: Read, name: str, position: int, end: int, whole: bool) -> Iterator[Member]:
    """Those from `position` to `end`. A `whole` archive must close with its end marker."""
    start, zeros = position, 0
    extended: dict[bytes, bytes] = {}  # What earlier headers have said of the next member.
    while position + BLOCK <= end:
        header = read(position, BLOCK)
        if header == _ZEROS:  # Another archive may follow, as `cat` joins them.
            start = position = position + BLOCK
            if (zeros := zeros + BLOCK) > _MOST_ZERO_BYTES:
                problem = "only zeros follow, as after an interrupted download."
                raise damaged(name, position - zeros, problem)
            continue
        zeros, kind, offset = 0, header[156:157], position + BLOCK
        try:
            size = _checked_size(header)
            if kind not in _ABOUT_OTHERS and b"size" in extended:
                size = _count(extended[b"size"], 10)
        except ValueError:
            if not position:
                raise not_of_kind(name, read(0, HEAD_BYTES), "tar file") from None
            raise damaged(name, position, "the tar header there fails its checksum.") from None
        if kind in _WITHOUT_DATA:
            size = 0
        if offset + size > end:
            raise damaged(name, position, f"the file is cut short, within {size:,} bytes of data.")
        if kind not in _ABOUT_OTHERS:
            path = extended.get(b"path") or _path(header)
            is_sparse = b"GNU.sparse.major" in extended or b"GNU.sparse.size" in extended
            yield Member(path, b"S" if is_sparse else kind, start, offset, size, header)
            extended.clear()
            start = offset + size + -size % BLOCK
        elif size > _MOST_EXTENSION_BYTES:
            raise too_long(name, position, size, _MOST_EXTENSION_BYTES)
        elif kind == _LONG_NAME:
            extended[b"path"] = read(offset, size).partition(b"\0")[0]
        elif kind == _PAX:
            try:
                _read_pax(read(offset, size), extended)
            except ValueError:
                raise damaged(name, position, "the PAX header there is malformed.") from None
        position = offset + size + -size % BLOCK
    if whole and not zeros:
        if not position and end:
            raise not_of_kind(name, read(0, end), "tar file")
        raise damaged(name, min(position, end), "the file is cut short, and lacks its end marker.")


def _checked_size(header: bytes) -> int:
    # The checksum is the sum of the bytes, with its own taken for spaces. Adler-32 holds that sum
    # plus one, and is several times quicker than `sum`.
    field = header[148:156]
    total = (zlib.adler32(header) & 0xFFFF) - 1 - sum(field) + 8 * ord(" ")
    if (total - int(field.partition(b"\0")[0], 8)) % _ADLER_MODULUS:
        raise ValueError
    if header[124] == 0x80:  # GNU's binary form.
        return int.from_bytes(header[125:136], "big")
    return _count(header[124:136].partition(b"\0")[0].strip() or b"0", 8)


def _count(digits: bytes, base: int) -> int:
    if not digits.isdigit():
        raise ValueError
    return int(digits, base)


def _path(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":  # GNU's tar keeps times in that place.
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _read_pax(data: bytes, values: dict[bytes, bytes]) -> None:
    """Each record is `LENGTH KEY=VALUE` and a newline."""
    start = 0
    while start < len(data) and data[start]:
        space = data.index(b" ", start)
        end = start + _count(data[start:space], 10)
        if end <= space or data[end - 1 : end] != b"\n":
            raise ValueError
        key, _, value = data[space + 1 : end - 1].partition(b"=")
        values[key], start = value, end
