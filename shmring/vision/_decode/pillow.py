"""Reading with Pillow what OpenCV misreads or lacks. Pillow is imported only for such a file."""

import contextlib
import importlib
import io
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from shmring.vision._arguments import Array
from shmring.vision._errors import UnreadableError

_PLUGINS = frozendict({"AVIF": "Avif", "BMP": "Bmp", "GIF": "Gif", "TIFF": "Tiff", "WebP": "WebP"})
ORIENTATION = 274  # EXIF's tag.


def image_module() -> Any:
    try:
        return importlib.import_module("PIL.Image")
    except ImportError:
        raise ModuleNotFoundError(
            "An antialiased bicubic resize needs Pillow, or shmring's C extension, and neither is "
            "installed: pip install pillow",
            name="PIL",
        ) from None


def tiff_tags(data: Any, page: int = 0) -> Mapping[int, Any]:
    """A page's tags, if it exists. Pillow reads them even where it cannot decode the pixels."""
    plugin = _plugin("TIFF")
    stream = io.BytesIO(data) if isinstance(data, bytes) else data
    with _reading():
        # Pillow recognises a BigTIFF only by its little-endian signature.
        start = b"II+\0" + data[4:16] if b"+" in data[2:4] else data[:8]
        tags = plugin.ImageFileDirectory_v2(start, prefix=data[:2])
        for number in range(page + 1):
            if number and not tags.next:
                return {}
            if tags.next >= len(data):
                raise EOFError("the file ends before its tags")
            stream.seek(tags.next)
            tags.load(stream)
        return dict(tags)


def size_and_orientation(data: Any, format: str) -> tuple[int, int, int]:
    """Width, height and EXIF orientation."""
    with _opened(bytes(data), format) as image:
        return image.width, image.height, image.getexif().get(ORIENTATION, 1)


def decode(data: bytes, format: str) -> Array:
    """The first frame in OpenCV's layout: grey, BGR or BGRA. Only a TIFF is turned upright."""
    with _opened(data, format) as image:
        _load(image)
        if image.mode == "F" or image.mode.startswith("I"):
            pixels = np.asarray(image)
            return pixels.astype(pixels.dtype.newbyteorder("="))
        if image.mode == "La":
            image = image.convert("LA")
        if image.has_transparency_data:
            return np.asarray(image.convert("RGBA")).take([2, 1, 0, 3], axis=2)
        return np.asarray(image.convert("RGB")).take([2, 1, 0], axis=2)


def decode_as_stored(data: bytes, format: str) -> Array:
    """As `decode`, but in the file's own channels. A palette gives its indices."""
    with _opened(data, format) as image:
        _load(image)
        return np.asarray(image)


def _load(image: Any) -> None:
    def read_or_fail(size: int) -> bytes:
        if block := image.fp.read(size):
            return bytes(block)
        raise EOFError("the file ends before its last pixel")

    # Many programs set Pillow's LOAD_TRUNCATED_IMAGES, with which it fills in what is missing.
    image.load_read = read_or_fail
    image.load()


@contextlib.contextmanager
def _opened(data: bytes, format: str) -> Iterator[Any]:
    # `Image.open` would hide the reason for a failure, and apply a pixel limit of its own.
    image_class = getattr(_plugin(format), f"{_PLUGINS[format]}ImageFile")
    with _reading(), image_class(io.BytesIO(data)) as image:
        yield image


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    too_large = importlib.import_module("PIL.Image").DecompressionBombError
    damaged = (OSError, EOFError, SyntaxError, ValueError, RuntimeError, struct.error)
    try:
        yield
    except (*damaged, too_large) as error:
        raise UnreadableError(str(error)) from error


def _plugin(format: str) -> Any:
    try:
        plugin = importlib.import_module(f"PIL.{_PLUGINS[format]}ImagePlugin")
    except ImportError:
        plugin = None
    if plugin is None or not getattr(plugin, "SUPPORTED", True):
        raise ModuleNotFoundError(
            f"Reading this {format} file needs Pillow with {format} support, which is not "
            "installed: pip install 'pillow>=11.3'",
            name="PIL",
        )
    return plugin
