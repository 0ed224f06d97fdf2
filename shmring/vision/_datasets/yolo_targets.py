"""YOLOv3's training targets: which anchors of which cells must predict each box."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shmring._batch.spec import Field
from shmring.vision._arguments import Array, Size, as_number, is_integer

# From the YOLOv3 paper: k-means on COCO, in pixels.
_COCO_ANCHORS = (
    ((10, 13), (16, 30), (33, 23)),
    ((30, 61), (62, 45), (59, 119)),
    ((116, 90), (156, 198), (373, 326)),
)


class YoloTargets:
    """The settings of `YoloDataset(targets=...)`.

    `anchors` are (width, height) in pixels, equally many for each stride, in the strides' order.
    An anchor, centred on the cell that holds a box's centre, is assigned the box if their IoU is
    above `iou_threshold`. If none is above it, the best one is assigned.
    """

    def __init__(
        self,
        anchors: ArrayLike = _COCO_ANCHORS,
        *,
        strides: Sequence[int] = (8, 16, 32),
        iou_threshold: float = 0.3,
        label_smoothing: float = 0.0,
    ) -> None:
        self.strides = tuple(strides)
        valid = {stride for stride in self.strides if is_integer(stride) and stride > 0}
        if not valid or len(valid) != len(self.strides):
            raise ValueError(f"strides must be different positive integers, not {strides!r}.")
        sizes = np.array(anchors, np.float64)
        grouped = sizes.ndim < 3 or sizes.shape[::2] == (len(valid), 2)
        if not grouped or not sizes.size or sizes.size % (2 * len(valid)) or not (sizes > 0).all():
            raise ValueError(
                f"anchors must be positive (width, height) pairs, equally many for each of "
                f"{len(valid)} strides, not {anchors!r}."
            )
        self.anchors: Array = sizes.reshape(len(valid), -1, 2)
        areas = self.anchors.prod(axis=2).mean(axis=1)[np.argsort(self.strides)]
        if (np.diff(areas) < 0).any():
            raise ValueError(
                f"The anchors shrink as the strides {self.strides} grow. Give them in pixels, "
                "not in cells, and in the order of the strides."
            )
        self.iou_threshold = as_number("iou_threshold", iou_threshold, 0, 1)
        self.label_smoothing = as_number("label_smoothing", label_smoothing, 0, 1)


def target_fields(
    targets: YoloTargets, size: Size, classes: int, max_boxes: int
) -> dict[str, Field]:
    fields = {}
    for stride in targets.strides:
        if size[0] % stride or size[1] % stride:
            raise ValueError(
                f"The size {size} is not a multiple of the stride {stride}, so it has no grid. "
                f"Use multiples of {max(targets.strides)}."
            )
        shape = (size[0] // stride, size[1] // stride, targets.anchors.shape[1], 5 + classes)
        fields[f"target_{stride}"] = Field(shape, "float32", initial=0)
        fields[f"boxes_{stride}"] = Field((max_boxes, 4), "float32", initial=0)
    return fields


def write_targets(targets: YoloTargets, boxes: Array, classes: int, out: Any) -> None:
    """Write into rows that are zero. Where boxes share an anchor and a cell, the last wins."""
    count = len(boxes)
    low, high = boxes[:, :2], boxes[:, 2:4]
    centres, sides = (low + high) / 2, high - low
    vectors = np.full((count, 5 + classes), targets.label_smoothing / classes, np.float32)
    vectors[:, :2], vectors[:, 2:4], vectors[:, 4] = centres, sides, 1
    vectors[np.arange(count), 5 + boxes[:, 4].astype(np.intp)] += 1 - targets.label_smoothing

    # Axes: box, stride, anchor, x or y.
    strides = np.array(targets.strides)[:, None]
    cells = (centres[:, None] // strides).astype(np.intp)
    middles, reach = ((cells + 0.5) * strides)[:, :, None], targets.anchors / 2
    overlap = np.minimum(high[:, None, None], middles + reach)
    overlap -= np.maximum(low[:, None, None], middles - reach)
    shared = np.maximum(overlap, 0).prod(axis=3)
    iou = shared / (sides.prod(axis=1)[:, None, None] + targets.anchors.prod(axis=2) - shared)
    chosen = iou > targets.iou_threshold
    # The best anchor is among those above the threshold, if there are any.
    chosen.reshape(count, -1)[np.arange(count), iou.reshape(count, -1).argmax(axis=1)] = True

    for level, stride in enumerate(targets.strides):
        box, anchor = np.nonzero(chosen[:, level])
        if len(box):
            x, y = cells[box, level].T
            out[f"target_{stride}"][y, x, anchor] = vectors[box]
            listed = vectors[chosen[:, level].any(axis=1), :4]
            out[f"boxes_{stride}"][: len(listed)] = listed
