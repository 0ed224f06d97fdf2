"""JSON lines: a file with one JSON value on each line."""

import json
import re
import shlex
import sys
import zlib
from codecs import BOM_UTF16_BE, BOM_UTF16_LE, BOM_UTF32_BE, BOM_UTF32_LE
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from shmring.data._formats import file_kinds
from shmring.data._formats.shards import Data, Shards
from shmring.data._storage.errors import MOST_BYTES, RecordError, changed, too_long
from shmring.data._storage.files import File
from shmring.data._storage.index import ENTRY, Format, Index
from shmring.data._storage.sources import Source

_KIND = "JSON lines file"
_BLANK = b" \t\r\n\xef\xbb\xbf"  # With a BOM's bytes, since joined files have one in the middle.
_SCAN_BYTES = 4 << 20
_ARRAY_TO_LINES = (
    "import json, sys; "
    "sys.stdout.writelines(json.dumps(item) + chr(10) for item in json.load(sys.stdin.buffer))"
)


def _scan(file: File) -> Index:
    """An entry covers a line without its newline, and has the checksum of what is not blank.

    It also reaches back by as many bytes as the blank lines before it have besides their newlines.
    So the bytes outside all entries are as many as the newlines, which gives each line's number.
    """
    head = file.read(0, file_kinds.HEAD_BYTES)
    _refuse_other_kinds(file, head)
    entries, offset, blank_bytes = bytearray(), 0, 0
    for line in _lines(file):
        if text := line.strip(_BLANK):
            entries += ENTRY.pack(offset - blank_bytes, len(line) + blank_bytes, zlib.crc32(text))
            if len(entries) == ENTRY.size and text.startswith(b"["):
                rest = file.read(offset + len(line), file_kinds.HEAD_BYTES)
                if not text.endswith(b"]") or not rest.strip(_BLANK):
                    raise _is_array(file)
            blank_bytes = 0
        else:
            blank_bytes += len(line)
        offset += len(line) + 1
    return Index(entries)


def _lines(file: File) -> Iterator[bytes]:
    begun, start = bytearray(), 0  # The line that the last block ended in, and its offset.
    for offset in range(0, file.stamp.size, _SCAN_BYTES):
        *whole, rest = (block := file.read(offset, _SCAN_BYTES)).split(b"\n")
        if len(begun) + len(whole[0] if whole else rest) > MOST_BYTES:
            if not start and begun.lstrip(_BLANK).startswith(b"["):
                raise _is_array(file)
            raise too_long(file.name, start, offset + len(block) - start)
        if whole:
            whole[0] = bytes(begun) + whole[0]
            begun, start = bytearray(), offset + len(block) - len(rest)
        yield from whole
        begun += rest
    yield bytes(begun)


def _refuse_other_kinds(file: File, head: bytes) -> None:
    if head.startswith((BOM_UTF16_LE, BOM_UTF16_BE, BOM_UTF32_BE)):
        coding = "UTF-32" if head.startswith((BOM_UTF32_LE, BOM_UTF32_BE)) else "UTF-16"
        raise _to_convert(
            file, f"is in {coding}, not UTF-8", ["iconv", "-f", coding, "-t", "UTF-8"]
        )
    text = head.lstrip(_BLANK)
    if re.match(rb"\{[ \t\r]*\n", text):
        raise RecordError(
            f"{file.name} has JSON that is spread over several lines. Write each sample on one "
            "line, as json.dumps does without indent."
        )
    if not text.startswith((b"{", b"[")):  # Or its strings might be taken for another kind's marks.
        if error := file_kinds.refusal(file.name, head, _KIND):
            raise error
        if b"\0" in head[:512]:
            raise file_kinds.other_kind(file.name, "binary data", _KIND)


def _is_array(file: File) -> RecordError:
    problem = "is one JSON array, not a sample on each line"
    return _to_convert(file, problem, [sys.executable, "-c", _ARRAY_TO_LINES])


def _to_convert(file: File, problem: str, tool: list[str]) -> RecordError:
    old, new = shlex.quote(file.name), shlex.quote(f"{file.name}.tmp")
    command = f"with `{shlex.join(tool)} < {old} > {new} && mv {new} {old}`"
    cure = "and serve the result" if file.is_remote else f"in place, {command}"
    return RecordError(f"{file.name} {problem}. Convert it {cure}.")


class JsonLines(Shards):
    """A sample is the JSON value on one line, or `decode` of it. Blank lines are passed over.

    `source` and `storage_options` are as for `TarShards`.
    """

    _format = Format("JSON lines", _scan)
    # Compressed ones are taken too, so that they are refused and not passed over.
    _names_in_folder = re.compile(
        r"\.(?:jsonl?|ndjson)(?:\.(?:gz|zstd?|xz|bz2|lz4))?$", re.IGNORECASE
    )

    def __init__(
        self,
        source: Source,
        decode: Callable[[Any], Any] | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(source, decode, storage_options)

    def _parse(self, file: File, offset: int, check: int, data: Data) -> Any:
        text = bytes(data).strip(_BLANK)
        if zlib.crc32(text) != check:
            raise changed(file.name, offset)
        try:
            return json.loads(text.decode())
        except json.JSONDecodeError as error:
            problem = f"{error.msg}: column {error.pos + 1}"
        except (ValueError, RecursionError) as error:
            problem = str(error)
        raise RecordError(
            f"{file.name}, line {self._line_at(file, offset)}: this is not JSON ({problem}). It "
            f'starts with {text[:40]!r}. Mend the line, or pass on_error="skip" to the loader.'
        )

    def _line_at(self, file: File, offset: int) -> int:
        number = self._files.index(file)
        entries = self._entries.values[self._starts[number] : self._starts[number + 1]]
        return 1 + offset - int(entries["size"].sum(where=entries["offset"] < offset))
