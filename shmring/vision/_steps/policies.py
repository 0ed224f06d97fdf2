"""RandAugment and TrivialAugment: random choices among torchvision's fourteen operations."""

import math
from typing import NamedTuple

from shmring._arguments import integer
from shmring.vision._arguments import ColorLike, Rng, Size, as_color, as_interpolation
from shmring.vision._canvas import pixels
from shmring.vision._canvas.canvas import Canvas
from shmring.vision._canvas.resampling import Matrix, compose, shift
from shmring.vision._steps.step import Step

_ENHANCEMENTS = {
    "Brightness": pixels.brightness,
    "Color": pixels.saturation,
    "Contrast": pixels.contrast,
    "Sharpness": pixels.sharpness,
}
_MOVES = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
OPERATIONS = (
    *("Identity", *_MOVES, *_ENHANCEMENTS),
    *("Posterize", "Solarize", "AutoContrast", "Equalize"),
)

_Operation = tuple[str, int, int]  # A name, a magnitude, and a direction of 1 or -1.


class _Strongest(NamedTuple):
    """What the operations do at the highest magnitude."""

    shear: float
    shift_x: float
    shift_y: float
    degrees: float
    enhancement: float
    dropped_bits: int


class _Policy(Step[list[_Operation]]):
    def __init__(self, num_magnitude_bins: int, interpolation: str, fill: ColorLike | None) -> None:
        self.num_magnitude_bins = integer("num_magnitude_bins", num_magnitude_bins, 2)
        self.interpolation = as_interpolation(interpolation)
        self.fill = as_color("fill", 0 if fill is None else fill)

    def _apply(self, canvas: Canvas, draws: list[_Operation]) -> None:
        strongest = self._strongest(canvas.size)
        for name, magnitude, sign in draws:
            share = magnitude / (self.num_magnitude_bins - 1)
            if name in _MOVES:
                matrix = _matrix(name, sign * share, strongest, canvas.size)
                canvas.move(matrix, canvas.size, self.fill, interpolation=self.interpolation)
            elif name in _ENHANCEMENTS:
                _ENHANCEMENTS[name](canvas.pixels(), 1 + sign * share * strongest.enhancement)
            elif name == "Posterize":
                pixels.posterize(canvas.pixels(), round(8 - share * strongest.dropped_bits))
            elif name == "Solarize":
                pixels.solarize(canvas.pixels(), 255 * (1 - share))
            elif name == "AutoContrast":
                pixels.autocontrast(canvas.pixels())
            elif name == "Equalize":
                pixels.equalize(canvas.pixels())

    def _strongest(self, size: Size) -> _Strongest:
        raise NotImplementedError


class RandAugment(_Policy):
    """`num_ops` random operations, each at `magnitude`, as torchvision's class of this name."""

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: str = "nearest",
        fill: ColorLike | None = None,
    ) -> None:
        self.num_ops = integer("num_ops", num_ops, 0)
        self.magnitude = integer("magnitude", magnitude, 0)
        super().__init__(num_magnitude_bins, interpolation, fill)
        if self.magnitude >= self.num_magnitude_bins:
            raise ValueError(
                f"magnitude must be below num_magnitude_bins={num_magnitude_bins}, not {magnitude}."
            )

    def _draw(self, size: Size, rng: Rng) -> list[_Operation]:
        return [_draw_operation(rng, self.magnitude) for _ in range(self.num_ops)]

    def _strongest(self, size: Size) -> _Strongest:
        height, width = size
        return _Strongest(0.3, 150 / 331 * width, 150 / 331 * height, 30, 0.9, 4)


class TrivialAugment(_Policy):
    """One random operation at a random magnitude, as torchvision's `TrivialAugmentWide`."""

    def __init__(
        self,
        num_magnitude_bins: int = 31,
        interpolation: str = "nearest",
        fill: ColorLike | None = None,
    ) -> None:
        super().__init__(num_magnitude_bins, interpolation, fill)

    def _draw(self, size: Size, rng: Rng) -> list[_Operation]:
        return [_draw_operation(rng, int(rng.random() * self.num_magnitude_bins))]

    def _strongest(self, size: Size) -> _Strongest:
        return _Strongest(0.99, 32, 32, 135, 0.99, 6)


def _draw_operation(rng: Rng, magnitude: int) -> _Operation:
    name = OPERATIONS[int(rng.random() * len(OPERATIONS))]
    return name, magnitude, -1 if rng.random() < 0.5 else 1


def _matrix(name: str, share: float, strongest: _Strongest, size: Size) -> Matrix:
    """`share` runs from -1 to 1. A shear keeps the top left corner in place."""
    if name == "ShearX":
        return 1, -share * strongest.shear, 0, 0, 1, 0
    if name == "ShearY":
        return 1, 0, 0, -share * strongest.shear, 1, 0
    if name == "TranslateX":
        return shift(int(share * strongest.shift_x), 0)
    if name == "TranslateY":
        return shift(0, int(share * strongest.shift_y))
    angle, x, y = math.radians(share * strongest.degrees), size[1] / 2, size[0] / 2
    # Rounded so that quarter turns are exact.
    cos, sin = round(math.cos(angle), 12), round(math.sin(angle), 12)
    return compose((cos, sin, x, -sin, cos, y), shift(-x, -y))
