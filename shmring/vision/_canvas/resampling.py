"""One resampling of a source into a destination, and the painting of borders.

Coordinates are continuous: pixel (0, 0) covers the square from (0, 0) to (1, 1). A destination
may be a window of a larger array. Only the source pixels that the destination shows are read.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np

from shmring.vision._arguments import Array, Color, Rectangle
from shmring.vision._decode import extension
from shmring.vision._decode.pillow import image_module
from shmring.vision._decode.source import Source

# x' = a x + b y + c and y' = d x + e y + f. Plain floats: numpy costs more than this arithmetic.
Matrix = tuple[float, float, float, float, float, float]

IDENTITY: Matrix = (1, 0, 0, 0, 1, 0)
_OPENCV = {"nearest": cv2.INTER_NEAREST, "bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}


def compose(second: Matrix, first: Matrix) -> Matrix:
    a, b, c, d, e, f = second
    g, h, i, j, k, m = first
    return (
        a * g + b * j,
        a * h + b * k,
        a * i + b * m + c,
        d * g + e * j,
        d * h + e * k,
        d * i + e * m + f,
    )


def shift(x: float, y: float) -> Matrix:
    return (1, 0, x, 0, 1, y)


@dataclass(frozen=True, slots=True)
class Border:
    """The frame of an earlier step's image. Whatever lies outside it is `fill`."""

    matrix: Matrix
    width: int
    height: int
    fill: Color

    def moved(self, matrix: Matrix) -> Border:
        return Border(compose(matrix, self.matrix), self.width, self.height, self.fill)

    def clip(self, rectangle: Rectangle) -> Rectangle:
        """The part of `rectangle` that lies within the frame's bounding box."""
        x0, y0, x1, y1 = map(round, _bounds(self.matrix, self.width, self.height))
        left, top, right, bottom = rectangle
        return max(x0, left), max(y0, top), min(x1, right), min(y1, bottom)

    def paint(self, image: Array) -> None:
        height, width = image.shape[:2]
        x0, y0, x1, y1 = self.clip((0, 0, width, height))
        for left, top, right, bottom in (
            (0, 0, width, y0),
            (0, y1, width, height),
            (0, 0, x0, height),
            (x1, 0, width, height),
        ):
            if left < right and top < bottom:
                cv2.rectangle(image, (left, top), (right - 1, bottom - 1), self.fill, cv2.FILLED)
        a, b, c, d, e, f = self.matrix
        if b or d:
            # Drawing counts from pixel centres and includes the outline: widen by half a pixel.
            dx, dy = 0.5 / math.hypot(a, d), 0.5 / math.hypot(b, e)
            right_edge, bottom_edge = self.width + dx, self.height + dy
            frame = ((-dx, -dy), (right_edge, -dy), (right_edge, bottom_edge), (-dx, bottom_edge))
            inner = np.array([(a * x + b * y + c - 0.5, d * x + e * y + f - 0.5) for x, y in frame])
            far = np.abs(inner).max() + width + height
            outer = np.array([(-far, -far), (far, -far), (far, far), (-far, far)])
            rings = [(ring * 16).round().astype(np.int32) for ring in (outer, inner)]
            cv2.fillPoly(image, rings, self.fill, shift=4)


class Filter(NamedTuple):
    """How to resample. `limits` is the part of the source that a bicubic filter may reach into."""

    interpolation: str = "bilinear"
    antialias: bool = False
    limits: Rectangle | None = None


def resample(source: Array | Source, matrix: Matrix, target: Array, filter: Filter) -> None:
    """Write all of `target`. `matrix` takes the source's coordinates to its."""
    back = _invert(matrix)
    grid = _Grid(source, min(math.hypot(back[0], back[1]), math.hypot(back[3], back[4])))
    if grid.shrink > 1:
        back = compose(grid.matrix, back)
    is_upright = abs(back[1]) + abs(back[3]) < 1e-6
    if filter.interpolation == "bicubic" and filter.antialias and is_upright:
        _resize_as_pillow(grid, back, target, filter.limits)
    else:
        _resample_with_opencv(grid, back, target, filter)


