"""A dataset's keypoints, and which of them trade places when an image is mirrored."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shmring.vision._arguments import Array
from shmring.vision._decode.source import REVERSED
from shmring.vision._errors import LabelError

_OTHER_SIDE = frozendict({"left": "right", "right": "left", "l": "r", "r": "l"})
# The words of "left_eye", "LEFT EYE", "leftEye" and "LEye".
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_]")
_MIRRORING_ORIENTATIONS = (2, 4, 5, 7)


@dataclass(frozen=True)
class Skeleton:
    """The keypoints of one kind of object, as a file states them."""

    origin: str  # For errors: what states the pairs, or should.
    count: int
    mirrored_order: list[int] | None  # For each point its counterpart. None if that is not stated.


class Poses:
    """The keypoints of all the boxes, in their order.

    `points` has for each box rows of x, y and visibility, in shares of an image that the box's
    EXIF orientation turns upright. A box with fewer rows than the largest skeleton is padded.
    """

    def __init__(
        self,
        source: str,
        points: Sequence[Array],
        skeletons: Sequence[Skeleton],
        orientations: Sequence[int] = (),
    ) -> None:
        self._skeletons = skeletons
        self.count = max(skeleton.count for skeleton in skeletons)
        self._points = table = np.zeros((len(points), self.count, 3), np.float32)
        for padded, rows in zip(table, points, strict=True):
            padded[: len(rows)] = rows
        self._mirrored = np.flatnonzero(np.isin(orientations, _MIRRORING_ORIENTATIONS))
        for box, orientation in enumerate(orientations):
            if orientation > 1:
                turned = table[box, :, 1::-1] if orientation > 4 else table[box, :, :2]
                table[box, :, :2] = np.where(REVERSED[orientation], 1 - turned, turned)

        labelled = table[..., 2] > 0
        shown = labelled & ((table[..., :2] >= 0) & (table[..., :2] <= 1)).all(axis=2)
        if shown.sum() < labelled.sum() / 2:
            raise LabelError(
                f"Only {shown.sum():,} of the {labelled.sum():,} keypoints of {source} lie in "
                "their image. Give them as x, y and visibility, in the same units as the boxes."
            )
        table[~shown] = 0

    def stated_order(self, may_mirror: bool) -> Array | None:
        """The mirrored order that the labels state. It is an error to need one and have none."""
        if self.count == 1 or not (may_mirror or len(self._mirrored)):
            return None
        cause = "A step may mirror" if may_mirror else "An EXIF orientation mirrors"
        cure = "Leave out the steps that flip, or pass" if may_mirror else "Pass"
        for skeleton in self._skeletons:
            if skeleton.mirrored_order is None and skeleton.count > 1:
                raise LabelError(
                    f"{cause} an image, but {skeleton.origin} does not say which keypoints then "
                    f"trade places. {cure} keypoints=Keypoints(flip_pairs=[(1, 2), ...]), with an "
                    "empty list if none has a left and a right."
                )
        largest = max(self._skeletons, key=lambda skeleton: skeleton.count)
        order = np.array(largest.mirrored_order)
        for skeleton in self._skeletons:
            if order[: skeleton.count].tolist() != (skeleton.mirrored_order or [0]):
                raise LabelError(
                    f"{cause} an image, but {largest.origin} and {skeleton.origin} pair their left "
                    "and right keypoints differently, and a dataset has one set of pairs. Give "
                    "both the same keypoints, or each a file of its own."
                )
        return order

    def upright_points(self, mirrored_order: Array | None) -> Array:
        """(boxes, count, 3), in shares of the upright images. A point that is missing is zeros."""
        if mirrored_order is None:
            return self._points
        for skeleton in self._skeletons:
            if mirrored_order[: skeleton.count].max() >= skeleton.count:
                raise LabelError(
                    f"flip_pairs do not fit {skeleton.origin}, which has only {skeleton.count} "
                    "keypoints. Give all categories the same keypoints, or each a file of its own."
                )
        points = self._points.copy()
        points[self._mirrored] = points[self._mirrored][:, mirrored_order]
        return points


def mirrored_order_of(names: Sequence[str]) -> list[int] | None:
    """Pairs such as left_eye and right_eye. None if there are none, or a name lacks its pair."""
    words = [[word.lower() for word in _WORD.findall(name)] for name in names]
    mirrored = [[_OTHER_SIDE.get(word, word) for word in name] for name in words]
    if mirrored == words or any(words.count(name) != 1 for name in mirrored):
        return None
    return [words.index(name) for name in mirrored]
