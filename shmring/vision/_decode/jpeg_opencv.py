"""JPEG decoding where the extension is missing.

OpenCV keeps libjpeg's warnings to itself, and finishes a cut picture in grey. So this must tell
from the pixels whether the picture is whole. Pillow is no substitute: it also pads a truncated scan
without an error, if an end marker follows.
"""

import re

import cv2
import numpy as np

from shmring.vision._arguments import Array
from shmring.vision._decode.headers import Header, jpeg_segments

END = b"\xff\xd9"
_BLOCK_ROWS = 18  # A block, and the rows that colour is interpolated from.
_SHRINK_FLAGS = {
    1: 0,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
}
# Longer than libjpeg's read-ahead, and free of markers.
_FILLERS = (b"\x00" * 16, b"\x6d\xb4" * 8, b"\xd9\x27" * 8, b"\xa6\xf3" * 8)
# Any marker but a restart ends a scan's data. So does the start of a second file.
_SCAN_END = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
# Blocks that libjpeg has no data for are exactly mid-grey, which from CMYK becomes a darker grey.
_MISSING, _MISSING_CMYK = bytes([128] * 3), bytes([65] * 3)


def decode(data: bytes, header: Header, rows: int, shrink: int) -> Array | None:
    """The whole picture as stored, or None if any of its first `rows` rows is missing."""
    if data.rfind(END, header.scan) < 0:
        return _decode_unterminated(data, header, shrink)
    image = _decode(data, shrink)
    if image is None:
        return None
    if header.one_scan:  # It runs from top to bottom, so a cut may lie below those rows.
        needed = image if header.restarts else image[: rows + _BLOCK_ROWS]
        suspect = _ends_grey(needed, data, header)
        return None if suspect and not _scan_is_whole(image, data, header, shrink) else image
    # A progressive file that lacks its later scans is blurred, not grey.
    suspect = header.progressive or _ends_grey(image, data, header)
    return None if suspect and not _has_every_scan(data, header) else image


def _scan_is_whole(image: Array, data: bytes, header: Header, shrink: int) -> bool:
    """Whether the grey is the picture's own: it is, if other bytes after the scan leave it so."""
    end = _SCAN_END.search(data, header.scan)
    assert end is not None
    again = _decode(data[: end.start()].rstrip(b"\xff") + _FILLERS[1], shrink)
    return again is not None and np.array_equal(again, image)


def _decode_unterminated(data: bytes, header: Header, shrink: int) -> Array | None:
    """The data is complete if what follows it has no effect on the picture."""
    if not header.one_scan and not _has_every_scan(data, header):
        return None
    data = data.removesuffix(b"\xff")
    end = b"" if header.one_scan else END
    images = (_decode(data + filler + end, shrink) for filler in _FILLERS)
    first = next(images)
    same = first is not None and all(i is not None and (i == first).all() for i in images)
    return first if same else None


def _has_every_scan(data: bytes, header: Header) -> bool:
    """Whether the scans reach the last bit of all 64 coefficients of each component."""
    finished = set()
    for marker, start, end in jpeg_segments(data):
        if end > len(data):
            return False
        if marker == 0xDA and end - start >= 6 and data[end - 1] & 0x0F == 0:
            coefficients = range(data[end - 3], data[end - 2] + 1)
            finished |= {(name, k) for name in data[start + 1 : end - 3 : 2] for k in coefficients}
    return len(finished) == 64 * data[header.frame + 5]


def _ends_grey(image: Array, data: bytes, header: Header) -> bool:
    components = data[header.frame + 5]
    return bool(image[-1, -1].tobytes() == (_MISSING_CMYK if components == 4 else _MISSING))


def _decode(data: bytes, shrink: int) -> Array | None:
    flags = cv2.IMREAD_IGNORE_ORIENTATION | cv2.IMREAD_COLOR_RGB | _SHRINK_FLAGS[shrink]
    return cv2.imdecode(np.frombuffer(data, np.uint8), flags)