def resample_nearest(source: Array, matrix: Matrix, target: Array) -> None:
    """Give each pixel of `target` the value under its centre. Both are 2-D, and of one dtype."""
    if not target.size:
        return
    a, b, c, d, e, f = back = compose(_invert(matrix), shift(0.5, 0.5))
    height, width = target.shape
    if abs(b) + abs(d) < 1e-6:
        # A centre on the line between two pixels takes the second, whatever the rounding error.
        columns = (np.arange(width) * a + (c + 1e-6)).astype(np.intp)
        rows = (np.arange(height) * e + (f + 1e-6)).clip(0, len(source) - 1).astype(np.intp)
        top, bottom = sorted(rows[[0, -1]])
        # Picking columns is the slow part, so it is done on as few rows as possible.
        if bottom - top < height:
            source[top : bottom + 1].take(columns, 1, mode="clip").take(
                rows - top, 0, target, "clip"
            )
        else:
            source.take(rows, 0).take(columns, 1, target, "clip")
        return
    left, top, right, bottom = source_rectangle(matrix, width, height)
    source, left, top = _Grid(source, 1).window(left - 1, top - 1, right + 1, bottom + 1)
    # OpenCV lacks some dtypes, but can copy their bits as channels.
    bits: Any = np.uint8 if source.itemsize == 1 else np.uint16
    cv2.warpAffine(
        np.ascontiguousarray(source).view(bits).reshape(*source.shape, -1),
        np.array(compose(shift(-left - 0.5, -top - 0.5), back)).reshape(2, 3),
        (width, height),
        dst=target.view(bits).reshape(height, width, -1),
        flags=cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )


def source_rectangle(matrix: Matrix, width: int, height: int) -> Rectangle:
    """The part of the source that a frame of that size shows."""
    left, top, right, bottom = map(round, _bounds(_invert(matrix), width, height))
    return left, top, right, bottom


class _Grid:
    """The source's pixels, as small as libjpeg may make them if every `step`-th is sampled."""

    def __init__(self, source: Array | Source, step: float) -> None:
        self._source, self.shrink = source, 1
        self.matrix = IDENTITY  # From the full size's coordinates to these.
        self.height, self.width = source.shape[:2]
        if isinstance(source, Source) and (shrink := source.shrink_for(step)) > 1:
            self.shrink, (x, y) = shrink, source.margins(shrink)
            self.matrix = (1 / shrink, 0, x / shrink, 0, 1 / shrink, y / shrink)
            _, _, self.width, self.height = source.whole(shrink)

    def window(self, left: int, top: int, right: int, bottom: int) -> tuple[Array, int, int]:
        """At least one pixel, however far outside that is. Also its left and its top."""
        left, top = min(max(left, 0), self.width - 1), min(max(top, 0), self.height - 1)
        right, bottom = (
            min(max(right, left + 1), self.width),
            min(max(bottom, top + 1), self.height),
        )
        if isinstance(self._source, Source):
            return self._source.window((left, top, right, bottom), self.shrink), left, top
        return self._source[top:bottom, left:right], left, top


def _resample_with_opencv(grid: _Grid, back: Matrix, target: Array, filter: Filter) -> None:
    """`back` takes the target's coordinates to the grid's."""
    height, width = target.shape[:2]
    a, b, _, d, e, _ = back
    x0, y0, x1, y1 = _bounds(back, width, height)
    left, top, right, bottom = round(x0), round(y0), round(x1), round(y1)
    off_grid = abs(x0 - left) + abs(y0 - top) + abs(x1 - right) + abs(y1 - bottom)
    is_crop = abs(b) + abs(d) + off_grid < 1e-6
    step_x, step_y = math.hypot(a, b), math.hypot(d, e)
    margin = 0 if is_crop else 2 + (math.ceil(max(step_x, step_y)) if filter.antialias else 0)
    window, left, top = grid.window(left - margin, top - margin, right + margin, bottom + margin)
    rows, columns = window.shape[:2]
    if filter.antialias:
        window = _low_pass(window, step_x, step_y)

    interpolation = _OPENCV[filter.interpolation]
    if is_crop:
        if window.shape != target.shape:
            if filter.interpolation == "bilinear" and _resized_natively(window, back, target):
                return
            window = cv2.resize(window, (width, height), target, interpolation=interpolation)
        _flip_into(target, window, back)
        return

    # OpenCV's coordinates are those of pixel centres.
    x, y = window.shape[1] / columns, window.shape[0] / rows
    back = compose((x, 0, -x * left - 0.5, 0, y, -y * top - 0.5), compose(back, shift(0.5, 0.5)))
    cv2.warpAffine(
        window,
        np.array(back, np.float64).reshape(2, 3),
        (width, height),
        dst=target,
        flags=interpolation | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )


def _resized_natively(window: Array, back: Matrix, target: Array) -> bool:
    if not extension.takes(window, target) or not extension.resizes_as_opencv():
        return False
    rows = target[::-1] if back[4] < 0 else target
    return extension.native.resize_bilinear(window, back[0] < 0, rows)


