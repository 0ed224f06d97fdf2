"""An image as a user's dataset may hold it, in one of the two forms that a reader takes."""

import importlib
import io
import os
import sys
from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np

from shmring.vision._arguments import Array, Color, as_array, describe
from shmring.vision._decode.pillow import ORIENTATION
from shmring.vision._decode.reading import flatten
from shmring.vision._decode.source import REVERSED
from shmring.vision._errors import ImageError


def as_encoded(value: Any) -> Any:
    """A path as text, or a file's content as bytes. Any other value stays as it is."""
    if type(value) is list and len(value) == 1 and type(value[0]) is not list:
        value = value[0]  # A TFRecord's feature.
    if isinstance(value, Mapping) and {"bytes", "path"} <= value.keys():  # Hugging Face's form.
        value = value["path"] if value["bytes"] is None else value["bytes"]
    if isinstance(value, bytes | bytearray | memoryview | io.BytesIO):
        return value.getvalue() if isinstance(value, io.BytesIO) else bytes(value)
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if is_pillow(value) and getattr(value, "filename", None) and value.tile and not value.tell():
        return str(os.fsdecode(value.filename))  # It has been opened, and not yet decoded.
    return value


def is_pillow(value: object) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)


def exif_orientation(value: Any) -> int:
    """That of an image that came decoded. Only Pillow's can have one."""
    orientation = value.getexif().get(ORIENTATION) if is_pillow(value) else 1
    return int(orientation) if orientation in REVERSED else 1


def encoded_or_pixels(value: Any, background: Color, name: str) -> str | bytes | Array:
    """A path, a file's content, or upright RGB pixels."""
    value = as_encoded(value)
    if isinstance(value, str | bytes):
        return value
    if is_pillow(value):
        value = _from_pillow(value, name)
    pixels = as_array(value)
    if isinstance(pixels, np.ndarray) and pixels.dtype == np.uint8 and pixels.size:
        if pixels.ndim == 1:
            return pixels.tobytes()
        if pixels.ndim == 2 or pixels.shape[2:] == (1,):
            return cv2.cvtColor(np.ascontiguousarray(pixels), cv2.COLOR_GRAY2RGB)
        if pixels.shape[2:] == (3,):
            return np.ascontiguousarray(pixels)
        if pixels.shape[2:] == (4,):
            return flatten(cv2.cvtColor(pixels, cv2.COLOR_RGBA2BGRA), background)
    raise ImageError(
        f"{name} is {describe(pixels)}. An image must be encoded bytes, a path, a Pillow image, or "
        "a uint8 array of grey, RGB or RGBA. To give Compose a clip, np.stack its frames."
    )


def _from_pillow(image: Any, name: str) -> Array:
    try:
        image = importlib.import_module("PIL.ImageOps").exif_transpose(image)
    except OSError as error:
        raise ImageError(f"{name} cannot be decoded: {error}. Fetch it again.") from error
    if image.mode.startswith("I;16"):  # Pillow's own conversion would turn most of it white.
        return cv2.convertScaleAbs(np.asarray(image).astype(np.uint16), alpha=1 / 257)
    if image.mode in ("I", "F"):
        return np.asarray(image)
    return np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
