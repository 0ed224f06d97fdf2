"""Decodes a window of a JPEG: with the extension, which reads no more than that, or with OpenCV."""

import numpy as np

from shmring._warnings import warn_caller
from shmring.vision._arguments import Array, Rectangle
from shmring.vision._decode import extension, jpeg_opencv
from shmring.vision._decode.checkpoints import CheckpointStore
from shmring.vision._decode.headers import Header
from shmring.vision._errors import UnreadableError

# Huffman-coded, whether baseline, extended or progressive. OpenCV may know the rare other kinds.
_NATIVE_FRAMES = (0xC0, 0xC1, 0xC2)


def decode_jpeg(
    name: str,
    data: bytes,
    header: Header,
    window: Rectangle,
    shrink: int,
    store: CheckpointStore | None,
) -> Array:
    """That part of the picture as stored, once the picture is `shrink` times smaller."""
    left, top, right, bottom = window
    whole = (0, 0, -(-header.width // shrink), -(-header.height // shrink))
    is_terminated = data.rfind(jpeg_opencv.END, header.scan) >= 0
    if not is_terminated and data.endswith(bytes(64)):
        raise UnreadableError("it ends in zeros, as after an interrupted download")
    is_usual = data[header.frame - 3] in _NATIVE_FRAMES and data[header.frame] == 8
    if not (extension.in_use and is_usual):
        image = jpeg_opencv.decode(data, header, bottom, shrink)
        if image is None:
            raise UnreadableError("OpenCV cannot decode all of it")
    elif is_terminated:
        memory = store.memory if store and window != whole else None
        return _decode_natively(name, data, header, window, shrink, memory)
    else:  # It may have been cut anywhere. That should be an error whichever crop is drawn.
        image = _decode_natively(name, data, header, whole, shrink, None)
    return image[top:bottom, left:right]


def _decode_natively(
    name: str, data: bytes, header: Header, window: Rectangle, shrink: int, store: memoryview | None
) -> Array:
    left, top, right, bottom = window
    is_cmyk = data[header.frame + 5] == 4
    image = np.empty((bottom - top, right - left, 4 if is_cmyk else 3), np.uint8)
    damage, warning, _ = extension.native.decode_jpeg(data, shrink, left, top, image, store)
    if damage:
        raise UnreadableError(damage)
    if warning:
        warn_caller(f"{name} is read, but libjpeg warns of it: {warning}.")
    if is_cmyk:  # Files store the inks inverted. This rounds as OpenCV does.
        black = image[..., 3:].astype(np.uint16)
        return np.asarray(black - ((255 - image[..., :3]) * black >> 8), np.uint8)
    return image
