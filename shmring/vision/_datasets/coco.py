"""A detection dataset from COCO's JSON."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from shmring._arguments import choice
from shmring.vision._arguments import Array, ColorLike, PathLike, SizeLike, as_flag
from shmring.vision._canvas.canvas import Canvas
from shmring.vision._datasets.detection import Detection
from shmring.vision._datasets.yolo_targets import YoloTargets
from shmring.vision._decode.reader import CacheLike, ReadOptions
from shmring.vision._decode.reading import MAX_PIXELS, WHITE
from shmring.vision._errors import LabelError
from shmring.vision._fields import Keypoints
from shmring.vision._labels.coco_file import CocoFile
from shmring.vision._steps.geometry import GREY


class CocoDataset(Detection):
    """`YoloDataset`'s samples, from COCO's `json` and the folder of its `images`.

    Classes are numbered from 0 in the order of their ids. `category_ids` and `image_ids` lead back
    to the file's own. `crowds` says whether to keep what has `iscrowd`, and `orientation` whether
    boxes were drawn on the "upright" image or on its pixels as "stored". If either is left out and
    matters, a warning says what was taken. `masks` and `keypoints` may be combined.
    """

    def __init__(
        self,
        json: PathLike,
        images: PathLike,
        size: SizeLike | Sequence[SizeLike],
        transforms: Iterable[Any] = (),
        *,
        crowds: bool | None = None,
        orientation: Literal["upright", "stored"] | None = None,
        masks: bool = False,
        keypoints: bool | Keypoints = False,
        targets: YoloTargets | None = None,
        letterbox: bool = True,
        fill: ColorLike = GREY,
        antialias: bool = False,
        max_boxes: int | None = None,
        fraction: float = 1.0,
        seed: int = 0,
        cache: CacheLike = False,
        cache_bytes: int | None = None,
        max_side: int | None = None,
        reduce: bool = False,
        background: ColorLike = WHITE,
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        self._set_steps(size, transforms, targets, letterbox, fill, antialias, masks, keypoints)
        choice("orientation", orientation, (None, "upright", "stored"))
        crowds = None if crowds is None else as_flag("crowds", crowds)
        folder = os.path.abspath(os.path.expanduser(images))
        path = os.path.expanduser(json)
        file = CocoFile(path, folder, crowds, orientation, masks, bool(keypoints))
        options = ReadOptions(cache, cache_bytes, max_side, reduce, background, max_pixels)
        chosen = self._set_samples(file.annotations, keypoints, max_boxes, fraction, seed, options)
        self.category_ids = file.category_ids
        self.image_ids: Array = np.array(file.image_ids)[chosen]
        self._stated_sizes: Array = np.array(file.sizes)[chosen]

    def _canvas(self, index: int, row: Array | None = None) -> Canvas:
        canvas, (height, width) = super()._canvas(index, row), self._stated_sizes[index].tolist()
        real_height, real_width = canvas.size
        # Boxes are kept as shares of the sides, so they fit a resized image, but not a turned or
        # cropped one. Compare the aspect ratios, to within a pixel and a hundredth. A size that
        # the file does not state is (0, 0), which always passes.
        tolerance = (width + height) * (1 + 0.01 * min(canvas.size))
        if abs(real_width * height - real_height * width) > tolerance:
            raise LabelError(
                f"{self.path(index)} is {real_width} wide and {real_height} high when upright, "
                f"but was labelled as {width} by {height}, so its boxes do not fit. If that was "
                'without its EXIF orientation, pass orientation="stored", and otherwise "upright".'
            )
        return canvas
