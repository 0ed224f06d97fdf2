"""The types this package passes around, and the checks of users' arguments.

A size is always (height, width), and an image is always RGB uint8, height x width x 3.
"""

import math
import os
import sys
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmring._arguments import choice

Array = NDArray[Any]
Rng = np.random.Generator
Size = tuple[int, int]
Color = tuple[int, int, int]
Rectangle = tuple[int, int, int, int]  # Left, top, right, bottom.
PathLike = str | os.PathLike[str]
SizeLike = int | Sequence[int]
ColorLike = int | Sequence[int]
RangeLike = float | Sequence[float]
FieldName = str | int | None  # A batch's key or index. None is where our datasets put that field.

INTERPOLATIONS = ("nearest", "bilinear", "bicubic")  # From the coarsest to the finest.
SMOOTH = INTERPOLATIONS[1:]


def is_integer(value: object) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def as_flag(name: str, value: Any, default: bool = False) -> bool:
    """True or False, also as 1 or 0. None passes only where it leaves the default as it is."""
    if value is None and not default:
        return False
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def as_size(value: Any) -> Size:
    pair = _repeated(value, 2)
    if len(pair) != 2 or not all(is_integer(side) and side > 0 for side in pair):
        raise ValueError(f"size must be a positive integer or (height, width), not {value!r}.")
    return int(pair[0]), int(pair[1])


def as_color(name: str, value: Any) -> Color:
    levels = _repeated(value, 3)
    if len(levels) != 3 or not all(is_integer(level) and 0 <= level <= 255 for level in levels):
        raise ValueError(f"{name} must be a grey level or (r, g, b) in 0..255, not {value!r}.")
    return int(levels[0]), int(levels[1]), int(levels[2])


def as_number(name: str, value: Any, low: float = 0, high: float = math.inf) -> float:
    if not isinstance(value, Real) or not math.isfinite(value) or not low <= float(value) <= high:
        raise ValueError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}.")
    return float(value)


def as_range(name: str, value: Any, low: float = 0, high: float = math.inf) -> tuple[float, float]:
    """(least, most). One number stands for both."""
    pair = [as_number(name, end, low, high) for end in _repeated(value, 2)]
    if len(pair) != 2 or pair[0] > pair[1]:
        raise ValueError(f"{name} must be a number or (least, most), not {value!r}.")
    return pair[0], pair[1]


def as_spread(
    name: str, value: Any, centre: float, low: float, high: float = math.inf
) -> tuple[float, float]:
    """(least, most). One number is a distance to either side of `centre`."""
    if np.ndim(value):
        return as_range(name, value, low, high)
    distance = as_number(name, value, 0, high - centre)
    return max(low, centre - distance), centre + distance


def as_interpolation(value: Any, allowed: Sequence[str] = INTERPOLATIONS) -> str:
    """torchvision's `InterpolationMode` serves too."""
    name: str = getattr(value, "value", value)
    choice("interpolation", name, allowed)
    return name


def uniform(rng: Rng, ends: tuple[float, float]) -> float:
    """`rng.uniform` at a quarter of its cost."""
    return ends[0] + (ends[1] - ends[0]) * rng.random()


def global_rng() -> Rng:
    """A generator seeded from numpy's global one, which every loader seeds in its workers."""
    return np.random.default_rng(np.random.randint(2**63, dtype=np.int64))


def describe(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"a {value.dtype} array of shape {value.shape}"
    return f"a {type(value).__name__}"


def is_image(value: object) -> bool:
    return (
        isinstance(value, np.ndarray)
        and value.dtype == np.uint8
        and value.shape[2:] == (3,)
        and value.size > 0
    )


def as_array(result: Any) -> Any:
    """A Pillow image or a channels-first uint8 image as height x width x 3. Others stay."""
    pillow, torch = sys.modules.get("PIL.Image"), sys.modules.get("torch")
    if pillow and isinstance(result, pillow.Image):
        eight_bits = result.mode != "F" and not result.mode.startswith("I")
        return np.asarray(result.convert("RGB") if eight_bits else result)
    is_tensor = torch and isinstance(result, torch.Tensor)
    if not is_tensor and (is_image(result) or not isinstance(result, np.ndarray)):
        return result
    array = np.asarray(result)
    if array.ndim == 3 and len(array) in ((1, 3) if is_tensor else (3,)):
        return np.broadcast_to(array, (3, *array.shape[1:])).transpose(1, 2, 0)
    return array


def _repeated(value: Any, times: int) -> tuple[Any, ...]:
    return tuple(value) if np.ndim(value) else (value,) * times
