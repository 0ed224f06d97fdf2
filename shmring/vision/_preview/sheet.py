"""Lays out a batch's tiles as one picture, and saves or shows it."""

import importlib
import math
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, overload

import cv2
import numpy as np

from shmring.vision._arguments import Array, PathLike, as_number
from shmring.vision._preview.samples import samples_of
from shmring.vision._preview.tiles import BACKGROUND, tile

_GAP = 4  # In pixels: the room between tiles.


@overload
def preview(
    loader: Iterable[Any], path: PathLike, *, limit: int = ..., classes: Sequence[str] | None = ...
) -> Path: ...
@overload
def preview(
    loader: Iterable[Any],
    path: None = ...,
    *,
    limit: int = ...,
    classes: Sequence[str] | None = ...,
) -> None: ...
def preview(
    loader: Iterable[Any],
    path: PathLike | None = None,
    *,
    limit: int = 16,
    classes: Sequence[str] | None = None,
) -> Path | None:
    """Draw up to `limit` images of the loader's next batch, with whatever belongs to them.

    The picture is saved to `path`, which is returned. Without a path, a notebook shows it.
    A batch is images, (images, labels) or a dict with `image`. Float images, also channels first,
    are stretched to the range of a picture. `classes` defaults to the dataset's names.

    Boxes and visible keypoints are drawn on the image, masks and depth beside it, and labels and
    captions under it. A mask's fill and the holes in depth are checkered, and NaN is red.
    """
    if path is None:
        display = _notebook_display()
        display.display(display.Image(_encoded(_sheet(loader, limit, classes), ".png")))
        return None
    path = Path(path).expanduser()
    if not path.suffix or not cv2.haveImageWriter("sheet" + path.suffix):
        raise ValueError(f"{path} does not end in an image's suffix. Use .jpg or .png.")
    content = _encoded(_sheet(loader, limit, classes), path.suffix)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def _notebook_display() -> Any:
    """The module `IPython.display`, if a shell is running that can show pictures."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    if shell is None or "image/png" not in shell.display_formatter.active_types:
        raise ValueError(
            "preview has no notebook to show the batch in. Give it a file to write, as in "
            'preview(loader, "batch.png").'
        )
    return importlib.import_module("IPython.display")


def _encoded(image: Array, suffix: str) -> bytes:
    return cv2.imencode(suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].tobytes()


def _sheet(loader: Iterable[Any], limit: int, classes: Sequence[str] | None) -> Array:
    limit = int(as_number("limit", limit, 1))
    batch = next(iter(loader), None)
    if batch is None:
        raise ValueError("The loader gave no batch to show.")
    dataset = getattr(loader, "dataset", None)
    if classes is None:
        classes = getattr(dataset, "classes", ())
    samples = samples_of(batch, dataset, limit)
    tiles = [tile(sample, classes) for sample in samples]
    height, width = (side + _GAP for side in tiles[0].shape[:2])
    panels = 1 + (samples[0].instances is not None) + len(samples[0].maps)
    columns = math.ceil(math.sqrt(len(tiles) / panels))
    rows = math.ceil(len(tiles) / columns)
    sheet = np.full((rows * height + _GAP, columns * width + _GAP, 3), BACKGROUND, np.uint8)
    for position, drawn in enumerate(tiles):
        top, left = position // columns * height, position % columns * width
        sheet[top + _GAP : top + height, left + _GAP : left + width] = drawn
    return sheet
