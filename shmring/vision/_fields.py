"""What a part of a sample is, for `Images(fields=...)`: a mask, a depth map or keypoints."""

from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shmring._batch.spec import as_dtype
from shmring.vision._arguments import Array, is_integer


class _MapField:
    """One value for each pixel of the image."""

    _cure_for_dtype: str

    def __init__(self, fill: float) -> None:
        if not isinstance(fill, Real):
            raise TypeError(f"fill must be one number, not {fill!r}.")
        self.fill: float = fill.item() if isinstance(fill, np.generic) else fill

    def _dtype_for(self, first: np.dtype[Any]) -> np.dtype[Any]:
        """The batch's dtype, given that of the first sample."""
        raise NotImplementedError

    def _holding_fill(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        if as_dtype(self.fill, dtype) is None:
            raise ValueError(
                f"{type(self).__name__} has values of {dtype}, which cannot hold fill={self.fill}. "
                "Choose another fill."
            )
        return dtype


class Mask(_MapField):
    """A class for each pixel. Where a step gives the image a border, the mask has `fill`.

    Its `dtype` is by default the first mask's, or a wider one if `fill` needs that.
    """

    _cure_for_dtype = 'Pass a wider dtype=, such as "int32".'

    def __init__(self, fill: int = 255, dtype: DTypeLike | None = None) -> None:
        if not is_integer(fill):
            raise TypeError(f"fill must be a whole number, not {fill!r}.")
        super().__init__(fill)
        self.dtype = None if dtype is None else np.dtype(dtype).newbyteorder("=")
        if self.dtype is not None:
            if self.dtype.kind not in "iuf":
                raise TypeError(f"dtype must be one of integers or floats, not {dtype!r}.")
            self._holding_fill(self.dtype)

    def _dtype_for(self, first: np.dtype[Any]) -> np.dtype[Any]:
        if self.dtype is not None:
            return self.dtype
        if as_dtype(self.fill, first) is not None:
            return first
        return np.promote_types(first, np.min_scalar_type(self.fill))


class Depth(_MapField):
    """A distance for each pixel, in its own dtype. A border gets `fill`, the value of a hole."""

    _cure_for_dtype = "Give all depth maps one dtype, in the source."

    def __init__(self, fill: float = 0) -> None:
        super().__init__(fill)

    def _dtype_for(self, first: np.dtype[Any]) -> np.dtype[Any]:
        return self._holding_fill(first)


class Keypoints:
    """Rows of x, y and visibility. A flip swaps the two rows of each of `flip_pairs`."""

    def __init__(self, flip_pairs: Iterable[Sequence[int]] | None = None) -> None:
        self.flip_pairs = None if flip_pairs is None else _as_pairs(flip_pairs)

    def _mirrored_order(self, count: int) -> Array | None:
        """For `Points`, with `count` keypoints to an object."""
        if not self.flip_pairs:
            return None
        pairs, order = np.array(self.flip_pairs), np.arange(count)
        if pairs.max() >= count:
            raise ValueError(
                f"flip_pairs names keypoint {pairs.max()}, but there are {count}. Count from 0."
            )
        order[pairs] = pairs[:, ::-1]
        return order


def _as_pairs(flip_pairs: Iterable[Sequence[int]]) -> list[tuple[int, int]]:
    pairs = list(flip_pairs)
    are_pairs = all(np.shape(pair) == (2,) for pair in pairs)
    numbers = [number for pair in pairs for number in pair] if are_pairs else []
    are_numbers = all(is_integer(number) and number >= 0 for number in numbers)
    if not are_pairs or not are_numbers or len(set(numbers)) < len(numbers):
        raise ValueError(
            "flip_pairs must be pairs of keypoints' numbers from 0 up, with each at most once, "
            f"as in [(1, 2), (3, 4)], not {pairs!r:.120}."
        )
    return [(int(left), int(right)) for left, right in pairs]
