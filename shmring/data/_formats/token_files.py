"""Where a file's tokens lie and how wide they are, as its header or a file beside it states."""

import contextlib
import gzip
import io
import json
import math
import os
import re
import struct
import zlib
from typing import Any, NamedTuple

import numpy as np

from shmring._batch.header import Array
from shmring._os.files import with_slashes
from shmring.data._formats import file_kinds, tfrecords
from shmring.data._storage.errors import RecordError, RefusedError, damaged
from shmring.data._storage.files import File
from shmring.data._storage.index import Format, Index, build_in_cache, find_in_cache

Dtype = np.dtype[Any]

# llm.c's files open with 1,024 bytes: one of these numbers, a version, and the count of tokens.
_LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}
_LLMC_HEADER, _LLMC_BYTES = struct.Struct("<iii"), 1024
# Megatron's codes for integers, which fairseq and litgpt share.
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
# A name, a version, the code, and the count of sequences or of tokens.
MEGATRON_HEADER, _LITGPT_HEADER = struct.Struct("<9sQBQ"), struct.Struct("<7sQBQ")
_LITDATA_DTYPES = {
    **{f"no_header_numpy:{code}": f"<i{1 << code}" for code in range(4)},
    **{f"no_header_numpy:{code + 4}": f"<u{1 << code}" for code in range(4)},
    **{
        f"no_header_tensor:{code}": dtype
        for code, dtype in enumerate(["u1", "i1", "<i2", "<i2", "<i4", "<i4", "<i8", "<i8"], 11)
    },
    "no_header_tensor:20": "<u2",
}
# Early releases left the width out of the tokenizer's line.
_DATATROVE_METADATA = re.compile(rb".*?(?:\|(?P<width>[24]))?\r?\n(?P<tokens>\d+)\b")
_KIND = "token file"
# Those that their first bytes need not show.
_KINDS_BY_NAME = {
    "a mask or an index that belongs to one": r"\.ds\.(?:index|loss)$|/labels?_mask[^/]*\.npy$",
    "a compressed file, by its name": r"\.(?:gz|zst|xz|bz2|lz4|lzma|br|snappy|zip|npz|7z)$",
}
_CONTROL_CHARACTER = re.compile(rb"[\0-\x08\x0e-\x1f]")
_COUNT = struct.Struct("<Q")


class TokenFile(NamedTuple):
    file: File
    start: int  # The offset of the first token.
    tokens: int
    dtype: Dtype

    def decode(self, offset: int, size: int, data: bytes | memoryview) -> Array:
        """The tokens, as int64, in what a read of `size` bytes at `offset` gave."""
        if len(data) < size or self.file.has_changed():
            raise RecordError(
                f"{self.file.name}, offset {offset}: the file has changed or been cut short since "
                "the dataset was opened. Open it anew."
            )
        return np.frombuffer(data, self.dtype).astype(np.int64)


class _Statement(NamedTuple):
    source: str  # Who states it, for messages.
    start: int
    tokens: int
    dtype: Dtype
    states_sign: bool = True


