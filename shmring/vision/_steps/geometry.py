"""Steps that move pixels and targets, by handing the canvas a matrix."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shmring._arguments import choice
from shmring.errors import BatchError
from shmring.vision._arguments import (
    SMOOTH,
    ColorLike,
    RangeLike,
    Rng,
    Size,
    SizeLike,
    as_color,
    as_flag,
    as_interpolation,
    as_number,
    as_range,
    as_size,
    as_spread,
    is_integer,
    uniform,
)
from shmring.vision._canvas.canvas import Canvas
from shmring.vision._canvas.maps import PixelMap
from shmring.vision._canvas.resampling import Matrix, compose, shift
from shmring.vision._canvas.targets import Corner
from shmring.vision._steps.step import OptionalStep, Step

GREY = 128

Window = tuple[int, int, int, int]  # Left, top, width, height. It may reach outside the image.
Padding = tuple[int, int, int, int]  # Left, top, right, bottom.


class RandomResizedCrop(Step[Window]):
    """Crop a random share (`scale`) of the area at a random aspect `ratio`, and resize it.

    The crops have the distribution of torchvision's.
    """

    interpolation = "bilinear"  # For pickles from before it was an argument.

    def __init__(
        self,
        size: SizeLike,
        scale: RangeLike = (0.08, 1.0),
        ratio: RangeLike = (3 / 4, 4 / 3),
        *,
        antialias: bool = False,
        interpolation: str = "bilinear",
    ) -> None:
        self.size, self.interpolation = as_size(size), as_interpolation(interpolation, SMOOTH)
        self.scale = as_range("scale", scale, 1e-6, 1)
        self.ratio = as_range("ratio", ratio, 1e-6)
        self.antialias = as_flag("antialias", antialias)

    def size_after(self, size: Size | None) -> Size:
        return self.size

    def _draw(self, size: Size, rng: Rng) -> Window:
        rows, columns = size
        narrowest, widest = self.ratio
        for _ in range(10):
            area = columns * rows * uniform(rng, self.scale)
            ratio = narrowest * (widest / narrowest) ** rng.random()
            width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < width <= columns and 0 < height <= rows:
                left = int(rng.random() * (columns - width + 1))
                return left, int(rng.random() * (rows - height + 1)), width, height
        width = max(1, min(columns, round(rows * widest)))
        height = max(1, min(rows, round(columns / narrowest)))
        return (columns - width) // 2, (rows - height) // 2, width, height

    def _apply(self, canvas: Canvas, draws: Window) -> None:
        left, top, width, height = draws
        x, y = self.size[1] / width, self.size[0] / height
        matrix: Matrix = (x, 0, -x * left, 0, y, -y * top)
        if self.interpolation == "bicubic":  # Crop first, so that the filter stops at the edge.
            canvas.move(shift(-left, -top), (height, width))
            matrix = (x, 0, 0, 0, y, 0)
        canvas.move(matrix, self.size, None, self.antialias, self.interpolation)


class Resize(Step[Size]):
    """Resize to (height, width). One number is the shorter side, and keeps the aspect ratio."""

    interpolation = "bilinear"  # For pickles from before it was an argument.

    def __init__(
        self, size: SizeLike, *, antialias: bool = False, interpolation: str = "bilinear"
    ) -> None:
        self.interpolation = as_interpolation(interpolation, SMOOTH)
        self.size: int | Size = as_size(size) if np.ndim(size) else as_size(size)[0]
        self.antialias = as_flag("antialias", antialias)

    def size_after(self, size: Size | None) -> Size | None:
        if isinstance(self.size, tuple):
            return self.size
        return None if size is None else self._draw(size)

    def _draw(self, size: Size, rng: Rng | None = None) -> Size:
        if isinstance(self.size, tuple):
            return self.size
        return self.size * size[0] // min(size), self.size * size[1] // min(size)

    def _apply(self, canvas: Canvas, draws: Size) -> None:
        (height, width), (new_height, new_width) = canvas.size, draws
        matrix = (new_width / width, 0, 0, 0, new_height / height, 0)
        canvas.move(matrix, draws, None, self.antialias, self.interpolation)


class CenterCrop(Step[Corner]):
    """Keep the middle. A smaller image is padded with `fill`."""

    def __init__(self, size: SizeLike, *, fill: ColorLike = 0) -> None:
        self.size = as_size(size)
        self.fill = as_color("fill", fill)

    def size_after(self, size: Size | None) -> Size:
        return self.size

    def _draw(self, size: Size, rng: Rng) -> Corner:
        """An odd number of spare or missing pixels is divided as torchvision does."""
        spare_x, spare_y = size[1] - self.size[1], size[0] - self.size[0]
        left = round(spare_x / 2) if spare_x >= 0 else -(-spare_x // 2)
        top = round(spare_y / 2) if spare_y >= 0 else -(-spare_y // 2)
        return left, top

    def _apply(self, canvas: Canvas, draws: Corner) -> None:
        (left, top), (height, width) = draws, canvas.size
        is_padded = height < self.size[0] or width < self.size[1]
        canvas.move(shift(-left, -top), self.size, self.fill if is_padded else None)


class RandomCrop(Step[tuple[Corner, Padding]]):
    """Keep a random part of `size`, after `padding`, as torchvision's class of this name.

    `padding` is for all sides, (left and right, top and bottom), or (left, top, right, bottom).
    """

    def __init__(
        self,
        size: SizeLike,
        padding: int | Sequence[int] | None = None,
        pad_if_needed: bool = False,
        fill: ColorLike = 0,
        padding_mode: str = "constant",
    ) -> None:
        self.size, self.fill = as_size(size), as_color("fill", fill)
        sides = np.ravel(0 if padding is None else padding).tolist()
        if len(sides) not in (1, 2, 4) or not all(is_integer(n) and n >= 0 for n in sides):
            raise ValueError(f"padding must be 1, 2 or 4 whole numbers from 0 up, not {padding!r}.")
        self.padding = tuple(sides * (4 // len(sides)))
        self.pad_if_needed = as_flag("pad_if_needed", pad_if_needed)
        choice("padding_mode", padding_mode, ("constant", "edge", "reflect", "symmetric"))
        self.padding_mode: Any = padding_mode

    def size_after(self, size: Size | None) -> Size:
        return self.size

    def _draw(self, size: Size, rng: Rng) -> tuple[Corner, Padding]:
        """The crop's corner, counted from the image's own, and all the padding."""
        (left, top, right, bottom), (rows, columns), (height, width) = self.padding, self.size, size
        lacking_x = max(0, columns - (left + width + right))
        lacking_y = max(0, rows - (top + height + bottom))
        if (lacking_x or lacking_y) and not self.pad_if_needed:
            raise BatchError(
                f"RandomCrop cannot take {self.size} from an image of {size} and its "
                "padding. Resize first, or pass pad_if_needed=True."
            )
        left, right = left + lacking_x, right + lacking_x
        top, bottom = top + lacking_y, bottom + lacking_y
        x = int(rng.random() * (left + width + right - columns + 1)) - left
        y = int(rng.random() * (top + height + bottom - rows + 1)) - top
        return (x, y), (left, top, right, bottom)

    def _apply(self, canvas: Canvas, draws: tuple[Corner, Padding]) -> None:
        (x, y), (left, top, right, bottom) = draws
        (rows, columns), (height, width) = self.size, canvas.size
        is_inside = 0 <= x <= width - columns and 0 <= y <= height - rows
        if is_inside or self.padding_mode == "constant":
            canvas.move(shift(-x, -y), self.size, None if is_inside else self.fill)
            return
        widths = (top, bottom), (left, right)
        padded = np.pad(canvas.copy(), (*widths, (0, 0)), self.padding_mode)
        for target in canvas.targets:
            if isinstance(target, PixelMap):
                target.pad(widths, self.padding_mode)
        canvas.move(shift(-x, -y), self.size)  # Only for the targets: the pixels are replaced.
        canvas.replace(padded[top + y :, left + x :][:rows, :columns], owned=False)


class _Flip(OptionalStep):
    @property
    def _may_mirror(self) -> bool:
        return self.p > 0


class HorizontalFlip(_Flip):
    """Mirror left and right, with probability `p`."""

    def _apply(self, canvas: Canvas, draws: bool) -> None:
        canvas.move((-1, 0, canvas.size[1], 0, 1, 0), canvas.size)


class VerticalFlip(_Flip):
    """Mirror top and bottom, with probability `p`."""

    def _apply(self, canvas: Canvas, draws: bool) -> None:
        canvas.move((1, 0, 0, 0, -1, canvas.size[0]), canvas.size)


class RandomAffine(Step[Matrix]):
    """Scale, shear and rotate about the centre, then translate, with probability `p`.

    `degrees` (anticlockwise), `scale` and `shear` (degrees, along x) are each (least, most), or
    one number: the distance to either side of no change. `translate` is the longest shift as a
    share of the side, or (of the width, of the height).
    """

    def __init__(
        self,
        degrees: RangeLike = 0,
        translate: RangeLike = 0,
        scale: RangeLike = 0,
        shear: RangeLike = 0,
        *,
        p: float = 1,
        fill: ColorLike = GREY,
        antialias: bool = False,
    ) -> None:
        self.degrees = as_spread("degrees", degrees, 0, -360, 360)
        shares = np.ravel(translate).tolist()
        if len(shares) not in (1, 2):
            raise ValueError(f"translate must be a share or (x, y), not {translate!r}.")
        self.translate = tuple(as_number("translate", shares[axis], 0, 1) for axis in (0, -1))
        self.scale = as_spread("scale", scale, 1, 0.01)
        self.shear = as_spread("shear", shear, 0, -80, 80)
        self.p = as_number("p", p, 0, 1)
        self.fill = as_color("fill", fill)
        self.antialias = as_flag("antialias", antialias)

    def _draw(self, size: Size, rng: Rng) -> Matrix | None:
        if rng.random() >= self.p:
            return None
        height, width = size
        angle = math.radians(uniform(rng, self.degrees))
        scale = uniform(rng, self.scale)
        slant = math.tan(math.radians(uniform(rng, self.shear)))
        x = width * (0.5 + self.translate[0] * uniform(rng, (-1, 1)))
        y = height * (0.5 + self.translate[1] * uniform(rng, (-1, 1)))
        # Rounded so that quarter turns are exact.
        cos, sin = round(math.cos(angle), 12), round(math.sin(angle), 12)
        matrix = shift(-width / 2, -height / 2)
        matrix = compose((scale, scale * slant, 0, 0, scale, 0), matrix)
        return compose((cos, sin, x, -sin, cos, y), matrix)

    def _apply(self, canvas: Canvas, draws: Matrix) -> None:
        canvas.move(draws, canvas.size, self.fill, self.antialias, "bilinear")


class RandomRotation(RandomAffine):
    """Rotate about the centre, anticlockwise, by an angle within `degrees` or (least, most)."""

    def __init__(self, degrees: RangeLike, *, p: float = 1, fill: ColorLike = GREY) -> None:
        super().__init__(degrees, p=p, fill=fill)


class CropJitter(Step[Window]):
    """darknet's jitter: move each edge in or out by up to `jitter` of the image's side."""

    def __init__(self, jitter: float = 0.2, *, fill: ColorLike = GREY) -> None:
        self.jitter = as_number("jitter", jitter, 0, 0.49)
        self.fill = as_color("fill", fill)

    def size_after(self, size: Size | None) -> None:
        return None

    def _draw(self, size: Size, rng: Rng) -> Window:
        height, width = size
        left, right, top, bottom = (
            int(side * uniform(rng, (-self.jitter, self.jitter)))
            for side in (width, width, height, height)
        )
        return left, top, width - left - right, height - top - bottom

    def _apply(self, canvas: Canvas, draws: Window) -> None:
        left, top, width, height = draws
        canvas.move(shift(-left, -top), (height, width), self.fill)


def cover(canvas: Canvas, size: Size) -> None:
    """Resize without distortion until the image covers `size`, and keep the middle."""
    (height, width), (rows, columns) = canvas.size, size
    scale = max(rows / height, columns / width)
    # The crop is one of whole pixels, so that the resize is a plain one.
    kept_width, kept_height = max(1, round(columns / scale)), max(1, round(rows / scale))
    left, top = (width - kept_width) // 2, (height - kept_height) // 2
    x, y = columns / kept_width, rows / kept_height
    canvas.move((x, 0, -x * left, 0, y, -y * top), size, None, True, "bilinear")
