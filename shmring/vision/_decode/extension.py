"""The C extension, if it was built. Without it, OpenCV and Pillow give the same pixels."""

import functools
import importlib
import os
from typing import TYPE_CHECKING

import cv2
import numpy as np

from shmring.vision._arguments import Array

if TYPE_CHECKING:
    from shmring.vision._decode import _native as native
else:
    try:
        native = importlib.import_module("shmring.vision._decode._native")
    except ImportError:
        native = None

in_use = native is not None and os.environ.get("SHMRING_NATIVE") != "0"

__all__ = ["in_use", "native"]


def takes(source: Array, target: Array) -> bool:
    """Whether the extension is in use, and can resize between these two."""
    return in_use and source.strides[1:] == target.strides[1:] == (3, 1)


@functools.cache
def resizes_as_opencv() -> bool:
    """Some builds of OpenCV round in their own way. Their users keep their pixels."""
    noise = np.random.RandomState(0).randint(0, 256, (96, 128, 3), np.uint8)
    for width, height in (64, 48), (32, 24), (75, 41), (160, 131), (256, 192):
        ours = np.empty((height, width, 3), np.uint8)
        was_done = native.resize_bilinear(noise, False, ours)
        if not was_done or not np.array_equal(ours, cv2.resize(noise, (width, height))):
            return False
    return True


def describe() -> str:
    """Which decoder runs, and how to get the faster one."""
    if in_use:
        return "shmring's extension on libjpeg-turbo, which decodes only the crop"
    if native is not None:
        return "OpenCV, since SHMRING_NATIVE=0 turns shmring's faster decoder off"
    return (
        "OpenCV. For shmring's faster decoder, install a C compiler and the headers of Python and "
        "libjpeg-turbo (Debian: gcc, python3-dev, libjpeg-dev), and install shmring again"
    )
