"""Steps that change pixels where they are. Each works in place, in the row once it can."""

import math
from collections.abc import Callable
from typing import Literal

import cv2
import numpy as np

from shmring.vision._arguments import (
    Array,
    ColorLike,
    RangeLike,
    Rng,
    Size,
    as_color,
    as_number,
    as_range,
    as_spread,
    uniform,
)
from shmring.vision._canvas import pixels
from shmring.vision._canvas.canvas import Canvas
from shmring.vision._steps.step import OptionalStep, Step

_Adjustments = list[tuple[Callable[[Array, float], None], float]]  # Each with its amount.
_Patch = tuple[slice, slice, Array]  # The rows, the columns, and what is painted there.


class _ColorStep[Draws](Step[Draws]):
    _may_move_pixels = False


class HueSaturationExposure(_ColorStep[Array]):
    """darknet's distortion: turn the hue by up to `hue` of the colour circle, and multiply or
    divide saturation and value by up to `saturation` and `exposure`."""

    def __init__(
        self, hue: float = 0.1, saturation: float = 1.5, exposure: float = 1.5, *, p: float = 1
    ) -> None:
        self.hue = as_number("hue", hue, 0, 0.5)
        self.saturation = as_number("saturation", saturation, 1)
        self.exposure = as_number("exposure", exposure, 1)
        self.p = as_number("p", p, 0, 1)

    def _draw(self, size: Size, rng: Rng) -> Array | None:
        """A look-up table for the three channels of HSV."""
        if rng.random() >= self.p or (self.hue, self.saturation, self.exposure) == (0, 1, 1):
            return None
        table = np.empty((1, 256, 3), np.uint8)
        table[0, :, 0] = (pixels.LEVELS + round(180 * uniform(rng, (-self.hue, self.hue)))) % 180
        for channel, most in ((1, self.saturation), (2, self.exposure)):
            factor = uniform(rng, (1, most))
            table[0, :, channel] = pixels.table(factor if rng.random() < 0.5 else 1 / factor)
        return table

    def _apply(self, canvas: Canvas, draws: Array) -> None:
        image = canvas.pixels()
        hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV)
        cv2.cvtColor(cv2.LUT(hsv, draws, dst=hsv), cv2.COLOR_HSV2RGB, dst=image)


class ColorJitter(_ColorStep[_Adjustments]):
    """Pillow's four `ImageEnhance` operations, in this order, each by a random factor.

    Each setting is (least, most), or one number: the distance to either side of 1. Last, `hue`
    turns the colours by a share of their circle, up to a half to either side of 0.
    """

    hue = (0.0, 0.0)  # For pickles from before it was an argument.

    def __init__(
        self,
        brightness: RangeLike = 0,
        contrast: RangeLike = 0,
        color: RangeLike = 0,
        hue: RangeLike = 0,
        *,
        saturation: RangeLike | None = None,
        sharpness: RangeLike = 0,
        p: float = 1,
    ) -> None:
        self.brightness = as_spread("brightness", brightness, 1, 0)
        self.contrast = as_spread("contrast", contrast, 1, 0)
        if saturation is not None and np.any(color):
            raise ValueError("saturation is torchvision's name for color. Give only one of them.")
        self.color = as_spread("color", color if saturation is None else saturation, 1, 0)
        self.hue = as_spread("hue", hue, 0, -0.5, 0.5)
        self.sharpness = as_spread("sharpness", sharpness, 1, 0)
        self.p = as_number("p", p, 0, 1)

    def _draw(self, size: Size, rng: Rng) -> _Adjustments | None:
        if rng.random() >= self.p:
            return None
        adjustments: _Adjustments = []
        for ends, adjust in (
            (self.brightness, pixels.brightness),
            (self.contrast, pixels.contrast),
            (self.color, pixels.saturation),
            (self.sharpness, pixels.sharpness_to_the_edge),
        ):
            if (factor := uniform(rng, ends)) != 1:
                adjustments.append((adjust, factor))
        if any(self.hue):
            adjustments.append((pixels.hue, uniform(rng, self.hue)))
        return adjustments

    def _apply(self, canvas: Canvas, draws: _Adjustments) -> None:
        image = canvas.pixels()
        for adjust, amount in draws:
            adjust(image, amount)


