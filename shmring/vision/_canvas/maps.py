"""Targets with one value for each pixel: masks, depth and maps of instances.

A map only notes each move, and is resampled once, by the nearest pixel. So every value of the
result is one of the source's, or the fill. The source is never written: it may be the user's.
"""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from shmring.vision._arguments import Array, Size
from shmring.vision._canvas.resampling import Border, Matrix, compose, resample_nearest, shift
from shmring.vision._canvas.targets import Corner, Target


class PixelMap(Target):
    """`values` cover an image of `size`, at any resolution. The image's borders get `fill`."""

    def __init__(self, values: Array, size: Size, fill: Any) -> None:
        self.fill = fill
        self.replace(values, size)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._values.dtype

    def replace(self, values: Array, size: Size) -> None:
        """Start again from these values."""
        self._values, self.size = values, size
        self._matrix: Matrix = (size[1] / values.shape[1], 0, 0, 0, size[0] / values.shape[0], 0)
        self._borders: list[Border] = []

    def move(self, matrix: Matrix, size: Size, leaves_border: bool) -> None:
        self._borders = [border.moved(matrix) for border in self._borders]
        if leaves_border:
            self._borders.append(Border(matrix, self.size[1], self.size[0], (1, 1, 1)))
        self._matrix, self.size = compose(matrix, self._matrix), size

    def keep(self, stays: Array) -> None:
        """Its values are not objects."""

    def concat(self, parts: Sequence[tuple[PixelMap, Corner]]) -> None:
        joined = np.empty(_size_of_all(parts), self.dtype)
        for part, corner in parts:
            _window(joined, corner, part.size)[...] = part.result()
        self.replace(joined, joined.shape[:2])

    def pad(self, widths: tuple[tuple[int, int], tuple[int, int]], mode: Any) -> None:
        """Extend it beyond the frame as `np.pad` does, for a later move to show."""
        (top, _), (left, _) = widths
        size, padded = self.size, np.pad(self.result(), widths, mode)
        self.replace(padded, padded.shape)
        self.move(shift(-left, -top), size, leaves_border=False)

    def result(self) -> Array:
        """The map so far, in memory of its own."""
        result = np.empty(self.size, self.dtype)
        self._render(result)
        return result

    def write(self, row: Array) -> None:
        """`row` has this map's size, and can hold its values."""
        if row.dtype == self.dtype and row.flags.c_contiguous:
            self._render(row)
        else:
            row[...] = self.result()

    def _render(self, result: Array) -> None:
        resample_nearest(self._values, self._matrix, result)
        if self._borders:
            # OpenCV cannot paint every dtype, so it marks the borders, and numpy fills them.
            in_border = np.zeros(self.size, np.uint8)
            for border in self._borders:
                border.paint(in_border)
            np.copyto(result, self.dtype.type(self.fill), where=in_border.view(bool))


class Instances(PixelMap):
    """A map in which 0 is background, and n is the nth of the sample's `count` boxes."""

    def __init__(self, values: Array, size: Size, count: int) -> None:
        self._count = count
        super().__init__(values, size, 0)

    def replace(self, values: Array, size: Size) -> None:
        super().replace(values, size)
        self._highest = self._count  # No value of the source is higher.
        self._values_of_boxes = np.arange(1, self._count + 1)

    def keep(self, stays: Array) -> None:
        self._values_of_boxes = self._values_of_boxes[stays]
        self._count = len(self._values_of_boxes)

    def concat(self, parts: Sequence[tuple[Any, Corner]]) -> None:
        """Where objects of two parts overlap, as in a MixUp, the later part's lies on top."""
        count, earlier = sum(part._count for part, _ in parts), 0
        joined = np.zeros(_size_of_all(parts), np.min_scalar_type(count))
        for part, corner in parts:
            numbers = part.result().astype(joined.dtype, copy=False)
            np.copyto(_window(joined, corner, part.size), numbers + earlier, where=numbers > 0)
            earlier += part._count
        self._count = count
        self.replace(joined, joined.shape[:2])

    def _render(self, result: Array) -> None:
        super()._render(result)
        if np.array_equal(self._values_of_boxes, np.arange(1, self._highest + 1)):
            return  # No box has been dropped.
        table = np.zeros(max(256, self._highest + 1), result.dtype)
        table[self._values_of_boxes] = np.arange(1, self._count + 1)
        if table.nbytes == 256:
            cv2.LUT(result, table, dst=result)
        else:
            result[...] = table[result]


def _size_of_all(parts: Sequence[tuple[PixelMap, Corner]]) -> Size:
    height = max(top + part.size[0] for part, (_, top) in parts)
    return height, max(left + part.size[1] for part, (left, _) in parts)


def _window(values: Array, corner: Corner, size: Size) -> Array:
    (left, top), (height, width) = corner, size
    return values[top : top + height, left : left + width]
