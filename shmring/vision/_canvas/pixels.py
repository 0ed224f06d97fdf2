"""Operations that change an RGB image in place, with the meaning that torchvision gives them."""

import cv2
import numpy as np

from shmring.vision._arguments import Array

LEVELS = np.arange(256, dtype=np.float32)
_LUMA = np.array([0.299, 0.587, 0.114])
# What sharpness blends with.
_SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]]) / 13
_UNCHANGED = np.array([[0, 0, 0], [0, 1, 0], [0, 0, 0]])


def table(factor: float, offset: float = 0) -> Array:
    return (LEVELS * factor + offset).round().clip(0, 255).astype(np.uint8)


def brightness(image: Array, factor: float) -> None:
    cv2.convertScaleAbs(image, image, factor)


def contrast(image: Array, factor: float) -> None:
    grey = float(_LUMA @ cv2.mean(image)[:3])
    cv2.LUT(image, table(factor, grey * (1 - factor)), dst=image)


def saturation(image: Array, factor: float) -> None:
    cv2.transform(image.copy(), factor * np.eye(3) + (1 - factor) * _LUMA, dst=image)


def sharpness_to_the_edge(image: Array, factor: float) -> None:
    cv2.filter2D(image.copy(), -1, factor * _UNCHANGED + (1 - factor) * _SMOOTH, dst=image)


def sharpness(image: Array, factor: float) -> None:
    """The outermost pixels stay as they are."""
    rows, columns = image[[0, -1]], image[:, [0, -1]]
    sharpness_to_the_edge(image, factor)
    image[[0, -1]], image[:, [0, -1]] = rows, columns


def hue(image: Array, turn: float) -> None:
    """`turn` is a share of the colour circle. In 8 bits, HSV would shift colours by itself."""
    hsv: Array = cv2.cvtColor(image.astype(np.float32), cv2.COLOR_RGB2HSV)
    hsv[..., 0] += 360 * (turn % 1)  # OpenCV takes the angle round the circle.
    cv2.convertScaleAbs(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB), image)


def grayscale(image: Array) -> None:
    cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB, dst=image)


def posterize(image: Array, bits: int) -> None:
    np.bitwise_and(image, 256 - (1 << (8 - bits)), out=image)


def solarize(image: Array, threshold: float) -> None:
    """Invert the levels from `threshold` up."""
    highest_kept = np.count_nonzero(threshold > LEVELS) - 1
    _, inverting = cv2.threshold(image, float(highest_kept), 255, cv2.THRESH_BINARY)
    np.bitwise_xor(image, np.asarray(inverting), out=image)


def autocontrast(image: Array) -> None:
    """Stretch each channel to the full range."""
    tables = []
    for plane in cv2.split(image):
        low, high, _, _ = cv2.minMaxLoc(plane)
        tables.append((LEVELS - low) * 255 / (high - low) if high > low else LEVELS)
    _look_up_by_channel(image, tables)


def equalize(image: Array) -> None:
    """Spread each channel's levels evenly. The pixels of its brightest level do not count."""
    tables = []
    for channel in range(3):
        counts = cv2.calcHist([image], [channel], None, [256], [0, 256]).ravel().astype(np.int64)
        darker = counts.cumsum() - counts
        step = darker[counts.nonzero()[0][-1]] // 255
        tables.append((darker + step // 2) // step if step else LEVELS)
    _look_up_by_channel(image, tables)


def _look_up_by_channel(image: Array, tables: list[Array]) -> None:
    cv2.LUT(image, np.stack(tables, axis=-1).clip(0, 255).astype(np.uint8)[None], dst=image)
