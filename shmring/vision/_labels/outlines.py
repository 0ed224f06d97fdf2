"""Objects' outlines, as polygons or run-length masks, and the map of instances drawn from them.

A pixel belongs to a polygon if its centre lies inside. Drawing goes down each column in turn,
which is the order of COCO's run lengths. So both kinds of outline become "boundaries": the sorted
positions, in that order, at which a stretch of the object starts and stops.
"""

from array import array
from collections.abc import Sequence

import cv2
import numpy as np

from shmring.vision._arguments import Array, Size
from shmring.vision._decode.source import REVERSED


class Outlines:
    """One image's outlines, while they are read. An object may have several.

    They are measured in an image of `size`, which the EXIF `orientation` turns upright. With the
    default size, coordinates are shares of the sides.
    """

    def __init__(self, size: Size = (1, 1), orientation: int = 1) -> None:
        self.size, self.orientation = size, orientation
        self.coordinates = array("f")
        self.polygons = array("i")  # For each: its box's number, and how many points it has.
        self.runs = array("I")
        self.masks = array("i")  # For each: its box's number, and how many runs it has.

    def add_polygon(self, box: int, coordinates: list[float]) -> None:
        """`coordinates` are x and y in turn."""
        self.coordinates.fromlist(coordinates)
        self.polygons.extend((box, len(coordinates) // 2))

    def add_mask(self, box: int, runs: Array) -> None:
        """`runs` are the lengths of background and object in turn, and cover the image."""
        self.runs.frombytes(runs.astype(np.uint32).tobytes())
        self.masks.extend((box, len(runs)))


class OutlineTable:
    """A dataset's outlines in a few flat arrays, which forked workers share."""

    def __init__(self, images: Sequence[Outlines]) -> None:
        self._frames = np.array([(*image.size, image.orientation) for image in images])
        self._coordinates = _Ragged([image.coordinates for image in images])
        self._polygons = _Ragged([image.polygons for image in images])
        self._runs = _Ragged([image.runs for image in images])
        self._masks = _Ragged([image.masks for image in images])

    def draw(self, index: int, size: Size, dtype: str) -> Array:
        """The upright map of an image: 0 for background, and n for its nth box, from 1.

        Smaller objects lie on top. The map has `size`, unless run lengths fix another.
        """
        *frame, orientation = self._frames[index].tolist()
        polygons, masks = self._polygons[index].reshape(-1, 2), self._masks[index].reshape(-1, 2)
        height, width = frame if len(masks) else size[::-1] if orientation > 4 else size
        boundaries = []
        if len(polygons):
            points = self._coordinates[index].reshape(-1, 2) * (width / frame[1], height / frame[0])
            boundaries += _polygon_boundaries(points, polygons[:, 1], (height, width))
        if len(masks):
            for runs in np.split(self._runs[index], masks[:-1, 1].cumsum()):
                boundaries.append(runs[: len(runs) // 2 * 2].cumsum(dtype=np.int64))
        columns = np.zeros((width, height), dtype)
        _paint(columns.reshape(-1), polygons[:, 0].tolist() + masks[:, 0].tolist(), boundaries)

        # From 5 on, an orientation swaps rows and columns, so the columns are the upright rows.
        upright = columns if orientation > 4 else cv2.transpose(columns)
        x_reversed, y_reversed = REVERSED[orientation]
        return np.ascontiguousarray(upright[:: -1 if y_reversed else 1, :: -1 if x_reversed else 1])


class _Ragged:
    """Arrays of different lengths, end to end in one."""

    def __init__(self, rows: Sequence[array[int] | array[float]]) -> None:
        self._values = np.frombuffer(b"".join(rows), rows[0].typecode)
        self._ends = np.cumsum([0, *map(len, rows)], dtype=np.int64)

    def __getitem__(self, index: int) -> Array:
        return self._values[self._ends[index] : self._ends[index + 1]]


def _polygon_boundaries(points: Array, counts: Array, size: Size) -> list[Array]:
    """Where each polygon's edges cross the middles of the columns. `counts` has their points."""
    height, width = size
    ends = counts.cumsum()
    following = np.arange(1, len(points) + 1)
    following[ends - 1] = ends - counts
    # Each edge goes from left to right, so that one which is walked there and back cancels out.
    x, y = points.T
    own = np.arange(len(points))
    left = np.where(x <= x[following], own, following)
    right = own + following - left

    first_column = _nearest_whole(x, width)
    crossings = first_column[right] - first_column[left]
    across = x[right] - x[left]
    slope = (y[right] - y[left]) / np.where(crossings, across, 1)
    y_in_column_0 = y[left] + (0.5 - x[left]) * slope

    crossings_before = crossings.cumsum() - crossings
    edge = own.repeat(crossings)
    column = np.arange(len(edge)) + (first_column[left] - crossings_before)[edge]
    row = _nearest_whole(y_in_column_0[edge] + column * slope[edge], height)
    each_polygons = np.split(column * height + row, crossings_before[ends[:-1]])
    return [np.sort(positions) for positions in each_polygons]


def _nearest_whole(coordinates: Array, side: int) -> Array:
    """The first pixel whose centre lies past each coordinate, from 0 to `side`."""
    whole: Array = np.minimum(np.maximum(coordinates + 0.5, 0), side).astype(np.int64)
    return whole


def _paint(pixels: Array, boxes: list[int], boundaries: list[Array]) -> None:
    """Fill each outline with its box's number plus one, from the largest object to the smallest."""
    lengths = [positions[1:] - positions[:-1] for positions in boundaries]
    areas = dict.fromkeys(boxes, 0)
    for box, stretches in zip(boxes, lengths, strict=True):
        areas[box] += int(stretches[::2].sum())
    is_inside = np.arange(max(map(len, lengths), default=0)) % 2 == 0
    for outline in sorted(range(len(boxes)), key=lambda n: (-areas[boxes[n]], boxes[n])):
        if len(positions := boundaries[outline]):
            covered = is_inside[: len(positions) - 1].repeat(lengths[outline])
            pixels[positions[0] : positions[-1]][covered] = boxes[outline] + 1
