"""What a COCO annotation may have besides its box: a `segmentation`, and `keypoints`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from shmring.vision._arguments import Array, Size
from shmring.vision._errors import LabelError
from shmring.vision._labels.outlines import Outlines
from shmring.vision._labels.poses import Skeleton, mirrored_order_of

# Makes the error for the entry that is being read, from the rest of a sentence about it.
Error = Callable[[str], LabelError]

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def read_segmentation(annotation: Any, box: int, outlines: Outlines, error: Error) -> None:
    """Add an annotation's polygons or run-length mask to its image's `outlines`."""
    parts = annotation.get("segmentation") or []
    if not isinstance(parts, list) or (parts and isinstance(parts[0], int | float)):
        parts = [parts]  # A mask, or one polygon without the list around it.
    if not any(parts):
        raise error(
            "has a box but no segmentation, which masks=True needs. Outline the object, or take "
            "it out of the file."
        )
    for part in filter(None, parts):
        if isinstance(part, dict):
            outlines.add_mask(box, _runs(part, outlines.size, error))
            continue
        if not _are_numbers(part) or len(part) % 2:
            raise error("has a polygon that is not a list of numbers, as x1, y1, x2, y2, ...")
        if part[0] <= 1 and len(parts) == 1 and _look_normalised(part):
            raise error("has a polygon that looks normalised. COCO's are in pixels.")
        outlines.add_polygon(box, part)


def read_keypoints(
    annotation: Any, size: Size, skeletons: dict[Any, Skeleton], category: Any, error: Error
) -> Array:
    """Rows of x, y and visibility, in shares of `size`. Adds a new category to `skeletons`."""
    values = annotation.get("keypoints")
    if not values:
        return np.zeros((0, 3))
    if not _are_numbers(values):
        raise error("has keypoints that are not a list of numbers, as x, y, visibility, x, ...")
    if category["id"] not in skeletons:
        names = [str(name) for name in category.get("keypoints") or ()]
        origin = f"the category {category['name']!r}"
        count = len(names) or max(1, len(values) // 3)
        skeletons[category["id"]] = Skeleton(origin, count, mirrored_order_of(names))
    skeleton = skeletons[category["id"]]
    if len(values) != 3 * skeleton.count:
        raise error(
            f"has {len(values)} values as keypoints, but {skeleton.origin} needs "
            f"{3 * skeleton.count}. Give x, y and visibility for each point, and 0, 0, 0 for a "
            "missing one."
        )
    if _look_normalised(values[0::3] + values[1::3]):
        raise error("has keypoints that look normalised. COCO's are in pixels.")
    shares: Array = np.array(values, np.float64).reshape(-1, 3) / (size[1], size[0], 1)
    return shares


def _are_numbers(values: Any) -> bool:
    try:
        return isinstance(values, list) and abs(sum(values)) < _FLOAT32_MAX
    except TypeError:
        return False


def _look_normalised(coordinates: list[float]) -> bool:
    return max(coordinates) <= 1 and any(0 < value < 1 for value in coordinates)


def _runs(mask: dict[str, Any], size: Size, error: Error) -> Array:
    height, width = size
    if mask["size"] != [height, width]:
        raise error(
            f"has a mask of size {mask['size']}, but its image's height and width are "
            f"{[height, width]}. If the image was resized or turned, export the labels again."
        )
    counts = mask["counts"]
    runs = _decompressed(counts) if isinstance(counts, str) else np.array(counts)
    if runs is None or runs.ndim != 1 or runs.sum() != height * width or runs.min() < 0:
        raise error(
            f"has a damaged mask: its counts are not run lengths that add up to {height} x {width} "
            "pixels. Export it again. From pycocotools, save counts.decode(), not str(counts)."
        )
    return runs


def _decompressed(text: str) -> Array | None:
    """The run lengths in COCO's text form, or None if it is not that.

    A character is 48 plus six bits: five of a signed number, lowest first, and one which says
    that more follow. From the fourth on, a number is the difference from the run two before it.
    """
    codes = np.frombuffer(text.encode(errors="replace"), np.uint8) - np.uint8(48)
    if not len(codes) or codes.max() > 63 or codes[-1] > 31:
        return None
    lasts = np.flatnonzero(codes < 32)
    firsts = np.concatenate([[0], lasts[:-1] + 1])
    digits = (codes & 31).astype(np.int64)
    digits[lasts] -= (digits[lasts] & 16) * 2  # The sign is the last digit's highest bit.
    places = np.arange(len(codes)) - firsts.repeat(lasts - firsts + 1)
    runs: Array = np.add.reduceat(digits << 5 * places, firsts)
    runs[1::2] = runs[1::2].cumsum()
    runs[2::2] = runs[2::2].cumsum()
    return runs
