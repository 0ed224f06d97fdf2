"""From a file to an upright RGB image. A file that is not a whole image is an error."""

import contextlib
import mmap
import os
from collections.abc import Iterator

import cv2
import numpy as np

from shmring.vision._arguments import (
    Array,
    Color,
    ColorLike,
    PathLike,
    Rectangle,
    as_color,
    as_number,
)
from shmring.vision._decode import pillow
from shmring.vision._decode.checkpoints import CheckpointStore
from shmring.vision._decode.headers import FORMATS, Header, read_header
from shmring.vision._decode.jpeg import decode_jpeg
from shmring.vision._decode.source import REVERSED, Source
from shmring.vision._errors import ImageError, UnreadableError

MAX_PIXELS = 200_000_000
WHITE = (255, 255, 255)

# Per EXIF orientation, the `cv2.flip` code that follows the transposition of 5 to 8.
_FLIPS = frozendict({2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0})


def read_image(
    path: PathLike | bytes, *, background: ColorLike = WHITE, max_pixels: int = MAX_PIXELS
) -> Array:
    """Decode a file, or its bytes, to upright RGB uint8, height x width x 3.

    Transparent pixels are laid over `background`. An empty, truncated or unknown file is an
    `ImageError`, and so is one of more than `max_pixels`, which is refused before it is decoded.
    """
    as_number("max_pixels", max_pixels, 1)
    return ImageFile(path, as_color("background", background), max_pixels).decode()


