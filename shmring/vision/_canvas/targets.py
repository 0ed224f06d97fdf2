"""Targets: labels that have a place in the image, and so must move when its pixels do."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Self

import numpy as np

from shmring.vision._arguments import Array, Size
from shmring.vision._canvas.resampling import Matrix

Corner = tuple[int, int]  # Left and top.


class Target(ABC):
    """One such label of a sample. All of a sample's targets list its objects in the same order."""

    @abstractmethod
    def move(self, matrix: Matrix, size: Size, leaves_border: bool) -> Array | None:
        """Follow the image into a frame of `size`. With `leaves_border`, it may not cover that.

        To drop objects from all the sample's targets, return a boolean for each: whether it stays.
        """

    @abstractmethod
    def keep(self, stays: Array) -> None:
        """Drop all other objects. `stays` is a boolean for each, or the indices of those kept."""

    @abstractmethod
    def concat(self, parts: Sequence[tuple[Self, Corner]]) -> None:
        """Become the target of an image made of several, each laid at its corner.

        This target is one of the parts.
        """


Kinds = Collection[type[Target]]  # One for each target that every sample of a dataset has.


class Boxes(Target):
    """`rows` is (n, 5): x1, y1, x2, y2 in pixels, and the class."""

    def __init__(self, rows: Array) -> None:
        self.rows = rows

    def move(self, matrix: Matrix, size: Size, leaves_border: bool) -> Array | None:
        """Each box becomes the bounding box of its moved corners."""
        rows = self.rows
        if not len(rows):
            return None
        a, b, c, d, e, f = matrix
        linear = np.array(((a, d), (b, e)), np.float64) / 2
        centres = (rows[:, :2] + rows[:, 2:4]) @ linear + (c, f)
        half_sides = (rows[:, 2:4] - rows[:, :2]) @ np.abs(linear)
        self.rows = np.concatenate([centres - half_sides, centres + half_sides, rows[:, 4:]], 1)
        return self.clip(size)

    def clip(self, size: Size) -> Array:
        """Cut the boxes to the frame. Returns for each whether enough of it is left.

        That is a pixel of each side, or half of a side that was shorter than two.
        """
        rows, (height, width) = self.rows, size
        self.rows = clipped = rows.copy()
        clipped[:, :4] = np.minimum(np.maximum(rows[:, :4], 0), (width, height, width, height))
        before, after = rows[:, 2:4] - rows[:, :2], clipped[:, 2:4] - clipped[:, :2]
        stays: Array = ((after > 0) & (after >= np.minimum(before / 2, 1))).all(axis=1)
        return stays

    def keep(self, stays: Array) -> None:
        self.rows = self.rows[stays]

    def concat(self, parts: Sequence[tuple[Boxes, Corner]]) -> None:
        self.rows = np.concatenate(
            [part.rows + np.array([left, top, left, top, 0]) for part, (left, top) in parts]
        )


class Points(Target):
    """Keypoints. `values` is (points, 3) or (objects, points, 3): x, y and the visibility.

    A point that is missing, or has left the frame, is all zeros. A mirror image has the points in
    `mirrored_order`, so that a left hand stays a left hand. None leaves them in their places.
    """

    def __init__(self, values: Array, mirrored_order: Array | None) -> None:
        self.values = np.where(values[..., 2:] > 0, values, 0).astype(np.float64)
        self.mirrored_order = mirrored_order

    def move(self, matrix: Matrix, size: Size, leaves_border: bool) -> None:
        a, b, c, d, e, f = matrix
        self.place(self.values[..., :2] @ ((a, d), (b, e)) + (c, f), size, a * e < b * d)

    def place(self, positions: Array, size: Size, is_mirrored: bool) -> None:
        """Give each point its new x and y. A point on the frame's edge is inside it."""
        sides = np.array(size[::-1])
        is_inside = (np.abs(positions - sides / 2) <= sides / 2 + 1e-6).all(axis=-1, keepdims=True)
        visibility = self.values[..., 2:]
        moved = np.concatenate([positions.clip(0, sides), visibility], axis=-1)
        self.values = np.where(is_inside & (visibility > 0), moved, 0)
        if is_mirrored and self.mirrored_order is not None:
            self.values = self.values[..., self.mirrored_order, :]

    def keep(self, stays: Array) -> None:
        self.values = self.values[stays]

    def concat(self, parts: Sequence[tuple[Points, Corner]]) -> None:
        values = np.concatenate([part.values + np.append(corner, 0) for part, corner in parts])
        self.values = np.where(values[..., 2:] > 0, values, 0)
