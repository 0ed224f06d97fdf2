"""Transforms that make one sample of several.

The other samples are called partners. Each has been through the steps that precede the mixer.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import cv2

from shmring.vision._arguments import (
    ColorLike,
    RangeLike,
    Rng,
    Size,
    as_color,
    as_number,
    as_range,
    uniform,
)
from shmring.vision._canvas.canvas import Canvas
from shmring.vision._canvas.targets import Corner
from shmring.vision._steps.geometry import GREY
from shmring.vision._steps.step import Transform


class Frame(ABC):
    """The batch's image size and the dataset's other samples, as a mixer needs them."""

    size: Size
    antialias: bool

    def around(self, canvas: Canvas) -> Frame:
        """The frame in which this canvas is mixed."""
        return self

    @abstractmethod
    def fit(self, canvas: Canvas) -> None:
        """Bring the canvas to `size`."""

    @abstractmethod
    def random_sample(self, rng: Rng) -> Canvas:
        """One of the dataset's, before any step."""


class Mixer[Draws](Transform, ABC):
    """A transform that acts with probability `p`. Its draws hold the partners, and serve once.

    `images` is how many samples become one, and so multiplies the room for boxes.
    """

    images: int
    p: float

    def apply(self, canvas: Canvas, rng: Rng) -> None:
        raise self._refusal()

    def _refusal(self) -> TypeError:
        return TypeError(
            f"{type(self).__name__} mixes samples, which it cannot do with these labels. With "
            "boxes, it works in CocoDataset and YoloDataset only. Mosaic also works where every "
            "label is a mask or a depth map."
        )

    def mix(self, canvas: Canvas, draw: Callable[[], Canvas], frame: Frame, rng: Rng) -> None:
        """`draw` gives the next partner."""
        self._apply(canvas, self._draw(frame.size, rng, draw), frame)

    @abstractmethod
    def _draw(self, size: Size, rng: Rng, next_partner: Callable[[], Canvas]) -> Draws:
        """Make every choice for a frame of `size`. `next_partner` draws from `rng` too."""

    @abstractmethod
    def _apply(self, canvas: Canvas, draws: Draws, frame: Frame) -> None:
        """Mix the partners into the canvas, which ends at the frame's size."""


class _Tiling(NamedTuple):
    """A mosaic's draws. Its tiles go from left to right, and then down."""

    centre: Corner  # Where the four meet.
    partners: list[Canvas]
    own_tile: int  # Which of the four is the sample itself.
    scales: list[float]


class Mosaic(Mixer[_Tiling]):
    """With probability `p`, lay four images around a random point of the batch's frame.

    Each has `scale` times the size at which it would fill the frame, and is cut at the edges.
    """

    images = 4

    def __init__(
        self, p: float = 1, *, scale: RangeLike = (0.5, 1.0), fill: ColorLike = GREY
    ) -> None:
        self.p = as_number("p", p, 0, 1)
        self.scale = as_range("scale", scale, 0.01)
        self.fill = as_color("fill", fill)

    def _draw(self, size: Size, rng: Rng, next_partner: Callable[[], Canvas]) -> _Tiling:
        rows, columns = size
        x, y = (round(side * uniform(rng, (0.25, 0.75))) for side in (columns, rows))
        partners = [next_partner() for _ in range(3)]
        own_tile = int(rng.integers(4))
        return _Tiling((x, y), partners, own_tile, [uniform(rng, self.scale) for _ in range(4)])

    def _apply(self, canvas: Canvas, draws: _Tiling, frame: Frame) -> None:
        (rows, columns), (x, y) = frame.size, draws.centre
        tiles = [*draws.partners[: draws.own_tile], canvas, *draws.partners[draws.own_tile :]]
        image, parts = canvas.blank(frame.size), []
        for number, tile in enumerate(tiles):
            is_below, is_right = divmod(number, 2)
            left, right = (x, columns) if is_right else (0, x)
            top, bottom = (y, rows) if is_below else (0, y)
            height, width = tile.size
            scale = min(columns / width, rows / height) * draws.scales[number]
            # One corner of each tile touches the centre.
            dx, dy = 0 if is_right else x - scale * width, 0 if is_below else y - scale * height
            matrix = (scale, 0, dx, 0, scale, dy)
            tile.move(matrix, (bottom - top, right - left), self.fill, frame.antialias, "bilinear")
            tile.render(image[top:bottom, left:right])
            parts.append((tile, (left, top)))
        canvas.replace(image, owned=True)
        canvas.concat_targets(parts)


class MixUp(Mixer[tuple[Canvas, float]]):
    """With probability `p`, blend with another sample by a Beta(`alpha`, `alpha`) weight.

    The boxes of both are kept, unweighted, so the default keeps the weight near a half.
    """

    images = 2

    def __init__(self, p: float = 0.5, *, alpha: float = 32) -> None:
        self.p = as_number("p", p, 0, 1)
        self.alpha = as_number("alpha", alpha, 1e-3)

    def _draw(
        self, size: Size, rng: Rng, next_partner: Callable[[], Canvas]
    ) -> tuple[Canvas, float]:
        return next_partner(), rng.beta(self.alpha, self.alpha)

    def _apply(self, canvas: Canvas, draws: tuple[Canvas, float], frame: Frame) -> None:
        partner, weight = draws
        frame.fit(canvas)
        frame.fit(partner)
        image = canvas.pixels()
        cv2.addWeighted(image, weight, partner.pixels(), 1 - weight, 0, dst=image)
        canvas.concat_targets([(canvas, (0, 0)), (partner, (0, 0))])
