"""Maps and keypoints on their way to Albumentations, which moves them itself, and back.

It does not say what it has done. So three more masks go along, whose results show that: one of a
single value for the new borders, and two of each pixel's column and row for any move or mirror.
"""

from typing import Any

import numpy as np

from shmring.vision._arguments import Array, Size
from shmring.vision._canvas.maps import PixelMap
from shmring.vision._canvas.targets import Points

_INSIDE, _COLUMNS, _ROWS = "inside", "column_ramp", "row_ramp"
_MARK = 173  # Any value that nobody would choose as `fill_mask`.


def mask_names(maps: int) -> list[str]:
    """Transforms that look at a mask, such as CropNonEmptyMaskIfExists, see only "mask"."""
    own = [f"mask_{position}" if position else "mask" for position in range(maps)]
    return [*own, _INSIDE, _COLUMNS, _ROWS]


def inputs_for(maps: list[PixelMap], points: list[Points], size: Size) -> dict[str, Array]:
    height, width = size
    ramp_x, ramp_y = ((np.arange(side) * 256 // side).astype(np.uint8) for side in (width, height))
    inputs = {
        _INSIDE: np.full(size, _MARK, np.uint8),
        _COLUMNS: ramp_x[None].repeat(height, axis=0),
        _ROWS: ramp_y[:, None].repeat(width, axis=1),
    }
    for name, target in zip(mask_names(len(maps)), maps, strict=False):
        # OpenCV takes few dtypes, but always these.
        dtype = np.uint8 if target.dtype == np.uint8 else np.promote_types(target.dtype, np.float32)
        inputs[name] = target.result().astype(dtype, copy=False)
    if points:
        values = np.concatenate([target.values.reshape(-1, 3) for target in points])
        # Albumentations counts from the centre of the first pixel, and raises on a point outside.
        numbered = np.column_stack([np.maximum(values[:, :2] - 0.5, 0), np.arange(len(values))])
        inputs["keypoints"] = numbered[values[:, 2] > 0].astype(np.float32)
    return inputs


def has_moved(inputs: dict[str, Array], results: dict[str, Any]) -> bool:
    return not all(np.array_equal(inputs[name], results[name]) for name in (_COLUMNS, _ROWS))


def take_results(
    maps: list[PixelMap], points: list[Points], results: dict[str, Any], size: Size
) -> None:
    def mask(name: str) -> Array:
        return np.asarray(results[name]).reshape(size)

    is_inside = mask(_INSIDE) == _MARK
    if maps and not is_inside.any() and np.ptp(mask("mask")) > 0:
        raise ValueError(
            "A transform of Albumentations has changed the values of a mask, but may only move "
            "them. Renumber the classes in the source, or in device_transform."
        )
    for name, target in zip(mask_names(len(maps)), maps, strict=False):
        values = mask(name).astype(target.dtype)
        values[~is_inside] = target.fill
        target.replace(values, size)
    if points:
        is_mirrored = _is_mirrored(mask(_COLUMNS), mask(_ROWS), is_inside)
        _take_keypoints(points, results["keypoints"], size, is_mirrored)


def distinct(column: Array) -> Array:
    """The numbers of the boxes or points that came back."""
    numbers = column.astype(np.intp)
    if len(np.unique(numbers)) < len(numbers):
        raise ValueError(
            "A transform of Albumentations has split or repeated an object, which its mask and "
            "keypoints cannot follow. Take that transform, such as RandomGridShuffle, out."
        )
    return numbers


def _take_keypoints(points: list[Points], returned: Any, size: Size, is_mirrored: bool) -> None:
    """Albumentations leaves out those that have left the frame."""
    rows, counts = np.reshape(returned, (-1, 3)), [target.values.size // 3 for target in points]
    places = np.full((sum(counts), 2), np.nan)
    places[distinct(rows[:, 2])] = np.minimum(rows[:, :2] + 0.5, size[::-1])
    for target, part in zip(points, np.split(places, np.cumsum(counts)[:-1]), strict=True):
        target.place(part.reshape(*target.values.shape[:-1], 2), size, is_mirrored)


def _is_mirrored(columns: Array, rows: Array, is_inside: Array) -> bool:
    """Whether the move's determinant is negative at most places of a coarse grid."""
    step = max(1, min(is_inside.shape) // 16)
    grid = np.s_[::step, ::step]
    x, y = (np.where(is_inside[grid], ramp[grid], np.nan) for ramp in (columns, rows))
    x_across, y_across = x[:-1, 1:] - x[:-1, :-1], y[:-1, 1:] - y[:-1, :-1]
    x_down, y_down = x[1:, :-1] - x[:-1, :-1], y[1:, :-1] - y[:-1, :-1]
    return bool(np.nansum(np.sign(x_across * y_down - x_down * y_across)) < 0)
