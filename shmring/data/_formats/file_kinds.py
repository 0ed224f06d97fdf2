"""Tells what a file is by its first bytes, in order to refuse it with its real name and a cure."""

import os
import re
import shlex
import sys
import zlib

from shmring.data._storage import urls
from shmring.data._storage.errors import RecordError

HEAD_BYTES = 16 << 10

# Each is long enough that no file of tokens begins so by chance.
_COMPRESSIONS = {
    "zstd": rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18\x04\0\0\0",
    "xz": rb"\xfd7zXZ\0",
    "bzip2": rb"BZh[1-9]1AY&SY",
    "lz4": rb"\x04\x22\x4d\x18",
}
_KINDS = {
    "a zip archive, as .npz files and those of torch.save are": rb"PK\x03\x04.\0",
    "a Parquet file": rb"PAR1\x15",
    "an Arrow file": rb"ARROW1|\xff{4}..\0\0\x10\0\0\0\0\0\x0a\0",
    "an HDF5 file": rb"\x89HDF\r\n",
    "a safetensors file": rb'...\0{5}\{"[ -~]{6}',
    "a GGUF file": rb"GGUF.\0\0\0",
    "an SQLite database": rb"SQLite format 3\0",
    "a pickle": rb"\x80[\x04\x05]\x95...\0{5}|\x80[\x02\x03](?:[]}]q\0|c[\w.]+\n|\x8a\x0a\x6c\xfc)",
    "a tar archive": rb".{257}ustar[\0 ]",
    "a JPEG image": rb"\xff\xd8\xff(?:\xdb\0|[\xe0-\xef]..[A-Za-z]{4})",
    "a PNG image": rb"\x89PNG\r\n",
    "a PDF file": rb"%PDF-\d",
    "an MDS shard": rb'.*\{"column_encodings"',
    "Megatron's index, whose tokens are in the .bin file": rb"MMIDIDX\0|TNTIDX\0\0",
    "a web page, as a failed download leaves": rb"(?i:\s*<(?:!doctype html|html)|<\?xml.*<Error>)",
    "a Git LFS pointer, whose file was not downloaded": rb"version https://git-lfs",
}
_SUFFIX = re.compile(r"\.(?:gz|gzip|zst|zstd|xz|bz2|lz4|zz|zlib|deflate)$", re.IGNORECASE)
_INFLATE = "import sys, zlib; sys.stdout.buffer.write(zlib.decompress(sys.stdin.buffer.read()))"


def refusal(name: str, head: bytes, wanted: str) -> RecordError | None:
    """The error for a file that is compressed or of a known kind. `head` is its `HEAD_BYTES`."""
    if compression := _first_match(_COMPRESSIONS, head) or _deflation(head):
        return RecordError(
            f"{name} is compressed with {compression}, so its samples cannot be reached by offset. "
            + _how_to_decompress(name, compression)
        )
    kind = _first_match(_KINDS, head)
    return other_kind(name, kind, wanted) if kind else None


def other_kind(name: str, kind: str, wanted: str) -> RecordError:
    return RecordError(f"{name}, offset 0: this is not a {wanted}, but {kind}. Check the source.")


def not_of_kind(name: str, head: bytes, wanted: str) -> RecordError:
    """For a file whose first header is wrong."""
    return refusal(name, head, wanted) or RecordError(
        f"{name}, offset 0: this is not a {wanted}, or its first header fails its checksum. "
        f"It starts with {head[:24]!r}. Check the source, or fetch the file again."
    )


def _first_match(patterns: dict[str, bytes], head: bytes) -> str | None:
    return next((name for name in patterns if re.match(patterns[name], head, re.DOTALL)), None)


def _deflation(head: bytes) -> str | None:
    """The two bytes that these begin with are also common tokens, so it must really inflate."""
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # With either header.
    try:
        inflater.decompress(head)
    except zlib.error:
        return None
    if head.startswith(b"\x1f\x8b\x08"):
        return "gzip"
    return "zlib" if inflater.eof or len(head) == HEAD_BYTES else None


def _how_to_decompress(path: str, compression: str) -> str:
    if urls.is_url(path):
        return "Decompress it first, and serve the result."
    plain = _SUFFIX.sub("", re.sub(r"\.tgz$", ".tar", path))
    if plain != path and os.path.lexists(plain):
        return f"Decompress it first. If {plain} is the result, leave this one out of the source."
    # Through a pipe, since each tool refuses names without its suffix, and TensorFlow's have none.
    tool = [sys.executable, "-c", _INFLATE] if compression == "zlib" else [compression, "-d"]
    old, unfinished, new = map(shlex.quote, (path, f"{plain}.tmp", plain))
    command = f"{shlex.join(tool)} < {old} > {unfinished} && mv {unfinished} {new}"
    return f"Decompress it first, with `{command}{f' && rm {old}' if plain != path else ''}`."
