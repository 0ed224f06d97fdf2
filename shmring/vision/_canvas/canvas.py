"""A sample on its way through the steps: its pixels, its targets and the moves not yet made.

A geometric step only multiplies a matrix. Pixels are resampled when a step needs them or the
row is written, so adjacent moves cost one resampling and show what they would one by one. The
source is never written: it may lie in the cache.
"""

from collections.abc import Sequence

import numpy as np

from shmring.vision._arguments import INTERPOLATIONS, Array, Color, Rectangle, Size
from shmring.vision._canvas.resampling import (
    IDENTITY,
    Border,
    Filter,
    Matrix,
    compose,
    resample,
    shift,
    source_rectangle,
)
from shmring.vision._canvas.targets import Corner, Target
from shmring.vision._decode.source import Source


class Canvas:
    """An image and its `targets`, such as boxes, which follow every move.

    `row` is where the result will be written. Steps work in it as soon as the image has its size.
    """

    __slots__ = (
        "_antialias",
        "_borders",
        "_interpolation",
        "_limits",
        "_matrix",
        "_owned",
        "_source",
        "row",
        "size",
        "targets",
    )

    def __init__(
        self, source: Array | Source, targets: Sequence[Target] = (), row: Array | None = None
    ) -> None:
        self.targets = targets
        self.row = row
        self.replace(source, owned=False)

    def replace(self, source: Array | Source, owned: bool) -> None:
        """Start again from these pixels. `owned` ones may be changed in place."""
        self._source, self._owned = source, owned
        self.size: Size = source.shape[:2]
        self._matrix = IDENTITY
        self._borders: list[Border] = []
        self._antialias = False
        self._interpolation: str | None = None  # The finest that a step has asked for.
        self._limits: Rectangle | None = None

    def move(
        self,
        matrix: Matrix,
        size: Size,
        fill: Color | None = None,
        antialias: bool = False,
        interpolation: str | None = None,
    ) -> None:
        """Carry the image into a frame of `size`. Give `fill` if it may not cover that frame.

        A move by whole pixels needs no `interpolation`.
        """
        if matrix == IDENTITY and size == self.size:
            return
        height, width = self.size
        if interpolation is not None:
            asked = self._interpolation or interpolation, interpolation
            self._interpolation = max(asked, key=INTERPOLATIONS.index)
            if interpolation == "bicubic" and self._limits is None:
                # The filter may read pixels that a later crop cuts off, but not an earlier one.
                self._limits = source_rectangle(self._matrix, width, height)
        if self._borders:
            self._borders = [border.moved(matrix) for border in self._borders]
        if fill is not None:
            self._borders.append(Border(matrix, width, height, fill))
        self._matrix = compose(matrix, self._matrix)
        self.size = size
        self._antialias |= antialias
        stays = None
        for target in self.targets:
            if (own := target.move(matrix, size, fill is not None)) is not None:
                stays = own if stays is None else stays & own
        if stays is not None:
            self.keep(stays)

    def target[T: Target](self, kind: type[T]) -> T | None:
        """The first target of that kind, if the sample has one."""
        for target in self.targets:
            if isinstance(target, kind):
                return target
        return None

    def keep(self, stays: Array) -> None:
        """As `Target.keep`, for every target."""
        for target in self.targets:
            target.keep(stays)

    def concat_targets(self, parts: Sequence[tuple[Canvas, Corner]]) -> None:
        """Take the targets of the canvases that this image is now made of, itself among them."""
        for position, target in enumerate(self.targets):
            target.concat([(part.targets[position], corner) for part, corner in parts])

    def pixels(self) -> Array:
        """The image so far, to change in place. It is the row itself once it has that size."""
        source = self._source
        if self._owned and self._is_unmoved() and isinstance(source, np.ndarray):
            return source
        image = self.blank(self.size)
        self.render(image)
        self.replace(image, owned=True)
        return image

    def read_only(self) -> Array:
        """The image so far. It is not copied if no step has changed it."""
        if not self._is_unmoved():
            return self.copy()
        source = self._source
        return source.window(source.whole()) if isinstance(source, Source) else source

    def copy(self) -> Array:
        """The image so far, in memory of its own."""
        image = np.empty((*self.size, 3), np.uint8)
        self.render(image)
        return image

    def blank(self, size: Size) -> Array:
        """Unwritten memory for the next image: the row, if it fits and is not in use."""
        row = self.row
        if row is not None and row.shape[:2] == size and row is not self._source:
            return row
        return np.empty((*size, 3), np.uint8)

    def render(self, image: Array) -> None:
        """Write every pixel of `image`, which has this canvas's size."""
        source, matrix, inside_borders = self._source, self._matrix, image
        if source is image:
            if self._is_unmoved():
                return
            source = image.copy()
        if self._borders:
            rectangle = (0, 0, self.size[1], self.size[0])
            for border in self._borders:
                rectangle = border.clip(rectangle)
            x0, y0, x1, y1 = rectangle
            inside_borders = image[y0 : max(y0, y1), x0 : max(x0, x1)]
            matrix = compose(shift(-x0, -y0), matrix)
        if inside_borders.size:
            filter = Filter(self._interpolation or "bilinear", self._antialias, self._limits)
            resample(source, matrix, inside_borders, filter)
        for border in self._borders:
            border.paint(image)

    def _is_unmoved(self) -> bool:
        has_no_moves = self._matrix == IDENTITY and not self._borders
        return has_no_moves and self._source.shape[:2] == self.size