def peek_header(path: str) -> Header | None:
    """None if the file is not a readable image."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            header = read_header(data)
    except OSError, ValueError:
        return None
    return header if header and header.width and header.height else None


class ImageFile(Source):
    """An image whose size is known and allowed, and whose pixels are still encoded."""

    def __init__(
        self,
        source: PathLike | bytes,
        background: Color = WHITE,
        max_pixels: int = MAX_PIXELS,
        reduce: bool = False,
        name: str | None = None,
        checkpoints: CheckpointStore | None = None,
    ) -> None:
        if isinstance(source, bytes | bytearray | memoryview):
            self._name, self._data = name or "The encoded image", bytes(source)
        else:
            self._name = os.fspath(source)
            with open(self._name, "rb", buffering=0) as file:
                self._data = file.readall()
        if not self._data:
            raise ImageError(f"{self._name} is empty (0 bytes). Fetch it again, or remove it.")
        header = read_header(self._data)
        if header is None:
            raise ImageError(
                f"{self._name} is not a {FORMATS} image: it starts with {self._data[:24]!r}. "
                "Convert it, or remove it."
            )
        self._header, self._background, self._checkpoints = header, background, checkpoints
        if not header.width or not header.height:
            raise self._damaged()
        if header.width * header.height > max_pixels:
            raise ImageError(
                f"{self._name} has {header.width:,} x {header.height:,} pixels, past the limit of "
                f"{max_pixels:,}. Shrink the image, or raise max_pixels."
            )
        self.shape, self.orientation = (*header.upright_size, 3), header.orientation
        self.can_shrink = reduce and header.format == "JPEG"

    def decode(self) -> Array:
        return self.window(self.whole())

    def window(self, rectangle: Rectangle, shrink: int = 1) -> Array:
        header = self._header
        with self._naming_errors():
            if header.format == "JPEG":
                stored = self._as_stored(rectangle, shrink)
                part = decode_jpeg(
                    self._name, self._data, header, stored, shrink, self._checkpoints
                )
                return upright(part, header.orientation)
            image = self._decode_other()
        if image is None:
            raise self._damaged()
        # Both decoders turn a TIFF upright whatever they are asked.
        if header.format != "TIFF":
            image = upright(image, header.orientation)
        if image.shape != self.shape:
            raise self._damaged()
        left, top, right, bottom = rectangle
        return image[top:bottom, left:right]

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except cv2.error as error:
            raise self._damaged() from error
        except UnreadableError as error:
            raise ImageError(
                f"{self._name} is a truncated, damaged or unusual {self._header.format} file "
                f"({len(self._data):,} bytes): {error}. Fetch it again, or convert it to PNG."
            ) from error

    def _as_stored(self, rectangle: Rectangle, shrink: int) -> Rectangle:
        """Where a part of the upright image lies in the stored one."""
        if self.orientation == 1:
            return rectangle
        (left, top, right, bottom), (_, _, width, height) = rectangle, self.whole(shrink)
        x_reversed, y_reversed = REVERSED[self.orientation]
        if x_reversed:
            left, right = width - right, width - left
        if y_reversed:
            top, bottom = height - bottom, height - top
        return (top, left, bottom, right) if self.orientation > 4 else (left, top, right, bottom)

    def _decode_other(self) -> Array | None:
        header, image = self._header, self._decode_samples()
        if image is None:
            return None
        if header.tiff and image.shape[2:] == (4,) and not header.tiff.has_alpha:
            image = np.ascontiguousarray(image[..., :3])  # The fourth band may be near infrared.
        if image.ndim == 2 and header.transparent is not None:
            alpha = (image != header.transparent) * np.iinfo(image.dtype.name).max
            image = np.dstack([image, image, image, alpha.astype(image.dtype)])
        if image.dtype != np.uint8 or header.white not in (None, 255):
            image = self._to_8_bits(image)
        if header.tiff and header.tiff.decodes_inverted:
            image = 255 - image
        if image.ndim == 2:
            return cv2.cvtColor(image, cv2.COLOR_GRAY2RGB)
        if image.shape[2] == 3:
            return cv2.cvtColor(image, cv2.COLOR_BGR2RGB, dst=image)
        # Many programs write 32-bit BMPs and leave the fourth byte zero.
        if header.format == "BMP" and not image[..., -1].any():
            return cv2.cvtColor(image, cv2.COLOR_BGRA2RGB)
        premultiplied = header.tiff is not None and header.tiff.decodes_premultiplied
        return flatten(image, self._background, premultiplied)

    def _decode_samples(self) -> Array | None:
        """Grey, BGR or BGRA at the file's depth, from the decoder that reads this file rightly."""
        header = self._header
        decoder = header.tiff.decoder() if header.tiff else "opencv"
        if decoder == "pillow" or header.format == "AVIF":
            return pillow.decode(self._data, header.format)
        flags = cv2.IMREAD_COLOR if decoder == "opencv colour" else cv2.IMREAD_UNCHANGED
        image = cv2.imdecode(np.frombuffer(self._data, np.uint8), flags)
        # OpenCV lacks some kinds of BMP, and in older versions GIF and animated WebP.
        if image is None and header.format in ("BMP", "GIF", "WebP"):
            try:
                return pillow.decode(self._data, header.format)
            except ModuleNotFoundError as error:
                raise ImageError(f"{self._damaged()} If it is whole: {error}") from None
        return image

    def _to_8_bits(self, image: Array) -> Array:
        if image.dtype.kind == "u" and image.itemsize <= 2:
            white = self._header.white or 65535
        elif image.dtype.kind == "f" and 0 <= image.min() <= image.max() <= 1:
            white = 1
        else:
            raise ImageError(
                f"{self._name} holds {image.dtype} values from {image.min()} to {image.max()}, "
                "so which of them is white is unknown. Save it with 8 or 16 unsigned bits."
            )
        return cv2.convertScaleAbs(image, alpha=255 / white)

    def _damaged(self) -> ImageError:
        return ImageError(
            f"{self._name} is a truncated or damaged {self._header.format} file "
            f"({len(self._data):,} bytes), or of a kind that OpenCV cannot decode. "
            "Fetch it again, or remove it."
        )


def flatten(image: Array, background: Color, premultiplied: bool = False) -> Array:
    """Lay BGRA, or grey and alpha, over the background."""
    if image.shape[2] == 2:
        image = np.ascontiguousarray(image[..., [0, 0, 0, 1]])
    colors = cv2.cvtColor(image, cv2.COLOR_BGRA2RGB)
    alpha = cv2.extractChannel(image, 3)
    if alpha.min() == 255:
        return colors
    alpha = cv2.cvtColor(alpha, cv2.COLOR_GRAY2RGB)
    if not premultiplied:
        colors = cv2.multiply(colors, alpha, scale=1 / 255)
    shown = np.outer(np.arange(255, -1, -1), background) / 255
    return cv2.add(colors, cv2.LUT(alpha, shown.round().astype(np.uint8)[None]))


def upright(image: Array, orientation: int) -> Array:
    if orientation > 4:
        image = cv2.transpose(image)
    return cv2.flip(image, _FLIPS[orientation]) if orientation in _FLIPS else image