class Opener:
    """Opens the token files of one dataset, from any thread. `given` is the user's dtype."""

    def __init__(self, given: Dtype | None) -> None:
        self._given = given
        self._litdata_indexes: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {}
        self.doubts: list[str] = []  # Of files whose dtype is taken on trust.

    def open(self, file: File) -> TokenFile:
        head = file.read(0, file_kinds.HEAD_BYTES)
        stated = _npy(file, head) or _llmc(file, head) or _litgpt(file, head)
        stated = stated or self._litdata(file, head)
        if stated is None:
            _refuse_other_kinds(file, head)
            stated = self._megatron(file) or self._datatrove(file) or self._dolma(file)
        return self._raw(file, head) if stated is None else self._checked(file, stated)

    def _checked(self, file: File, stated: _Statement) -> TokenFile:
        source, start, tokens, dtype, states_sign = stated
        size = start + tokens * dtype.itemsize
        if file.stamp.size != size:
            problem = "is cut short" if file.stamp.size < size else "goes on"
            problem = f"the file {problem}, though {source} counts {tokens:,} tokens."
            raise damaged(file.name, min(size, file.stamp.size), problem)
        given = dtype if self._given is None or not tokens else self._given
        if given.itemsize != dtype.itemsize or (states_sign and given.kind != dtype.kind):
            raise RecordError(
                f"{file.name} holds {dtype}, not {given}, as {source} states. Leave dtype out."
            )
        return TokenFile(file, start, tokens, dtype)

    def _raw(self, file: File, head: bytes) -> TokenFile:
        if _is_text(head) and (self._given is None or self._given.itemsize > 1):
            kind = 'text, which must be tokenized, or read as bytes with dtype="uint8"'
            raise file_kinds.other_kind(file.name, kind, _KIND)
        if self._given is None:
            raise ValueError(
                f"{file.name} is a raw file, and nothing beside it says how wide its tokens are. "
                "Pass dtype as the program that wrote it had it. Another would give wrong tokens."
            )
        tokens, spare = divmod(file.stamp.size, self._given.itemsize)
        if spare:
            raise RecordError(
                f"{file.name}, offset {file.stamp.size - spare}: the file ends within a token of "
                f"{self._given}. It is cut short, or has another dtype."
            )
        first = np.frombuffer(head, self._given)
        # These would be the upper halves of wider tokens, of any vocabulary up to half a million.
        if len(first) >= 256 and first[1::2].max() < 8 < len(np.unique(first[::2])):
            self.doubts.append(
                f"{file.name} seems to hold wider tokens than {self._given}: every second one is "
                "nearly 0. Check dtype."
            )
        return TokenFile(file, 0, tokens, self._given)

    def _companion(self, file: File, suffix: str, ending: str) -> File | None:
        """The file that has `ending` where this one has `suffix`."""
        name = os.path.basename(file.name)
        if not name.endswith(suffix):
            return None
        return self._neighbour(file, name.removesuffix(suffix) + ending)

    def _neighbour(self, file: File, name: str) -> File | None:
        """A failing server is an error here. Taken for a missing file, it would hide a dtype."""
        try:
            return file.neighbour(name)
        except FileNotFoundError:
            return None
        except RefusedError, RecordError:  # What many servers answer for a missing file too.
            self.doubts.append(
                f"The server of {file.name} does not tell whether {name} lies beside it, which "
                "would state the dtype. So dtype is not checked."
            )
            return None

    def _megatron(self, file: File) -> _Statement | None:
        index = self._companion(file, ".bin", ".idx")
        head = b"" if index is None else index.read(0, MEGATRON_HEADER.size)
        if index is None or not head.startswith((b"MMIDIDX\0\0", b"TNTIDX\0\0")):
            return None
        try:
            if head.startswith(b"TNTIDX"):  # The form before it, whose count is not read.
                dtype = _integers(_MEGATRON_DTYPES, head[16], file)
                return _Statement(index.name, 0, file.stamp.size // dtype.itemsize, dtype)
            _, _, code, count = MEGATRON_HEADER.unpack(head)
            dtype, tokens = _integers(_MEGATRON_DTYPES, code, file), 0
            if count:
                # The sequences' lengths follow, and then their offsets. Megatron puts the count of
                # documents before them, and fairseq does not.
                start = len(head) + (0 if index.stamp.size == len(head) + 12 * count else 8)
                (length,) = struct.unpack("<i", index.read(start + 4 * count - 4, 4))
                (offset,) = struct.unpack("<q", index.read(start + 12 * count - 8, 8))
                tokens = offset // dtype.itemsize + length
        except struct.error, IndexError, OverflowError:
            raise damaged(index.name, index.stamp.size, "the file is cut short.") from None
        return _Statement(index.name, 0, tokens, dtype)

    def _datatrove(self, file: File) -> _Statement | None:
        metadata = self._companion(file, ".ds", ".ds.metadata")
        if metadata and (found := _DATATROVE_METADATA.match(metadata.read(0, 4096))):
            return _by_count(file, metadata, int(found["tokens"]), int(found["width"] or 0))
        index = self._companion(file, ".ds", ".ds.index")
        if index is None or index.stamp.size < _COUNT.size:
            return None
        last_end = index.read(index.stamp.size - _COUNT.size, _COUNT.size)
        return _by_count(file, index, *_COUNT.unpack(last_end))

    def _dolma(self, file: File) -> _Statement | None:
        if (table := self._companion(file, ".npy", ".csv.gz")) is None:
            return None
        # The count is in the last row of many megabytes, so it is kept as a shard's index is.
        index = find_in_cache(table, _DOLMA) or build_in_cache(table, _DOLMA)[0]
        return _by_count(file, table, *_COUNT.unpack(index.entries)) if index.entries else None

    def _litdata(self, file: File, head: bytes) -> _Statement | None:
        folder, name = os.path.split(file.name)
        is_chunk = _has_litdata_header(file, head)
        if not is_chunk and not re.match(r"chunk-\d+-\d+\.", name):
            return None
        if folder not in self._litdata_indexes:
            self._litdata_indexes[folder] = _litdata_index(self._neighbour(file, "index.json"))
        config, chunks = self._litdata_indexes[folder]
        if name not in chunks:
            if not is_chunk:
                return None
            raise RecordError(
                f"{file.name} is a chunk of litdata's, which no index.json beside it lists. Put "
                "that file there, since it states the dtype."
            )
        items, tokens = chunks[name]["chunk_size"], chunks[name].get("dim")
        if config.get("compression") or config.get("encryption") or tokens is None:
            raise RecordError(
                f"{file.name} is a chunk of litdata's that does not hold plain tokens. Write it "
                "with item_loader=TokensLoader(), and without compression or encryption."
            )
        dtype = _integers(_LITDATA_DTYPES, ",".join(config["data_format"]), file)
        return _Statement("its index.json", 4 * (items + 2), tokens, dtype)


def _npy(file: File, head: bytes) -> _Statement | None:
    formats, stream = np.lib.format, io.BytesIO(head)
    if not head.startswith(formats.MAGIC_PREFIX):  # OLMo's .npy files are raw.
        return None
    try:
        is_first_version = formats.read_magic(stream) == (1, 0)
        read = formats.read_array_header_1_0 if is_first_version else formats.read_array_header_2_0
        shape, fortran_order, dtype = read(stream)
    except ValueError as error:
        raise damaged(file.name, 0, f"the .npy header is damaged ({error}).") from error
    if dtype.kind not in "iu" or (fortran_order and len(shape) > 1):
        raise RecordError(
            f"{file.name} holds {dtype}{' in Fortran order' if fortran_order else ''}. "
            "Save the tokens as integers, in C order."
        )
    return _Statement("its header", stream.tell(), math.prod(shape), dtype)


def _llmc(file: File, head: bytes) -> _Statement | None:
    if len(head) < _LLMC_BYTES:
        return None
    magic, _, tokens = _LLMC_HEADER.unpack_from(head)
    if magic in _LLMC_DTYPES:
        return _Statement("its header", _LLMC_BYTES, tokens, np.dtype(_LLMC_DTYPES[magic]))
    if magic // 10_000 == 2024 and not any(head[128:_LLMC_BYTES]):  # Each of its kinds has a date.
        raise file_kinds.other_kind(file.name, "a model or a test of llm.c's", _KIND)
    return None


def _litgpt(file: File, head: bytes) -> _Statement | None:
    """The packed files that it wrote before it used litdata, as TinyLlama's are."""
    if not head.startswith(b"LITPKDS") or len(head) < _LITGPT_HEADER.size:
        return None
    _, _, code, tokens = _LITGPT_HEADER.unpack_from(head)
    dtype = _integers(_MEGATRON_DTYPES, code, file)
    return _Statement("its header", _LITGPT_HEADER.size, tokens, dtype)


def _has_litdata_header(file: File, head: bytes) -> bool:
    """That is a count of items, where each one begins, and where the last one ends."""
    items, first = int.from_bytes(head[:4], "little"), int.from_bytes(head[4:8], "little")
    if first != 4 * (items + 2):
        return False
    return int.from_bytes(file.read(first - 4, 4), "little") == file.stamp.size


def _litdata_index(index: File | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its settings, and its chunks by name. Both are empty if it is not litdata's."""
    content = b"" if index is None else index.read_whole()
    try:
        facts = json.loads(content)
        return facts["config"], {chunk["filename"]: chunk for chunk in facts["chunks"]}
    except KeyError, TypeError, ValueError:
        return {}, {}


def _count_in_table(table: File) -> Index:
    """Each row begins with a document's start and end. There are no entries for another table."""
    rows, tail = gzip.GzipFile(fileobj=io.BytesIO(table.read_whole())), b"\n"
    try:
        while block := rows.read(1 << 20):
            tail = tail[-(1 << 16) :] + block
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise damaged(table.name, 0, f"the file cannot be decompressed ({error}).") from error
    last_row = re.match(rb"\d+,(\d+)\b", tail.rstrip().rpartition(b"\n")[2])
    return Index(_COUNT.pack(int(last_row[1])) if last_row else b"")


_DOLMA = Format("Dolma", _count_in_table)


def _by_count(file: File, companion: File, tokens: int, width: int = 0) -> _Statement:
    """Where the width is not stated, it is the least at which that many tokens fill the file."""
    width = width or next((n for n in (1, 2, 4) if n * tokens >= file.stamp.size), 8)
    return _Statement(companion.name, 0, tokens, np.dtype(f"<u{width}"), states_sign=False)


def _integers(dtypes: dict[Any, str], code: int | str, file: File) -> Dtype:
    if code not in dtypes:
        raise RecordError(f"{file.name} does not hold integers: its dtype's code is {code}.")
    return np.dtype(dtypes[code])


def _refuse_other_kinds(file: File, head: bytes) -> None:
    if error := file_kinds.refusal(file.name, head, _KIND):
        raise error
    for kind, name in _KINDS_BY_NAME.items():
        if re.search(name, with_slashes(file.name)):
            raise file_kinds.other_kind(file.name, kind, _KIND)
    with contextlib.suppress(ImportError):  # Of the package that has its checksum.
        if tfrecords.is_header(head):
            raise file_kinds.other_kind(file.name, "a TFRecord file", _KIND)


def _is_text(head: bytes) -> bool:
    # Only the last character may be broken, by the end of `head`.
    is_utf8 = "\ufffd" not in head.decode(errors="replace")[:-1]
    return len(head) >= 16 and is_utf8 and not _CONTROL_CHARACTER.search(head)
