"""What a file's header says, without decoding it: format, size, orientation and transparency.

OpenCV has no such call, and the pixel limit must hold before it allocates anything. Pillow is
optional for the common formats, and sees a PNG's trailing EXIF only by decoding its pixels.
"""

import contextlib
import mmap
import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from shmring.vision._decode import pillow
from shmring.vision._decode.tiff import Tiff

Data = bytes | mmap.mmap

FORMATS = "JPEG, PNG, WebP, AVIF, BMP, TIFF, GIF or PNM"

_ORIENTATION = 274
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_PNM_NUMBER = rb"(?:\s|#[^\r\n]*[\r\n])+(\d+)"
_PNM = re.compile(rb"P[14]" + _PNM_NUMBER * 2 + rb"|P[2356]" + _PNM_NUMBER * 3)


@dataclass(slots=True)
class Header:
    """`width` and `height` are as stored, before `orientation` (EXIF's 1 to 8) is applied."""

    format: str
    width: int = 0
    height: int = 0
    orientation: int = 1
    # The sample value that means white, where the format states one.
    white: int | None = None
    # PNG: the grey level that is transparent, as OpenCV will decode it.
    transparent: int | None = None
    tiff: Tiff | None = None
    # JPEG: the offsets of the frame header's content and of the first scan. PNG has only the
    # second: the offset of its first chunk of pixels.
    frame: int = 0
    scan: int = 0
    # JPEG: one scan holds everything, top to bottom; it has restart markers.
    one_scan: bool = False
    restarts: bool = False
    progressive: bool = False

    @property
    def upright_size(self) -> tuple[int, int]:
        return (self.width, self.height) if self.orientation > 4 else (self.height, self.width)


def read_header(data: Data) -> Header | None:
    """None for an unknown format. A header that is cut short or damaged has no size."""
    for name, signature, parse in _PARSERS:
        if signature.match(data):
            header = Header(name)
            try:
                parse(data, header)
            except struct.error, IndexError, OverflowError, TypeError, ValueError:
                return Header(name)
            return header
    return None


def jpeg_segments(data: Data) -> Iterator[tuple[int, int, int]]:
    """Each marker up to the end marker, with the start and the end of its content."""
    position = 2
    while found := _MARKER.search(data, position):
        start = found.end()
        marker = data[start - 1]
        if marker == 0xD9:
            return
        position = start + max(2, int.from_bytes(data[start : start + 2], "big"))
        yield marker, start + 2, position


def _jpeg(data: Data, header: Header) -> None:
    sequential = False
    for marker, start, end in jpeg_segments(data):
        if marker in _FRAME_MARKERS:
            header.frame, sequential = start, marker in (0xC0, 0xC1)
            header.progressive = marker in (0xC2, 0xCA)
        elif marker == 0xE1 and data[start : start + 6] == b"Exif\0\0":
            header.orientation = max(header.orientation, _orientation(data[start:end]))
        elif marker == 0xDD:
            header.restarts = True
        elif marker == 0xDA:
            if header.frame:
                header.height, header.width, components = struct.unpack_from(
                    ">HHB", data, header.frame + 1
                )
                header.scan, header.one_scan = end, sequential and data[start] == components
            return


def _png(data: Data, header: Header) -> None:
    header.width, header.height, depth, kind = struct.unpack_from(">IIBB", data, 16)
    position = 8
    while position + 8 <= len(data):
        length, name = struct.unpack_from(">I4s", data, position)
        start = position + 8
        if name == b"eXIf":
            header.orientation = _orientation(data[start : start + length])
        elif name == b"tRNS" and kind == 0 and 0 < depth <= 16:
            (level,) = struct.unpack_from(">H", data, start)
            header.transparent = level * max(1, 255 // (2**depth - 1))
        elif name == b"IDAT":
            header.scan = header.scan or position
        elif name == b"IEND":
            return
        position = start + length + 4


def _webp(data: Data, header: Header) -> None:
    kind = data[12:16]
    if kind == b"VP8 ":
        header.width, header.height = (n & 0x3FFF for n in struct.unpack_from("<HH", data, 26))
    elif kind == b"VP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        header.width, header.height = (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    else:
        sides = struct.unpack_from("3s3s", data, 24)
        header.width, header.height = (int.from_bytes(side, "little") + 1 for side in sides)
        position = 12
        while position + 8 <= len(data):
            name, length = struct.unpack_from("<4sI", data, position)
            if name == b"EXIF":
                header.orientation = _orientation(data[position + 8 : position + 8 + length])
            position += 8 + length + length % 2


def _bmp(data: Data, header: Header) -> None:
    sides = struct.unpack_from("<HH" if data[14] == 12 else "<ii", data, 18)
    header.width, header.height = map(abs, sides)


def _gif(data: Data, header: Header) -> None:
    header.width, header.height = struct.unpack_from("<HH", data, 6)


def _pnm(data: Data, header: Header) -> None:
    if found := _PNM.match(data[:4096]):
        header.width, header.height, *white = (int(n) for n in found.groups() if n)
        # OpenCV scales the 8-bit text forms itself.
        if white and (data[1] in b"56" or white[0] > 255):
            header.white = white[0] or None


def _tiff(data: Data, header: Header) -> None:
    header.tiff = tiff = Tiff.parse(data)
    header.width, header.height = tiff.width, tiff.height
    header.orientation = _known_orientation(tiff.orientation)


def _avif(data: Data, header: Header) -> None:
    header.width, header.height, orientation = pillow.size_and_orientation(data, "AVIF")
    header.orientation = _known_orientation(orientation)


def _orientation(exif: bytes) -> int:
    """Read here so that a camera's JPEG needs no Pillow. Damaged EXIF is common, and harmless."""
    exif = exif.removeprefix(b"Exif\0\0")
    order = "<" if exif[:2] == b"II" else ">"
    with contextlib.suppress(struct.error):
        (directory,) = struct.unpack_from(order + "I", exif, 4)
        (entries,) = struct.unpack_from(order + "H", exif, directory)
        for entry in range(directory + 2, directory + 2 + 12 * entries, 12):
            tag, kind = struct.unpack_from(order + "HH", exif, entry)
            if tag == _ORIENTATION and (code := {1: "B", 3: "H", 4: "I"}.get(kind)):
                return _known_orientation(struct.unpack_from(order + code, exif, entry + 8)[0])
    return 1


def _known_orientation(orientation: int) -> int:
    return orientation if 1 <= orientation <= 8 else 1


_PARSERS: tuple[tuple[str, re.Pattern[bytes], Callable[[Data, Header], None]], ...] = (
    ("JPEG", re.compile(rb"\xff\xd8\xff"), _jpeg),
    ("PNG", re.compile(rb"\x89PNG\r\n\x1a\n"), _png),
    ("WebP", re.compile(rb"RIFF....WEBP", re.DOTALL), _webp),
    ("AVIF", re.compile(rb"....ftyp(?:....){0,8}avi[fs]", re.DOTALL), _avif),
    ("BMP", re.compile(rb"BM.{12}[\x0c-\x7c]\0\0\0", re.DOTALL), _bmp),
    ("TIFF", re.compile(rb"II[*+]\0|MM\0[*+]"), _tiff),
    ("GIF", re.compile(rb"GIF8[79]a"), _gif),
    ("PNM", re.compile(rb"P[1-6]\s"), _pnm),
)
