"""Fitting an image into a frame without distortion, and the way back for boxes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shmring._batch.spec import Field
from shmring.vision._arguments import (
    SMOOTH,
    Array,
    ColorLike,
    PathLike,
    Rng,
    Size,
    SizeLike,
    as_color,
    as_flag,
    as_interpolation,
    as_size,
    describe,
    is_image,
)
from shmring.vision._canvas.canvas import Canvas
from shmring.vision._canvas.resampling import Matrix
from shmring.vision._decode.reading import ImageFile
from shmring.vision._steps.geometry import GREY
from shmring.vision._steps.step import Step


@dataclass(frozen=True)
class Placement:
    """Where an image of `width` x `height` pixels lies in its letterbox."""

    width: int
    height: int
    left: int
    top: int
    scale_x: float
    scale_y: float

    def to_original(self, boxes: ArrayLike) -> Array:
        """Map (..., 4) xyxy boxes from the letterbox's pixels to the image's, clipped to it.

        Further columns, such as a score and a class, are kept as they are.
        """
        mapped = np.asarray(boxes).astype(np.float32)
        if mapped.shape == (0,):
            return mapped.reshape(0, 4)
        if not mapped.ndim or mapped.shape[-1] < 4:
            raise ValueError(f"boxes must be rows of x1, y1, x2, y2, not of shape {mapped.shape}.")
        mapped[..., 0:4:2] = ((mapped[..., 0:4:2] - self.left) / self.scale_x).clip(0, self.width)
        mapped[..., 1:4:2] = ((mapped[..., 1:4:2] - self.top) / self.scale_y).clip(0, self.height)
        return mapped


class Letterbox(Step[Matrix]):
    """Resize to fit within `size`, keeping the aspect ratio, and centre on `fill`."""

    interpolation = "bilinear"  # For pickles from before it was an argument.

    def __init__(
        self,
        size: SizeLike,
        *,
        fill: ColorLike = GREY,
        antialias: bool = False,
        interpolation: str = "bilinear",
    ) -> None:
        self.size, self.interpolation = as_size(size), as_interpolation(interpolation, SMOOTH)
        self.fill = as_color("fill", fill)
        self.antialias = as_flag("antialias", antialias)

    @property
    def spec(self) -> dict[str, Field]:
        """The `spec` of a `Pipeline` whose preprocess is `preprocess`."""
        return {"image": Field((*self.size, 3), "uint8")}

    def preprocess(self, item: PathLike | bytes | Array, out: Any) -> Placement:
        """Letterbox a path, encoded bytes or an RGB frame into `out["image"]` or `out[0]`."""
        try:
            row = out["image"]
        except LookupError, TypeError:
            row = out[0]
        if not is_image(row) or row.shape[:2] != self.size:
            raise ValueError(
                f"Letterbox writes a uint8 row of shape {(*self.size, 3)}, but the image's row is "
                f"{describe(row)}. Pass spec=letterbox.spec, and convert with Normalize."
            )
        if isinstance(item, np.ndarray) and not is_image(item):
            raise ValueError(
                f"A frame must be RGB uint8, height x width x 3, not {describe(item)}. "
                "Pass an encoded image as bytes."
            )
        canvas = Canvas(item if isinstance(item, np.ndarray) else ImageFile(item))
        height, width = canvas.size
        scale_x, _, left, _, scale_y, top = matrix = self._draw(canvas.size)
        self._apply(canvas, matrix)
        canvas.render(row)
        return Placement(width, height, int(left), int(top), scale_x, scale_y)

    def size_after(self, size: Size | None) -> Size:
        return self.size

    def _draw(self, size: Size, rng: Rng | None = None) -> Matrix:
        (rows, columns), (height, width) = self.size, size
        scale = min(columns / width, rows / height)
        new_width, new_height = max(1, round(width * scale)), max(1, round(height * scale))
        left, top = (columns - new_width) // 2, (rows - new_height) // 2
        return new_width / width, 0, left, 0, new_height / height, top

    def _apply(self, canvas: Canvas, draws: Matrix) -> None:
        canvas.move(draws, self.size, self.fill, self.antialias, self.interpolation)
