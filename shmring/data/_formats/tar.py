"""Tar shards, whose files are grouped into samples by WebDataset's rules."""

import itertools
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from shmring.data._formats.shards import Data, Shards
from shmring.data._formats.tar_headers import Member, members
from shmring.data._storage.errors import MOST_BYTES, RecordError, changed, too_long
from shmring.data._storage.files import BufferedReader, File
from shmring.data._storage.index import ENTRY, Format, Index
from shmring.data._storage.sources import Source

_REGULAR, _LINKS = (b"0", b"\0", b"7"), (b"1", b"2")
_METADATA = re.compile(rb"__[^/]*__(?:$|/)")


def _key_and_suffix(name: bytes) -> tuple[str, str] | None:
    """Split at the first dot of the last part. None for hidden files, and those without a dot."""
    base = name.rfind(b"/") + 1
    dot = name.find(b".", base)
    if dot <= base or (name.startswith(b"__") and _METADATA.match(name)):
        return None
    key = name[:dot].decode(errors="surrogateescape")
    return key, name[dot + 1 :].decode(errors="surrogateescape").lower()


class _Scan:
    """One walk through a shard."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._warning: str | None = None

    def index(self) -> Index:
        entries, first_suffixes = bytearray(), dict[str, str]()
        for key, group in itertools.groupby(self._sample_files(), lambda entry: entry[0]):
            _, suffixes, files = zip(*group, strict=True)
            if first_suffixes.setdefault(key, suffixes[0]) not in suffixes:
                self._warning = self._warning or (
                    f"has the files of {key!r} apart from each other, so they are read as separate "
                    "samples. Pack it again, with tar's option --sort=name."
                )
            start, size = files[0].start, files[-1].offset + files[-1].size - files[0].start
            if size > MOST_BYTES:
                raise too_long(self._file.name, start, size)
            entries += ENTRY.pack(start, size, zlib.crc32(b"".join(f.header for f in files)))
        return Index(entries, self._warning)

    def _sample_files(self) -> Iterator[tuple[str, str, Member]]:
        file = self._file
        for member in members(BufferedReader(file).read, file.name, 0, file.stamp.size, True):
            if member.type == b"S":
                raise RecordError(
                    f"{file.name}, offset {member.start}: a file is stored as a sparse one. "
                    "Pack the shard again without tar's option --sparse."
                )
            if split := _key_and_suffix(member.name):
                if member.type in _REGULAR:
                    yield *split, member
                elif member.type in _LINKS:
                    self._warning = self._warning or (
                        f"holds links such as {'.'.join(split)!r}, which are left out. Pack it "
                        "again, with tar's options --sort=name --dereference --hard-dereference."
                    )


class TarShards(Shards):
    """A sample is a dict of suffix to bytes, with its `"__key__"`, or `decode` of that dict.

    `source` is a path, a glob, a brace pattern, a folder, a URL or a list of them.
    `storage_options` go to fsspec.
    """

    _format = Format("tar", lambda file: _Scan(file).index())
    # Compressed ones are taken too, so that they are refused and not passed over.
    _names_in_folder = re.compile(r"\.(?:tar(?:\.(?:gz|zst|xz|bz2|lz4))?|tgz)$", re.IGNORECASE)

    def __init__(
        self,
        source: Source,
        decode: Callable[[dict[str, Any]], Any] | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(source, decode, storage_options)

    def _parse(self, file: File, offset: int, check: int, data: Data) -> dict[str, Any]:
        def read(start: int, size: int) -> bytes:
            return bytes(data[start - offset : start - offset + size])

        sample: dict[str, Any] = {}
        headers_crc, repeated = 0, None
        for member in members(read, file.name, offset, offset + len(data), False):
            if member.type in _REGULAR and (split := _key_and_suffix(member.name)):
                sample["__key__"], suffix = split
                repeated = suffix if suffix in sample else repeated
                sample[suffix] = read(member.offset, member.size)
                headers_crc = zlib.crc32(member.header, headers_crc)
        if headers_crc != check or not sample or file.has_changed():
            raise changed(file.name, offset)
        if repeated is not None:
            raise RecordError(
                f"{file.name}, offset {offset}: the sample {sample['__key__']!r} has two files "
                f"with the suffix {repeated!r}. Give each sample a key of its own."
            )
        return sample
