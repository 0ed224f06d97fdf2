"""Masks and depth maps: images whose values are numbers, so none may be scaled or looked up."""

import importlib
import io
import zlib
from typing import Any

import cv2
import numpy as np

from shmring._batch import tensors
from shmring.vision._arguments import Array, describe
from shmring.vision._decode import pillow
from shmring.vision._decode.decoded import as_encoded, exif_orientation, is_pillow
from shmring.vision._decode.reading import ImageFile, upright
from shmring.vision._errors import ImageError, LabelError

# The others blur values, or scale them. Programs that write a GIF renumber its palette.
_EXACT_FORMATS = ("PNG", "TIFF", "BMP")
_PNG_GREY, _PNG_PALETTE = 0, 3
_NEEDS_ONE_PLANE = (
    "but must have one number for each pixel: height x width. Convert it, as with argmax if it has "
    "a plane for each class."
)


def read_values(value: Any, name: str, max_pixels: int) -> tuple[Array, bool]:
    """A 2-D array of numbers, and whether an EXIF orientation of its own has turned it upright.

    `value` is an image file or a .npy file, as a path or bytes, a Pillow image, or an array.
    """
    value, orientation = as_encoded(value), 1
    if isinstance(value, bytes) and value.startswith(np.lib.format.MAGIC_PREFIX):
        values = _load_array(io.BytesIO(value), name)
    elif isinstance(value, str) and value.lower().endswith(".npy"):
        values = _load_array(value, value)
    elif isinstance(value, str | bytes):
        file = _ValueFile(value, max_pixels=max_pixels, name=name)
        values, orientation = file.values(), file.orientation
    elif is_pillow(value):
        _check_format(value.format or "PNG", name)  # One that was made in memory has none.
        orientation = exif_orientation(value)
        values = np.asarray(importlib.import_module("PIL.ImageOps").exif_transpose(value))
    else:
        values = tensors.to_numpy(value)[0] if tensors.is_tensor(value) else np.asarray(value)
    return _one_plane(values, name), orientation > 1


def _check_format(format: str, name: str) -> None:
    if format not in _EXACT_FORMATS:
        raise LabelError(
            f"{name} is a {format} file, which may not hold exact values. Export it again as PNG. "
            "If only this file is left, turn its levels into classes first."
        )


def _load_array(file: io.BytesIO | str, name: str) -> Array:
    try:
        return np.asarray(np.load(file))
    except (ValueError, EOFError) as error:
        raise ImageError(f"{name} is not a whole .npy file: {error}. Save it again.") from error


def _one_plane(values: Array, name: str) -> Array:
    if values.ndim == 3 and 1 in (len(values), values.shape[2]):
        values = values[..., 0] if values.shape[2] == 1 else values[0]
    if values.ndim == 3 and values.shape[2] in (2, 3, 4) and values.size:
        values = _grey_of(values, name)
    if values.ndim != 2 or not values.size or values.dtype.kind not in "biuf":
        raise LabelError(f"{name} is {describe(values)}, {_NEEDS_ONE_PLANE}")
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def _grey_of(values: Array, name: str) -> Array:
    """Many programs save grey as three equal channels, and some add an opaque alpha."""
    has_alpha = values.shape[2] != 3
    colors = values[..., :-1] if has_alpha else values
    alpha_varies = has_alpha and (values[..., -1] != values[0, 0, -1]).any()
    if alpha_varies or (colors != colors[..., :1]).any():
        raise LabelError(
            f"{name} is coloured or partly transparent, and which number each colour stands for "
            "is unknown. Use the dataset's files of numbers, such as VOC's SegmentationClass or "
            "Cityscapes' labelIds, or save each as a grey or palette PNG of its numbers."
        )
    return np.ascontiguousarray(values[..., 0])


class _ValueFile(ImageFile):
    def values(self) -> Array:
        """Upright, at the file's own depth. A palette gives its indices, and one bit booleans."""
        header = self._header
        _check_format(header.format, self._name)
        if header.tiff and header.tiff.is_white_at_zero:
            raise LabelError(
                f"{self._name} is a TIFF in which zero is white, so programs read it in opposite "
                'ways. Save it as PNG, or with photometric="minisblack".'
            )
        with self._naming_errors():
            if header.tiff and header.tiff.is_stack(self._data):
                raise LabelError(f"{self._name} has several pages, {_NEEDS_ONE_PLANE}")
            if header.format == "PNG":
                values = self._png_values()
            elif header.tiff and header.tiff.bits > 1 and not header.tiff.has_palette:
                values = self._decode_samples()
            else:
                values = pillow.decode_as_stored(self._data, header.format)
                if header.format == "BMP" and values.dtype == bool:
                    # Pillow takes any BMP of just black and white to have one bit a pixel.
                    values = self.decode()[..., 0] > 0
        if values is None:
            raise self._damaged()
        # Both decoders turn a TIFF upright whatever they are asked.
        if header.tiff or header.orientation == 1:
            return values
        if values.dtype == bool:  # OpenCV has no booleans.
            return upright(values.astype(np.uint8), header.orientation) > 0
        return upright(values, header.orientation)

    def _png_values(self) -> Array | None:
        data = self._data
        bits, kind = data[24:26]
        if kind == _PNG_PALETTE:
            # OpenCV would look the colours up, and Pillow is slower. So call the file grey, and
            # leave out the palette: the same bytes then decode to the indices.
            chunk = data[12:25] + bytes([_PNG_GREY]) + data[26:29]
            checksum = zlib.crc32(chunk).to_bytes(4, "big")
            data = b"".join([data[:12], chunk, checksum, data[self._header.scan :]])
        values: Array | None = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
        if values is None or bits >= 8:
            return values
        # OpenCV stretches fewer than 8 bits to 0..255.
        if kind == _PNG_PALETTE:
            values //= 255 // (2**bits - 1)
            return values
        return values > 0 if bits == 1 else values