def _resize_as_pillow(grid: _Grid, back: Matrix, target: Array, limits: Rectangle | None) -> None:
    """Antialiased and bicubic, which is what most published weights were evaluated with."""
    height, width = target.shape[:2]
    x0, y0, x1, y1 = _bounds(back, width, height)
    reach_x, reach_y = (2 * max(1, abs(step)) + 1 for step in (back[0], back[4]))
    left, top = math.floor(x0 - reach_x), math.floor(y0 - reach_y)
    right, bottom = math.ceil(x1 + reach_x), math.ceil(y1 + reach_y)
    if limits is not None and grid.shrink == 1:
        left, top = max(left, limits[0]), max(top, limits[1])
        right, bottom = min(right, limits[2]), min(bottom, limits[3])
    window, left, top = grid.window(left, top, right, bottom)
    x0, x1 = _within(x0 - left, x1 - left, window.shape[1])
    y0, y1 = _within(y0 - top, y1 - top, window.shape[0])

    if limits is not None and _columns_come_first(limits, back):
        between = np.empty((height, window.shape[1], 3), np.uint8)
        window = _bicubic(window, (0, y0, window.shape[1], y1), between)
        y0, y1 = 0, height
    _flip_into(target, _bicubic(window, (x0, y0, x1, y1), target), back)


def _columns_come_first(whole: Rectangle, back: Matrix) -> bool:
    """Pillow 13's rule for tall images. The order shows, since levels are clipped in between."""
    width, height = whole[2] - whole[0], whole[3] - whole[1]
    lost_columns, lost_rows = width - width / abs(back[0]), height - height / abs(back[4])
    return round(lost_rows) > max(0, 2 * round(lost_columns))


def _bicubic(image: Array, box: tuple[float, float, float, float], target: Array) -> Array:
    """Resize `box` along the rows and then down the columns, into `target` if that is possible."""
    if extension.takes(image, target):
        extension.native.resize_bicubic(image, box, target)
        return target
    (height, width), (x0, y0, x1, y1) = target.shape[:2], box
    pillow = image_module()
    picture, bicubic = pillow.fromarray(image), pillow.Resampling.BICUBIC
    picture = picture.resize((width, picture.height), bicubic, (x0, 0, x1, picture.height))
    return np.asarray(picture.resize((width, height), bicubic, (0, y0, width, y1)))


def _within(start: float, end: float, size: int) -> tuple[float, float]:
    """A border's rounding may show a little more than the source has."""
    start, end = max(0, round(start, 6)), min(size, round(end, 6))
    return (start, end) if end - start > 1e-3 else (0, size)


def _flip_into(target: Array, image: Array, back: Matrix) -> None:
    mirrored, upside_down = back[0] < 0, back[4] < 0
    if mirrored or upside_down:
        cv2.flip(image, -1 if mirrored and upside_down else int(mirrored), dst=target)
    elif image is not target:
        np.copyto(target, image)


def _low_pass(window: Array, step_x: float, step_y: float) -> Array:
    """Remove the detail that sampling every `step` pixels would alias.

    Pillow's bilinear filter is a triangle of variance step² / 6, and plain interpolation brings
    1 / 6. A blur of the difference comes close to it, and costs less than `INTER_AREA`.
    """
    if max(step_x, step_y) > 5:
        rows, columns = window.shape[:2]
        width = max(1, round(columns / max(1, step_x / 3)))
        height = max(1, round(rows / max(1, step_y / 3)))
        window = cv2.resize(window, (width, height), interpolation=cv2.INTER_AREA)
        step_x, step_y = step_x * width / columns, step_y * height / rows
    (taps_x, sigma_x), (taps_y, sigma_y) = _gaussian(step_x), _gaussian(step_y)
    if taps_x == taps_y == 1:
        return window
    return cv2.GaussianBlur(window, (taps_x, taps_y), sigma_x, sigmaY=sigma_y)


def _gaussian(step: float) -> tuple[int, float]:
    variance = (step * step - 1) / 6
    if variance < 0.01:
        return 1, 1
    if variance <= 0.5:
        # So short a kernel falls short of its sigma; solve for the one that has this variance.
        return 3, math.sqrt(-0.5 / math.log(variance / (2 - 2 * variance)))
    sigma = math.sqrt(variance)
    return 2 * math.ceil(2 * sigma) + 1, sigma


def _invert(matrix: Matrix) -> Matrix:
    a, b, c, d, e, f = matrix
    k = 1 / (a * e - b * d)
    return e * k, -b * k, (b * f - c * e) * k, -d * k, a * k, (c * d - a * f) * k


def _bounds(matrix: Matrix, width: int, height: int) -> tuple[float, float, float, float]:
    """The bounding box of a frame, once moved."""
    a, b, c, d, e, f = matrix
    x, y = c + (a * width + b * height) / 2, f + (d * width + e * height) / 2
    dx, dy = (abs(a) * width + abs(b) * height) / 2, (abs(d) * width + abs(e) * height) / 2
    return x - dx, y - dy, x + dx, y + dy