class GaussianBlur(_ColorStep[float]):
    """With probability `p`, blur by `sigma` pixels: one number, or (least, most)."""

    def __init__(self, sigma: RangeLike = (0.1, 2.0), *, p: float = 0.5) -> None:
        self.sigma = as_range("sigma", sigma, 0, 1000)
        self.p = as_number("p", p, 0, 1)

    def _draw(self, size: Size, rng: Rng) -> float | None:
        if rng.random() < self.p and (sigma := uniform(rng, self.sigma)):
            return sigma
        return None

    def _apply(self, canvas: Canvas, draws: float) -> None:
        image = canvas.pixels()
        cv2.GaussianBlur(image, (0, 0), sigmaX=draws, dst=image)


class GaussianNoise(_ColorStep[tuple[float, Array]]):
    """With probability `p`, add noise of `std` grey levels: one number, or (least, most)."""

    def __init__(self, std: RangeLike = (0.0, 10.0), *, p: float = 0.5) -> None:
        self.std = as_range("std", std, 0, 255)
        self.p = as_number("p", p, 0, 1)

    def _draw(self, size: Size, rng: Rng) -> tuple[float, Array] | None:
        if rng.random() >= self.p:
            return None
        return uniform(rng, self.std), rng.standard_normal((*size, 3), np.float32)

    def _apply(self, canvas: Canvas, draws: tuple[float, Array]) -> None:
        image, (std, noise) = canvas.pixels(), draws
        cv2.addWeighted(image, 1, noise, std, 0, dst=image, dtype=cv2.CV_8U)


class Grayscale(_ColorStep[bool], OptionalStep):
    """With probability `p`, give all three channels the image's luma."""

    def __init__(self, p: float = 1) -> None:
        super().__init__(p)

    def _apply(self, canvas: Canvas, draws: bool) -> None:
        pixels.grayscale(canvas.pixels())


class Solarize(_ColorStep[bool], OptionalStep):
    """With probability `p`, invert the levels from `threshold` up."""

    def __init__(self, threshold: float = 128, p: float = 0.5) -> None:
        self.threshold = as_number("threshold", threshold, 0, 256)
        super().__init__(p)
        if 0 < self.threshold < 1:
            raise ValueError(f"threshold is a level up to 255, not a share. Multiply {threshold}.")

    def _apply(self, canvas: Canvas, draws: bool) -> None:
        pixels.solarize(canvas.pixels(), self.threshold)


class RandomErasing(_ColorStep[_Patch]):
    """With probability `p`, paint a rectangle with `value`: a colour, or "random" for noise.

    It has a share `scale` of the area, and a `ratio` of height to width, as in torchvision.
    """

    def __init__(
        self,
        p: float = 0.5,
        scale: RangeLike = (0.02, 0.33),
        ratio: RangeLike = (0.3, 3.3),
        value: ColorLike | Literal["random"] = 0,
    ) -> None:
        self.p = as_number("p", p, 0, 1)
        self.scale, self.ratio = as_range("scale", scale, 0, 1), as_range("ratio", ratio, 1e-6)
        is_noise = isinstance(value, str) and value == "random"
        self.value = None if is_noise else as_color("value", value)

    def _draw(self, size: Size, rng: Rng) -> _Patch | None:
        if rng.random() >= self.p:
            return None
        (rows, columns), (flattest, tallest) = size, self.ratio
        for _ in range(10):
            area = rows * columns * uniform(rng, self.scale)
            ratio = flattest * (tallest / flattest) ** rng.random()
            height, width = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if height < rows and width < columns:
                top = int(rng.random() * (rows - height + 1))
                left = int(rng.random() * (columns - width + 1))
                if self.value is None:
                    paint = rng.integers(0, 256, (height, width, 3), np.uint8)
                else:  # numpy copies a whole row far faster than a pixel at a time.
                    paint = np.full((width, 3), self.value, np.uint8)
                return slice(top, top + height), slice(left, left + width), paint
        return None

    def _apply(self, canvas: Canvas, draws: _Patch) -> None:
        rows, columns, paint = draws
        canvas.pixels()[rows, columns] = paint
